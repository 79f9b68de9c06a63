"""Walks a live state, to describe it to the core or to fill it."""
