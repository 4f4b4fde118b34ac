"""Summaries at the speed of matrix products.

A Gram matrix is rounded against the length of its columns, which buries their small differences.
So the directions that the columns share are taken out first, as a rough triangular factor, the
frame, describes them. What is left is short, and its Gram matrix keeps the detail.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxelm.core.chunks import MOST_TERMS, chunk_rows, per_lane, sum_chunks
from jaxelm.core.sharding import device_count
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import gram_blocks, join_gram, matmul, nonzero, norm
from jaxelm.linalg.summary import Summary, tally_weights

_SKETCH_CHUNKS = 4
_FLOOR_IN_EPS = 32
_NARROW, _PRODUCT_ROWS = 128, 2048


def by_gram(problem: Problem) -> Summary:
    """A summary from one plain Gram matrix. It squares the condition number."""
    shares = problem.weights / problem.weights.sum()
    shift = jnp.pad((shares[:, None] * problem.targets).sum(axis=0), (problem.units, 0))
    return _summarise(problem, shift, None, None)


def by_sketch(problem: Problem, sample: bool = False) -> Summary:
    """A summary whose leading columns are whitened, with a frame from a sketch of the rows.

    To `sample` the rows saves a pass. It can miss where a narrow unit lives, and the summary then
    comes out blurred or overflows.
    """
    # Random features decay fast: a few of them explain most of the rest, for little more work.
    leading = 1 + min(problem.units // 8, 16 + problem.units // 16)
    sketch = _sketch(problem, chunk_rows(problem.width, least=6 * leading), sample)
    ones = sketch[0] / norm(sketch[0])
    shift = matmul(sketch[1:], ones) / norm(sketch[0])
    sketch = sketch - jnp.pad(shift, (1, 0))[:, None] * sketch[:1]
    # A constant column leaves only the rounding of its shift.
    floor = jnp.finfo(shift.dtype).eps * jnp.pad(jnp.abs(shift), (1, 0)) * norm(sketch[0])
    scale = nonzero(norm(sketch, axis=1) + floor)
    sketch = sketch / scale[:, None]
    floor = _FLOOR_IN_EPS * jnp.finfo(shift.dtype).eps * jnp.eye(leading, dtype=shift.dtype)
    q, corner = jnp.linalg.qr(jnp.concatenate([floor, sketch[:leading].T]))
    frame = jnp.concatenate([corner, matmul(sketch[leading:], q[leading:]).T], axis=1)
    return _summarise(problem, shift, scale, frame)


def completed(summary: Summary) -> Array:
    """A whole triangular factor to serve as a frame; the identity, if the summary overflowed."""
    lower, _ = _cholesky(summary.gram, summary.noise)
    rest = jnp.pad(lower.T * summary.spread[None], ((0, 0), (len(summary.rows), 0)))
    triangle = jnp.concatenate([summary.rows, rest])
    return jnp.where(
        jnp.isfinite(triangle).all(), triangle, jnp.eye(len(triangle), dtype=rest.dtype)
    )


def by_frame(problem: Problem, shift: Array, triangle: Array) -> Summary:
    """A summary with every column whitened by an earlier, rougher `triangle`."""
    scale = nonzero(norm(triangle, axis=0))
    frame = triangle / scale[None]
    floor = jnp.finfo(frame.dtype).eps
    pivots = jnp.where(jnp.abs(frame) < floor, floor, frame)
    frame = jnp.where(jnp.eye(len(frame), dtype=bool), pivots, frame)
    return _summarise(problem, shift, scale, frame)


def _summarise(problem: Problem, shift: Array, scale: Array | None, frame: Array | None) -> Summary:
    """One pass: the Gram matrix of `Z / scale` whitened by `frame`, put back in `Z`'s terms."""
    width, dtype = problem.width, shift.dtype
    whiten = None if frame is None else _whitener(scale, frame)

    def term(pairs: Any, weights: Array) -> Any:
        parts = problem.parts(pairs, jnp.sqrt(weights), shift)
        first, *others = parts if whiten is None else whiten(*parts)
        # The targets go in front, with the other narrow part: alone, each would be a slow product.
        return gram_blocks(jnp.concatenate([*others[1:], first]), *others[:1])

    # A product loses digits with its length, so a narrow matrix gets no longer chunks.
    size = chunk_rows(max(width, _NARROW), least=_PRODUCT_ROWS)
    gram = join_gram(sum_chunks(term, problem.pairs, problem.weights, size))
    if frame is None or len(frame) < width:
        gram = jnp.roll(gram, -problem.targets.shape[1], axis=(0, 1))
    # Rounding errors add up like a random walk, within a product and from one to the next.
    chunks = len(problem.weights) / size
    steps = min(chunks, MOST_TERMS) + min(chunks / MOST_TERMS, MOST_TERMS)
    steps += min(len(problem.weights), size) / 256
    noise = jnp.finfo(dtype).eps * (1 + math.sqrt(steps) / 6)
    spread = jnp.sqrt(jnp.diagonal(gram))
    gram = gram / nonzero(spread)[:, None] / nonzero(spread)[None]

    frame = jnp.eye(1, width, dtype=dtype) if frame is None else frame
    scale = jnp.ones(width, dtype) if scale is None else scale
    leading = len(frame)
    lower, jitter = _cholesky(gram[:leading, :leading], noise)
    coupling = solve_triangular(lower, gram[:leading, leading:], lower=True)
    frame, spread = spread[:leading, None] * frame * scale[None], (spread * scale)[leading:]
    return Summary(
        shift=shift,
        rows=matmul(lower.T, frame) + jnp.pad(coupling * spread[None], ((0, 0), (leading, 0))),
        gram=gram[leading:, leading:] - matmul(coupling.T, coupling),
        spread=spread,
        blur=jnp.sqrt(jitter / noise) * frame,
        noise=jnp.asarray(noise, dtype),
        tally=tally_weights(problem.weights),
    )


