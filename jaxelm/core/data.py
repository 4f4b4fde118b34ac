"""The caller's rows, checked and brought into one form."""

from dataclasses import field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxelm.core import checks
from jaxelm.core.rounding import refuse_if_flushed, warn_if_rounded
from jaxelm.core.trees import all_finite, float_type, record
from jaxelm.core.typing import Numbers, Table
from jaxelm.runtime.chunks import take_rows
from jaxelm.runtime.padding import FINE, pad_rows
from jaxelm.runtime.placement import array_module, uploaded
from jaxelm.runtime.stages import lenient


class Inputs(NamedTuple):
    """Rows of inputs, `(rows, inputs)`, and what rounding them to float32 dropped, if anything.

    A Unix time does not fit float32. A basis that centres its inputs adds the remainder back
    after centring, when there is room for it.
    """

    value: Array
    remainder: Array | None = None

    def with_remainder(self) -> "Inputs":
        """These inputs with zeros for a missing remainder, so that all have one structure."""
        if self.remainder is not None:
            return self
        return Inputs(self.value, array_module(self).zeros_like(self.value))


class Rows(NamedTuple):
    """Training rows in floating point, with `(rows, outputs)` targets and one weight per row."""

    x: Inputs
    targets: Array
    weights: Array

    @property
    def valid(self) -> Any:
        """Whether traced rows are finite and have valid weights. Concrete ones were checked."""
        return not checks.is_traced(self) or all_finite(self) & valid_weights(self.weights)

    @property
    def observations(self) -> Array:
        """The number of observations. Whole weights count as repeats, and others count once."""
        whole = (self.weights % 1 == 0).all()
        return jnp.where(whole, self.weights, self.weights > 0).sum()

    def tidied(self) -> "Rows":
        """These rows, with each of weight zero replaced by a copy of the heaviest.

        A row of weight zero could otherwise overflow a basis, and zero times infinity is NaN.
        """
        heaviest = take_rows(self[:2], self.weights.argmax())
        kept = self.weights[:, None] > 0
        x, targets = jax.tree.map(lambda a, b: jnp.where(kept, a, b[None]), self[:2], heaviest)
        return Rows(x, targets, self.weights)

    def target_moments(self) -> tuple[Array, Array]:
        """The weighted mean and standard deviation of each target. A constant's deviation is 1."""
        shares = (self.weights / self.weights.sum())[:, None]
        mean = (shares * self.targets).sum(axis=0)
        gaps = jnp.where(shares > 0, self.targets - mean[None], 0)
        # Dividing by the largest gap keeps the squares in range.
        peak = jax.lax.stop_gradient(jnp.abs(gaps).max(axis=0))
        relative = jnp.where(peak[None] > 0, gaps / jnp.where(peak > 0, peak, 1)[None], 1)
        return mean, jnp.where(peak > 0, peak, 1) * jnp.sqrt((shares * relative**2).sum(axis=0))


@record
class Data:
    """Checked `x`, `y` and `weights` on their way into compiled code, which calls `rows`."""

    x: Inputs
    y: Array
    weights: Array | None
    classes: int | None = field(metadata={"static": True})

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one row's prediction."""
        return self.y.shape[1:] if self.classes is None else (self.classes,)

    @property
    def numbers(self) -> Any:
        """The arrays that decide the working precision; labels and weights do not."""
        return (self.x, self.y if self.classes is None else None)

    def rows(self, dtype: DTypeLike) -> Rows:
        """The rows in `dtype`. Labels become 0/1 targets, and a bad label a row of NaN."""
        count, xp = self.y.shape[0], array_module(self)
        targets = xp.asarray(self.y, dtype).reshape(count, -1)
        if self.classes is not None:
            hits = targets == xp.arange(self.classes, dtype=dtype)[None]
            targets = xp.where(hits.any(axis=1, keepdims=True), hits.astype(dtype), xp.nan)
        weights = xp.ones(count, dtype) if self.weights is None else self.weights
        x = jax.tree.map(lambda part: xp.asarray(part, dtype), self.x)
        return Rows(x, targets, xp.asarray(weights, dtype))

    def padded(self, growth: int = FINE, most: int | None = None) -> "Data":
        """The data padded by `pad_rows` with rows of weight zero, so that few shapes compile."""
        (x, y), weights = pad_rows((self.x, self.y), self.weights, growth, most)
        return Data(x, y, weights, self.classes)


def valid_weights(weights: Array) -> Array:
    """Whether weights are finite, not negative and not all zero."""
    return ((weights >= 0) & (weights < jnp.inf)).all() & (weights > 0).any()


