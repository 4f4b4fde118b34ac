"""Choosing the features of each column, and learning their numbers."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxelm.core import checks
from jaxelm.core.data import Inputs, as_weights
from jaxelm.core.typing import Frame, Table
from jaxelm.table.cells import NEW_LEVEL, Column, coded, read
from jaxelm.table.effects import effects
from jaxelm.table.encoding import Encoder, Values, assemble, float_dtype, host_targets
from jaxelm.table.features import Feature, compute
from jaxelm.table.folds import FOLDS, fold_of_each_row, hash_rows
from jaxelm.table.frames import as_columns, check_paired, is_table
from jaxelm.table.labels import Labels, learn_labels
from jaxelm.table.planning import plan
from jaxelm.table.text import LOOKS_LIKE

# These three are round figures, not tuned.
# A column of many levels has an effect on each of at most this many outputs or classes.
_MOST_TARGETS = 8
# If this many rows have a level to themselves, a model can learn from them what a new one is like.
_LEAST_LONE_ROWS = 10
# Rows with the same cells share a fold, which costs nothing while most rows are distinct. Below
# this share of distinct rows, whole levels could fall into one fold, so the targets part them.
_LEAST_DISTINCT = 0.95


def encoder(
    frame: Frame,
    y: Table | None = None,
    *,
    weights: Table | None = None,
    classes: int | None = None,
) -> Encoder:
    """Learns how to turn the columns of a frame into numbers.

    Args:
        frame: a pandas or Polars data frame, or an Arrow table.
        y: the targets. With them, a column of many levels is encoded by each level's mean target.
        weights: one per row. They weigh medians and means; a row of weight zero has no part.
        classes: as in `fit`, for integer labels.

    Returns:
        An `Encoder` for `encode`. Its `repr` names any column that it leaves out.

    Example:
        >>> import pandas as pd
        >>> frame = pd.DataFrame({"size": ["3.5", "?", "5"], "side": ["up", "down", "up"]})
        >>> print([str(feature) for feature in je.table.encoder(frame).features])
        ['size', 'size is missing', 'side = up']
    """
    check_paired(frame, y=y, weights=weights)
    return _learn(frame, *learn_labels(y, classes), weights, None)[0]


def from_table(
    x: Any, y: Any, weights: Any, classes: int | None, groups: Any = None
) -> tuple[Any, Any, int | None, Encoder | None, Labels | None]:
    """A one-call fit's `(x, y, classes)` in numbers, and its model's `encoder` and `labels`.

    With `groups`, no target of a row's own group is in its features.
    """
    check_paired(x, y=y, weights=weights, groups=groups)
    y, classes, labels = learn_labels(y, classes)
    learned, x = _learn(x, y, classes, labels, weights, groups) if is_table(x) else (None, x)
    return x, y, classes, learned, labels


def _learn(
    frame: Any, y: Any, classes: int | None, labels: Labels | None, weights: Any, groups: Any
) -> tuple[Encoder, np.ndarray]:
    """The encoder, and the frame as rows to fit on."""
    given, rows = as_columns(frame), len(frame)
    # Traced weights cannot be seen, and count as equal.
    hidden = checks.is_traced(as_weights(weights, rows))
    counts = np.ones(rows) if weights is None or hidden else np.asarray(weights, float)

    # Only a column of many levels asks for these, and it refuses a traced y or weights.
    @functools.cache
    def targets() -> dict[str, np.ndarray]:
        return {} if y is None else _targets(weights if hidden else y, classes, labels, counts)

    columns, features, values = {}, [], {}
    for name, series in given.items():
        column, cells = read(Column(name), series)
        columns[name], own = plan(column, cells, counts, targets)
        features += own
        if own:
            values[name] = coded(columns[name], cells)
    if not features:
        raise ValueError(
            f"the frame has {rows} rows, and its columns {list(given)} are all empty or "
            "identifiers; expected an input."
        )
    if len(features) == len(columns):
        # The frame's own array must not pass for an encoded one, so codes get one feature more.
        features += [
            Feature(name, "level", column.levels[0])
            for name, column in columns.items()
            if column.levels and LOOKS_LIKE["number"].fullmatch(column.levels[0])  # type: ignore[arg-type]
        ]

    planned, folds = Encoder(tuple(columns.values()), tuple(features)), 0
    if any(feature.kind == "effect" for feature in features):
        hashes = hash_rows(values)
        distinct = len(set(hashes[counts > 0])) >= _LEAST_DISTINCT * np.count_nonzero(counts)
        folds_by = "groups" if groups is not None else "cells" if distinct else "targets"
        planned = replace(planned, digest=str(hashes.sum()), folds_by=folds_by, labels=labels)
        folds = fold_of_each_row(folds_by, hashes, y, groups)  # type: ignore[assignment]
    return _learn_numbers(planned, values, targets, counts, folds)


def _learn_numbers(
    planned: Encoder,
    values: Values,
    targets: Callable[[], dict[Any, np.ndarray]],
    weights: np.ndarray,
    folds: Any,
) -> tuple[Encoder, np.ndarray]:
    """The encoder with its stand-ins and its levels' statistics, and the cross-fitted rows."""
    stand_ins, tables, any_effect = [], [np.empty((1 + FOLDS, 0))], False
    for at, feature in enumerate(planned.features):
        column, codes = planned.column(at), values[feature.column]
        computed, live_codes = compute(feature, column, codes), codes[weights > 0]
        if feature.kind == "frequency":
            logs = np.log(np.bincount(live_codes[live_codes >= 0]))
            computed = np.where(codes >= 0, logs[codes.clip(0)], np.nan)
            tables.append(np.tile(logs, (1 + FOLDS, 1)))
        if feature.kind == "effect":
            table = effects(codes, len(column.levels), targets()[feature.detail], weights, folds)
            if planned.folds_by == "groups":
                # A level that lies within one group shows no effect in training, and so gets none.
                seen = table[folds, codes.clip(0)] * (codes >= 0)
                shown = np.bincount(codes.clip(0), seen != 0, len(column.levels)) > 0
                table = table.clip(seen.min(), seen.max()) * shown
            tables.append(table)
            any_effect |= bool(table.any())
        # A level with one row has no effect, no indicator, and a frequency of log(1).
        like_lone_rows = column.levels and (live_codes == NEW_LEVEL).sum() >= _LEAST_LONE_ROWS
        stand_ins.append(0 if like_lone_rows else _typical(feature, computed, weights))
    if planned.folds_by == "groups" and not any_effect:
        planned = replace(planned, folds_by="cells")  # Nothing can leak, so ask for no groups.
    numbers = np.append(stand_ins, np.hstack(tables))
    value = numbers.astype(jax.dtypes.canonicalize_dtype(float_dtype(planned, values)))
    learned = replace(planned, learned=Inputs(value, (numbers - value).astype(value.dtype)))  # type: ignore[arg-type]
    return learned, assemble(learned, values, folds)


