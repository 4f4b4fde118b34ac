"""Squared distances from rows to centres, measured in each centre's widths."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.linalg.products import matmul
from jaxelm.transforms import any_member

# Up to here, subtracting input by input is as fast as a matrix product.
_FEW_INPUTS = 3
# The expanded square of a centre this many squared widths from the origin loses ten bits.
_LARGEST_REACH = 2.0**10


def squared_distances(z: Array, centers: Array, log_widths: Array, exact: bool = False) -> Array:
    """`q[n, h] = Σ_i ((z[n, i] − centers[h, i]) / widths[h, i])²`.

    Args:
        z: `(rows, inputs)`, roughly centred.
        centers: `(units, inputs)`.
        log_widths: `(units or 1, inputs or 1)`.
        exact: always subtract before squaring. Otherwise one matrix product is used wherever
            it is accurate, and a distance of zero may round to either side of zero.
    """
    # Rows this far out would overflow the squares, and infinity less infinity is NaN.
    farthest = float(jnp.finfo(z.dtype).max) ** (1 / 3)
    z = jnp.clip(z, -farthest, farthest)
    sharpness = jnp.exp(-log_widths)
    if exact or z.shape[1] <= _FEW_INPUTS:
        return _by_differences(z, centers, sharpness)
    reach = lax.stop_gradient(jnp.square(centers * sharpness).sum(axis=1))
    cancels = any_member((reach > _LARGEST_REACH).any())
    return lax.cond(cancels, _by_differences, _by_product, z, centers, sharpness)


def _by_product(z: Array, centers: Array, sharpness: Array) -> Array:
    precision = jnp.broadcast_to(jnp.square(sharpness), (len(centers), sharpness.shape[1]))
    squares = z * z if precision.shape[1] > 1 else (z * z).sum(axis=1, keepdims=True)
    pull = precision * centers
    of_rows = jnp.concatenate([z, squares, jnp.ones_like(z[:, :1])], axis=1)
    of_units = [-2 * pull, precision, (pull * centers).sum(axis=1, keepdims=True)]
    return matmul(of_rows, jnp.concatenate(of_units, axis=1).T)


def _by_differences(z: Array, centers: Array, sharpness: Array) -> Array:
    # A loop over inputs: broadcasting to rows × units × inputs is ten times slower.
    @jax.checkpoint
    def square(column: Array, center: Array, sharp: Array) -> Array:
        return jnp.square((column[:, None] - center[None]) * sharp[None])

    def add(total: Array, one_input: tuple[Array, ...]) -> tuple[Array, None]:
        return total + square(*one_input), None

    by_input = z.T, centers.T, jnp.broadcast_to(sharpness, centers.shape).T
    start = jnp.zeros_like(z[:, :1] * centers[None, :, 0])
    return lax.scan(add, start, by_input, unroll=z.shape[1] <= _FEW_INPUTS)[0]
