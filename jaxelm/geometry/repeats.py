"""Finding the rows that repeat."""

import jax.numpy as jnp
from jax import Array, lax


def first_equal(z: Array) -> Array:
    """For each row, the index of the first row equal to it."""
    index = jnp.arange(len(z))

    # Splits the sets by one input at a time: one sort on every input would be slow to compile.
    def split(first: Array, column: Array) -> tuple[Array, None]:
        sets, values, order = lax.sort((first, column, index), num_keys=2)
        starts = (sets != jnp.roll(sets, 1)) | (values != jnp.roll(values, 1))
        return first.at[order].set(order[lax.cummax(jnp.where(starts, index, 0))]), None

    return lax.scan(split, jnp.zeros_like(index), z.T)[0]
