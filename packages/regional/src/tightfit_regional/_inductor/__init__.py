"""Drives Inductor, and reads the code that it writes."""
