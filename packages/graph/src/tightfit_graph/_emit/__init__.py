"""From a `Schedule` to graphs, and later edits of those."""
