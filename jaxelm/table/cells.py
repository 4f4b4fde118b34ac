"""Reading one column into NumPy. Training decides its kind, and later cells are read as that."""

import datetime as dt
import decimal
import functools
import numbers
import re
import unicodedata
import warnings
import zoneinfo
from dataclasses import dataclass, replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxelm.core import checks
from jaxelm.table.text import LOOKS_LIKE, OFFSETS_ONLY, check_zone, parse, spelled_kind

# The kind of column that Python objects of these types make, and how each becomes a number.
_OBJECTS: Any = (
    ("number", numbers.Real | decimal.Decimal | np.bool_, float),
    ("duration", dt.timedelta, dt.timedelta.total_seconds),
    ("duration", dt.time, lambda time: 3600 * time.hour + 60 * time.minute + time.second),
)
# With this many cells and no level known, a mix-up is likelier than chance. It is a round figure.
_SIZEABLE_ROWS = 20
# The codes of a level, and of a gap, that training did not see.
NEW_LEVEL, NEW_GAP = -1, -2


@dataclass(frozen=True)
class Column:
    """A column of the training frame.

    Attributes:
        name: its name.
        kind: "number", "date", "duration", "text", "category" (levels that are not all text) or
            "ordered"; or "empty" or "identifier", which are left out. It is empty until read.
        levels: the names of its levels, if it has any. The level `None` is a gap.
        zone: the time zone by whose clock its dates are read, if they came with one.
        bounds: a value outside these is a placeholder, such as the date 9999-12-31.
    """

    name: str
    kind: str = ""
    levels: tuple[str | None, ...] = ()
    zone: str | None = None
    bounds: tuple[float, float] = (-1e308, 1e308)

    def __hash__(self) -> int:
        # `jit` hashes this on every call, and there may be thousands of levels.
        return hash(self.name)


def read(column: Column, series: nw.Series) -> tuple[Column, Any]:
    """The column as found in a series, and its cells. If it has a kind, they are read as that.

    Numbers, dates in days since 1970, and durations in seconds come as an array, with NaN for a
    gap. Levels come as a list of their names, with `None` for a gap.
    """
    dtype = series.dtype
    in_numpy = not column.levels and series.null_count() < len(series)
    if in_numpy and dtype == nw.Datetime:
        return _read_times(column, series)
    if in_numpy and (dtype.is_integer() or dtype.is_float() or dtype == nw.Boolean):
        cells = (series.cast(nw.Int8) if dtype == nw.Boolean else series).to_numpy()
        column = replace(column, kind="number")
    else:
        column, cells = _read_objects(column, series)
    if column.kind == "number":
        expected = "finite numbers or gaps. Drop, fill or rescale such values first"
        checks.require(f"column {column.name!r}", cells, lambda xp, a: ~xp.isinf(a), expected)
    return column, cells


def read_as(column: Column, series: nw.Series) -> np.ndarray:
    """The values of a series that takes the place of a training column."""
    found, cells = read(column, series)
    values = coded(column, cells)
    if found.kind != column.kind and any(map(level_name, cells)):
        raise TypeError(
            f"column {column.name!r} holds {found.kind}s; expected {column.kind}s, as in training. "
            "Convert it first."
        )
    if (
        column.levels
        and (values == NEW_LEVEL).sum() == len(cells) - cells.count(None) >= _SIZEABLE_ROWS
    ):
        warnings.warn(
            f"No cell of column {column.name!r} is a level that the model knows: it has "
            f"{cells[:3]}, and training had {column.levels[:3]}. Each counts as a new level.",
            stacklevel=2,
        )
    return values


def coded(column: Column, cells: Any) -> np.ndarray:
    """The cells as numbers. Levels become indices into those of the column."""
    if not column.levels:
        return cells
    index = {None: NEW_GAP} | {level_name(level): at for at, level in enumerate(column.levels)}
    return np.array([index.get(cell, NEW_LEVEL) for cell in cells], int)


