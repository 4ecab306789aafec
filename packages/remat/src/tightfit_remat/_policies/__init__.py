"""From a `Problem` to a `Schedule`."""
