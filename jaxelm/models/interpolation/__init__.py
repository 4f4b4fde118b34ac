"""Interpolation of scattered data, by one dense system or by many local ones."""
