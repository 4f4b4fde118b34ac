"""Split-conformal intervals (Lei, G'Sell, Rinaldo, Tibshirani and Wasserman, 2018)."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxelm.core import checks
from jaxelm.core.data import Inputs, as_data
from jaxelm.core.padding import COARSE, pad_rows
from jaxelm.core.stages import compiled
from jaxelm.core.transforms import all_finite, float_type, nan_unless
from jaxelm.model import Model, check_model, map_inputs, predict


def predict_interval(
    model: Model, x: Any, *, held_out: tuple[Any, Any], coverage: Any = 0.9
) -> tuple[Array, Array]:
    """Split-conformal `(low, high)` bounds around any regression model's predictions.

    If new rows and the held-out ones come from one population, a new target lies within its bounds
    with probability at least `coverage`, on average over both. Each output has its own width, the
    same for all rows. With fewer than `coverage / (1 − coverage)` held-out rows it is infinite.

    Args:
        model: a regression model.
        x: the rows to predict.
        held_out: `(x, y)` that took no part in fitting or choosing the model.
        coverage: between 0 and 1. It is traced.
    """
    if check_model(model).classes is not None:
        raise ValueError("model is a classifier; expected a regression model. Use predict_proba.")
    if not isinstance(held_out, tuple | list) or len(held_out) != 2:
        raise TypeError(f"held_out is a {type(held_out).__name__}; expected a pair, (x, y).")
    data = as_data(*held_out)
    if data.output_shape != jnp.shape(model.intercept):
        raise ValueError(
            f"the held-out y has shape {data.y.shape}; expected the shape of the predictions, "
            f"{(len(data.y), *jnp.shape(model.intercept))}."
        )
    coverage = checks.scalar("coverage", checks.positive("coverage", coverage))
    checks.require("coverage", coverage, lambda xp, share: share < 1, "a share below 1, like 0.9")
    (fitted, y), weights = pad_rows((predict(model, data.x), data.y), None, COARSE)
    return map_inputs(_bounds, (model, _radius(fitted, y, weights, coverage)), model.basis, x)


@compiled()
def _radius(fitted: Array, y: Array, weights: Array | None, coverage: Array) -> Array:
    """The conformal quantile of the misses. Rows of weight zero are padding."""
    misses, count = jnp.abs(fitted - y.astype(fitted.dtype)), len(y)
    valid = all_finite(misses) & (coverage > 0) & (coverage < 1)
    if weights is not None:
        real = jnp.expand_dims(weights > 0, range(1, y.ndim))
        misses, count = jnp.where(real, misses, jnp.inf), real.sum()  # type: ignore[assignment]
    # The allowance keeps a whole product, such as 0.9 × 10, from being rounded up past itself.
    rank = coverage.astype(float_type(coverage)) * (count + 1)
    rank = jnp.ceil(rank * (1 - 2 * jnp.finfo(rank.dtype).eps)).astype(int)
    radius = jnp.sort(misses, axis=0)[jnp.minimum(rank, count) - 1]
    return nan_unless(valid, jnp.where(rank <= count, radius, jnp.inf))


def _bounds(both: tuple[Model, Array], x: Inputs) -> tuple[Array, Array]:
    center = predict(both[0], x)
    return center - both[1][None], center + both[1][None]
