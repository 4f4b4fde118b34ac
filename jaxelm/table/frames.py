"""Telling the tables of pandas, Polars and Arrow from arrays, and taking them apart."""

from collections.abc import Collection
from typing import Any

import narwhals.stable.v2 as nw


def is_frame(x: Any) -> bool:
    """Whether `x` is a table of one of the frame libraries."""
    return nw.dependencies.is_into_dataframe(x) or type(x).__name__ in ("RecordBatch", "LazyFrame")


def is_table(x: Any) -> bool:
    """Whether `x` is a frame or a series."""
    return is_frame(x) or nw.dependencies.is_into_series(x)


def as_columns(frame: Any, names: Collection[str] = ()) -> dict[str, nw.Series]:
    """The columns of a frame by name, which must include `names`. An index is no column.

    A series is one column, and stands for the first of the `names` whatever its own.
    """
    if not is_table(frame) or type(frame).__name__ == "LazyFrame":
        raise TypeError(
            f"frame is a {type(frame).__name__}; expected a pandas or Polars data frame, or an "
            "Arrow table. Call a lazy frame's collect() first."
        )
    if not is_frame(frame):
        series = nw.from_native(frame, series_only=True)
        return {str(min(names, default=series.name or "x")): _readable(series)}
    index = []
    if type(frame).__module__.startswith("pyarrow"):
        frame = nw.dependencies.get_pyarrow().table(frame)
        index = (frame.schema.pandas_metadata or {}).get("index_columns", [])
    # Narwhals refuses two columns of one name. Polars keeps a stored index under its Arrow name.
    columns = {
        str(series.name): _readable(series)
        for series in nw.from_native(frame, eager_only=True).iter_columns()
        if series.name not in index and not str(series.name).startswith("__index_level_")
    }
    if absent := sorted(set(names) - columns.keys()):
        raise ValueError(
            f"the frame lacks the column{'s' * (len(absent) > 1)} {', '.join(map(repr, absent))}; "
            f"expected every one used in training. It has {list(columns)[:30]}."
        )
    return columns


def check_paired(rows: Any, /, **others: Any) -> None:
    """Refuses pandas objects whose index is that of `rows` in another order."""
    for name, other in others.items() if hasattr(rows, "iloc") else ():
        reordered = hasattr(other, "iloc") and not other.index.equals(rows.index)
        if reordered and len(other) == len(rows) and other.index.isin(rows.index).all():
            raise ValueError(
                f"{name} has the index of the rows that it goes with, but in another order; "
                f"expected the same order. Pass {name}.loc[x.index] to pair them by index, or "
                f"{name}.to_numpy() to pair them by position."
            )


def _readable(series: nw.Series) -> nw.Series:
    """The series in a form that narwhals reads rightly, which a few types are not."""
    native, arrow = series.to_native(), nw.dependencies.get_pyarrow()
    storage = str(native.type if hasattr(native, "chunks") else native.dtype)
    if storage == "category" and native.cat.categories.inferred_type == "interval":
        # Beside a gap, pandas would list the interval (0, 2] as (0.0, 2.0].
        native = native.cat.rename_categories(str)
    # Arrow itself reads these best. Before version 3, pandas gives UTC for such a local time.
    if storage.startswith(("dictionary", "timestamp")):
        native = arrow.table([native], ["cells"])[0]
    if "values=extension<pandas.interval" in storage and len(series):
        # Arrow keeps the intervals of `pd.cut` as pairs of numbers, which only pandas can name.
        native = arrow.chunked_array(
            chunk.from_arrays(chunk.indices, chunk.dictionary.to_pandas().map(str), ordered=True)
            for chunk in native.chunks
        )
    return nw.from_native(native, series_only=True)
