"""Pictures of data, models and sweeps.

Each function draws on `ax`, or on a new figure, labels the axes and returns `ax`. None shows a
window: call `matplotlib.pyplot.show()` or `ax.figure.savefig(...)`.
"""

import textwrap
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, ListedColormap
from matplotlib.patches import Ellipse
from matplotlib.ticker import MaxNLocator

from jaxelm.basis.base import Basis, check_basis
from jaxelm.basis.combined import parts_of
from jaxelm.basis.radial_units import Radial
from jaxelm.basis.voting import Tally
from jaxelm.core import checks
from jaxelm.core.data import as_inputs, as_targets
from jaxelm.model import (
    Model,
    check_model,
    encoded,
    features,
    predict,
    predict_label,
    predict_proba,
)
from jaxelm.models.rules.bumps import IGNORED
from jaxelm.models.rules.reading import exceptions, explain
from jaxelm.models.rules.wording import HALF_HEIGHT, input_names, level_name, sentence
from jaxelm.training.objective import as_model_data
from jaxelm.training.parameters import exception_rows

__all__ = ["centers", "data", "fit", "losses", "predictions", "regions", "rule", "sweep"]

Curve = Callable[[np.ndarray], Any]

_LINE_POINTS = 500
_GRID_POINTS = 200
_PANELS_ACROSS, _MOST_SLOPES = 3, 15
# A panel reaches at most this many widths from an exception's centre.
_REACH = 6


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
    bare, x, y = encoded(_regression(model), x, y)
    grid = _line(_points(x, y)[0])
    fitted = _one_output(predict(bare, grid))
    ax = data(x, y, curve=curve, ax=ax)
    _name_inputs(ax, model, [0])
    ax.plot(grid, fitted, label="fit")
    if curve is not None and np.ptp(truth := np.asarray(curve(grid))) > 0:
        low, high = truth.min(), truth.max()
        ax.set_ylim(low - 0.1 * abs(low), high + 0.1 * abs(high))
    ax.legend()
    return ax


