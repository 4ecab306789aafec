"""Chooses one checked `Plan` from a frontier, given a budget."""
