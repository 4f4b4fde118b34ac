"""Gauss–Newton steps on a list of conditions. Each step is a ridge solve."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve
from jax.tree_util import Partial

from jaxelm.core.trees import select
from jaxelm.linalg.derivative import derived_as, no_derivative
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import epsilon, identity, norm, probes, sum_of_squares, triangulate
from jaxelm.linalg.solver import solve_summary
from jaxelm.linalg.step1_summarise.summary import Summary, by_qr
from jaxelm.linalg.step3_solve.solution import Penalty
from jaxelm.models.collocation.conditions import Condition, map_points
from jaxelm.runtime.stages import compiled, repeat, when
from jaxelm.training.line_search import backtrack

# A sensitivity is measured along this many random directions. A balance needs no more precision.
_PROBES = 4
# A step that changes no sensitivity by more than this fraction has met a nearly linear problem.
# It is a round figure, not tuned.
_STEADY = 1e-2


class Iterate(NamedTuple):
    """A value of the unknowns, and how the conditions stand there.

    Attributes:
        unknowns: the flattened readout.
        residuals: for each condition, `(points, components)`, without weights.
        sensitivities: for each condition, the norm of each component's Jacobian.
    """

    unknowns: Array
    residuals: tuple[Array, ...]
    sensitivities: tuple[Array, ...]


class Objective(NamedTuple):
    """The conditions, the root of the weight on each of their components, and the penalty."""

    conditions: list[Condition]
    factors: list[Array]
    penalty: Penalty

    def weighted(self, at: Iterate) -> list[Array]:
        """Each condition's residuals times their factors."""
        return [factor[None] * at.residuals[i] for i, factor in enumerate(self.factors)]

    def penalised(self, at: Iterate) -> Array:
        """The root of the penalty."""
        return jnp.sqrt(self.penalty.alpha) * norm(self.penalty.weights * at.unknowns)

    def cost(self, at: Iterate) -> Array:
        """The root of the objective, which unlike the objective itself cannot overflow."""
        return jnp.hypot(norm(jnp.concatenate(self.weighted(at), None)), self.penalised(at))


class Progress(NamedTuple):
    """The best iterate so far, how many linear problems were solved, and whether to go on."""

    at: Iterate
    steps: Any = 0
    converged: Any = False
    going: Any = True


class Linearisation(NamedTuple):
    """What is kept of a step's linear problem.

    Attributes:
        triangle: the triangular factor of the Jacobian, with each column divided by its `scale`.
        scale: the length of each column.
        length: `(1,)`, the norm of the right side.
        freedom: about how many unknowns it determines.
    """

    triangle: Any
    scale: Array
    length: Array
    freedom: Array


State = tuple[Progress, Linearisation]


@compiled()
def measure(conditions: list[Condition], unknowns: Array) -> Iterate:
    """Evaluates the conditions, in one pass over their points."""
    unknowns = unknowns.ravel()

    def of_condition(condition: Condition) -> tuple[Array, Array]:
        def of_row(row: list[Array]) -> tuple[Array, Array]:
            residual, along = jax.linearize(lambda at: condition.at(at, row)[0], unknowns)
            return residual, jax.vmap(along, 1)(probes(len(unknowns), unknowns.dtype, _PROBES))

        residuals, slopes = map_points(of_row, condition.rows, unknowns)
        return residuals, norm(slopes, axis=(0, 1))  # type: ignore[arg-type]

    return Iterate(unknowns, *zip(*map(of_condition, conditions), strict=True))


@compiled(cold=True)
def prepare(at: Iterate, weights: Array | None) -> tuple[list[Array], State]:
    """The factors of an `Objective`, and the state before the first step.

    Without `weights`, every component is made as sensitive as the least sensitive one.
    """
    sizes = jnp.concatenate(at.sensitivities)
    least = sizes.min(where=sizes > 0, initial=jnp.finfo(sizes.dtype).max)
    factors = [
        least / jnp.fmax(own, least) if weights is None else jnp.full_like(own, weights[i] ** 0.5)
        for i, own in enumerate(at.sensitivities)
    ]
    # A loop's state keeps one shape, so arrays of that shape stand in for the linear problem.
    return factors, (
        Progress(at),
        Linearisation(jnp.diag(at.unknowns), at.unknowns, least[None], least),
    )


def minimise(objective: Objective, start: State, steps: int) -> State:
    """Takes at most so many `steps`. The result has no derivatives."""

    def advance(state: State) -> State:
        last = state[0]
        summary = _linearise(objective, last.at.unknowns)
        solved = solve_summary(summary, 1, objective.penalty, False, rank="damped")
        linear = Linearisation(*solved.inverse[:2], solved.length, solved.freedom)
        tried = measure(objective.conditions, solved.coef)
        whole, least_fall, overshot = _review(objective, last, tried, solved.residual, linear.scale)
        shorten = partial(_shorten, objective, last.at, whole, least_fall, overshot)
        return when(overshot, shorten, whole), linear

    return repeat(advance, start, lambda state: state[0].going, steps)


