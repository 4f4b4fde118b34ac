"""Reading the columns of pandas, Polars and Arrow into NumPy."""

import datetime as dt
import decimal
import numbers
import re
import zoneinfo
from collections.abc import Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d.*)?")
_NUMBERS = (numbers.Real, decimal.Decimal, np.bool_)


class Cells(NamedTuple):
    """One column, in floating point, with NaN where a cell is missing.

    Attributes:
        kind: "number", "text", "category", "ordered", "date", "duration", or "empty" if no cell
            shows the kind. A "category" is a categorical column whose levels are not text.
        values: numbers, indices into `levels`, days since 1970 or seconds.
        levels: of text and categories.
        zone: the time zone by whose clock the dates are given, if they came with one.
    """

    kind: str
    values: np.ndarray
    levels: tuple[str, ...] = ()
    zone: str | None = None


def as_columns(x: Any) -> dict[str, Any] | None:
    """The series of a frame by name, or `None` for anything else. A series is one column."""
    if is_series(x):
        series = nw.from_native(x, series_only=True)
        return {str(series.name or "x"): series}
    if nw.dependencies.is_polars_lazyframe(x):
        raise TypeError("x is a lazy frame; expected its rows. Call its collect() first.")
    if not is_frame(x):
        return None
    return {str(s.name): s for s in nw.from_native(x, eager_only=True).iter_columns()}


def is_frame(x: Any) -> bool:
    """Whether `x` is a table of one of the frame libraries."""
    return nw.dependencies.is_into_dataframe(x) or nw.dependencies.is_polars_lazyframe(x)


def is_series(x: Any) -> bool:
    """Whether `x` is a single column of one of the frame libraries."""
    return nw.dependencies.is_into_series(x)


def repeats_a_name(x: Any) -> bool:
    """Whether `x` is a pandas frame whose columns cannot be told apart by name."""
    return nw.dependencies.is_pandas_dataframe(x) and len({*map(str, x.columns)}) < x.shape[1]


def read(name: str, series: Any, zone: str | None = None) -> Cells:
    """The cells of a series. Dates that have a time zone are moved to `zone`, if one is given."""
    dtype, missing = series.dtype, np.asarray(series.is_null().to_numpy(), bool)
    if missing.all():
        return Cells("empty", np.full(len(missing), np.nan, np.float32))
    present = series.drop_nulls() if missing.any() else series
    if dtype.is_integer() or dtype.is_float() or dtype == nw.Boolean:
        cells = Cells("number", present.to_numpy())
    elif dtype == nw.Datetime and dtype.time_zone:
        zone = zone or (dtype.time_zone if "/" in dtype.time_zone else "UTC")
        clock = present.dt.convert_time_zone(zone).dt.replace_time_zone(None)
        cells = Cells("date", _days(clock.to_numpy()), zone=zone)
    elif dtype == nw.Datetime:
        cells = Cells("date", _days(present.to_numpy()))
    elif dtype == nw.Duration:
        cells = Cells("duration", present.to_numpy() / np.timedelta64(1, "s"))
    elif dtype in (nw.Categorical, nw.Enum):
        cells = _categories(present)
    else:
        cells = _objects(name, present.to_list(), zone)
    if not missing.any():
        return cells
    values = np.full(len(missing), np.nan, np.result_type(cells.values, np.float32))
    values[~missing] = cells.values
    return cells._replace(values=values)


def as_dates(cells: Cells, zone: str | None = None) -> Cells:
    """Text as dates if all of it is in ISO 8601, as `read_csv` leaves dates; else as it is."""
    if cells.kind != "text" or not all(map(_ISO_DATE.fullmatch, cells.levels)):
        return cells
    try:
        dates = _dates([dt.datetime.fromisoformat(level) for level in cells.levels], zone)
    except ValueError:
        return cells
    return dates._replace(values=look_up(dates.values, cells.values))


def as_text(values: Sequence[Any], kind: str = "text") -> Cells:
    """Any values as levels, in sorted order. Blank text is a missing cell."""
    names = {value: _level(value) for value in set(values)}
    levels = tuple(sorted({name for name in names.values() if name.strip()}))
    index = {level: at for at, level in enumerate(levels)}
    codes = {value: index.get(name, np.nan) for value, name in names.items()}
    found = np.fromiter(map(codes.__getitem__, values), float, len(values))
    return Cells(kind if levels else "empty", found, levels)


def recode(cells: Cells, levels: Sequence[str | None]) -> np.ndarray:
    """Each cell's index in other `levels`, or NaN. Among those, `None` takes the missing cells."""
    index = {level: at for at, level in enumerate(levels)}
    table = [index.get(level, np.nan) for level in cells.levels]
    return look_up(table, cells.values, index.get(None, np.nan))


def look_up(table: Any, codes: np.ndarray, missing: float = np.nan) -> np.ndarray:
    """`table[codes]`, for codes in floating point."""
    return np.append(table, missing)[np.nan_to_num(codes, nan=-1).astype(int)]


def _categories(series: Any) -> Cells:
    values = series.to_list()
    cells = as_text(values, "text" if isinstance(values[0], str) else "category")
    if not nw.is_ordered_categorical(series):
        return cells
    declared = getattr(series.dtype, "categories", None) or series.cat.get_categories().to_list()
    levels = tuple(map(_level, declared))
    return Cells("ordered", recode(cells, levels), levels)


def _objects(name: str, values: list[Any], zone: str | None) -> Cells:
    types = set(map(type, values))

    def all_are(*kinds: Any) -> bool:
        return all(issubclass(kind, kinds) for kind in types)

    if all_are(dt.timedelta):
        return Cells("duration", np.array([value.total_seconds() for value in values]))
    if all_are(*_NUMBERS):
        return Cells("number", np.array(values, float))
    if all_are(dt.date):
        return _dates(values, zone)
    if all(hasattr(kind, "start_time") for kind in types):  # The periods of pandas.
        return _dates([value.start_time for value in values], zone)
    if all_are(dt.time):
        return Cells(
            "duration", np.array([3600.0 * t.hour + 60 * t.minute + t.second for t in values])
        )
    odd = [kind for kind in types if kind.__hash__ is None or issubclass(kind, complex | tuple)]
    if odd:
        raise TypeError(
            f"column {name!r} holds a {odd[0].__name__}; expected numbers, text, categories, "
            "dates or durations. Convert it, or drop it."
        )
    return as_text(values)


def _dates(values: list[Any], zone: str | None) -> Cells:
    if not any(getattr(value, "tzinfo", None) for value in values):
        return Cells("date", _days(values))
    clock = zoneinfo.ZoneInfo(zone) if zone and zone != "UTC" else dt.UTC
    moved = [
        value.astimezone(clock).replace(tzinfo=None) if getattr(value, "tzinfo", None) else value
        for value in values
    ]
    return Cells("date", _days(moved), zone=zone or "UTC")


def _days(dates: Any) -> np.ndarray:
    return np.asarray(dates, "datetime64[us]").astype(np.int64) / 86_400e6


def _level(value: Any) -> str:
    # A gap turns a column of integers into floats, and 3.0 is still level 3.
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else str(int(value) if value.is_integer() else value)
    return str(value)
