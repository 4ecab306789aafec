"""From a joint graph to a `Problem`."""
