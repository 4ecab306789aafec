"""The loss head in chunks of rows."""
