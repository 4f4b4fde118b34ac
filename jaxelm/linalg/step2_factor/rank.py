"""Step 2 for a singular system: finding the directions that the data does not determine."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxelm.core.trees import all_finite, select
from jaxelm.linalg.products import epsilon, matmul, norm, probes, triangulate
from jaxelm.linalg.step2_factor.triangular import NullSpace, Triangular
from jaxelm.runtime.stages import when

# The rank is beyond doubt if the least singular value kept is this many times the cutoff.
_CLEAR_GAP = 30


def with_null_space(factor: Any) -> Any:
    """A `Triangular` or an `Inverse` that records its null space, though that be empty."""
    zeros = jnp.zeros_like(factor.triangle)
    return factor._replace(null=factor.null or NullSpace(zeros, zeros[0, 0], jnp.bool_(True)))


def may_be_singular(condition: Any, scale: Array) -> Any:
    """Whether a factor of this condition could have a singular value below the cutoff.

    The condition is a random estimate, so it gets a margin of 16. NaN counts as singular.
    """
    return (16 * condition * _cutoff(len(scale) ** 0.5, scale) > 1) | (condition != condition)


def reveal(factor: Triangular, roots: Array, scale: Array, can_be_singular: Array) -> Triangular:
    """A regular factor that pins the null space to zero.

    The SVD that this takes runs only where the factor looks singular. It never runs if
    the penalty rules out that the system `can_be_singular`.
    """
    lengths, regular = jnp.hypot(1, roots), with_null_space(factor)
    condition = norm(factor.solve_transposed(lengths[:, None] * probes(len(roots), roots.dtype)))
    suspect = may_be_singular(condition, scale) & can_be_singular & all_finite(factor)

    def pinned() -> Triangular:
        # LAPACK's SVD may never return from NaN.
        result = _pin(
            factor._replace(triangle=jnp.where(suspect, factor.triangle, 0)), lengths, scale
        )
        return select(suspect & (result.null.size > 0), result, regular)  # type: ignore[union-attr]

    return when(suspect, pinned, regular)


def damped(roots: Array) -> Array:
    """A penalty's roots, raised to where they hold down what rounding leaves undetermined.

    Where singular values fall smoothly to rounding, this does what `reveal` does, with no SVD.
    """
    return jnp.hypot(roots, _cutoff(1, roots))


def _cutoff(largest: Any, like: Array) -> Any:
    """The singular value below which a matrix of unit columns holds only rounding.

    It allows for a few roundings of each entry, and for the SVD's own error, which grows with the
    `largest` value. It does not grow with the number of rows.
    """
    return float(epsilon(like)) * (8 + 2 * largest)


def _pin(factor: Triangular, lengths: Array, scale: Array) -> Triangular:
    """The factor with one more equation for each null vector, which sets its share to zero."""
    units = len(lengths)
    _, values, vectors = jnp.linalg.svd(factor.triangle / lengths[None])
    cutoff = _cutoff(values[0], values)
    null = values[::-1] <= cutoff
    gap = jnp.where(values > cutoff, values, jnp.inf).min() / cutoff
    vectors = jnp.where(null[:, None], vectors[::-1], 0)
    pins = jnp.pad(vectors * lengths[None], ((0, 0), (0, factor.targets.shape[1])))
    top = triangulate(jnp.hstack([factor.triangle, factor.targets]), pins)[:units]

    # A column that takes no part in any dependence holds only rounding, which a small scale
    # would magnify into a false direction. It is dropped, if the vectors stay null without it.
    involved = norm(vectors, axis=0) > jnp.minimum(1 / gap, 1e-3)
    trimmed = jnp.where(involved[None], vectors / lengths[None], 0)
    harmless = norm(matmul(factor.triangle, trimmed.T), axis=0).max() <= 4 * cutoff
    directions = (jnp.where(harmless, trimmed, vectors / lengths[None]) / scale[None]).T
    order = jnp.argsort(-jnp.abs(directions).max(axis=1))
    q = jnp.where(null[None], jnp.linalg.qr(directions[order])[0][jnp.argsort(order)], 0)
    space = NullSpace(matmul(q, q.T), null.sum().astype(values.dtype), gap > _CLEAR_GAP)
    return Triangular(top[:, :units], top[:, units:], null=space)
