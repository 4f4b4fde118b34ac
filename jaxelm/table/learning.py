"""Choosing the features of each column, and learning their numbers."""

import re
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxelm.core import checks
from jaxelm.core.data import Inputs, as_targets, as_weights
from jaxelm.core.rounding import refuse_if_flushed
from jaxelm.runtime.stages import is_plain
from jaxelm.table.cells import Cells, as_dates, is_series, read, repeats_a_name
from jaxelm.table.columns import LOOKED_UP, PERIODS, Column, Feature, check_finite, coded, compute
from jaxelm.table.effects import Statistic, deal_folds, effect, frequency
from jaxelm.table.encoding import (
    Encoder,
    assemble,
    float_dtype,
    frame_columns,
    hash_rows,
    is_table,
    read_columns,
    remember,
)
from jaxelm.table.labels import Labels, learn_labels

# A column with more levels than this has target statistics, and indicators for a few only.
_MOST_LEVELS = 12
_MOST_INDICATORS = 32
# Beside target statistics, an indicator needs this share of the rows, and this many.
_LEAST_SHARE, _LEAST_ROWS = 0.01, 30
_MOST_TARGETS = 8
# A column is an identifier if less than this share of its rows repeat a level.
_LEAST_REPEATS = 0.1
_DECIMAL_OR_DATE = re.compile(r"\W*\d[\d,]*[.,]\d+\W*|\d{1,4}([-/.])\d\d?\1\d{1,4}\b.*")


class Target(NamedTuple):
    """The caller's `y`, `weights` and `classes`, unchecked, and the classes' names if any."""

    y: Any
    weights: Any
    classes: int | None
    labels: Labels | None


def encoder(
    frame: Any, y: Any = None, *, weights: Any = None, classes: int | None = None
) -> Encoder:
    """Learns how to turn the columns of a frame into numbers.

    Args:
        frame: a pandas or Polars data frame, or an Arrow table.
        y: the targets. With them, a column of many levels is encoded by each level's mean target.
        weights: one per row. They weigh medians and means; a row of weight zero has no part.
        classes: as in `fit`, for integer labels.
    """
    y, classes, labels = learn_labels(y, classes)
    learned, cells, array = learn(frame, Target(y, weights, classes, labels))
    return remember(learned, cells, array) if learned.digest else learned


def from_table(
    x: Any, y: Any, weights: Any, classes: int | None
) -> tuple[Any, Any, int | None, Encoder | None, Labels | None]:
    """A one-call fit's `(x, y, classes)` in numbers, and its model's `encoder` and `labels`."""
    y, classes, labels = learn_labels(y, classes)
    # Numbers without distinct names to go by are an array.
    unnamed = (repeats_a_name(x) or is_series(x)) and np.asarray(x).dtype.kind in "biuf"
    if unnamed or not is_table(x):
        return x, y, classes, None, labels
    learned, _, x = learn(x, Target(y, weights, classes, labels))
    return x, y, classes, jax.device_put(learned) if is_plain() else learned, labels


def learn(frame: Any, target: Target) -> tuple[Encoder, dict[str, Cells], np.ndarray]:
    """The encoder, the cells that it uses, and the frame encoded with cross-fitted statistics."""
    given = frame_columns(frame)
    count = len(next(iter(given.values()), ()))
    if count == 0:
        raise ValueError(f"x has shape {frame.shape}; expected at least one row and input.")
    weights = _host_weights(target.weights, count)
    columns, features, cells = {}, [], {}
    for name, series in given.items():
        found = check_finite(name, as_dates(read(name, series)))
        columns[name], own = _plan(name, found, weights, target)
        features += own
        if own:
            cells[name] = coded(columns[name], found)
            refuse_if_flushed(f"column {name!r}", np.nan_to_num(cells[name].values))
    if not features:
        raise ValueError(
            f"the columns {list(given)} are all empty or identifiers; expected an input."
        )
    # With the marks of gaps last, a numeric frame's columns keep their places.
    features.sort(key=lambda feature: feature.kind == "missing")

    statistics = _statistics(columns, features, cells, target)
    fills = [_fill(f, columns[f.column], cells[f.column].values, weights) for f in features]
    numbers = np.concatenate([fills, *(each.of_levels for each in statistics)])
    value = numbers.astype(jax.dtypes.canonicalize_dtype(float_dtype(cells)))
    learned = Inputs(value, (numbers - value).astype(value.dtype))  # type: ignore[arg-type]
    has_effects = any(feature.kind == "effect" for feature in features)
    digest = _digest(cells, target) if has_effects else None
    result = Encoder(tuple(columns.values()), tuple(features), learned, digest)
    return result, cells, _cross_fitted(result, cells, statistics if has_effects else [])


