"""The fast model that policies search on."""
