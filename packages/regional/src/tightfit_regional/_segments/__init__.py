"""A backward as a program of segments, each compiled alone."""
