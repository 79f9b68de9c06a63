"""Puts a Checkpointer into the frameworks' trainers."""
