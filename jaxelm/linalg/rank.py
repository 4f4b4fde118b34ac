"""Finding the directions that the data does not determine."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxelm.core.transforms import all_finite, any_member, select
from jaxelm.linalg.probes import probes
from jaxelm.linalg.products import matmul, norm
from jaxelm.linalg.summary import triangulate
from jaxelm.linalg.system import Factor

_CLEAR_GAP = 30


class NullSpace(NamedTuple):
    """Undetermined directions of the coefficients.

    Attributes:
        projector: orthogonal, onto those directions, in the columns' own units.
        size: how many there are.
        clear: whether they lie well apart from the others, so that the rank is not in doubt.
    """

    projector: Array
    size: Array
    clear: Array


def no_null_space(like: Array) -> NullSpace:
    """The null space of a regular matrix."""
    return NullSpace(jnp.zeros_like(like), jnp.zeros((), like.dtype), jnp.bool_(True))


def reveal(
    factor: Factor, roots: Array, scale: Array, allowed: Array, always: bool
) -> tuple[Factor, NullSpace]:
    """A regular factor that pins the null space to zero, and that null space.

    The SVD that this takes runs only where the factor looks singular, unless `always`.
    """
    lengths = jnp.hypot(1, roots)
    regular = factor, no_null_space(factor.triangle)
    weakness = norm(factor.solve_transposed(lengths[:, None] * probes(len(roots), roots.dtype)))
    suspect = ~(4 * weakness * _cutoff(jnp.sqrt(len(roots)), roots) < 1) | always
    suspect &= allowed & all_finite(factor)

    def pinned() -> tuple[Factor, NullSpace]:
        # LAPACK's SVD may never return from NaN.
        finite = factor._replace(triangle=jnp.where(suspect, factor.triangle, 0))
        result = _pin(finite, lengths, scale)
        return select(suspect & (result[1].size > 0), result, regular)

    return lax.cond(any_member(suspect), pinned, lambda: regular)


def _cutoff(largest: Array, like: Array) -> Array:
    """Singular values of unit columns below this are rounding. It does not grow with the rows."""
    return jnp.finfo(like.dtype).eps * (8 + 2 * largest)


def _pin(factor: Factor, lengths: Array, scale: Array) -> tuple[Factor, NullSpace]:
    units = len(lengths)
    _, values, vectors = jnp.linalg.svd(factor.triangle / lengths[None])
    cutoff = _cutoff(values[0], values)
    null = values[::-1] <= cutoff
    gap = jnp.where(values > cutoff, values, jnp.inf).min() / cutoff
    vectors = jnp.where(null[:, None], vectors[::-1], 0)
    pins = jnp.pad(vectors * lengths[None], ((0, 0), (0, factor.targets.shape[1])))
    top = triangulate(jnp.concatenate([factor.triangle, factor.targets], axis=1), pins)[:units]

    # A column that takes no part in any dependence holds only rounding, which a small scale
    # would magnify into a false direction.
    involved = norm(vectors, axis=0) > jnp.minimum(1 / gap, 1e-3)
    directions = jnp.where(involved[None], vectors / (lengths * scale)[None], 0).T
    order = jnp.argsort(-jnp.abs(directions).max(axis=1))
    q = jnp.where(null[None], jnp.linalg.qr(directions[order])[0][jnp.argsort(order)], 0)
    space = NullSpace(matmul(q, q.T), null.sum().astype(values.dtype), gap > _CLEAR_GAP)
    return Factor(top[:, :units], top[:, units:], factor.spread), space
