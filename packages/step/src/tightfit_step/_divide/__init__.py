"""Divides a memory limit among the calls of a step: pure functions and frozen values, no torch."""
