"""Fitting by gradient."""
