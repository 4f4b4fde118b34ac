"""Noticing what the caller's numbers lose on their way into JAX's precision."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# This many rows are looked at first. Only a column that looks suspect is then read whole.
_SAMPLE_ROWS = 64


def refuse_if_flushed(name: str, array: Any) -> None:
    """Refuses a training column so small throughout that JAX's precision would lose it."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if not isinstance(array, np.ndarray) or array.dtype.kind != "f" or dtype == array.dtype:
        return
    # Differences between rows are smaller still, and below `tiny` they are flushed to zero.
    # The factor leaves room for differences of a ten-thousandth of the values.
    least = float(jnp.finfo(dtype).tiny) * 1e4
    columns = array.reshape(len(array), -1)
    if np.abs(columns[:_SAMPLE_ROWS]).max(axis=0).min() >= least:
        return
    peaks = np.maximum(columns.max(axis=0), -columns.min(axis=0))
    if (lost := (peaks > 0) & (peaks < least)).any():
        raise ValueError(
            f"{name} reaches only {peaks[lost][0]:.3g} in column {lost.argmax()}; expected numbers "
            f"that {dtype} can tell apart. Rescale them, or turn on x64."
        )


def warn_if_rounded(name: str, array: Any, dtype: Any, parts: int = 1) -> None:
    """Warns if `parts` numbers of `dtype` cannot hold a thousandth of some column's range."""
    if not isinstance(array, np.ndarray) or not array.size:
        return
    # An integer has more digits than a float of its size.
    if array.itemsize + (array.dtype.kind in "iu") <= np.dtype(dtype).itemsize:
        return
    columns, spacing = array.reshape(len(array), -1), float(jnp.finfo(dtype).eps) ** parts

    def loses_detail(rows: np.ndarray) -> np.ndarray:
        low, high = (np.longdouble(end) for end in (rows.min(axis=0), rows.max(axis=0)))
        return spacing * np.maximum(high, -low) > 1e-3 * (high - low)

    for index in np.flatnonzero(loses_detail(columns[:: max(len(columns) // _SAMPLE_ROWS, 1)])):
        column = columns[:, index]
        if column.min() < column.max() and loses_detail(column):
            warn_of_rounding(f"{name}'s column {index}" if array.ndim > 1 else name, dtype)
            return


def warn_of_rounding(what: str, dtype: Any) -> None:
    """Warns that a column is too far from zero, beside its spread, for `dtype`."""
    warnings.warn(
        f"{what} varies too little beside its size for {np.dtype(dtype)}, which loses the detail. "
        "Subtract an origin from it, or turn on x64 and pass float64.",
        RuntimeWarning,
        stacklevel=2,
    )
