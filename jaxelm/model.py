"""The model record, and prediction."""

import functools
from collections.abc import Callable
from dataclasses import field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxelm.basis.base import STATIC, Basis, check_basis, count_units, evaluate
from jaxelm.core.data import Inputs, as_inputs
from jaxelm.core.trees import cast, float_type, record
from jaxelm.core.typing import Table
from jaxelm.linalg.products import matmul, thin_matmul
from jaxelm.runtime.chunks import chunk_rows
from jaxelm.runtime.padding import map_rows
from jaxelm.table.encoding import Encoder, encode_inputs
from jaxelm.table.frames import check_paired
from jaxelm.table.labels import Labels, decode_labels, encode_labels
from jaxelm.table.naming import by_name, find_encoder


@record
class Model:
    """`f(x) = features(basis, x) @ coef + intercept`.

    Attributes:
        basis: the map from raw inputs to features.
        coef: `(units,)` or `(units, outputs)`.
        intercept: `()` or `(outputs,)`.
        scale: the natural size of the outputs. A classifier's probabilities are
            `softmax(f(x) / scale)`. A regression model keeps the targets' standard deviation
            here, so that training can work in standardised coordinates.
        classes: the number of classes, or `None` for regression.
        encoder: what turns a frame into the basis's inputs, if the model was fitted on one.
        labels: the names of the classes or outputs, if `y` was text, a category or a frame.
    """

    basis: Basis
    coef: Array
    intercept: Array
    scale: Array | float = 1.0
    classes: int | None = field(default=None, metadata=STATIC)
    encoder: Encoder | None = None
    labels: Labels | None = field(default=None, metadata=STATIC)


@by_name
def features(basis: Basis, x: Table) -> Array:
    """Evaluates a basis on some rows. `fit` and `predict` never hold this matrix whole.

    Args:
        basis: from `jaxelm.basis`, or a model's `basis`.
        x: `(rows, inputs)`, or `(rows,)` for one input. A frame of numbers is matched by name if
            the basis was built from one.

    Returns:
        The features, of shape `(rows, units)`.

    Example:
        >>> print(je.features(je.basis.linear([0.0, 4.0]), [2.0, 6.0]).ravel())
        [0. 2.]
    """
    return map_inputs(_features, basis, check_basis(basis), x)


def predict(model: Model, x: Table) -> Array:
    """Computes a model's outputs, `features(basis, x) @ coef + intercept`.

    Args:
        model: from any fit.
        x: `(rows, inputs)`, `(rows,)` for one input, or a frame with the training frame's columns.
            Under a transform, a row of an array that holds NaN or infinity gives NaN.

    Returns:
        Values in the form of the training targets, or a classifier's `(rows, classes)` scores.

    Example:
        >>> x = np.arange(5.0)
        >>> model, info = je.fit(je.basis.linear(x), x, 2 * x + 1, alpha=0.0)
        >>> print(je.predict(model, [10.0]).round(2))
        [21.]
    """
    return _map_model(_predict, model, x)


def predict_proba(model: Model, x: Table) -> Array:
    """Computes a classifier's probabilities, `softmax(predict(model, x) / model.scale)`.

    Args:
        model: a classifier.
        x: the rows, as in `predict`.

    Returns:
        An array of shape `(rows, classes)`, in the order of `model.labels` if it has any.

    Example:
        >>> model = je.Model(je.basis.constant(), jnp.zeros((1, 2)), jnp.zeros(2), classes=2)
        >>> print(je.predict_proba(model, [3.0]))
        [[0.5 0.5]]
    """
    return _map_model(_predict_proba, _check_classifier(model), x)


def predict_label(model: Model, x: Table) -> Array | np.ndarray:
    """Finds each row's likeliest class.

    Args:
        model: a classifier.
        x: the rows, as in `predict`.

    Returns:
        `(rows,)` labels if the model has `labels`, and else indices. Under a transform, labels of
        text are given as indices too. Where the scores are NaN the answer is −1, or `None`.

    Example:
        >>> x = np.arange(6.0)
        >>> model, info = je.fit(je.basis.linear(x), x, ["low"] * 3 + ["high"] * 3, alpha=0.1)
        >>> print(je.predict_label(model, [0.5, 4.5]))
        ['low' 'high']
    """
    indices = _map_model(_predict_label, _check_classifier(model), x)
    return decode_labels(model.labels, indices)


