"""Finds the tile regions of a joint graph, and turns them into loops over tiles of rows."""