def as_inputs(x: Table, name: str = "x", *, allow_empty: bool = False) -> Inputs:
    """Checks `x`, of shape `(rows, inputs)` or `(rows,)`. `Inputs` pass through."""
    if isinstance(x, Inputs):
        return x
    array = checks.finite(name, x)
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{name} has shape {array.shape}; expected (rows, inputs), or (rows,) for one input. "
            "Reshape it."
        )
    array = array[:, None] if array.ndim == 1 else array
    if array.shape[1] == 0 or (not allow_empty and array.shape[0] == 0):
        raise ValueError(f"{name} has shape {array.shape}; expected at least one row and input.")
    if not allow_empty:
        refuse_if_flushed(name, array)
        dtype = jnp.result_type(float)
        warn_if_rounded(name, array, dtype, parts=1 if dtype == np.float64 else 2)
    return uploaded(_in_working_precision(array))


@lenient
def _in_working_precision(array: Any) -> Inputs:
    """Inputs in JAX's precision. Without x64, wider numbers become a value and a remainder."""
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    if jnp.result_type(float) == np.float64 or array.dtype.itemsize < (8 if is_float else 4):
        return Inputs(checks.to_float(array))
    value = array.astype(np.float32)
    if isinstance(array, np.ndarray):
        exact = array.astype(np.longdouble) if array.dtype.kind in "iu" else array
        return Inputs(value, (exact - value).astype(np.float32))
    # 32-bit integers on a device: both halves of the split are exact in float32.
    low = array % 256
    return Inputs(value, ((array - low).astype(np.float32) - value) + low.astype(np.float32))


def as_weights(
    weights: Any,
    rows: int,
    name: str = "weights",
    per: str = "row",
    *,
    allow_all_zero: bool = False,
) -> Any:
    """Checks one weight for each of `rows` rows, or `None`.

    For weights of other things, such as classes, `name` and `per` give the words of the errors.
    """
    if weights is None:
        return None
    weights = checks.non_negative(name, weights)
    if weights.shape != (rows,):
        raise ValueError(f"{name} has shape {weights.shape}; expected one per {per}, ({rows},).")
    if not allow_all_zero and not checks.is_traced(weights):
        with jax.ensure_compile_time_eval():
            if not weights.any():
                raise ValueError(f"{name} are all zero; expected at least one positive weight.")
    return uploaded(weights)


def as_groups(groups: Any, rows: int) -> np.ndarray | None:
    """Checks one label per row, or `None`, and numbers the labels from zero in sorted order."""
    if groups is None:
        return None
    if checks.is_traced(groups):
        raise TypeError("groups is traced; expected values. Close over it as a NumPy array.")
    groups = np.asarray(groups)
    if groups.shape != (rows,):
        raise ValueError(f"groups has shape {groups.shape}; expected one per row, ({rows},).")
    checks.require("groups", groups, lambda xp, name: name == name, "no missing name")
    return np.unique(groups, return_inverse=True)[1].astype(np.int32)


def count_groups(groups: np.ndarray) -> int:
    """How many numbered groups there are. To hold one out takes at least two."""
    if not groups.any():
        raise ValueError("groups has one label; expected two or more, to hold one out.")
    return int(groups.max()) + 1


def as_targets(
    y: Any, rows: int, classes: int | None = None, name: str = "y", beside: Any = None
) -> Any:
    """Checks `(rows,)` or `(rows, outputs)` values, or `(rows,)` labels below `classes`.

    The working precision is that of `y` and the arrays `beside` it, and a warning says if it
    cannot hold the detail of `y`.
    """
    y = checks.finite(name, y)
    if y.ndim not in (1, 2) or y.shape[0] != rows or 0 in y.shape[1:]:
        raise ValueError(
            f"{name} has shape {y.shape}; expected ({rows},) or ({rows}, outputs), "
            f"to match the {rows} rows of inputs."
        )
    if classes is None:
        warn_if_rounded(name, y, float_type(beside, y))
        # JAX would wrap a 64-bit integer around on its way to 32 bits.
        wraps = y.dtype.kind in "iu" and jax.dtypes.canonicalize_dtype(y.dtype) != y.dtype
        return checks.to_float(y) if wraps else y
    if y.ndim != 1:
        raise ValueError(f"{name} has shape {y.shape}; expected one label per row, ({rows},).")
    checks.require(
        name,
        y,
        # Against a float, since a narrow integer type would wrap `classes` around.
        lambda xp, label: (label >= 0) & (label < float(classes)) & (label % 1 == 0),
        f"integer labels 0 to {classes - 1}. np.unique({name}, return_inverse=True) makes them",
    )
    return y


def as_data(
    x: Table,
    y: Table,
    weights: Numbers | None = None,
    classes: int | None = None,
    *,
    allow_empty: bool = False,
) -> Data:
    """Checks a training set. `allow_empty` admits one with no rows, or with no weight."""
    inputs = as_inputs(x, allow_empty=allow_empty)
    rows = inputs.value.shape[0]
    classes = None if classes is None else checks.size("classes", classes)
    y = as_targets(y, rows, classes, beside=inputs)
    if not allow_empty:
        refuse_if_flushed("y", y)
    return Data(inputs, uploaded(y), as_weights(weights, rows, allow_all_zero=allow_empty), classes)
