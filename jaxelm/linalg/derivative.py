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
from jaxelm.linalg.products import epsilon, identity, matmul, nonzero, norm, safe_sqrt
from jaxelm.linalg.step2_factor.triangular import nullity
from jaxelm.linalg.step3_solve.solution import Penalty, Solution
from jaxelm.linalg.step4_correct.iteration import invert, precondition, residual_moments
from jaxelm.runtime.chunks import chunk_rows

# The coefficients, and the intercept of the centred problem.
Unknowns = tuple[Array, Array]
Tree = TypeVar("Tree")


def differentiable(
    solution: Solution, problem: Problem, penalty: Penalty, intercept: bool, from_gram: bool = False
) -> Solution:
    """`solution`, with derivatives in the problem and the penalty for its readout and evidence.

    `from_gram` says that its factor came from a Gram matrix.
    """
    moving = solution if penalty.alpha is None else solution._replace(alpha=penalty.alpha)
    inputs = problem, moving.diagonal(penalty)[:, 0]
    coef, constant = _unknowns(intercept, from_gram, solution, inputs)
    offset = solution.means[1] + constant - matmul(solution.means[0], coef)
    # Beyond first order, the rows of a wide problem leave the span that its factor covers. This
    # factor of one makes those higher derivatives NaN.
    one = 1.0 if solution.inverse.span is None else no_derivative(jnp.float32(1), inputs)
    residual, log_det = derived_as(
        functools.partial(_evidence_parts, intercept),
        (solution.residual, solution.log_det),
        (*inputs, (coef, constant)),
        (solution, one),
    )
    return moving._replace(coef=coef, intercept=offset, residual=residual, log_det=log_det)


# As a checkpoint, this costs a reverse derivative nothing unless the evidence takes part in it.
@functools.partial(jax.checkpoint, static_argnums=0)
def _evidence_parts(
    intercept: bool, problem: Problem, diagonal: Array, at: Unknowns, solution: Solution, one: Array
) -> tuple[Array, Array]:
    """`residual`, and `log_det` up to a constant, from the rows."""
    root, length = solution.inverse.root(), solution.length
    lower, _ = whitened_factor(problem, diagonal, root, solution.means, intercept)
    log_det = 2 * jnp.log(jnp.diagonal(lower)).sum() - jnp.log(nonzero(diagonal[: len(root)])).sum()
    squares = residual_moments(problem, solution.means, at, unit=length)[3]
    return length * safe_sqrt(squares), one * log_det


def whitened_factor(
    problem: Problem, diagonal: Array, root: Array, means: Any, intercept: bool
) -> tuple[Array, Array]:
    """The Cholesky factor of `root · A · rootᵀ`, and the matrix's column means.

    `A` is the centred Gram matrix plus the penalty. With a constant `root` of its inverse, the
    factor is near the identity, and so is safe to differentiate however ill-conditioned `A` is.
    """

    def term(pairs: Any, weights: Array) -> tuple[Array, Array]:
        matrix = problem.centred(pairs, means)[0]
        white = matmul(root, matrix)
        return matmul(white * weights[None], white.T), matmul(matrix, weights)

    gram, sums = problem.sum(term, chunk_rows(problem.width, 512))
    drift = intercept * sums / problem.weights.sum()
    gram += matmul(root * diagonal[None], root.T)
    gram -= jnp.outer(matmul(root, drift), matmul(root, sums))
    # This is the identity already, but for rounding and for the directions that `root` leaves out.
    gram += identity(gram) - lax.stop_gradient(gram)
    return jnp.linalg.cholesky(gram), means[0] + drift


def _unknowns(
    intercept: bool, from_gram: bool, solution: Solution, inputs: tuple[Problem, Array]
) -> Unknowns:
    """The solution's coefficients and centred intercept, with their implicit derivative."""
    # The intercept is zero. It is made from the solution, so that `vmap` batches it
    # as it batches its derivative.
    value = solution.coef, jnp.minimum(solution.residual, 0)
    formula = functools.partial(_newton_step, intercept, from_gram)
    return derived_as(formula, value, (inputs,), (solution, inputs))


