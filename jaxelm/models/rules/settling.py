"""Refitting after a move, until the curves and the inputs of each bump stop changing."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.core.trees import select
from jaxelm.linalg.products import epsilon, matmul, nonzero
from jaxelm.models.rules.curves import detrended, move_steps
from jaxelm.models.rules.minimum import refine
from jaxelm.models.rules.objective import OUTLIER, Errors, dispersion, errors
from jaxelm.models.rules.problem import IGNORED, Fit, Problem
from jaxelm.models.rules.survey import Survey, survey
from jaxelm.runtime.stages import compiled, repeat, when

# A fit is surveyed at most so often after each move. It is a round figure.
_MOST_ROUNDS = 7
# A bump that has all but left the rows must not be raised further than this to reach one.
_MOST_GROWTH = 4


class _Round(NamedTuple):
    """The `last` survey, the `next` fit to survey, and whether that has been `refined`."""

    last: Survey
    next: Fit
    refined: Any
    going: Any


def settle(problem: Problem, otherwise: Survey, fit: Fit, wanted: Any) -> Survey:
    """Surveys, reviews and refines a fit in turn, if that is `wanted`."""

    def one_round(before: _Round) -> _Round:
        now = _review(problem, before, survey(problem, before.next, before.refined))
        at = now.last

        def refined() -> Fit:
            return move_steps(problem, at.rule, at.noise, refine(problem, at, now.next))

        return now._replace(next=when(now.going, refined, now.next))

    start = _Round(otherwise, fit, np.False_, wanted)
    return repeat(one_round, start, lambda now: now.going, _MOST_ROUNDS).last


def pick(flag: Array, chosen: Any, otherwise: Any) -> Any:
    """`select`, as one branch: that compiles sooner than a `where` for each leaf."""
    return lax.cond(flag, lambda: chosen, lambda: otherwise)


def robust_gain(problem: Problem, before: Errors, after: Errors) -> Array:
    """The fall in deviance, with each row's part cut so that no single row can make a case."""
    return problem.total((before.deviance - after.deviance).clip(-(OUTLIER**2), OUTLIER**2))


@compiled(cold=True)
def _review(problem: Problem, before: _Round, at: Survey) -> _Round:
    """Lets each refined bump take up or drop the one input for which that pays best."""
    z, fit, tuned = problem.inputs, at.fit, at.tuned

    def review(bump: Array, height: Array, inflation: Array, *shape: Array) -> tuple[Array, Array]:
        gradient = problem.weights * matmul(height, at.errors.score)
        hessian = problem.weights * matmul(height**2, at.errors.curvature)
        used = shape[1] < IGNORED
        center, log_width = select(used, shape, _offer(problem, gradient * bump, hessian * bump**2))
        # The bump with each input in turn switched on or off, at its best height.
        halves = jnp.square((z - center[:, None]) * jnp.exp(-log_width)[:, None]) / 2
        switched = jnp.exp(-jnp.abs(matmul(used[None], halves) + (1 - 2 * used[:, None]) * halves))
        # The constant and that input's slope make up for what they can.
        switched = bump[None] + detrended(switched - bump[None], z, problem.weights)[0]
        growths = matmul(switched, gradient + hessian * bump) / nonzero(
            matmul(switched**2, hessian)
        )
        growths = growths.clip(max=_MOST_GROWTH)

        def gain(change: Array) -> Array:
            after = errors(problem, at.outputs + jnp.outer(height, change), at.noise)
            return robust_gain(problem, at.errors, after)

        gains = lax.map(gain, growths[:, None] * switched - bump[None]) / inflation
        gains += problem.input_price * (2 * used - 1)
        # A bump keeps its sign. If it drops its last input, it is gone.
        gains = jnp.where(growths > 0, gains, 0)
        switch = (gains > 0) & (np.arange(len(z)) == gains.argmax())
        return center, jnp.where(used ^ switch, log_width, IGNORED)

    inflation = dispersion(problem, *at.errors[1:], at.bumps)
    centers, log_widths = lax.map(
        lambda unit: when(unit[0], lambda: review(*unit[1:]), unit[4:]),
        (before.refined & fit.active, at.bumps, fit.heights.T, inflation, *fit[1:3]),
    )
    reviewed = tuned._replace(centers=centers, log_widths=log_widths)
    # The noise decides which rows are outliers, and so moves the minimum.
    unsettled = jnp.abs(at.noise / before.last.noise - 1) > 300 * epsilon(z) ** 0.5
    # A variance may go back and forth between two neighbours on its grid.
    retuned = (fit.variances > 3 * tuned.variances) | (tuned.variances > 3 * fit.variances)
    going = ~before.refined | (reviewed.used != fit.used).any() | unsettled.any() | retuned.any()
    return pick(before.going, _Round(at, reviewed, True, going), before)


def _offer(problem: Problem, gradient: Array, hessian: Array) -> tuple[Array, Array]:
    """A centre and a log-width on each input, from a Newton step on a quadratic in the exponent."""
    z, (low, high) = problem.inputs, problem.bounds
    gradient, hessian = (part / nonzero(hessian.sum()) for part in (gradient, hessian))
    mean = matmul(z, hessian)
    gaps = z - mean[:, None]
    variance = matmul(gaps**2, hessian) + 1e-6
    tilt = matmul(gaps, gradient) / variance
    bend = (gradient.sum() - matmul(gaps**2, gradient) / variance) / variance
    edge = jnp.where(tilt > 0, high, low)
    room = jnp.where(problem.binary, (high - low) / 2, jnp.abs(edge - mean))
    precision = jnp.maximum(bend * ~problem.binary, jnp.abs(tilt) / (room + 1e-6)) + 1e-2
    return jnp.where(problem.binary, edge, mean + tilt / precision), -jnp.log(precision) / 2
