"""Differential equations by least-squares collocation (Kansa, 1990)."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxelm.basis.base import Basis, count_units
from jaxelm.basis.combined import captured
from jaxelm.core import checks
from jaxelm.core.data import Inputs, as_weights, valid_weights
from jaxelm.core.status import Outcome, Status, first_failure
from jaxelm.core.trees import all_finite, float_type, nan_unless, record
from jaxelm.linalg.products import norm
from jaxelm.linalg.solver import working_bytes
from jaxelm.linalg.step3_solve.solution import Penalty
from jaxelm.model import Model, check_model
from jaxelm.models.collocation.accuracy import MOST_ERROR, assess, solution_sizes
from jaxelm.models.collocation.conditions import Condition, read_condition, trace_condition
from jaxelm.models.collocation.gauss_newton import (
    Iterate,
    Linearisation,
    Objective,
    Progress,
    differentiable,
    measure,
    minimise,
    prepare,
)
from jaxelm.readout.least_squares import valid_penalty
from jaxelm.runtime.stages import compiled, constant, staged, when_traced


@record
class CollocationInfo(Outcome):
    """What `collocate` reports. `ok` says that the solution is unique, and right to about 1%.

    Attributes:
        status: a `Status`. `INACCURATE` says that `error` is above 0.01: use more units, another
            `scale`, more points or a shorter interval. `UNDETERMINED` says that the conditions
            leave the solution open: add a condition or points, or use a smoother basis.
        residuals: `(conditions,)`, the RMS of each one's residuals on its points.
        relative: the norm of the weighted residuals over that of the equations' right sides.
        freedom: about how many coefficients the conditions determine.
        steps: how many linear problems were solved.
        error: the estimated RMS error of the solution at the points, over its own RMS. It is
            usually too high. It leaves out what a penalty or noise in observations causes.
    """

    residuals: Array
    relative: Array
    freedom: Array
    steps: Array
    error: Array


def collocate(
    basis: Basis,
    conditions: Sequence[tuple[Any, ...]],
    *,
    outputs: int | None = None,
    alpha: ArrayLike = 0.0,
    weights: ArrayLike | Sequence[float] | None = None,
    start: Model | None = None,
    steps: int = 50,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, CollocationInfo]:
    """Solves a differential equation by making its residuals least at chosen points.

    Minimises `Σ weights · Σ |residual(u, point, *values)|² + alpha · ‖coef‖²` over the models `u`
    on a basis. A linear problem takes one solve, and another takes Gauss–Newton steps, each halved
    until it helps. The solution is then checked, and flagged unless it is right to about 1%.

    The result has first derivatives in the basis, the arrays and whatever the residuals close
    over. For a nonlinear problem they neglect the residuals' curvature, as Gauss–Newton does.

    Args:
        basis: from `jaxelm.basis`, with as many derivatives as the residuals take.
        conditions: each is `(residual, points, *columns)`. `points` is `(rows, inputs)` or
            `(rows,)`, and each column has a row of `values` for each point. `residual` gives a
            real or complex number or array that should be zero; `u` is as from `as_function`.
        outputs: the number of unknown functions in a system; `u` then gives a vector.
        alpha: the penalty, which spares the intercept. It may be traced.
        weights: `(conditions,)`. `None` balances them: every component of every condition is made
            as sensitive to the coefficients as the least sensitive one.
        start: a model on the same units, for a nonlinear problem. `None` starts from zero.
        steps: the most steps to take; if they run out or stall, the status is `NOT_CONVERGED`.
        max_bytes: work that needs more memory than this is refused.

    Returns:
        `(model, info)`. `model.coef` is `(units,)` or `(units, outputs)`, and `info` is a
        `CollocationInfo`. Check `info.ok`.

    Example:
        Solve `u′ = −u` with `u(0) = 1`.

        >>> t = np.linspace(0, 1, 30)
        >>> conditions = [(lambda u, t: jax.grad(u)(t) + u(t), t), (lambda u, t: u(t) - 1, t[:1])]
        >>> model, info = je.collocate(je.basis.polynomial(t, 5), conditions)
        >>> print(info.ok, f"{je.as_function(model)(1.0):.3f}")
        True 0.368
    """
    given = [read_condition(index, each) for index, each in enumerate(conditions)]
    if not given:
        raise ValueError("conditions is empty; expected at least one (residual, points).")
    points = [rows[0] for _, rows in given]
    first = points[0].reshape(len(points[0]), -1)
    basis = captured(basis, Inputs(first))
    units = count_units(basis, Inputs(first))
    shape = () if outputs is None else (checks.size("outputs", outputs),)
    dtype = float_type(basis, points)
    penalised = np.append(np.ones((units, *shape), dtype), np.zeros(shape, dtype))
    alpha = checks.non_negative_number("alpha", alpha).astype(dtype)
    penalty, size = Penalty(alpha, penalised), len(penalised)
    needed = working_bytes(size, size, 1, dtype.itemsize, penalty)
    checks.memory(f"Collocating {size:,} coefficients", needed, max_bytes, "Use fewer units")
    weights, unknowns = as_weights(weights, len(given), per="condition"), 0 * penalised
    if start is not None:
        if jnp.shape(check_model(start).coef) != (units, *shape):
            raise ValueError(
                f"start has coef of shape {jnp.shape(start.coef)}; expected {(units, *shape)}."
            )
        unknowns = jnp.append(start.coef, start.intercept).astype(dtype)
    traced = [trace_condition(*each, basis, first.shape[1], unknowns, shape) for each in given]
    return _solve(basis, traced, weights, unknowns, penalty, shape, checks.size("steps", steps))


@staged("shape", "steps")
def _solve(
    basis: Basis,
    conditions: list[Condition],
    weights: Array | None,
    start: Array,
    penalty: Penalty,
    shape: tuple[int, ...],
    steps: int,
) -> tuple[Model, CollocationInfo]:
    # As a column, which is how the solver gives its unknowns, so `measure` compiles once.
    factors, state = prepare(measure(conditions, start[:, None]), weights)
    objective = Objective(conditions, factors, penalty)
    # Only the minimum is differentiated, and not the steps to it.
    fixed = constant(objective)
    end, linear = minimise(fixed, constant(state), steps)
    at = when_traced(lambda: differentiable(objective, end.at, linear), end.at)
    sizes = solution_sizes(fixed.conditions, end.at, linear)
    # Without the large triangle, the report compiles quickly.
    return _report(basis, fixed, end, at, linear._replace(triangle=None), sizes, shape)


@compiled("shape", cold=True)
def _report(
    basis: Basis,
    objective: Objective,
    end: Progress,
    at: Iterate,
    linear: Linearisation,
    sizes: list[Array],
    shape: tuple[int, ...],
) -> tuple[Model, CollocationInfo]:
    """The model and the info. `at` is `end.at` with its derivatives."""
    rows = [each.rows for each in objective.conditions]
    # No step to NaN is taken, so such unknowns are the caller's `start`.
    valid = all_finite((rows, at.unknowns)) & valid_penalty(objective.penalty)
    valid &= valid_weights(jnp.concatenate(objective.factors))
    counts = jnp.array([own[0].sum() * len(objective.factors[i]) for i, own in enumerate(rows)])
    residuals = jnp.array([*map(norm, at.residuals)]) / counts**0.5
    relative = objective.cost(end.at) / linear.length[0]
    error, determined = assess(basis, objective, end.at, linear, sizes, counts.sum())
    # No step can leave a point where a residual does not depend on the coefficients.
    unmet = jnp.concatenate([part.any(axis=0) for part in at.residuals])
    stuck = (unmet & (jnp.concatenate(at.sensitivities) == 0)).any()
    status = first_failure(
        (valid, Status.BAD_INPUT),
        (all_finite((linear, relative)), Status.NOT_FINITE),
        (end.converged & ~stuck, Status.NOT_CONVERGED),
        (determined, Status.UNDETERMINED),
        (error <= MOST_ERROR, Status.INACCURATE),
    )
    readout, residuals = nan_unless(valid, (at.unknowns.reshape(-1, *shape), residuals))
    model = Model(basis, readout[:-1], readout[-1])
    return model, CollocationInfo(status, residuals, relative, linear.freedom, end.steps, error)
