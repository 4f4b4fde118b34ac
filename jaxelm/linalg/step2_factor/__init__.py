"""Step 2: a triangular factor of the summary with one penalty."""
