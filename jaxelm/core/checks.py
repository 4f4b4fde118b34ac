"""Refusing misuse. Shapes are always checked, and values whenever they are concrete."""

import operator
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxelm.runtime.placement import is_plain, is_traced, readable
from jaxelm.runtime.stages import lenient

# The default limit on the memory of one fit, which callers change with `max_bytes`.
MAX_BYTES = 16 * 2**30
_OR_A_FRAME = ", or give fit_elm, fit_rbf or fit_rule a data frame"


def can_evaluate(*arguments: Any) -> bool:
    """Whether a check may run compiled code on these arguments, and look at the result."""
    return is_plain(*arguments)


def as_array(name: str, value: Any) -> Any:
    """`value` as an array of real numbers. Numbers on the host stay there, in their precision.

    There they can be checked without compiling anything.
    """
    if isinstance(value, list | tuple) and is_traced(value):
        value = jnp.asarray(value)
    if not isinstance(value, jax.Array):
        value = _host_array(name, value)
    is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    if is_key or not jnp.isdtype(value.dtype, ("bool", "integral", "real floating")):
        raise TypeError(f"{name} has dtype {value.dtype}; expected real numbers. Convert it first.")
    return readable(value) if isinstance(value, jax.Array) else value


def _has_mask(value: Any) -> bool:
    """Whether any entry is masked, even inside a list, where NumPy would drop the mask."""
    if isinstance(value, list | tuple):
        return any(map(_has_mask, value))
    return isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value)


def _host_array(name: str, value: Any) -> np.ndarray:
    """`value` as a NumPy array, refusing text, dates, masked entries and sparse matrices."""
    if value is None or hasattr(value, "toarray"):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a dense array of numbers.")
    if _has_mask(value):
        raise ValueError(f"{name} has masked entries; expected none. Drop or fill them first.")
    try:
        array = np.asarray(value)
        kinds = set(map(type, array.flat)) if array.dtype.kind == "O" else {array.dtype.type}
        if any(issubclass(kind, str | bytes | np.datetime64 | np.timedelta64) for kind in kinds):
            raise ValueError("it holds text, dates or durations")
        if array.dtype.kind == "O":
            return array.astype(float)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} is not a rectangular array of numbers: {error}. Encode text, labels and "
            f"dates as numbers, and drop or fill missing cells{_OR_A_FRAME}."
        ) from None


@lenient
def require(name: str, array: Any, holds: Callable[[Any, Any], Any], expected: str) -> None:
    """Raises, naming the first bad row, unless `holds(xp, array)` is true everywhere.

    `xp` is NumPy or `jax.numpy`, whichever avoids moving the array. A traced array passes.
    """
    if is_traced(array):
        return
    if array.ndim == 0:
        array = np.asarray(array)
    xp = jnp if isinstance(array, jax.Array) else np
    with jax.ensure_compile_time_eval():
        good = holds(xp, array)
        if good.all():
            return
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        raise ValueError(f"{name} has a bad value on some process; expected {expected}.")
    at = np.unravel_index(np.argmin(np.asarray(good)), array.shape)
    place = ", ".join(f"{axis} {i}" for axis, i in zip(("row", "column"), at, strict=False))
    found = f"has {np.asarray(array)[at]} in {place}" if place else f"is {array}"
    raise ValueError(f"{name} {found}; expected {expected}.")


def finite(name: str, value: Any) -> Any:
    """`value` as an array, with no NaN or infinity in the precision that JAX will give it."""
    array = as_array(name, value)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if isinstance(array, np.ndarray) and dtype == array.dtype and not isinstance(value, jax.Array):
        # JAX may read the caller's memory after the call has returned, and a buffer may be reused.
        array = array.copy()
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    largest = float(jnp.finfo(dtype).max)
    expected = f"finite {dtype} numbers. Drop, fill or rescale such values first"
    expected += _OR_A_FRAME if name == "x" else ""
    require(name, array, lambda xp, a: (a >= -largest) & (a <= largest), expected)
    return array


def non_negative(name: str, value: Any) -> Any:
    """`value` as a finite floating-point array of zeros or more."""
    array = to_float(finite(name, value))
    require(name, array, lambda xp, a: a >= 0, "zero or more")
    return array


def positive(name: str, value: Any) -> Any:
    """`value` as a finite floating-point array above zero, in the precision that JAX gives it."""
    array = to_float(finite(name, value))
    require(name, array, lambda xp, a: a > 0, "a positive number")
    if (dtype := jax.dtypes.canonicalize_dtype(array.dtype)) != array.dtype:
        least = float(jnp.finfo(dtype).tiny)
        require(name, array, lambda xp, a: a >= least, f"at least {least:.2g}, as {dtype} holds")
    return array


def to_float(array: Any) -> Any:
    """Integers and booleans in the default float type; floats as they are."""
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return array if is_float else array.astype(jnp.result_type(float))


def scalar(name: str, array: Any) -> Any:
    """`array`, which must be a single number."""
    if array.ndim:
        raise ValueError(
            f"{name} has shape {array.shape}; expected one number. Use jax.vmap to sweep it."
        )
    return array


def non_negative_number(name: str, value: Any) -> Any:
    """`value` as one finite number, zero or more."""
    return scalar(name, non_negative(name, value))


def positive_number(name: str, value: Any) -> Any:
    """`value` as one finite number above zero."""
    return scalar(name, positive(name, value))


def size(name: str, value: Any, least: int = 1) -> int:
    """`value` as a Python integer of at least `least`."""
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(
            f"{name} is {value!r}; expected a Python integer. Sizes fix shapes, so they cannot "
            "be traced: loop over them, or make them static."
        ) from None
    if number < least:
        raise ValueError(f"{name} is {number}; expected at least {least}.")
    return number


def flag(name: str, value: Any) -> bool:
    """`value` as a Python boolean."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r}; expected True or False, which cannot be traced.")
    return bool(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """`value`, which must be one of the names in `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, options))}.")
    return value


def random_key(key: Any) -> Any:
    """`key`, which must be a single JAX random key, typed or raw."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    typed = shape == () and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not typed and not (shape in ((1,), (2,), (4,)) and dtype == jnp.uint32):
        found = f"a {type(key).__name__}" + (f" of shape {shape}" if shape else "")
        raise TypeError(
            f"key is {found}; expected one random key, such as jax.random.key(0). "
            "Use jax.vmap for several."
        )
    return key


def memory(work: str, needed: int, max_bytes: int, alternative: str) -> None:
    """Refuses work whose estimated memory is over the caller's limit, before any is allocated."""
    if needed > max_bytes:
        raise ValueError(
            f"{work} needs about {needed / 2**30:,.3g} GiB, over the limit of "
            f"{max_bytes / 2**30:,.3g} GiB. {alternative}, or raise max_bytes."
        )
