"""Step 1 at the speed of matrix products: preconditioned Cholesky QR.

A Gram matrix is rounded against the length of its columns, which buries their small differences.
So the directions that the columns share are taken out first, with a triangular preconditioner
from a sample of the rows (as in Blendenpik: Avron, Maymounkov and Toledo, 2010). What is left is
short, and its Gram matrix keeps the detail.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxelm.core.data import Rows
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
from jaxelm.runtime.chunks import MOST_TERMS, additions_in_turn, few_at_once, sum_chunks
from jaxelm.runtime.stages import compiled

# A sample has at least this many rows, and eight for each column that it preconditions.
_SAMPLE_ROWS = 1024
# No pivot of a preconditioner is below this many times machine epsilon, so it can be inverted.
_FLOOR_IN_EPS = 32
# A product loses digits with its length, so on any device one sums at most this many rows.
_PRODUCT_ROWS = 2048
# One thread takes this many rows at a time.
_BLOCK_ROWS = 4 * _PRODUCT_ROWS


@compiled()
def by_gram(problem: Problem) -> Summary:
    """A summary from one plain Gram matrix. It squares the condition number."""
    mean, deviation = Rows(*problem[1:]).target_moments()
    scale = jnp.pad(deviation, (1 + problem.units, 0), constant_values=1)
    return _summarise(problem, jnp.pad(mean, (problem.units, 0)), scale, jnp.diag(scale)[:1])


def by_sketch(problem: Problem) -> Summary:
    """A summary whose leading columns are preconditioned from a sample of the rows.

    The sample can miss where a narrow unit lives. The summary is then inexact or overflows, which
    the error estimate shows.
    """
    leading = _leading_columns(problem.units)
    sample = _sample(problem, max(_SAMPLE_ROWS, 8 * leading))
    return _summarise(problem, *_factor_sample(sample, leading))


@compiled("units", cold=True)
def in_gram_form(summary: Summary, units: int) -> Summary:
    """An exact summary in the form of `by_sketch`'s, which is ten times cheaper to factor."""
    rows, rest = jnp.split(summary.rows, [leading := _leading_columns(units)])
    spread = norm(rest[:, leading:], axis=0)
    rest = rest[:, leading:] / nonzero(spread)[None]
    gram = matmul(rest.T, rest)
    return replace(
        summary,
        rows=rows,
        gram=gram,
        spread=spread,
        perturbation=0 * rows,
        roundoff=2 * epsilon(rows),
    )


