"""Readouts from the solver, and what one factorisation tells about them."""

from typing import Any, TypeAlias

# Whatever NumPy makes an array of: an array, a traced value, a number, a list or a pandas object.
Numbers: TypeAlias = Any
