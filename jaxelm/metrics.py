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
from jaxelm.core.trees import float_type
from jaxelm.core.typing import Table
from jaxelm.linalg.products import epsilon, norm
from jaxelm.runtime.placement import array_module
from jaxelm.runtime.stages import lenient, staged
from jaxelm.table.frames import check_paired
from jaxelm.table.labels import encode_labels, learn_labels, output_names, read_labels

__all__ = ["accuracy", "calibration_error", "log_loss", "rmse"]


@lenient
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
        # NumPy's widest type keeps a small error between large numbers, and `hypot` avoids
        # squares that could overflow.
        errors = np.subtract(predicted, y, dtype=np.longdouble).astype(float).ravel()
        return jnp.asarray(np.asarray(np.hypot.reduce(errors, initial=0) / y.size**0.5, dtype))
    warn_if_rounded("y", y, dtype)
    return norm(predicted.astype(dtype) - y.astype(dtype)) / y.size**0.5


@lenient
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
    checks.require("predicted", predicted, lambda xp, a: _is_whole(a) | xp.isnan(a), whole)
    checks.require("y", y, lambda xp, a: _is_whole(a) & (a >= 0), "integer labels from 0 up")
    valid = _is_whole(predicted) & _is_whole(y) & (predicted >= 0) & (y >= 0)
    return jnp.asarray(array_module(predicted, y).where(valid, predicted == y, np.nan).mean())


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


@staged()
def _log_loss(probabilities: Any, y: Any) -> Array:
    xp = array_module(probabilities, y)
    given = _nan_where_bad(probabilities, y)[xp.arange(len(y)), y.astype(int)]
    return jnp.asarray(-xp.log(given.clip(epsilon(given))).mean())


@staged("bins")
def _calibration_error(probabilities: Any, y: Any, bins: int) -> Array:
    xp, confidence = array_module(probabilities, y), _nan_where_bad(probabilities, y).max(axis=1)
    gaps = (probabilities.argmax(axis=1) == y) - confidence
    # `fmin` puts a row of NaN in the last interval, where a histogram would drop it.
    totals, _ = xp.histogram(xp.fmin(confidence * bins, bins), bins, (0, bins), weights=gaps)
    return jnp.asarray(abs(totals).sum() / len(y), gaps.dtype)


def _is_whole(values: Any) -> Any:
    return values.dtype.kind in "biu" or values % 1 == 0


def _same_shape(predicted: Any, y: Any) -> tuple[Any, Any]:
    predicted, y = checks.as_array("predicted", predicted), checks.finite("y", y)
    if predicted.shape != y.shape or y.ndim not in (1, 2) or y.size == 0:
        raise ValueError(
            f"predicted has shape {predicted.shape} and y has {y.shape}; expected the same "
            "(rows,) or (rows, outputs), with at least one row. Reshape one, or use jax.vmap."
        )
    return predicted, y


@lenient
def _probabilities_and_labels(probabilities: Any, y: Any) -> tuple[Any, Any]:
    given = checks.as_array("probabilities", probabilities)
    if given.ndim != 2 or given.size == 0:
        raise ValueError(
            f"probabilities has shape {given.shape}; expected (rows, classes), "
            "as from predict_proba."
        )
    # NumPy reduces a few columns many times faster if each lies together in memory.
    given = given.astype(float_type(given)).T.copy().T
    expected = "rows of zeros or more that sum to 1, as from predict_proba"
    checks.require("probabilities", given, lambda xp, p: ~_improper(p), expected)
    return given, as_targets(learn_labels(y, given.shape[1])[0], *given.shape)


def _improper(probabilities: Any) -> Any:
    # A hundredth leaves room for probabilities that were rounded, or kept in half precision.
    return (probabilities < 0) | (abs(probabilities.sum(axis=1, keepdims=True) - 1) > 0.01)


def _nan_where_bad(probabilities: Any, y: Any) -> Any:
    """The probabilities, with NaN throughout a row that holds one, or is traced and bad."""
    xp = array_module(probabilities, y)
    bad = (_improper(probabilities) | xp.isnan(probabilities)).any(axis=1)
    bad |= ~xp.isin(y, np.arange(probabilities.shape[1]))
    return xp.where(bad[:, None], np.nan, probabilities)