def _typical(feature: Feature, values: np.ndarray, weights: np.ndarray) -> float:
    """What stands in for a gap or a new level: the median of a quantity, or else the mean."""
    known = ~np.isnan(values) & (weights > 0)
    values, weights = values[known].astype(float), weights[known]
    if feature.kind == "effect":
        return 0.0
    if feature.kind in ("level", "sin", "cos"):
        return np.average(values, weights=weights)
    # NumPy finds a median much sooner without weights.
    unequal = weights if np.ptp(weights) else None
    return np.quantile(values, 0.5, weights=unequal, method="inverted_cdf")


def _targets(
    y: Any, classes: int | None, labels: Labels | None, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """What the effects are on, by name: outputs, or the indicators of the commonest classes."""
    y = host_targets(y, len(weights), classes)
    if classes is None:
        names = labels or (["y"] if y.ndim == 1 else [f"output {at}" for at in range(y.shape[1])])
        return dict(zip(names, y.reshape(len(y), -1).T[:_MOST_TARGETS], strict=False))
    totals = np.bincount(y.astype(int), weights, classes)
    chosen = [1] if classes == 2 else np.argsort(-totals, kind="stable")[:_MOST_TARGETS]
    return {str(labels[at]) if labels else f"class {at}": 1.0 * (y == at) for at in sorted(chosen)}
