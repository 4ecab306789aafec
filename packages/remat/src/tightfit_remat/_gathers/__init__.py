"""From a `Problem` to one in which collectives run again."""
