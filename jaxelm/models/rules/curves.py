"""The columns of the rule's curves: where their sigmoids lie, and where their steps move to."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.basis.curves import BENDS, STEPS, Curves, sigmoids
from jaxelm.geometry.scaling import Scaler
from jaxelm.linalg.products import matmul, sum_of_squares
from jaxelm.models.rules.objective import Fit, Problem, errors, evaluate, inverse_factor
from jaxelm.runtime.stages import compiled

# At most this many inputs get a curve, since the work grows with the square of their number.
MOST_CURVES = 16
# A step rises within a ten-thousandth of a standard deviation, and has this many rows on each side.
_STEP_SHARPNESS, _LEAST_ROWS = 1e4, 8


class Layout(NamedTuple):
    """What is settled about the curves before the search.

    Attributes:
        inputs: `(curves,)`, which inputs may get one.
        order: `(curves, rows)`, the rows sorted along each.
        centers: `(curves, BENDS)`.
        sharpness: `(curves, sigmoids)`.
        rotation: `(curves, sigmoids, sigmoids)`. It makes the bends orthogonal on the rows.
    """

    inputs: Array
    order: Array
    centers: Array
    sharpness: Array
    rotation: Array


def quantile_cells(problem: Problem, middles: np.ndarray, reach: np.ndarray) -> tuple[Array, Array]:
    """Each input's quantiles at `middles`, and the lengths that hold `reach` of the rows there."""
    low, high = np.clip([middles - reach, middles + reach], 0.002, 0.998)
    levels = np.concatenate([low, middles, high], dtype=problem.weights.dtype)
    options: Any = {"method": "inverted_cdf", "weights": problem.weights}
    found = jnp.quantile(problem.inputs, levels, axis=1, **options)
    below, centers, above = jnp.split(found.T, 3, axis=1)
    lengths = (above - below) * (reach / (high - low)).astype(levels.dtype)[None]
    # An input with few values gets cells that tell them apart.
    return centers, jnp.where(lengths > 1e-3, lengths, 0.3)


def lay_out(problem: Problem) -> Layout:
    """Puts the bends at Chebyshev's quantiles, which lie closer together in the thin tails."""
    angles = (np.arange(BENDS) + 0.5) * np.pi / BENDS
    centers, widths = quantile_cells(
        problem, (1 - np.cos(angles)) / 2, np.sin(angles) * np.pi / BENDS / 2
    )
    z = problem.inputs
    bends = _detrended(problem, z, centers, 1 / widths)[0]
    weighted, chosen = bends * problem.weights[None, None], jnp.arange(len(z))
    grams = matmul(weighted, bends.mT)
    if len(z) > MOST_CURVES:
        # The inputs whose bends best explain what a straight fit leaves.
        whitener = inverse_factor(matmul(z * problem.weights[None], z.T), jnp.ones(len(z), bool))
        white = matmul(whitener, z)
        fitted = matmul(matmul(problem.targets * problem.weights[None], white.T), white)
        scores = sum_of_squares(matmul(weighted, (problem.targets - fitted).T), axis=2)
        gains = scores / (jnp.diagonal(grams, axis1=1, axis2=2) + 1e-4 * problem.count)
        chosen = lax.top_k(gains.sum(axis=1), MOST_CURVES)[1]
    rotation = jax.vmap(jax.scipy.linalg.block_diag, (0, None))(
        jnp.linalg.eigh(jnp.nan_to_num(grams[chosen]))[1], np.eye(STEPS, dtype=z.dtype)
    )
    sharpness = jnp.pad(1 / widths[chosen], ((0, 0), (0, STEPS)), constant_values=_STEP_SHARPNESS)
    return Layout(chosen, jnp.argsort(z[chosen]), centers[chosen], sharpness, rotation)


@compiled()
def rule_columns(problem: Problem, layout: Layout, steps: Array) -> Array:
    """The constant, the inputs, and the columns of the curves."""
    centers = jnp.hstack([layout.centers, steps])
    values = _detrended(problem, problem.inputs[layout.inputs], centers, layout.sharpness)[0]
    curves = lax.collapse(matmul(layout.rotation.mT, values), 0, 2)
    return jnp.concatenate([problem.powers[: problem.plain.shape[1]], curves])


def curve_coefficients(problem: Problem, fit: Fit) -> Array:
    """The `(outputs, curves, sigmoids)` part of the readout."""
    own = fit.params.readout[:, problem.plain.shape[1] : -len(fit.used)]
    return own.reshape(-1, *fit.variances.shape)


@compiled(cold=True)
def move_steps(problem: Problem, layout: Layout, rule: Array, noise: Array, fit: Fit) -> Fit:
    """Moves each step to the best place for its height; or for a new step, if it is off."""
    left = errors(problem, evaluate(problem, rule, fit.params)[1], noise)

    def along(z: Array, order: Array, heights: Array, steps: Array, variances: Array) -> Array:
        z, weights = z[order], problem.weights[order][None]
        score, curvature = (part[:, order] * weights for part in left[1:])
        # What each step gains in deviance by passing each row.
        passing = jnp.sign(steps[:, None] - z[None]) * matmul(heights.T**2, curvature)
        passing -= matmul(heights.T, score)
        sums = jnp.cumsum(jnp.concatenate([weights, passing, score]), axis=1)[:, :-1]
        below, moved, scores = jnp.split(sums, [1, 1 + STEPS])
        # A missing step leaves a peak in the running sum of the scores.
        gains = jnp.where(
            variances[BENDS:, None] > 0, moved, jnp.square(scores).sum(0, keepdims=True)
        )
        room = jnp.minimum(below, problem.count - below) >= _LEAST_ROWS
        best = jnp.where(room & (z[1:] > z[:-1])[None], gains, -jnp.inf).argmax(axis=1)
        return (z[best] + z[best + 1]) / 2

    heights = curve_coefficients(problem, fit)[..., BENDS:].swapaxes(0, 1)
    curves = problem.inputs[layout.inputs], layout.order, heights, fit.steps, fit.variances
    return fit._replace(steps=lax.map(lambda curve: along(*curve), curves))


def as_basis(problem: Problem, layout: Layout, fit: Fit, scaler: Scaler) -> tuple[Curves, Array]:
    """The curves as a basis on all inputs, and its `(outputs, features)` coefficients."""

    def on_all_inputs(values: Array) -> Array:
        blank = jnp.zeros((len(problem.binary), *values.shape[1:]), values.dtype)
        return blank.at[layout.inputs].set(values)

    shape = jnp.hstack([layout.centers, fit.steps]), layout.sharpness * (fit.variances > 0)
    lines = _detrended(problem, problem.inputs[layout.inputs], *shape)[1:]
    coef = matmul(layout.rotation, jnp.moveaxis(curve_coefficients(problem, fit), 0, 2))
    basis = Curves(scaler, problem.bounds, *map(on_all_inputs, (*shape, *lines)))
    return basis, lax.collapse(on_all_inputs(coef), 0, 2).T


def _detrended(problem: Problem, z: Array, centers: Array, sharpness: Array) -> tuple[Array, ...]:
    """Sigmoids less their straight lines, with the means and the slopes of those lines."""
    values, z = sigmoids(z, centers, sharpness), z[:, None]
    mean, trend = (problem.total(each) / problem.count for each in (values, values * z))
    return values - mean[..., None] - trend[..., None] * z, mean, trend
