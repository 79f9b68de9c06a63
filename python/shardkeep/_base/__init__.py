"""Errors, checks of arguments, names and waiting: what every other layer uses."""
