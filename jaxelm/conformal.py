"""Conformal intervals (Lei, G'Sell, Rinaldo, Tibshirani and Wasserman, 2018).

An adaptive interval divides each error by a kernel average of the other errors near it. The new
row is one of those others, as in full conformal prediction (Vovk, Gammerman and Shafer, 2005), so
the same rows can estimate the noise and calibrate it, and the guarantee stays exact.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxelm.core import checks
from jaxelm.core.data import Inputs, Rows, as_data
from jaxelm.core.trees import all_finite, cast, float_type, nan_unless
from jaxelm.core.typing import Table
from jaxelm.geometry.distances import squared_distances
from jaxelm.geometry.scaling import Scaler, fit_scaler
from jaxelm.linalg.products import epsilon, identity, nonzero, safe_sqrt, sum_of_squares
from jaxelm.model import Model, check_model, encoded, map_inputs, predict
from jaxelm.runtime.chunks import chunk_rows, map_chunks, take_rows
from jaxelm.runtime.padding import COARSE, pad_rows
from jaxelm.runtime.placement import readable
from jaxelm.runtime.stages import compiled

# Adaptive intervals need this many held-out rows. The caps on the rows that choose the metric, and
# on those that calibrate, bound work that grows with their square.
_LEAST_ROWS, _MOST_CHOOSING, _MOST_CALIBRATING = 20, 512, 2048
# How many rows the overall mean error is worth in a local one.
_PRIOR_ROWS = 0.05


class _Neighbours(NamedTuple):
    """One output's calibration rows, and each one's kernel sums over the others."""

    scaler: Scaler
    log_widths: Array
    points: Array
    errors: Array
    weights: Array
    error_sums: Array
    weight_sums: Array
    unit: Array


def predict_interval(
    model: Model,
    x: Table,
    *,
    held_out: tuple[Table, Table],
    coverage: ArrayLike = 0.9,
    adaptive: bool = False,
) -> tuple[Array, Array]:
    """Conformal `(low, high)` bounds around any regression model's predictions.

    If new rows and the held-out ones come from one population, a new target lies within its bounds
    with probability at least `coverage`, on average over both. Each output has its own width.
    With fewer than `coverage / (1 − coverage)` rows to calibrate it, the width is infinite.

    Args:
        model: a regression model.
        x: the rows to predict.
        held_out: `(x, y)` that took no part in fitting or choosing the model.
        coverage: between 0 and 1. It is traced.
        adaptive: widen the intervals where the held-out errors are large, with the same guarantee.
            Otherwise, or with fewer than 20 held-out rows, all rows have one width.

    Returns:
        `(low, high)`, each in the shape of `predict(model, x)`.

    Example:
        >>> x = np.arange(9.0)
        >>> model = je.Model(je.basis.linear(x, standardize=False), jnp.ones(1), jnp.array(0.0))
        >>> print(*je.predict_interval(model, [20.0], held_out=(x, x + x % 3), coverage=0.8))
        [18.] [22.]
    """
    if check_model(model).classes is not None:
        raise ValueError("model is a classifier; expected a regression model. Use predict_proba.")
    if not isinstance(held_out, tuple | list) or len(held_out) != 2:
        raise TypeError(f"held_out is a {type(held_out).__name__}; expected a pair, (x, y).")
    data = as_data(*encoded(model, *held_out)[1:])
    model, x, _ = encoded(model, x)
    if data.output_shape != jnp.shape(model.intercept):
        raise ValueError(
            f"the held-out y has shape {data.y.shape}; expected the shape of the predictions, "
            f"{(len(data.y), *jnp.shape(model.intercept))}."
        )
    coverage = checks.positive_number("coverage", coverage)
    checks.require("coverage", coverage, lambda xp, share: share < 1, "a share below 1, like 0.9")
    fitted = predict(model, data.x)
    if checks.flag("adaptive", adaptive) and len(data.y) >= _LEAST_ROWS:
        neighbours = _calibrate(*_split((data.x, fitted, data.y)))
        return map_inputs(_adaptive_bounds, (model, neighbours, coverage), model.basis, x)
    (fitted, y), weights = pad_rows((fitted, data.y), None, COARSE)
    return map_inputs(_bounds, (model, _radius(fitted, y, weights, coverage)), model.basis, x)


@compiled()
def _radius(fitted: Array, y: Array, weights: Array | None, coverage: Array) -> Array:
    errors = jnp.abs(fitted - y.astype(fitted.dtype)).reshape(len(y), -1)
    weights = jnp.ones(len(y)) if weights is None else weights
    radius = _conformal_quantile(errors.T, weights, coverage)
    return nan_unless(all_finite(errors), radius).reshape(1, *y.shape[1:])


def _bounds(shared: tuple[Model, Array], x: Inputs) -> tuple[Array, Array]:
    model, radius = shared
    center = predict(model, x)
    return center - radius, center + radius


def _conformal_quantile(scores: Array, weights: Array, coverage: Array) -> Array:
    """The ⌈coverage · (n + 1)⌉-th smallest of each row of `scores`, none of them negative."""
    scores, count = jnp.where(weights[None] > 0, scores, jnp.inf), (weights > 0).sum()
    # The allowance keeps a whole product, such as 0.9 × 10, from being rounded up past itself.
    dtype = float_type(coverage)
    rank = coverage.astype(dtype) * (count + 1).astype(dtype)
    rank = jnp.ceil(rank * (1 - 2 * epsilon(rank))).astype(count.dtype)
    # Such floats are ordered as their bits are, and bisection is many times faster than sorting.
    size = 8 * scores.dtype.itemsize
    bits = lax.bitcast_convert_type(lax.stop_gradient(scores), jnp.dtype(f"int{size}"))

    def refine(found: Array, bit: Array) -> tuple[Array, None]:
        below = (bits < (found | bit)[:, None]).sum(axis=1, dtype=count.dtype)
        return jnp.where(below < rank, found | bit, found), None

    powers = 2 ** np.arange(size - 2, -1, -1, dtype=bits.dtype)
    found = lax.scan(refine, jnp.zeros_like(bits[:, 0]), powers)[0]
    quantile = jnp.where(bits <= found[:, None], scores, 0).max(axis=1)
    return nan_unless((coverage > 0) & (coverage < 1), jnp.where(rank <= count, quantile, jnp.inf))


def _split(rows: Any) -> list[Any]:
    """Some rows that choose the metric and others that calibrate, each with their weights."""
    count, rows = len(rows[-1]), jax.tree.map(readable, rows)
    # The legacy generator's stream is the same in every NumPy.
    order = np.random.RandomState(0).permutation(count)
    choosing = min(max(count // 5, (count - 40) // 2), _MOST_CHOOSING)
    return [
        pad_rows(take_rows(rows, picks), np.ones(len(picks), np.float32), COARSE, _MOST_CALIBRATING)  # type: ignore[arg-type]
        for picks in np.split(order[: choosing + _MOST_CALIBRATING], [choosing])
    ]


@compiled()
def _calibrate(choosing: Any, calibrating: Any) -> _Neighbours:
    """The neighbours of each output, stacked."""

    def of_output(output: Array) -> _Neighbours:
        def errors_of(rows: Any, weights: Array) -> Rows:
            x, fitted, y = rows
            fitted, y = (each.reshape(len(y), -1)[:, output] for each in (fitted, y))
            errors = jnp.abs(fitted - y.astype(fitted.dtype))
            return cast(Rows(_beside(x, fitted), errors, weights), fitted.dtype)

        first, (x, errors, weights) = errors_of(*choosing), errors_of(*calibrating)
        scaler = fit_scaler(first.x, first.weights)
        shares = _input_shares(scaler(first.x), first.targets, first.weights)
        # The bandwidth shrinks at the usual rate, for the effective number of inputs.
        bandwidth = 0.7 * weights.sum() ** (-1 / (4 + 1 / nonzero(sum_of_squares(shares))))
        log_widths = lax.stop_gradient(jnp.log(bandwidth) - jnp.log(shares) / 2)[None]
        points, unit = scaler(x), lax.stop_gradient(nonzero(errors.max()))
        kernel = _kernel(points, points, log_widths, weights) * (1 - identity(points))
        sums = (kernel * (errors / unit)[None]).sum(axis=1), kernel.sum(axis=1)
        unit = nan_unless(all_finite(sums), unit)
        return _Neighbours(scaler, log_widths, points, errors / unit, weights, *sums, unit)

    return lax.map(of_output, jnp.arange(choosing[0][-1][0].size))


def _input_shares(z: Array, errors: Array, weights: Array) -> Array:
    """Each input's share of the metric, from how well it alone foretells the errors."""
    errors = errors / nonzero(errors.max()) + 1e-6
    others = weights[None] * (1 - identity(z))

    def log_likelihood(column: Array) -> Array:
        # Of each error, if it is exponential and its mean is the kernel average of the others.
        kernel = others * (
            jnp.exp(-2 * jnp.square(column[:, None] - column[None])) + 1 / weights.sum()
        )
        means = (kernel * errors[None]).sum(axis=1) / kernel.sum(axis=1)
        return -(weights * (jnp.log(means) + errors / means)).sum()

    scores = lax.map(log_likelihood, jnp.pad(z.T, [(1, 0), (0, 0)]))
    # Gaussian errors are 1.7 times as telling as exponential ones.
    shares = jax.nn.softplus(1.7 * (scores[1:] - scores[0])) ** 3
    shares = jnp.where(jnp.ptp(z, axis=0) > 0, shares, 0)
    # The last is the prediction, which adds nothing to a single input.
    shares = shares.at[-1].set(0) if len(shares) == 2 else shares
    return shares / nonzero(shares.sum())


