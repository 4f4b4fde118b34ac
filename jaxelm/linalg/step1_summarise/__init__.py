"""Step 1: one pass reduces the rows to a small summary that serves every penalty."""
