"""Targets that have names: labels of classes, and the columns of a frame of outputs."""

from typing import Any

import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np

from jaxelm.core import checks
from jaxelm.table.cells import level_name
from jaxelm.table.frames import as_columns, is_frame, is_table
from jaxelm.table.text import spelled_kind

Labels = tuple[Any, ...]


def learn_labels(y: Any, classes: int | None) -> tuple[Any, int | None, Labels | None]:
    """`(y, classes, labels)`. Text and categories become indices into their sorted labels.

    A frame of several outputs gives its names as the labels, and all else passes.
    """
    cells = read_labels(y)
    if cells is None:
        labels = output_names(y)
        return encode_labels(labels, y), classes, labels
    found, indices = np.unique(cells, return_inverse=True)
    labels = tuple(found.tolist())
    if not classes and not _is_category(y) and spelled_kind(list(map(str.strip, labels))) != "text":
        raise ValueError(
            f"y holds numbers or dates as text, such as {labels[0]!r} and {labels[-1]!r}; expected "
            "numbers or labels. Convert it with pd.to_numeric to regress on it, or with "
            'astype("category") for a classifier.'
        )
    if classes in (None, len(labels)):
        return indices, len(labels), labels
    if cells.dtype.kind == "U":
        raise ValueError(f"classes is {classes}, but y has {len(labels)} labels. Leave it out.")
    return cells, classes, None


def output_names(y: Any) -> Labels | None:
    """The names of the columns, if `y` is a frame of several."""
    return tuple(as_columns(y)) if is_frame(y) and y.shape[1] > 1 else None


def encode_labels(labels: Labels | None, y: Any) -> Any:
    """Labels as indices into a model's `labels`, and a frame of outputs in their order."""
    if y is None or not labels:
        return y
    cells, are_text = read_labels(y), isinstance(labels[0], str)
    if cells is None and are_text:
        if not is_frame(y):
            return y
        columns = as_columns(y, labels)
        return np.column_stack([columns[name].to_numpy() for name in labels])
    cells = checks.as_array("y", y) if cells is None else cells
    hits = cells.reshape(-1, 1) == np.array([labels])
    known, expected = hits.any(axis=1), f"one of the model's labels, {list(labels[:20])}"
    checks.require("y", cells, lambda xp, _: known, expected)
    # A traced label that is none of them becomes −1, which a fit flags.
    return hits.argmax(axis=1) - ~known


def decode_labels(labels: Labels | None, indices: Any) -> Any:
    """The labels of `indices`, with `None` for −1. Traced ones can only become numbers."""
    if labels is None:
        return indices
    if checks.is_traced(indices):
        return indices if isinstance(labels[0], str) else jnp.array([*labels, -1])[indices]
    indices = np.asarray(indices)
    return np.array([*labels, None] if (indices < 0).any() else labels)[indices]


def read_labels(y: Any) -> np.ndarray | None:
    """`y` in NumPy if it is one column of text or of categories, and else `None`."""
    if is_table(y):
        series, *others = as_columns(y).values()
        cells = [] if others or series.dtype.is_numeric() else series.to_list()
    elif checks.is_traced(y) or (hasattr(y, "dtype") and y.dtype.kind not in "OUT"):
        return None
    else:
        cells = np.asarray(y, object).ravel().tolist()
    named = _is_category(y) or any(isinstance(cell, str) for cell in cells)
    if not named or len(cells) != len(y):
        return None
    if not all(map(level_name, set(cells))):
        row = list(map(level_name, cells)).index(None)
        raise ValueError(f"y has no label in row {row}. Drop such rows first.")
    labels = np.array(cells)
    return labels.astype(str) if labels.dtype == object else labels


def _is_category(y: Any) -> bool:
    if is_table(y):
        return any(each.dtype in (nw.Categorical, nw.Enum) for each in as_columns(y).values())
    return hasattr(y, "categories")