def _adaptive_bounds(shared: tuple[Model, _Neighbours, Array], x: Inputs) -> tuple[Array, Array]:
    model, neighbours, coverage = shared
    center = predict(model, x)

    def of_output(both: tuple[_Neighbours, Array]) -> Array:
        near, fitted = cast(both, center.dtype)

        def radius(z: Array) -> Array:
            kernel = _kernel(z, near.points, near.log_widths, near.weights)
            noise = (kernel * near.errors[None]).sum(axis=1) / kernel.sum(axis=1)
            # The new row's error r scores r / noise. That passes a held-out row's score,
            # error · (weight_sum + kernel) / (error_sum + kernel · r), at the root of a quadratic.
            product = noise[:, None] * near.errors[None] * (near.weight_sums[None] + kernel)
            sums = near.error_sums[None]
            roots = 2 * product / nonzero(sums + safe_sqrt(sums**2 + 4 * kernel * product))
            return near.unit * _conformal_quantile(roots, near.weights, coverage)

        z = near.scaler(cast(_beside(x, fitted), center.dtype))
        return map_chunks(radius, z, chunk_rows(len(near.points)))

    outputs = center.reshape(center.shape[0], model.intercept.size).T
    radii = lax.map(of_output, (neighbours, outputs)).T.reshape(center.shape)
    return center - radii, center + radii


def _kernel(z: Array, points: Array, log_widths: Array, weights: Array) -> Array:
    nearness = jnp.exp(-squared_distances(z, points, log_widths, exact=True) / 2)
    return (nearness + _PRIOR_ROWS / weights.sum()) * weights[None]


def _beside(x: Inputs, fitted: Array) -> Inputs:
    """The inputs, and the prediction as one more: noise often grows with it."""
    remainder = None if x.remainder is None else jnp.pad(x.remainder, [(0, 0), (0, 1)])
    return Inputs(jnp.hstack([x.value.astype(fitted.dtype), fitted[:, None]]), remainder)
