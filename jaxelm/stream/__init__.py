"""Closed-form fits of data that arrives in chunks, in memory that does not grow."""

from jaxelm.stream.state import State
from jaxelm.stream.updates import fit, init, merge, posterior, solve, update

__all__ = ["State", "fit", "init", "merge", "posterior", "solve", "update"]
