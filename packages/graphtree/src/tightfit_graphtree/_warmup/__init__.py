"""Runs a call for real, and writes its `Trace`."""
