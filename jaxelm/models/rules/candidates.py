"""Where one more bump would help most: score tests on products of bumps on single inputs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.basis.curves import BENDS
from jaxelm.linalg.products import matmul, nonzero, sum_of_squares
from jaxelm.models.rules.curves import quantile_cells
from jaxelm.models.rules.objective import MOST_SHARE, dispersion, responses
from jaxelm.models.rules.problem import FAR, IGNORED, Problem
from jaxelm.models.rules.survey import Survey
from jaxelm.runtime.stages import compiled

# Each input offers this many wide, middling and narrow bumps. Neighbours overlap by half.
_TRIALS = (4, 10, 18)
# The search keeps this many candidates, and gives them up to this many inputs at once. More inputs
# may be taken up in the refits. Both are round figures.
_BEAM, _DEPTH = 24, 3
# A curve's detail is all but the two broadest of its bends, which come last.
DETAIL = BENDS - 2


class Shapes(NamedTuple):
    """The `(…, inputs)` centres and log-widths of bumps."""

    centers: Array
    log_widths: Array


class Grid(NamedTuple):
    """Bumps on single inputs: `(trials, inputs)` shapes, and `(trials, inputs, rows)` values."""

    shapes: Shapes
    values: Array


def make_grid(problem: Problem) -> Grid:
    """Lays the bumps out by quantiles, so that a skewed input is covered evenly."""
    middles = np.hstack([np.linspace(0.01, 0.99, count) for count in _TRIALS])
    z, reach = problem.inputs, 0.8 / np.repeat(_TRIALS, _TRIALS)
    centers, widths = (part.T for part in quantile_cells(z, problem.weights, middles, reach))
    gaps = (z[None] - centers[..., None]) / widths[..., None]
    return Grid(Shapes(centers, jnp.log(widths)), jnp.exp(-(gaps**2) / 2))


def best_bump(problem: Problem, at: Survey, grid: Grid, hidden: Shapes) -> Shapes:
    """The bump with the best score test, less half the price of each input, by a beam search.

    As in MARS (Friedman, 1991), a candidate is a parent times a factor on one more input. The
    first parents are the constant, the present bumps and those `hidden` in the curves. The later
    ones are the best candidates.
    """
    factors, inputs = lax.collapse(grid.values, 0, 2), len(problem.binary)
    squares, (_, score, curvature) = factors**2, at.errors

    def extend(parents: Shapes, _: None) -> tuple[Shapes, tuple[Array, Shapes]]:
        # These rough gains are those of the products if nothing else adapted to them.
        values = responses(problem, *parents)[None]
        scores = problem.inner(score[:, None] * values, factors)
        alone = problem.inner(curvature[:, None] * values**2, squares)
        gains = (scores**2 / (alone + _damping(problem, at)[..., None])).sum(axis=0)
        gains = gains.reshape(_BEAM, -1, inputs) * (parents.log_widths == IGNORED)[:, None]
        parent, trial, chosen = jnp.unravel_index(lax.top_k(gains.ravel(), _BEAM)[1], gains.shape)
        new = chosen[:, None] == np.arange(inputs)[None]
        children = jax.tree.map(
            lambda offer, old: jnp.where(new, offer[trial], old[parent]), grid.shapes, parents
        )
        bumps, sizes = responses(problem, *children), (children.log_widths < IGNORED).sum(axis=1)
        # A bump that must shrink before it is an exception is marked down.
        excess = problem.total(bumps > 0.5) * ~problem.all_units / (MOST_SHARE * problem.count)
        merits = score_test(problem, at, bumps) / excess.clip(1) ** 2
        return children, (merits - sizes * problem.input_price / 2, children)

    def after_constant(around: tuple[float, float], *parts: Array) -> Array:
        return jnp.pad(jnp.vstack(parts), ((1, _BEAM), (0, 0)), constant_values=around)[:_BEAM]

    # Unused units, which are zero everywhere, fill the rest of the beam.
    first = Shapes(*map(after_constant, ((0, FAR), IGNORED), at.fit[1:3], hidden))
    merits, found = lax.scan(extend, first, length=min(_DEPTH, inputs))[1]
    return jax.tree.map(lambda part: part.reshape(-1, inputs)[merits.argmax()], found)


def bumps_in_curves(problem: Problem, at: Survey, grid: Grid) -> Shapes:
    """For each curve, the bump that looks most like its detail, in order of that likeness.

    A curve hides such a bump from the residuals, and also the shadow of one on several inputs.
    """
    fit, inputs = at.fit, problem.layout.inputs
    columns, coefficients = (fit.of_curves(part)[:, :DETAIL] for part in (at.rule, fit.readout.T))
    overlaps = problem.inner(columns, grid.values.swapaxes(0, 1)[inputs])
    norms = problem.total(columns**2)[..., None] + 1e-6 * problem.count
    # The squared cosine between a curve's detail and a bump's, where the columns are orthogonal.
    sizes = (overlaps**2 / norms).sum(axis=1) * (coefficients**2 * norms).sum(axis=(1, 2))[:, None]
    likeness = sum_of_squares(matmul(coefficients.mT, overlaps), axis=1) / nonzero(sizes)
    order = jnp.argsort(-likeness.max(axis=1))
    centers, log_widths = (part[likeness.argmax(axis=1)[order]] for part in grid.shapes)
    own = inputs[order, None] == np.arange(len(problem.binary))[None]
    return Shapes(centers, jnp.where(own, log_widths, IGNORED))


@compiled(cold=True)
def best_interaction(problem: Problem, at: Survey) -> tuple[Array, Array]:
    """The two inputs whose product best explains the residuals, and its gain less its price.

    They are −1 if noise could do as well.
    """
    z, (_, score, curvature) = problem.inputs, at.errors
    sums = lax.map(lambda own: problem.inner(z * own[None], z) ** 2, score).sum(axis=0)
    spreads = problem.inner(z**2 * sum_of_squares(score, axis=0)[None], z**2)
    pair = jnp.stack(jnp.divmod((sums / nonzero(spreads)).argmax(), len(z)))
    product = z[pair].prod(axis=0)[None]
    price = (problem.bump_price + problem.input_price) * dispersion(
        problem, score, curvature, product
    )
    gain = score_test(problem, at, product) - price
    return jnp.where(gain > 0, pair.sort(), -1), gain[0]


def score_test(problem: Problem, at: Survey, columns: Array) -> Array:
    """The deviance that each new column would gain, once the present ones have adapted to it."""
    _, score, curvature = at.errors
    overlaps = problem.inner(curvature[:, None] * columns[None], at.design)
    known = sum_of_squares(matmul(overlaps, at.whiteners.mT), axis=2)
    alone = problem.inner(curvature, columns**2)
    # The floor keeps rounding from making a near copy of a present column look new.
    novelty = (1 - known / nonzero(alone)).clip(0) + 0.003
    return (problem.inner(score, columns) ** 2 / novelty / (alone + _damping(problem, at))).sum(0)


def _damping(problem: Problem, at: Survey) -> Array:
    """`(outputs, 1)`, the curvature of two pseudo-observations, which damp a single outlier."""
    return 2 * problem.total(at.errors.curvature)[:, None] / problem.count + 1e-3
