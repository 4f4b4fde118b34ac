"""How a call is run: plain or traced, padded, in blocks, and on which device."""
