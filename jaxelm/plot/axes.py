"""Axes that speak in the caller's names, and the caller's rows as they are drawn."""

from collections.abc import Iterable
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

from jaxelm.core.data import as_inputs
from jaxelm.models.rules.wording import level_name

_LINE_POINTS = 500
# The labels that matplotlib gives to what has none.
_UNNAMED = "_child", "_container", "_nolegend_"


def labelled(
    ax: Axes | None, across: str, up: str, owner: Any = None, inputs: Iterable[int] = (0, 1)
) -> Axes:
    """`ax`, or the axes of a new figure, with labels that are never read as mathematics.

    If `owner` has an encoder, the axes that show its `inputs` speak of the frame's columns instead.
    """
    ax = plt.subplots(layout="constrained")[1] if ax is None else ax
    ax.set_xlabel(across, parse_math=False)
    ax.set_ylabel(up, parse_math=False)
    if encoder := getattr(owner, "encoder", None):
        for axis, at in zip((ax.xaxis, ax.yaxis), inputs, strict=False):
            _name_input(axis, encoder, at)
    return ax


def with_legend(ax: Axes, **options: Any) -> Axes:
    """Adds a legend of the named lines and bars, which may start with `_` or hold `$`."""
    drawn: list[Any] = [*ax.lines, *ax.containers]
    named = [each for each in drawn if not each.get_label().startswith(_UNNAMED)]
    for text in ax.legend(named, [each.get_label() for each in named], **options).get_texts():
        text.set_parse_math(False)
    return ax


def _name_input(axis: Axis, encoder: Any, at: int) -> None:
    """Marks an axis with a column's name, and with its levels or dates."""
    feature = encoder.features[at]
    axis.set_label_text(feature.column)
    if feature.kind in ("level", "missing"):
        axis.set_ticks([0, 1], [level_name(encoder, at, end) for end in (0, 1)], parse_math=False)
    elif feature.kind in ("rank", "date"):
        axis.set_major_locator(MaxNLocator(3, integer=True))
        # These ticks are made as the picture is drawn, so their text is escaped instead.
        axis.set_major_formatter(lambda value, _: encoder.in_words(at, value).replace("$", r"\$"))
    else:
        axis.set_label_text(str(feature))


def host_inputs(x: Any, count: int | None = None) -> np.ndarray:
    """`x` in float64. It must have `count` inputs, if that is given."""
    parts = jax.tree.leaves(as_inputs(x))
    if count not in (None, parts[0].shape[1]):
        raise ValueError(f"x has {parts[0].shape[1]} inputs; this picture takes {count}.")
    return np.sum(parts, axis=0, dtype=float)


def one_output(values: Any) -> np.ndarray:
    """`(rows,)` or `(rows, 1)` values as a vector."""
    if values.size != len(values):
        raise ValueError(f"there are {values.shape[1]} outputs; this picture takes one.")
    return np.ravel(np.asarray(values))


def across(x: np.ndarray) -> np.ndarray:
    """Even points over the range of `x`, enough for a smooth line."""
    return np.linspace(x.min(), x.max(), _LINE_POINTS, dtype=float)