def predictions(model: Model, x: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Test rows beside their predictions: against `x` for one input, else against each other."""
    x = _inputs(encoded(_regression(model), x)[1])
    predicted, y = _one_output(predict(model, x)), _one_output(as_targets(y, len(x)))
    if x.shape[1] > 1:
        ax = _axes(ax, "target", "prediction")
        ax.axline((y[0], y[0]), slope=1, color="black", linestyle="--", linewidth=1)
        ax.plot(y, predicted, ".")
        return ax
    ax = _name_inputs(_axes(ax, "x", "y"), model, [0])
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
    if x is not None:
        x = _inputs(encoded(model, x)[1] if isinstance(model, Model) else x, at.shape[1])
    # A unit of a rule model may ignore an input, or all of them.
    bounded = np.vstack([np.broadcast_to(p.log_widths, p.locations.shape) for p in parts])
    bounded = bounded < IGNORED / 2
    extent = np.ptp(at if x is None else x, axis=0) + np.where(bounded, widths, 0).max(axis=0)
    used = bounded.any(axis=1)
    at, widths = at[used], np.where(bounded, widths, extent)[used]
    if at.shape[1] == 1:
        ax = _name_inputs(_axes(ax, "x", "response"), model, [0])
        grid = _line(np.vstack([at - 3 * widths, at + 3 * widths] if x is None else [at, x]))
        ax.plot(grid, np.hstack([features(part, grid) for part in parts])[:, used], linewidth=1)
        at, x = (None if a is None else np.hstack([a, 0 * a]) for a in (at, x))  # type: ignore[assignment]
    else:
        ax = _name_inputs(_axes(ax, "input 0", "input 1"), model, [0, 1])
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
    bare, x, y = encoded(model, x, y)
    x = _inputs(x, 2)
    margins = 0.08 * np.where(np.ptp(x, axis=0) > 0, np.ptp(x, axis=0), 1)
    sides = np.linspace(x.min(axis=0) - margins, x.max(axis=0) + margins, _GRID_POINTS).T
    grid = np.stack(np.meshgrid(*sides), axis=-1)
    labels = np.reshape(predict_label(bare, grid.reshape(-1, 2)), grid.shape[:2])
    classes = len(model.intercept)
    y = np.asarray(as_targets(y, len(x), classes))
    palette = plt.colormaps["tab10" if classes <= 10 else "turbo"]
    colors = palette(np.arange(classes) if classes <= 10 else np.linspace(0, 1, classes))
    ax = _name_inputs(_axes(ax, "input 0", "input 1"), model, [0, 1])
    shading = {"cmap": ListedColormap(colors), "vmin": -0.5, "vmax": classes - 0.5, "alpha": 0.2}
    ax.pcolormesh(*sides, np.ma.masked_less(labels, 0), rasterized=True, **shading)  # type: ignore[arg-type]
    for label, color in enumerate(colors):
        name = model.labels[label] if model.labels else f"class {label}"
        ax.plot(*x[y == label].T, ".", color=color, markersize=4, label=name)
    ax.legend(loc="upper right", ncols=1 + classes // 10)
    return ax


def rule(model: Model, x: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """A model from `fit_rule`: its slopes, and a panel for each exception.

    A panel shows the exception over its two sharpest inputs, or its only one. Behind it are the
    residuals of the model without that exception, for the rows that meet its other conditions.
    The panels take up the place of `ax`, which keeps the slopes.

    A regression on one input is drawn as `data` with the rule, the exceptions and their sum.
    """
    bare, x, y = encoded(model, x, y)
    x = _inputs(x)
    if x.shape[1] == 1 and model.classes is None and np.size(model.intercept) == 1:
        grid = _line(x)
        linear, rest = map(_one_output, explain(bare, grid))
        ax = data(x, y, ax=ax)
        ax.plot(grid, linear + rest, color="black", label="sum")
        ax.plot(grid, linear, "--", label="rule")
        ax.plot(grid, rest, label="exceptions")
        _name_inputs(ax, model, [0]).legend()
        return ax
    found = jax.device_get(exceptions(model, x))
    y = np.asarray(as_model_data(bare, x, y)[1].y)
    panels = 1 + int(found.active.sum())
    shape = -(-panels // _PANELS_ACROSS), min(panels, _PANELS_ACROSS)
    if ax is None:
        ax = plt.subplots(figsize=(4.4 * shape[1], 3.7 * shape[0]), layout="constrained")[1]
    if (place := ax.get_subplotspec()) is None:
        raise ValueError("ax is in no grid; expected one from plt.subplots, to divide into panels.")
    cells = place.subgridspec(*shape)
    ax.set_subplotspec(cells[0])
    _slopes(ax, found, x)
    for at in range(panels - 1):
        _exception(ax.figure.add_subplot(cells[at + 1]), bare, found, at, x, y)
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


def _slopes(ax: Axes, found: Any, x: np.ndarray) -> None:
    """The rule's largest terms, in the change that one standard deviation of the input makes."""
    effects = found.slope.reshape(x.shape[1], -1) * x.std(axis=0)[:, None]
    shown = np.argsort(np.abs(effects).max(axis=1))[-_MOST_SLOPES:]
    outputs, names = effects.shape[1], input_names(found.encoder, x.shape[1])
    for at, effect in enumerate(effects[shown].T):
        places = np.arange(len(shown)) + 0.8 * ((at + 0.5) / outputs - 0.5)
        ax.barh(places, effect, 0.8 / outputs, label=_output_name(found, at))
    ax.set_yticks(range(len(shown)), [names[at] for at in shown])
    ax.axvline(0, color="black", linewidth=0.8)
    _axes(ax, "slope × standard deviation", "input").set_title("the rule", fontsize="medium")
    if outputs > 1 or found.classes:
        ax.legend(fontsize="small", ncols=1 + outputs // 10)


def _exception(ax: Axes, model: Model, found: Any, at: int, x: np.ndarray, y: np.ndarray) -> None:
    """One exception, in the output that it moves most, over the residuals that it explains."""
    gaps = (x - found.center[at]) / found.width[at]
    sharpest = np.argsort(-gaps.std(axis=0))[: min(2, np.isfinite(found.width[at]).sum())]
    inputs = np.sort(sharpest) if len(sharpest) else [0]
    near = np.exp(-np.square(np.delete(gaps, inputs, axis=1)).sum(axis=1) / 2) > 0.5
    coef, row = np.array(model.coef), exception_rows(model)[found.unit[at]]
    output = 1 if model.classes == 2 else int(np.argmax(np.abs(coef[row] / model.scale)))
    coef[row] = 0
    answer = predict if model.classes is None else predict_proba

    def column(values: Any) -> np.ndarray:
        return np.reshape(values, (len(x), -1))[:, output]

    without = column(answer(replace(model, coef=jax.device_put(coef)), x))
    residuals = (column(y) if model.classes is None else y == output) - without
    effect = column(answer(model, x)) - without
    name = "residual" + f" in {_output_name(found, output)}" * (coef[row].size > 1)
    name = name.replace("log-odds", "probability").replace("score", "probability")
    points = x[near][:, inputs]
    center, width = found.center[at, inputs], found.width[at, inputs]
    if len(inputs) == 1:
        order = points[:, 0].argsort()
        ax.plot(points, residuals[near], ".", color="0.6", markersize=2, rasterized=True)
        # A classifier's effect on a probability depends on the other inputs too.
        style = "-" if model.classes is None else "."
        ax.plot(points[order], effect[near][order], style, color="C3", markersize=2)
        _axes(ax, f"x{inputs[0]}", name)
    else:
        norm = CenteredNorm(halfrange=np.abs(effect).max())
        shading: Any = {"c": residuals[near], "cmap": "coolwarm", "norm": norm}
        dots = ax.scatter(*points.T, s=5, rasterized=True, **shading)  # type: ignore[misc]
        ax.figure.colorbar(dots, ax=ax, label=name)
        ax.add_artist(Ellipse(center, *(2 * HALF_HEIGHT * width), fill=False))
        _axes(ax, *(f"x{each}" for each in inputs))
    _name_inputs(ax, found, inputs)
    # A few far rows must not squeeze the rest into a corner.
    low, high = np.quantile(x[:, inputs], [0.005, 0.995], axis=0)
    low, high = (
        low.clip(center - _REACH * width, center),
        high.clip(center, center + _REACH * width),
    )
    for limit, start, end in zip(("xlim", "ylim"), low, high, strict=False):
        if start < end:
            ax.set(**{limit: (start - 0.05 * (end - start), end + 0.05 * (end - start))})
    ax.set_title(textwrap.fill(sentence(found, at), 46), fontsize="medium")


def _output_name(found: Any, at: int) -> str:
    if found.classes is None:
        return f"output {at}"
    two = len(found.classes) == 2
    return f"log-odds of {found.classes[1]}" if two else f"score of {found.classes[at]}"


def _name_inputs(ax: Axes, owner: Any, inputs: Any) -> Axes:
    """Marks the axes with a frame's column names, levels and dates, if `owner` has an encoder."""
    if (encoder := getattr(owner, "encoder", None)) is None:
        return ax
    for axis, at in zip((ax.xaxis, ax.yaxis), inputs, strict=False):
        feature = encoder.features[at]
        in_words = feature.kind in ("level", "missing", "rank", "date")
        axis.set_label_text(feature.column if in_words else str(feature))
        if feature.kind in ("level", "missing"):
            axis.set_ticks([0, 1], [level_name(encoder, at, value) for value in (0, 1)])
        elif in_words:
            axis.set_major_locator(MaxNLocator(4, integer=True))
            axis.set_major_formatter(lambda value, _, at=at: encoder.in_words(at, value))  # type: ignore[misc]
    return ax


def _axes(ax: Axes | None, across: str, up: str) -> Axes:
    ax = plt.subplots(layout="constrained")[1] if ax is None else ax
    ax.set(xlabel=across, ylabel=up)
    return ax


def _inputs(x: Any, count: int | None = None) -> np.ndarray:
    parts = jax.tree.leaves(as_inputs(x))
    if count not in (None, parts[0].shape[1]):
        raise ValueError(f"x has {parts[0].shape[1]} inputs; this picture takes {count}.")
    return np.sum(parts, axis=0, dtype=float)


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
