"""Finds the ranks of a job, and keeps them in step."""
