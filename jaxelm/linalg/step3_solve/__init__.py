"""Step 3: the coefficients, their rounding error, and the choice of the penalty."""
