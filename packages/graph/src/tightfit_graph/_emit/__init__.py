"""Builds the forward and backward graphs from a `Schedule`, and edits them afterwards."""
