"""Scores for predictions. Each takes the predictions first, and works under `vmap`.

Shapes must match exactly: nothing is broadcast. NaN among the predictions, as from a flagged
model, gives a score of NaN.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxelm.core import checks
from jaxelm.core.data import as_targets
from jaxelm.core.rounding import warn_if_rounded
from jaxelm.core.trees import cast, float_type, nan_unless
from jaxelm.linalg.products import norm
from jaxelm.runtime.padding import COARSE, pad_rows
from jaxelm.runtime.stages import compiled, is_plain
from jaxelm.table.labels import learn_labels

__all__ = ["accuracy", "calibration_error", "log_loss", "rmse"]

Pair = tuple[Array, Array]


def rmse(predicted: Any, y: Any) -> Array:
    """The root of the mean squared error, over all rows and outputs."""
    predicted, y = _same_shape(predicted, y)
    dtype = float_type(predicted, y)
    if is_plain(predicted, y):
        # Subtracting first keeps a small error between large numbers.
        exact = np.longdouble if {predicted.dtype.kind, y.dtype.kind} & set("iu") else np.float64
        errors = (predicted.astype(exact) - y.astype(exact)).astype(dtype)
    else:
        warn_if_rounded("y", y, dtype)
        errors = jnp.subtract(*cast((checks.to_float(predicted), checks.to_float(y)), dtype))
    return _rmse(*pad_rows(errors, None, COARSE))


def accuracy(predicted: Any, y: Any) -> Array:
    """The share of `(rows,)` labels that are right. `predict_label`'s −1 counts as NaN.

    The labels are whole numbers, or both are text.
    """
    predicted, _, guessed = learn_labels(predicted, None)
    y, _, labels = learn_labels(y, None)
    if (guessed is None) != (labels is None):
        raise TypeError("only one of predicted and y is text; expected labels of one kind.")
    if guessed and labels:
        places = [labels.index(each) if each in labels else len(labels) for each in guessed]
        predicted = np.take(places, predicted)
    predicted, y = _same_shape(predicted, y)
    if y.ndim != 1:
        raise ValueError(f"y has shape {y.shape}; expected one label per row, ({len(y)},).")
    whole = "whole numbers, as from predict_label"
    checks.require("predicted", predicted, lambda xp, a: (a % 1 == 0) | xp.isnan(a), whole)
    checks.require("y", y, lambda xp, a: (a % 1 == 0) & (a >= 0), "integer labels from 0 up")
    return _accuracy(*pad_rows((predicted, y), None, COARSE))


def log_loss(probabilities: Any, y: Any) -> Array:
    """The mean of `−log p`, where `p` is the probability given to a row's label.

    Args:
        probabilities: `(rows, classes)`. As in scikit-learn, `p` counts as at least the
            precision's epsilon, so that one row cannot make the mean infinite.
        y: `(rows,)` labels.
    """
    return _log_loss(*_probabilities_and_labels(probabilities, y))


def calibration_error(probabilities: Any, y: Any, *, bins: int = 15) -> Array:
    """The expected calibration error: how far confidence is from accuracy.

    Rows go into `bins` equal intervals by their largest probability. The result is the mean over
    rows of `|accuracy − mean confidence|` in the row's interval. Chance alone makes it positive,
    by up to about `sqrt(bins / rows) / 2`.
    """
    pair = _probabilities_and_labels(probabilities, y)
    return _calibration_error(*pair, bins=checks.size("bins", bins))


def _same_shape(predicted: Any, y: Any) -> tuple[Any, Any]:
    predicted, y = checks.as_array("predicted", predicted), checks.finite("y", y)
    if predicted.shape != y.shape or y.ndim not in (1, 2) or y.size == 0:
        raise ValueError(
            f"predicted has shape {predicted.shape} and y has {y.shape}; expected the same "
            "(rows,) or (rows, outputs), with at least one row. Reshape one, or use jax.vmap."
        )
    return predicted, y


def _probabilities_and_labels(probabilities: Any, y: Any) -> tuple[Any, Any]:
    given = checks.to_float(checks.as_array("probabilities", probabilities))
    if given.ndim != 2 or given.size == 0:
        raise ValueError(
            f"probabilities has shape {given.shape}; expected (rows, classes), "
            "as from predict_proba."
        )
    expected = "rows of zeros or more that sum to 1, as from predict_proba"
    checks.require("probabilities", given, lambda xp, p: ~_improper(p), expected)
    return pad_rows((given, as_targets(y, *given.shape)), None, COARSE)


def _improper(probabilities: Any) -> Any:
    return (probabilities < 0) | (abs(probabilities.sum(axis=1, keepdims=True) - 1) > 0.01)


def _hits(probabilities: Array, y: Array) -> tuple[Array, Array]:
    """Where each row's label is, and whether the arguments are sound."""
    hits = y[:, None] == jnp.arange(probabilities.shape[1])[None]
    proper = ~(_improper(probabilities) | jnp.isnan(probabilities)).any()
    return hits, proper & hits.any(axis=1).all()


# Below, `weights` are `None`, or ones followed by the zeros that mark padding.


@compiled()
def _rmse(errors: Array, weights: Array | None) -> Array:
    errors = errors.reshape(len(errors), -1)
    return norm(errors * jnp.sqrt(_shares(errors, weights) / errors.shape[1])[:, None])


@compiled()
def _accuracy(pair: Pair, weights: Array | None) -> Array:
    both, right = jnp.stack(pair), (pair[0] == pair[1]).astype(float)
    return nan_unless(((both >= 0) & (both % 1 == 0)).all(), _mean(right, weights))


@compiled()
def _log_loss(pair: Pair, weights: Array | None) -> Array:
    probabilities = pair[0].astype(float_type(pair[0]))
    hits, sound = _hits(probabilities, pair[1])
    given = jnp.maximum(
        jnp.where(hits, probabilities, 0).sum(axis=1), jnp.finfo(probabilities.dtype).eps
    )
    return nan_unless(sound, -_mean(jnp.log(given), weights))


@compiled("bins")
def _calibration_error(pair: Pair, weights: Array | None, bins: int) -> Array:
    probabilities, y = pair[0].astype(float_type(pair[0])), pair[1]
    confidence = probabilities.max(axis=1)
    gap = ((probabilities.argmax(axis=1) == y) - confidence) * _shares(confidence, weights)
    interval = jnp.minimum((confidence * bins).astype(int), bins - 1)
    totals = jnp.zeros(bins, gap.dtype).at[interval].add(gap)
    return nan_unless(_hits(probabilities, y)[1], jnp.abs(totals).sum())


def _shares(values: Array, weights: Array | None) -> Array:
    weights = jnp.ones(len(values)) if weights is None else weights
    return weights.astype(values.dtype) / weights.astype(values.dtype).sum()


def _mean(values: Array, weights: Array | None) -> Array:
    return jnp.average(values, weights=cast(weights, values.dtype))
