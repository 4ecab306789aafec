"""The search for a frontier."""
