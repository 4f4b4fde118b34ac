"""Choosing the penalty by generalised cross-validation (GCV).

A coarse scan finds the best valley and bisection on the slope finds its floor. That takes a few
triangular factorisations, which together cost a fraction of one SVD. Penalties lie on a fixed
logarithmic lattice, so that rounding does not move the choice.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.core.transforms import select
from jaxelm.linalg.products import nonzero
from jaxelm.linalg.system import System
from jaxelm.linalg.trial import Options, Trial, attempt, tolerance

# Plain GCV often has a false minimum where the model interpolates. This overcharge removes it.
_FREEDOM_COST = 1.1
# Up to how many units: lattice points per decade, and points scanned. Each costs units³.
_EFFORT = {384: (4, 7), 1536: (2, 3), math.inf: (1, 1)}


class _Bracket(NamedTuple):
    """Lattice points on both sides of a minimum. `blind` says that rounding hid the lower one."""

    low: Array
    high: Array
    blind: Array


class _Reading(NamedTuple):
    point: Array
    score: Array
    too_low: Array
    blind: Array


def choose(system: System, roots: Array, options: Options) -> tuple[Array, Trial, Array]:
    """The penalty, its solution, and whether a better summary could have allowed a lower one.

    `roots` are the square roots of the columns' penalty weights. Penalties too small for the
    working precision are never chosen.
    """
    per_decade, scans = next(effort for most, effort in _EFFORT.items() if system.units <= most)
    scans = scans if roots.dtype == jnp.float32 else 2 * scans
    bottom, top = (jnp.round(per_decade * end) for end in _decades(system, roots))
    stride = jnp.ceil((top - bottom) / (scans + 1))

    def read(point: Array) -> tuple[_Reading, Trial]:
        trial = attempt(system, 10 ** (point / per_decade / 2) * roots, options)
        return _judge(point, system, trial), trial

    def advance(state: tuple) -> tuple:
        step, _, bracket, best, last, _ = state
        scanning, narrow = step < scans, bracket.high - bracket.low <= 1
        middle = (bracket.low + bracket.high) / 2
        middle = jnp.where(narrow, middle, jnp.floor(middle))
        now, trial = read(jnp.where(scanning, top - (scans - step) * stride, middle))

        above = _Bracket(now.point, jnp.where(scanning, top, bracket.high), now.blind)
        below = select(scanning, _Bracket(last.point, now.point, last.blind), bracket)
        valley = jnp.where(now.too_low, step == scans - 1, last.too_low)
        score = jnp.where(now.too_low, now.score, jnp.minimum(now.score, last.score))
        better = valley & (score <= best)
        found = select(now.too_low, above, below._replace(high=now.point))
        done = ~scanning & narrow
        bracket = select(jnp.where(scanning, better, ~done), found, bracket)
        return step + 1, done, bracket, jnp.where(better, score, best), now, trial

    worst, no = jnp.asarray(jnp.inf, roots.dtype), jnp.bool_(False)
    lowest = _Reading(top - (scans + 1) * stride, worst, ~no, no)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(read := jax.jit(read), top)[1])
    start = (0, no, _Bracket(top - 1, top, no), worst, lowest, blank)
    _, _, bracket, _, last, trial = lax.while_loop(lambda state: ~state[1], advance, start)
    return 10 ** (last.point / per_decade), trial, bracket.blind


def _decades(system: System, roots: Array) -> tuple[Array, Array]:
    """From a penalty that is lost in rounding to one that flattens every column."""
    limits = jnp.finfo(roots.dtype)
    lengths = 2 * (jnp.log10(system.scale[: system.units]) - jnp.log10(roots))
    counted = jnp.isfinite(lengths) & (system.size > 0)
    longest = jnp.where(counted.any(), jnp.where(counted, lengths, -jnp.inf).max(), 0)
    # Columns that are all but dead, such as far radial units, must not stretch the range.
    shortest = jnp.maximum(jnp.where(counted, lengths, longest).min(), longest - 24)
    ends = shortest + 2 * jnp.log10(limits.eps), longest + math.log10(10 * system.units)
    reach = 0.9 * jnp.log10(limits.max)
    return jnp.clip(ends[0], -reach, reach - 4), jnp.clip(ends[1], 4 - reach, reach)


def _judge(point: Array, system: System, trial: Trial) -> _Reading:
    """GCV, as the mean over outputs of its logarithm, so that their units do not matter."""
    spare = system.spare - _FREEDOM_COST * trial.freedom
    varies = trial.squared_residual > 0
    residual = nonzero(trial.squared_residual)
    shares = varies / nonzero(varies.sum()).astype(residual.dtype)
    score = (shares * jnp.log(residual)).sum() - 2 * jnp.log(spare)
    residual_slope, freedom_slope = trial.slopes
    slope = (shares * residual_slope / residual).sum() + 2 * _FREEDOM_COST * freedom_slope / spare
    usable = trial.faithful & (spare > 0) & (trial.floor <= tolerance(residual.dtype) / 2).all()
    # Once the fit is this exact, a lower penalty only lets rounding into the null space.
    usable &= (trial.squared_residual > jnp.finfo(residual.dtype).eps ** (4 / 3)).any()
    return _Reading(
        point, jnp.where(usable, score, jnp.inf), ~(usable & (slope > 0)), ~trial.faithful
    )
