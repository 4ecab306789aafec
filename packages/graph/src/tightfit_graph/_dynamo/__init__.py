"""Reads and changes the graph that Dynamo hands to a backend, before AOTAutograd traces it."""
