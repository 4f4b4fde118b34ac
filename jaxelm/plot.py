"""Pictures of data, models and sweeps.

Each function draws on `ax`, or on a new figure, labels the axes and returns `ax`. None shows a
window: call `matplotlib.pyplot.show()` or `ax.figure.savefig(...)`.
"""

from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Ellipse

from jaxelm.basis.base import Basis, check_basis
from jaxelm.basis.combined import parts_of
from jaxelm.basis.radial_units import Radial
from jaxelm.basis.voting import Tally
from jaxelm.core import checks
from jaxelm.core.data import as_inputs, as_targets
from jaxelm.model import Model, check_model, features, predict, predict_label
from jaxelm.models.rules import explain

__all__ = ["centers", "data", "fit", "losses", "predictions", "regions", "rule", "sweep"]

Curve = Callable[[np.ndarray], Any]

_LINE_POINTS = 500
_GRID_POINTS = 200


def data(x: Any, y: Any, *, curve: Curve | None = None, ax: Axes | None = None) -> Axes:
    """Rows of one input as markers, with the true `curve` if it is known."""
    x, y = _points(x, y)
    ax = _axes(ax, "x", "y")
    ax.plot(x, y, ".", color="0.55", label="data")
    if curve is not None:
        ax.plot(_line(x), curve(_line(x)), "--", color="black", linewidth=1, label="true curve")
    ax.legend()
    return ax


def fit(
    model: Model, x: Any, y: Any, *, curve: Curve | None = None, ax: Axes | None = None
) -> Axes:
    """`data`, with the model's curve over the range of `x`.

    A wild fit is cropped, to a tenth beyond the extremes of the true curve.
    """
    grid = _line(_points(x, y)[0])
    fitted = _one_output(predict(_regression(model), grid))
    ax = data(x, y, curve=curve, ax=ax)
    ax.plot(grid, fitted, label="fit")
    if curve is not None and np.ptp(truth := np.asarray(curve(grid))) > 0:
        low, high = truth.min(), truth.max()
        ax.set_ylim(low - 0.1 * abs(low), high + 0.1 * abs(high))
    ax.legend()
    return ax


