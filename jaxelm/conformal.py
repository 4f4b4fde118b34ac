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
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxelm.core import checks
from jaxelm.core.data import Inputs, Rows, as_data
from jaxelm.core.trees import all_finite, cast, float_type, nan_unless
from jaxelm.core.typing import Table
from jaxelm.geometry.distances import squared_distances
from jaxelm.geometry.scaling import Scaler, fit_scaler
from jaxelm.linalg.products import epsilon, identity, matmul, nonzero, safe_sqrt, sum_of_squares
from jaxelm.model import Model, check_model, encoded, map_inputs, predict
from jaxelm.runtime.chunks import chunk_rows, map_chunks, take_rows
from jaxelm.runtime.padding import COARSE, pad_rows
from jaxelm.runtime.placement import readable
from jaxelm.runtime.stages import compiled, staged

# Adaptive intervals need this many held-out rows. The caps on the rows that choose the metric, and
# on those that calibrate, bound work that grows with their square. All three are round figures.
_LEAST_ROWS, _MOST_CHOOSING, _MOST_CALIBRATING = 20, 512, 2048
# How many rows the overall mean error is worth in a local one. It is small, so that it decides only
# where no held-out row is near. Neither it nor the next has any part in the guarantee.
_PRIOR_ROWS = 0.05
# The kernel's width for a single held-out row, in standard deviations of the inputs.
_BANDWIDTH = 0.7


class _Neighbours(NamedTuple):
    """The rows that calibrate one output.

    Attributes:
        scaler: standardises the inputs and the prediction beside them.
        log_widths: the kernel's width along each of those.
        points: the rows, standardised.
        errors: their absolute errors.
        weights: ones, and zeros for padding.
        sums: each row's kernel sums over the others, of their errors and of their weights.
    """

    scaler: Scaler
    log_widths: Array
    points: Array
    errors: Array
    weights: Array
    sums: Any = None

    def kernel(self, z: Array) -> Array:
        """`(len(z), rows)`: how much each row counts in the local error at standardised `z`."""
        nearness = jnp.exp(-squared_distances(z, self.points, self.log_widths, exact=True) / 2)
        return (nearness + _PRIOR_ROWS / self.weights.sum()) * self.weights[None]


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
    fitted = readable(predict(model, data.x))
    errors = abs(fitted - data.y.astype(fitted.dtype))
    if checks.flag("adaptive", adaptive) and len(errors) >= _LEAST_ROWS:
        neighbours = _find_neighbours(*_split((data.x, fitted, errors)))
        radius = Partial(_local_radius, neighbours, coverage)
    else:
        radius = _one_radius(*pad_rows(errors, np.ones(len(errors), bool), COARSE), coverage)
    return map_inputs(_bounds, (model, radius), model.basis, x)


def _bounds(shared: tuple[Model, Any], x: Inputs) -> tuple[Array, Array]:
    """The bounds, from a radius that is one for each output, or a function of the rows."""
    model, radius = shared
    center = predict(model, x)
    radius = radius(x, center) if callable(radius) else radius
    return center - radius, center + radius


@compiled()
def _one_radius(errors: Array, weights: Array, coverage: Array) -> Array:
    """The radius for all rows, in the shape of one row of predictions."""
    radius = _conformal_quantile(_by_output(errors), weights, coverage)
    return nan_unless(all_finite(errors), radius).reshape(errors[:1].shape)


def _conformal_quantile(scores: Array, weights: Array, coverage: Array) -> Array:
    """The ⌈coverage · (n + 1)⌉-th smallest of each row of `scores`, none of them negative."""
    scores, count = jnp.where(weights[None], scores, jnp.inf), jnp.count_nonzero(weights)
    # The allowance keeps a whole product, such as 0.9 × 10, from being rounded up past itself.
    rank = coverage.astype(float_type(coverage)) * (count + 1)
    rank = jnp.ceil(rank * (1 - 2 * epsilon(rank))).astype(int)
    # Such floats are ordered as their bits are, so the answer can be found bit by bit, from the
    # highest. That is many times faster than sorting.
    size = jnp.finfo(scores).bits
    bits = lax.stop_gradient(scores).view(f"int{size}")

    def try_bit(found: Array, bit: Array) -> tuple[Array, None]:
        below = (bits < found + bit).sum(axis=1, keepdims=True)
        return found + bit * (below < rank), None

    powers = 2 ** np.arange(size - 2, -1, -1, dtype=bits.dtype)
    found, _ = lax.scan(try_bit, 0 * bits[:, :1], powers)
    quantile = scores.max(axis=1, where=bits <= found, initial=0)
    return nan_unless((coverage > 0) & (coverage < 1), jnp.where(rank <= count, quantile, jnp.inf))


