"""Damped Gauss–Newton steps on a list of conditions, each step a ridge solve."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve

from jaxelm.core.trees import select
from jaxelm.linalg.derivative import derived_as, no_derivative
from jaxelm.linalg.products import nonzero, norm, probes, triangulate
from jaxelm.linalg.solver import solve_summary
from jaxelm.linalg.step1_summarise.summary import Summary, exact_summary
from jaxelm.linalg.step3_solve.solution import Penalty, Solution
from jaxelm.models.collocation.conditions import Condition
from jaxelm.runtime.chunks import fold_chunks, map_chunks, sum_chunks
from jaxelm.runtime.sharding import device_count
from jaxelm.runtime.stages import compiled, is_plain, repeat

_MOST_HALVINGS = 20
_PROBES = 4
_STEADY = 1e-2


class Objective(NamedTuple):
    """The conditions, their weights or `None` to balance them at `start`, and the penalty."""

    conditions: list[Condition]
    weights: Array | None
    start: Array
    penalty: Penalty


class Iterate(NamedTuple):
    """Unknowns, what `measure` gives for them, and the root of the objective."""

    unknowns: Array
    norms: list[Array]
    cost: Array


class Progress(NamedTuple):
    """The best iterate, and the step in hand: its linear problem and how far to go along it."""

    at: Iterate
    linear: Solution
    candidate: Array
    halvings: Array
    pending: Array
    steps: Array
    converged: Array
    going: Array


def minimise(objective: Objective, steps: int) -> Progress:
    """At most so many `steps`, without derivatives."""
    conditions, _, start, penalty = objective
    plain, (factors, first) = is_plain(objective), _begin(objective, measure(conditions, start))

    def try_candidate(progress: Progress) -> Progress:
        return _review(progress, measure(conditions, progress.candidate), factors, penalty)

    def advance(progress: Progress) -> Progress:
        summary = _summarise(conditions, progress.at.unknowns, factors)
        linear = solve_summary(summary, 1, penalty, False, rank="damped")
        if plain:  # Only a derivative needs the factor, and stages copy what passes through them.
            linear = linear._replace(inverse=linear.inverse._replace(triangle=None))  # type: ignore[arg-type]
            progress = progress._replace(linear=None)  # type: ignore[arg-type]
        progress = _propose(progress, linear)
        return repeat(try_candidate, progress, lambda now: now.pending, _MOST_HALVINGS + 1)

    if not plain:
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(advance, first).linear)
        first = first._replace(linear=blank)
    return repeat(advance, first, lambda now: now.going, steps)


def differentiable(end: Progress, objective: Objective) -> Array:
    """The unknowns, with the first derivative that keeps the objective's gradient at zero."""
    inverse = end.linear.inverse
    fixed = no_derivative((end.at.unknowns, inverse.triangle, inverse.scale), objective)
    return derived_as(_newton_step, end.at.unknowns, (objective,), fixed)


@compiled()
def measure(conditions: list[Condition], unknowns: Array) -> list[Array]:
    """For each condition, `(2, components)`: the norms of its residuals and of their Jacobian."""
    directions = probes(len(unknowns), unknowns.dtype, _PROBES)

    def norms(condition: Condition) -> Array:
        def add(total: Array, rows: Any, weights: Array) -> Array:
            values, along = jax.linearize(lambda at: condition.residuals(at, rows), unknowns)
            slopes = jax.vmap(along, in_axes=1)(directions)
            both = (
                jnp.where(weights[None, :, None] > 0, part, 0) for part in (values[None], slopes)
            )
            own = [norm(part.reshape(-1, condition.components), axis=0) for part in both]
            return jnp.hypot(total, jnp.stack(own))

        start, size = (
            jnp.zeros((2, condition.components), unknowns.dtype),
            condition.chunk(unknowns),
        )
        return fold_chunks(add, start, condition.rows, condition.weights, size, jnp.hypot)

    return [norms(condition) for condition in conditions]


def _balance(norms: list[Array], weights: Array | None) -> list[Array]:
    """The factor on each component of each condition: the root of its weight."""
    if weights is not None:
        return [jnp.sqrt(w) * jnp.ones_like(own[1]) for w, own in zip(weights, norms, strict=True)]
    sizes = jnp.concatenate([own[1] for own in norms])
    least = jnp.where(sizes > 0, sizes, jnp.inf).min()
    return [jnp.where(own[1] > 0, jnp.minimum(least, own[1]) / nonzero(own[1]), 1) for own in norms]


def _cost(residuals: Array, unknowns: Array, penalty: Penalty) -> Array:
    return norm(jnp.append(residuals, jnp.sqrt(penalty.alpha * penalty.weights) * unknowns))


def _iterate(
    unknowns: Array, norms: list[Array], factors: list[Array], penalty: Penalty
) -> Iterate:
    weighted = [factor * own[0] for factor, own in zip(factors, norms, strict=True)]
    return Iterate(unknowns, norms, _cost(jnp.concatenate(weighted), unknowns, penalty))


