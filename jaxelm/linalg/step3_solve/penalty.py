"""Choosing the penalty by generalised cross-validation, GCV (Golub, Heath and Wahba, 1979).

A coarse scan finds the best valley and bisection on the slope finds its floor. That takes a few
triangular factorisations, which together cost a fraction of one SVD. Penalties lie on a fixed
logarithmic lattice, so that rounding does not move the choice.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.core.trees import select
from jaxelm.linalg.products import nonzero
from jaxelm.linalg.step1_summarise.system import System
from jaxelm.linalg.step2_factor.triangular import Triangular
from jaxelm.linalg.step3_solve.error import tolerance
from jaxelm.linalg.step3_solve.solution import Solution

# Plain GCV often has a false minimum where the model interpolates. This overcharge removes it
# (Kim and Gu, 2004).
_FREEDOM_COST = 1.1
# Up to how many units: lattice points per decade, and points scanned. Each costs units³.
_EFFORT = {384: (4, 7), 1536: (2, 3), math.inf: (1, 1)}

# From a penalty to its solution, its factor, and the roots of its diagonal.
Attempt = Callable[[Array], tuple[Solution, Triangular, Array]]


class _Search(NamedTuple):
    """The lattice points around the best minimum so far, and what the last point showed.

    A point is `hidden` if rounding spoiled its factor, and `too_low` if the minimum lies above it.
    """

    step: Array
    done: Array
    low: Array
    high: Array
    low_hidden: Array
    best_score: Array
    point: Array
    score: Array
    too_low: Array
    hidden: Array


def choose(system: System, weights: Array | None, attempt: Attempt) -> Solution:
    """The solution at the best penalty, which is never too small for the working precision."""
    lengths = jnp.where(system.size > 0, system.scale[: system.units], 0)
    lengths = lengths if system.span is None else system.span.lengths
    per_decade, scans = next(effort for most, effort in _EFFORT.items() if len(lengths) <= most)
    scans = scans if lengths.dtype == jnp.float32 else 2 * scans
    bottom, top = (jnp.round(per_decade * end) for end in _decades(lengths, weights))
    stride = jnp.ceil((top - bottom) / (scans + 1))

    @jax.jit
    def read(point: Array) -> tuple[Solution, Array, Array]:
        solution, factor, roots = attempt(10 ** (point / per_decade))
        return solution, *_score(system, solution, factor, roots)

    def advance(state: tuple[_Search, Solution]) -> tuple[_Search, Solution]:
        last = state[0]
        scanning, narrow = last.step < scans, last.high - last.low <= 1
        middle = (last.low + last.high) / 2
        final = middle
        if system.compression is not None:
            relief = _relief(system.compression, state[1], 10 ** (middle / per_decade))
            final -= jnp.floor(per_decade * jnp.log10(relief))
        middle = jnp.where(narrow, final, jnp.floor(middle))
        point = jnp.where(scanning, top - (scans - last.step) * stride, middle)
        solution, score, too_low = read(point)

        # A scan has passed a valley if the slope has just turned, or if it ends still falling.
        valley = jnp.where(too_low, last.step == scans - 1, last.too_low)
        depth = jnp.where(too_low, score, jnp.minimum(score, last.score))
        deeper, done = valley & (depth <= last.best_score), ~scanning & narrow
        bracket, hidden = (last.low, last.high, last.low_hidden), ~solution.estimate.reliable
        low, high, low_hidden = select(scanning, (last.point, top, last.hidden), bracket)
        found = select(too_low, (point, high, hidden), (low, point, low_hidden))
        bracket = select(jnp.where(scanning, deeper, ~done), found, bracket)
        best = jnp.where(deeper, depth, last.best_score)
        return _Search(last.step + 1, done, *bracket, best, point, score, too_low, hidden), solution

    worst, no = jnp.asarray(jnp.inf, top.dtype), jnp.bool_(False)
    lowest = top - (scans + 1) * stride
    start = _Search(jnp.int32(0), no, top - 1, top, no, worst, lowest, worst, ~no, no)
    blank = jax.tree.map(jnp.zeros_like, read.eval_shape(top)[0])
    end, solution = lax.while_loop(lambda state: ~state[0].done, advance, (start, blank))
    # A better summary could allow a lower penalty.
    return solution._replace(improvable=solution.improvable | (end.low_hidden & solution.finite))


def _relief(compression: Array, near: Solution, alpha: Array) -> Array:
    """How many times too large a sketch's best penalty is for the rows, as precision allows.

    Mixing rows multiplies their noise's variance, and so the best penalty, by `compression`. More
    rows also resolve finer detail, which the further root allows for.
    """
    floor, _, distortion, _ = near.estimate
    room = jnp.minimum((tolerance(floor.dtype) / 2 / floor.max()) ** 2, 0.08 / distortion)
    return jnp.fmax(jnp.minimum(compression**1.5, room * alpha / near.alpha), 1)


def _decades(lengths: Array, weights: Array | None) -> tuple[Array, Array]:
    """From a penalty that is lost in rounding to one that flattens every column."""
    limits = jnp.finfo(lengths.dtype)
    logs = 2 * jnp.log10(lengths) - (0 if weights is None else jnp.log10(weights))
    longest = jnp.where(jnp.isfinite(logs), logs, -jnp.inf).max()
    longest = jnp.where(jnp.isfinite(longest), longest, 0)
    # Columns that are all but dead, such as far radial units, must not stretch the range.
    shortest = jnp.maximum(jnp.where(jnp.isfinite(logs), logs, longest).min(), longest - 24)
    ends = shortest + 2 * math.log10(limits.eps), longest + math.log10(10 * len(lengths))
    reach = 0.9 * math.log10(limits.max)
    return jnp.clip(ends[0], -reach, reach - 4), jnp.clip(ends[1], 4 - reach, reach)


def _score(
    system: System, solution: Solution, factor: Triangular, roots: Array
) -> tuple[Array, Array]:
    """GCV, and whether its minimum lies at a higher penalty.

    The score is the mean over outputs of a logarithm, so that their units do not matter.
    """
    squares, dtype = jnp.square(solution.residual / solution.length), roots.dtype
    spare = system.spare - _FREEDOM_COST * solution.freedom
    # The derivatives of the squared residual and the freedom in the penalty's logarithm.
    penalised = roots[:, None] * (roots[:, None] * factor.coefficients(system))
    of_squares = 2 * jnp.square(factor.solve_transposed(penalised)).sum(axis=0)
    shrunk = factor.shrinkage(system, roots)
    of_freedom = jnp.square(roots[:, None] * factor.solve(shrunk)).sum() - jnp.square(shrunk).sum()

    shares = (squares > 0).astype(dtype) / nonzero((squares > 0).sum().astype(dtype))
    score = (shares * jnp.log(nonzero(squares))).sum() - 2 * jnp.log(spare)
    slope = (shares * of_squares / nonzero(squares)).sum() + 2 * _FREEDOM_COST * of_freedom / spare
    usable = solution.estimate.reliable & (spare > 0)
    usable &= (solution.estimate.floor <= tolerance(dtype) / 2).all()
    # Once the fit is this exact, a lower penalty only lets rounding into the null space.
    usable &= (squares > jnp.finfo(dtype).eps ** (4 / 3)).any()
    return jnp.where(usable, score, jnp.inf), ~(usable & (slope > 0))