def _leading_columns(units: int) -> int:
    """How many columns a sketch preconditions, with the column of ones.

    Random features are much alike: a few of them explain most of the rest, for little more work.
    It takes one unit in eight up to 256 units, and one in sixteen of any beyond.
    """
    return max(2, 1 + min(units // 8, 16 + units // 16))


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
def _factor_sample(sample: Array, leading: int) -> tuple[Array, Array, Array]:
    """The columns' means, their lengths about those, and the first rows of their factor."""
    total, eps = norm(sample[0]), epsilon(sample)
    shift = matmul(sample[1:], sample[0] / total) / total
    sample = sample - jnp.pad(shift, (1, 0))[:, None] * sample[:1]
    # A constant column leaves only the rounding of its shift.
    scale = nonzero(norm(sample, axis=1) + eps * jnp.pad(jnp.abs(shift), (1, 0)) * total)
    sample = sample / scale[:, None]
    floor = _FLOOR_IN_EPS * eps * jnp.eye(leading, dtype=shift.dtype)
    q, corner = jnp.linalg.qr(jnp.concatenate([floor, sample[:leading].T]))
    return shift, scale, jnp.hstack([corner, matmul(sample[leading:], q[leading:]).T])


def _summarise(problem: Problem, shift: Array, scale: Array, factor: Array) -> Summary:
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
    whiten = _whitener(scale, factor)

    def term(pairs: Any, weights: Array) -> Any:
        leading, matrix, targets = problem.parts(pairs, jnp.sqrt(weights), shift)
        if len(factor) > 1:
            leading, matrix, targets = whiten(leading, matrix, targets)
        else:
            # A plain Gram matrix only scales its targets, whose squares could underflow.
            targets /= scale[-len(targets) :, None]
        # The targets go in front, with the other narrow part: alone, each would be a slow product.
        return gram_blocks(jnp.concatenate([targets, leading]), matrix)

    blocks = problem.sum(term, _PRODUCT_ROWS, skip=True)
    return blocks, tally_weights(problem.weights)


@compiled("outputs")
def _from_gram(
    blocks: Any, tally: Array, shift: Array, scale: Array, factor: Array, outputs: int
) -> Summary:
    """The summary of a pass: the leading columns are factored, and the rest stay a Gram matrix."""
    # The pass put the targets first.
    gram, leading = jnp.roll(join_gram(blocks), -outputs, axis=(0, 1)), len(factor)
    roundoff, squares = _roundoff(tally[1], _PRODUCT_ROWS), jnp.diagonal(gram)
    # Each row may have lost a product that underflowed. A column so short that this matters counts
    # as the longer one whose rounding would be as large.
    underflow = tally[1] * jnp.finfo(gram.dtype).tiny / roundoff
    spread = jnp.sqrt(squares + underflow * (squares > 0))
    gram = gram / nonzero(spread)[:, None] / nonzero(spread)[None]

    # Whitened columns that depend on each other are mere rounding, and need a jitter to factor.
    # If this one is not enough, the summary is NaN, and the solver takes its next route.
    corner, jitter = gram[:leading, :leading], leading**0.5
    lower = jnp.linalg.cholesky(corner + jitter * roundoff * identity(corner))
    coupling = solve_triangular(lower, gram[:leading, leading:], lower=True)
    factor, spread = spread[:leading, None] * factor * scale[None], (spread * scale)[leading:]
    return Summary(
        shift=shift,
        rows=matmul(lower.T, factor) + jnp.pad(coupling * spread[None], ((0, 0), (leading, 0))),
        gram=gram[leading:, leading:] - matmul(coupling.T, coupling),
        spread=spread,
        perturbation=jitter**0.5 * factor,
        roundoff=roundoff,
        tally=tally,
        roundings=jnp.ones_like(roundoff),
    )


def _whitener(scale: Array, factor: Array) -> Callable[..., list[Array]]:
    """Maps a chunk's parts to its whitened leading columns and what they leave of the others."""
    leading = len(factor)
    corner, coupling = jnp.split(factor.T, [leading])
    shrink = 1 / scale[:, None]
    inverse = solve_triangular(corner, identity(corner), lower=True)

    def whiten(ones: Array, matrix: Array, targets: Array) -> list[Array]:
        head = shrink[:leading] * jnp.concatenate([ones, matrix[: leading - 1]])
        white = matmul(inverse, head)
        # One correction makes the product with an inverse as stable as a substitution.
        white = white + matmul(inverse, head - matmul(corner, white))
        cut = [len(matrix) + 1 - leading]
        rest = matrix[leading - 1 :], targets
        tied = zip(rest, jnp.split(shrink[leading:], cut), jnp.split(coupling, cut), strict=True)
        return [white, *(factor * part - matmul(tie, white) for part, factor, tie in tied)]

    return whiten


@compiled("size")
def _sample(problem: Problem, size: int) -> Array:
    """The columns of at most `size` rows, each times a random factor. A mesh adds up several."""

    def term(chunk: Any, weights: Array) -> Array:
        pairs, factors = chunk[0], jnp.sqrt(weights) * scramble(chunk[1], weights.dtype)
        if len(weights) > size:
            # The largest of every `size`th row, which passes over padding and light rows.
            groups = jnp.pad(jnp.abs(factors), (0, -len(factors) % size)).reshape(-1, size)
            picks = size * groups.argmax(axis=0) + jnp.arange(size)
            pairs, factors = jax.tree.map(lambda leaf: leaf[picks], (pairs, factors))
        return problem.columns(pairs, factors)

    index = jnp.arange(len(problem.weights), dtype=jnp.uint32)
    return sum_chunks(term, (problem.pairs, index), problem.weights, len(index))
