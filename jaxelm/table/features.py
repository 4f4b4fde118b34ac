"""The kinds of feature that an encoder makes of a column."""

from typing import NamedTuple

import numpy as np

from jaxelm.table.cells import NEW_GAP, Column

PERIODS = {"year": 365.2425, "week": 7.0, "day": 1.0}
# The features that are looked up for each level.
LOOKED_UP = ("effect", "frequency")

FEATURE_NAMES = {
    "number": "{}",
    "level": "{} = {}",
    "missing": "{} is missing",
    "far": "{} is far from the rest",
    "rank": "{} (rank)",
    "date": "{} (days)",
    "duration": "{} (seconds)",
    "sin": "{} (sine of the {})",
    "cos": "{} (cosine of the {})",
    "effect": "{} (effect on {})",
    "frequency": "{} (frequency)",
}


class Feature(NamedTuple):
    """One column of the encoded array. `str()` names it.

    Attributes:
        column: the name of the frame's column that it comes from.
        kind: "number"; "level", "missing" or "far", which are 0 or 1; "rank", from 0; "date", in
            days since 1970; "duration", in seconds; "sin" or "cos" of a date's phase; "effect",
            the level's mean target less that of all rows; or "frequency", log(the level's rows).
        detail: the level, the period or the target.
    """

    column: str
    kind: str
    detail: str | None = None

    def __str__(self) -> str:
        kind = "missing" if self.kind == "level" and self.detail is None else self.kind
        return FEATURE_NAMES[kind].format(self.column, self.detail)


def compute(feature: Feature, column: Column, values: np.ndarray) -> np.ndarray:
    """A feature from a column's values. It is NaN wherever a learned number must stand in."""
    low, high = (0, np.inf) if column.levels else np.array(column.bounds)
    outside = (values < low) | (values > high)
    if feature.kind == "missing":
        return values == NEW_GAP if column.levels else np.isnan(values)
    if feature.kind == "far":
        return outside
    if feature.kind == "level":
        values = values == column.levels.index(feature.detail)
    values = np.where(outside | (feature.kind in LOOKED_UP), np.nan, values)
    if feature.kind in ("sin", "cos"):
        period = PERIODS[str(feature.detail)]
        return getattr(np, feature.kind)(2 * np.pi * (values % period) / period)
    return values
