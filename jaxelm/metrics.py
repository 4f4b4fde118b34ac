"""Scores for predictions. Each takes the predictions first, and works under `vmap`.

Shapes must match exactly: nothing is broadcast. NaN among the predictions, as from a flagged
model, gives a score of NaN.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxelm.core import checks
from jaxelm.core.data import as_targets
from jaxelm.core.stages import compiled
from jaxelm.core.transforms import cast, float_type, nan_unless
from jaxelm.linalg.products import norm

__all__ = ["accuracy", "calibration_error", "log_loss", "rmse"]


def rmse(predicted: Any, y: Any) -> Array:
    """The root of the mean squared error, over all rows and outputs."""
    predicted, y = _same_shape(predicted, y)
    return _rmse(checks.to_float(predicted), checks.to_float(y))


def accuracy(predicted: Any, y: Any) -> Array:
    """The share of `(rows,)` labels that are right. `predict_label`'s −1 counts as NaN."""
    predicted, y = _same_shape(predicted, y)
    if y.ndim != 1:
        raise ValueError(f"y has shape {y.shape}; expected one label per row, ({len(y)},).")
    whole = "whole numbers, as from predict_label"
    checks.require("predicted", predicted, lambda xp, a: (a % 1 == 0) | xp.isnan(a), whole)
    checks.require("y", y, lambda xp, a: (a % 1 == 0) & (a >= 0), "integer labels from 0 up")
    return _accuracy(predicted, y)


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
    return given, as_targets(y, *given.shape)


def _improper(probabilities: Any) -> Any:
    return (probabilities < 0) | (abs(probabilities.sum(axis=1, keepdims=True) - 1) > 0.01)


def _hits(probabilities: Array, y: Array) -> tuple[Array, Array]:
    """Where each row's label is, and whether the arguments are sound."""
    hits = y[:, None] == jnp.arange(probabilities.shape[1])[None]
    proper = ~(_improper(probabilities) | jnp.isnan(probabilities)).any()
    return hits, proper & hits.any(axis=1).all()


@compiled()
def _rmse(predicted: Array, y: Array) -> Array:
    errors = jnp.subtract(*cast((predicted, y), float_type(predicted, y)))
    return norm(errors / errors.size**0.5)


@compiled()
def _accuracy(predicted: Array, y: Array) -> Array:
    both = jnp.stack([predicted, y])
    right = (predicted == y).mean(dtype=jnp.result_type(float))
    return nan_unless(((both >= 0) & (both % 1 == 0)).all(), right)


@compiled()
def _log_loss(probabilities: Array, y: Array) -> Array:
    probabilities = probabilities.astype(float_type(probabilities))
    hits, sound = _hits(probabilities, y)
    given = jnp.where(hits, probabilities, 0).sum(axis=1)
    return nan_unless(sound, -jnp.log(jnp.maximum(given, jnp.finfo(given.dtype).eps)).mean())


@compiled("bins")
def _calibration_error(probabilities: Array, y: Array, bins: int) -> Array:
    probabilities = probabilities.astype(float_type(probabilities))
    confidence = probabilities.max(axis=1)
    gap = (probabilities.argmax(axis=1) == y) - confidence
    interval = jnp.minimum((confidence * bins).astype(int), bins - 1)
    totals = jnp.zeros(bins, gap.dtype).at[interval].add(gap)
    return nan_unless(_hits(probabilities, y)[1], jnp.abs(totals).sum() / len(y))
