"""Defers the ops around the blocks, so that a head and its loss are one graph."""
