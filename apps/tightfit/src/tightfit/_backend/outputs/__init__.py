"""Drops fields of a result inside the traced code, so that the graph need not make them."""
