"""From a joint graph to equivalent ones."""
