"""The linear readout of any basis, in closed form."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.basis.base import Basis, check_basis, count_units, evaluate
from jaxelm.core import checks
from jaxelm.core.data import Data, Rows, as_data
from jaxelm.core.stages import compiled
from jaxelm.core.transforms import cast, float_type
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.solution import Penalty, Solution
from jaxelm.linalg.solver import METHODS, solve
from jaxelm.model import Model, predict
from jaxelm.readout.calibration import temperature
from jaxelm.readout.least_squares import FitInfo, check_memory, check_penalty, solve_each


def fit(
    basis: Basis,
    x: Any,
    y: Any,
    *,
    alpha: Any = None,
    weights: Any = None,
    intercept: bool = True,
    classes: int | None = None,
    method: str = "auto",
    penalty_weights: Any = None,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, FitInfo]:
    """Minimises `Σ weights · (predict(model, x) − y)² + alpha · ‖coef‖²` for a fixed basis.

    The features are made in chunks, so memory grows with units², not with rows × units.
    The result is differentiable in the basis, the data, the weights and a given penalty.

    Args:
        basis: from `jaxelm.basis`.
        x: `(rows, inputs)`, or `(rows,)` for one input.
        y: `(rows,)` or `(rows, outputs)` values, or `(rows,)` labels with `classes`.
        alpha: the penalty, one for all outputs or one for each. `None` chooses it by generalised
            cross-validation. Zero on a singular problem gives the solution of least norm.
        weights: `(rows,)`. Whole numbers act as repeated rows.
        intercept: whether to fit a constant, which is never penalised.
        classes: makes a classifier over the labels `0 … classes − 1`. It regresses on 0/1 targets
            and calibrates its probabilities with one temperature.
        method: as in `ridge`.
        penalty_weights: `(units,)` factors on the penalty. A zero leaves that unit unpenalised.
        max_bytes: work that needs more memory than this is refused.

    Returns:
        The `Model` and a `FitInfo`.
    """
    data = as_data(x, y, weights, classes)
    units = count_units(check_basis(basis), data.x)
    penalty = check_penalty(alpha, penalty_weights, units, data.output_shape)
    dtype = float_type(basis, data.numbers)
    check_memory(len(data.y), units, data.output_shape, dtype, penalty, max_bytes)
    return fit_readout(
        basis,
        data,
        penalty.alpha,
        intercept=checks.flag("intercept", intercept),
        method=checks.choice("method", method, METHODS),
        penalty_weights=penalty.weights,
    )


@compiled("intercept", "method")
def fit_readout(
    basis: Basis,
    data: Data,
    alpha: Array | None,
    *,
    intercept: bool = True,
    method: str = "auto",
    penalty_weights: Array | None = None,
) -> tuple[Model, FitInfo]:
    """`fit` on checked arguments, for recipes."""
    dtype = float_type(basis, data.numbers)
    rows = data.rows(dtype)
    problem = as_problem(basis, rows)
    solution, info = solve_each(
        lambda penalty: solve(problem, penalty, intercept, method),
        cast(Penalty(alpha, penalty_weights), dtype),
        rows.valid,
    )
    return as_model(basis, solution, rows, data.output_shape, data.classes), info


def as_problem(basis: Basis, rows: Rows) -> Problem:
    """The least-squares problem of a basis on some rows."""
    return Problem(jax.tree_util.Partial(evaluate, basis), rows.x, rows.targets, rows.weights)


def as_model(
    basis: Basis, solution: Solution, sample: Rows, shape: tuple[int, ...], classes: int | None
) -> Model:
    """The model of a solution. A classifier is calibrated on `sample`, from its training rows."""
    coef, intercept = solution.coef.reshape(-1, *shape), solution.intercept.reshape(shape)
    if classes is None:
        return Model(basis, coef, intercept, (solution.length / solution.total**0.5).reshape(shape))
    scores = predict(Model(basis, coef, intercept), sample.x)
    # Rounded, because this estimate has no derivative.
    leverage = (1 + jnp.round(solution.freedom.mean())) / solution.observations
    scale = temperature(scores, sample.targets, sample.weights, leverage, solution.observations)
    return Model(basis, coef, intercept, scale, classes)
