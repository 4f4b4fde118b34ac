"""Probabilities for a classifier whose scores were not fitted as such."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.linalg.products import epsilon, nonzero
from jaxelm.runtime.stages import compiled, repeat

# The range of the *sharpness*, which is one over the temperature. These are round figures, between
# which scores of 0 and 1 give anything from equal shares to certainty.
_FLATTEST, _SHARPEST = 1e-2, 1e4
# Each Newton step at most doubles or halves the sharpness, so this many can cross its range twice.
_MOST_STEPS = 40
# A class of no weight gets a logit this far below zero, where its probability is about 1e-13.
_ABSENT = 30


@compiled()
def calibrate(
    readout: tuple[Array, Array],
    scores: Array,
    targets: Array,
    weights: Array,
    freedom: Array | None,
    count: Array,
) -> tuple[Array, Array]:
    """Finds the temperature `T` for which `softmax(scores / T)` has the least log loss on new rows.

    The training scores flatter the model, so each residual is first enlarged as leaving its row
    out would enlarge it at the mean leverage. Each class gets one more observation (Platt, 1999),
    which keeps `T` above zero when no row is misclassified.

    Args:
        readout: the model's `coef` and `intercept`.
        scores: `(rows, classes)` outputs on the training rows, or on a sample of them.
        targets: their 0/1 targets.
        weights: their weights.
        freedom: the fit's effective number of coefficients; `None` enlarges nothing.
        count: the number of observations.

    Returns:
        `T`, and an intercept that gives no probability to a class of no weight.
    """
    # The targets of an absent class are all zero, and so is its readout.
    present = jnp.vstack(readout).any(axis=0)
    present |= ~present.any()
    # Rounded, because the freedom has no derivative.
    leverage = 0 if freedom is None else (1 + freedom.mean().round()) / count
    held_out = targets + (scores - targets) / jnp.maximum(1 - leverage, 1e-2)
    held_out = jnp.where(weights[:, None] > 0, held_out, 0)
    smoothed = (count * targets + 1) / (count + present.sum())

    def slope_of_loss(sharpness: Array) -> Array:
        errors = jax.nn.softmax(sharpness * held_out, where=present[None]) - smoothed
        return jnp.average((errors * held_out).sum(axis=1), weights=weights)

    def newton_step(sharpness: Array) -> Array:
        slope, curvature = jax.value_and_grad(slope_of_loss)(sharpness)
        proposal = sharpness - slope / lax.stop_gradient(nonzero(curvature.clip(0)))
        return proposal.clip(sharpness / 2, sharpness * 2).clip(_FLATTEST, _SHARPEST)

    def advance(last_two: tuple[Array, Array]) -> tuple[Array, Array]:
        return last_two[1], lax.stop_gradient(newton_step(last_two[1]))

    def is_moving(last_two: tuple[Array, Array]) -> Array:
        return abs(last_two[0] / last_two[1] - 1) > epsilon(scores) ** 0.5

    start = jnp.asarray(4, scores.dtype)
    _, sharpness = repeat(advance, (0 * start, start), is_moving, _MOST_STEPS)
    # One more step hardly moves it, and carries the implicit derivative.
    temperature = 1 / newton_step(sharpness)
    return temperature, jnp.where(present, readout[1], -_ABSENT * temperature.clip(1))
