"""Step 1: what the solver keeps of the rows, and how to get it by orthogonal steps alone."""

import math
from dataclasses import field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxelm.core.trees import record
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import matmul, nonzero, norm, triangulate
from jaxelm.linalg.step1_summarise.moments import Moments, moments_of, tally_weights
from jaxelm.runtime.blocks import fold_blocks
from jaxelm.runtime.sharding import device_count
from jaxelm.runtime.stages import compiled

_QR_ELEMENTS, _QR_ROWS = 2**22, 2**14
_MOST_FOLDS, _LONG_WORK = 128, 2**34


class Span(NamedTuple):
    """The few directions that the rows of a wide matrix reach.

    Attributes:
        directions: `(units, rows)`, orthonormal.
        shift: what was taken from each column first.
        lengths: the norm of each column after that.
        sizes: for each direction, the norm of the columns that it mixes, shifted and as given.
    """

    directions: Array
    shift: Array
    lengths: Array
    sizes: tuple[Array, Array]


@record
class Summary:
    """The second moments of `Z = √weights · [1, [matrix, targets] − shift]`, for any penalty.

    `ZᵀZ` is `rowsᵀ rows`, plus `spread · gram · spread` in the columns past `len(rows)`.
    Only the second part squares the condition number, and an exact summary has none of it.

    Attributes:
        shift: near the column means.
        rows: the first rows of `Z`'s triangular factor.
        gram: the Gram matrix of what those rows leave unexplained.
        spread: the scale of each column of `gram`, against which it was rounded.
        perturbation: `P`, such that rounding moved `rowsᵀ rows` by `Pᵀ E P`.
        roundoff: the size of `E`'s entries, and of the errors in `gram`.
        tally: the total weight, and the numbers of positive and of fractional weights.
        folds: how many times `rows` was rounded as it took in more data.
        span: the coordinates of all this, if the problem is wide.
        compression: how many rows were mixed into each, if the summary is only to precondition.
    """

    shift: Array
    rows: Array
    gram: Array
    spread: Array
    perturbation: Array
    roundoff: Array
    tally: Array
    folds: Array
    span: Span | None = field(default=None, kw_only=True)
    compression: Any = field(default=None, kw_only=True)


def exact_summary(shift: Array, triangle: Array, tally: Array, folds: Any = 1) -> Summary:
    """The summary that a whole triangular factor gives."""
    none, (zero, folds) = triangle[:0], (jnp.asarray(n, triangle.dtype) for n in (0, folds))
    return Summary(shift, triangle, none[:, :0], none[:, 0], none, zero, tally, folds)


def by_qr(problem: Problem, centre: bool) -> Summary:
    """A summary by Householder QR, chunk after chunk: always stable, and slow when large."""
    rows, width = len(problem.weights), problem.width
    # Each fold rounds the triangle again, and those errors add up.
    size = max(min(_QR_ELEMENTS // width, _QR_ROWS), 4 * width, rows // _MOST_FOLDS)
    folds = max(math.ceil(rows / size), device_count(problem.rows))

    def fold(earlier: Any, pairs: Any, weights: Array) -> Summary:
        return _fold_rows(Problem(problem.expand, *pairs, weights), earlier, folds, centre, size)

    # Long work goes block by block, so that Ctrl-C is heard.
    block = size if rows * width**2 >= _LONG_WORK else rows
    return fold_blocks(fold, None, problem.pairs, problem.weights, block)  # type: ignore[return-value]


@compiled("centre", "size")
def _fold_rows(problem: Problem, earlier: Any, folds: int, centre: bool, size: int) -> Summary:
    earlier = earlier and Moments(earlier.shift, earlier.rows, earlier.tally)
    return exact_summary(*moments_of(problem, size, centre, earlier), folds)


@compiled("centre")
def by_span(problem: Problem, centre: bool) -> Summary:
    """The summary of a wide problem in the coordinates of its span: rows² work, not units²."""
    units, roots = problem.units, jnp.sqrt(problem.weights)
    shares = problem.weights / problem.weights.sum()
    shift = centre * problem.columns(problem.pairs, shares)[1:].sum(axis=1)
    ones, columns, targets = problem.parts(problem.pairs, roots, shift)
    shifted = norm(columns, axis=1)
    both = jnp.stack([shifted, jnp.hypot(shifted, shift[:units] * norm(roots))])
    # With the large columns first, Householder steps keep the detail of the small ones.
    order = jnp.argsort(-shifted)
    directions, reduced = jnp.linalg.qr(columns[order])
    directions = directions[jnp.argsort(order)]
    peak = nonzero(both.max())
    own, given = peak * jnp.sqrt(matmul((both / peak) ** 2, directions**2))
    # A direction that only padding adds holds exact zeros, and so no rounding.
    sizes = own, jnp.where((reduced == 0).all(axis=1), 0, given)
    rows = jnp.concatenate([ones * centre, reduced, targets]).T
    shifts = jnp.concatenate([jnp.zeros_like(roots), shift[units:]])
    summary = exact_summary(shifts, triangulate(rows), tally_weights(problem.weights))
    return replace(summary, span=Span(directions, shift[:units], shifted, sizes))
