"""The stepwise search for a rule's exceptions: how many, where, and on which inputs.

A *move* adds the most promising bump or drops a weak one. Everything then *settles*: the curves
are tuned, and the bumps take up or drop inputs. The move stands if it lowers the deviance plus a
price on each bump, input and curve, as in the extended BIC (Chen and Chen, 2008).
Nothing is random.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxelm.core.trees import select
from jaxelm.linalg.products import nonzero, sum_of_squares
from jaxelm.models.rules.candidates import (
    DETAIL,
    Grid,
    Shapes,
    best_bump,
    best_interaction,
    bumps_in_curves,
)
from jaxelm.models.rules.objective import dispersion, errors
from jaxelm.models.rules.problem import IGNORED, Fit, Problem
from jaxelm.models.rules.settling import pick, robust_gain, settle
from jaxelm.models.rules.survey import Survey
from jaxelm.runtime.loops import Progress
from jaxelm.runtime.stages import compiled, repeat, when

# The moves, in the order in which they are tried after each success. A positive k drops the kth
# weakest bump. Some start from the failure before them, and so add a pair or make a swap.
_REFIT, _FROM_SECOND_CURVE, _FROM_CURVE, _ADD = -3, -2, -1, 0
_MOVES = (_ADD, _ADD, _FROM_CURVE, _FROM_CURVE, _FROM_SECOND_CURVE, 2, 1, _ADD)
_AFTER_FAILURE = (1, 3, 7)


class _Search(NamedTuple):
    """`failures` counts the moves since `best`. At −1, the rule `alone` has yet to be fitted."""

    alone: Survey
    best: Survey
    start: Survey
    failures: Any
    going: Any


def most_moves(units: int) -> int:
    """After so many moves the search ends in any case."""
    return 14 + 6 * units


def search(problem: Problem, grid: Grid, first: Survey, tick: Progress) -> Survey:
    """Makes moves until none of them pays. A plain call tells `tick` of them."""
    left = most_moves(len(first.bumps))
    tick = tick or int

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
    move = jnp.array([*_MOVES, _REFIT])[state.failures]
    adding = (move <= _ADD) & (move > _REFIT) & (fit.variances.any(axis=1).sum() >= -move)
    adding &= ~fit.active.all()

    doubts = sum_of_squares(at.whiteners, axis=1)[:, len(at.rule) :]
    wald = jnp.where(fit.active, (fit.heights**2 / nonzero(doubts)).sum(axis=0), jnp.inf)
    dropped = fit.active & ((wald[None] < wald[:, None]).sum(axis=1) == move - 1)

    hidden, searching = bumps_in_curves(problem, at, grid), adding & (move == _ADD)
    shape = Shapes(*(part[_FROM_CURVE - move] for part in hidden))
    best = when(searching, lambda: best_bump(problem, at, grid, hidden), shape)
    center, log_width = select(searching, best, shape)
    # A bump on one input has the first claim on the detail of that input's curve.
    own = log_width < IGNORED
    claimed = adding & (own.sum() == 1) & own[problem.layout.inputs, None]
    # A new bump has no height until the next survey's Newton step.
    new = (adding & (np.arange(len(dropped)) == fit.active.argmin()))[:, None]
    fit = fit._replace(
        centers=jnp.where(new, center[None], fit.centers),
        log_widths=jnp.select([new, dropped[:, None]], [log_width[None], IGNORED], fit.log_widths),
        variances=fit.variances.at[:, :DETAIL].multiply(~claimed),
    )
    return fit, state.going & (adding | dropped.any() | (move == _REFIT))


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
    better = first | (state.going & (gain > trial.cost - best.cost + 1))
    failures, best = jnp.where(better, 0, state.failures + 1), pick(better, trial, best)
    start = pick((failures == np.int32(_AFTER_FAILURE)).any(), trial, best)
    return _Search(pick(first, trial, state.alone), best, start, failures, failures < len(_MOVES))


@compiled(cold=True)
def _unless_interaction(problem: Problem, state: _Search, pair: Array, gain: Array) -> Survey:
    """Bumps are no exceptions if one product of inputs, with its `gain`, beats them all.

    The product of two yes/no inputs is itself an exception.
    """
    alone, best = state[:2]
    fall = alone.errors.deviance - errors(problem, best.outputs, alone.noise).deviance
    beaten = gain > (problem.total(fall) - best.cost + alone.cost).clip(0)
    return pick(beaten & ~problem.all_units & ~problem.binary[pair].all(), alone, best)
