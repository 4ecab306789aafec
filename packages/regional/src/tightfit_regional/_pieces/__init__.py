"""Cuts runs of ops out of a graph."""
