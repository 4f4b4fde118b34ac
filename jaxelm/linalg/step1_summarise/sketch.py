"""Step 1 at the speed of matrix products: preconditioned Cholesky QR.

A Gram matrix is rounded against the length of its columns, which buries their small differences.
So the directions that the columns share are taken out first, with a triangular preconditioner
from a sketch of the rows (as in Blendenpik: Avron, Maymounkov and Toledo, 2010). What is left is
short, and its Gram matrix keeps the detail. Passes that repeat this with a complete factor are
shifted Cholesky QR (Fukaya, Kannan, Nakatsukasa, Yamamoto and Yanagisawa, 2020).
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import (
    epsilon,
    gram_blocks,
    identity,
    join_gram,
    matmul,
    nonzero,
    norm,
    scramble,
)
from jaxelm.linalg.step1_summarise.moments import tally_weights
from jaxelm.linalg.step1_summarise.summary import Summary
from jaxelm.runtime.blocks import sum_blocks
from jaxelm.runtime.chunks import MOST_TERMS, additions_in_turn, few_at_once, per_lane, sum_chunks
from jaxelm.runtime.sharding import device_count
from jaxelm.runtime.stages import compiled

# A sketch has at least this many rows, and eight for each column that it preconditions.
_SKETCH_ROWS = 1024
# No pivot of a preconditioner is below this many times machine epsilon, so it can be inverted.
_FLOOR_IN_EPS = 32
# A product loses digits with its length, so on any device one sums at most this many rows.
_PRODUCT_ROWS = 2048
# One thread takes this many rows at a time.
_BLOCK_ROWS = 4 * _PRODUCT_ROWS


@compiled()
def by_gram(problem: Problem) -> Summary:
    """A summary from one plain Gram matrix. It squares the condition number."""
    shares = problem.weights / problem.weights.sum()
    shift = jnp.pad((shares[:, None] * problem.targets).sum(axis=0), (problem.units, 0))
    return _summarise(problem, shift, None, None)


def by_sketch(problem: Problem, sample: bool) -> Summary:
    """A summary whose leading columns are preconditioned from a sketch of the rows.

    To `sample` the rows saves a pass. It can miss where a narrow unit lives, and the summary then
    comes out inexact or overflows.
    """
    leading = _leading_columns(problem.units)
    sketch = _sketch(problem, max(_SKETCH_ROWS, 8 * leading), sample)
    return _summarise(problem, *_factor_sketch(sketch, leading))


def by_preconditioner(problem: Problem, rough: Summary) -> Summary:
    """A summary with every column preconditioned by an earlier one in triangular form."""
    return _summarise(problem, rough.shift, *_regular_factor(rough.rows))


@compiled("units", cold=True)
def in_gram_form(summary: Summary, units: int) -> Summary:
    """An exact summary in the form of `by_sketch`'s, which is ten times cheaper to factor."""
    rows, rest = jnp.split(summary.rows, [leading := _leading_columns(units)])
    spread = norm(rest[:, leading:], axis=0)
    rest = rest[:, leading:] / nonzero(spread)[None]
    roundoff = _roundoff(jnp.asarray(len(rest), rows.dtype), len(rest))
    gram = matmul(rest.T, rest)
    return replace(
        summary, rows=rows, gram=gram, spread=spread, perturbation=0 * rows, roundoff=roundoff
    )


@compiled()
def in_triangular_form(summary: Summary) -> Summary:
    """A summary with its Gram matrix factored too. It is accurate enough only to precondition.

    If the summary overflowed, the triangle is the identity.
    """
    lower, _ = _shifted_cholesky(summary.gram, summary.roundoff)
    rest = jnp.pad(lower.T * summary.spread[None], ((0, 0), (len(summary.rows), 0)))
    rows = jnp.concatenate([summary.rows, rest])
    rows = jnp.where(jnp.isfinite(rows).all(), rows, identity(rows))
    none = rows[:0, :0]
    return replace(summary, rows=rows, gram=none, spread=none.ravel(), perturbation=rows)


