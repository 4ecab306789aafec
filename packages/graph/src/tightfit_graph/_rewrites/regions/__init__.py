"""Row-wise regions of a joint graph: how they are found, and turned into loops over tiles."""
