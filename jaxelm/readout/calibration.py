"""Probabilities for a classifier that was fitted by least squares."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.linalg.products import epsilon, nonzero
from jaxelm.runtime.stages import compiled

# Newton's method finds the sharpness, `1 / T`, in at most this many steps. Each at most doubles or
# halves it, so they can cross its whole range twice.
_MOST_STEPS = 40
# A class of no weight gets a logit this far below zero, where its probability is about 1e-13.
_ABSENT = 30
# The range of the sharpness.
_FLATTEST, _SHARPEST = 1e-2, 1e4


@compiled()
def calibrate(readout: tuple[Array, Array], *arguments: Any) -> tuple[Array, Array]:
    """The `temperature`, and an intercept that gives no probability to a class of no weight."""
    # Targets that are all zero are fitted exactly.
    present = (readout[0] != 0).any(axis=0) | (readout[1] != 0)
    present |= ~present.any()
    scale = temperature(*arguments, present=present)
    return scale, jnp.where(present, readout[1], -_ABSENT * jnp.maximum(scale, 1))


@compiled()
def temperature(
    scores: Array,
    targets: Array,
    weights: Array,
    freedom: Array | None,
    count: Array,
    present: Array | None = None,
) -> Array:
    """The `T` for which `softmax(scores / T)` has the least log loss on rows not yet seen.

    The training scores flatter the model, so each residual is first enlarged as leaving its row
    out would enlarge it at the mean leverage. The labels are smoothed by one observation in
    `count` (Platt, 1999), which keeps `T` above zero when no row is misclassified.

    Args:
        scores: `(rows, classes)` outputs on the training rows, or on a sample of them.
        targets: their 0/1 targets.
        weights: their weights.
        freedom: the fit's effective number of coefficients; `None` enlarges nothing.
        count: the number of observations.
        present: the classes that take part; `None` for all.
    """
    counted = (jnp.ones(scores.shape[1], bool) if present is None else present)[None]
    classes = counted.sum(dtype=scores.dtype)
    # Rounded, because the freedom has no derivative.
    leverage = 0 if freedom is None else (1 + freedom.mean().round()) / count
    held_out = targets + (scores - targets) / jnp.maximum(1 - leverage, 1e-2)
    held_out = jnp.where(weights[:, None] > 0, held_out, 0)
    shares, smoothing = weights / weights.sum(), classes / (count + classes)
    wanted = (shares[:, None] * held_out * ((1 - smoothing) * targets + smoothing / classes)).sum()

    def slope(sharpness: Array) -> Array:
        expected = (jax.nn.softmax(sharpness * held_out, axis=1, where=counted) * held_out).sum(
            axis=1
        )
        return (shares * expected).sum() - wanted

    def slope_and_curvature(sharpness: Array) -> tuple[Array, Array]:
        value, curvature = jax.jvp(slope, (sharpness,), (jnp.ones_like(sharpness),))
        return value, lax.stop_gradient(nonzero(jnp.maximum(curvature, 0)))

    def advance(state: tuple[int, Array, Array]) -> tuple[int, Array, Array]:
        steps, now, _ = state
        value, curvature = lax.stop_gradient(slope_and_curvature(now))
        proposal = jnp.clip(now - value / curvature, now / 2, now * 2)
        return steps + 1, jnp.clip(proposal, _FLATTEST, _SHARPEST), now

    def moving(state: tuple[int, Array, Array]) -> Array:
        steps, now, before = state
        return (steps < _MOST_STEPS) & (jnp.abs(now - before) > settled * now)

    settled, start = epsilon(scores) ** 0.5, jnp.asarray(4, scores.dtype)
    _, sharpness, _ = lax.while_loop(moving, advance, (0, start, 0 * start))
    # A last Newton step of length zero carries the implicit derivative.
    inside = (sharpness > _FLATTEST) & (sharpness < _SHARPEST)
    value, curvature = slope_and_curvature(sharpness)
    return 1 / (sharpness - jnp.where(inside, value - lax.stop_gradient(value), 0) / curvature)
