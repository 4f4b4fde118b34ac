"""A monotone map of each input, which shortens long tails."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.core.data import Inputs
from jaxelm.core.trees import record
from jaxelm.geometry.scaling import Scaler, draw_rows, fit_scaler, running_weights
from jaxelm.linalg.products import nonzero
from jaxelm.runtime.chunks import take_rows

# The asinh curves to choose from. Each is a pair: the quantile of the input on which it is centred,
# and how far it stays straight, in typical distances from the median. They are a coarse grid, from
# nearly a logarithm to nearly a line. The first is a straight line in effect.
_CURVES = np.array([(0.5, 1e3), *((at, far) for at in (0, 0.5, 1) for far in (0.1, 0.4, 1.5, 6))])
# A curve must beat the straight line by this much log likelihood for each row, so that an input
# which is roughly normal already is left alone.
_MARGIN = 0.1
# The curves are chosen on 1,024 rows, at these fractions of the way through the data. Steps of the
# golden ratio spread evenly, and do not fall in with any period in the order of the rows.
_SAMPLE = np.arange(1, 1025) * (5**0.5 - 1) / 2 % 1


@record
class Warp(Scaler):
    """`outer(asinh((x − shift) / scale − offset))`, per input: straight, then logarithmic."""

    outer: Scaler

    def __call__(self, x: Inputs) -> Array:
        return self.outer(Inputs(jnp.arcsinh(super().__call__(x))))

    def invert(self, z: Array) -> Array:
        return super().invert(jnp.sinh(self.outer.invert(z)))


def fit_warp(x: Inputs, weights: Array) -> Warp:
    """The warp under which each input looks most normal, and has unit variance."""
    inner = _choose_curve(lax.stop_gradient(x), weights)
    return Warp(**vars(inner), outer=fit_scaler(Inputs(jnp.arcsinh(inner(x))), weights))


def _choose_curve(x: Inputs, weights: Array) -> Scaler:
    """A `Warp`'s inner part: for each input, the one under which a sample looks most normal."""
    sample = take_rows(x, draw_rows(running_weights(weights), _SAMPLE.astype(weights.dtype)))
    shift, zero = sample.value[0], jnp.zeros_like(sample.value[0])
    # The whole span stands in for a spread where the sample has none.
    lost = zero if sample.remainder is None else sample.remainder[0]
    span = nonzero(jnp.abs(Scaler(shift, zero + 1, lost)(x)).max(axis=0))
    values = jnp.sort(Scaler(shift, span, zero)(sample), axis=0)
    gaps = jnp.abs(values - values[None, len(values) // 2])
    # The typical distance from the median is the geometric mean of those that are not zero.
    typical = jnp.exp(jnp.log(nonzero(gaps)).sum(0) / nonzero((gaps > 0).sum(0).astype(gaps.dtype)))

    centers = values[np.round(_CURVES[:, 0] * (len(values) - 1)).astype(int)]
    spreads = _CURVES[:, 1:].astype(values.dtype) * typical[None]
    inner = (values[None] - centers[:, None]) / spreads[:, None]
    warped = jnp.arcsinh(inner)
    # The mean log likelihood of the sample if its warped values are normal. It includes the
    # curve's slope, 1 / (spread · hypot(1, inner)), for the change of variable.
    likelihood = -jnp.log(nonzero(warped.std(1)) * spreads) - jnp.log(jnp.hypot(1, inner)).mean(1)
    best = likelihood.at[0].add(_MARGIN).argmax(0)
    chosen = best, np.arange(len(best))
    center, spread = centers[chosen], spreads[chosen]
    return Scaler(shift, spread * span, center / spread)
