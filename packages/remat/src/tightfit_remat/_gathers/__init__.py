"""Rewrites a `Problem` so that its backward may run collectives again."""