def _newton_step(
    intercept: bool,
    from_gram: bool,
    moved: tuple[Problem, Array],
    solution: Solution,
    inputs: tuple[Problem, Array],
) -> Unknowns:
    """How far the unknowns move with the `inputs`, to first order: `Hessian⁻¹ · (−gradient)`.

    The gradient is that of the `moved` inputs. Higher derivatives reach the Hessian too.
    """
    (problem, diagonal), unknowns = inputs, _unknowns(intercept, from_gram, solution, inputs)
    inverse, means = solution.inverse, solution.means
    beyond_span = _gain_beyond_span(solution)
    may_be_undetermined = inverse.null is not None or inverse.span is not None
    dual = _dual(solution, problem) if may_be_undetermined else None

    def downhill(problem: Problem, diagonal: Array, means: Any, at: Unknowns, dual: Any) -> Any:
        gradient, total, turning, _ = residual_moments(problem, means, at, dual)
        # One array, because JAX cannot transpose a solve when part of its side is constant.
        return jnp.vstack([gradient - diagonal[:, None] * at[0], total]), turning

    def hessian_times(step: Array) -> Array:
        flat = problem._replace(targets=jnp.zeros_like(problem.targets))
        origin = means[0], jnp.zeros_like(means[1])
        return -downhill(flat, diagonal, origin, (step[:-1], step[-1]), None)[0]

    def solve(_: Any, side: Array) -> Array:
        if from_gram:
            return invert(problem, solution, diagonal[:, None], intercept, side)
        step = precondition(solution, intercept, side)
        if inverse.span is None:
            return step
        return step + jnp.pad(beyond_span * inverse.undetermined(side[:-1]), ((0, 1), (0, 0)))

    side, turning = downhill(*moved, means, unknowns, dual)
    change = lax.custom_linear_solve(hessian_times, side, solve, symmetric=True)
    coef, constant = change[:-1], change[-1]
    if may_be_undetermined:
        # The solution of least norm stays within the span of the rows, and turns with it.
        turns = (beyond_span == 0) if inverse.span is not None else (nullity(inverse) > 0)
        coef = coef + jnp.where(turns, inverse.undetermined(turning), 0)
        # The next derivative would be wrong.
        coef = coef * no_derivative(jnp.ones((), coef.dtype), unknowns[0], where=turns)
    return coef, constant


def _dual(solution: Solution, problem: Problem) -> tuple[Array, Array]:
    """`(u, g)` such that `coef = HᵀWλ`, with `λ = H u + g r`.

    `H` is the centred matrix, `W` holds the weights, `r` the residuals and `λ` the dual solution.

    In exact arithmetic `λ` is `r / alpha`. That is noise when `r` is, and `u` makes up the rest.
    """
    coef, inverse = solution.coef, solution.inverse
    if inverse.span is None:
        return inverse(coef), jnp.zeros((), coef.dtype)
    # A residual counts as more than noise from a hundred roundings of the targets on.
    resolved = solution.residual > 100 * epsilon(coef) * solution.length
    resolved &= (solution.alpha > 0) & (nullity(inverse) == 0)
    gain = jnp.where(resolved, 1 / nonzero(solution.alpha), 0)[None]
    at = coef, jnp.zeros_like(solution.intercept)
    gradient = residual_moments(lax.stop_gradient(problem), solution.means, at, None)[0]
    return inverse(coef - gain * gradient), gain


def _gain_beyond_span(solution: Solution) -> Array:
    """`1 / alpha`, or zero where that would magnify rounding too much."""
    floor = epsilon(solution.coef) ** 0.25 * norm(solution.inverse.scale)
    return jnp.where(jnp.sqrt(solution.alpha) > floor, 1 / nonzero(solution.alpha), 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def derived_as(formula: Callable[..., Any], value: Any, inputs: tuple, constants: tuple) -> Any:
    """`value`, which equals `formula(*inputs, *constants)` and takes its derivative from it.

    The formula runs only when a derivative is asked for, so it may be the slow way to the value.
    """
    return value


@functools.partial(derived_as.defjvp, symbolic_zeros=True)
def _derived_as_jvp(formula: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    _, inputs, constants = primals
    # No work is spent on the leaves that do not move.
    leaves, structure = jax.tree.flatten(inputs)
    changes = enumerate(jax.tree.leaves(tangents[1]))
    moving = {index: change for index, change in changes if not isinstance(change, SymbolicZero)}

    def of_moving(values: dict[int, Array]) -> Any:
        merged = (values.get(index, leaf) for index, leaf in enumerate(leaves))
        return formula(*jax.tree.unflatten(structure, merged), *constants)

    _, change = jax.jvp(of_moving, ({index: leaves[index] for index in moving},), (moving,))
    return derived_as(formula, *primals), change


def no_derivative(value: Tree, inputs: Any, where: Any = True) -> Tree:
    """`value`, which depends on `inputs` in an unknown way: its derivative is NaN, not zero."""
    total = sum(jnp.sum(leaf, dtype=jnp.float32) for leaf in jax.tree.leaves(inputs))
    slope = jnp.where(where, jnp.float32(jnp.nan), 0)
    # The one is made from the others, so that `vmap` batches it whenever it batches its tangent.
    one = derived_as(jnp.multiply, jnp.where(slope == total, jnp.float32(1), 1), (total,), (slope,))
    return jax.tree.map(lambda leaf: leaf * one.astype(leaf.dtype), value)
