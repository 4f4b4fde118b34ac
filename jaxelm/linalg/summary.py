"""What the solver keeps of the rows, and the way to get it by orthogonal steps alone."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxelm.core.chunks import chunk_rows, fold_chunks, sum_chunks
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import matmul, nonzero, norm

_QR_ELEMENTS, _QR_ROWS = 2**22, 2**14
_MOST_FOLDS = 128
_SMALL_WORK = 2**28


class Summary(NamedTuple):
    """The second moments of `Z = √weights · [1, [matrix, targets] − shift]`, for any penalty.

    `ZᵀZ` is `rowsᵀ rows`, plus `spread · gram · spread` in the columns past `len(rows)`.
    Only the second part squares the condition number, and an exact summary has none of it.

    Attributes:
        shift: near the column means.
        rows: the first rows of `Z`'s triangular factor.
        gram: the Gram matrix of what those rows leave unexplained.
        spread: the scale of each column of `gram`, against which it was rounded.
        blur: rounding moved `rowsᵀ rows` by `blurᵀ E blur`, where `E`'s entries are about `noise`.
        noise: the relative rounding error of a Gram matrix's entries.
        tally: the total weight, and the numbers of positive and of fractional weights.
        folds: how many times `rows` was rounded as it took in more data.
    """

    shift: Array
    rows: Array
    gram: Array
    spread: Array
    blur: Array
    noise: Array
    tally: Array
    folds: Array | int = 1

    @property
    def observations(self) -> Array:
        """The number of observations. Whole weights count as repeats, and others do not."""
        total, positive, fractional = self.tally
        return jnp.where(fractional == 0, total, positive)


def exact_summary(shift: Array, triangle: Array, tally: Array) -> Summary:
    """The summary that a whole triangular factor gives."""
    none = triangle[:0]
    return Summary(shift, triangle, none[:, :0], none[:, 0], none, jnp.zeros((), none.dtype), tally)


def tally_weights(weights: Array) -> Array:
    """`Summary.tally`, which adds up over sets of rows."""
    counts = (weights.sum(), (weights > 0).sum(), (weights % 1 != 0).sum())
    return jnp.stack([count.astype(weights.dtype) for count in counts])


def triangulate(*blocks: Array) -> Array:
    """The square triangular factor of blocks of rows."""
    factor = jnp.linalg.qr(jnp.concatenate(blocks), mode="r")
    return jnp.pad(factor, ((0, factor.shape[1] - len(factor)), (0, 0)))


def suits_qr(problem: Problem) -> bool:
    """Whether QR takes milliseconds, or little longer than a sketch. It compiles much sooner."""
    rows = len(problem.weights)
    return rows * problem.width**2 <= _SMALL_WORK or rows <= 4 * problem.units


def by_qr(problem: Problem, centre: bool) -> Summary:
    """A summary by Householder QR, chunk after chunk: always stable, and slow when large."""
    width, dtype = problem.width, problem.targets.dtype
    shift = column_means(problem) if centre else jnp.zeros(width - 1, dtype)

    def absorb(triangle: Array, pairs: Any, weights: Array) -> Array:
        columns = problem.columns(pairs, jnp.sqrt(weights), shift)
        # Without centring, a reflection on the ones would only mix large rows into small ones.
        return triangulate(triangle, (columns if centre else columns.at[0].set(0)).T)

    # Each fold rounds the triangle again, and those errors add up.
    size = max(min(_QR_ELEMENTS // width, _QR_ROWS), 4 * width, len(problem.weights) // _MOST_FOLDS)
    start = jnp.zeros((width, width), dtype)
    triangle = fold_chunks(absorb, start, problem.pairs, problem.weights, size, triangulate)
    summary = exact_summary(shift, triangle, tally_weights(problem.weights))
    return summary._replace(folds=-(-len(problem.weights) // size))


def column_means(problem: Problem) -> Array:
    """The weighted means of `[matrix, targets]`."""
    shares = problem.weights / problem.weights.sum()
    return sum_chunks(
        lambda pairs, part: problem.columns(pairs, part, None)[1:].sum(axis=1),
        problem.pairs,
        shares,
        chunk_rows(problem.width),
    )


class Span(NamedTuple):
    """The few directions that the rows of a wide matrix reach.

    Attributes:
        directions: `(units, rows)`, orthonormal.
        shift: what was taken from each column first.
        sizes: for each direction, the norm of the columns that it mixes, shifted and as given.
    """

    directions: Array
    shift: Array
    sizes: tuple[Array, Array]


def by_span(problem: Problem, centre: bool) -> tuple[Summary, Span]:
    """The summary of a wide problem in the coordinates of its span: rows² work, not units²."""
    units, roots = problem.units, jnp.sqrt(problem.weights)
    shift = column_means(problem) if centre else jnp.zeros(problem.width - 1, roots.dtype)
    ones, columns, targets = jnp.split(problem.columns(problem.pairs, roots, shift), [1, 1 + units])
    shifted = norm(columns, axis=1)
    given = jnp.hypot(shifted, shift[:units] * norm(roots))
    # With the large columns first, Householder steps keep the detail of the small ones.
    order = jnp.argsort(-shifted)
    directions, reduced = jnp.linalg.qr(columns[order])
    directions = directions[jnp.argsort(order)]
    peak = nonzero(given.max())
    sizes = [peak * jnp.sqrt(matmul((s / peak) ** 2, directions**2)) for s in (shifted, given)]
    rows = jnp.concatenate([ones * centre, reduced, targets]).T
    shifts = jnp.concatenate([jnp.zeros_like(roots), shift[units:]])
    summary = exact_summary(shifts, triangulate(rows), tally_weights(problem.weights))
    return summary, Span(directions, shift[:units], (sizes[0], sizes[1]))
