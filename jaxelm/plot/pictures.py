"""Pictures of data, fits, units, regions, losses and sweeps."""

from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.colors import NoNorm
from matplotlib.patches import Ellipse

from jaxelm.basis.base import Basis, check_basis
from jaxelm.basis.combined import concat, parts_of
from jaxelm.basis.radial_units import Radial
from jaxelm.basis.voting import Tally
from jaxelm.core import checks
from jaxelm.core.data import as_targets
from jaxelm.model import (
    Model,
    check_model,
    encoded,
    features,
    predict,
    predict_label,
)
from jaxelm.models.rules.reading import read_widths
from jaxelm.models.rules.wording import class_names
from jaxelm.plot.axes import across, host_inputs, labelled, one_output, with_legend

Curve = Callable[[np.ndarray], Any]

_GRID_POINTS = 200


def data(x: Any, y: Any, *, curve: Curve | None = None, ax: Axes | None = None) -> Axes:
    """Draws rows of one input as markers, with the true curve if it is known.

    Args:
        x: `(rows,)`.
        y: `(rows,)` targets.
        curve: the true function of `x`, if it is known.
        ax: where to draw.

    Returns:
        The axes.

    Example:
        >>> je.plot.data([0, 1, 2], [0, 1, 4], curve=np.square).get_xlabel()
        'x'
    """
    x = host_inputs(x, 1)[:, 0]
    y = one_output(as_targets(y, len(x)))
    ax = labelled(ax, "x", "y")
    ax.plot(x, y, ".", color="0.55", label="data")
    if curve is not None:
        ax.plot(across(x), curve(across(x)), "--", color="black", linewidth=1, label="true curve")
    return with_legend(ax)


def fit(
    model: Model, x: Any, y: Any, *, curve: Curve | None = None, ax: Axes | None = None
) -> Axes:
    """Draws `data`, with the model's curve over the range of `x`.

    A wild fit is cropped, to a tenth beyond the extremes of the true curve.

    Args:
        model: a regression model with one output.
        x: `(rows,)`, or a data frame of one column.
        y: `(rows,)` targets.
        curve: the true function of `x`, if it is known.
        ax: where to draw.

    Returns:
        The axes.

    Example:
        >>> x = np.arange(4.0)
        >>> model, _ = je.fit(je.basis.linear(x), x, 2 * x, alpha=0)
        >>> [line.get_label() for line in je.plot.fit(model, x, 2 * x).lines]
        ['data', 'fit']
    """
    bare, x, y = encoded(_regression(model), x, y)
    grid = across(host_inputs(x, 1))
    fitted = one_output(predict(bare, grid))
    ax = labelled(data(x, y, curve=curve, ax=ax), "x", "y", model, [0])
    ax.plot(grid, fitted, label="fit")
    if curve is not None and np.ptp(truth := np.asarray(curve(grid))) > 0:
        low, high = truth.min(), truth.max()
        ax.set_ylim(low - 0.1 * abs(low), high + 0.1 * abs(high))
    return with_legend(ax)


