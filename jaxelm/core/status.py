"""How a fit reports failure as data."""

import enum
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class Status(enum.IntEnum):
    """The values of `info.status`. `Status(int(info.status))` gives the name.

    - `OK`: the result can be trusted.
    - `BAD_INPUT`: a traced argument held NaN or infinity, a negative weight or penalty, or a
      label out of range, or every weight was zero.
    - `NOT_FINITE`: the basis gave NaN or infinity, or the result overflowed.
    - `INACCURATE`: rounding may have moved the result by more than the tolerance.
    - `DIVERGED`: the training loss became NaN, or ended far above where it began.
    - `NOT_CONVERGED`: an iterative solver ran out of steps.
    - `UNDETERMINED`: many results fit the data equally, and they differ away from it.
    """

    OK = 0
    BAD_INPUT = 1
    NOT_FINITE = 2
    INACCURATE = 3
    DIVERGED = 4
    NOT_CONVERGED = 5
    UNDETERMINED = 6


@dataclass(frozen=True)
class Outcome:
    """What every `info` record has in common."""

    status: Array

    @property
    def ok(self) -> Array:
        """Whether the result can be trusted."""
        return self.status == Status.OK.value


def first_failure(*tests: tuple[ArrayLike, Status]) -> Array:
    """The status paired with the first test that did not pass, or `OK`."""
    status = jnp.int32(Status.OK.value)
    for passed, failure in reversed(tests):
        status = jnp.where(passed, status, failure.value)
    return status


def combine(earlier: Array, later: Array) -> Array:
    """The status of two steps in a row: the earlier failure, since it is the cause."""
    return jnp.where(earlier == Status.OK.value, later, earlier)
