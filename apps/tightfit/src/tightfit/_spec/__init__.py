"""Reads and validates a spec, without torch."""