def encode_again(encoder: Encoder, frame: Any, target: Target) -> Any:
    """A frame for more training: cross-fitted, if it is the one that `encoder` was learned from."""
    cells = read_columns(encoder, frame_columns(frame))
    if _digest(cells, target) != encoder.digest:
        return assemble(encoder, cells)
    columns = {column.name: column for column in encoder.columns}
    return _cross_fitted(encoder, cells, _statistics(columns, [*encoder.features], cells, target))


def _plan(
    name: str, cells: Cells, weights: np.ndarray, target: Target
) -> tuple[Column, list[Feature]]:
    """What to keep of a column, and its features."""
    values = cells.values[weights > 0]
    present = values[~np.isnan(values)]
    if len(present) == 0:
        return Column(name, "empty"), []
    if cells.kind in ("text", "category"):
        return _plan_levels(name, cells, weights, target)
    features = [Feature(name, "rank" if cells.kind == "ordered" else cells.kind)]
    for cycle, period in PERIODS.items() if cells.kind == "date" else ():
        # A cycle must have come round, and have been seen at more than one phase.
        step = np.diff(np.unique(present)).min(initial=np.inf)
        if np.ptp(present) >= period and step < 0.75 * period:
            features += [Feature(name, "sin", cycle), Feature(name, "cos", cycle)]
    if len(present) < len(values):
        features.append(Feature(name, "missing"))
    return Column(name, cells.kind, cells.levels, cells.zone), features


def _plan_levels(
    name: str, cells: Cells, weights: np.ndarray, target: Target
) -> tuple[Column, list[Feature]]:
    names = (*cells.levels, None)
    codes = np.nan_to_num(cells.values, nan=len(cells.levels)).astype(int)
    counts = np.bincount(codes[weights > 0], minlength=len(names))
    if np.count_nonzero(counts[:-1]) <= _MOST_LEVELS:
        levels = tuple(names[at] for at in np.flatnonzero(counts))
        # Of two levels, the second says all.
        shown = levels[1:] if len(levels) == 2 else levels
        return Column(name, cells.kind, levels), [Feature(name, "level", each) for each in shown]
    kept = np.flatnonzero(counts > 1)
    if counts[kept].sum() < _LEAST_REPEATS * counts.sum():
        if np.mean([bool(_DECIMAL_OR_DATE.fullmatch(level)) for level in cells.levels[::7]]) > 0.5:
            warnings.warn(
                f"Column {name!r} holds numbers or dates as text, such as {cells.levels[0]!r}, and "
                "is left out as an identifier. Convert it to use it.",
                stacklevel=2,
            )
        return Column(name, "identifier"), []
    features = [Feature(name, "effect", each) for each in _targets(target, weights)]
    common = kept[counts[kept] >= max(_LEAST_SHARE * counts.sum(), _LEAST_ROWS) * bool(features)]
    commonest = common[np.argsort(-counts[common], kind="stable")][:_MOST_INDICATORS]
    features += [
        Feature(name, "frequency"),
        *(Feature(name, "level", names[at]) for at in commonest),
    ]
    return Column(name, cells.kind, tuple(names[at] for at in kept)), features


