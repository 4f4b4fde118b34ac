"""Differential equations by collocation."""
