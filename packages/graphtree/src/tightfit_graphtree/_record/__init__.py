"""From a `Trace` to a recording that can be replayed."""
