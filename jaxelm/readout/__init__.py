"""Readouts from the solver, and what one factorisation tells about them."""
