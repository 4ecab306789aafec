"""Reads what the process holds and does, and returns frozen values. It changes no plan."""
