"""From a frontier and a budget to one checked `Plan`."""
