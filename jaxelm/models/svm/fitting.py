"""The Gaussian support vector machine, a radial network whose votes solve the soft-margin dual."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.basis.base import evaluate
from jaxelm.basis.radial_units import radial_at
from jaxelm.core import checks
from jaxelm.core.data import Data, Rows, as_data
from jaxelm.core.status import Outcome, Status, first_failure
from jaxelm.core.trees import all_finite, cast, float_type, nan_unless
from jaxelm.model import Model, check_model
from jaxelm.models.svm.dual import margin_offset, solve_dual
from jaxelm.readout.calibration import temperature
from jaxelm.runtime.stages import compiled, staged

# Rounding may leave this much of a gap, whatever the tolerance.
_LARGEST_ROUNDING = 1e-2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SvmInfo(Outcome):
    """How `fit_svm` went.

    Attributes:
        support: `(rows,)`, whether each row is a support vector.
        gap: the largest violation of the optimality conditions, in decision values.
        steps: how many pairs of votes were moved.
    """

    support: Array
    gap: Array
    steps: Array


def fit_svm(
    x: Any,
    y: Any,
    *,
    gamma: Any,
    c: Any = 1.0,
    weights: Any = None,
    tolerance: Any = 1e-4,
    steps: int = 1_000_000,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, SvmInfo]:
    """A support vector machine with the kernel `exp(−gamma·‖x − x′‖²)`, on unscaled inputs.

    Class 1's score less class 0's is the decision value. The model has a unit on every row, so
    that its shape suits `vmap`; `keep_support_vectors` drops the rest. Probabilities are a
    sigmoid of the decision value, with its slope fitted on the training rows, so they are too
    confident when the machine overfits. Derivatives hold the sets of support vectors fixed.

    Args:
        x: `(rows, inputs)` or `(rows,)`.
        y: `(rows,)` labels, 0 or 1.
        gamma: positive, and traced; the units' width is `1 / √(2·gamma)`.
        c: the bound on each vote; positive, and traced. Larger fits harder and takes longer.
        weights: `(rows,)`. Each multiplies its row's `c`, as repeating the row would.
        tolerance: the `info.gap` at which to stop. If rounding leaves more than both this and
            1e-2, as a huge `c` can in float32, the status is `INACCURATE`.
        steps: the most steps to take; if they run out, the status is `NOT_CONVERGED`.
        max_bytes: the limit on memory, which grows as `rows²`.
    """
    data = as_data(x, y, weights, classes=2)
    rows = len(data.y)
    checks.memory(
        f"A support vector machine on {rows:,} rows",
        3 * rows**2 * float_type(data.numbers).itemsize,
        max_bytes,
        "Use fit_rbf or fit_elm with classes=2",
    )
    named = {"gamma": gamma, "c": c, "tolerance": tolerance}
    numbers = (checks.scalar(name, checks.positive(name, value)) for name, value in named.items())
    return _fit_svm(data, *numbers, min(checks.size("steps", steps), 2**31 - 1))


def keep_support_vectors(model: Model) -> Model:
    """A radial model without its units of zero weight: an SVM's support vectors alone.

    Predictions stay the same. The shapes depend on values, so this cannot be transformed.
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
def _fit_svm(data: Data, gamma: Any, c: Any, tolerance: Any, steps: Any) -> tuple[Model, SvmInfo]:
    dual, *known = _pose(data, gamma, c, tolerance, steps)
    return _conclude(dual, *known, *solve_dual(*dual))


@compiled()
def _pose(data: Data, gamma: Array, c: Array, tolerance: Array, steps: Array) -> Any:
    dtype = float_type(data.numbers)
    rows, (gamma, c, tolerance) = data.rows(dtype), cast((gamma, c, tolerance), dtype)
    valid, rows = rows.valid & (c > 0) & (c < jnp.inf) & (tolerance > 0), rows.tidied()
    signs, c = 2 * rows.targets[:, 1] - 1, c * rows.weights
    basis = radial_at(rows.x, lax.rsqrt(2 * gamma))
    valid &= all_finite(basis)
    dual = evaluate(basis, rows.x), signs, c, tolerance, jnp.where(valid, steps, 0)
    return dual, basis, rows, valid


@compiled()
def _conclude(dual: Any, basis: Any, rows: Rows, valid: Array, votes: Array, taken: Array) -> Any:
    kernel, signs, c, tolerance, steps = dual
    offset, gap, decisions = margin_offset(kernel, signs, c, votes)
    status = first_failure(
        (valid, Status.BAD_INPUT),
        (all_finite(decisions), Status.NOT_FINITE),
        ((taken < steps) | (gap <= tolerance), Status.NOT_CONVERGED),
        (gap <= jnp.maximum(tolerance, _LARGEST_ROUNDING), Status.INACCURATE),
    )
    halves = jnp.array([-0.5, 0.5], votes.dtype)
    scores = jnp.outer(decisions, halves)
    scale = temperature(scores, rows.targets, rows.weights, None, rows.observations)
    readout = jnp.outer(votes, halves), offset * halves, scale
    model = Model(basis, *nan_unless(valid, readout), classes=2)
    return model, SvmInfo(status, votes != 0, gap, taken)
