"""The minimum of the objective for given inputs of each bump, and its derivative."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxelm.linalg.products import matmul
from jaxelm.models.rules.bumps import (
    LOG_WIDEST,
    Fit,
    Params,
    Problem,
    Survey,
    constrain,
    estimate_noise,
    evaluate,
    mean_loss,
    objective,
)
from jaxelm.runtime.stages import compiled, repeat

_MOST_STEPS = 100
# One compiled call passes over about this many numbers, so that Ctrl-C is heard between calls.
_NUMBERS_AT_ONCE = 2**26


class _Iterate(NamedTuple):
    point: Array
    value: Array
    slope: Array
    move: Array
    history: Any


class _Run(NamedTuple):
    fit: Fit
    iterate: _Iterate
    steps: Any
    going: Any


def refine(problem: Problem, at: Survey) -> Fit:
    """The nearest minimum, by L-BFGS with backtracking."""
    first = _first_iterate(sum(part.size for part in at.fit.params), at.noise.dtype)
    run = _Run(at.fit, first, np.int32(0), np.bool_(True))
    steps = max(_NUMBERS_AT_ONCE // (problem.powers.size + 4 * at.bumps.size), 1)
    advance = functools.partial(_advance, problem, at, np.int32(steps))
    return repeat(advance, run, lambda now: now.going, _MOST_STEPS).fit


@functools.cache
def _first_iterate(size: int, dtype: Any) -> _Iterate:
    zero, infinity = np.zeros(size, dtype), np.array(np.inf, dtype)
    shapes = jax.eval_shape(optax.scale_by_lbfgs().init, zero)
    history = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    return _Iterate(zero, infinity, -infinity, zero, history)  # type: ignore[arg-type]


@compiled()
def _advance(problem: Problem, at: Survey, more: Array, run: _Run) -> _Run:
    """Some more steps. `optax.lbfgs` would compile the objective several times."""
    moved, lbfgs = _coordinates(problem, at)[1], optax.scale_by_lbfgs()
    tolerance = 30 * jnp.finfo(at.noise.dtype).eps ** 0.5 * problem.site_weight
    last = run.steps + more

    def attempt(state: tuple[Array, _Iterate]) -> tuple[Array, _Iterate]:
        steps, now = state
        point = now.point + now.move
        value, gradient = jax.value_and_grad(
            lambda vector: objective(problem, moved(vector), at.fit.used, at.noise)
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

    def promising(steps: Array, now: _Iterate) -> Array:
        return (steps < _MOST_STEPS) & (now.slope < -tolerance)

    steps, now = lax.while_loop(
        lambda state: promising(*state) & (state[0] < last), attempt, (run.steps, run.iterate)
    )
    return _Run(Fit(moved(now.point), at.fit.used), now, steps, promising(steps, now))


def _coordinates(problem: Problem, at: Survey) -> tuple[Array, Callable[[Array], Params]]:
    """A zero vector, and a map from such vectors to parameters that makes the Hessian near 1."""
    start, used = at.fit
    # The curvatures in a bump's shape, were the rows spread evenly under it.
    masses = matmul(jnp.square(start.heights).T, at.errors.curvature) * jnp.square(at.bumps)
    reach = lax.rsqrt(matmul(masses, problem.weights) + problem.site_weight)
    widths = jnp.exp(jnp.minimum(start.log_widths, LOG_WIDEST))
    stretch = used * reach[:, None] * jnp.maximum(widths, 1)
    flat, unravel = ravel_pytree(start)

    def moved(vector: Array) -> Params:
        step = unravel(vector)
        return Params(
            start.readout + (step.readout[:, :, None] * at.whiteners).sum(axis=1) / 2**0.5,
            start.centers + step.centers * stretch * widths,
            start.log_widths + step.log_widths * stretch,
        )

    return jnp.zeros_like(flat), moved


@jax.custom_jvp
def as_minimum(problem: Problem, at: Survey, value: Array) -> tuple[Params, Array]:
    """A minimum's parameters and its `mean_loss`, with implicit derivatives in the problem."""
    return at.fit.params, value


@as_minimum.defjvp
def _as_minimum_jvp(primals: Any, tangents: Any) -> Any:
    (problem, at, value), change = primals, tangents[0]
    zero, moved = _coordinates(problem, at)

    def answer(problem: Problem, vector: Array) -> tuple[Params, Array]:
        params = constrain(problem, moved(vector), at.fit.used)
        return params, estimate_noise(problem, params, *evaluate(problem, params))

    def gradient(problem: Problem, vector: Array) -> Array:
        noise = answer(problem, vector)[1]
        return jax.grad(lambda v: objective(problem, moved(v), at.fit.used, noise))(vector)

    def results(problem: Problem, vector: Array) -> tuple[Params, Array]:
        params, noise = answer(problem, vector)
        return params, mean_loss(problem, params, at.fit.used, noise)

    identity = jnp.eye(len(zero), dtype=zero.dtype)
    hessian = lax.map(jax.linearize(functools.partial(gradient, problem), zero)[1], identity).T
    # The shift holds still what is fixed, or pressed against a bound.
    hessian += 100 * jnp.finfo(zero.dtype).eps * identity
    push = jax.jvp(lambda problem: gradient(problem, zero), (problem,), (change,))[1]
    step = -jnp.linalg.solve(hessian, push)
    return (at.fit.params, value), jax.jvp(results, (problem, zero), (change, step))[1]
