"""One partition call, from a joint graph to a checked plan."""
