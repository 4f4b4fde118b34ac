"""The linear readout of any basis, in closed form."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxelm.basis.base import Basis, count_units, evaluate
from jaxelm.basis.combined import captured, warn_if_detail_is_lost
from jaxelm.core import checks
from jaxelm.core.data import Data, Rows, as_data, as_groups, count_groups
from jaxelm.core.trees import cast, float_type
from jaxelm.core.typing import Numbers, Table
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.solver import METHODS, solve
from jaxelm.linalg.step3_solve.solution import Penalty, Solution
from jaxelm.model import Model, predict
from jaxelm.readout.calibration import calibrate
from jaxelm.readout.held_out import choose_by_folds, deal_folds
from jaxelm.readout.least_squares import FitInfo, check_memory, check_penalty, report
from jaxelm.runtime.padding import pad_rows
from jaxelm.runtime.stages import staged
from jaxelm.table.naming import by_name

# How many folds choose the penalty of rows in groups, if there are so many groups.
_FOLDS = 5


@by_name
def fit(
    basis: Basis,
    x: Table,
    y: Numbers,
    *,
    alpha: Numbers | None = None,
    weights: Numbers | None = None,
    groups: Numbers | None = None,
    intercept: bool = True,
    classes: int | None = None,
    method: str = "auto",
    penalty_weights: Numbers | None = None,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, FitInfo]:
    """Fits the linear readout of a fixed basis, in closed form.

    Minimises `Σ weights · (predict(model, x) − y)² + alpha · ‖coef‖²`. The features are made in
    chunks, so memory grows with units², not with rows × units. The result is differentiable in the
    basis, the data, the weights and a given penalty.

    Args:
        basis: the features, from `jaxelm.basis`.
        x: the inputs, of shape `(rows, inputs)`, or `(rows,)` for one input.
        y: the targets, of shape `(rows,)` or `(rows, outputs)`, or `(rows,)` labels with `classes`.
        alpha: the penalty, one for all outputs or one for each. `None` chooses it by the evidence.
            Zero on a singular problem gives the solution of least norm.
        weights: the rows' weights, of shape `(rows,)`. Whole numbers act as repeated rows.
        groups: one label for each row, for rows that depend on each other, such as the readings
            of one patient or a block of time. A penalty left to `None` is then chosen by five-fold
            cross-validation that keeps each group together, at the price of an SVD for each fold.
            The labels fix shapes, so they cannot be traced.
        intercept: whether to fit a constant, which is never penalised.
        classes: makes a classifier over the labels `0 … classes − 1`. It regresses on 0/1 targets
            and calibrates its probabilities with one temperature.
        method: how to solve, as in `ridge`.
        penalty_weights: `(units,)` factors on the penalty. A zero leaves that unit unpenalised.
        max_bytes: work that needs more memory than this is refused.

    Returns:
        `(model, info)`: a `Model` whose `coef` has shape `(units,)` or `(units, outputs)`, and a
        `FitInfo`. Check `info.ok`.

    Example:
        >>> x = np.linspace(0, 1, 20, dtype=np.float32)
        >>> model, info = je.fit(je.basis.linear(x), x, 2 * x + 1)
        >>> print(info.ok, f"{je.predict(model, [3.0])[0]:.2f}")
        True 7.00
    """
    data = as_data(x, y, weights, classes)
    groups = as_groups(groups, len(data.y))
    folds = 0 if groups is None or alpha is not None else _FOLDS
    basis, penalty = check_fit(basis, data, alpha, penalty_weights, max_bytes, folds=folds)
    return fit_readout(
        basis,
        data,
        penalty.alpha,
        intercept=checks.flag("intercept", intercept),
        method=checks.choice("method", method, METHODS),
        penalty_weights=penalty.weights,
        groups=groups,
    )


def check_fit(
    basis: Basis,
    data: Data,
    alpha: Any,
    penalty_weights: Any,
    max_bytes: int,
    per_output: bool = True,
    square: bool = False,
    folds: int = 0,
) -> tuple[Basis, Penalty]:
    """Checks a basis, a penalty and the memory that they need.

    `per_output` allows one penalty for each output, `square` rules out a wide solve, and `folds`
    counts the summaries of a cross-validation.
    """
    basis = captured(basis, data.x)
    units, dtype = count_units(basis, data.x), float_type(basis, data.numbers)
    penalty = check_penalty(alpha, penalty_weights, units, data.output_shape if per_output else ())
    warn_if_detail_is_lost(basis, data.x)
    side = units + max(data.output_shape, default=1)
    needed = (16 + 4 * folds) * side**2 * dtype.itemsize if folds else 0
    work = f"Cross-validation with {folds:,} folds and {side:,} columns"
    checks.memory(work, needed, max_bytes, "Use fewer folds or units, or jaxelm.path")
    rows = max(len(data.y), units * square)
    check_memory(rows, units, data.output_shape, dtype, penalty, max_bytes)
    return basis, penalty


def fit_readout(
    basis: Basis,
    data: Data,
    alpha: Array | None,
    *,
    intercept: bool = True,
    method: str = "auto",
    penalty_weights: Array | None = None,
    groups: np.ndarray | None = None,
) -> tuple[Model, FitInfo]:
    """`fit` on checked arguments, for recipes. `groups` are concrete numbers from `as_groups`."""
    fold_rows = None
    if alpha is None and groups is not None:
        fold_rows = deal_folds(groups, len(groups), min(_FOLDS, count_groups(groups)))
    return _fit_readout(basis, data, Penalty(alpha, penalty_weights), fold_rows, intercept, method)


@staged("intercept", "method")
def _fit_readout(
    basis: Basis, data: Data, penalty: Penalty, fold_rows: Any, intercept: bool, method: str
) -> tuple[Model, FitInfo]:
    rows = data.rows(dtype := float_type(basis, data.numbers))
    if fold_rows is not None:
        padded = as_problem(basis, data.padded().rows(dtype))
        penalty = penalty._replace(alpha=choose_by_folds(padded, penalty, fold_rows, intercept))
    solution = solve(as_problem(basis, rows), penalty, intercept, method)
    return as_model(basis, solution, penalty, rows.valid, rows, data)


def set_up(basis: Basis, data: Data, penalty: Penalty) -> tuple[Rows, Problem, Penalty]:
    """The rows, their problem and the penalty, all in the working precision. For compiled code."""
    rows = data.rows(dtype := float_type(basis, data.numbers))
    return rows, as_problem(basis, rows), cast(penalty, dtype)


def as_problem(basis: Basis, rows: Rows) -> Problem:
    """The least-squares problem of a basis on some rows."""
    return Problem(jax.tree_util.Partial(evaluate, basis), rows.x, rows.targets, rows.weights)


def as_model(
    basis: Basis, solution: Solution, penalty: Penalty, valid: Any, sample: Rows, form: Any
) -> tuple[Model, FitInfo]:
    """The model of a solution, with the `output_shape` and `classes` of `form`.

    A classifier is calibrated on `sample`, from its training rows.
    """
    readout, info = report(solution, penalty, valid, form.output_shape)
    model = Model(basis, *readout)
    if form.classes is None:
        return model, info
    rows, weights = pad_rows((predict(model, sample.x), sample.targets), sample.weights, growth=4)
    scale, offset = calibrate(readout[:2], *rows, weights, solution.freedom, solution.observations)
    return replace(model, intercept=offset, scale=scale, classes=form.classes), info
