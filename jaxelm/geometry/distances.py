"""Squared distances from rows to centres, measured in each centre's widths.

Expanding `(z − c)²` into `z² − 2zc + c²` turns them into one matrix product. That is fast, but its
terms cancel for a narrow unit far from the origin, so such a basis subtracts before it squares.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.linalg.products import matmul, sum_of_squares
from jaxelm.runtime.batching import any_in_batch

# With up to this many inputs, subtracting input by input is as fast as a matrix product.
_FEW_INPUTS = 3
# The product is used while each centre's squared distance from the origin, in its own widths, is
# below this. Cancellation then loses at most ten bits.
_LARGEST_REACH = 2.0**10
# The derivative of `_exp_sum` grows with the number of outputs: each after the first costs about
# as much as the columns of `_factors` plus six. Beyond this total, JAX's own derivative is used.
_MOST_EXTRA_COLUMNS = 100


def squared_distances(z: Array, centers: Array, log_widths: Array, exact: bool = False) -> Array:
    """`q[n, h] = Σ_i ((z[n, i] − centers[h, i]) / widths[h, i])²`.

    Args:
        z: `(rows, inputs)`, roughly centred.
        centers: `(units, inputs)`.
        log_widths: `(units or 1, inputs or 1)`.
        exact: always subtract before squaring. Otherwise a distance of zero may round to either
            side of zero.
    """
    operands = _operands(z, centers, log_widths)
    if exact or z.shape[1] <= _FEW_INPUTS:
        return _by_differences(*operands)

    def by_product(*operands: Array) -> Array:
        of_rows, of_units = _factors(*operands)
        return matmul(of_rows.T, of_units.T)

    return lax.cond(_cancels(*operands[1:]), _by_differences, by_product, *operands)


def gaussian_sums(z: Array, centers: Array, log_widths: Array, coef: Array) -> Array:
    """`exp(−q / 2) @ coef`, arranged for a cheap derivative. `coef` is `(units, outputs)`."""
    operands = _operands(z, centers, log_widths)

    # Under `grad`, each branch must fill with zeros whatever the other saves for the backward
    # pass. The checkpoint makes this rare branch save nothing.
    @jax.checkpoint
    def by_differences(*operands: Array) -> Array:
        return matmul(jnp.exp(-_by_differences(*operands) / 2), coef)

    def by_product(*operands: Array) -> Array:
        of_rows, of_units = _factors(*operands)
        if (coef.shape[1] - 1) * (of_units.shape[1] + 6) > _MOST_EXTRA_COLUMNS:
            return matmul(coef.T, jnp.exp(matmul(-of_units / 2, of_rows))).T
        return jnp.stack([_exp_sum(of_rows, -of_units / 2, own) for own in coef.T], axis=1)

    return lax.cond(_cancels(*operands[1:]), by_differences, by_product, *operands)


def rough_distances(z: Array, centers: Array, log_widths: Array) -> Array:
    """`squared_distances` as `(units, rows)`, by one product even where it cancels."""
    of_rows, of_units = _factors(*_operands(z, centers, log_widths))
    # The floor keeps a kernel from overflowing where cancellation is severe.
    return jnp.maximum(matmul(of_units, of_rows), -1)


def _operands(z: Array, centers: Array, log_widths: Array) -> tuple[Array, Array, Array]:
    """The rows, the centres and the inverse widths, as the functions below take them."""
    # Rows farther out would overflow the squares, and infinity less infinity is NaN.
    farthest = float(jnp.finfo(z.dtype).max) ** (1 / 3)
    return jnp.clip(z, -farthest, farthest), centers, jnp.exp(-log_widths)


def _cancels(centers: Array, inverse_widths: Array) -> Array:
    """Whether the matrix product would lose too many digits for some unit."""
    reach = lax.stop_gradient(sum_of_squares(centers * inverse_widths, axis=1))
    return any_in_batch((reach > _LARGEST_REACH).any())


def _factors(z: Array, centers: Array, inverse_widths: Array) -> tuple[Array, Array]:
    """Two matrices, `(terms, rows)` and `(units, terms)`, whose product is `q`."""
    precision = jnp.square(inverse_widths) * jnp.ones_like(centers[:, :1])
    columns, weighted = z.T, precision * centers
    squares = columns**2 if precision.shape[1] > 1 else sum_of_squares(columns, axis=0)
    of_rows = jnp.vstack([columns, squares, jnp.ones_like(columns[0])])
    return of_rows, jnp.column_stack([-2 * weighted, precision, (weighted * centers).sum(axis=1)])


def _by_differences(z: Array, centers: Array, inverse_widths: Array) -> Array:
    # A loop over inputs: broadcasting to rows × units × inputs is ten times slower.
    @jax.checkpoint
    def square(column: Array, center: Array, inverse_width: Array) -> Array:
        return jnp.square((column[:, None] - center[None]) * inverse_width[None])

    def add(total: Array, one_input: tuple[Array, ...]) -> tuple[Array, None]:
        return total + square(*one_input), None

    by_input = z.T, centers.T, jnp.broadcast_to(inverse_widths, centers.shape).T
    start = jnp.zeros_like(z[:, :1] * centers[None, :, 0])
    return lax.scan(add, start, by_input, unroll=z.shape[1] <= _FEW_INPUTS)[0]


@jax.custom_jvp
def _exp_sum(of_rows: Array, of_units: Array, coef: Array) -> Array:
    """`coef @ exp(of_units @ of_rows)`. With a row for each unit, nothing large is transposed."""
    # A product with a single row can compile to a slow loop.
    return (coef[:, None] * jnp.exp(matmul(of_units, of_rows))).sum(axis=0)


@_exp_sum.defjvp
def _exp_sum_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Sums over units first, so the backward pass is one product with the features.

    The last row of `of_rows` is ones, so the same product can carry the change in `coef`.
    """
    (of_rows, of_units, coef), (d_rows, d_units, d_coef) = primals, tangents
    values = jnp.exp(matmul(of_units, of_rows))
    change = (coef[:, None] * d_units).at[:, -1].add(d_coef)
    tangent = of_rows * matmul(change.T, values) + d_rows * matmul(coef[None] * of_units.T, values)
    return _exp_sum(*primals), tangent.sum(axis=0)
