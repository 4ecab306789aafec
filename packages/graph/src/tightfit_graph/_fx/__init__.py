"""Facts about a joint graph that all the stages share."""
