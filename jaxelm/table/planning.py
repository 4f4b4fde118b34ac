"""Choosing the features of a training column."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxelm.table.cells import Column
from jaxelm.table.features import PERIODS, Feature
from jaxelm.table.text import MOST_LEVELS

# These are round figures, not tuned.
# Without targets to learn from, this many of a column's commonest levels get an indicator.
_MOST_INDICATORS = 32
# A column is an identifier if less than this share of its rows repeat a level.
_LEAST_REPEATS = 0.1
# In a table of counts, with one row for each level, up to this many levels get an indicator each.
_MOST_COUNTED_LEVELS = 256
# Values are far if this many interquartile ranges lie empty between them and the rest. For evenly
# spread values that is five times their whole range.
_FAR_RANGES = 10
# Far dates that differ from each other are placeholders only across a gap of this many days.
_FAR_DAYS = 3650


def plan(
    column: Column, cells: Any, weights: np.ndarray, targets: Callable[[], Iterable[str]]
) -> tuple[Column, list[Feature]]:
    """What to keep of a column that was `read`, and its features.

    `targets()` names what effects can be on.
    """
    name = column.name
    if isinstance(cells, list):
        return _plan_levels(column, Counter(itertools.compress(cells, weights)), weights, targets)
    values = cells[weights > 0].astype(float)
    present = values[~np.isnan(values)]
    if len(present) == 0:
        return Column(name, "empty"), []
    # The lower bound is the upper bound of the values' negatives.
    low, high = -_upper_bound(-present, column), _upper_bound(present, column)
    near = present[(low <= present) & (present <= high)]
    features = [Feature(name, column.kind)]
    for cycle, period in PERIODS.items() if column.kind == "date" else ():
        # A cycle must have come round, and have been seen at more than one phase.
        if np.ptp(near) >= period and np.diff(np.unique(near)).min() < 0.75 * period:
            features += [Feature(name, "sin", cycle), Feature(name, "cos", cycle)]
    if len(near) < len(present):
        features.append(Feature(name, "far"))
    if len(present) < len(values):
        features.append(Feature(name, "missing"))
    return replace(column, bounds=(low, high)), features


def _upper_bound(values: np.ndarray, column: Column) -> float:
    """The middle of the empty stretch below any far values at the top, such as 9999-12-31.

    A long tail of numbers is data, and so is a second wave of dates. So values are far only if they
    are dates many years away, or one value that repeats.
    """
    distinct = np.unique(values)
    low, high = np.quantile(distinct, [0.25, 0.75], method="nearest")
    upper = distinct[distinct >= high]
    steps = np.diff(upper)
    for at in np.flatnonzero(steps > _FAR_RANGES * (high - low)):
        repeats = at + 1 == len(steps) and (values > upper[at]).sum() > 2
        if repeats or (column.kind == "date" and steps[at] > _FAR_DAYS):
            return float(upper[at] + steps[at] / 2)
    return column.bounds[1]


def _plan_levels(
    column: Column, counts: Counter, weights: np.ndarray, targets: Callable[[], Iterable[str]]
) -> tuple[Column, list[Feature]]:
    """`plan` for a column of levels, from how many rows of positive weight each level has."""
    name, named = column.name, sorted(filter(None, counts))
    levels = (*named, None) if None in counts else tuple(named)
    if not named:
        return Column(name, "empty"), []
    if column.kind == "ordered":
        return column, [Feature(name, "rank")] + [Feature(name, "missing")] * (None in counts)
    repeated = tuple(level for level in levels if counts[level] > 1)
    identifies = len(levels) - len(repeated) > (1 - _LEAST_REPEATS) * counts.total()
    # Whole weights count as repeats. Small ones are more likely to be a bootstrap's.
    counted = identifies and not (weights % 1).any() and np.median(weights) >= 3
    if len(named) <= (_MOST_COUNTED_LEVELS if counted else MOST_LEVELS):
        # Of two levels, the second says all.
        shown = levels[1:] if len(levels) == 2 else levels
        return replace(column, levels=levels), [Feature(name, "level", each) for each in shown]
    if identifies:
        return Column(name, "identifier"), []
    # Indicators beside the effects would let a network fit each level apart, and a new one badly.
    commonest = sorted(repeated, key=counts.__getitem__, reverse=True)[:_MOST_INDICATORS]
    features = [Feature(name, "effect", each) for each in targets()]
    features = features or [Feature(name, "level", each) for each in commonest]
    return replace(column, levels=repeated), [*features, Feature(name, "frequency")]
