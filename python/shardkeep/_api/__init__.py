"""The public calls and classes."""
