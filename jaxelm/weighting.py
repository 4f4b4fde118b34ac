"""Class weights, as the row weights that every fit takes."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxelm.core import checks
from jaxelm.core.data import as_targets, as_weights, valid_weights
from jaxelm.core.trees import float_type, nan_unless
from jaxelm.linalg.products import nonzero
from jaxelm.runtime.padding import COARSE, pad_rows, trim_rows
from jaxelm.runtime.stages import compiled


def weigh_classes(
    y: Any, classes: int, *, class_weights: Any = "balanced", weights: Any = None
) -> Array:
    """Each row's weight times that of its class: pass the result to a fit as `weights`.

    Args:
        y: `(rows,)` labels `0 … classes − 1`.
        classes: the number of classes.
        class_weights: `(classes,)`, or `"balanced"`, which gives each class that has rows the same
            total weight and keeps the total over all rows.
        weights: `(rows,)` row weights.
    """
    classes, y = checks.size("classes", classes), checks.as_array("y", y)
    if y.ndim != 1 or not y.size:
        raise ValueError(f"y has shape {y.shape}; expected (rows,) labels, with at least one.")
    if isinstance(class_weights, str):
        checks.choice("class_weights", class_weights, ["balanced"])
        class_weights = None
    elif (class_weights := checks.non_negative("class_weights", class_weights)).shape != (classes,):
        raise ValueError(
            f"class_weights has shape {class_weights.shape}; expected one per class, ({classes},)."
        )
    elif not checks.is_traced(class_weights) and not np.any(np.asarray(class_weights)):
        raise ValueError("class_weights are all zero; expected at least one positive weight.")
    labels, weights = as_targets(y, len(y), classes), as_weights(weights, len(y))
    dtype = float_type(weights, class_weights)
    weighed = _weigh(*pad_rows(labels, weights, COARSE), class_weights, classes, dtype)
    return trim_rows(weighed, len(y))


@compiled("classes", "dtype")
def _weigh(
    y: Array, weights: Array | None, factors: Array | None, classes: int, dtype: Any
) -> Array:
    weights = jnp.ones(len(y), dtype) if weights is None else weights.astype(dtype)
    hits = y[:, None] == jnp.arange(classes)[None]
    if factors is None:
        totals = jnp.where(hits, weights[:, None], 0).sum(axis=0)
        factors = totals.sum() / (totals > 0).sum(dtype=dtype) / nonzero(totals)
    valid = hits.any(axis=1).all() & valid_weights(weights) & valid_weights(factors)
    return nan_unless(valid, weights * jnp.where(hits, factors[None], 0).sum(axis=1))
