"""What runs in place of a tiled region. Each module needs only torch, so a dump can copy it."""
