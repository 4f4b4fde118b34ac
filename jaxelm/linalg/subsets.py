"""Subsets of the columns, judged from one summary."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxelm.core.chunks import chunk_rows, sum_chunks
from jaxelm.linalg.leave_one_out import Sums, centred_chunk, leave_out
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import matmul, nonzero, norm
from jaxelm.linalg.solution import Solution
from jaxelm.linalg.system import System

# A column that keeps less than this many roundings of its length adds nothing new.
_DEPENDENT = 100


def over_prefixes(problem: Problem, solution: Solution, intercept: bool) -> tuple[Array, Array]:
    """The leave-one-out error of each prefix of the columns, and whether it is accurate.

    A triangular factor's leading block is the factor of those columns alone, so leverages and
    fitted values are running sums over the whitened columns.
    """
    inverse, length = solution.inverse, solution.length
    units, eps = problem.units, jnp.finfo(length.dtype).eps
    size = chunk_rows(problem.width * len(length), least=256)

    def whitened(pairs: Any, weights: Array) -> tuple[Array, Array]:
        matrix, targets = centred_chunk(problem, pairs, weights, solution.means)
        return inverse.half(matrix.T).T, targets / length[None]

    # The whole fit's coefficients would carry the rounding of late columns into early prefixes.
    def project(pairs: Any, weights: Array) -> Array:
        white, targets = whitened(pairs, weights)
        return matmul(targets.T, white)

    pull = sum_chunks(project, problem.pairs, problem.weights, size)
    reach = jnp.hypot(inverse.scale, jnp.sqrt(solution.total) * solution.means[0])
    rounding = eps * norm(inverse.half(jnp.diag(reach)), axis=1)
    grain = rounding / jnp.sqrt(jnp.arange(1, units + 1, dtype=length.dtype))
    wobble = jnp.sqrt(jnp.cumsum(jnp.square(grain[None] * pull), axis=1))

    def term(pairs: Any, weights: Array) -> Sums:
        white, targets = whitened(pairs, weights)
        levers = (intercept * weights / solution.total)[:, None] + jnp.cumsum(white**2, axis=1)
        residuals = targets[..., None] - jnp.cumsum(white[:, None] * pull[None], axis=2)
        slack = 4 * jnp.sqrt(jnp.cumsum(jnp.square(white * grain[None]), axis=1)) + 4 * eps
        error = jnp.sqrt(levers)[:, None] * wobble[None] + slack[:, None]
        return leave_out(weights, residuals, error, 1 - levers, slack)

    sums = sum_chunks(term, problem.pairs, problem.weights, size)
    errors, accurate = sums.finish(length, solution.total)
    # Pinning a null space mixes the columns, after which no block is the factor of a prefix.
    regular = inverse.null is None or inverse.null.size == 0
    return errors, accurate & regular & (lax.cummax(rounding) < 0.05)


def select_forward(system: System, alpha: Array, count: int, forced: Array) -> Array:
    """`count` columns, each of which lowers the ridge objective most, given those before it.

    This is regularised orthogonal least squares (Chen, Chng and Alkadhimi, 1996). Columns marked
    as `forced` come first. Every output counts alike, whatever its units.
    """
    units, dtype = system.units, system.rows.dtype
    roots = jnp.sqrt(alpha) / system.scale[:units]
    penalty = roots[:, None] * jnp.eye(units, len(system.scale), dtype=dtype)
    floor = _DEPENDENT * jnp.finfo(dtype).eps * system.size

    def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        rows, taken = state
        lengths = norm(rows[:, :units], axis=0)
        factors = jnp.where(lengths > floor, 1 / nonzero(lengths), 0)
        gains = factors * norm(matmul(rows[:, units:].T, rows[:, :units]), axis=0)
        best = jnp.where(taken, -1, jnp.where(forced, jnp.inf, gains)).argmax()
        direction = factors[best] * rows[:, best]
        rows = rows - jnp.outer(direction, matmul(direction, rows))
        return (rows, taken.at[best].set(True)), best

    start = jnp.concatenate([system.rows, penalty]), jnp.zeros(units, bool)
    return lax.scan(step, start, length=count)[1]
