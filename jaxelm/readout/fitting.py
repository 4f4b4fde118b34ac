"""The linear readout of any basis, in closed form."""

from dataclasses import replace
from typing import Any

import jax
from jax import Array

from jaxelm.basis.base import Basis, check_basis, count_units, evaluate
from jaxelm.basis.combined import captured, warn_if_detail_is_lost
from jaxelm.core import checks
from jaxelm.core.data import Data, Rows, as_data
from jaxelm.core.trees import float_type
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.solver import METHODS, solve
from jaxelm.linalg.step3_solve.solution import Penalty, Solution
from jaxelm.model import Model, predict
from jaxelm.readout.calibration import calibrate
from jaxelm.readout.least_squares import FitInfo, check_memory, check_penalty, conclude
from jaxelm.runtime.padding import pad_rows
from jaxelm.runtime.stages import staged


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
    basis = captured(basis, data.x)
    penalty = check_fit(basis, data, alpha, penalty_weights, max_bytes)
    return fit_readout(
        basis,
        data,
        penalty.alpha,
        intercept=checks.flag("intercept", intercept),
        method=checks.choice("method", method, METHODS),
        penalty_weights=penalty.weights,
    )


def check_fit(
    basis: Basis, data: Data, alpha: Any, penalty_weights: Any, max_bytes: int, square: bool = False
) -> Penalty:
    """Checks a basis, a penalty and the memory that they need. `square` rules out a wide solve."""
    units, dtype = count_units(check_basis(basis), data.x), float_type(basis, data.numbers)
    penalty = check_penalty(alpha, penalty_weights, units, data.output_shape)
    warn_if_detail_is_lost(basis, data.x)
    rows = max(len(data.y), units * square)
    check_memory(rows, units, data.output_shape, dtype, penalty, max_bytes)
    return penalty


@staged("intercept", "method")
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
    rows, penalty = data.rows(float_type(basis, data.numbers)), Penalty(alpha, penalty_weights)
    solution = solve(as_problem(basis, rows), penalty, intercept, method)
    return as_model(basis, solution, penalty, rows.valid, rows, data)


def as_problem(basis: Basis, rows: Rows) -> Problem:
    """The least-squares problem of a basis on some rows."""
    return Problem(jax.tree_util.Partial(evaluate, basis), rows.x, rows.targets, rows.weights)


def as_model(
    basis: Basis, solution: Solution, penalty: Penalty, valid: Any, sample: Rows, form: Any
) -> tuple[Model, FitInfo]:
    """The model of a solution, with the `output_shape` and `classes` of `form`.

    A classifier is calibrated on `sample`, from its training rows.
    """
    readout, info = conclude(solution, penalty, valid, form.output_shape)
    model = Model(basis, *readout)
    if form.classes is None:
        return model, info
    rows, weights = pad_rows((predict(model, sample.x), sample.targets), sample.weights, 4)
    scale, offset = calibrate(readout[:2], *rows, weights, solution.freedom, solution.observations)
    return replace(model, intercept=offset, scale=scale, classes=form.classes), info
