"""Builds the policy, compiler and runtime that a spec names."""
