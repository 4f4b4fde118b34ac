"""What an encoder knows of each column, and the features that it makes of them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxelm.core import checks
from jaxelm.table.cells import Cells, as_dates, as_text, read, recode

PERIODS = {"year": 365.2425, "week": 7.0, "day": 1.0}
# The features that are looked up for each level.
LOOKED_UP = ("effect", "frequency")

_WORDS = {"number": "numbers", "date": "dates", "duration": "durations", "text": "text"}
FEATURE_NAMES = {
    "number": "{}",
    "level": "{} = {}",
    "missing": "{} is missing",
    "rank": "{} (rank)",
    "date": "{} (days)",
    "duration": "{} (seconds)",
    "sin": "{} (sine of the {})",
    "cos": "{} (cosine of the {})",
    "effect": "{} (effect on {})",
    "frequency": "{} (frequency)",
}


@dataclass(frozen=True)
class Column:
    """A column of the training frame, described as in `Cells`. The level `None` is a gap."""

    name: str
    kind: str
    levels: tuple[str | None, ...] = ()
    zone: str | None = None

    def __hash__(self) -> int:
        # `jit` hashes this on every call, and there may be thousands of levels.
        return hash((self.name, self.kind, len(self.levels)))


class Feature(NamedTuple):
    """One column of the encoded array. `str()` names it.

    Attributes:
        column: the name of the frame's column that it comes from.
        kind: "number"; "level" or "missing", which are 0 or 1; "rank", from 0; "date", in days
            since 1970; "duration", in seconds; "sin" or "cos" of a date's phase; "effect", the
            level's mean target less that of all rows; or "frequency", log(1 + the level's rows).
        detail: the level, the period or the target.
    """

    column: str
    kind: str
    detail: str | None = None

    def __str__(self) -> str:
        kind = "missing" if self.kind == "level" and self.detail is None else self.kind
        return FEATURE_NAMES[kind].format(self.column, self.detail)


def read_as(column: Column, name: str, series: object) -> Cells:
    """The cells of a series, which must be of the column's kind, coded by the column's levels."""
    cells = read(name, series, column.zone)
    if cells.kind == "number" and np.isnan(cells.values).all():
        cells = cells._replace(kind="empty")
    if column.kind == "date":
        cells = as_dates(cells, column.zone)
    if column.kind in ("category", "ordered") and cells.kind == "number":
        cells = as_text(cells.values.tolist(), "category")
    accepted = ("text", "category", "ordered") if column.levels else (column.kind,)
    if cells.kind not in (*accepted, "empty"):
        found, expected = (_WORDS.get(kind, "categories") for kind in (cells.kind, column.kind))
        example = f", such as {_odd_level(cells)!r}" if cells.levels else ""
        raise TypeError(
            f"column {name!r} holds {found}{example}; expected {expected}, as in training. "
            "Convert it first."
        )
    if cells.zone and not column.zone:
        raise TypeError(
            f"column {name!r} has a time zone; expected none, as in training. Convert it to the "
            "clock of the training rows, and remove the zone."
        )
    return check_finite(name, coded(column, cells))


def coded(column: Column, cells: Cells) -> Cells:
    """The cells with the column's codes. A level that it does not know is −1."""
    if not column.levels:
        return cells
    codes = recode(cells, column.levels)
    return cells._replace(values=np.where(np.isnan(codes) & ~np.isnan(cells.values), -1, codes))


def check_finite(name: str, cells: Cells) -> Cells:
    """`cells`, which may have gaps but no infinity."""
    if cells.kind == "number":
        checks.finite(f"column {name!r}", np.where(np.isnan(cells.values), 0, cells.values))
    return cells


def compute(feature: Feature, column: Column, values: np.ndarray) -> np.ndarray:
    """A feature from a column's values. It is NaN wherever a learned number must stand in."""
    if feature.kind == "missing":
        return np.isnan(values)
    if feature.kind == "level":
        return np.where(values >= 0, values == column.levels.index(feature.detail), np.nan)
    if feature.kind == "rank":
        return np.where(values >= 0, values, np.nan)
    if feature.kind in ("sin", "cos"):
        period = PERIODS[str(feature.detail)]
        return getattr(np, feature.kind)(2 * np.pi * (values % period) / period)
    return np.full(len(values), np.nan) if feature.kind in LOOKED_UP else values


def _odd_level(cells: Cells) -> str:
    """A level that is unlike a number or a date, if there is one."""
    return max(
        cells.levels, key=lambda level: sum(not char.isdigit() for char in level) / len(level)
    )
