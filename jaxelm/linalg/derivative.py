"""Derivatives of what comes from factorisations.

A ridge solution zeroes the objective's gradient, and differentiating that equation reuses the
factors. No factorisation is differentiated, so tied singular values do no harm.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import matmul, nonzero, norm
from jaxelm.linalg.step3_solve.error import tolerance
from jaxelm.linalg.step3_solve.solution import Penalty, Solution
from jaxelm.linalg.step4_correct.iteration import invert, precondition, residual_moments

# The coefficients, and the intercept of the centred problem.
Unknowns = tuple[Array, Array]
Tree = TypeVar("Tree")


def differentiable(
    solution: Solution, problem: Problem, penalty: Penalty, intercept: bool, squared: bool = False
) -> Solution:
    """`solution`, with coefficients that follow the problem and the penalty.

    `squared` says that its factor came from a Gram matrix.
    """
    alpha = solution.alpha if penalty.alpha is None else penalty.alpha
    weights = jnp.ones_like(solution.means[0]) if penalty.weights is None else penalty.weights
    coef, level = _root(intercept, squared, solution, (problem, alpha * weights))
    offset = solution.means[1] + level - matmul(solution.means[0], coef)
    return solution._replace(coef=coef, intercept=offset, alpha=alpha)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _root(
    intercept: bool, squared: bool, solution: Solution, inputs: tuple[Problem, Array]
) -> Unknowns:
    # Zero, made from the solution so that `vmap` batches it as it batches its derivative.
    return solution.coef, jnp.minimum(solution.residual, 0)


@functools.partial(_root.defjvp, symbolic_zeros=True)
def _root_jvp(
    intercept: bool, squared: bool, primals: Any, tangents: Any
) -> tuple[Unknowns, Unknowns]:
    solution, (problem, diagonal) = primals
    unknowns = _root(intercept, squared, *primals)
    inverse, means = solution.inverse, solution.means
    beyond_span = _gain_beyond_span(solution)
    may_be_unseen = inverse.null is not None or inverse.span is not None
    dual = _dual(solution, problem) if may_be_unseen else None

    def descent(problem: Problem, diagonal: Array, at: Unknowns, dual: Any = None) -> Any:
        gradient, total, reach = residual_moments(problem, means, at, dual)
        return (gradient - diagonal[:, None] * at[0], total if intercept else -at[1]), reach

    def curvature(step: Array) -> Array:
        flat = problem._replace(targets=jnp.zeros_like(problem.targets) + means[1][None])
        return -jnp.vstack(descent(flat, diagonal, (step[:-1], step[-1]))[0])

    def solve(_: Any, side: Array) -> Array:
        rough = solution.estimate.distortion > tolerance(side.dtype)
        return invert(curvature, divide, side, rough) if squared else divide(side)

    def divide(side: Array) -> Array:
        step = precondition(solution, intercept, side)
        if inverse.span is None:
            return step
        return step + jnp.pad(beyond_span * inverse.unseen(side[:-1]), ((0, 1), (0, 0)))

    side, reach = _sparse_jvp(
        lambda p: descent(p[0], p[1], unknowns, dual), primals[1], tangents[1]
    )
    # One array, because JAX cannot transpose this solve when part of its side is constant.
    change = lax.custom_linear_solve(curvature, jnp.vstack(side), solve, symmetric=True)
    coef, level = change[:-1], change[-1]
    if may_be_unseen:
        # The solution of least norm stays within the span of the rows, and turns with it.
        turns = (beyond_span == 0) if inverse.span is not None else (inverse.null.size > 0)
        coef = coef + jnp.where(turns, inverse.unseen(reach), 0)
        coef = coef * _first_order_only(turns, unknowns[0])
    return unknowns, (coef, level)


def _dual(solution: Solution, problem: Problem) -> tuple[Array, Array]:
    """`(u, g)` such that `coef = HᵀWλ`, with `λ = H u + g r`.

    In exact arithmetic `λ` is `r / alpha`. That is noise when `r` is, and `u` makes up the rest.
    """
    coef, inverse = solution.coef, solution.inverse
    if inverse.span is None:
        return inverse(coef), jnp.zeros((), coef.dtype)
    resolved = solution.residual > 100 * jnp.finfo(coef.dtype).eps * solution.length
    resolved &= (solution.alpha > 0) & (inverse.null is None or inverse.null.size == 0)
    gain = jnp.where(resolved, 1 / nonzero(solution.alpha), 0)[None]
    at = coef, jnp.zeros_like(solution.intercept)
    gradient = residual_moments(lax.stop_gradient(problem), solution.means, at, None)[0]
    return inverse(coef - gain * gradient), gain


def _gain_beyond_span(solution: Solution) -> Array:
    """`1 / alpha`, or zero where that would magnify rounding too much."""
    floor = jnp.finfo(solution.coef.dtype).eps ** 0.25 * norm(solution.inverse.scale)
    return jnp.where(jnp.sqrt(solution.alpha) > floor, 1 / nonzero(solution.alpha), 0)


@jax.custom_jvp
def _first_order_only(flag: Array, coef: Array) -> Array:
    """One. Its derivative is NaN where `flag` holds, as the next derivative would be wrong."""
    return 1 + 0 * (flag & (coef.sum() > 0)).astype(coef.dtype)  # Batched if either is.


@_first_order_only.defjvp
def _first_order_only_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    poison = jnp.where(primals[0], jnp.nan, 0).astype(primals[1].dtype)
    return _first_order_only(*primals), poison * tangents[1].sum()


def _sparse_jvp(function: Any, primal: Any, tangent: Any) -> Any:
    """The tangent of `function`, with no work spent on the leaves that do not move."""
    leaves, structure = jax.tree.flatten(primal)
    moving = {
        i: t for i, t in enumerate(jax.tree.leaves(tangent)) if not isinstance(t, SymbolicZero)
    }

    def of_moving(values: dict[int, Array]) -> Any:
        return function(jax.tree.unflatten(structure, [values.get(*e) for e in enumerate(leaves)]))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def derived_as(formula: Callable[..., Any], value: Any, inputs: tuple, constants: tuple) -> Any:
    """`value`, which equals `formula(*inputs, *constants)` and takes its derivative from it.

    The formula runs only when a derivative is asked for, so it may be the slow way to the value.
    """
    return value


@functools.partial(derived_as.defjvp, symbolic_zeros=True)
def _derived_as_jvp(formula: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    _, inputs, constants = primals
    change = _sparse_jvp(lambda moving: formula(*moving, *constants), inputs, tangents[1])
    return derived_as(formula, *primals), change


def no_derivative(value: Tree, inputs: Any, where: Any = True) -> Tree:
    """`value`, which depends on `inputs` in an unknown way: its derivative is NaN, not zero."""
    total = sum(jnp.sum(leaf, dtype=jnp.float32) for leaf in jax.tree.leaves(inputs))
    one = _poisoned_one(jnp.where(where, jnp.float32(jnp.nan), 0), total)
    return jax.tree.map(lambda leaf: leaf * one.astype(leaf.dtype), value)


@jax.custom_jvp
def _poisoned_one(slope: Array, total: Array) -> Array:
    # Made from the arguments, so that `vmap` batches it whenever it batches its tangent.
    return jnp.where(slope == total, jnp.float32(1), 1)


_poisoned_one.defjvps(None, lambda change, _, slope, total: slope * change)
