"""Differential equations by least-squares collocation (Kansa, 1990)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.basis.base import Basis, check_basis, count_units
from jaxelm.core import checks
from jaxelm.core.data import Inputs, as_weights, valid_weights
from jaxelm.core.status import Outcome, Status, first_failure
from jaxelm.core.trees import all_finite, float_type, nan_unless
from jaxelm.linalg.products import norm
from jaxelm.linalg.solver import working_bytes
from jaxelm.linalg.step3_solve.error import tolerance
from jaxelm.linalg.step3_solve.solution import Penalty
from jaxelm.model import Model, check_model
from jaxelm.models.collocation.conditions import read_condition, trace_condition
from jaxelm.models.collocation.gauss_newton import (
    Objective,
    Progress,
    differentiable,
    measure,
    minimise,
)
from jaxelm.readout.least_squares import valid_penalty
from jaxelm.runtime.stages import compiled, is_plain, staged


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CollocationInfo(Outcome):
    """What `collocate` reports. `ok` says that the residuals are least, not that they are small.

    Attributes:
        residuals: `(conditions,)`, the RMS of each one's residuals on its points.
        relative: the weighted residuals over the equations' right sides: near 1 for a useless
            solution. It flatters a solution whose `freedom` is near the number of residuals.
        freedom: about how many coefficients the conditions determine.
        steps: how many linear problems were solved.
    """

    residuals: Array
    relative: Array
    freedom: Array
    steps: Array


def collocate(
    basis: Basis,
    conditions: Sequence[tuple[Any, ...]],
    *,
    outputs: int | None = None,
    alpha: Any = 0.0,
    weights: Any = None,
    start: Model | None = None,
    steps: int = 50,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, CollocationInfo]:
    """Minimises `Σ weights · Σ residual(u, point, *values)² + alpha · ‖coef‖²` over models `u`.

    A linear problem takes one solve, and another takes Gauss–Newton steps, halved until they help.
    Coefficients that rounding leaves undetermined are kept small. The result has first derivatives
    in the basis, the arrays and whatever the residuals close over. For a nonlinear problem they
    are Gauss–Newton's, whose error is in proportion to the residuals.

    Args:
        basis: from `jaxelm.basis`, smooth enough for the derivatives that the residuals take.
        conditions: each is `(residual, points, *columns)`. `points` is `(rows, inputs)` or
            `(rows,)`, and each column has a row of `values` for each point. `residual` gives a
            number or an array that should be zero; `u` is as from `as_function`.
        outputs: the number of unknown functions in a system; `u` then gives a vector.
        alpha: the penalty. The intercept has none.
        weights: `(conditions,)`. `None` balances them: every component of every condition is made
            as sensitive to the coefficients as the least sensitive one.
        start: a model on the same units, for a nonlinear problem. `None` starts from zero.
        steps: the most steps to take; if they run out or stall, the status is `NOT_CONVERGED`.
        max_bytes: work that needs more memory than this is refused.
    """
    given = [read_condition(index, each) for index, each in enumerate(conditions)]
    if not given:
        raise ValueError("conditions is empty; expected at least one (residual, points).")
    points = [rows[0] for _, rows in given]
    units = count_units(check_basis(basis), Inputs(points[0].reshape(len(points[0]), -1)))
    shape = (units + 1,) if outputs is None else (units + 1, checks.size("outputs", outputs))
    dtype, size = float_type(basis, points), int(np.prod(shape))
    alpha = checks.scalar("alpha", checks.non_negative("alpha", alpha))
    needed = working_bytes(size, size, 1, dtype.itemsize, Penalty(alpha))
    checks.memory(f"Collocating {size:,} coefficients", needed, max_bytes, "Use fewer units")
    if weights is not None:
        weights = checks.non_negative("weights", weights)
        if weights.shape != (len(given),):
            raise ValueError(
                f"weights has shape {weights.shape}; expected one per condition, ({len(given)},)."
            )
        weights = as_weights(weights, len(given))
    unknowns: Any = np.zeros(size, dtype)
    if start is not None:
        if jnp.shape(check_model(start).coef) != (units, *shape[1:]):
            raise ValueError(
                f"start has coef of shape {jnp.shape(start.coef)}; expected {(units, *shape[1:])}."
            )
        unknowns = jnp.append(start.coef, start.intercept).astype(dtype)
    traced = [trace_condition(*each, basis, shape, dtype) for each in given]
    penalty = Penalty(alpha, (np.arange(size) < size - (outputs or 1)).astype(dtype))
    weights, penalty = jax.tree.map(lambda part: part.astype(dtype), (weights, penalty))
    objective = Objective(traced, weights, unknowns, penalty)
    readout, info = _collocate(objective, shape, checks.size("steps", steps))
    return Model(basis, *readout), info


@staged("shape", "steps")
def _collocate(objective: Objective, shape: tuple[int, ...], steps: int) -> Any:
    if is_plain(objective):
        return _conclude(objective, minimise(objective, steps), shape)
    end = minimise(lax.stop_gradient(objective), steps)
    unknowns = differentiable(end, objective)
    at = end.at._replace(unknowns=unknowns, norms=measure(objective.conditions, unknowns))
    return _conclude(objective, end._replace(at=at), shape)


@compiled("shape", cold=True)
def _conclude(objective: Objective, end: Progress, shape: tuple[int, ...]) -> Any:
    conditions, weights, start, penalty = objective
    valid = all_finite(([each.rows for each in conditions], start))
    valid &= valid_penalty(penalty) & (weights is None or valid_weights(weights))
    relative, error = end.at.cost / end.linear.length[0], end.linear.error[0]
    # No step can leave a point where a residual does not depend on the coefficients.
    stuck = jnp.concatenate([(own[0] > 0) & (own[1] == 0) for own in end.at.norms]).any()
    status = first_failure(
        (valid, Status.BAD_INPUT),
        (end.linear.finite & all_finite((end.at.unknowns, relative)), Status.NOT_FINITE),
        (end.converged & ~stuck, Status.NOT_CONVERGED),
        (error <= jnp.maximum(tolerance(error.dtype), relative), Status.INACCURATE),
    )
    counts = jnp.array([each.weights.sum() * each.components for each in conditions], error.dtype)
    residuals = jnp.stack([norm(own[0]) for own in end.at.norms]) / jnp.sqrt(counts)
    readout, residuals = nan_unless(valid, (end.at.unknowns.reshape(shape), residuals))
    info = CollocationInfo(status, residuals, relative, end.linear.freedom, end.steps)
    return (readout[:-1], readout[-1]), info
