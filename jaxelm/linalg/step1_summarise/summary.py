"""Step 1: what the solver keeps of the rows, and the stable ways to get it."""

from dataclasses import field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxelm.core.trees import record
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import matmul, nonzero, norm, triangulate
from jaxelm.linalg.step1_summarise.moments import as_block, moments_of
from jaxelm.runtime.blocks import fold_blocks
from jaxelm.runtime.stages import compiled

# A chunk has at least this many rows, and four for each column: enough to outweigh the work on
# the triangle, which is the same for any number of rows.
_LEAST_ROWS = 2048
# Each chunk rounds the triangle again, and those errors add up. So chunks grow where there would
# be more than this many.
_MOST_CHUNKS = 128
# So many additions to a triangle count as one rounding in the error estimate, as in a stream. Each
# moves an entry by half a unit in its last place at most, and the estimate allows for two.
_ADDITIONS_PER_ROUNDING = 16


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
        rows: the first rows of `Z`'s triangular factor. After `by_rows` they are no triangle, but
            the first is still the only one to hold the column of ones.
        gram: the Gram matrix of what those rows leave unexplained.
        spread: the scale of each column of `gram`, against which it was rounded.
        perturbation: `P`, such that rounding moved `rowsᵀ rows` by `Pᵀ E P`.
        roundoff: the size of `E`'s entries, and of the errors in `gram`.
        tally: the total weight, and the numbers of positive and of fractional weights.
        roundings: how many times `rows` was rounded as it took in more data.
        span: the coordinates of all this, if the problem is wide.
        compression: how many rows were mixed into each, if the summary is only to precondition.
            That is the `"compressed"` route.
    """

    shift: Array
    rows: Array
    gram: Array
    spread: Array
    perturbation: Array
    roundoff: Array
    tally: Array
    roundings: Array
    span: Span | None = field(default=None, kw_only=True)
    compression: Any = field(default=None, kw_only=True)


def exact_summary(shift: Array, rows: Array, tally: Array, roundings: Any = 1) -> Summary:
    """The summary whose `rows` hold all the moments, with no Gram matrix beside them."""
    # NumPy makes the parts that hold nothing, so that a plain call compiles nothing for them.
    none: Any = np.zeros((0, rows.shape[1]), rows.dtype)
    zero, roundings = np.array([0, roundings], rows.dtype)
    return Summary(shift, rows, none[:, :0], none[:, 0], none, zero, tally, roundings)


def by_qr(problem: Problem, centre: bool) -> Summary:
    """A summary by QR, chunk after chunk: always stable, and slower than a Gram matrix."""
    rows = len(problem.weights)
    size = max(_LEAST_ROWS, 4 * problem.width, rows // _MOST_CHUNKS)

    def absorb(earlier: Any, pairs: tuple[Any, Array], weights: Array) -> Any:
        return moments_of(problem.on(pairs, weights), size, centre, earlier)

    moments = fold_blocks(absorb, None, problem.pairs, problem.weights, size)
    return exact_summary(*moments, roundings=1 + rows // size / _ADDITIONS_PER_ROUNDING)  # type: ignore[misc]


def by_rows(problem: Problem, centre: bool) -> Summary:
    """A summary that keeps a few rows as they are, and leaves their QR to step 2.

    One Gram–Schmidt step gathers the column of ones into a new first row, as `prepare` expects.
    """
    shift, block, tally = as_block(problem, centre)
    ones = block[:, 0] / nonzero(norm(block[:, 0]))
    first = matmul(ones, block)
    return exact_summary(shift, jnp.vstack([first, block - jnp.outer(ones, first)]), tally)


@compiled("centre")
def by_span(problem: Problem, centre: bool) -> Summary:
    """The summary of a wide problem in the coordinates of its span: rows² work, not units²."""
    units, (shift, block, tally) = problem.units, as_block(problem, centre)
    ones, columns, targets = jnp.split(block.T, [1, 1 + units])
    shifted = norm(columns, axis=1)
    column_norms = jnp.stack([shifted, jnp.hypot(shifted, shift[:units] * jnp.sqrt(tally[0]))])
    # With the large columns first, Householder steps keep the detail of the small ones.
    order = jnp.argsort(-shifted)
    directions, reduced = jnp.linalg.qr(columns[order])
    # The next QR must wait for this one to end: two batched ones at once can hang JAX 0.10.2.
    reduced += 0 * directions[0, 0]
    directions = directions[jnp.argsort(order)]
    # The size of each direction is that of the columns which it mixes, and sets its rounding.
    peak = nonzero(column_norms.max())
    own, given = peak * jnp.sqrt(matmul((column_norms / peak) ** 2, directions**2))
    # A direction that only padding adds holds exact zeros, and so no rounding.
    sizes = own, jnp.where((reduced == 0).all(axis=1), 0, given)
    triangle = triangulate(jnp.concatenate([ones, reduced, targets]).T)
    summary = exact_summary(jnp.pad(shift[units:], (len(reduced), 0)), triangle, tally)
    return replace(summary, span=Span(directions, shift[:units], shifted, sizes))
