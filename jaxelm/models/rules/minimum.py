"""The minimum of the objective for given curves and inputs of each bump, and its derivative."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxelm.linalg.products import epsilon, matmul
from jaxelm.models.rules.curves import Layout, rule_columns
from jaxelm.models.rules.objective import (
    LOG_WIDEST,
    Fit,
    Params,
    Problem,
    constrain,
    estimate_noise,
    evaluate,
    objective,
)
from jaxelm.models.rules.survey import Survey
from jaxelm.runtime.stages import compiled

_MOST_STEPS = 100


class _Iterate(NamedTuple):
    """A point of L-BFGS, the `move` to try from it, and the objective's `slope` along that."""

    point: Array
    value: Array
    slope: Array
    move: Array
    history: Any


@compiled()
def refine(problem: Problem, at: Survey, start: Fit) -> Fit:
    """The minimum nearest to `start`, which must be close to the fit that was surveyed.

    This is optax's L-BFGS direction with backtracking. Its own line searches would compile the
    objective several times.
    """
    (zero, moved), lbfgs = _coordinates(problem, at, start), optax.scale_by_lbfgs()
    # It stops when a step promises about 0.01 of deviance in float32, and far less in float64.
    tolerance = 30 * epsilon(zero) ** 0.5

    def attempt(state: tuple[Any, _Iterate]) -> tuple[Any, _Iterate]:
        steps, now = state
        point = now.point + now.move
        value, gradient = jax.value_and_grad(
            lambda vector: objective(problem, at.rule, moved(vector), at.noise)
        )(point)

        def turn() -> tuple[Array, Any]:
            return lbfgs.update(gradient, now.history, point)

        def take() -> _Iterate:
            # A pair of negative curvature would turn later directions uphill.
            convex = matmul(gradient, now.move) > now.slope
            uphill, history = lax.cond(convex, turn, lambda: (-2 * now.move, now.history))
            return _Iterate(point, value, -matmul(gradient, uphill), -uphill, history)

        def shorten() -> _Iterate:
            return now._replace(slope=now.slope / 4, move=now.move / 4)

        return steps + 1, lax.cond(value <= now.value, take, shorten)

    infinity = np.array(np.inf, zero.dtype)
    end = lax.while_loop(
        lambda state: (state[0] < _MOST_STEPS) & (state[1].slope < -tolerance),
        attempt,
        (0, _Iterate(zero, infinity, -infinity, zero, lbfgs.init(zero))),  # type: ignore[arg-type]
    )[1]
    return constrain(problem, moved(end.point))


def _coordinates(problem: Problem, at: Survey, fit: Fit) -> tuple[Array, Callable[[Array], Fit]]:
    """A zero vector, and a map from such vectors to fits that makes the Hessian near 1."""
    start = fit.params
    # The curvatures in a bump's shape, were the rows spread evenly under it.
    masses = matmul(jnp.square(start.heights).T, at.errors.curvature) * jnp.square(at.bumps)
    widths = jnp.exp(jnp.minimum(start.log_widths, LOG_WIDEST))
    stretch = fit.used * lax.rsqrt(problem.total(masses) + 1)[:, None] * jnp.maximum(widths, 1)
    flat, unravel = ravel_pytree(start)

    def moved(vector: Array) -> Fit:
        step = unravel(vector)
        params = Params(
            start.readout + matmul(step.readout[:, None], at.whiteners)[:, 0] / 2**0.5,
            start.centers + step.centers * stretch * widths,
            start.log_widths + step.log_widths * stretch,
        )
        return fit._replace(params=params)

    return jnp.zeros_like(flat), moved


@jax.custom_jvp
def as_minimum(problem: Problem, layout: Layout, at: Survey) -> Params:
    """The parameters of a minimum, with their implicit derivatives in the problem."""
    return at.fit.params


@as_minimum.defjvp
def _as_minimum_jvp(primals: Any, tangents: Any) -> tuple[Params, Params]:
    (problem, layout, at), change = primals, tangents[0]
    zero, moved = _coordinates(problem, at, at.fit)

    def answer(problem: Problem, vector: Array) -> Params:
        return constrain(problem, moved(vector)).params

    def gradient(problem: Problem, vector: Array) -> Array:
        rule, params = rule_columns(problem, layout, at.fit.steps), answer(problem, vector)
        noise = estimate_noise(problem, params, *evaluate(problem, rule, params))
        return jax.grad(lambda v: objective(problem, rule, moved(v), noise))(vector)

    identity = jnp.eye(len(zero), dtype=zero.dtype)
    hessian = lax.map(jax.linearize(functools.partial(gradient, problem), zero)[1], identity).T
    # The shift holds still what is fixed, or pressed against a bound.
    hessian += 100 * epsilon(zero) * identity
    push = jax.jvp(lambda problem: gradient(problem, zero), (problem,), (change,))[1]
    step = -jnp.linalg.solve(hessian, push)
    return at.fit.params, jax.jvp(answer, (problem, zero), (change, step))[1]
