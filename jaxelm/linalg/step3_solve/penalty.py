"""Step 3: choosing the penalty by the evidence, which is the marginal likelihood (MacKay, 1992).

The evidence is greatest where the penalty's value equals one noise variance for each effective
coefficient. That assumes a Gaussian prior. Real targets are rougher than it expects, so it takes
their detail for noise, and the search settles for a lower value: see `_wanted_share`.

A coarse scan finds the valleys of minus the evidence, and bisection on the slope their floors. That
takes a few triangular factorisations, which together cost a fraction of one SVD. Penalties lie on a
fixed logarithmic lattice, so that rounding does not move the choice.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.core.trees import zeros_like
from jaxelm.linalg.products import epsilon, nonzero
from jaxelm.linalg.step1_summarise.system import System
from jaxelm.linalg.step3_solve.error import tolerance
from jaxelm.linalg.step3_solve.solution import Penalty, Solution

# Where the model interpolates, the evidence is flat, and repeated rows even make it rise.
# Charging complexity this much more tilts that flat stretch, and hardly moves a true maximum.
_COMPLEXITY_COST = 1.02
# The share of the evidence's value that the search asks for: this many times the relative error,
# within these bounds. They were chosen on the tables and curves of `benchmarks/penalty.py`, with
# other draws too. The tables' mean error changes little for factors from 6 and bounds near these.
_SHARE_PER_ERROR, _LEAST_SHARE, _MOST_SHARE = 12, 0.05, 0.75
# For up to so many units: the lattice points in each decade, and how many points the scan tries.
# Each try costs units³, so wider problems get a coarser search.
_EFFORT = {384: (4, 7), 1536: (2, 3), math.inf: (1, 1)}


class _Search(NamedTuple):
    """The intervals between the points of the scan, each of which may hold a valley.

    Every point that is tried moves one end of its interval, to keep the downhill side. An interval
    with no valley so shrinks to nothing.

    Attributes:
        step: how many points have been tried.
        done: whether the last was the final one.
        low, high: the ends of each interval, as points of the lattice.
        low_spoiled: whether rounding ruined the factor at the lower end.
        depth: the least score seen in each interval.
    """

    step: Any
    done: Any
    low: Array
    high: Array
    low_spoiled: Array
    depth: Array


def choose(system: System, penalty: Penalty, solve_at: Callable[[Array], Solution]) -> Solution:
    """The solution at the best penalty, which is never too small for the working precision."""
    lengths = jnp.where(system.size > 0, system.unit_scale, 0)
    lengths = lengths if system.span is None else system.span.lengths
    per_decade, scans = next(effort for most, effort in _EFFORT.items() if len(lengths) <= most)
    # Float64 has about twice as many decades to search.
    scans = scans if lengths.dtype == jnp.float32 else 2 * scans
    bottom, top = (jnp.round(per_decade * end) for end in decades(lengths, penalty.weights))
    stride = jnp.ceil((top - bottom) / (scans + 1))

    edges = top - stride * jnp.arange(scans + 1, -1, -1, dtype=top.dtype)
    solve_at = jax.jit(solve_at)  # One trace serves for the shapes and the loop.

    def advance(state: tuple[_Search, Solution]) -> tuple[_Search, Solution]:
        (step, _, low, high, low_spoiled, depth), last = state
        # A valley's sides say little of its floor, so all are bisected before one is chosen.
        scanning, wide, middle = step < scans, high - low > 1, (low + high) / 2
        done, deepest = ~scanning & ~wide.any(), jnp.where(high > low, depth, jnp.inf).argmin()
        final = middle[deepest]
        if system.compression is not None:
            too_large_by = _overestimate(system.compression, last, 10 ** (final / per_decade))
            final -= jnp.floor(per_decade * jnp.log10(too_large_by))
        point = jnp.where(scanning, edges[step + 1], jnp.floor(middle[wide.argmax()]))
        solution = solve_at(10 ** (jnp.where(done, final, point) / per_decade))
        score, too_low = _score(system, solution, penalty)
        # A better summary could allow a lower penalty.
        improvable = solution.improvable | (low_spoiled[deepest] & solution.finite)

        inside = (low <= point) & (point <= high)
        search = _Search(
            step + 1,
            done,
            jnp.where(inside & too_low, point, low),
            jnp.where(inside & ~too_low, point, high),
            jnp.where(inside & too_low, ~solution.estimate.reliable, low_spoiled),
            jnp.where(inside, jnp.fmin(depth, score), depth),
        )
        return search, solution._replace(improvable=improvable)

    unseen = jnp.full(scans + 1, jnp.finfo(top.dtype).max)
    start = _Search(0, False, edges[:-1], edges[1:], jnp.zeros(scans + 1, bool), unseen)
    blank = zeros_like(jax.eval_shape(solve_at, top))
    return lax.while_loop(lambda state: ~state[0].done, advance, (start, blank))[1]


def _overestimate(compression: Array, near: Solution, alpha: Array) -> Array:
    """How many times too large the mixed rows' best penalty is for all rows, as precision allows.

    Mixing rows multiplies their noise's variance, and so the best penalty, by `compression`. More
    rows also resolve finer detail, which the further root allows for.
    """
    floor, _, distortion, _ = near.estimate
    # A lower penalty raises both errors. They must stay short of asking for a better summary, as a
    # distortion of 0.1 does.
    room = jnp.minimum((tolerance(floor.dtype) / 2 / floor.max()) ** 2, 0.08 / distortion)
    return jnp.fmax(jnp.minimum(compression**1.5, room * alpha / near.alpha), 1)


def decades(lengths: Array, weights: Array | None) -> tuple[Array, Array]:
    """The logarithms of a penalty that is lost in rounding, and of one that flattens the fit."""
    limits = jnp.finfo(lengths.dtype)
    logs = 2 * jnp.log10(lengths) - (0 if weights is None else jnp.log10(weights))
    longest = jnp.where(jnp.isfinite(logs), logs, -jnp.inf).max()
    longest = jnp.where(jnp.isfinite(longest), longest, 0)
    # Columns that are all but dead, such as far radial units, must not stretch the range.
    shortest = jnp.maximum(jnp.where(jnp.isfinite(logs), logs, longest).min(), longest - 24)
    ends = shortest + 2 * math.log10(limits.eps), longest + math.log10(10 * len(lengths))
    reach = 0.9 * math.log10(limits.max)
    return jnp.clip(ends[0], -reach, reach - 4), jnp.clip(ends[1], 4 - reach, reach)


def _score(system: System, solution: Solution, penalty: Penalty) -> tuple[Array, Array]:
    """Minus the evidence, and whether the best penalty lies above this one."""
    noise = solution.noise(penalty)
    score = -solution._replace(log_det=_COMPLEXITY_COST * solution.log_det).evidence(penalty)
    usable = (
        solution.estimate.reliable & (solution.estimate.floor <= tolerance(noise.dtype) / 2).all()
    )
    wanted = solution.freedom + system.intercept - solution.unpenalised
    if penalty.noise is None:
        error = (solution.residual / solution.length).max()
        # Once the fit is this exact, a lower penalty only lets rounding into the null space.
        usable &= error > epsilon(error) ** (2 / 3)
        wanted *= _wanted_share(error, wanted / (solution.observations - solution.unpenalised))
    value = jnp.square(solution.penalty_norm(penalty) / nonzero(noise))
    slope = jnp.where(noise > 0, value - wanted, 0).sum()
    return jnp.where(usable, score, jnp.inf), ~(usable & (slope > 0))


def _wanted_share(error: Array, leverage: Array) -> Array:
    """How much of the penalty's value to ask for, given the relative error and the mean leverage.

    The closer a fit is on new rows, the more of its error is detail and not noise, and the lower
    the share. Towards interpolation it rises to the full cost, which keeps the search away.
    """
    share = jnp.clip(_SHARE_PER_ERROR * error / jnp.abs(1 - leverage), _LEAST_SHARE, _MOST_SHARE)
    return share + (_COMPLEXITY_COST - share) * leverage
