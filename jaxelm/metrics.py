"""Scores for predictions. Each takes the predictions first, and works under `vmap`.

Shapes must match exactly: nothing is broadcast. NaN among the predictions, as from a flagged
model, gives a score of NaN.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxelm.core import checks
from jaxelm.core.data import as_targets
from jaxelm.core.rounding import warn_if_rounded
from jaxelm.core.trees import cast, float_type, nan_unless
from jaxelm.core.typing import Table
from jaxelm.linalg.products import epsilon, norm
from jaxelm.runtime.padding import COARSE, pad_rows
from jaxelm.runtime.placement import array_module
from jaxelm.runtime.stages import compiled
from jaxelm.table.frames import check_paired
from jaxelm.table.labels import encode_labels, learn_labels, output_names, read_labels

__all__ = ["accuracy", "calibration_error", "log_loss", "rmse"]


def rmse(predicted: Table, y: Table) -> Array:
    """The root of the mean squared error, over all rows and outputs.

    Args:
        predicted: the predictions, of shape `(rows,)` or `(rows, outputs)`.
        y: the targets, of the same shape. If both are frames, they are matched by name.

    Returns:
        One number.

    Example:
        >>> print(je.metrics.rmse([1.0, 5.0], [3.0, 3.0]).round(3))
        2.0
    """
    check_paired(predicted, y=y)
    predicted, y = _same_shape(predicted, encode_labels(output_names(predicted), y))
    dtype = float_type(predicted, y)
    if array_module(predicted, y) is np:
        # Subtracting first keeps a small error between large numbers.
        errors = np.subtract(predicted, y, dtype=np.longdouble).astype(dtype)
    else:
        warn_if_rounded("y", y, dtype)
        errors = jnp.subtract(*cast((checks.to_float(predicted), checks.to_float(y)), dtype))
    return _rmse(*pad_rows(errors, None, COARSE))


def accuracy(predicted: Table, y: Table) -> Array:
    """The share of labels that are right.

    Args:
        predicted: `(rows,)` labels, as from `predict_label`, whose −1 counts as NaN.
        y: the true labels. Both are whole numbers from 0 up, or `y` is text or a category.

    Returns:
        One number, from 0 to 1.

    Example:
        >>> print(je.metrics.accuracy(["yes", "no"], ["yes", "yes"]))
        0.5
    """
    check_paired(predicted, y=y)
    if (labels := read_labels(y)) is not None and np.shape(predicted) == labels.shape:  # type: ignore[arg-type]
        guessed = read_labels(predicted)
        guessed = checks.as_array("predicted", predicted) if guessed is None else guessed
        if (guessed.dtype.kind == "U") != (labels.dtype.kind == "U"):
            raise TypeError("only one of predicted and y is text; expected labels of one kind.")
        predicted, y = guessed == labels, np.ones(len(labels))
    predicted, y = _same_shape(predicted, y)
    if y.ndim != 1:
        raise ValueError(f"y has shape {y.shape}; expected one label per row, ({len(y)},).")
    whole = "whole numbers, as from predict_label"
    checks.require("predicted", predicted, lambda xp, a: (a % 1 == 0) | xp.isnan(a), whole)
    checks.require("y", y, lambda xp, a: (a % 1 == 0) & (a >= 0), "integer labels from 0 up")
    return _accuracy(*pad_rows((predicted, y), None, COARSE))


def log_loss(probabilities: ArrayLike, y: Table) -> Array:
    """The mean of `−log p`, where `p` is the probability given to a row's label.

    Args:
        probabilities: `(rows, classes)`. As in scikit-learn, `p` counts as at least the
            precision's epsilon, so that one row cannot make the mean infinite.
        y: `(rows,)` indices of classes; or text or a category, in which every class occurs.

    Returns:
        One number, zero or more.

    Example:
        >>> print(f"{je.metrics.log_loss([[0.5, 0.5], [0.2, 0.8]], [0, 1]):.3f}")
        0.458
    """
    return _log_loss(*_probabilities_and_labels(probabilities, y))


def calibration_error(probabilities: ArrayLike, y: Table, *, bins: int = 15) -> Array:
    """The expected calibration error: how far confidence is from accuracy.

    Rows go into `bins` equal intervals by their largest probability. The result is the mean over
    rows of `|accuracy − mean confidence|` in the row's interval. Chance alone makes it positive,
    by up to about `sqrt(bins / rows) / 2`.

    Args:
        probabilities: `(rows, classes)`, as from `predict_proba`.
        y: `(rows,)` labels, as in `log_loss`.
        bins: the number of intervals.

    Returns:
        One number, from 0 to 1.

    Example:
        >>> print(f"{je.metrics.calibration_error([[0.1, 0.9], [0.1, 0.9]], [0, 1]):.3f}")
        0.400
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
    given = checks.as_array("probabilities", probabilities)
    if given.ndim != 2 or given.size == 0:
        raise ValueError(
            f"probabilities has shape {given.shape}; expected (rows, classes), "
            "as from predict_proba."
        )
    expected = "rows of zeros or more that sum to 1, as from predict_proba"
    checks.require("probabilities", given, lambda xp, p: ~_improper(p), expected)
    y = learn_labels(y, given.shape[1])[0]
    return pad_rows((given.astype(float_type(given)), as_targets(y, *given.shape)), None, COARSE)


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
def _accuracy(pair: tuple[Array, Array], weights: Array | None) -> Array:
    both, right = jnp.stack(pair), (pair[0] == pair[1]).astype(float)
    return nan_unless(
        ((both >= 0) & (both % 1 == 0)).all(),
        jnp.average(right, weights=cast(weights, right.dtype)),
    )


@compiled()
def _log_loss(pair: tuple[Array, Array], weights: Array | None) -> Array:
    probabilities, y = pair
    hits, sound = _hits(probabilities, y)
    given = jnp.maximum(jnp.where(hits, probabilities, 0).sum(axis=1), epsilon(probabilities))
    return nan_unless(sound, -(jnp.log(given) * _shares(given, weights)).sum())


@compiled("bins")
def _calibration_error(pair: tuple[Array, Array], weights: Array | None, bins: int) -> Array:
    probabilities, y = pair
    confidence = probabilities.max(axis=1)
    gap = ((probabilities.argmax(axis=1) == y) - confidence) * _shares(confidence, weights)
    interval = jnp.minimum((confidence * bins).astype(int), bins - 1)
    totals = jnp.zeros(bins, gap.dtype).at[interval].add(gap)
    return nan_unless(_hits(probabilities, y)[1], jnp.abs(totals).sum())


def _shares(values: Array, weights: Array | None) -> Array:
    weights = (jnp.ones(len(values)) if weights is None else weights).astype(values.dtype)
    return weights / weights.sum()
