"""Finds attention that is spelled out and experts, and runs them over a grid of tiles."""