@compiled()
def _linearise(objective: Objective, unknowns: Array) -> Summary:
    """The summary of the linear problem for the next unknowns, to which the penalty applies."""

    def summarise(condition: Condition, factor: Array) -> Summary:
        # The solver takes one row for each component at each point.
        rows = [part.repeat(len(factor), axis=0) for part in condition.rows]
        components = jnp.arange(len(rows[0])) % len(factor)
        expand = Partial(_linear_rows, condition, factor, unknowns)
        no_targets = jnp.zeros((len(components), 0), factor.dtype)
        return by_qr(Problem(expand, (rows, components), no_targets, rows[0]), False)

    parts = list(map(summarise, objective.conditions, objective.factors))
    return replace(parts[0], rows=triangulate(*(part.rows for part in parts)))


def _linear_rows(condition: Condition, factor: Array, unknowns: Array, rows: Any) -> Array:
    """Rows of the Jacobian `J`, with the right side `J @ unknowns − residual` as a last column."""

    def of_row(pair: Any) -> Array:
        row, component = pair
        residual, slope = jax.value_and_grad(
            lambda at: (factor * condition.at(at, row)[0])[component]
        )(unknowns)
        return jnp.append(slope, (slope * unknowns).sum() - residual)

    return map_points(of_row, rows, unknowns)


@compiled(cold=True)
def _review(
    objective: Objective, last: Progress, tried: Iterate, linear_residual: Array, scale: Array
) -> tuple[Progress, Array, Array]:
    """The progress after a whole step, how far the cost had to fall, and whether it fell less."""
    before, now = objective.cost(last.at), objective.cost(tried)
    predicted = jnp.hypot(linear_residual[0], objective.penalised(tried))
    eps = epsilon(scale)
    # What rounding does to the cost: through cancelling coefficients, and through its own sum.
    rounding = 20 * eps * norm(scale * tried.unknowns) + eps ** (2 / 3) * predicted
    # Huge coefficients make `rounding` huge too, so the step must also leave the Jacobian alone.
    old, new = map(jnp.concatenate, (last.at.sensitivities, tried.sensitivities))
    steady = (abs(new - old) <= _STEADY * old).all()
    as_predicted = steady & (abs(now - predicted) <= rounding)
    # A first step that does as predicted has solved a linear problem.
    converged = (as_predicted & (last.steps == 0)) | (steady & (before - predicted <= rounding))
    # In a sweep, a fit that has stopped stays as it is.
    after = select(last.going, Progress(tried, last.steps + 1, converged, ~converged), last)
    # A step must gain a quarter of what the linear problem promised.
    least_fall = jnp.maximum(before - predicted, 0) / 4
    return after, least_fall, after.going & ~as_predicted & ~(now < before - least_fall)


@compiled()
def _shorten(
    objective: Objective, start: Iterate, whole: Progress, least_fall: Array, overshot: Array
) -> Progress:
    """Goes only part of the way from `start`. In a sweep, a fit that has not `overshot` stays."""

    def along(length: Array) -> Iterate:
        step = whole.at.unknowns - start.unknowns
        return measure(objective.conditions, start.unknowns + length * step)

    length = backtrack(lambda at: objective.cost(along(at)), objective.cost(start), least_fall)
    shorter = whole._replace(at=select(length > 0, along(length), start), going=length > 0)
    return select(overshot, shorter, whole)


def differentiable(objective: Objective, at: Iterate, linear: Linearisation) -> Iterate:
    """The last iterate, with the first derivative that keeps the objective's gradient at zero."""
    # The factor is held fixed, so second derivatives would be wrong, and are made NaN.
    inputs = jax.tree.map(jnp.real, objective)
    fixed = no_derivative((at.unknowns, linear.triangle, linear.scale), inputs)
    unknowns = derived_as(_newton_step, at.unknowns, (objective,), fixed)
    return measure(objective.conditions, unknowns)


def _newton_step(objective: Objective, unknowns: Array, triangle: Array, scale: Array) -> Array:
    """Zero at a minimum. Its derivative in the objective says how the minimum moves."""

    def half_squares(at: Array) -> Array:
        residuals = jnp.concatenate(objective.weighted(measure(objective.conditions, at)), None)
        return sum_of_squares(residuals) / 2

    penalty = objective.penalty
    gradient = jax.grad(half_squares)(unknowns) + penalty.alpha * penalty.weights * unknowns
    # Normal equations square the condition number, so they need the root of a solve's damping.
    damping = epsilon(scale) ** 0.5 * identity(scale)
    return -cho_solve((triangulate(damping, triangle), False), gradient / scale) / scale
