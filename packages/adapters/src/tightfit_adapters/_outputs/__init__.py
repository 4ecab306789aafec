"""What a compiled call returns: fields are dropped in the traced code, so no graph makes them."""
