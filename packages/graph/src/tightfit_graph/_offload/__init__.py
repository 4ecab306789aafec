"""Offload: the host memory where values are parked, and the ops that copy them there and back."""
