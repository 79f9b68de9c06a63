"""Clients for object stores, and the program that runs with one."""
