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

# One QR takes at most this many numbers and this many rows, which bounds its memory.
_QR_ELEMENTS, _QR_ROWS = 2**22, 2**14
# Each chunk rounds the triangle again, and those errors add up. So chunks grow past the bounds
# above where there would be more than this many.
_MOST_CHUNKS = 128
# From this many rows × columns², the work goes block by block, so that Ctrl-C is heard.
_LONG_WORK = 2**34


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
        roundings: how many times `rows` was rounded as it took in more data.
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
    roundings: Array
    span: Span | None = field(default=None, kw_only=True)
    compression: Any = field(default=None, kw_only=True)


def exact_summary(shift: Array, triangle: Array, tally: Array, roundings: Any = 1) -> Summary:
    """The summary that a complete triangular factor gives."""
    none, (zero, roundings) = triangle[:0], (jnp.asarray(n, triangle.dtype) for n in (0, roundings))
    return Summary(shift, triangle, none[:, :0], none[:, 0], none, zero, tally, roundings)


def by_qr(problem: Problem, centre: bool) -> Summary:
    """A summary by Householder QR, chunk after chunk: always stable, and slow when large."""
    rows, width = len(problem.weights), problem.width
    size = max(min(_QR_ELEMENTS // width, _QR_ROWS), 4 * width, rows // _MOST_CHUNKS)
    roundings = max(math.ceil(rows / size), device_count(problem.rows))

    def absorb(earlier: Any, pairs: tuple[Any, Array], weights: Array) -> Summary:
        return _absorb_rows(
            Problem(problem.expand, *pairs, weights), earlier, roundings, centre, size
        )

    block = size if rows * width**2 >= _LONG_WORK else rows
    return fold_blocks(absorb, None, problem.pairs, problem.weights, block)  # type: ignore[return-value]


@compiled("centre", "size")
def _absorb_rows(
    problem: Problem, earlier: Any, roundings: int, centre: bool, size: int
) -> Summary:
    earlier = earlier and Moments(earlier.shift, earlier.rows, earlier.tally)
    return exact_summary(*moments_of(problem, size, centre, earlier), roundings)


@compiled("centre")
def by_span(problem: Problem, centre: bool) -> Summary:
    """The summary of a wide problem in the coordinates of its span: rows² work, not units²."""
    units, roots = problem.units, jnp.sqrt(problem.weights)
    shares = problem.weights / problem.weights.sum()
    shift = centre * problem.columns(problem.pairs, shares)[1:].sum(axis=1)
    ones, columns, targets = problem.parts(problem.pairs, roots, shift)
    shifted = norm(columns, axis=1)
    column_norms = jnp.stack([shifted, jnp.hypot(shifted, shift[:units] * norm(roots))])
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
    rows = jnp.concatenate([ones * centre, reduced, targets]).T
    shifts = jnp.concatenate([jnp.zeros_like(roots), shift[units:]])
    summary = exact_summary(shifts, triangulate(rows), tally_weights(problem.weights))
    return replace(summary, span=Span(directions, shift[:units], shifted, sizes))
