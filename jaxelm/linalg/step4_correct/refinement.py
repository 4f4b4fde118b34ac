"""Step 4 in float64: one step of iterative refinement (Björck, 1967).

The last digits of a float64 QR solution are luck: they change with the order of the rows. This
step takes the gradient in more than double precision. That removes the error that grows with the
square of the condition number, and most of the rest.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxelm.core.trees import all_finite
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import matmul
from jaxelm.linalg.step3_solve.error import tolerance
from jaxelm.linalg.step3_solve.solution import Penalty, Solution
from jaxelm.runtime.chunks import chunk_rows
from jaxelm.runtime.stages import compiled

# Two numbers of this many bits multiply exactly, and 2¹³ of their products add up exactly.
_HIGH_BITS = 20


@compiled()
def refine(solution: Solution, problem: Problem, penalty: Penalty) -> Solution:
    """`solution` with better coefficients, if it was near enough for the step to be sound."""

    def term(pairs: Any, weights: Array) -> Array:
        columns = problem.columns(pairs, (weights > 0).astype(weights.dtype))
        design, targets = jnp.split(columns, [1 + problem.units])
        sizes = _power_of_two_above(design, axis=1)
        design, unknowns = design / sizes, sizes * jnp.vstack([solution.intercept, solution.coef])
        fitted, rest = _two_part_product(design.T, unknowns)
        residual = (targets.T - fitted) - rest
        rounded_off = ((targets.T - fitted) - residual) - rest
        high, low = _two_part_product(design, weights[:, None] * residual)
        return sizes * (high + (low + matmul(design, weights[:, None] * rounded_off)))

    gradient = problem.sum(term, chunk_rows(problem.width), True)
    factors = 1 if penalty.weights is None else penalty.weights[:, None]
    gradient = gradient[1:] - solution.means[0][:, None] * gradient[:1]
    step = solution.inverse(gradient - solution.alpha * factors * solution.coef)
    sound = all_finite(step) & (solution.error <= tolerance(step.dtype)).all()
    return solution._replace(coef=solution.coef + jnp.where(sound, step, 0))


def _two_part_product(left: Array, right: Array) -> tuple[Array, Array]:
    """`left @ right` as a part without rounding and a small remainder."""
    left_high, right_high = _high_bits(left, axis=1), _high_bits(right, axis=0)
    remainder = matmul(left_high, right - right_high) + matmul(left - left_high, right)
    return matmul(left_high, right_high), remainder


def _high_bits(values: Array, axis: int) -> Array:
    grid = _power_of_two_above(values, axis) / 2**_HIGH_BITS
    return jnp.round(values / grid) * grid


def _power_of_two_above(values: Array, axis: int) -> Array:
    peak = jnp.abs(values).max(axis, keepdims=True)
    return jnp.where(peak > 0, peak / jnp.frexp(peak)[0], 1)