def _leading_columns(units: int) -> int:
    """How many columns a sketch preconditions, with the column of ones.

    Random features are much alike: a few of them explain most of the rest, for little more work.
    """
    return 1 + min(units // 8, 16 + units // 16)


def _roundoff(rows: Array, size: int) -> Array:
    """The relative rounding error of a Gram matrix whose rows were summed in chunks of `size`.

    Errors add up like a random walk, whose steps are the additions that follow one another: those
    of chunks within a group, of the groups, and of the terms within one product.
    """
    chunks = rows / size
    steps = jnp.minimum(chunks, MOST_TERMS) + jnp.minimum(chunks / MOST_TERMS, MOST_TERMS)
    steps += additions_in_turn(jnp.minimum(rows, size))
    return epsilon(rows) * (1 + jnp.sqrt(steps) / 6)


@compiled("leading")
def _factor_sketch(sketch: Array, leading: int) -> tuple[Array, Array, Array]:
    """The columns' means, their lengths about those, and the first rows of their factor."""
    total, eps = norm(sketch[0]), epsilon(sketch)
    shift = matmul(sketch[1:], sketch[0] / total) / total
    sketch = sketch - jnp.pad(shift, (1, 0))[:, None] * sketch[:1]
    # A constant column leaves only the rounding of its shift.
    scale = nonzero(norm(sketch, axis=1) + eps * jnp.pad(jnp.abs(shift), (1, 0)) * total)
    sketch = sketch / scale[:, None]
    floor = _FLOOR_IN_EPS * eps * jnp.eye(leading, dtype=shift.dtype)
    q, corner = jnp.linalg.qr(jnp.concatenate([floor, sketch[:leading].T]))
    return shift, scale, jnp.hstack([corner, matmul(sketch[leading:], q[leading:]).T])


@compiled()
def _regular_factor(triangle: Array) -> tuple[Array, Array]:
    """The lengths of a triangle's columns, and the triangle of unit columns with no zero pivot."""
    scale, floor = nonzero(norm(triangle, axis=0)), epsilon(triangle)
    triangle = triangle / scale[None]
    lost = jnp.eye(len(triangle), dtype=bool) & (jnp.abs(triangle) < floor)
    return scale, jnp.where(lost, floor, triangle)


def _summarise(problem: Problem, shift: Array, scale: Any, factor: Any) -> Summary:
    """One pass: the Gram matrix of `Z / scale` preconditioned by `factor`, as a summary."""
    stage = few_at_once(_gram_pass, min(_PRODUCT_ROWS, len(problem.weights)) * problem.width)
    shared = (problem.expand, shift, scale, factor)
    blocks, tally = sum_blocks(stage, shared, problem.pairs, problem.weights, _BLOCK_ROWS)
    return _from_gram(blocks, tally, shift, scale, factor, problem.targets.shape[1])


@compiled()
def _gram_pass(shared: Any, pairs: tuple[Any, Array], weights: Array) -> Any:
    """The blocks of the preconditioned Gram matrix of some rows, and their `Summary.tally`."""
    expand, shift, scale, factor = shared
    problem = Problem(expand, *pairs, weights)
    whiten = None if factor is None else _whitener(scale, factor)

    def term(pairs: Any, weights: Array) -> Any:
        parts = problem.parts(pairs, jnp.sqrt(weights), shift)
        first, *others = parts if whiten is None else whiten(*parts)
        # The targets go in front, with the other narrow part: alone, each would be a slow product.
        return gram_blocks(jnp.concatenate([*others[1:], first]), *others[:1])

    blocks = problem.sum(term, _PRODUCT_ROWS, skip=True)
    return blocks, tally_weights(problem.weights)


@compiled("outputs")
def _from_gram(
    blocks: Any, tally: Array, shift: Array, scale: Any, factor: Any, outputs: int
) -> Summary:
    """The summary of a pass: the leading columns are factored, and the rest stay a Gram matrix."""
    gram, width, dtype = join_gram(blocks), 1 + len(shift), shift.dtype
    if factor is None or len(factor) < width:
        # The pass put the targets first.
        gram = jnp.roll(gram, -outputs, axis=(0, 1))
    roundoff, spread = _roundoff(tally[1], _PRODUCT_ROWS), jnp.sqrt(jnp.diagonal(gram))
    gram = gram / nonzero(spread)[:, None] / nonzero(spread)[None]

    factor = jnp.eye(1, width, dtype=dtype) if factor is None else factor
    scale, leading = jnp.ones(width, dtype) if scale is None else scale, len(factor)
    lower, jitter = _shifted_cholesky(gram[:leading, :leading], roundoff)
    coupling = solve_triangular(lower, gram[:leading, leading:], lower=True)
    factor, spread = spread[:leading, None] * factor * scale[None], (spread * scale)[leading:]
    return Summary(
        shift=shift,
        rows=matmul(lower.T, factor) + jnp.pad(coupling * spread[None], ((0, 0), (leading, 0))),
        gram=gram[leading:, leading:] - matmul(coupling.T, coupling),
        spread=spread,
        perturbation=jnp.sqrt(jitter / roundoff) * factor,
        roundoff=roundoff,
        tally=tally,
        roundings=jnp.ones((), dtype),
    )


def _whitener(scale: Any, factor: Array) -> Callable[..., list[Array]]:
    """Maps a chunk's parts to its whitened leading columns and what they leave of the others."""
    leading, width = factor.shape
    corner, coupling = jnp.split(factor.T, [leading])
    shrink = 1 / scale[:, None]

    def whiten_all(*parts: Array) -> list[Array]:
        columns = shrink * jnp.concatenate(parts)
        return [solve_triangular(per_lane(corner, columns), columns, lower=True)]

    if leading == width:
        return whiten_all
    inverse = solve_triangular(corner, identity(corner), lower=True)

    def whiten_leading(ones: Array, matrix: Array, targets: Array) -> list[Array]:
        head = shrink[:leading] * jnp.concatenate([ones, matrix[: leading - 1]])
        white = matmul(inverse, head)
        # One correction makes the product with an inverse as stable as a substitution.
        white = white + matmul(inverse, head - matmul(corner, white))
        cut = [len(matrix) + 1 - leading]
        rest = matrix[leading - 1 :], targets
        tied = zip(rest, jnp.split(shrink[leading:], cut), jnp.split(coupling, cut), strict=True)
        return [white, *(factor * part - matmul(tie, white) for part, factor, tie in tied)]

    return whiten_leading


@compiled("size", "sample")
def _sketch(problem: Problem, size: int, sample: bool) -> Array:
    """A sum of chunks, each row times a random factor: few rows with much the same moments."""

    def term(chunk: Any, weights: Array) -> Array:
        pairs, factors = chunk[0], jnp.sqrt(weights) * scramble(chunk[1], weights.dtype)
        if len(weights) > size:
            # The largest of every `size`th row, which passes over padding and light rows.
            groups = jnp.pad(jnp.abs(factors), (0, -len(factors) % size)).reshape(-1, size)
            picks = size * groups.argmax(axis=0) + jnp.arange(size)
            pairs, factors = jax.tree.map(lambda leaf: leaf[picks], (pairs, factors))
        columns = problem.columns(pairs, factors)
        if device_count(problem.rows) == 1:
            return columns
        # What crosses between devices is summed down to a square.
        columns = jnp.pad(columns, ((0, 0), (0, -len(factors) % len(columns))))
        return columns.reshape(len(columns), -1, len(columns)).sum(axis=1)

    index = jnp.arange(len(problem.weights), dtype=jnp.uint32)
    rows = len(index) if sample else size
    return sum_chunks(term, (problem.pairs, index), problem.weights, rows, skip=True)


def _shifted_cholesky(gram: Array, roundoff: Any) -> tuple[Array, Array]:
    """The lower factor of a Gram matrix with entries up to 1, and the jitter that it took.

    The jitter on the diagonal starts at `roundoff`, and grows eightfold until Cholesky succeeds.
    """
    eye = identity(gram)

    def attempt(last: tuple[Array, Array]) -> tuple[Array, Array]:
        jitter = 8 * last[1]
        return lax.linalg.cholesky(gram + jitter * eye, symmetrize_input=False), jitter

    def failed(last: tuple[Array, Array]) -> Array:
        return jnp.isnan(last[0][-1, -1]) & (last[1] < 2**14 * roundoff)

    return lax.while_loop(failed, attempt, (eye * jnp.nan, jnp.asarray(roundoff / 8, gram.dtype)))
