"""The encoder record, and its use on a frame."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxelm.basis.base import STATIC
from jaxelm.core import checks
from jaxelm.core.data import Inputs, as_inputs
from jaxelm.table.cells import Cells, as_columns, is_frame, is_series, repeats_a_name
from jaxelm.table.columns import LOOKED_UP, Column, Feature, compute, read_as


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Encoder:
    """What `encoder` learned about a frame. Names and levels are static, and numbers are leaves.

    Attributes:
        columns: the `name`, `kind` and `levels` of each column.
        features: the `column`, `kind` and `detail` of each encoded column. `str()` names one.
        learned: each feature's stand-in for a gap or a new level; then, for each feature that is
            looked up, its value for each level.
        digest: of the training rows and their targets, if a feature was learned from those.
        memory: a hash of each such row, and its cross-fitted features. A model keeps none.
    """

    columns: tuple[Column, ...] = field(metadata=STATIC)
    features: tuple[Feature, ...] = field(metadata=STATIC)
    learned: Inputs
    digest: str | None = field(default=None, metadata=STATIC)
    memory: bytes = field(default=b"", metadata=STATIC)

    def __repr__(self) -> str:
        return f"Encoder({len(self.columns)} columns, {len(self.features)} features)"

    def in_words(self, at: int, value: float) -> str:
        """A value of feature `at` as a reader expects it: a date as a date, a rank as its level."""
        feature, value = self.features[at], float(value)
        if feature.kind == "rank" and np.isfinite(value):
            levels = next(each.levels for each in self.columns if each.name == feature.column)
            return str(levels[np.clip(round(value), 0, len(levels) - 1)])
        if feature.kind == "date" and abs(value) < 1e6:
            return str(np.datetime64(round(value * 1440), "m")).removesuffix("T00:00")
        return f"{value:.4g}"

    @property
    def looked_up(self) -> list[int]:
        """The places of the features that have a learned value for each level."""
        return [at for at, feature in enumerate(self.features) if feature.kind in LOOKED_UP]


def encode(encoder: Encoder, frame: Any) -> np.ndarray:
    """A frame as a `(rows, features)` float array, for any basis and for use under transforms.

    Columns are matched by name, and others are ignored. A row that `encoder` was learned from is
    recognised, and gets target statistics that its own target had no part in.
    """
    if not isinstance(encoder, Encoder):
        raise TypeError(f"encoder is a {type(encoder).__name__}; expected one from table.encoder.")
    cells = read_columns(encoder, frame_columns(frame))
    array = assemble(encoder, cells)
    if isinstance(array, Inputs):
        return array.value  # type: ignore[return-value]
    if encoder.memory:
        memory = np.frombuffer(encoder.memory, memory_layout(encoder))
        hashes = hash_rows(cells)
        if np.array_equal(np.sort(hashes), memory["hash"]):
            rows, places = np.argsort(hashes, kind="stable"), np.arange(len(memory))
        else:
            # In any other frame, equal training rows cannot be told apart, nor from new ones.
            first, end = (
                memory["hash"].searchsorted(hashes),
                memory["hash"].searchsorted(hashes, "right"),
            )
            rows, places = np.flatnonzero(end == first + 1), first[end == first + 1]
        array[rows[:, None], encoder.looked_up] = memory["features"][places]
    return array


def encode_inputs(encoder: Encoder | None, x: Any) -> Any:
    """What a model's basis takes, from a frame or from an array that is encoded already."""
    if encoder is None:
        return x
    # Without names to go by, numbers are read as they were before frames had a meaning.
    unnamed = repeats_a_name(x) and not {*map(str, x.columns)} & {c.name for c in encoder.columns}
    if not unnamed and is_table(x) and (len(encoder.columns) == 1 or not is_series(x)):
        return assemble(encoder, read_columns(encoder, frame_columns(x)))
    try:
        x = as_inputs(x, allow_empty=True)
    except TypeError:
        raise TypeError(
            f"x is a {type(x).__name__}, and not of numbers; expected a data frame, as in "
            "training. For one row, pass a frame of one row."
        ) from None
    given, width = x.value.shape[1], len(encoder.features)
    if given == width:
        return x
    kinds = [feature.kind for feature in encoder.features]
    if given == len(encoder.columns) and kinds == ["number"] * given + ["missing"] * (
        width - given
    ):
        xp = np if isinstance(x.value, np.ndarray) else jnp
        return jax.tree.map(lambda part: xp.pad(part, [(0, 0), (0, width - given)]), x)
    raise ValueError(
        f"x has {given} inputs; the model takes {width}, made from a frame's "
        f"{len(encoder.columns)} columns. Pass a frame, or table.encode(model.encoder, frame)."
    )


def is_table(x: Any) -> bool:
    """Whether `x` is a frame or a series."""
    return is_frame(x) or is_series(x)


