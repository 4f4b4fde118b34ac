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

A smooth interaction draws wide bumps (`locality.py`). They are let in at first, so that they do not
hide the local ones. Once no more bumps can be added, the wide ones are *cleared* away, and the
search goes on without any.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxelm.basis.curves import BENDS, STEPS
from jaxelm.linalg.products import matmul, nonzero
from jaxelm.models.rules.candidates import Grid, best_bump
from jaxelm.models.rules.locality import is_wide, main_inputs
from jaxelm.models.rules.objective import constrain, dispersion, errors
from jaxelm.models.rules.problem import IGNORED, Fit, Problem
from jaxelm.models.rules.settling import pick, robust_gain, settle
from jaxelm.models.rules.survey import Survey
from jaxelm.runtime.loops import Progress
from jaxelm.runtime.stages import compiled, repeat, when

# Once they are made orthogonal, a curve's bends run from fine to broad. All but the last two count
# as its finer ones.
_FINER = np.arange(BENDS + STEPS) < BENDS - 2
# The search tries to drop this many of the weakest bumps, one at a time.
_DROPS = 2
# Residuals under this share of the targets' deviation are no finding: a curve misses a noise-free
# target by as much. It is a round figure.
_LEAST_LEFT = 0.01
# The first two attempts. One clears any wide bumps and refits, and always stands. One adds a bump.
_REFIT, _ADD = -1, 0


class _Search(NamedTuple):
    """The search between two moves.

    Attributes:
        best: the fit to beat.
        start: where the next move starts: the best fit, or for a follow-up the one that failed.
        attempt: the next move. After `_ADD` come the curves' turns, and then the drops.
        follow_up: whether it is that attempt's follow-up.
        moves_left: when they have run out, the search only clears wide bumps away.
        cleared: `(inputs,)`, which belonged to a bump that was cleared.
        interaction: two inputs of a wide bump that would improve `best`, or −1.
        going: whether there is a next move.
    """

    best: Survey
    start: Survey
    attempt: Any
    follow_up: Any
    moves_left: Any
    cleared: Any
    interaction: Any
    going: Any

    def wide(self, at: Survey) -> Array:
        """`(units,)`, which bumps reach too far to be exceptions."""
        return is_wide(at.fit, at.reach, self.cleared)


def most_moves(units: int) -> int:
    """After so many moves the search ends in any case. The last `units` are kept for clearing."""
    return 24 + 5 * units


def search(
    problem: Problem, grid: Grid, first: Survey, tick: Progress
) -> tuple[Survey, Array, Array]:
    """Makes moves until none of them pays. A plain call tells `tick` of them.

    Returns:
        The best fit; on which inputs wide bumps were cleared; and two inputs along which a wide
        bump would still improve the fit, or −1.
    """
    units = len(first.bumps)
    left, tick = most_moves(units), tick or (lambda count: None)

    def move(state: _Search) -> _Search:
        nonlocal left
        left -= 1
        tick(1)
        return _judge(problem, state, settle(problem, state.start, *_propose(problem, grid, state)))

    state = _Search(
        best=first,
        start=first,
        attempt=np.int32(_REFIT),
        follow_up=np.False_,
        moves_left=np.int32(left - units),
        cleared=np.zeros(len(problem.binary), bool),
        interaction=np.full(2, -1, np.int32),
        going=np.True_,
    )
    state = repeat(move, state, lambda now: now.going, left)
    tick(left)
    return state.best, state.cleared, state.interaction


