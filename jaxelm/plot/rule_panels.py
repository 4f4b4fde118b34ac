"""The picture of a rule: its slopes, its curves and its exceptions."""

import textwrap
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.patches import Ellipse

from jaxelm.basis.curves import BENDS, STEPS
from jaxelm.model import Model, encoded, features, predict, predict_proba
from jaxelm.models.rules.fitting import RuleInfo
from jaxelm.models.rules.reading import exceptions, explain, in_log_odds
from jaxelm.models.rules.wording import HALF_HEIGHT, curve_in_words, input_names, sentence, subject
from jaxelm.plot.axes import across, host_inputs, labelled, one_output, with_legend
from jaxelm.plot.pictures import data
from jaxelm.training.objective import as_model_data
from jaxelm.training.parameters import exception_rows

_MOST_SLOPES = 15
# A classifier's partial residuals are pooled in this many groups of neighbouring rows.
_POOLS = 40
# This keeps a working residual finite where a classifier is sure and wrong.
_DAMPING = 0.01
# An exception's panel reaches at most this many times as far as its half height.
_REACH = 8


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
    if x.shape[1] == 1 and np.size(model.intercept) == 1:
        grid = across(x)
        linear, rest = map(one_output, explain(bare, grid))
        ax = labelled(data(x, y, ax=ax), "x", "y", model, [0])
        ax.plot(grid, linear + rest, color="black", label="sum")
        ax.plot(grid, linear, "--", label="rule")
        ax.plot(grid, rest, label="exceptions")
        return with_legend(ax)
    found = jax.device_get(exceptions(model, x, info=info))
    residuals = _residuals(bare, x, np.asarray(as_model_data(bare, x, y)[1].y))
    panels: list[Any] = [(_curve, at) for at in np.flatnonzero(found.curved)]
    panels += [(_exception, at) for at in np.flatnonzero(found.active)]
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
        _title(panel, draw(panel, in_log_odds(bare), found, at, x, residuals))
    return ax