def predictions(model: Model, x: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Test rows beside their predictions: against `x` for one input, else against each other."""
    x = _inputs(x)
    predicted, y = _one_output(predict(_regression(model), x)), _one_output(as_targets(y, len(x)))
    if x.shape[1] > 1:
        ax = _axes(ax, "target", "prediction")
        ax.axline((y[0], y[0]), slope=1, color="black", linestyle="--", linewidth=1)
        ax.plot(y, predicted, ".")
        return ax
    ax = _axes(ax, "x", "y")
    ax.vlines(x[:, 0], y, predicted, color="0.8")
    ax.plot(x[:, 0], y, "o", color="black", fillstyle="none", label="test point")
    ax.plot(x[:, 0], predicted, "x", label="prediction")
    ax.legend()
    return ax


def centers(model: Model | Basis, x: Any = None, *, ax: Axes | None = None) -> Axes:
    """The radial units of a model or a basis, in one or two inputs, with the rows `x` if given.

    For one input, each unit's response. For two, each centre inside an ellipse one width away.
    """
    parts = _radial_parts(model)
    at, widths = (np.vstack([getattr(p, name) for p in parts]) for name in ("centers", "widths"))
    if at.ndim != 2 or at.shape[1] > 2:
        raise ValueError(f"the centres have shape {at.shape}; expected (units, 1) or (units, 2).")
    x = None if x is None else _inputs(x, at.shape[1])
    if at.shape[1] == 1:
        ax = _axes(ax, "x", "response")
        grid = _line(np.vstack([at - 3 * widths, at + 3 * widths] if x is None else [at, x]))
        ax.plot(grid, np.hstack([features(part, grid) for part in parts]), linewidth=1)
        at, x = (None if a is None else np.hstack([a, 0 * a]) for a in (at, x))  # type: ignore[assignment]
    else:
        ax = _axes(ax, "input 0", "input 1")
        for center, width in zip(at, widths, strict=True):
            ax.add_patch(
                Ellipse(center, 2 * width[0], 2 * width[1], fill=False, linewidth=0.7, alpha=0.6)
            )
    if x is not None:
        ax.plot(*x.T, ".", color="0.7", markersize=3, zorder=0)
    ax.plot(*at.T, "+", color="black")
    return ax


def regions(model: Model, x: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """A classifier's decision regions in two inputs, under the rows `x` coloured by label."""
    x = _inputs(x, 2)
    margins = 0.08 * np.where(np.ptp(x, axis=0) > 0, np.ptp(x, axis=0), 1)
    sides = np.linspace(x.min(axis=0) - margins, x.max(axis=0) + margins, _GRID_POINTS).T
    grid = np.stack(np.meshgrid(*sides), axis=-1)
    labels = np.reshape(predict_label(model, grid.reshape(-1, 2)), grid.shape[:2])
    classes = len(model.intercept)
    y = np.asarray(as_targets(y, len(x), classes))
    palette = plt.colormaps["tab10" if classes <= 10 else "turbo"]
    colors = palette(np.arange(classes) if classes <= 10 else np.linspace(0, 1, classes))
    ax = _axes(ax, "input 0", "input 1")
    shading = {"cmap": ListedColormap(colors), "vmin": -0.5, "vmax": classes - 0.5, "alpha": 0.2}
    ax.pcolormesh(*sides, np.ma.masked_less(labels, 0), rasterized=True, **shading)  # type: ignore[arg-type]
    for label, color in enumerate(colors):
        ax.plot(*x[y == label].T, ".", color=color, markersize=4, label=f"class {label}")
    ax.legend(loc="upper right", ncols=1 + classes // 10)
    return ax


def rule(model: Model, x: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """`data`, with the linear rule, its exceptions and their sum, for a model from `fit_rule`."""
    grid = _line(_points(x, y)[0])
    linear, exceptions = map(_one_output, explain(_regression(model), grid))
    ax = data(x, y, ax=ax)
    ax.plot(grid, linear + exceptions, color="black", label="sum")
    ax.plot(grid, linear, "--", label="rule")
    ax.plot(grid, exceptions, label="exceptions")
    ax.legend()
    return ax


def losses(curves: Any, *, label: Any = None, ax: Axes | None = None) -> Axes:
    """`info.losses`, or a sweep's `(members, steps)` stack of them with one `label` each."""
    curves = np.asarray(checks.as_array("curves", curves))
    if curves.ndim not in (1, 2):
        raise ValueError(f"curves has shape {curves.shape}; expected (steps,) or (members, steps).")
    ax = _axes(ax, "step", "loss")
    ax.plot(curves.T, label=label)
    if (curves > 0).any():
        ax.set_yscale("log")
    if label is not None:
        ax.legend()
    return ax


def sweep(
    values: Any,
    errors: Any,
    *,
    name: str = "value",
    score: str = "error",
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Error against a swept number, on a logarithmic axis if it spans more than a factor of 30.

    Args:
        values: `(values,)`.
        errors: `(values,)`; or `(values, repeats)`, drawn as the median between the quartiles.
            NaN, as from a flagged fit, leaves a gap.
        name: the label of the horizontal axis.
        score: the label of the vertical axis.
        label: the line's entry in the legend.
        ax: where to draw.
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
    ax = _axes(ax, name, score)
    (line,) = ax.plot(values, median, ".-", label=label)
    ax.fill_between(values, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    if 0 < 30 * values[0] < values[-1]:
        ax.set_xscale("log")
    if label is not None:
        ax.legend()
    return ax


def _axes(ax: Axes | None, across: str, up: str) -> Axes:
    ax = plt.subplots(layout="constrained")[1] if ax is None else ax
    ax.set(xlabel=across, ylabel=up)
    return ax


def _inputs(x: Any, count: int | None = None) -> np.ndarray:
    shape = as_inputs(x).value.shape
    if count not in (None, shape[1]):
        raise ValueError(f"x has {shape[1]} inputs; this picture takes {count}.")
    return np.asarray(x, float).reshape(shape)


def _points(x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    x = _inputs(x, 1)[:, 0]
    return x, _one_output(as_targets(y, len(x)))


def _one_output(values: Any) -> np.ndarray:
    if values.size != len(values):
        raise ValueError(f"there are {values.shape[1]} outputs; this picture takes one.")
    return np.ravel(np.asarray(values))


def _line(x: np.ndarray) -> np.ndarray:
    return np.linspace(x.min(), x.max(), _LINE_POINTS, dtype=float)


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
