"""What training minimises."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.basis.base import count_units
from jaxelm.core.chunks import chunk_rows, sum_chunks, take_rows
from jaxelm.core.data import Data, Inputs, Rows, as_data
from jaxelm.core.stages import compiled
from jaxelm.core.transforms import cast, float_type
from jaxelm.geometry.scaling import row_shares
from jaxelm.linalg.solution import Penalty
from jaxelm.model import Model, check_model, outputs
from jaxelm.readout.least_squares import check_penalty, valid_penalty


def loss(
    model: Model,
    x: Any,
    y: Any,
    *,
    alpha: Any = 0.0,
    weights: Any = None,
    penalty_weights: Any = None,
) -> Array:
    """`(Σ weight·error + alpha·‖coef‖²) / Σ weight`, which `train` minimises.

    For regression a row's error is its squared error, summed over the outputs, so `fit`'s readout
    at the same `alpha` is a stationary point. For a classifier it is the cross-entropy of
    `predict_proba`, and the penalty is on `coef / model.scale`. Traced bad input gives NaN.

    Args:
        model: the model to judge.
        x: `(rows, inputs)` or `(rows,)`.
        y: values in the form of the model's predictions, or labels.
        alpha: the penalty, or one for each output.
        weights: one per row.
        penalty_weights: multiplies `alpha` for each unit.
    """
    data = as_model_data(check_model(model), x, y, weights)
    return _loss(model, data, as_penalty(model, alpha, penalty_weights))


def as_model_data(model: Model, x: Any, y: Any, weights: Any = None) -> Data:
    """Checks rows whose targets must have the form of the model's predictions."""
    data = as_data(x, y, weights, model.classes)
    if data.output_shape != jnp.shape(model.intercept):
        raise ValueError(
            f"y has shape {data.y.shape}; expected {(len(data.y), *jnp.shape(model.intercept))}, "
            "as the model predicts. Reshape it."
        )
    return data


def as_penalty(model: Model, alpha: Any, penalty_weights: Any = None) -> Penalty:
    """Checks a penalty against the model's readout. Only a closed form can choose one."""
    if alpha is None:
        raise TypeError("alpha is None; expected a number, such as info.alpha from a fit.")
    return check_penalty(alpha, penalty_weights, len(model.coef), jnp.shape(model.intercept))


def penalty_on(model: Model, penalty: Penalty) -> Array:
    """The penalty on a model's readout; a classifier's is on the logits' coefficients."""
    coef = model.coef.reshape(len(model.coef), -1)
    if model.classes is not None:
        coef = coef / jnp.reshape(model.scale, (1, -1))
    weighted = coef * jnp.asarray(penalty.alpha).reshape(1, -1)
    weighted = weighted if penalty.weights is None else weighted * penalty.weights[:, None]
    return (weighted * coef).sum()


def shared_rows(data: Data, dtype: Any) -> tuple[Rows, Array]:
    """The rows with weights that sum to one, and the weights' former total.

    Rows of weight zero become copies of a real row, since zero times an overflow is NaN.
    """
    x, targets, weights = data.rows(dtype)
    if data.weights is not None:
        x, targets = jax.tree.map(
            lambda part, real: jnp.where(weights[:, None] > 0, part, real[None]),
            (x, targets),
            take_rows((x, targets), weights.argmax()),
        )
    return Rows(x, targets, row_shares(x, data.weights)), weights.sum()


def summed_error(model: Model, x: Inputs, targets: Array, weights: Array) -> Array:
    """The weighted sum of errors over rows that are few enough to expand at once."""
    if count_units(model.basis, x) != len(model.coef):
        outputs(model, x)  # It explains the mismatch.
    values = model.basis.weighted_sum(x, model.coef.reshape(len(model.coef), -1))
    values += model.intercept.reshape(1, -1)
    if model.classes is None:
        errors = jnp.square(values - targets)
    else:
        errors = -targets * jax.nn.log_softmax(values / jnp.reshape(model.scale, (1, -1)), axis=1)
    return (weights[:, None] * errors).sum()


def sum_over_rows(term: Callable[[Inputs, Array, Array], Any], rows: Rows, units: int) -> Any:
    """The sum of `term(x, targets, weights)` over chunks of the rows."""
    # A backward pass keeps several arrays of the chunk's size, which should share the cache.
    size = chunk_rows(4 * units, least=256)
    return sum_chunks(
        lambda part, weights: term(part[0], part[1], weights), rows[:2], rows.weights, size
    )


def total_error(model: Model, rows: Rows) -> Array:
    """The weighted sum of errors over any number of rows."""
    return sum_over_rows(partial(summed_error, model), rows, len(model.coef))


@compiled()
def _loss(model: Model, data: Data, penalty: Penalty) -> Array:
    dtype = float_type(model.basis, model.coef, data.numbers)
    model, penalty = cast((model, penalty), dtype)
    rows, total_weight = shared_rows(data, dtype)
    value = total_error(model, rows) + penalty_on(model, penalty) / total_weight
    return jnp.where(data.rows(dtype).valid & valid_penalty(penalty), value, jnp.nan)
