"""The RBF network with good defaults: a closed-form start, then training."""

from typing import Any

import optax
from jax import Array

from jaxelm import checks
from jaxelm.basis.radial_units import radial
from jaxelm.data import Data, as_data
from jaxelm.descent import Optimizer, check_optimizer
from jaxelm.model import Model
from jaxelm.objective import Penalty
from jaxelm.readout import fit_readout
from jaxelm.trainer import TrainInfo, train_model
from jaxelm.transforms import compiled


def fit_rbf(
    key: Array,
    x: Any,
    y: Any,
    *,
    units: int | None = None,
    alpha: Any = None,
    weights: Any = None,
    classes: int | None = None,
    optimizer: Optimizer = optax.adam,
    steps: int | None = None,
    learning_rate: Any = None,
) -> tuple[Model, TrainInfo]:
    """An RBF network on raw data, with learned centres and widths."""
    data = as_data(x, y, weights, classes)
    if alpha is not None:
        alpha = checks.scalar("alpha", checks.non_negative("alpha", alpha))
    if optimizer is optax.adam and learning_rate is None:
        learning_rate = 0.03
    return _fit_rbf(
        checks.random_key(key),
        data,
        alpha,
        check_optimizer(optimizer, learning_rate),
        units=64 if units is None else checks.size("units", units),
        optimizer=optimizer,
        steps=100 if steps is None else checks.size("steps", steps, least=0),
    )


@compiled("units", "optimizer", "steps")
def _fit_rbf(
    key: Array,
    data: Data,
    alpha: Any,
    learning_rate: Any,
    units: int,
    optimizer: Optimizer,
    steps: int,
) -> tuple[Model, TrainInfo]:
    alpha = 0.01 if alpha is None else alpha
    basis = radial(key, data.x, units, width_per="input", weights=data.weights)
    return train_model(
        fit_readout(basis, data, alpha)[0],
        data,
        Penalty(alpha),
        learning_rate,
        optimizer=optimizer,
        steps=steps,
        solve_readout=data.classes is None,
    )