def as_function(model: Model) -> Callable[[ArrayLike], Array]:
    """Makes a model a function of one row of numbers, for `jax.grad` and `jax.hessian`.

    Args:
        model: from any fit. A model of a frame takes a row of `table.encode`'s array.

    Returns:
        A function from `(inputs,)`, or a number for one input, to `()` or `(outputs,)`. It is a
        pytree, as the model is.

    Example:
        >>> square = je.basis.functions(lambda x: x**2)
        >>> model = je.Model(square, jnp.ones(1), jnp.array(0.0))
        >>> print(jax.grad(je.as_function(model))(3.0))
        6.0
    """
    return jax.tree_util.Partial(_at_point, check_model(model))


def encoded(
    model: Model, x: Any, y: Any = None, weights: Any = None, *, to_fit: bool = False
) -> tuple[Model, Any, Any]:
    """`(model, x, y)` as compiled code takes them: no encoder or labels, no frame and no text.

    Rows `to_fit` on get features that their own targets had no part in.
    """
    check_paired(x, y=y, weights=weights)
    encoder = find_encoder(check_model(model))
    x, y = encode_inputs(encoder, x, y if to_fit else None), encode_labels(model.labels, y)
    return replace(model, encoder=None, labels=None), x, y


encoded_for_training = functools.partial(encoded, to_fit=True)


def map_inputs(apply: Any, shared: Any, basis: Basis, x: Any, least: int = 64) -> Any:
    """`apply(shared, rows)` over the caller's `x`, in chunks whose features fit the cache."""
    inputs = as_inputs(x, allow_empty=True)
    return map_rows(apply, shared, inputs, chunk_rows(count_units(basis, inputs), least))


def outputs(model: Model, x: Inputs) -> Array:
    """The outputs for rows that are few enough to expand at once, without checks."""
    values = evaluate(model.basis, x)
    coef, intercept = cast((model.coef, model.intercept), float_type(values, model.coef))
    if len(coef) != values.shape[1]:
        raise ValueError(
            f"coef has shape {coef.shape}; expected one row for each of the basis's "
            f"{values.shape[1]} units. For a stack of models, use jax.vmap."
        )
    # This way round, neither layout of the features has to be transposed.
    sums = thin_matmul(coef.reshape(len(coef), -1).T, values.astype(coef.dtype).T).T
    return sums.reshape(values.shape[0], *intercept.shape) + jnp.expand_dims(intercept, 0)


def check_model(model: Any) -> Model:
    """`model`, which must be one `Model` whose arrays agree in shape."""
    if not isinstance(model, Model):
        hint = " A fit returns (model, info): unpack it." if isinstance(model, tuple) else ""
        raise TypeError(f"model is a {type(model).__name__}; expected a jaxelm.Model.{hint}")
    check_basis(model.basis)
    coef, intercept = jnp.shape(model.coef), jnp.shape(model.intercept)
    shapes_agree = len(coef) in (1, 2) and intercept == coef[1:]
    if not shapes_agree or (model.classes is not None and intercept != (model.classes,)):
        raise ValueError(
            f"coef has shape {coef} and intercept has {intercept}; expected (units,) and (), or "
            "(units, outputs) and (outputs,). For a stack of models, use jax.vmap."
        )
    return model


def _map_model(apply: Any, model: Model, x: Any) -> Any:
    model, x, _ = encoded(model, x)
    return map_inputs(apply, model, model.basis, x)


def _at_point(model: Model, point: Any) -> Array:
    point = jnp.asarray(point)
    if point.ndim > 1:
        raise ValueError(f"the point has shape {point.shape}; expected one row. Use jax.vmap.")
    values = evaluate(model.basis, Inputs(point.reshape(1, -1).astype(float_type(model, point))))
    return matmul(values[0], model.coef) + model.intercept


def _check_classifier(model: Any) -> Model:
    if check_model(model).classes is None:
        raise ValueError("model is a regression model; expected a classifier. Fit with classes=K.")
    return model


def _nan_for_bad_rows(x: Inputs, values: Array) -> Array:
    # A bounded feature such as tanh would turn an infinite input into a plausible number.
    good = jnp.isfinite(x.value).all(axis=1)
    return jnp.where(jnp.expand_dims(good, range(1, values.ndim)), values, jnp.nan)


def _features(basis: Basis, x: Inputs) -> Array:
    return _nan_for_bad_rows(x, evaluate(basis, x))


def _predict(model: Model, x: Inputs) -> Array:
    return _nan_for_bad_rows(x, outputs(model, x))


def _predict_proba(model: Model, x: Inputs) -> Array:
    scores = _predict(model, x)
    return jax.nn.softmax(scores / jnp.asarray(model.scale, scores.dtype), axis=1)


def _predict_label(model: Model, x: Inputs) -> Array:
    scores = _predict(model, x)
    return jnp.where(jnp.isnan(scores).any(axis=1), -1, scores.argmax(axis=1))
