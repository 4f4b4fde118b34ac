"""The Gaussian support vector machine, a radial network that solves the soft-margin dual."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxelm.basis.base import evaluate
from jaxelm.basis.radial_units import radial_at
from jaxelm.core import checks
from jaxelm.core.data import Data, Rows, as_data
from jaxelm.core.status import Outcome, Status, first_failure
from jaxelm.core.trees import all_finite, cast, float_type, nan_unless, record
from jaxelm.core.typing import Numbers, Table
from jaxelm.model import Model, check_model
from jaxelm.models.svm.dual import Dual, margin_offset, own_influence, solve_dual
from jaxelm.readout.calibration import calibrate
from jaxelm.runtime.stages import compiled, staged
from jaxelm.table.naming import by_name

# A gap of up to a hundredth of the margin is put down to rounding, whatever the tolerance.
# It is a round figure, not tuned.
_LARGEST_ROUNDING = 1e-2


@record
class SvmInfo(Outcome):
    """How `fit_svm` went.

    Attributes:
        status: a `Status`; `ok` says whether it is `OK`.
        support: `(rows,)`, whether each row is a support vector.
        gap: the largest violation of the optimality conditions, in decision values.
        steps: how many steps the solver took. Each changes two coefficients.
    """

    support: Array
    gap: Array
    steps: Array


@by_name
def fit_svm(
    x: Table,
    y: Numbers,
    *,
    gamma: ArrayLike,
    c: ArrayLike = 1.0,
    weights: Numbers | None = None,
    tolerance: ArrayLike = 1e-4,
    steps: int = 1_000_000,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, SvmInfo]:
    """Fits a support vector machine with the kernel `exp(−gamma·‖x − x′‖²)`, on unscaled inputs.

    Class 1's score less class 0's is the decision value. The model has a unit on every row, so
    that its shape suits `vmap`; `keep_support_vectors` drops the rest. Probabilities are a
    sigmoid of the decision value, whose slope is fitted to estimates of each row's value if it
    were left out. Derivatives hold the sets of support vectors fixed.

    Args:
        x: `(rows, inputs)` or `(rows,)`.
        y: `(rows,)` labels, 0 or 1.
        gamma: a positive number, which may be traced. The units' width is `1 / √(2·gamma)`.
        c: the bound on each dual coefficient, which is positive and may be traced. A larger one
            fits the training rows more closely, and takes longer.
        weights: `(rows,)`. Each multiplies its row's `c`, as repeating the row would.
        tolerance: the `info.gap` at which to stop. If rounding leaves more than both this and
            1e-2, as a huge `c` can in float32, the status is `INACCURATE`.
        steps: the most steps to take; if they run out, the status is `NOT_CONVERGED`.
        max_bytes: the limit on memory, which grows as `rows²`.

    Returns:
        `(model, info)`, with an `SvmInfo`. `model.coef` is `(rows, 2)`. Check `info.ok`.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> model, info = je.fit_svm(x, [0, 0, 0, 1, 1], gamma=1.0, c=10.0)
        >>> print(je.predict_label(model, x), info.ok)
        [0 0 0 1 1] True
    """
    data = as_data(x, y, weights, classes=2)
    rows = len(data.y)
    checks.memory(
        f"A support vector machine on {rows:,} rows",
        4 * rows**2 * float_type(data.numbers).itemsize,
        max_bytes,
        "Use fit_rbf or fit_elm with classes=2",
    )
    gamma = checks.positive_number("gamma", gamma)
    c = checks.positive_number("c", c)
    tolerance = checks.positive_number("tolerance", tolerance)
    return _fit_svm(data, gamma, c, tolerance, min(checks.size("steps", steps), 2**31 - 1))


def keep_support_vectors(model: Model) -> Model:
    """Drops the units whose coefficients are zero, which leaves an SVM's support vectors.

    Predictions stay the same. The shapes depend on values, so this cannot be transformed.

    Args:
        model: a model of radial units, such as one from `fit_svm`.

    Returns:
        A model with one unit for each support vector.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> model, info = je.fit_svm(x, [0, 0, 0, 1, 1], gamma=1.0, c=10.0)
        >>> len(je.keep_support_vectors(model).coef) < len(model.coef)
        True
    """
    basis = check_model(model).basis
    if not basis.separable:
        raise TypeError(
            f"model's basis is a {type(basis).__name__}; expected radial units alone, not "
            "normalised, as from fit_svm."
        )
    if checks.is_traced(model):
        raise TypeError("model is traced; expected values. Call this outside jit, vmap and grad.")
    basis, coef = jax.device_get((basis, model.coef))
    keep: Any = np.reshape(coef, (len(coef), -1)).any(axis=1)
    keep[0] |= not keep.any()  # A basis needs one unit.
    basis, coef = jax.device_put((basis.take(keep.nonzero()[0]), coef[keep]))
    return replace(model, basis=basis, coef=coef)


@staged()
def _fit_svm(data: Data, *numbers: Any) -> tuple[Model, SvmInfo]:
    dual, *rest = _build_dual(data, *numbers)
    return _build_model(dual, *rest, *solve_dual(dual))


@compiled()
def _build_dual(data: Data, gamma: Array, c: Array, tolerance: Array, steps: Array) -> Any:
    """The dual problem, the basis, the rows, and whether the input is valid."""
    dtype = float_type(data.numbers)
    rows = data.rows(dtype)
    gamma, c, tolerance = cast((gamma, c, tolerance), dtype)
    valid = rows.valid & (c > 0) & (c < jnp.inf) & (tolerance > 0)
    rows = rows.tidied()
    basis = radial_at(rows.x, lax.rsqrt(2 * gamma))
    valid &= all_finite(basis)
    signs = 2 * rows.targets[:, 1] - 1
    # Bad input gets no steps, so that it cannot hold up a sweep.
    dual = Dual(evaluate(basis, rows.x), signs, c * rows.weights, tolerance, valid * steps)
    return dual, basis, rows, valid


@compiled()
def _build_model(
    dual: Dual, basis: Any, rows: Rows, valid: Array, votes: Array, taken: Array
) -> Any:
    """The model that the solution of the dual stands for, and the report on it."""
    offset, gap, decisions = margin_offset(dual, votes)
    within = gap <= dual.tolerance
    status = first_failure(
        (valid, Status.BAD_INPUT),
        (all_finite(decisions), Status.NOT_FINITE),
        (within | (taken < dual.steps), Status.NOT_CONVERGED),
        (within | (gap <= _LARGEST_ROUNDING), Status.INACCURATE),
    )
    # The two classes' scores are minus and plus half the decision value.
    halves = jnp.array([-0.5, 0.5], votes.dtype)
    readout = jnp.outer(votes, halves), offset * halves
    # Training rows flatter the model, so each is scored as if it had been left out.
    scores = jnp.outer(decisions - own_influence(dual, votes), halves)
    scale, _ = calibrate(readout, scores, rows.targets, rows.weights, None, rows.observations)
    model = Model(basis, *nan_unless(valid, (*readout, scale)), classes=2)
    return model, SvmInfo(status, votes != 0, gap, taken)
