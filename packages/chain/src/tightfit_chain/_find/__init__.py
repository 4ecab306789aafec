"""Finds the modules that a function calls, and their repeated blocks."""