@compiled(cold=True)
def _begin(objective: Objective, norms: list[Array]) -> tuple[list[Array], Progress]:
    factors, zero, no = _balance(norms, objective.weights), np.int32(0), np.False_
    at = _iterate(objective.start, norms, factors, objective.penalty)
    return factors, Progress(at, None, at.unknowns, zero, no, zero, no, ~no)  # type: ignore[arg-type]


@compiled()
def _summarise(conditions: list[Condition], unknowns: Array, factors: list[Array]) -> Summary:
    """Of the linearised problem. It is solved for the new unknowns, which the penalty is on."""
    width, dtype = len(unknowns) + 1, unknowns.dtype

    def include(triangle: Array, condition: Condition, factor: Array) -> Array:
        def linearised(rows: Any) -> Array:
            jacobian, residuals = condition.linearise(unknowns, rows)
            targets = (jacobian * unknowns[None, None]).sum(axis=2) - residuals
            return factor[None, :, None] * jnp.concatenate([jacobian, targets[..., None]], axis=2)

        def absorb(total: Array, rows: Any, weights: Array) -> Array:
            block = map_chunks(linearised, rows, condition.chunk(unknowns))
            block = jnp.where(weights[:, None, None] > 0, block, 0)
            return triangulate(total, block.reshape(-1, width))

        size, none = condition.chunk(unknowns, least=4 * width), jnp.zeros_like(triangle)
        if device_count(condition.rows) == 1:
            return fold_chunks(absorb, triangle, *condition[2:], size, triangulate)
        return triangulate(triangle, fold_chunks(absorb, none, *condition[2:], size, triangulate))

    triangle = jnp.zeros((width, width), dtype)
    for pair in zip(conditions, factors, strict=True):
        triangle = include(triangle, *pair)
    count = sum(each.weights.sum(dtype=dtype) * each.components for each in conditions)
    tally = jnp.array([count, count, 0], dtype)
    return exact_summary(jnp.zeros(width, dtype), jnp.pad(triangle, (1, 0)), tally)


@compiled(cold=True)
def _propose(last: Progress, linear: Solution) -> Progress:
    """In a sweep, a member that has stopped stays as it is."""
    linear = linear if last.linear is None else select(last.going, linear, last.linear)
    last = last._replace(candidate=linear.coef[:, 0], halvings=0 * last.halvings)
    return last._replace(
        linear=linear, steps=last.steps + last.going.astype(jnp.int32), pending=last.going
    )


@compiled(cold=True)
def _review(last: Progress, norms: list[Array], factors: list[Array], penalty: Penalty) -> Progress:
    """Takes the candidate, or halves the step. A first step that does as predicted is the last."""
    tried, coef = _iterate(last.candidate, norms, factors, penalty), last.linear.coef[:, 0]
    predicted, eps = _cost(last.linear.residual, coef, penalty), jnp.finfo(coef.dtype).eps
    rounding = 20 * eps * norm(last.linear.inverse.scale * coef) + eps ** (2 / 3) * predicted
    # Huge coefficients make `rounding` huge too, so the step must also leave the slopes alone.
    before, now = (jnp.concatenate([own[1] for own in at.norms]) for at in (last.at, tried))
    steady = (last.halvings == 0) & (jnp.abs(now - before) <= _STEADY * before).all()
    as_predicted, promised = jnp.abs(tried.cost - predicted) <= rounding, last.at.cost - predicted
    converged = steady & ((as_predicted & (last.steps == 1)) | (promised <= rounding))
    # Armijo's rule.
    enough = jnp.maximum(promised, 0) / 2 ** (2 + last.halvings).astype(coef.dtype)
    taken = (steady & as_predicted) | (tried.cost < last.at.cost - enough)
    again = ~taken & ~converged & (last.halvings < _MOST_HALVINGS) & jnp.isfinite(predicted)
    after = last._replace(
        at=select(taken, tried, last.at),
        candidate=(last.at.unknowns + last.candidate) / 2,
        halvings=last.halvings + 1,
        pending=again,
        converged=converged,
        going=again | (taken & ~converged),
    )
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(last.pending, a, b), after, last)


def _newton_step(objective: Objective, unknowns: Array, triangle: Array, scale: Array) -> Array:
    conditions, weights, start, penalty = objective
    factors = _balance(measure(conditions, start), weights)

    def half_squares(at: Array) -> Array:
        def part(condition: Condition, factor: Array) -> Array:
            def term(rows: Any, weights: Array) -> Array:
                values = factor[None] * condition.residuals(at, rows)
                return jnp.square(jnp.where(weights[:, None] > 0, values, 0)).sum()

            return sum_chunks(term, condition.rows, condition.weights, condition.chunk(at))

        penalised = penalty.alpha * (penalty.weights * at * at).sum()
        return sum(map(part, conditions, factors), penalised) / 2

    # Normal equations square the condition number, so they need the root of a solve's damping.
    damping = jnp.finfo(scale.dtype).eps ** 0.5 * jnp.eye(len(scale), dtype=scale.dtype)
    gradient = jax.grad(half_squares)(unknowns) / scale
    return -cho_solve((triangulate(damping, triangle), False), gradient) / scale
