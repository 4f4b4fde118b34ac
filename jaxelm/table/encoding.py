"""The encoder record, and its use on a frame."""

import functools
import warnings
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxelm.core import checks
from jaxelm.core.data import Inputs, as_inputs, as_targets
from jaxelm.core.typing import Frame, Table
from jaxelm.table.cells import Column, read_as
from jaxelm.table.features import LOOKED_UP, Feature, compute
from jaxelm.table.folds import fold_of_each_row, hash_rows
from jaxelm.table.frames import as_columns, check_paired, is_frame, is_table
from jaxelm.table.labels import Labels, encode_labels

_STATIC = {"static": True}

# Each used column's values, by name.
Values = dict[str, np.ndarray]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Encoder:
    """What `encoder` learned about a frame. Names and levels are static, and numbers are leaves.

    Attributes:
        columns: the `name`, `kind` and `levels` of each column.
        features: the `column`, `kind` and `detail` of each encoded column. `str()` names one.
        learned: each feature's stand-in for a gap or a new level; then, for each feature that is
            looked up, its value for each level; then those values again without each fold.
            It is `None` if the encoder only matches numeric columns by name.
        digest: a checksum of the training frame, if a feature was learned from the targets.
        folds_by: what decides a row's fold: its "cells", its "targets" as well, or its "groups".
        labels: the names of the classes or outputs in those targets, if they had any.
    """

    columns: tuple[Column, ...] = field(metadata=_STATIC)
    features: tuple[Feature, ...] = field(metadata=_STATIC)
    learned: Any = None
    digest: str | None = field(default=None, metadata=_STATIC)
    folds_by: str | None = field(default=None, metadata=_STATIC)
    labels: Labels | None = field(default=None, metadata=_STATIC)

    def __repr__(self) -> str:
        unused = "".join(
            f"; {column.name!r} is left out as {column.kind}"
            for column in self.columns
            if column.kind in ("empty", "identifier")
        )
        return f"Encoder({len(self.columns)} columns, {len(self.features)} features{unused})"

    def column(self, at: int) -> Column:
        """The column that feature `at` comes from."""
        return self._by_name[self.features[at].column]

    @functools.cached_property
    def _by_name(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns}

    def in_words(self, at: int, value: float) -> str:
        """A value of feature `at` as a reader expects it: a date as a date, a rank as its level."""
        kind, value = self.features[at].kind, float(value)
        if kind == "rank" and np.isfinite(value):
            return str(np.take(self.column(at).levels, round(value), mode="clip"))  # type: ignore[call-overload]
        if kind == "date" and abs(value) < 1e6:
            return str(np.datetime64(round(value * 1440), "m")).removesuffix("T00:00")
        return f"{value:.4g}"

    @property
    def looked_up(self) -> list[int]:
        """The places of the features that have a learned value for each level."""
        return [at for at, feature in enumerate(self.features) if feature.kind in LOOKED_UP]


def encode(
    encoder: Encoder, frame: Frame, y: Table | None = None, *, groups: Table | None = None
) -> np.ndarray:
    """Turns a frame into an array, for any basis and for use under transforms.

    Pass `y` for rows to fit on. No row's own target is then in its features, whichever training
    rows the frame holds and in whatever order. Leave it out for rows to predict.

    Args:
        encoder: from `table.encoder`, or a model's `encoder`.
        frame: a data frame. Its columns are matched by name, and others are ignored.
        y: the targets of these rows, as the encoder was given them. The whole training frame is
            taken for rows to fit on even without `y`, or refused if that needs `y`.
        groups: the groups of rows to fit on, if the model was fitted with `groups`. No target of a
            row's own group is then in its features.

    Returns:
        A NumPy array of shape `(rows, len(encoder.features))`.

    Example:
        >>> import pandas as pd
        >>> frame, y = pd.DataFrame({"size": [3, None, 5], "side": ["up", "down", "up"]}), [1, 0, 2]
        >>> print(je.table.encode(je.table.encoder(frame, y), frame, y))
        [[3. 0. 1.]
         [3. 1. 0.]
         [5. 0. 1.]]
    """
    if not isinstance(encoder, Encoder):
        raise TypeError(f"encoder is a {type(encoder).__name__}; expected one from table.encoder.")
    check_paired(frame, y=y, groups=groups)
    values, folds_by = read_columns(encoder, frame), encoder.folds_by
    if encoder.digest and not folds_by:
        warnings.warn(
            "This encoder is from a release that kept no folds, so its training rows get features "
            "that hold their own targets. To fit on those rows, learn it again.",
            stacklevel=2,
        )
    if not folds_by:
        return assemble(encoder, values)
    hashes = hash_rows(values)
    # Rows to predict get the effects of all folds together.
    to_fit = y is not None or (folds_by == "groups" and groups is not None)
    if not to_fit and str(hashes.sum()) != encoder.digest:
        return assemble(encoder, values)
    if folds_by == "groups" and groups is None:
        raise ValueError(
            "the encoder was learned with groups, and these rows could get features that hold "
            "their own group's targets. In place of the frame, pass "
            "table.encode(model.encoder, frame, y, groups=groups)."
        )
    if folds_by == "targets":
        if y is None:
            raise ValueError(
                "frame holds the rows that the encoder was learned from, whose features would hold "
                "their own targets. Pass y too, as in encode(encoder, frame, y)."
            )
        y = host_targets(encode_labels(encoder.labels, y), len(hashes))
    return assemble(encoder, values, fold_of_each_row(folds_by, hashes, y, groups))


