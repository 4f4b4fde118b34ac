"""Standardising inputs, so that a model takes raw ones."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxelm.core.data import Inputs, valid_weights
from jaxelm.core.trees import all_finite, cast, float_type, nan_unless, record
from jaxelm.linalg.products import nonzero, safe_sqrt
from jaxelm.runtime.chunks import take_rows
from jaxelm.runtime.padding import COARSE, pad_rows
from jaxelm.runtime.stages import compiled


@record
class Scaler:
    """`z = (x − shift) / scale − offset`, per input.

    `offset` is the part of the mean that was lost in rounding `shift`. For a Unix time in float32
    that can be a minute.
    """

    shift: Array
    scale: Array
    offset: Array

    def __call__(self, x: Inputs) -> Array:
        """Standardised inputs."""
        if self.shift.ndim != 1:
            raise ValueError(
                f"this is a stack of shape {self.shift.shape[:-1]}; expected one basis or model. "
                "Use jax.vmap over the stack, or pick one with jax.tree.map."
            )
        if x.value.shape[1] != len(self.shift):
            raise ValueError(
                f"x has {x.value.shape[1]} inputs; the basis takes {len(self.shift)}. "
                f"Pass shape (rows, {len(self.shift)}), for a single row too."
            )
        return _from_origin(x, self.shift) / self.scale[None] - self.offset[None]

    def invert(self, z: Array) -> Array:
        """`(rows, inputs)` standardised points in the caller's units."""
        return (z + self.offset[..., None, :]) * self.scale[..., None, :] + self.shift[..., None, :]


def identity_scaler(inputs: int, dtype: DTypeLike) -> Scaler:
    """A scaler that changes nothing."""
    return Scaler(jnp.zeros(inputs, dtype), jnp.ones(inputs, dtype), jnp.zeros(inputs, dtype))


def fit_scaler(x: Inputs, weights: Array | None = None, standardize: bool = True) -> Scaler:
    """Weighted means and standard deviations. A constant input gets scale 1 and maps to 0."""
    return scaler_and_varying(x, weights, standardize)[0]


def scaler_and_varying(
    x: Inputs, weights: Array | None = None, standardize: bool = True
) -> tuple[Scaler, Array]:
    """`fit_scaler`'s result, and for each input whether it is nonzero in any row once scaled."""
    return _measure(*pad_rows(x, weights, COARSE), standardize)


@compiled("standardize", cold=True)
def _measure(x: Inputs, weights: Array | None, standardize: bool) -> tuple[Scaler, Array]:
    x = cast(x, float_type(x))
    shares = row_shares(x, weights)
    valid = all_finite(x) & valid_weights(shares)
    if not standardize:
        varies = ((shares[:, None] > 0) & (x.value != 0)).any(axis=0)
        return nan_unless(valid, identity_scaler(x.value.shape[1], x.value.dtype)), varies
    # Measuring from one real row makes a constant input exactly zero, and the largest distance
    # from it keeps the squares in range.
    anchor_remainder: Any
    anchor, anchor_remainder = lax.stop_gradient(take_rows(x, shares.argmax()).with_remainder())
    moved = _from_origin(x, anchor) - anchor_remainder[None]
    span = jnp.where(shares[:, None] > 0, jnp.abs(moved), 0).max(axis=0)
    span = lax.stop_gradient(nonzero(span))
    # Only rows of weight zero can reach this bound, which keeps their squares finite.
    moved = jnp.clip(moved / span[None], -1e15, 1e15)
    mean = (shares[:, None] * moved).sum(axis=0)
    variance = (shares[:, None] * jnp.square(moved - mean[None])).sum(axis=0)
    scale = nonzero(span * safe_sqrt(variance))
    mean = span * mean + anchor_remainder
    shift = lax.stop_gradient(anchor + mean)
    # The barrier stops XLA from cancelling the rounding that this measures.
    offset = (mean - (lax.optimization_barrier(shift) - anchor)) / scale
    return nan_unless(valid, Scaler(shift, scale, offset)), variance > 0


def row_shares(x: Inputs, weights: Array | None) -> Array:
    """Row weights that sum to one, in the precision of `x`. Bad weights give NaN."""
    rows, dtype = x.value.shape[0], x.value.dtype
    if weights is None:
        return jnp.full(rows, 1 / rows, dtype)
    weights = jnp.asarray(weights, dtype)
    weights = weights / lax.stop_gradient(jnp.abs(weights).max())
    return jnp.where(weights < 0, jnp.nan, weights / weights.sum())


def running_weights(weights: Array) -> Array:
    """The running totals that `draw_rows` takes. Equal weights add up without rounding."""
    return jnp.cumsum(lax.stop_gradient(weights / weights.max()))


def draw_rows(totals: Array, fractions: Any) -> Array:
    """For each fraction in (0, 1], the row at which `totals` reaches that share of its end."""
    return jnp.searchsorted(totals[:-1], fractions * totals[-1])


def _from_origin(x: Inputs, origin: Array) -> Array:
    moved = x.value - origin[None]
    return moved if x.remainder is None else moved + x.remainder
