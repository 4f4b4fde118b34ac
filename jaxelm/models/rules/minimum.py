"""The minimum of the objective for given curves and inputs of each bump, and its derivative."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxelm.core.trees import select
from jaxelm.linalg.products import epsilon, identity, matmul
from jaxelm.models.rules.curves import rule_columns
from jaxelm.models.rules.objective import (
    LOG_WIDEST,
    constrain,
    estimate_noise,
    evaluate,
    objective,
)
from jaxelm.models.rules.problem import Fit, Problem
from jaxelm.models.rules.survey import Survey
from jaxelm.runtime.stages import compiled

# A round figure. The search refits several times, so one run need not converge.
_MOST_STEPS = 100


class _Descent(NamedTuple):
    """The lowest point so far, the step to try next, and the fall that its slope promises."""

    point: Array
    value: Any
    step: Array
    promised: Any
    history: Any


@compiled()
def refine(problem: Problem, at: Survey, start: Fit) -> Fit:
    """The minimum nearest to `start`, by L-BFGS. It must be close to the fit that was surveyed."""
    (zero, moved), lbfgs = _coordinates(problem, at, start), optax.scale_by_lbfgs()

    def try_step(last: _Descent) -> _Descent:
        point = last.point + last.step
        value, gradient = jax.value_and_grad(
            lambda point: objective(problem, at.rule, moved(point), at.noise)
        )(point)
        uphill, history = lbfgs.update(gradient, last.history, point)
        # After a stretch of negative curvature, L-BFGS may point the wrong way.
        slope = matmul(gradient, uphill)
        taken = _Descent(point, value, -jnp.sign(slope) * uphill, abs(slope), history)
        halved = last._replace(step=last.step / 2, promised=last.promised / 2)
        return select(value <= last.value, taken, halved)

    def going(now: _Descent) -> Array:
        # It stops when a step promises about 0.01 of deviance in float32, and far less in float64.
        worthwhile = (now.promised > 30 * epsilon(zero) ** 0.5) & (now.promised < jnp.inf)
        return worthwhile & (now.history.count < _MOST_STEPS)

    first = _Descent(zero, jnp.inf, zero, 1.0, lbfgs.init(zero))
    return moved(lax.while_loop(going, try_step, first).point)


def with_derivative(problem: Problem, at: Survey) -> Fit:
    """The surveyed minimum, with its implicit derivative in the problem."""
    zero, moved = _coordinates(problem, at, at.fit)
    rule = rule_columns(problem, at.fit.knots)

    def gradient(point: Array) -> Array:
        noise = estimate_noise(problem, moved(point), *evaluate(problem, rule, moved(point)))
        return jax.grad(lambda point: objective(problem, rule, moved(point), noise))(point)

    def solve(hessian_times: Callable[[Array], Array], push: Array) -> Array:
        # The shift holds still what is fixed, or pressed against a bound.
        hessian = lax.map(hessian_times, identity(zero)).T + 100 * epsilon(zero) * identity(zero)
        return jnp.linalg.solve(hessian, push)

    return moved(lax.custom_root(gradient, zero, lambda _, found: found, solve))


def _coordinates(problem: Problem, at: Survey, fit: Fit) -> tuple[Array, Callable[[Array], Fit]]:
    """A zero vector, and a map from such vectors to allowed fits that makes the Hessian near 1."""
    # The curvatures in a bump's shape, were the rows spread evenly under it.
    masses = problem.total(matmul(fit.heights.T**2, at.errors.curvature) * at.bumps**2)
    widths = jnp.exp(fit.log_widths.clip(max=LOG_WIDEST))
    stretch = fit.used * lax.rsqrt(masses + 1)[:, None] * widths.clip(1)
    flat, unravel = ravel_pytree(fit[:3])

    def moved(point: Array) -> Fit:
        readout, centers, log_widths = unravel(point)
        stepped = fit._replace(
            readout=fit.readout + matmul(readout[:, None], at.whiteners)[:, 0] / 2**0.5,
            centers=fit.centers + centers * stretch * widths,
            log_widths=fit.log_widths + log_widths * stretch,
        )
        return constrain(problem, stepped)

    return jnp.zeros_like(flat), moved