@staged()
def _split(rows: Any) -> list[Any]:
    """Some rows that choose the metric and others that calibrate, each with their weights."""
    count, rows = len(rows[-1]), jax.tree.map(readable, rows)
    # The legacy generator's stream is the same in every NumPy.
    order = np.random.RandomState(0).permutation(count)
    # From a fifth of a few rows up to half of many choose the metric.
    choosing = min(max(count // 5, (count - 40) // 2), _MOST_CHOOSING)
    return [
        pad_rows(take_rows(rows, picks), np.ones(len(picks), np.float32), COARSE, _MOST_CALIBRATING)  # type: ignore[arg-type]
        for picks in np.split(order[: choosing + _MOST_CALIBRATING], [choosing])
    ]


@compiled()
def _find_neighbours(choosing: Any, calibrating: Any) -> _Neighbours:
    """The neighbours of each output, stacked."""

    def of_output(output: Array) -> _Neighbours:
        def own(rows: Any, weights: Array) -> Rows:
            x, fitted, errors = rows
            x = _beside(x, _by_output(fitted)[output])
            return cast(Rows(x, _by_output(errors)[output], weights), errors.dtype)

        first, (x, errors, weights) = own(*choosing), own(*calibrating)
        scaler = fit_scaler(first.x, first.weights)
        shares = _input_shares(scaler(first.x), first.targets, first.weights)
        # The bandwidth shrinks at the usual rate, for the effective number of inputs.
        bandwidth = _BANDWIDTH * weights.sum() ** (-1 / (4 + 1 / nonzero(sum_of_squares(shares))))
        log_widths = lax.stop_gradient(jnp.log(bandwidth / shares**0.5))[None]
        near = _Neighbours(scaler, log_widths, scaler(x), errors, weights)
        others = near.kernel(near.points) * (1 - identity(errors))
        return near._replace(sums=(matmul(others, errors)[None], others.sum(axis=1)[None]))

    return lax.map(of_output, jnp.arange(choosing[0][-1][0].size))


def _input_shares(z: Array, errors: Array, weights: Array) -> Array:
    """Each input's share of the metric, from how well it alone foretells the errors."""
    # The small floor keeps the logarithm of a mean error finite.
    errors = errors / nonzero(errors.max()) + 1e-6
    others = weights[None] * (1 - identity(z))

    def log_likelihood(column: Array) -> Array:
        # Of each error, if it is exponential and its mean is the kernel average of the others.
        nearness = jnp.exp(-2 * (column[:, None] - column[None]) ** 2)
        kernel = others * (nearness + 1 / weights.sum())
        means = matmul(kernel, errors) / kernel.sum(axis=1)
        return -(weights * (jnp.log(means) + errors / means)).sum()

    # A column of zeros comes first, and scores what no input tells.
    scores = lax.map(log_likelihood, jnp.pad(z.T, [(1, 0), (0, 0)]))
    # Gaussian errors are 1.7 times as telling as exponential ones. Cubes favour the best inputs.
    shares = jax.nn.softplus(1.7 * (scores[1:] - scores[0])) ** 3
    shares = jnp.where(jnp.ptp(z, axis=0) > 0, shares, 0)
    # The last is the prediction, which adds nothing to a single input.
    shares = shares.at[-1].set(0) if len(shares) == 2 else shares
    return shares / nonzero(shares.sum())


def _local_radius(neighbours: _Neighbours, coverage: Array, x: Inputs, center: Array) -> Array:
    """The adaptive radius around each prediction in `center`."""

    def of_output(both: tuple[_Neighbours, Array]) -> Array:
        near, fitted = cast(both, center.dtype)
        error_sums, weight_sums = near.sums

        def radius(z: Array) -> Array:
            kernel = near.kernel(z)
            noise = nonzero(matmul(kernel, near.errors) / kernel.sum(axis=1))[:, None]
            # A new row with the error t · noise scores t. That passes a held-out row's score,
            # error · (weight_sum + kernel) / (error_sum + kernel · t · noise), at the root of
            # kernel · t² + b · t − c.
            b, c = error_sums / noise, near.errors[None] / noise * (weight_sums + kernel)
            roots = 2 * c / nonzero(b + safe_sqrt(b**2 + 4 * kernel * c))
            return noise[:, 0] * _conformal_quantile(roots, near.weights, coverage)

        z = near.scaler(_beside(cast(x, center.dtype), fitted))
        return map_chunks(radius, z, chunk_rows(len(near.points)))

    return lax.map(of_output, (neighbours, _by_output(center))).T.reshape(center.shape)


def _by_output(values: Array) -> Array:
    """`(rows,)` or `(rows, outputs)` values as `(outputs, rows)`."""
    return jnp.atleast_2d(values.T)


def _beside(x: Inputs, fitted: Array) -> Inputs:
    """The inputs, and the prediction as one more: noise often grows with it."""
    value, remainder = x.with_remainder()
    return Inputs(jnp.c_[value, fitted], jnp.c_[remainder, 0 * fitted])  # type: ignore[index]
