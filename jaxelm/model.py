"""The model record, and prediction."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.basis.base import STATIC, Basis, check_basis, count_units, evaluate
from jaxelm.core.chunks import chunk_rows
from jaxelm.core.data import Inputs, as_inputs
from jaxelm.core.padding import map_rows
from jaxelm.core.transforms import cast, float_type
from jaxelm.linalg.products import thin_matmul


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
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
    """

    basis: Basis
    coef: Array
    intercept: Array
    scale: Array | float = 1.0
    classes: int | None = field(default=None, metadata=STATIC)


def features(basis: Basis, x: Any) -> Array:
    """The `(rows, units)` matrix of a basis. `fit` and `predict` never hold it whole."""
    return map_inputs(_features, basis, check_basis(basis), x)


def predict(model: Model, x: Any) -> Array:
    """The network's outputs: values in the form of the training targets, or class scores.

    Under a transform, a row of `x` that holds NaN or infinity gives NaN.
    """
    return map_inputs(_predict, model, check_model(model).basis, x)


def predict_proba(model: Model, x: Any) -> Array:
    """A classifier's `(rows, classes)` probabilities."""
    return map_inputs(_predict_proba, model, _check_classifier(model).basis, x)


def predict_label(model: Model, x: Any) -> Array:
    """The index of each row's likeliest class. An integer has no NaN, so −1 stands for it."""
    return map_inputs(_predict_label, model, _check_classifier(model).basis, x)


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
