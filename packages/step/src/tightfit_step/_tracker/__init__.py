"""Follows a running job from step to step."""
