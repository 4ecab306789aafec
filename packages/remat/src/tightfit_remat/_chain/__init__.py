"""Plans a step as a chain of links, without torch."""
