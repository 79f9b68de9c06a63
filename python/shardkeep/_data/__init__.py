"""Keeps the position in the training data, over the frameworks' data loaders."""
