"""Inductor for marked regions only."""
