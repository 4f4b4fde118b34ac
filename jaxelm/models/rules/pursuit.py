"""The stepwise search for a rule's exceptions: how many, where, and on which inputs.

A move adds the most promising bump or drops a weak one. All bumps are then refitted, and take up
or drop inputs. The move stands if it lowers the deviance plus a price on each bump and each input,
as in the extended BIC (Chen and Chen, 2008).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.core.trees import select
from jaxelm.linalg.products import matmul, nonzero
from jaxelm.models.rules.bumps import (
    IGNORED,
    OUTLIER,
    Fit,
    Params,
    Problem,
    Survey,
    errors,
    stage,
    survey,
)
from jaxelm.models.rules.candidates import Shapes, best_bump
from jaxelm.models.rules.minimum import refine
from jaxelm.runtime.batching import any_in_batch
from jaxelm.runtime.stages import compiled, repeat

# The moves, in the order in which they are tried: 0 adds a bump, and k drops the kth weakest.
# Two start from the failure before them, and so add a pair or swap a bump for a better one.
_MOVES, _AFTER_FAILURE = (0, 0, 2, 1, 0), (1, 4)
_MOST_REFITS, _MOST_GROWTH = 6, 4


class Prices(NamedTuple):
    """What a bump, and each input that it uses, must gain in deviance."""

    bump: Array
    input: Array


class _Search(NamedTuple):
    """`failures` counts the moves since `best`. At −1, the rule alone has yet to be refitted."""

    best: Survey
    start: Survey
    failures: Any
    going: Any


class _Refit(NamedTuple):
    last: Survey
    next: Fit
    going: Array


def make_prices(problem: Problem) -> Prices:
    """Prices that pure noise meets in a few tables of a hundred."""
    heights, inputs = len(problem.targets) - problem.classify, problem.bounds.shape[1]
    bump = jnp.log(problem.count) + 2 * heights + 2
    usual = Prices(bump, jnp.asarray(2 * np.log(inputs) + 8, bump.dtype))
    return select(problem.all_units, Prices(*jnp.array([-1e6, 4], bump.dtype)), usual)


def most_moves(units: int) -> int:
    """After so many moves the search ends in any case."""
    return 6 + 4 * units


def pursue(problem: Problem, grid: Shapes, prices: Prices, start: Survey, progress: Any) -> Survey:
    """Makes moves until none of them pays. A plain call tells `progress` of them."""
    left = most = most_moves(len(start.bumps))

    def refit(now: _Refit) -> _Refit:
        refitted = survey(problem, refine(problem, survey(problem, now.next)))
        return _review(problem, prices, now, refitted)

    def move(search: _Search) -> _Search:
        nonlocal left
        if progress is not None:
            left -= 1
            progress(1)
        first = _propose(problem, grid, prices, search)
        trial = repeat(refit, first, lambda now: now.going, _MOST_REFITS).last
        return _judge(problem, prices, search, trial)

    search = _Search(start, start, np.int32(-1), np.bool_(True))
    search = repeat(move, search, lambda now: now.going, most)
    if progress is not None:
        progress(left)
    return search.best


@stage
def _propose(problem: Problem, grid: Shapes, prices: Prices, search: _Search) -> _Refit:
    """The fit with one bump more or fewer, if there is such a fit."""
    (params, used), units = search.start.fit, np.arange(len(search.start.bumps), dtype=np.int32)
    active = used.any(axis=1)
    move = jnp.where(search.failures < 0, -1, jnp.asarray(_MOVES)[search.failures])
    possible = search.going & jnp.where(move == 0, ~active.all(), active.sum() >= move)

    # The other coefficients make up for a dropped bump as well as they can.
    whiteners = search.start.whiteners
    covariances = matmul(whiteners.mT[:, -len(units) :], whiteners)
    shifts = params.heights / nonzero(jnp.square(whiteners).sum(axis=1)[:, -len(units) :])
    wald = jnp.where(active, (params.heights * shifts).sum(axis=0), jnp.inf)
    dropped = active & ((wald[None] < wald[:, None]).sum(axis=1) == move - 1)
    readout = params.readout - (jnp.where(dropped[None], shifts, 0)[..., None] * covariances).sum(1)
    fewer = Fit(params._replace(readout=readout), used & ~dropped[:, None])

    def add() -> Fit:
        heights, shape = best_bump(problem, search.start, grid, prices.input)
        new = (units == active.argmin()) & (move == 0)
        column = jnp.pad(new, (problem.first.shape[1], 0))
        more = Params(
            jnp.where(column[None], heights[:, None], readout),
            jnp.where(new[:, None], shape.centers[None], params.centers),
            jnp.where(new[:, None], shape.log_widths[None], params.log_widths),
        )
        return Fit(more, jnp.where(new[:, None], more.log_widths < IGNORED, fewer.used))

    fit = lax.cond(any_in_batch(possible & (move == 0)), add, lambda: fewer)
    return _Refit(search.start, fit, possible)


@stage
def _review(problem: Problem, prices: Prices, before: _Refit, at: Survey) -> _Refit:
    """Lets each bump take up or drop the one input for which that pays best."""
    z, weights = problem.linear[1:], problem.weights

    def review(unit: tuple[Array, ...]) -> tuple[Array, ...]:
        bump, height, center, log_width, used = unit
        score, curvature = matmul(height, at.errors.score), matmul(height**2, at.errors.curvature)
        gradient, hessian = weights * score, weights * curvature
        offer = _offer(problem, gradient * bump, hessian * bump**2)
        center, log_width = select(used, (center, log_width), offer)
        # The bump with each input in turn switched on or off, at its best height.
        halves = jnp.square((z - center[:, None]) * jnp.exp(-log_width)[:, None]) / 2
        exponent = matmul(used.astype(z.dtype), halves)
        switched = jnp.exp(-jnp.abs(exponent[None] + jnp.where(used[:, None], -halves, halves)))
        factors = matmul(switched, gradient + hessian * bump) / nonzero(
            matmul(switched**2, hessian)
        )
        # A bump that has all but left the rows must not be raised without bound to reach one.
        factors = jnp.minimum(factors, _MOST_GROWTH)

        def gain(change: Array) -> Array:
            after = errors(problem, at.outputs + height[:, None] * change[None], at.noise)
            return _gain(problem, at.errors.deviance, after.deviance)

        gains = lax.map(gain, factors[:, None] * switched - bump[None])
        gains /= _dispersion(problem, score * bump, curvature * bump**2)
        gains += jnp.where(used, prices.input, -prices.input)
        gains = jnp.where((used.sum() > used) & (factors > 0), gains, 0)
        switch = (gains > 0) & (gains == gains.max()) & (np.arange(len(z)) == gains.argmax())
        return jnp.where(switch, factors, 1).prod(), center, log_width, used ^ switch

    def keep(unit: tuple[Array, ...]) -> tuple[Array, ...]:
        return jnp.ones((), z.dtype), *unit[2:]

    params = at.fit.params
    factors, *shapes, used = lax.map(
        lambda unit: lax.cond(any_in_batch(unit[-1].any()), review, keep, unit),
        (at.bumps, params.heights.T, *params[1:], at.fit.used),
    )
    readout = params.readout * jnp.pad(factors, (1 + len(z), 0), constant_values=1)[None]
    # The noise decides which rows are outliers, and so moves the minimum.
    unsettled = jnp.abs(at.noise / before.last.noise - 1) > 300 * jnp.finfo(z.dtype).eps ** 0.5
    going = (used != at.fit.used).any() | unsettled.any()
    return _pick(before.going, _Refit(at, Fit(Params(readout, *shapes), used), going), before)


def _offer(problem: Problem, gradient: Array, hessian: Array) -> tuple[Array, Array]:
    """A centre and a log-width on each input, from a Newton step on a quadratic in the exponent."""
    z, total = problem.linear[1:], nonzero(hessian.sum())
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
def _judge(problem: Problem, prices: Prices, search: _Search, trial: Survey) -> _Search:
    """Keeps the better of two fits, and says where the next move starts."""
    best = search.best
    noise = jnp.maximum(best.noise, trial.noise)
    old, new = (errors(problem, each.outputs, noise) for each in (best, trial))
    gain, change = _gain(problem, old.deviance, new.deviance), trial.outputs - best.outputs
    scores = (change * jnp.where(gain > 0, new.score, old.score)).sum(axis=0)
    dispersion = _dispersion(problem, scores, (change**2 * new.curvature).sum(axis=0))

    def price(used: Array) -> Array:
        sizes = used.sum(axis=1, dtype=gain.dtype)
        return jnp.where(sizes > 0, prices.bump + prices.input * sizes, 0)

    # The margin keeps the search from going round in circles.
    better = gain / dispersion > (price(trial.fit.used) - price(best.fit.used)).sum() + 1
    better = search.going & (better | (search.failures < 0))
    failures = jnp.where(better, 0, search.failures + 1)
    best = _pick(better, trial, best)
    start = _pick((failures == np.array(_AFTER_FAILURE, np.int32)).any(), trial, best)
    return _Search(best, start, failures, failures < len(_MOVES))


def _pick(flag: Array, chosen: Any, otherwise: Any) -> Any:
    """`select`, as one branch: that compiles sooner than a `where` for each leaf."""
    return lax.cond(flag, lambda: chosen, lambda: otherwise)


def _gain(problem: Problem, before: Array, after: Array) -> Array:
    """The fall in deviance, with each row's part cut so that no single row can make a case."""
    return matmul(jnp.clip(before - after, -(OUTLIER**2), OUTLIER**2), problem.weights)


def _dispersion(problem: Problem, scores: Array, curvatures: Array) -> Array:
    """How many times the variance of a sum of scores exceeds what the deviance assumes.

    Uneven noise, correlated outputs, weights and copied rows all raise it (Rao and Scott, 1981).
    A label's variance follows from its chance, which leaves only the last two.
    """
    assumed = matmul(scores**2 if problem.classify else curvatures, problem.weights)
    actual = jnp.square(problem.by_site(problem.weights * scores)).sum()
    return jnp.maximum(actual / nonzero(assumed), 1)
