"""The arena and its devices."""
