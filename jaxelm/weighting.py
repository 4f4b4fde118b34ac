"""Class weights, as the row weights that every fit takes."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxelm.core import checks
from jaxelm.core.data import as_targets, as_weights, valid_weights
from jaxelm.core.trees import float_type, nan_unless
from jaxelm.core.typing import Numbers
from jaxelm.linalg.products import nonzero
from jaxelm.runtime.padding import COARSE, pad_rows, trim_rows
from jaxelm.runtime.stages import compiled


def weigh_classes(
    y: Numbers,
    classes: int,
    *,
    class_weights: Numbers | str = "balanced",
    weights: Numbers | None = None,
) -> Array:
    """Turns weights for classes into weights for rows, which every fit takes as `weights`.

    Args:
        y: `(rows,)` labels `0 … classes − 1`.
        classes: the number of classes.
        class_weights: `(classes,)`, or `"balanced"`, which gives each class that has rows the same
            total weight and keeps the total over all rows.
        weights: `(rows,)` row weights, which the class weights multiply. `None` is all ones.

    Returns:
        `(rows,)` weights. Traced bad input gives NaN.

    Example:
        >>> print(np.round(je.weigh_classes([0, 0, 0, 0, 1], 2), 3))
        [0.625 0.625 0.625 0.625 2.5  ]
    """
    classes, labels = checks.size("classes", classes), checks.as_array("y", y)
    if labels.ndim != 1 or not labels.size:
        raise ValueError(f"y has shape {labels.shape}; expected (rows,) labels, with at least one.")
    if isinstance(class_weights, str):
        checks.choice("class_weights", class_weights, ["balanced"])
        factors = None
    else:
        factors = checks.as_array("class_weights", class_weights)
        factors = as_weights(factors, classes, "class_weights", per="class")
    rows = len(labels)
    labels, row_weights = as_targets(labels, rows, classes), as_weights(weights, rows)
    dtype = float_type(row_weights, factors)
    weighed = _weigh(*pad_rows(labels, row_weights, COARSE), factors, classes, dtype)
    return trim_rows(weighed, rows)


@compiled("classes", "dtype")
def _weigh(
    y: Array, weights: Array | None, factors: Array | None, classes: int, dtype: DTypeLike
) -> Array:
    weights = jnp.ones(len(y), dtype) if weights is None else weights.astype(dtype)
    hits = y[:, None] == jnp.arange(classes)[None]
    if factors is None:
        totals = jnp.where(hits, weights[:, None], 0).sum(axis=0)
        factors = totals.sum() / (totals > 0).sum(dtype=dtype) / nonzero(totals)
    valid = hits.any(axis=1).all() & valid_weights(weights) & valid_weights(factors)
    return nan_unless(valid, weights * jnp.where(hits, factors[None], 0).sum(axis=1))
