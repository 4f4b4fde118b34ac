"""The columns of the rule's curves: where their sigmoids lie, and where their steps move to."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.basis.curves import BENDS, STEPS, Curves, sigmoids
from jaxelm.geometry.scaling import Scaler
from jaxelm.linalg.products import matmul, sum_of_squares
from jaxelm.models.rules.objective import errors, evaluate
from jaxelm.models.rules.problem import FAR, Fit, Layout, Problem
from jaxelm.runtime.stages import compiled

# At most this many inputs get a curve, since the work grows with the square of their number.
MOST_CURVES = 16
# A step rises within a ten-thousandth of a standard deviation, and has this many rows on each side.
# Both are round figures.
_STEP_SHARPNESS, _LEAST_ROWS = 1e4, 8


def quantile_cells(z: Array, shares: Array, levels: np.ndarray) -> tuple[Array, Array]:
    """Each input's `(inputs, levels)` quantiles, and the distance from each to its neighbours."""
    centers = jnp.quantile(z, levels.astype(z.dtype), 1, method="inverted_cdf", weights=shares).T  # type: ignore[call-arg]
    spacing = jnp.abs(jnp.gradient(centers, axis=1))  # type: ignore[arg-type]
    # An input with few values gets cells that tell them apart.
    return centers, jnp.where(spacing > 1e-3, spacing, 0.15)


def lay_out(z: Array, targets: Array, shares: Array) -> tuple[Layout, Array]:
    """The layout and the first knots.

    The bends lie at Chebyshev's quantiles, which are closer together in the thin tails.
    """
    centers, spacing = quantile_cells(z, shares, (np.polynomial.chebyshev.chebpts1(BENDS) + 1) / 2)
    # A bend is as wide as the distance between its two neighbours.
    sharpness = 0.5 / spacing
    bends = _sigmoids(z, shares, centers, sharpness)[0]
    weighted = bends * shares[None, None]
    sizes, axes = jnp.linalg.eigh(jnp.nan_to_num(matmul(weighted, bends.mT)))
    # The curves go to the inputs whose bends explain the most.
    gains = matmul(axes.mT, matmul(weighted, targets.T)) ** 2 / (sizes[..., None] + 1e-4)
    chosen = lax.top_k(gains.sum(axis=(1, 2)), min(len(z), MOST_CURVES))[1]
    steps = (0, 0), (0, STEPS)
    sharpness = jnp.pad(sharpness[chosen], steps, constant_values=_STEP_SHARPNESS)
    # Until a step has a place, it lies beyond every row.
    knots = jnp.pad(centers[chosen], steps, constant_values=FAR)
    return Layout(chosen, z[chosen].argsort(), sharpness, axes[chosen]), knots


@compiled()
def rule_columns(problem: Problem, knots: Array) -> Array:
    """The constant, the inputs, and the columns of the curves."""
    inputs, _, sharpness, rotation = problem.layout
    values = _sigmoids(problem.inputs[inputs], problem.weights, knots, sharpness)[0]
    curves = lax.collapse(_rotated(rotation.mT, values), 0, 2)
    return jnp.vstack([problem.powers[:1], problem.inputs, curves])


@compiled(cold=True)
def move_steps(problem: Problem, rule: Array, noise: Array, fit: Fit) -> Fit:
    """Moves each step to the best place for its height; or for a new step, if it is off."""
    left = errors(problem, evaluate(problem, rule, fit)[1], noise)

    def along(curve: tuple[Array, ...]) -> Array:
        index, order, *own = curve
        heights, knots, variances = (part[BENDS:] for part in own)
        z, weights = problem.inputs[index][order], problem.weights[order][None]
        score, curvature = (part[:, order] * weights for part in left[1:])
        # What each step gains in deviance by passing each row.
        passing = jnp.sign(knots[:, None] - z[None]) * matmul(heights**2, curvature)
        sums = jnp.vstack([weights, passing - matmul(heights, score), score]).cumsum(axis=1)
        below, moved, scores = jnp.split(sums[:, :-1], [1, 1 + STEPS])
        # A missing step leaves a peak in the running sum of the scores.
        gains = jnp.where(variances[:, None] > 0, moved, sum_of_squares(scores, axis=0)[None])
        room = jnp.minimum(below, problem.count - below) >= _LEAST_ROWS
        best = jnp.where(room & (z[1:] > z[:-1])[None], gains, -jnp.inf).argmax(axis=1)
        return (z[best] + z[best + 1]) / 2

    curves = *problem.layout[:2], fit.of_curves(fit.readout.T), fit.knots, fit.variances
    return fit._replace(knots=fit.knots.at[:, BENDS:].set(lax.map(along, curves)))


def as_basis(problem: Problem, fit: Fit, scaler: Scaler) -> tuple[Curves, Array]:
    """The curves as a basis on all inputs, and its `(outputs, features)` coefficients."""
    inputs, _, sharpness, rotation = problem.layout

    def on_all_inputs(values: Array) -> Array:
        return jax.ops.segment_sum(values, inputs, len(problem.binary))

    # The search turns rotated bends off, so only a sigmoid's own coefficient shows if it is unused.
    coef = on_all_inputs(_rotated(rotation, fit.of_curves(fit.readout.T)))
    shape = on_all_inputs(fit.knots), on_all_inputs(sharpness) * coef.any(axis=2)
    lines = _sigmoids(problem.inputs, problem.weights, *shape)[1:]
    return Curves(scaler, problem.bounds, *shape, *lines), lax.collapse(coef, 0, 2).T


def _rotated(rotation: Array, values: Array) -> Array:
    return jnp.hstack([matmul(rotation, values[:, :BENDS]), values[:, BENDS:]])


def _sigmoids(z: Array, weights: Array, knots: Array, sharpness: Array) -> tuple[Array, ...]:
    return detrended(sigmoids(z, knots, sharpness), z[:, None], weights)


def detrended(values: Array, z: Array, weights: Array) -> tuple[Array, ...]:
    """Values less their straight lines in standardised `z`, and those lines' means and slopes."""
    mean, trend = (matmul(each, weights / weights.sum()) for each in (values, values * z))
    return values - mean[..., None] - trend[..., None] * z, mean, trend
