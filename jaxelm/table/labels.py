"""Labels of text, as indices of classes."""

from typing import Any

import jax
import numpy as np

from jaxelm.core import checks
from jaxelm.table.cells import Cells, as_columns, as_text, read, recode

Labels = tuple[str, ...]


def learn_labels(y: Any, classes: int | None) -> tuple[Any, int | None, Labels | None]:
    """`(y, classes, labels)`. Text becomes indices into its sorted labels, and all else passes."""
    cells = _read_text(y)
    if cells is None:
        return y, classes, None
    labels = tuple(sorted(cells.levels[int(code)] for code in np.unique(cells.values)))
    if classes is not None and classes != len(labels):
        raise ValueError(f"classes is {classes}, but y has {len(labels)} labels. Leave it out.")
    return recode(cells, labels).astype(np.int32), len(labels), labels


def encode_labels(labels: Labels | None, y: Any) -> Any:
    """Text as indices into a model's `labels`. All else passes."""
    cells = None if labels is None else _read_text(y)
    if cells is None or labels is None:
        return y
    codes = recode(cells, labels)
    if (unknown := np.isnan(codes)).any():
        row = unknown.argmax()
        raise ValueError(
            f"y has {cells.levels[int(cells.values[row])]!r} in row {row}; expected one of the "
            f"model's labels, {list(labels[:20])}."
        )
    return codes.astype(np.int32)


def decode_labels(labels: Labels | None, indices: Any) -> Any:
    """The labels of concrete `indices`, with `None` for −1."""
    if labels is None or checks.is_traced(indices):
        return indices
    indices = jax.device_get(indices)
    return np.array([*labels, None] if (indices < 0).any() else labels)[indices]


def _read_text(y: Any) -> Cells | None:
    """The cells of `y` if it is one column of text."""
    columns = as_columns(y)
    if columns is not None:
        if len(columns) != 1:
            return None
        (series,) = columns.values()
        # In an ordered category only the values show whether the levels are text.
        if not any(isinstance(value, str) for value in series.drop_nulls().head(1).to_list()):
            return None
        cells = read("y", series)
    elif isinstance(y, jax.Array) or (isinstance(y, list | tuple) and not _has_text(y)):
        return None
    else:
        if np.ma.is_masked(y):
            checks.as_array("y", y)
        values = np.asarray(y, object if isinstance(y, list | tuple) else None)
        values = values[:, 0] if values.shape[1:] == (1,) else values
        if values.ndim != 1 or values.dtype.kind not in "OUT" or not _has_text(values):
            return None
        cells = as_text(["" if _is_missing(value) else value for value in values.tolist()])
    if (missing := np.isnan(cells.values)).any():
        raise ValueError(f"y has no label in row {missing.argmax()}. Drop such rows first.")
    return cells


def _has_text(values: Any) -> bool:
    return any(isinstance(value, str) for value in values)


def _is_missing(value: Any) -> bool:
    return value is None or type(value).__name__ in ("NAType", "NaTType")