def encode_inputs(encoder: Encoder | None, x: Any, y: Table | None = None) -> Any:
    """What a model's basis takes, from a frame or from an array that is encoded already.

    With `y`, they are rows to fit on.
    """
    if encoder is None:
        return x
    if is_frame(x) or (is_table(x) and len(encoder.columns) == 1):
        return assemble(encoder, read_columns(encoder, x)) if y is None else encode(encoder, x, y)
    try:
        x = as_inputs(x, allow_empty=True)
    except TypeError:
        raise TypeError(
            f"x is a {type(x).__name__}, and not of numbers; expected a data frame, as in "
            "training. For one row, pass a frame of one row."
        ) from None
    if x.value.shape[1] != len(encoder.features):
        raise ValueError(
            f"x has {x.value.shape[1]} inputs; the model takes {len(encoder.features)}, made from "
            f"a frame's {len(encoder.columns)} columns. Pass a frame, or "
            "table.encode(model.encoder, frame)."
        )
    return x


def read_columns(encoder: Encoder, frame: Frame) -> Values:
    """The values of the columns that the features come from."""
    used = {feature.column for feature in encoder.features}
    given = as_columns(frame, used)
    return {name: read_as(encoder._by_name[name], given[name]) for name in used}


def assemble(encoder: Encoder, values: Values, folds: Any = 0) -> Any:
    """The encoded array. Each row's statistics leave out its one of the `folds`; 0 is none."""
    computed = [
        compute(feature, encoder.column(at), values[feature.column])
        for at, feature in enumerate(encoder.features)
    ]
    array = np.array(computed, float_dtype(encoder, values)).T.copy()
    if encoder.learned is None:
        return array
    if encoder.learned.value.ndim != 1:
        raise ValueError(
            "this is a stack; expected one model or encoder. Use jax.vmap over the stack, or pick "
            "a member with jax.tree.map."
        )
    # Each gap's place in `learned` is that of its feature's stand-in, or of its level's value.
    gaps = np.isnan(array).nonzero()
    slots, columns = gaps[1].copy(), {at: encoder.column(at) for at in encoder.looked_up}
    start = len(computed) + folds * sum(len(column.levels) for column in columns.values())
    for at, column in columns.items():
        codes = values[column.name]
        slots[gaps[1] == at] = np.where(codes >= 0, start + codes, at)
        start += len(column.levels)
    if not checks.is_traced(encoder):
        array[gaps] = sum(np.asarray(part)[slots].astype(float) for part in encoder.learned)
        return array

    # A traced encoder, as in a stack of models, fills the value and the remainder apart.
    def filled(part: Any, learned: Any) -> Any:
        fills = lax.stop_gradient(learned)[slots]
        return part if part is None else jnp.asarray(part).at[gaps].set(fills.astype(part.dtype))

    return Inputs(*map(filled, as_inputs(np.nan_to_num(array), allow_empty=True), encoder.learned))


def float_dtype(encoder: Encoder, values: Values) -> Any:
    """Float32 if NumPy would make that of the columns without levels, and else float64."""
    dtypes = {values[name].dtype for name in values if not encoder._by_name[name].levels}
    return np.float32 if np.result_type(bool, *dtypes) in (np.float16, np.float32) else np.float64


def host_targets(y: Any, rows: int, classes: int | None = None) -> np.ndarray:
    """Checked targets in NumPy, for a column that is encoded by them."""
    if checks.is_traced(y):
        raise TypeError(
            "y or weights is traced, but a column of many levels is encoded by its mean target. "
            "Call table.encoder and table.encode outside the transform."
        )
    as_targets(y, rows, classes)
    return np.asarray(y, float)
