"""Where one more bump would help most: score tests on products of bumps on single inputs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.basis.curves import BENDS
from jaxelm.linalg.products import matmul, nonzero, sum_of_squares
from jaxelm.models.rules.curves import Layout, curve_coefficients, quantile_cells
from jaxelm.models.rules.objective import IGNORED, MOST_SHARE, Problem, responses
from jaxelm.models.rules.survey import Prices, Survey, column_dispersion
from jaxelm.runtime.chunks import chunk_rows, sum_chunks
from jaxelm.runtime.stages import compiled

# Each input offers this many wide, middling and narrow bumps.
_TRIALS = (4, 10, 18)
# The search keeps this many candidates, and gives them up to this many inputs at once.
_BEAM, _DEPTH = 24, 3
# A curve's detail is all but the two broadest of its bends, which come last.
DETAIL = BENDS - 2


class Shapes(NamedTuple):
    """Bumps on single inputs, `(inputs, trials)`; or their products, `(bumps, inputs)`."""

    centers: Array
    log_widths: Array


def make_grid(problem: Problem) -> Shapes:
    """Bumps on single inputs, laid out by quantiles so that a skewed input is covered evenly."""
    middles = np.concatenate([np.linspace(0.01, 0.99, count) for count in _TRIALS])
    centers, widths = quantile_cells(problem, middles, 0.8 / np.repeat(_TRIALS, _TRIALS))
    return Shapes(centers, jnp.log(widths))


def best_bump(problem: Problem, at: Survey, grid: Shapes, hidden: Shapes, price: Array) -> Shapes:
    """The bump with the best score test, less half the `price` for each input, by a beam search.

    As in MARS (Friedman, 1991), a candidate is a parent times a factor on one more input. The
    first parents are the constant, the present bumps and those `hidden` in the curves. The later
    ones are the best candidates.
    """
    inputs, trials = grid.centers.shape

    def extend(parents: Shapes, _: None) -> tuple[Shapes, tuple[Array, Shapes]]:
        unused = parents.log_widths == IGNORED
        allowed = unused & ~(unused.all(axis=1) & (np.arange(_BEAM) > 0))[:, None]
        gains = _rough_gains(problem, at, parents, grid)
        gains = jnp.where(jnp.repeat(allowed, trials, axis=1), gains, -1)
        gains, picks = lax.top_k(gains.ravel(), 8 * _BEAM)
        # Equal gains come from one bump, reached in different ways.
        gains = jnp.where(jnp.abs(gains / jnp.roll(gains, 1) - 1) < 1e-4, -1, gains)
        gains, distinct = lax.top_k(gains, _BEAM)
        parent, factor = jnp.divmod(picks[distinct], grid.centers.size)
        new = (factor // trials)[:, None] == np.arange(inputs)[None]
        children = jax.tree.map(
            lambda offer, old: jnp.where(new, offer.ravel()[factor][:, None], old[parent]),
            grid,
            parents,
        )
        sizes = (children.log_widths < IGNORED).sum(axis=1)
        merits = _local_gains(problem, at, responses(problem.powers, *children)) - sizes * price / 2
        return children, (jnp.where(gains < 0, -jnp.inf, merits), children)

    def after_constant(blank: float, *parts: Array) -> Array:
        return jnp.pad(jnp.vstack(parts), ((1, _BEAM), (0, 0)), constant_values=blank)[:_BEAM]

    first = Shapes(*map(after_constant, (0, IGNORED), at.fit.params[1:], hidden))
    merits, found = lax.scan(extend, first, length=min(_DEPTH, inputs))[1]
    return jax.tree.map(lambda part: part.reshape(-1, inputs)[merits.argmax()], found)


def bumps_in_curves(problem: Problem, at: Survey, grid: Shapes, layout: Layout) -> Shapes:
    """For each curve, the bump that looks most like it, in order of that likeness.

    A curve hides such a bump from the residuals, and also the shadow of one on several inputs.
    """

    def likeness(curve: tuple[Array, ...]) -> Array:
        index, columns, coefficients = curve
        own = jax.tree.map(lambda part: part[index, None], grid)
        overlaps = matmul(
            columns * problem.weights[None], _factors(problem.inputs[index, None], own).T
        )
        norms = problem.total(columns**2) + 1e-6 * problem.count
        energies = (coefficients**2).sum(axis=0) * norms
        # The broadest bends may be a true curve's, so they count no more than the largest detail.
        say = jnp.minimum(energies[:DETAIL].max() / nonzero(energies), 1)
        sizes = matmul(say / norms, overlaps**2) * matmul(say, energies)
        return sum_of_squares(matmul(coefficients * say[None], overlaps), axis=0) / nonzero(sizes)

    columns = at.rule[problem.plain.shape[1] :].reshape(*at.fit.variances.shape, -1)
    coefficients = curve_coefficients(problem, at.fit).swapaxes(0, 1)
    found = lax.map(likeness, (layout.inputs, columns[:, :BENDS], coefficients[..., :BENDS]))
    likest, order = lax.top_k(found.max(axis=1), len(found))
    own = (layout.inputs[order, None] == np.arange(len(grid.centers))[None]) & (likest[:, None] > 0)
    centers, log_widths = (part.T[found.argmax(axis=1)[order]] for part in grid)
    return Shapes(centers, jnp.where(own, log_widths, IGNORED))


@compiled(cold=True)
def best_interaction(problem: Problem, prices: Prices, at: Survey) -> tuple[Array, Array]:
    """The two inputs whose product best explains the residuals, and its gain less its price.

    They are −1 if noise could do as well.
    """
    z, score = problem.inputs, at.errors.score
    sums = lax.map(lambda own: matmul(z * (own * problem.weights)[None], z.T) ** 2, score).sum(0)
    squares = jnp.square(score).sum(axis=0, keepdims=True)
    spreads = nonzero(matmul(z**2 * squares * problem.weights[None], z.T**2))
    pair = jnp.stack(jnp.divmod((sums / spreads).argmax(), len(z)))
    product = z[pair].prod(axis=0, keepdims=True)
    price = (prices.bump + prices.input) * column_dispersion(problem, at.errors, product)
    gain = score_test(problem, at, product) - price
    return jnp.where(gain > 0, jnp.sort(pair), -1), gain[0]


def score_test(problem: Problem, at: Survey, columns: Array) -> Array:
    """The deviance that each new column would gain, once the present ones have adapted to it."""
    weighted = (problem.weights[None] * at.errors.curvature)[:, None] * columns[None]
    known = sum_of_squares(matmul(matmul(weighted, at.design.T), at.whiteners.mT), axis=2)
    alone = (weighted * columns[None]).sum(axis=2)
    # The floor keeps rounding from making a near copy of a present column look new.
    novelty = jnp.maximum(1 - known / nonzero(alone), 0) + 0.003
    scores = matmul(at.errors.score * problem.weights[None], columns.T)
    return (scores**2 / (novelty * (alone + _damping(problem, at)[:, None]))).sum(axis=0)


def _local_gains(problem: Problem, at: Survey, bumps: Array) -> Array:
    """`score_test`, marked down for bumps that must shrink before they are exceptions."""
    excess = problem.total(bumps > 0.5) * ~problem.all_units / (MOST_SHARE * problem.count)
    return score_test(problem, at, bumps) / jnp.maximum(excess, 1) ** 2


def _rough_gains(problem: Problem, at: Survey, parents: Shapes, grid: Shapes) -> Array:
    """The `(parents, factors)` gains of all products, if nothing else adapted to them."""

    def of_chunk(chunk: tuple[Array, ...], weights: Array) -> tuple[Array, Array]:
        powers, score, curvature = (part.T for part in chunk)
        factors = _factors(powers[1 : 1 + len(grid.centers)], grid)
        values = responses(powers, *parents)[None]
        gradient = matmul((weights[None] * score)[:, None] * values, factors.T)
        return gradient, matmul((weights[None] * curvature)[:, None] * values**2, factors.T**2)

    rows = problem.powers.T, at.errors.score.T, at.errors.curvature.T
    scores, alone = sum_chunks(of_chunk, rows, problem.weights, chunk_rows(grid.centers.size, 256))
    return (scores**2 / (alone + _damping(problem, at)[:, None, None])).sum(axis=0)


def _factors(z: Array, grid: Shapes) -> Array:
    gaps = (z[:, None] - grid.centers[..., None]) * jnp.exp(-grid.log_widths)[..., None]
    return lax.collapse(jnp.exp(-jnp.square(gaps) / 2), 0, 2)


def _damping(problem: Problem, at: Survey) -> Array:
    """The curvature of two pseudo-observations, which damp a single outlier."""
    return 2 * problem.total(at.errors.curvature) / problem.count + 1e-3
