"""Connects a chain of blocks to Dynamo, and chooses between it and the whole graph."""
