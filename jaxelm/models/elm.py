"""The extreme learning machine: random neurons and a closed-form readout."""

from dataclasses import replace
from typing import Any

from jax import Array

from jaxelm.basis.hidden_layer import Activation, random
from jaxelm.core import checks
from jaxelm.core.data import as_inputs
from jaxelm.model import Model
from jaxelm.readout.fitting import fit
from jaxelm.readout.least_squares import FitInfo
from jaxelm.table.learning import from_table


def fit_elm(
    key: Array,
    x: Any,
    y: Any,
    *,
    units: int = 512,
    alpha: Any = None,
    weights: Any = None,
    classes: int | None = None,
    activation: Activation = "tanh",
    scale: Any = 1.0,
    method: str = "auto",
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, FitInfo]:
    """An extreme learning machine on raw data: `fit(basis.random(key, x, units), x, y)`.

    `x` may be a data frame, and `y` labels of text.
    `activation` and `scale` go to `basis.random`, and the other options to `fit`.
    """
    x, y, classes, encoder, labels = from_table(x, y, weights, classes)
    x = as_inputs(x)
    basis = random(
        key, x, units, activation=activation, scale=scale, weights=weights, max_bytes=max_bytes
    )
    model, info = fit(
        basis,
        x,
        y,
        alpha=alpha,
        weights=weights,
        classes=classes,
        method=method,
        max_bytes=max_bytes,
    )
    return replace(model, encoder=encoder, labels=labels), info