def _slopes(ax: Axes, found: Any, x: np.ndarray) -> None:
    """The rule's largest terms, in the change that one standard deviation of the input makes."""
    errors = 0 * found.slope if found.slope_error is None else 1.96 * found.slope_error
    # An undetermined slope has no bar.
    both = np.where(errors < np.inf, [found.slope, errors], 0).reshape(2, len(errors), -1)
    effects, errors = both.mT * x.std(axis=0)
    shown, thickness = np.abs(effects).max(axis=0).argsort()[-_MOST_SLOPES:], 0.8 / len(effects)
    places = np.arange(len(shown))
    for at in range(len(effects)):
        ax.barh(
            places - 0.4 + at * thickness,
            effects[at, shown],
            thickness,
            align="edge",
            xerr=errors[at, shown],
            label=_effect_name(found, at),
        )
    names = input_names(found)
    labels = [names[at] + " (undetermined)" * (not effects[:, at].any()) for at in shown]
    ax.set_yticks(places, labels, parse_math=False, fontsize="small")
    ax.axvline(0, color="black", linewidth=0.8)
    labelled(ax, "slope × standard deviation", "input")
    _title(ax, "the rule" + subject(found.classes) * (len(effects) == 1))
    if len(effects) > 1:
        with_legend(ax, fontsize="x-small", ncols=1 + len(effects) // 15, loc=(1.02, 0))


def _residuals(model: Model, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`(rows, outputs)`. A classifier has working residuals: a Newton step in each score."""
    if model.classes is None:
        return (y - np.asarray(predict(model, x))).reshape(len(x), -1)
    chances = np.asarray(predict_proba(model, x))
    steps = (np.eye(model.classes)[y.astype(int)] - chances) / (chances * (1 - chances) + _DAMPING)
    return steps[:, 1:] if model.classes == 2 else steps


def _curve(
    ax: Axes, model: Model, found: Any, at: int, x: np.ndarray, residuals: np.ndarray
) -> str:
    """Draws one input's slope and curve together, and gives the title."""
    # The slopes' coefficients come first, and the curves' last.
    own = np.r_[at, (at - x.shape[1]) * (BENDS + STEPS) + np.arange(BENDS + STEPS)]
    _along(ax, found, at, x, *_term(model, found, own, x, residuals))
    # A few far rows must not squeeze the rest into a corner.
    ax.dataLim.set_points(np.quantile(ax.lines[0].get_xydata(), [0.003, 0.997], axis=0))  # type: ignore[arg-type]
    return curve_in_words(found, at)


def _exception(
    ax: Axes, model: Model, found: Any, at: int, x: np.ndarray, residuals: np.ndarray
) -> str:
    """Draws one exception over the rows around it, and gives the title."""
    center, reach = found.center[at], HALF_HEIGHT * found.width[at]
    binary = np.array([len(set(column)) <= 2 for column in x.T])
    # A yes/no input makes a poor axis, so it comes last among those that are used.
    used = reach < np.inf
    inputs = np.sort(np.lexsort([-x.std(axis=0) / reach, binary, ~used])[: used.sum().clip(1, 2)])
    gaps = np.abs(x - center) / reach
    gaps[:, inputs] *= ~binary[inputs] / _REACH
    near = (distances := gaps.max(axis=1)) <= max(1, distances.min())
    x, own = x[near], [exception_rows(model)[found.unit[at]]]
    name, effect, partial = _term(model, found, own, x, residuals[near])
    if len(inputs) == 1:
        _along(ax, found, inputs.item(), x, name, effect, partial)
    else:
        first, second = _spread(x[:, inputs]).T
        norm = CenteredNorm(halfrange=np.abs(effect).max())
        dots = ax.scatter(first, second, 5, partial, cmap="coolwarm", norm=norm, rasterized=True)
        bar = ax.figure.colorbar(dots, cax=ax.inset_axes((1.03, 0, 0.04, 1)))
        bar.set_label(name, parse_math=False)
        if not binary[inputs].any():
            ax.add_artist(Ellipse(center[inputs], *2 * reach[inputs], fill=False))
        labelled(ax, f"x{inputs[0]}", f"x{inputs[1]}", found, inputs)
    return sentence(found, at)


def _term(
    model: Model, found: Any, own: Any, x: np.ndarray, residuals: np.ndarray
) -> tuple[str, np.ndarray, np.ndarray]:
    """What the coefficients in the rows `own` add to the output that they move most.

    Returns:
        A name for the axis, the effect on each row, and the partial residuals.
    """
    coef = np.asarray(model.coef)[own].reshape(len(own), -1)
    effects = np.asarray(features(model.basis, x))[:, own] @ coef
    output = np.argmax(np.ptp(effects, axis=0) / np.ravel(model.scale))
    return _effect_name(found, output), effects[:, output], (effects + residuals)[:, output]


def _along(
    ax: Axes, found: Any, at: int, x: np.ndarray, name: str, effect: np.ndarray, partial: np.ndarray
) -> None:
    """Draws a `_term` along one input."""
    order = x[:, at].argsort()
    points = np.c_[_spread(x)[:, at], partial][order]
    if found.classes:
        # One label says little about log-odds, so neighbours are pooled.
        points = np.array(
            [pool.mean(axis=0) for pool in np.array_split(points, min(_POOLS, len(x)))]
        )
    ax.plot(*points.T, ".", color="0.6", markersize=5 if found.classes else 2, rasterized=True)
    ax.plot(x[order, at], effect[order])
    labelled(ax, f"x{at}", name, found, [at])


def _spread(x: np.ndarray) -> np.ndarray:
    """Moves each value by up to 30% of the least gap in its column, so that few overprint."""
    gaps = [np.diff(np.unique(column)).min(initial=np.ptp(column)) for column in x.T]
    return x + gaps * np.random.default_rng(0).uniform(-0.3, 0.3, x.shape)


def _title(ax: Axes, text: str) -> None:
    ax.set_title(textwrap.fill(text, 42), fontsize="small", parse_math=False)


def _effect_name(found: Any, output: Any) -> str:
    if found.slope.ndim == 1:
        return "effect" + subject(found.classes)
    return "effect on " + (found.classes[output] if found.classes else f"output {output}")
