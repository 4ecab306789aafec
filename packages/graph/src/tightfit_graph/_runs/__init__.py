"""The code that runs in place of a tile region. It needs only torch, so a dump can copy it."""