@compiled(cold=True)
def _propose(problem: Problem, grid: Grid, state: _Search) -> tuple[Fit, Array]:
    """The fit after the next move, and whether that move is possible."""
    at, fit, attempt = state.start, state.start.fit, state.attempt
    # `turns` numbers the curves in use from 1, and `rank` counts the drops from 0.
    turns = fit.variances.any(axis=1).cumsum()
    rank, refitting = attempt - turns[-1] - 1, attempt == _REFIT
    dropping = (rank >= 0) & ~state.follow_up
    # If no unit is free in a curve's turn, the weakest bump makes room. It may only be making up
    # for that curve.
    makes_room = fit.active.all() & (attempt > _ADD) & (rank < 0)
    weakest = jnp.where(fit.active, at.wald, jnp.inf).argsort()
    unit = jnp.where(dropping | makes_room, weakest[rank.clip(0)], fit.active.argmin())
    chosen = (dropping | makes_room) & (np.arange(len(weakest)) == unit)
    leaving = jnp.where(refitting, state.wide(at), chosen)
    adding = state.going & ~refitting & ~dropping & (makes_room | ~fit.active[unit])
    possible = adding | (state.going & (refitting | (dropping & fit.active[unit])))

    # This leaves the curves as they are, unless one of them has its turn.
    variances = fit.variances * ~jnp.outer(turns == attempt, ~state.follow_up | _FINER)
    log_widths = jnp.where(leaving[:, None], IGNORED, fit.log_widths)
    fit = constrain(problem, fit._replace(log_widths=log_widths, variances=variances))
    removed = matmul(at.fit.readout - fit.readout, at.design)
    removed -= problem.mean(removed)[:, None]  # The offset will make up for its mean.
    # What was removed counts as noise, so that it is not taken for outliers.
    rest = errors(problem, at.outputs - removed, jnp.sqrt(at.noise**2 + problem.mean(removed**2)))
    # A new bump has no height until the next survey's Newton step.
    center, log_width = when(
        adding, lambda: best_bump(problem, grid, fit, rest), 2 * [fit.centers[unit]]
    )
    added = fit._replace(
        centers=fit.centers.at[unit].set(center), log_widths=fit.log_widths.at[unit].set(log_width)
    )
    return pick(adding, added, fit), possible


@compiled(cold=True)
def _judge(problem: Problem, state: _Search, trial: Survey) -> _Search:
    """Keeps the better of two fits, and says which move comes next."""
    refitted, strict = state.attempt == _REFIT, state.cleared.any()
    # The margin keeps the search from going round in circles.
    pays = _gain(problem, state.best, trial) > trial.cost - state.best.cost + 1
    refused = pays & strict & state.wide(trial).any()
    better = refitted | (pays & ~refused)
    best = pick(better, trial, state.best)

    # A success starts the attempts afresh. A failure gets one follow-up before the next attempt.
    attempt = jnp.where(better, _ADD, state.attempt + state.follow_up)
    going = (attempt <= best.fit.variances.any(axis=1).sum() + _DROPS) & (state.moves_left > 1)
    # Wide bumps go once adding has failed, and from then on as soon as they appear.
    clearing = state.wide(best).any() & (strict | (attempt > _ADD) | ~going)
    follow_up = ~(better | state.follow_up | clearing)

    # A wide bump that pays shows that structure is left, until another move improves the fit.
    shown = pick(clearing, best, trial)
    wide = state.wide(shown)
    is_left = (clearing | refused) & (best.noise > _LEAST_LEFT).any()
    earlier = jnp.where(better & ~refitted, -1, state.interaction)
    return _Search(
        best,
        pick(follow_up, trial, best),
        jnp.where(clearing, _REFIT, attempt),
        follow_up,
        state.moves_left - 1,
        state.cleared | (clearing & (shown.fit.used & wide[:, None]).any(axis=0)),
        jnp.where(is_left, main_inputs(problem, shown.fit, (shown.wald * wide).argmax()), earlier),
        going | clearing,
    )


def _gain(problem: Problem, best: Survey, trial: Survey) -> Array:
    """The fall in deviance from one fit to the other, allowing for uneven and dependent noise."""
    noise = jnp.maximum(best.noise, trial.noise)
    old, new = (errors(problem, each.outputs, noise) for each in (best, trial))
    gain, change = robust_gain(problem, old, new), trial.outputs - best.outputs
    # The change is tested as one column: its length on each row, in that row's direction.
    length = jnp.copysign(jnp.linalg.norm(change, axis=0), change[0])[None]
    direction = change / nonzero(length)
    score = (direction * jnp.where(gain > 0, new.score, old.score)).sum(axis=0)
    return gain / dispersion(problem, score[None], direction**2 * new.curvature, length)[0]