def frame_columns(frame: Any) -> dict[str, Any]:
    """The series of what must be a frame."""
    if repeats_a_name(frame):
        names = list(map(str, frame.columns))
        name = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"two columns are named {name!r}; expected distinct names. Rename one.")
    columns = as_columns(frame)
    if columns is None:
        raise TypeError(
            f"frame is a {type(frame).__name__}; expected a pandas or Polars data frame, or an "
            "Arrow table."
        )
    return columns


def read_columns(encoder: Encoder, given: dict[str, Any]) -> dict[str, Cells]:
    """The cells of the columns that the features come from."""
    names = [column.name for column in encoder.columns]
    sources = {name: name for name in names}
    if len(given) == len(names) and not given.keys() & sources.keys():
        sources = dict(zip(names, given, strict=True))
        message = f"The frame has none of the columns {names[:8]}, so it is read by position."
        warnings.warn(message, stacklevel=2)
    used = {feature.column for feature in encoder.features}
    if absent := [name for name in names if name in used and sources[name] not in given]:
        raise ValueError(
            f"the frame lacks the column{'s' * (len(absent) > 1)} {', '.join(map(repr, absent))}; "
            f"expected every one used in training. It has {list(given)[:30]}."
        )
    return {
        column.name: read_as(column, sources[column.name], given[sources[column.name]])
        for column in encoder.columns
        if column.name in used
    }


def assemble(encoder: Encoder, cells: dict[str, Cells]) -> Any:
    """The encoded array; or `Inputs`, if a transform hides the learned numbers."""
    if encoder.learned.value.ndim != 1:
        raise ValueError(
            "this is a stack; expected one model or encoder. Use jax.vmap over the stack, or pick "
            "a member with jax.tree.map."
        )
    columns = {column.name: column for column in encoder.columns}
    count, start = len(next(iter(cells.values())).values), len(encoder.features)
    array, gaps = np.empty((count, start), float_dtype(cells), order="F"), []
    for at, feature in enumerate(encoder.features):
        column, values = columns[feature.column], cells[feature.column].values
        array[:, at] = compute(feature, column, values)
        rows = np.flatnonzero(np.isnan(array[:, at]))
        slots = np.full(len(rows), at)
        if feature.kind in LOOKED_UP:
            slots = np.where(values >= 0, start + values, at).astype(int)
            start += len(column.levels)
        gaps.append((rows, np.full(len(rows), at), slots))
    rows, places, slots = map(np.concatenate, zip(*gaps, strict=True))
    if not checks.is_traced(encoder):
        value, remainder = (part[slots].astype(float) for part in jax.device_get(encoder.learned))
        array[rows, places] = value + remainder
        return np.ascontiguousarray(array)
    array[rows, places] = 0

    def filled(part: Any, learned: Any) -> Any:
        fills = lax.stop_gradient(learned)[slots]
        return (
            part
            if part is None
            else jnp.asarray(part).at[rows, places].set(fills.astype(part.dtype))
        )

    return Inputs(*map(filled, as_inputs(array, allow_empty=True), encoder.learned))


def float_dtype(cells: dict[str, Cells]) -> Any:
    """Float32 if that is what NumPy would make of the numeric columns, and else float64."""
    dtypes = {column.values.dtype for column in cells.values() if column.kind == "number"}
    joint = np.result_type(bool, *dtypes)
    # Float32 holds a date only to some minutes.
    timeless = all(column.kind not in ("date", "duration") for column in cells.values())
    return np.float32 if timeless and joint.kind == "f" and joint.itemsize <= 4 else np.float64


def hash_rows(cells: dict[str, Cells], *more: np.ndarray) -> np.ndarray:
    """64 bits for each row, whatever the order and the dtypes of the columns."""
    hashes: Any = np.uint64(0)
    for column in *(cells[name].values for name in sorted(cells)), *more:
        values = np.nan_to_num(column.astype(float), nan=np.inf, posinf=np.inf) + 0.0
        hashes = hashes ^ values.view(np.uint64)
        for _ in range(2):
            hashes = (hashes ^ hashes >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    return hashes


def memory_layout(encoder: Encoder) -> np.dtype:
    """One record of `encoder.memory`."""
    return np.dtype([("hash", "<u8"), ("features", "<f8", (len(encoder.looked_up),))])


def remember(encoder: Encoder, cells: dict[str, Cells], array: np.ndarray) -> Encoder:
    """The encoder with a memory of its training rows, which `array` holds cross-fitted."""
    hashes = hash_rows(cells)
    memory = np.empty(len(hashes), memory_layout(encoder))
    memory["hash"], memory["features"] = hashes, array[:, encoder.looked_up]
    return replace(encoder, memory=memory[np.argsort(hashes, kind="stable")].tobytes())
