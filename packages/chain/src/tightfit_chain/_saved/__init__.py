"""Drops, parks and rebuilds what a link has saved for backward."""
