"""Rewrites a joint graph into equivalent ones that need less memory."""
