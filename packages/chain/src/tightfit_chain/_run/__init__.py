"""Runs one step as a chain."""
