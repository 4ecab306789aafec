"""Graphs as scripts and pictures."""
