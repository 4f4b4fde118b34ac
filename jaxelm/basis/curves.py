"""Curves of single inputs, which `fit_rule` adds to its slopes."""

import jax.numpy as jnp
from jax import Array, lax

from jaxelm.basis.base import ScaledBasis
from jaxelm.core.trees import record

# Each input has this many wide sigmoids for its smooth bends, and then this many sharp ones.
BENDS, STEPS = 14, 2


@record
class Curves(ScaledBasis):
    """Sigmoids of each input in turn, less their straight lines through the training rows.

    Any sum of these features has no mean and no linear trend there, and is level beyond them.

    Attributes:
        bounds: `(2, inputs)`, the range of the standardised training rows.
        centers: `(inputs, sigmoids)`.
        sharpness: the inverses of the widths. A sigmoid that is not in use has zero.
        mean: each sigmoid's mean over the training rows.
        trend: its least-squares slope over them.
    """

    bounds: Array
    centers: Array
    sharpness: Array
    mean: Array
    trend: Array

    def expand(self, z: Array) -> Array:
        z = jnp.clip(z, self.bounds[:1], self.bounds[1:]).T
        line = self.mean[..., None] + self.trend[..., None] * z[:, None]
        return lax.collapse(sigmoids(z, self.centers, self.sharpness) - line, 0, 2).T


def sigmoids(z: Array, centers: Array, sharpness: Array) -> Array:
    """The `(inputs, sigmoids, rows)` values at `(inputs, rows)` points."""
    return jnp.tanh((z[:, None] - centers[..., None]) * sharpness[..., None])
