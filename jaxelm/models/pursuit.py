"""Placing Gaussian units where a model's errors are, by matching pursuit."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.core.chunks import chunk_rows, sum_chunks
from jaxelm.geometry.clustering import draw_rows
from jaxelm.geometry.distances import squared_distances
from jaxelm.linalg.products import matmul, nonzero

_CANDIDATES = 64
# The widths on trial, in typical distances from a row to the mean.
_WIDTHS = tuple(0.6**power for power in range(1, 9))


def pursue(
    key: Array, z: Array, residuals: Array, shares: Array, units: int, detrend: bool
) -> tuple[Array, Array]:
    """Each unit in turn takes the row and the width that explain most of what is left.

    Args:
        key: draws the rows on trial, those with large residuals more often.
        z: `(rows, inputs)`, standardised.
        residuals: `(rows, outputs)`.
        shares: row weights that sum to one.
        units: how many to place.
        detrend: leave to a linear rule whatever it could explain.

    Returns:
        `(units,)` indices of the rows at the centres, and `(units,)` widths.
    """
    z, residuals, shares = lax.stop_gradient((z, residuals, shares))
    residuals = residuals / nonzero(jnp.abs(residuals).max())
    covariance = matmul(z.T * shares[None], z)
    widths = jnp.asarray(_WIDTHS, z.dtype) * jnp.sqrt(nonzero(jnp.trace(covariance)))
    precision = jnp.linalg.pinv(covariance, rtol=1e-4, hermitian=True) if detrend else None

    def responses(z: Array, centers: Array, widths: Array) -> Array:
        q = squared_distances(z, centers, jnp.zeros((1, 1), z.dtype))
        return jnp.exp(-q[None] / (2 * jnp.square(widths)[:, None, None]))

    def place(left: Array, draws: Array) -> tuple[Array, tuple[Array, Array]]:
        # Half of the draws favour large residuals doubly, to find the rarest exceptions.
        odds = jnp.square(left).sum(axis=1)
        rows = jnp.append(draw_rows(shares * odds, draws[0]), draw_rows(shares * odds**2, draws[1]))

        def moments(chunk: tuple[Array, Array], weights: Array) -> tuple[Array, Array]:
            p = responses(chunk[0], z[rows], widths)
            return matmul((weights[:, None] * chunk[1]).T, p), matmul(weights, p * p)

        size = chunk_rows(_CANDIDATES * len(_WIDTHS))
        pull, mass = sum_chunks(moments, (z, left), shares, size)
        # One more row, of residual zero, makes a lone outlier a poor prize.
        heights = pull / (mass + shares[rows][None])[:, None]
        width, row = jnp.divmod((heights * pull).sum(axis=1).argmax(), _CANDIDATES)
        left -= (
            responses(z, z[rows[row]][None], widths[width][None])[0] * heights[width, :, row][None]
        )
        if precision is not None:
            left -= matmul(shares, left)[None]
            left -= matmul(z, matmul(precision, matmul(z.T, shares[:, None] * left)))
        return left, (rows[row], widths[width])

    draws = jax.random.uniform(key, (units * _CANDIDATES,), jnp.float32).reshape(units, 2, -1)
    return lax.scan(place, residuals, draws.astype(z.dtype))[1]
