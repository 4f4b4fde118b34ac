"""What training minimises."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxelm.basis.base import count_units
from jaxelm.basis.combined import captured
from jaxelm.core.data import Data, Inputs, Rows, as_data
from jaxelm.core.trees import cast, float_type
from jaxelm.core.typing import Numbers, PyTree, Table
from jaxelm.geometry.scaling import row_shares
from jaxelm.linalg.step3_solve.solution import Penalty
from jaxelm.model import Model, encoded_for_training, outputs
from jaxelm.readout.least_squares import check_penalty, valid_penalty
from jaxelm.runtime.chunks import chunk_rows, sum_chunks
from jaxelm.runtime.stages import compiled

# A function of a batch's outputs and targets, which gives a value for each row.
Loss = Callable[[Array, Array], Array]


def loss(
    model: Model,
    x: Table,
    y: Table,
    *,
    alpha: Numbers = 0.0,
    weights: Numbers | None = None,
    penalty_weights: Numbers | None = None,
    loss: Loss | None = None,
) -> Array:
    """Computes the loss that `train` minimises.

    It is `(Σ weight·error + alpha·‖coef‖²) / Σ weight`.

    For regression a row's error is its squared error, summed over the outputs, so `fit`'s readout
    at the same `alpha` is a stationary point. For a classifier it is the cross-entropy of
    `predict_proba`, and the penalty is on `coef / model.scale`. Traced bad input gives NaN.

    Args:
        model: the model to judge.
        x: `(rows, inputs)` or `(rows,)`.
        y: targets in the shape of the model's predictions, or `(rows,)` labels.
        alpha: the penalty, or one for each output.
        weights: `(rows,)` weights. `None` is all ones.
        penalty_weights: `(units,)` factors on the penalty.
        loss: another error, such as `optax.huber_loss`. `loss(outputs, y)` gives a value for each
            row, or for each of its outputs. It sees predictions and targets in the caller's
            units, or a classifier's logits and integer labels.

    Returns:
        The loss, one number.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> model = je.Model(je.basis.linear(x, standardize=False), np.ones(1), np.zeros(()))
        >>> print(np.round(je.loss(model, x, x + 2), 2))
        4.0
    """
    model, data = as_model_data(model, x, y, weights)
    penalty = as_penalty(model, alpha, penalty_weights)
    return mean_loss(model, data.padded(), penalty, check_loss(loss))


def check_loss(loss: Any) -> Loss | None:
    """`loss`, which must be a function or `None`."""
    if loss is not None and not callable(loss):
        raise TypeError(f"loss is {loss!r}; expected a function such as optax.huber_loss.")
    return loss


def as_model_data(model: Model, x: Any, y: Any, weights: Any = None) -> tuple[Model, Data]:
    """The model without its encoder, and checked rows with targets in its form."""
    model, x, y = encoded_for_training(model, x, y, weights)
    data = as_data(x, y, weights, model.classes)
    if data.output_shape != jnp.shape(model.intercept):
        raise ValueError(
            f"y has shape {data.y.shape}; expected {(len(data.y), *jnp.shape(model.intercept))}, "
            "as the model predicts. Reshape it."
        )
    return replace(model, basis=captured(model.basis, data.x)), data


def as_penalty(model: Model, alpha: Any, penalty_weights: Any = None) -> Penalty:
    """Checks a penalty against the model's readout. Only a closed form can choose one."""
    if alpha is None:
        raise TypeError("alpha is None; expected a number, such as info.alpha from a fit.")
    return check_penalty(alpha, penalty_weights, len(model.coef), jnp.shape(model.intercept))


def penalty_on(model: Model, penalty: Penalty, unit: Any = 1) -> Array:
    """The penalty on the readout, divided by `unit²`. A classifier's is on `coef / scale`."""
    unit = unit if model.classes is None else jnp.reshape(model.scale, (1, -1))
    coef = model.coef.reshape(len(model.coef), -1) / unit
    weighted = coef * penalty.alpha.reshape(1, -1)
    weighted = weighted if penalty.weights is None else weighted * penalty.weights[:, None]
    return (weighted * coef).sum()


def shared_rows(data: Data, dtype: DTypeLike) -> tuple[Rows, Array]:
    """The `tidied` rows with weights that sum to one, and the weights' former total."""
    rows = data.rows(dtype)
    rows = rows if data.weights is None else rows.tidied()
    return rows._replace(weights=row_shares(rows.x, data.weights)), rows.weights.sum()


def row_errors(model: Model, values: Array, targets: Array, loss: Loss | None, unit: Any) -> Array:
    """The errors of `(rows, outputs)` values, divided by `unit²`. They are not yet summed."""
    if model.classes is not None:
        values = values / jnp.reshape(model.scale, (1, -1))
    if loss is None and model.classes is None:
        return jnp.square((values - targets) / unit)
    if loss is None:
        return -targets * jax.nn.log_softmax(values, axis=1)
    shape = len(values), *model.intercept.shape
    y = targets.reshape(shape) if model.classes is None else targets.argmax(axis=1)
    errors = loss(values.reshape(shape), y)
    if jnp.shape(errors) not in (shape, shape[:1]):
        raise ValueError(
            f"loss gave shape {jnp.shape(errors)} for outputs of shape {shape}; expected a value "
            "for each row. Leave out any mean or sum over rows."
        )
    return errors.reshape(len(values), -1) / unit / unit


def summed_error(
    model: Model, x: Inputs, targets: Array, weights: Array, loss: Loss | None, unit: Any
) -> Array:
    """The weighted sum of errors over one chunk, whose features fit in memory at once."""
    if count_units(model.basis, x) != len(model.coef):
        outputs(model, x)  # This raises an error that explains the mismatch.
    values = model.basis.weighted_sum(x, model.coef.reshape(len(model.coef), -1))
    values += model.intercept.reshape(1, -1)
    return (weights[:, None] * row_errors(model, values, targets, loss, unit)).sum()


def sum_over_rows(term: Callable[..., PyTree], rows: Rows, units: int) -> Any:
    """The sum of `term(x, targets, weights)` over chunks of the rows."""
    size = chunk_rows(units, least=256)
    return sum_chunks(lambda part, weights: term(*part, weights), rows[:2], rows.weights, size)


def total_error(model: Model, rows: Rows, loss: Loss | None = None, unit: Any = 1) -> Array:
    """The weighted sum of errors over any number of rows."""
    return sum_over_rows(partial(summed_error, model, loss=loss, unit=unit), rows, len(model.coef))


@compiled("loss")
def mean_loss(model: Model, data: Data, penalty: Penalty, loss: Loss | None = None) -> Array:
    """`loss` on checked arguments."""
    dtype = float_type(model.basis, model.coef, data.numbers)
    model, penalty = cast((model, penalty), dtype)
    rows, total_weight = shared_rows(data, dtype)
    value = total_error(model, rows, loss) + penalty_on(model, penalty) / total_weight
    return jnp.where(data.rows(dtype).valid & valid_penalty(penalty), value, jnp.nan)