def _whitener(scale: Any, frame: Array) -> Callable[..., list[Array]]:
    """Maps a chunk's parts to its whitened leading columns and what they leave of the others."""
    leading, width = frame.shape
    corner, coupling = jnp.split(frame.T, [leading])
    shrink = 1 / scale[:, None]

    def whiten_all(*parts: Array) -> list[Array]:
        columns = shrink * jnp.concatenate(parts)
        return [solve_triangular(per_lane(corner, columns), columns, lower=True)]

    if leading == width:
        return whiten_all
    inverse = solve_triangular(corner, jnp.eye(leading, dtype=frame.dtype), lower=True)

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


def _sketch(problem: Problem, size: int, sample: bool) -> Array:
    """A sum of chunks, each row times a random factor: few rows with much the same moments."""
    stride = max(len(problem.weights) // (_SKETCH_CHUNKS * size), 1) if sample else 1

    def term(chunk: Any, weights: Array) -> Array:
        (pairs, index), weights = _thin(chunk, weights, stride)
        columns = problem.columns(pairs, jnp.sqrt(weights) * _scramble(index, weights.dtype), None)
        if device_count(problem.rows) == 1:
            return columns
        # What crosses between devices is folded down to a square.
        columns = jnp.pad(columns, ((0, 0), (0, -len(weights) % len(columns))))
        return columns.reshape(len(columns), -1, len(columns)).sum(axis=1)

    index = jnp.arange(len(problem.weights), dtype=jnp.uint32)
    return sum_chunks(term, (problem.pairs, index), problem.weights, stride * size)


def _thin(chunk: Any, weights: Array, stride: int) -> tuple[Any, Array]:
    """The heaviest of every `stride` rows."""
    if stride == 1:
        return chunk, weights
    groups = jnp.pad(weights, (0, -len(weights) % stride)).reshape(-1, stride)
    picks = stride * jnp.arange(len(groups)) + groups.argmax(axis=1)
    return jax.tree.map(lambda leaf: leaf[picks], (chunk, weights))


def _scramble(index: Array, dtype: Any) -> Array:
    """A hash of each index in ±[0.5, 1.5]. With signs alone, two equal rows could cancel."""
    for multiplier in (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D):
        index = (index ^ (index >> 15)) * jnp.uint32(multiplier) + jnp.uint32(1)
    uniform = (index >> 8).astype(dtype) / 2**23 - 1
    return uniform + jnp.where(uniform < 0, -0.5, 0.5).astype(dtype)


def _cholesky(gram: Array, noise: Any) -> tuple[Array, Array]:
    """The lower factor of a Gram matrix with entries up to 1, and the jitter that it took."""
    eye = jnp.eye(len(gram), dtype=gram.dtype)

    def attempt(last: tuple[Array, Array]) -> tuple[Array, Array]:
        jitter = 8 * last[1]
        return lax.linalg.cholesky(gram + jitter * eye, symmetrize_input=False), jitter

    def failed(last: tuple[Array, Array]) -> Array:
        return jnp.isnan(last[0][-1, -1]) & (last[1] < 2**14 * noise)

    return lax.while_loop(failed, attempt, (eye * jnp.nan, jnp.asarray(noise / 8, gram.dtype)))
