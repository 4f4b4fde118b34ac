"""Step 4: further passes over the rows, which correct an approximate solution."""
