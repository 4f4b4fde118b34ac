"""The stepwise search for a rule's exceptions: how many, where, and on which inputs.

A move adds the most promising bump or drops a weak one. Everything is then refitted: the curves
are tuned, and the bumps take up or drop inputs. The move stands if it lowers the deviance plus a
price on each bump, input and curve, as in the extended BIC (Chen and Chen, 2008).
Nothing is random.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.basis.curves import STEPS
from jaxelm.core.trees import select
from jaxelm.linalg.products import epsilon, matmul, nonzero, sum_of_squares
from jaxelm.models.rules.candidates import (
    DETAIL,
    Shapes,
    best_bump,
    best_interaction,
    bumps_in_curves,
)
from jaxelm.models.rules.curves import Layout, move_steps
from jaxelm.models.rules.minimum import refine
from jaxelm.models.rules.objective import (
    IGNORED,
    MOST_SHARE,
    OUTLIER,
    Fit,
    Params,
    Problem,
    design_effect,
    dispersion,
    errors,
)
from jaxelm.models.rules.survey import Prices, Survey, survey
from jaxelm.runtime.loops import Progress
from jaxelm.runtime.stages import compiled, repeat, when

# The moves, in the order in which they are tried after each success. A positive k drops the kth
# weakest bump. Some start from the failure before them, and so add a pair or make a swap.
_REFIT, _FROM_SECOND_CURVE, _FROM_CURVE, _ADD = -3, -2, -1, 0
_MOVES = (_ADD, _ADD, _FROM_CURVE, _FROM_CURVE, _FROM_SECOND_CURVE, 2, 1, _ADD)
_AFTER_FAILURE = (1, 3, 7)
_MOST_REFITS = 6
# A bump that has all but left the rows must not be raised further than this to reach one.
_MOST_GROWTH = 4


class _Search(NamedTuple):
    """`failures` counts the moves since `best`. At −1, the rule `alone` has yet to be fitted."""

    alone: Survey
    best: Survey
    start: Survey
    failures: Any
    going: Any


class _Refit(NamedTuple):
    last: Survey
    next: Fit
    going: Array


def make_prices(problem: Problem, layout: Layout, curves: Array) -> Prices:
    """Prices that pure noise meets in a few tables of a hundred, as planted tables showed."""
    heights = len(problem.targets) - problem.classify
    choice = jnp.asarray(2 * np.log(len(problem.binary)), problem.count.dtype)
    allowed = curves & ~problem.binary[layout.inputs]
    terms = jnp.where(
        allowed[:, None], choice + np.array([[4] + STEPS * [14]], np.float32), jnp.inf
    )
    return Prices(jnp.log(problem.count) + 2 * heights + 2, choice + 8, terms)


def most_moves(units: int) -> int:
    """After so many moves the search ends in any case."""
    return 14 + 6 * units


def search(
    problem: Problem, layout: Layout, prices: Prices, grid: Shapes, first: Survey, tick: Progress
) -> Survey:
    """Makes moves until none of them pays. A plain call tells `tick` of them."""
    left = most = most_moves(len(first.bumps))

    def refit(now: _Refit) -> _Refit:
        at = now.last
        fit = move_steps(problem, layout, at.rule, at.noise, refine(problem, at, now.next))
        return _review_inputs(problem, prices, now, survey(problem, layout, prices, fit, True))

    def move(state: _Search) -> _Search:
        nonlocal left
        if tick is not None:
            left -= 1
            tick(1)
        fit, possible = _propose(problem, layout, prices, grid, state)

        def settle() -> Survey:
            at = survey(problem, layout, prices, fit, False)
            start = _Refit(at, at.tuned, possible)
            return repeat(refit, start, lambda now: now.going, _MOST_REFITS).last

        return _judge(problem, state, when(possible, settle, state.start))

    state = _Search(first, first, first, np.int32(-1), np.bool_(True))
    state = repeat(move, state, lambda now: now.going, most)
    if tick is not None:
        tick(left)
    return _unless_interaction(problem, state, *best_interaction(problem, prices, state.alone))


@compiled(cold=True)
def _unless_interaction(problem: Problem, state: _Search, pair: Array, gain: Array) -> Survey:
    """Bumps are no exceptions if one product of inputs, with its `gain`, beats them all.

    The product of two yes/no inputs is itself an exception.
    """
    alone, best = state[:2]
    fall = alone.errors.deviance - errors(problem, best.outputs, alone.noise).deviance
    beaten = gain > jnp.maximum(problem.total(fall) - best.cost + alone.cost, 0)
    return _pick(beaten & ~problem.all_units & ~problem.binary[pair].all(), alone, best)


@compiled(cold=True)
def _propose(
    problem: Problem, layout: Layout, prices: Prices, grid: Shapes, state: _Search
) -> tuple[Fit, Array]:
    """The fit with one bump more or fewer, and whether there is such a fit."""
    at, (params, used, steps, variances) = state.start, state.start.fit
    active = used.any(axis=1)
    move = jnp.where(state.failures < 0, _REFIT, jnp.asarray(_MOVES)[state.failures])
    adding = (move <= _ADD) & (move > _REFIT) & (at.fit.variances.any(axis=1).sum() >= -move)
    adding &= state.going & ~active.all()

    doubts = sum_of_squares(at.whiteners, axis=1)[:, -len(used) :]
    wald = jnp.where(active, (params.heights**2 / nonzero(doubts)).sum(axis=0), jnp.inf)
    dropped = state.going & active & ((wald[None] < wald[:, None]).sum(axis=1) == move - 1)

    hidden, searching = bumps_in_curves(problem, at, grid, layout), adding & (move == _ADD)
    shape = Shapes(*(part[_FROM_CURVE - move] for part in hidden))
    best = when(searching, lambda: best_bump(problem, at, grid, hidden, prices.input), shape)
    shape = select(searching, best, shape)
    # A bump on one input has the first claim on the detail of that input's curve.
    own = shape.log_widths < IGNORED
    claimed = adding & (own.sum() == 1) & own[layout.inputs, None]
    variances = variances.at[:, :DETAIL].multiply(~claimed)
    # A new bump has no height until the next survey's Newton step.
    new = (adding & (np.arange(len(used)) == active.argmin()))[:, None]
    centers, log_widths = select(new, Shapes(*(part[None] for part in shape)), Shapes(*params[1:]))
    used = jnp.where(new, log_widths < IGNORED, used & ~dropped[:, None])
    fit = Fit(Params(params.readout, centers, log_widths), used, steps, variances)
    return fit, adding | dropped.any() | (move == _REFIT)


@compiled(cold=True)
def _review_inputs(problem: Problem, prices: Prices, before: _Refit, at: Survey) -> _Refit:
    """Lets each bump take up or drop the one input for which that pays best."""
    z = problem.inputs

    def review(unit: tuple[Array, ...]) -> tuple[Array, ...]:
        bump, height, center, log_width, used, dependence = unit
        score, curvature = matmul(height, at.errors.score), matmul(height**2, at.errors.curvature)
        gradient, hessian = problem.weights * score, problem.weights * curvature
        offer = _offer(problem, gradient * bump, hessian * bump**2)
        center, log_width = select(used, (center, log_width), offer)
        # The bump with each input in turn switched on or off, at its best height.
        halves = jnp.square((z - center[:, None]) * jnp.exp(-log_width)[:, None]) / 2
        exponent = matmul(used.astype(z.dtype), halves)
        switched = jnp.exp(-jnp.abs(exponent[None] + jnp.where(used[:, None], -halves, halves)))
        factors = matmul(switched, gradient + hessian * bump)
        factors = jnp.minimum(factors / nonzero(matmul(switched**2, hessian)), _MOST_GROWTH)

        def gain(change: Array) -> Array:
            after = errors(problem, at.outputs + height[:, None] * change[None], at.noise)
            return _gain(problem, at.errors.deviance, after.deviance)

        gains = lax.map(gain, factors[:, None] * switched - bump[None])
        gains /= dispersion(problem, (score * bump) ** 2, curvature * bump**2, dependence)
        gains += jnp.where(used, prices.input, -prices.input)
        gains = jnp.where((used.sum() > used) & (factors > 0), gains, 0)
        switch = (gains > 0) & (np.arange(len(z)) == gains.argmax())
        return jnp.where(switch, factors, 1).prod(), center, log_width, used ^ switch

    def keep(unit: tuple[Array, ...]) -> tuple[Array, ...]:
        return jnp.ones((), z.dtype), *unit[2:5]

    params, dependence = at.fit.params, design_effect(problem, at.errors.score, at.bumps)
    factors, centers, log_widths, used = lax.map(
        lambda unit: when(unit[4].any(), lambda: review(unit), keep(unit)),
        (at.bumps, params.heights.T, *params[1:], at.fit.used, dependence),
    )
    readout = at.tuned.params.readout * jnp.pad(factors, (len(at.rule), 0), constant_values=1)[None]
    # The noise decides which rows are outliers, and so moves the minimum.
    unsettled = jnp.abs(at.noise / before.last.noise - 1) > 300 * epsilon(z) ** 0.5
    # A variance may go back and forth between two neighbours on its grid.
    old, new = at.fit.variances, at.tuned.variances
    retuned = jnp.maximum(old, new) > 3 * jnp.minimum(old, new)
    going = (used != at.fit.used).any() | unsettled.any() | retuned.any()
    fit = at.tuned._replace(params=Params(readout, centers, log_widths), used=used)
    return _pick(before.going, _Refit(at, fit, going), before)


def _offer(problem: Problem, gradient: Array, hessian: Array) -> tuple[Array, Array]:
    """A centre and a log-width on each input, from a Newton step on a quadratic in the exponent."""
    z, total = problem.inputs, nonzero(hessian.sum())
    mean = matmul(z, hessian) / total
    gaps = z - mean[:, None]
    variance = matmul(gaps**2, hessian) / total + 1e-6
    tilt = matmul(gaps, gradient) / (total * variance)
    bend = -matmul(gaps**2 - variance[:, None], gradient) / (total * variance**2)
    edge = jnp.where(tilt > 0, problem.bounds[1], problem.bounds[0])
    room = jnp.where(problem.binary, jnp.ptp(problem.bounds, axis=0) / 2, jnp.abs(edge - mean))
    precision = jnp.maximum(bend * ~problem.binary, jnp.abs(tilt) / (room + 1e-6)) + 1e-2
    return jnp.where(problem.binary, edge, mean + tilt / precision), -jnp.log(precision) / 2


@compiled(cold=True)
def _judge(problem: Problem, state: _Search, trial: Survey) -> _Search:
    """Keeps the better of two fits, and says where the next move starts."""
    best = state.best
    noise = jnp.maximum(best.noise, trial.noise)
    old, new = (errors(problem, each.outputs, noise) for each in (best, trial))
    gain, change = _gain(problem, old.deviance, new.deviance), trial.outputs - best.outputs
    score = jnp.where(gain > 0, new.score, old.score)
    gain /= dispersion(
        problem,
        (change * score).sum(axis=0) ** 2,
        (change**2 * new.curvature).sum(axis=0),
        design_effect(problem, score, change).max(),
    )
    held = problem.total(trial.bumps > 0.5) * trial.fit.used.any(axis=1)
    local = problem.all_units | (held.max() <= MOST_SHARE * problem.count)
    # The margin keeps the search from going round in circles.
    better = state.going & ((local & (gain > trial.cost - best.cost + 1)) | (state.failures < 0))
    failures = jnp.where(better, 0, state.failures + 1)
    best = _pick(better, trial, best)
    start = _pick((failures == np.array(_AFTER_FAILURE, np.int32)).any(), trial, best)
    alone = _pick(state.failures < 0, trial, state.alone)
    return _Search(alone, best, start, failures, failures < len(_MOVES))


def _pick(flag: Array, chosen: Any, otherwise: Any) -> Any:
    """`select`, as one branch: that compiles sooner than a `where` for each leaf."""
    return lax.cond(flag, lambda: chosen, lambda: otherwise)


def _gain(problem: Problem, before: Array, after: Array) -> Array:
    """The fall in deviance, with each row's part cut so that no single row can make a case."""
    return problem.total(jnp.clip(before - after, -(OUTLIER**2), OUTLIER**2))
