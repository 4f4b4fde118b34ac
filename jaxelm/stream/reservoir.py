"""A fixed-size sample of a stream's rows, on which a classifier is calibrated.

This is priority sampling (Duffield, Lund and Thorup, 2007) with a hash of each row in place of a
random draw, so that the order of the rows does not matter and no key is needed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.core.data import Rows
from jaxelm.core.hashing import hashed


class Reservoir(NamedTuple):
    """A sample of rows. A row's priority is its weight over a uniform draw.

    Attributes:
        rows: the rows of highest priority.
        threshold: the highest priority among the rows that were dropped.
    """

    rows: Rows
    threshold: Array

    def sample(self) -> Rows:
        """The rows, weighted so that sums over them estimate sums over all that were seen."""
        weights = self.rows.weights
        return self.rows._replace(weights=jnp.where(weights > 0, weights.clip(self.threshold), 0))

    def faded(self, factor: Array) -> "Reservoir":
        """With every weight multiplied by `factor`."""
        rows = self.rows._replace(weights=factor * self.rows.weights)
        return Reservoir(rows, factor * self.threshold)

    def join(self, other: "Reservoir") -> "Reservoir":
        """A sample of both, as large as this one. Equal rows become one, of their summed weight."""
        rows = jax.tree.map(lambda *both: jnp.concatenate(both), self.rows, other.rows)
        hashes, order = lax.sort_key_val(_hash(rows), jnp.arange(len(rows.weights)))
        first = jnp.pad(hashes[1:] != hashes[:-1], (1, 0), constant_values=True)
        group = jnp.cumsum(first) - 1
        summed = jax.ops.segment_sum(rows.weights[order], group, len(group))
        weights = jnp.where(first, summed[group], 0)
        draws = (hashes.astype(weights.dtype) + 1) / 2.0**32
        priorities, best = lax.top_k(weights / draws, len(self.rows.weights) + 1)
        kept = jax.tree.map(lambda part: part[order[best[:-1]]], rows)
        threshold = jnp.maximum(jnp.maximum(self.threshold, other.threshold), priorities[-1])
        return Reservoir(kept._replace(weights=weights[best[:-1]]), threshold)


def _hash(rows: Rows) -> Array:
    numbers = lax.stop_gradient(jnp.concatenate(jax.tree.leaves(rows[:2]), axis=1))
    words = lax.bitcast_convert_type(numbers, jnp.uint32).reshape(len(numbers), -1)
    places = hashed(jnp.arange(words.shape[1], dtype=jnp.uint32))
    return hashed(hashed(words ^ places[None]).sum(axis=1, dtype=jnp.uint32))
