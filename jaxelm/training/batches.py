"""Minibatches, drawn in proportion to the rows' weights."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxelm.core.data import Rows
from jaxelm.core.hashing import hashed_uniform
from jaxelm.geometry.scaling import draw_rows, running_weights
from jaxelm.runtime.chunks import take_rows


class Batches(NamedTuple):
    """The rows of each step.

    Attributes:
        rows: all the rows, with weights that sum to one.
        totals: the running totals of the weights, or `None` if each step sees all rows.
        counters: a whole number for each row of a batch, in a run from a random start. Their
            hashes are the first batch's random numbers, and later batches count on.
    """

    rows: Rows
    totals: Array | None = None
    counters: Any = None

    def __call__(self, step: ArrayLike) -> Rows:
        """One row from each of so many even slices of the total weight, at a random place in it."""
        if self.totals is None:
            return self.rows
        size, dtype = len(self.counters), self.totals.dtype
        uniform = hashed_uniform(self.counters + np.uint32(size) * jnp.uint32(step), dtype)
        picks = draw_rows(self.totals, (np.arange(1, size + 1, dtype=dtype) - uniform) / size)
        return Rows(*take_rows(self.rows[:2], picks), jnp.full(size, 1 / size, dtype))


def make_batches(rows: Rows, size: int | None, seed: Any) -> Batches:
    """Batches of this size, unless all rows fit in one. The `seed` is 32 random bits."""
    if size is None or size >= len(rows.weights):
        return Batches(rows)
    return Batches(rows, running_weights(rows.weights), seed + np.arange(size, dtype=np.uint32))