def _fill(feature: Feature, column: Column, values: np.ndarray, weights: np.ndarray) -> float:
    """What stands in for a gap or a new level: the median of a quantity, or else the mean."""
    values = compute(feature, column, values)
    known = ~np.isnan(values) & (weights > 0)
    values, weights = values[known].astype(float), weights[known]
    if not known.any() or (feature.kind == "level" and len(column.levels) > _MOST_LEVELS + 1):
        return 0.0
    if feature.kind in ("level", "sin", "cos"):
        return float(np.average(values, weights=weights))
    equal = np.ptp(weights) == 0
    return float(
        np.quantile(values, 0.5, weights=None if equal else weights, method="inverted_cdf")
    )


def _targets(target: Target, weights: np.ndarray) -> dict[str, np.ndarray]:
    """What the effects are on, by name: outputs, or the indicators of the commonest classes."""
    if target.y is None:
        return {}
    if checks.is_traced((target.y, target.weights)):
        raise TypeError(
            "y or weights is traced, but a column of many levels is encoded by its mean target. "
            "Call table.encoder and table.encode outside the transform."
        )
    as_targets(target.y, len(weights), target.classes)
    y = np.asarray(checks.as_array("y", target.y), float)
    if target.classes is None:
        outputs = y.reshape(len(y), -1).T[:_MOST_TARGETS]
        return {"y" if y.ndim == 1 else f"output {at}": each for at, each in enumerate(outputs)}
    totals = np.bincount(y.astype(int), weights, target.classes)
    chosen = [1] if target.classes == 2 else np.argsort(-totals, kind="stable")[:_MOST_TARGETS]
    names = target.labels or [f"class {at}" for at in range(target.classes)]
    return {names[at]: (y == at).astype(float) for at in sorted(chosen)}


def _statistics(
    columns: dict[str, Column], features: list[Feature], cells: dict[str, Cells], target: Target
) -> list[Statistic]:
    """One for each feature that is looked up."""
    weights = _host_weights(target.weights, len(cells[features[0].column].values))
    if any(feature.kind == "effect" for feature in features):
        targets = _targets(target, weights)
        folds = deal_folds([*targets.values(), *(cells[n].values for n in sorted(cells))], weights)
    statistics = []
    for feature in features:
        if feature.kind not in LOOKED_UP:
            continue
        codes = np.nan_to_num(cells[feature.column].values, nan=-1).astype(int)
        levels = len(columns[feature.column].levels)
        if feature.kind == "frequency":
            statistics.append(frequency(codes, levels, weights))
        else:
            values = targets.get(str(feature.detail), np.zeros(len(codes)))
            statistics.append(effect(codes, levels, values, weights, folds))
    return statistics


def _cross_fitted(encoder: Encoder, cells: dict[str, Cells], statistics: list[Statistic]) -> Any:
    array = assemble(encoder, cells)
    for at, statistic in zip(encoder.looked_up, statistics, strict=False):
        if isinstance(array, Inputs):
            array = array._replace(value=array.value.at[:, at].set(statistic.of_rows))
        else:
            array[:, at] = statistic.of_rows
    return array


def _host_weights(weights: Any, rows: int) -> np.ndarray:
    """Weights of at most one. Traced ones cannot be seen, and count as equal."""
    if weights is None or checks.is_traced(weights):
        return np.ones(rows)
    as_weights(weights, rows)
    weights = np.asarray(checks.as_array("weights", weights), float)
    # A power of two keeps whole weights exact.
    return np.ldexp(weights, -np.frexp(weights.max())[1])


def _digest(cells: dict[str, Cells], target: Target) -> str:
    count = len(next(iter(cells.values())).values)
    targets = _targets(target, np.ones(count)).values()
    return f"{hash_rows(cells, *(each.astype(np.float32) for each in targets)).sum():016x}"
