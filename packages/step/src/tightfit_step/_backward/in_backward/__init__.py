"""The optimizer in backward: it gives the plain loop's weights, or raises."""
