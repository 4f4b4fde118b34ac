"""Where one more bump would help most: a beam search over products of bumps on single inputs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.linalg.products import matmul, nonzero
from jaxelm.models.rules.bumps import IGNORED, Problem, Survey, responses
from jaxelm.runtime.chunks import chunk_rows, sum_chunks

# Each input offers this many wide, middling and narrow bumps.
_TRIALS = (4, 8, 16)
_BEAM, _DEPTH = 24, 3
_LONGEST_STEP = 4.0


class Shapes(NamedTuple):
    """Bumps on single inputs, `(inputs, trials)`; or their products, `(bumps, inputs)`."""

    centers: Array
    log_widths: Array


def make_grid(key: Array, problem: Problem) -> Shapes:
    """Bumps on single inputs, laid out by quantiles so that a skewed input is covered evenly."""
    z, finest = problem.linear[1:], 2 * _TRIALS[-1]
    jitter = jax.random.uniform(key, (), jnp.float32).astype(z.dtype)
    levels = (np.arange(finest + 1, dtype=z.dtype) + jitter - 0.5) / finest
    levels *= problem.site_weight * problem.count

    def quantiles(values: Array) -> Array:
        values, weights = lax.sort((values, problem.weights), num_keys=1, is_stable=False)
        return values[(jnp.cumsum(weights)[None, :-1] < levels[:, None]).sum(axis=1)]

    inner = lax.map(quantiles, z)[:, 1:-1]
    edges = jnp.hstack([problem.bounds[0][:, None], inner, problem.bounds[1][:, None]])
    middles = np.concatenate([np.linspace(0, finest, n).round().astype(int) for n in _TRIALS])
    steps = np.repeat([finest // n for n in _TRIALS], _TRIALS)
    low, high = np.maximum(middles - steps, 1), np.minimum(middles + steps, finest - 1)
    widths = (edges[:, high] - edges[:, low]) * (0.8 * steps / (high - low)).astype(z.dtype)[None]
    # An input with few values gets bumps that tell them apart.
    return Shapes(edges[:, middles], jnp.log(jnp.where(widths > 1e-3, widths, 0.25)))


def best_bump(problem: Problem, at: Survey, grid: Shapes, price: Array) -> tuple[Array, Shapes]:
    """The heights and shape with the best score test, less half the `price` for each input.

    As in MARS (Friedman, 1991), a candidate is a parent times a factor on one more input. The
    first parents are the constant and the present bumps, and the later ones the best candidates.
    """
    inputs, trials = grid.centers.shape
    # Two more rows, of residual zero, make a lone outlier a poor prize.
    ballast = 2 * matmul(at.errors.curvature, problem.weights) / problem.count + 1e-3

    def extend(parents: Shapes, _: None) -> tuple[Shapes, Any]:
        gradient, hessian = _moments(problem, at, parents, grid)
        heights = gradient / (hessian + ballast[:, None, None])
        unused = parents.log_widths == IGNORED
        allowed = unused & ~(unused.all(axis=1) & (np.arange(_BEAM) > 0))[:, None]
        gains = jnp.where(jnp.repeat(allowed, trials, axis=1), (heights * gradient).sum(axis=0), -1)
        gains, picks = lax.top_k(gains.ravel(), 8 * _BEAM)
        # Equal gains come from one bump, reached in different ways.
        gains = jnp.where(jnp.abs(gains / jnp.roll(gains, 1) - 1) < 1e-4, -1, gains)
        gains, distinct = lax.top_k(gains, _BEAM)
        picks = picks[distinct]

        parent, factor = lax.div(picks, np.int32(grid.centers.size)), picks % grid.centers.size
        new = (factor // trials)[:, None] == np.arange(inputs, dtype=np.int32)[None]
        children = jax.tree.map(
            lambda offer, old: jnp.where(new, offer.ravel()[factor][:, None], old[parent]),
            grid,
            parents,
        )
        heights, gradient = (part.reshape(len(part), -1)[:, picks] for part in (heights, gradient))
        heights /= _novelty(problem, at, children) + 0.02
        sizes = (children.log_widths < IGNORED).sum(axis=1, dtype=gradient.dtype)
        merits = (heights * gradient).sum(axis=0) - sizes * price * problem.site_weight / 2
        return children, (jnp.where(gains < 0, -jnp.inf, merits), (heights.T, children))

    present = Shapes(*at.fit.params[1:])
    first = jax.tree.map(
        lambda part, blank: jnp.pad(part, ((1, _BEAM), (0, 0)), constant_values=blank)[:_BEAM],
        present,
        Shapes(0, IGNORED),  # type: ignore[arg-type]
    )
    merits, found = lax.scan(extend, first, length=min(_DEPTH, inputs))[1]
    heights, shape = jax.tree.map(
        lambda part: part.reshape(merits.size, -1)[merits.argmax()], found
    )
    if problem.classify:
        # A logit's own Newton step ignores the others, and overshoots where the model is sure.
        heights /= jnp.maximum(2, jnp.abs(heights).max() / _LONGEST_STEP)
    return heights, shape


def _moments(problem: Problem, at: Survey, parents: Shapes, grid: Shapes) -> tuple[Array, Array]:
    """The score and the curvature in each candidate's heights, `(outputs, parents, factors)`."""
    inputs, sharpness = len(grid.centers), jnp.exp(-grid.log_widths)

    def of_chunk(chunk: tuple[Array, ...], weights: Array) -> tuple[Array, Array]:
        powers, score, curvature = (part.T for part in chunk)
        gaps = (powers[1 : 1 + inputs, None] - grid.centers[..., None]) * sharpness[..., None]
        factors = jnp.exp(-jnp.square(gaps) / 2).reshape(grid.centers.size, -1)
        values = responses(powers, *parents)[None]
        gradient = matmul((weights[None] * score)[:, None] * values, factors.T)
        return gradient, matmul((weights[None] * curvature)[:, None] * values**2, factors.T**2)

    rows = problem.powers.T, at.errors.score.T, at.errors.curvature.T
    return sum_chunks(of_chunk, rows, problem.weights, chunk_rows(grid.centers.size, 256))


def _novelty(problem: Problem, at: Survey, shapes: Shapes) -> Array:
    """For each output, the share of each candidate that the present columns cannot stand in for."""
    values = responses(problem.powers, *shapes)[None]
    weighted = (problem.weights[None] * at.errors.curvature)[:, None] * values
    overlaps = matmul(weighted, jnp.concatenate([problem.linear, at.bumps]).T)
    known = jnp.square(matmul(overlaps, at.whiteners.mT)).sum(axis=2)
    return 1 - known / nonzero((weighted * values).sum(axis=2))
