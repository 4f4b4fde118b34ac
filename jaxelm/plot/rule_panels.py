"""The picture of a rule: its slopes, its curves and its exceptions."""

import textwrap
from dataclasses import replace
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.patches import Ellipse

from jaxelm.basis.curves import BENDS, STEPS
from jaxelm.model import Model, encoded, predict, predict_proba
from jaxelm.models.rules.fitting import RuleInfo
from jaxelm.models.rules.reading import exceptions, explain
from jaxelm.models.rules.wording import HALF_HEIGHT, curve_in_words, input_names, sentence
from jaxelm.plot.axes import across, host_inputs, labelled, one_output, with_legend
from jaxelm.plot.pictures import data
from jaxelm.training.objective import as_model_data
from jaxelm.training.parameters import exception_rows

_MOST_SLOPES = 15
# A classifier's partial residuals are pooled in this many groups of neighbouring rows.
_POOLS = 40
# An exception's panel reaches at most this many times as far as its half height.
_REACH = 5


def rule(
    model: Model, x: Any, y: Any, *, info: RuleInfo | None = None, ax: Axes | None = None
) -> Axes:
    """Draws a model from `fit_rule`: its slopes, then a panel for each curve and each exception.

    A curve is drawn with its slope, and an exception over its two sharpest inputs or its only one.
    Behind each are the residuals of the model without it, for the rows that meet its other
    conditions. Rows with the same value are spread a little. A regression on one input is `data`
    with the rule, the exceptions and their sum.

    Args:
        model: from `fit_rule`.
        x: `(rows, inputs)`, `(rows,)` or a data frame.
        y: the targets of those rows.
        info: from the same `fit_rule` call, for 95% intervals on the slopes.
        ax: the panels take up its place.

    Returns:
        The axes of the slopes. `ax.figure.axes` has all the panels.

    Example:
        >>> x, y, _, _ = je.datasets.noisy_rule(jax.random.key(0))
        >>> model, info = je.fit_rule(jax.random.key(0), x, y)
        >>> [line.get_label() for line in je.plot.rule(model, x, y, info=info).lines]
        ['data', 'sum', 'rule', 'exceptions']
    """
    bare, x, y = encoded(model, x, y)
    x = host_inputs(x)
    if x.shape[1] == 1 and model.classes is None and np.size(model.intercept) == 1:
        grid = across(x)
        linear, rest = map(one_output, explain(bare, grid))
        ax = labelled(data(x, y, ax=ax), "x", "y", model, [0])
        ax.plot(grid, linear + rest, color="black", label="sum")
        ax.plot(grid, linear, "--", label="rule")
        ax.plot(grid, rest, label="exceptions")
        return with_legend(ax)
    found = jax.device_get(exceptions(model, x, info=info))
    y = np.asarray(as_model_data(bare, x, y)[1].y).reshape(len(x), -1)
    targets = y if model.classes is None else y == np.arange(model.classes)
    panels = [(_curve, at) for at in np.flatnonzero(found.curved).tolist()]
    panels += [(_exception, at) for at in np.flatnonzero(found.active).tolist()]
    columns = min(1 + len(panels), 3 + len(panels) // 9)
    rows = len(panels) // columns + 1
    if ax is None:
        ax = plt.subplots(figsize=(4.4 * columns, 3.7 * rows), layout="constrained")[1]
    if (place := ax.get_subplotspec()) is None:
        raise ValueError("ax is in no grid; expected one from plt.subplots, to divide into panels.")
    cells = place.subgridspec(rows, columns)
    ax.set_subplotspec(cells[0])
    _slopes(ax, found, x)
    for cell, (draw, at) in enumerate(panels, start=1):
        panel = ax.figure.add_subplot(cells[cell])
        panel.locator_params(nbins=4)
        _title(panel, draw(panel, bare, found, at, x, targets))
    return ax


def _slopes(ax: Axes, found: Any, x: np.ndarray) -> None:
    """The rule's largest terms, in the change that one standard deviation of the input makes."""
    errors = 0 * found.slope if found.slope_error is None else 1.96 * found.slope_error
    effects, errors = (
        x.std(axis=0) * part.reshape(len(part), -1).T for part in (found.slope, errors)
    )
    # An undetermined slope has no bar.
    effects, errors = np.where(errors < np.inf, [effects, errors], 0)
    shown, outputs = np.argsort(np.abs(effects).max(axis=0))[-_MOST_SLOPES:], len(effects)
    for at in range(outputs):
        places = np.arange(len(shown)) + 0.8 * ((at + 0.5) / outputs - 0.5)
        style: Any = {"xerr": errors[at, shown], "label": _output_name(found, at)}
        ax.barh(places, effects[at, shown], 0.8 / outputs, error_kw={"linewidth": 0.8}, **style)
    names = input_names(found.encoder, x.shape[1])
    labels = [names[at] + " (undetermined)" * (not effects[:, at].any()) for at in shown]
    ax.set_yticks(range(len(shown)), labels, parse_math=False, fontsize="small")
    ax.axvline(0, color="black", linewidth=0.8)
    labelled(ax, "slope × standard deviation", "input")
    _title(
        ax, "the rule" + f", in {_output_name(found, 0)}" * (outputs == 1 and bool(found.classes))
    )
    if outputs > 1:
        with_legend(ax, fontsize="x-small", ncols=1 + outputs // 15, loc=(1.02, 0))


def _curve(ax: Axes, model: Model, found: Any, at: int, x: np.ndarray, targets: np.ndarray) -> str:
    """Draws one input's slope and curve together, and gives the title."""
    own = np.r_[at, (at - x.shape[1]) * (BENDS + STEPS) + np.arange(BENDS + STEPS)]
    _along(ax, model, found, own, at, x, targets)
    # A few far rows must not squeeze the rest into a corner.
    ax.dataLim.set_points(np.quantile(ax.lines[0].get_xydata(), [0.003, 0.997], axis=0))
    return curve_in_words(found, at)


def _exception(
    ax: Axes, model: Model, found: Any, at: int, x: np.ndarray, targets: np.ndarray
) -> str:
    """Draws one exception over the rows around it, and gives the title."""
    center, width, own = found.center[at], found.width[at], exception_rows(model)[found.unit[at]]
    binary = ((x == x.min(axis=0)) | (x == x.max(axis=0))).all(axis=0)
    # A yes/no input makes a poor axis, so it comes last among those that are used.
    ranked = np.lexsort([-x.std(axis=0) / width, binary, np.isinf(width)])
    inputs, reach = np.sort(ranked[: np.isfinite(width).sum().clip(1, 2)]), HALF_HEIGHT * width
    shown = reach.copy()
    shown[inputs] *= np.where(binary, np.inf, _REACH)[inputs]
    distances = np.abs((x - center) / shown).max(axis=1)
    near = distances <= max(1, distances.min())
    if len(inputs) == 1:
        _along(ax, model, found, own, inputs.item(), x[near], targets[near])
        return sentence(found, at)
    output, without = _effect(model, own, x)[0], _answers(_without(model, own), x)
    residuals, effect = ((part - without)[near, output] for part in (targets, _answers(model, x)))
    norm = CenteredNorm(halfrange=np.abs(effect).max(initial=1e-30))
    points = _spread(x[:, inputs])[near].T
    dots = ax.scatter(*points, 5, residuals, cmap="coolwarm", norm=norm, rasterized=True)
    name = f"probability of {found.classes[output]}" if model.classes else f"output {output}"
    bar = ax.figure.colorbar(dots, cax=ax.inset_axes((1.03, 0, 0.04, 1)))
    bar.set_label("residual" + f" in {name}" * (targets.shape[1] > 1), parse_math=False)
    if not binary[inputs].any():
        ax.add_artist(Ellipse(center[inputs], *(2 * reach[inputs]), fill=False))
    labelled(ax, *(f"x{each}" for each in inputs), found, inputs)
    return sentence(found, at)


def _along(
    ax: Axes, model: Model, found: Any, own: Any, at: int, x: np.ndarray, targets: np.ndarray
) -> None:
    """The effect of the coefficients in the rows `own`, along one input, over partial residuals."""
    order = x[:, at].argsort()
    x, targets = x[order], targets[order]
    output, effect = _effect(model, own, x)
    fitted, points = _answers(model, x)[:, output], _spread(x)[:, at]
    partial = effect + targets[:, output] - fitted
    if model.classes:
        # One label says little about log-odds, so neighbours take a Newton step together.
        parts = np.stack([points, effect, partial - effect, fitted * (1 - fitted)])
        pools = np.array_split(parts, min(_POOLS, len(x)), axis=1)
        points, partial, residuals, spreads = np.transpose([pool.mean(axis=1) for pool in pools])
        partial += residuals / (spreads + 0.01)
    ax.plot(
        points, partial, ".", color="0.6", markersize=5 if model.classes else 2, rasterized=True
    )
    ax.plot(x[:, at], effect)
    name = "effect" + f" on {_output_name(found, output)}" * (targets.shape[1] > 1)
    labelled(ax, f"x{at}", name, found, [at])


def _effect(model: Model, own: Any, x: np.ndarray) -> tuple[Any, np.ndarray]:
    """The output that some coefficients move most, and what they add to it."""
    effects = np.subtract(predict(model, x), predict(_without(model, own), x)).reshape(len(x), -1)
    if model.classes == 2:
        return 1, effects @ [-1, 1]
    output = np.argmax(effects.std(axis=0) / np.ravel(model.scale))
    return output, effects[:, output]


def _without(model: Model, own: Any) -> Model:
    coef = np.array(model.coef)
    coef[own] = 0
    return replace(model, coef=jax.device_put(coef))


def _answers(model: Model, x: np.ndarray) -> np.ndarray:
    return np.reshape((predict_proba if model.classes else predict)(model, x), (len(x), -1))


def _spread(x: np.ndarray) -> np.ndarray:
    """Moves each value by up to 30% of the least gap in its column, so that few overprint."""
    gaps = [np.diff(np.unique(column)).min(initial=np.ptp(column)) for column in x.T]
    return x + gaps * np.random.default_rng(0).uniform(-0.3, 0.3, x.shape)


def _title(ax: Axes, text: str) -> None:
    ax.set_title(textwrap.fill(text, 42), fontsize="small", parse_math=False)


def _output_name(found: Any, at: int) -> str:
    if found.classes is None:
        return f"output {at}"
    two = len(found.classes) == 2
    return f"log-odds of {found.classes[1]}" if two else f"score of {found.classes[at]}"