def level_name(value: Any) -> str | None:
    """The name under which a value is a level, whatever type holds it. A gap has none."""
    # NaN and NaT differ from themselves. The NA of pandas refuses that comparison.
    if value is None or type(value).__name__ == "NAType" or value != value:
        return None
    if isinstance(value, float | np.floating):
        # A gap turns integers into floats, and 3.0 is still level 3. Nor does float32 rename 0.1.
        single = np.float32(value)
        value = int(value) if value.is_integer() else single if float(single) == value else value
    # A period of pandas stands for its first day.
    return unicodedata.normalize("NFC", str(getattr(value, "start_time", value)).strip()) or None


def _read_times(column: Column, series: nw.Series) -> tuple[Column, np.ndarray]:
    """Days since 1970, by the clock of the training column."""
    zone, found = column.zone, series.dtype.time_zone  # type: ignore[attr-defined]
    if column.kind:
        check_zone(column.name, found, zone)
    elif found:
        zone = found if found in zoneinfo.available_timezones() else OFFSETS_ONLY
    if found:
        series = series.dt.convert_time_zone(zone).dt.replace_time_zone(None)  # type: ignore[arg-type]
    days = (series.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "D")
    return Column(column.name, "date", zone=zone), days


def _read_objects(column: Column, series: nw.Series) -> tuple[Column, Any]:
    """Any other series, by way of the name of each cell. No cell's reading depends on another."""
    objects = series.to_list()
    for odd in set(map(type, objects)):
        if odd.__hash__ is None or issubclass(odd, complex | tuple):
            raise TypeError(
                f"column {column.name!r} holds a {odd.__name__}; expected numbers, text, "
                "categories, dates or durations. Convert it, or drop it."
            )
    # The cache tells types apart, since `True` equals 1.
    names = list(map(functools.lru_cache(None, typed=True)(level_name), objects))
    distinct: dict[Any, Any] = dict(zip(names, objects, strict=True))
    distinct.pop(None, None)

    # A column that had levels in training keeps them.
    not_text = {name for name, value in distinct.items() if not isinstance(value, str)}
    if column.kind == "text" and (strays := not_text - set(column.levels)):
        raise TypeError(
            f"column {column.name!r} holds numbers or the like, such as {min(strays)}; expected "
            "text, as in training. Convert it first, or read the file with dtype=str."
        )
    if column.levels:
        return column, names

    # In training, the type of a categorical series decides.
    as_levels = Column(column.name, "category" if not_text else "text"), names
    if not column.kind and series.dtype in (nw.Categorical, nw.Enum):
        if not nw.is_ordered_categorical(series):
            return as_levels
        order = getattr(series.dtype, "categories", None) or series.cat.get_categories()
        return Column(column.name, "ordered", tuple(map(level_name, order))), names

    # Else the cells become numbers: by their common type, or by what their text spells.
    for kind, types, convert in _OBJECTS:
        if all(isinstance(value, types) for value in distinct.values()):
            column = replace(column, kind=kind)
            table = {name: convert(value) for name, value in distinct.items()}
            break
    else:
        if not column.kind:
            column = _spelled(column.name, [*distinct], names.count(None) > series.null_count())
        if column.kind not in LOOKS_LIKE:
            return as_levels
        table = {word: parse(column.name, word, column.kind, column.zone) for word in distinct}
    return column, np.array(list(map(table.get, names)), float)


def _spelled(name: str, words: list[str], has_blanks: bool) -> Column:
    """The training column that holds these words."""
    kind = spelled_kind([*words, ""] if has_blanks else words)
    if kind == "digits":
        warnings.warn(
            f"Column {name!r} holds whole numbers as text, such as {words[0]!r}, which are taken "
            'for codes. Say so with astype("category"), or convert it with pd.to_numeric.',
            stacklevel=2,
        )
    has_offsets = re.search(r":\d\d\S* ?[-+Z]", "\n".join(words))
    return Column(name, kind, zone=OFFSETS_ONLY if has_offsets else None)