def predictions(model: Model, x: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Draws test rows beside their predictions: along `x` for one input, else against each other.

    Args:
        model: a regression model with one output.
        x: `(rows, inputs)`, `(rows,)` or a data frame.
        y: `(rows,)` targets.
        ax: where to draw.

    Returns:
        The axes.

    Example:
        >>> x = np.arange(4.0)
        >>> model, _ = je.fit(je.basis.linear(x), x, 2 * x, alpha=0)
        >>> [line.get_label() for line in je.plot.predictions(model, x, 2 * x).lines]
        ['test point', 'prediction']
    """
    x = host_inputs(encoded(_regression(model), x)[1])
    predicted, y = one_output(predict(model, x)), one_output(as_targets(y, len(x)))
    if x.shape[1] > 1:
        ax = labelled(ax, "target", "prediction")
        ax.axline((y[0], y[0]), slope=1, color="black", linestyle="--", linewidth=1)
        ax.plot(y, predicted, ".")
        return ax
    ax = labelled(ax, "x", "y", model, [0])
    ax.vlines(x[:, 0], y, predicted, color="0.8")
    ax.plot(x[:, 0], y, "o", color="black", fillstyle="none", label="test point")
    ax.plot(x[:, 0], predicted, "x", label="prediction")
    return with_legend(ax)


def centers(model: Model | Basis, x: Any = None, *, ax: Axes | None = None) -> Axes:
    """Draws radial units in one or two inputs.

    For one input it shows each unit's response. For two, each centre inside an ellipse one width
    away.

    Args:
        model: a model or a basis with radial units.
        x: rows to draw behind them.
        ax: where to draw.

    Returns:
        The axes.

    Example:
        >>> len(je.plot.centers(je.basis.radial_at([[0, 0], [1, 2]], 0.5)).patches)
        2
    """
    parts = _radial_parts(model)
    at = np.vstack([part.centers for part in parts])
    if at.ndim != 2 or at.shape[1] > 2:
        raise ValueError(f"the centres have shape {at.shape}; expected (units, 1) or (units, 2).")
    # A unit of a rule model may ignore an input, or all of them.
    widths = np.nan_to_num(np.vstack([read_widths(part) for part in parts]), posinf=0)
    used = widths.any(axis=1)
    at, widths = at[used], widths[used]
    rows = (
        at[:0]
        if x is None
        else host_inputs(encoded(model, x)[1] if isinstance(model, Model) else x, at.shape[1])
    )
    extent = np.vstack([at - 3 * widths, at + 3 * widths] if x is None else [at, rows])
    if at.shape[1] == 1:
        ax = labelled(ax, "x", "response", model, [0])
        ax.plot(across(extent), features(concat(*parts), across(extent))[:, used], linewidth=1)
        at, rows = np.c_[at, 0 * at], np.c_[rows, 0 * rows]
    else:
        ax = labelled(ax, "input 0", "input 1", model)
        for center, width in zip(at, np.where(widths, widths, np.ptp(extent, axis=0)), strict=True):
            ax.add_patch(Ellipse(center, *2 * width, fill=False, linewidth=0.7, alpha=0.6))
    ax.plot(*rows.T, ".", color="0.7", markersize=3, zorder=0)
    ax.plot(*at.T, "+", color="black")
    return ax


def regions(model: Model, x: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Draws a classifier's decision regions in two inputs, under rows coloured by label.

    Args:
        model: a classifier.
        x: `(rows, 2)` or a data frame.
        y: `(rows,)` labels.
        ax: where to draw.

    Returns:
        The axes.

    Example:
        >>> x = np.eye(2)
        >>> model = je.Model(je.basis.linear(x), x, np.zeros(2), classes=2)
        >>> [line.get_label() for line in je.plot.regions(model, x, [0, 1]).lines]
        ['class 0', 'class 1']
    """
    bare, x, y = encoded(model, x, y)
    x = host_inputs(x, 2)
    margins = 0.08 * np.array([np.ptp(column) or 1 for column in x.T])
    sides = np.linspace(x.min(axis=0) - margins, x.max(axis=0) + margins, _GRID_POINTS).T
    grid = np.stack(np.meshgrid(*sides), axis=-1)
    labels = np.ma.masked_less(predict_label(bare, grid.reshape(-1, 2)), 0).reshape(grid.shape[:2])
    classes = len(model.intercept)
    y = np.asarray(as_targets(y, len(x), classes))
    palette = plt.colormaps["tab10" if classes <= 10 else "turbo"].resampled(max(classes, 10))
    ax = labelled(ax, "input 0", "input 1", model)
    ax.pcolormesh(*sides, labels, cmap=palette, norm=NoNorm(), alpha=0.2, rasterized=True)
    for label, name in enumerate(class_names(model) or ()):
        ax.plot(*x[y == label].T, ".", color=palette(label), markersize=4, label=name)
    return with_legend(ax, loc="upper right", ncols=1 + classes // 10)


def losses(curves: ArrayLike, *, label: Any = None, ax: Axes | None = None) -> Axes:
    """Draws the loss at each step of training.

    Args:
        curves: `info.losses`, or a sweep's `(runs, steps)` stack of them.
        label: the entry in the legend, or one for each run.
        ax: where to draw.

    Returns:
        The axes.

    Example:
        >>> je.plot.losses([3.0, 2.0, 1.5]).get_yscale()
        'log'
    """
    curves = np.asarray(checks.as_array("curves", curves))
    if curves.ndim not in (1, 2):
        raise ValueError(f"curves has shape {curves.shape}; expected (steps,) or (runs, steps).")
    ax = labelled(ax, "step", "loss")
    ax.plot(curves.T, label=label)
    if (curves > 0).any():
        ax.set_yscale("log")
    return ax if label is None else with_legend(ax)


def sweep(
    values: ArrayLike,
    errors: ArrayLike,
    *,
    name: str = "value",
    score: str = "error",
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws error against a swept number, on a logarithmic axis if it spans a factor over 30.

    Args:
        values: `(values,)`.
        errors: `(values,)`; or `(values, repeats)`, drawn as the median between the quartiles.
            NaN, as from a flagged fit, leaves a gap.
        name: the label of the horizontal axis.
        score: the label of the vertical axis.
        label: the line's entry in the legend.
        ax: where to draw.

    Returns:
        The axes.

    Example:
        >>> je.plot.sweep([0.01, 1, 100], [3, 1, 2], name="alpha").get_xscale()
        'log'
    """
    values = np.asarray(checks.finite("values", values))
    errors = np.asarray(checks.as_array("errors", errors))
    if values.ndim != 1 or errors.shape[:1] != values.shape or errors.ndim > 2 or not errors.size:
        raise ValueError(
            f"values has shape {values.shape} and errors has {errors.shape}; expected (values,), "
            "and (values,) or (values, repeats)."
        )
    order = values.argsort()
    values, errors = values[order], errors[order].reshape(len(values), -1)
    low, median, high = np.quantile(errors, [0.25, 0.5, 0.75], axis=1)
    ax = labelled(ax, name, score)
    (line,) = ax.plot(values, median, ".-", label=label)
    ax.fill_between(values, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    if 0 < 30 * values[0] < values[-1]:
        ax.set_xscale("log")
    return ax if label is None else with_legend(ax)


def _regression(model: Model) -> Model:
    if check_model(model).classes is not None:
        raise ValueError("model is a classifier; expected a regression model. Use plot.regions.")
    return model


def _radial_parts(model: Model | Basis) -> list[Radial]:
    basis = check_model(model).basis if isinstance(model, Model) else check_basis(model)
    parts = parts_of(basis.voters if isinstance(basis, Tally) else basis)
    if not (radial := [part for part in parts if isinstance(part, Radial)]):
        raise TypeError(f"the basis is a {type(basis).__name__}; expected radial units in it.")
    return radial
