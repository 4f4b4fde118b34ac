"""The stepwise search for a rule's exceptions: how many, where, and on which inputs.

A *move* adds the most promising bump or drops a weak one, and lets the fit settle. It stands if it
lowers the deviance plus a price on each bump, input and curve, as in the extended BIC (Chen and
Chen, 2008). After each success, these are tried in turn:

1. Add a bump.
2. Put a bump in the place of each curve in turn, since the curve may be one in disguise.
3. Drop the weakest bump, and then the next weakest.

When one fails, a *follow-up* adds a bump to that failure, and so tries a pair or a swap. In a
curve's turn it takes the place of the finer bends only, which finds a bump on top of a true curve.
Nothing is random.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxelm.basis.curves import BENDS, STEPS
from jaxelm.linalg.products import matmul, nonzero
from jaxelm.models.rules.candidates import Grid, best_bump
from jaxelm.models.rules.diagnostics import best_interaction
from jaxelm.models.rules.objective import constrain, dispersion, errors
from jaxelm.models.rules.problem import IGNORED, Fit, Problem
from jaxelm.models.rules.settling import pick, robust_gain, settle
from jaxelm.models.rules.survey import Survey
from jaxelm.runtime.loops import Progress
from jaxelm.runtime.stages import compiled, repeat, when

# A curve's bends run from fine to broad. All but the last two count as its finer ones.
_FINER = np.arange(BENDS + STEPS) < BENDS - 2
# The search tries to drop this many of the weakest bumps, one at a time.
_DROPS = 2


class _Search(NamedTuple):
    """`failures` counts the moves since `best`. At −1, the rule `alone` has yet to be fitted."""

    alone: Survey
    best: Survey
    start: Survey
    failures: Any
    going: Any


def most_moves(units: int) -> int:
    """After so many moves the search ends in any case."""
    return 24 + 6 * units


def search(problem: Problem, grid: Grid, first: Survey, tick: Progress) -> Survey:
    """Makes moves until none of them pays. A plain call tells `tick` of them."""
    left = most_moves(len(first.bumps))
    tick = tick or (lambda count: None)

    def move(state: _Search) -> _Search:
        nonlocal left
        left -= 1
        tick(1)
        return _judge(problem, state, settle(problem, state.start, *_propose(problem, grid, state)))

    state = _Search(first, first, first, np.int32(-1), np.True_)
    state = repeat(move, state, lambda now: now.going, left)
    tick(left)
    return _unless_interaction(problem, state, *best_interaction(problem, state.alone))


@compiled(cold=True)
def _propose(problem: Problem, grid: Grid, state: _Search) -> tuple[Fit, Array]:
    """The fit with one bump more or fewer, and whether there is such a fit."""
    at, fit = state.start, state.start.fit
    # Attempt 0 adds a bump, the next ones give each curve its turn, and the last ones drop bumps.
    # `turns` numbers the curves in use from 1, and `rank` counts the drops from 0.
    attempt, follow_up = jnp.divmod(state.failures, 2)
    turns = fit.variances.any(axis=1).cumsum()
    rank = attempt - turns[-1] - 1
    dropping = (rank >= 0) & (follow_up == 0)
    weakest = jnp.where(fit.active, at.wald, jnp.inf).argsort()
    # If no unit is free in a curve's turn, the weakest bump makes room. It may only be making up
    # for that curve.
    makes_room = fit.active.all() & (attempt > 0) & (rank < 0)
    unit = jnp.where(dropping | makes_room, weakest[rank.clip(0)], fit.active.argmin())
    fit = fit._replace(
        log_widths=fit.log_widths.at[unit].set(jnp.where(makes_room, IGNORED, fit.log_widths[unit]))
    )
    possible = state.going & (fit.active[unit] == dropping)
    adding = possible & ~dropping & (attempt >= 0)

    # This leaves the curves as they are, unless one of them has its turn.
    columns = (follow_up == 0) | _FINER
    variances = fit.variances * ~jnp.outer(turns == attempt, columns)
    fit = constrain(problem, fit._replace(variances=variances))
    removed = matmul(at.fit.readout - fit.readout, at.design)
    removed -= problem.mean(removed)[:, None]  # The offset will make up for its mean.
    # What was removed counts as noise, so that it is not taken for outliers.
    left = errors(problem, at.outputs - removed, jnp.sqrt(at.noise**2 + problem.mean(removed**2)))
    center, log_width = when(
        adding, lambda: best_bump(problem, grid, fit, left), 2 * [fit.centers[unit]]
    )
    # A new bump has no height until the next survey's Newton step.
    return fit._replace(
        centers=fit.centers.at[unit].set(center),
        log_widths=fit.log_widths.at[unit].set(jnp.where(adding, log_width, IGNORED)),
    ), possible


@compiled(cold=True)
def _judge(problem: Problem, state: _Search, trial: Survey) -> _Search:
    """Keeps the better of two fits, and says where the next move starts."""
    best, first = state.best, state.failures < 0
    noise = jnp.maximum(best.noise, trial.noise)
    old, new = (errors(problem, each.outputs, noise) for each in (best, trial))
    gain, change = robust_gain(problem, old, new), trial.outputs - best.outputs
    # The change is tested as one column: its length on each row, in that row's direction.
    length = jnp.copysign(jnp.linalg.norm(change, axis=0), change[0])[None]
    direction = change / nonzero(length)
    score = (direction * jnp.where(gain > 0, new.score, old.score)).sum(axis=0)
    gain /= dispersion(problem, score[None], direction**2 * new.curvature, length)[0]
    # The margin keeps the search from going round in circles.
    better = first | (gain > trial.cost - best.cost + 1)
    failures, best = jnp.where(better, 0, state.failures + 1), pick(better, trial, best)
    start = pick(failures % 2 == 1, trial, best)
    going = failures < 2 * (1 + best.fit.variances.any(axis=1).sum() + _DROPS)
    return _Search(pick(first, trial, state.alone), best, start, failures, going)


@compiled(cold=True)
def _unless_interaction(problem: Problem, state: _Search, pair: Array, gain: Array) -> Survey:
    """Bumps are no exceptions if one product of inputs, with its `gain`, beats them all.

    The product of two yes/no inputs is itself an exception.
    """
    alone, best = state[:2]
    fall = alone.errors.deviance - errors(problem, best.outputs, alone.noise).deviance
    beaten = gain > (problem.total(fall) - best.cost + alone.cost).clip(0)
    return pick(beaten & ~problem.all_units & ~problem.binary[pair].all(), alone, best)
