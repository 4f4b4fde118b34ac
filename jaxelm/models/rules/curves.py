"""The columns of the rule's curves: where their sigmoids lie, and where their steps move to."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.basis.curves import BENDS, STEPS, Curves, sigmoids
from jaxelm.geometry.scaling import Scaler
from jaxelm.linalg.products import matmul, sum_of_squares
from jaxelm.models.rules.objective import errors, evaluate
from jaxelm.models.rules.problem import Fit, Layout, Problem
from jaxelm.runtime.stages import compiled

# At most this many inputs get a curve, since the work grows with the square of their number.
MOST_CURVES = 16
# A step rises within a ten-thousandth of a standard deviation, and has this many rows on each side.
# Both are round figures.
_STEP_SHARPNESS, _LEAST_ROWS = 1e4, 8


def quantile_cells(
    z: Array, shares: Array, middles: np.ndarray, reach: np.ndarray
) -> tuple[Array, Array]:
    """Each input's quantiles at `middles`, and the lengths that hold `reach` of the rows there."""
    low, high = np.clip([middles - reach, middles + reach], 0.002, 0.998)
    levels = np.array([low, middles, high], z.dtype)
    found = jnp.quantile(z, levels.ravel(), axis=1, method="inverted_cdf", weights=shares)
    below, centers, above = jnp.split(found.T, 3, axis=1)
    lengths = (above - below) * (reach / (high - low)).astype(z.dtype)[None]
    # An input with few values gets cells that tell them apart.
    return centers, jnp.where(lengths > 1e-3, lengths, 0.3)


def lay_out(z: Array, targets: Array, shares: Array) -> Layout:
    """Puts the bends at Chebyshev's quantiles, which lie closer together in the thin tails."""
    half_step = np.pi / BENDS / 2
    angles = np.arange(1, 2 * BENDS, 2) * half_step
    centers, widths = quantile_cells(z, shares, np.sin(angles / 2) ** 2, np.sin(angles) * half_step)
    bends = _detrended(z, shares, centers, 1 / widths)[0]
    weighted = bends * shares[None, None]
    sizes, axes = jnp.linalg.eigh(jnp.nan_to_num(matmul(weighted, bends.mT)))
    # The curves go to the inputs whose bends explain the most.
    gains = matmul(axes.mT, matmul(weighted, targets.T)) ** 2 / (sizes[..., None] + 1e-4)
    chosen = lax.top_k(gains.sum(axis=(1, 2)), min(len(z), MOST_CURVES))[1]
    unrotated = jnp.tile(jnp.eye(BENDS + STEPS, dtype=z.dtype), (len(chosen), 1, 1))
    sharpness = jnp.pad(1 / widths, ((0, 0), (0, STEPS)), constant_values=_STEP_SHARPNESS)
    rotation = unrotated.at[:, :BENDS, :BENDS].set(axes[chosen])
    return Layout(chosen, z[chosen].argsort(), centers[chosen], sharpness[chosen], rotation)


@compiled()
def rule_columns(problem: Problem, steps: Array) -> Array:
    """The constant, the inputs, and the columns of the curves."""
    curves = matmul(problem.layout.rotation.mT, _sigmoids(problem, steps)[0])
    return jnp.vstack([problem.powers[:1], problem.inputs, lax.collapse(curves, 0, 2)])


@compiled(cold=True)
def move_steps(problem: Problem, rule: Array, noise: Array, fit: Fit) -> Fit:
    """Moves each step to the best place for its height; or for a new step, if it is off."""
    left = errors(problem, evaluate(problem, rule, fit)[1], noise)

    def along(curve: tuple[Array, ...]) -> Array:
        index, order, heights, steps, variances = curve
        z, weights = problem.inputs[index][order], problem.weights[order][None]
        score, curvature = (part[:, order] * weights for part in left[1:])
        # What each step gains in deviance by passing each row.
        passing = jnp.sign(steps[:, None] - z[None]) * matmul(heights**2, curvature)
        sums = jnp.vstack([weights, passing - matmul(heights, score), score]).cumsum(axis=1)
        below, moved, scores = jnp.split(sums[:, :-1], [1, 1 + STEPS])
        # A missing step leaves a peak in the running sum of the scores.
        gains = jnp.where(variances[BENDS:, None] > 0, moved, sum_of_squares(scores, axis=0)[None])
        room = jnp.minimum(below, problem.count - below) >= _LEAST_ROWS
        best = jnp.where(room & (z[1:] > z[:-1])[None], gains, -jnp.inf).argmax(axis=1)
        return (z[best] + z[best + 1]) / 2

    heights = fit.of_curves(fit.readout.T)[:, BENDS:]
    curves = problem.layout.inputs, problem.layout.order, heights, fit.steps, fit.variances
    return fit._replace(steps=lax.map(along, curves))


def as_basis(problem: Problem, fit: Fit, scaler: Scaler) -> tuple[Curves, Array]:
    """The curves as a basis on all inputs, and its `(outputs, features)` coefficients."""
    layout = problem.layout

    def on_all_inputs(values: Array) -> Array:
        blank = jnp.zeros_like(values, shape=problem.binary.shape + values.shape[1:])
        return blank.at[layout.inputs].set(values)

    _, mean, trend, centers = _sigmoids(problem, fit.steps)
    on = fit.variances > 0
    fields = map(on_all_inputs, (centers, on * layout.sharpness, on * mean, on * trend))
    coef = on_all_inputs(matmul(layout.rotation, fit.of_curves(fit.readout.T)))
    return Curves(scaler, problem.bounds, *fields), lax.collapse(coef, 0, 2).T


def _sigmoids(problem: Problem, steps: Array) -> tuple[Array, ...]:
    """The curves' `_detrended` sigmoids, followed by their centres."""
    layout, shares = problem.layout, problem.weights / problem.count
    centers = jnp.hstack([layout.centers, steps])
    return *_detrended(problem.inputs[layout.inputs], shares, centers, layout.sharpness), centers


def _detrended(z: Array, shares: Array, centers: Array, sharpness: Array) -> tuple[Array, ...]:
    """Sigmoids less their straight lines, with the means and the slopes of those lines."""
    values, z = sigmoids(z, centers, sharpness), z[:, None]
    mean, trend = matmul(values, shares), matmul(values * z, shares)
    return values - mean[..., None] - trend[..., None] * z, mean, trend
