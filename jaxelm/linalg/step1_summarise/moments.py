"""Step 1 by QR: a triangle that takes in more rows, forgets old ones and joins others.

The QR route, the folds of a cross-validation and streams all use it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.linalg.problem import CentredProblem, Problem
from jaxelm.linalg.products import (
    gram_blocks,
    identity,
    join_gram,
    matmul,
    nonzero,
    safe_sqrt,
    sum_of_squares,
    triangulate,
)
from jaxelm.runtime.batching import any_in_batch
from jaxelm.runtime.chunks import fold_chunks
from jaxelm.runtime.stages import compiled

# Up to this many more rows than columns, Householder QR is as quick, and compiles sooner. That
# covers the joining of two triangles, and a stream's buffer.
_FEW_ROWS = 256
# New rows may outweigh a triangle this many times along each of its rows, and still be added
# through their Gram matrix. The rounding error grows with the square root of that ratio. It is a
# round figure, not tuned.
_MOST_GROWTH = 64


@jax.custom_jvp
def _add_rows(triangle: Array, rows: Array) -> Array:
    """The triangular factor of a triangle above more rows.

    Rows like the earlier ones are nearly orthogonal once they are whitened by the triangle. Their
    Gram matrix then loses nothing, and is quicker than Householder QR. Other rows get that QR.
    """
    if len(rows) <= len(triangle) + _FEW_ROWS:
        return triangulate(triangle, rows)
    eye = identity(triangle)
    # With a tiny pivot in place of zero, a column of zeros stays zero, and any other grows huge.
    white = lax.linalg.triangular_solve(triangle + jnp.finfo(eye.dtype).tiny * eye, rows).T
    gram = eye + join_gram(gram_blocks(white))
    # NaN counts as unlike too.
    unlike = ~(jnp.diagonal(gram) < _MOST_GROWTH).all()

    def by_gram() -> Array:
        # As a change, the product rounds the triangle once, and not once for each of its terms.
        return triangle + matmul(jnp.linalg.cholesky(gram, upper=True) - eye, triangle)

    return lax.cond(any_in_batch(unlike), lambda: triangulate(triangle, rows), by_gram)


class Moments(NamedTuple):
    """The triangular factor of `√weights · [1, [matrix, targets] − shift]`.

    `shift` follows the column means, so a stream may drift far from where it began.
    `tally` holds the total weight, and the numbers of positive and of fractional weights. Each row
    counts in it by how much of the row is remembered.

    In a block from `as_block`, the rows themselves stand in for the `triangle`.
    """

    shift: Array
    triangle: Array
    tally: Array

    @classmethod
    def empty(cls, width: int, dtype: Any) -> "Moments":
        return cls(*(jnp.zeros(shape, dtype) for shape in (width - 1, (width, width), 3)))

    def faded(self, factor: Array) -> "Moments":
        """With every weight multiplied by `factor`."""
        return Moments(self.shift, safe_sqrt(factor) * self.triangle, factor * self.tally)

    def about(self, shift: Array) -> Array:
        """The factor for another shift."""
        return self.triangle + self.triangle[:, :1] * jnp.pad(self.shift - shift, (1, 0))[None]

    def join(self, other: "Moments", factor: Callable[..., Array] = _add_rows) -> "Moments":
        """The moments of both sets of rows. `other` may be a block.

        `factor` makes one triangle of a triangle and more rows.
        """
        tally = self.tally + other.tally
        means = (part.tally[0] / nonzero(tally[0]) * part.shift for part in (self, other))
        shift = lax.stop_gradient(jnp.add(*means))
        return Moments(shift, factor(self.about(shift), other.about(shift)), tally)

    def as_problem(self, units: int, intercept: bool) -> Problem:
        """A few rows with the same moments, from which a stream's derivatives are taken.

        They lie in pairs about the mean, as the sigma points of an unscented filter do.
        """
        ones, rest = self.triangle[:, 0], self.triangle[:, 1:]
        total = nonzero(sum_of_squares(ones))
        offset = matmul(ones, rest) / total
        spread = (rest - jnp.outer(ones, offset)) * jnp.sqrt(len(ones) / total)
        # Beside an intercept, only the change in the mean matters.
        middle = offset - lax.stop_gradient(offset) if intercept else self.shift + offset
        rows = middle[None] + jnp.concatenate([spread, -spread])
        kind, weights = CentredProblem if intercept else Problem, total / len(rows)
        expand = jax.tree_util.Partial(jnp.asarray)
        return kind(expand, rows[:, :units], rows[:, units:], jnp.full(len(rows), weights))


def tally_weights(weights: Array, decay: Any = 1) -> Array:
    """The total weight, and the numbers of positive and of fractional weights, times `decay`."""
    each = jnp.stack([weights, weights > 0, weights % 1 != 0], dtype=weights.dtype)
    return (each * jnp.reshape(decay, (1, -1))).sum(axis=1)


def as_block(problem: Problem, centre: bool = True) -> Moments:
    """A problem's rows about their mean, not yet reduced to a triangle.

    If `centre` is false, the shift is zero, and zeros stand in for the column of ones: a
    reflection on that would only mix large rows into small ones.
    """
    tally = tally_weights(problem.weights)
    mean = problem.columns(problem.pairs, problem.weights / nonzero(tally[0]))[1:].sum(axis=1)
    shift = lax.stop_gradient(centre * mean)
    ones, *rest = problem.parts(problem.pairs, safe_sqrt(problem.weights), shift)
    return Moments(shift, jnp.concatenate([centre * ones, *rest]).T, tally)


@compiled("size", "centre", "skip")
def moments_of(
    problem: Problem,
    size: int,
    centre: bool = True,
    earlier: Moments | None = None,
    skip: bool = True,
) -> Moments:
    """The moments of a problem's rows, taken `size` at a time, and of any `earlier` rows.

    To `skip` the padding at their end rules out derivatives.
    """
    # A lone chunk has no earlier rows to be whitened by, so it takes Householder QR at once.
    lone = skip and not earlier and len(problem.weights) <= size

    def absorb(moments: Moments, pairs: Any, weights: Array) -> Moments:
        block = as_block(problem.on(pairs, weights), centre)
        return moments.join(block, triangulate if lone else _add_rows)

    start = earlier or Moments.empty(problem.width, problem.targets.dtype)
    return fold_chunks(absorb, start, problem.pairs, problem.weights, size, Moments.join, skip)


@_add_rows.defjvp
def _add_rows_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Only `RᵀR` matters, so the tangent need not be triangular, and it exists at any rank."""
    q, triangle = _qr_without_derivative(jnp.concatenate(primals))
    return triangle, matmul(q.T, jnp.concatenate(tangents))


@jax.custom_jvp
def _qr_without_derivative(rows: Array) -> tuple[Array, Array]:
    """A QR that refuses to be differentiated, since a second derivative would be wrong."""
    return tuple(jnp.linalg.qr(rows))  # type: ignore[return-value]


@_qr_without_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "a stream has only first derivatives in its basis and its rows. Use jaxelm.fit for more."
    )
