"""The extreme learning machine: random neurons and a closed-form readout."""

from dataclasses import replace
from functools import partial
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxelm.basis.adaptation import adapted
from jaxelm.basis.hidden_layer import Activation, random
from jaxelm.core import checks
from jaxelm.core.data import as_inputs
from jaxelm.core.typing import Numbers, Table
from jaxelm.model import Model
from jaxelm.readout.fitting import fit
from jaxelm.readout.least_squares import FitInfo
from jaxelm.table.learning import from_table


def fit_elm(
    key: Array,
    x: Table,
    y: Table,
    *,
    units: int = 512,
    rounds: int = 0,
    alpha: Numbers | None = None,
    weights: Numbers | None = None,
    groups: Numbers | None = None,
    classes: int | None = None,
    activation: Activation = "tanh",
    scale: ArrayLike = 1.0,
    method: str = "auto",
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, FitInfo]:
    """Fits an extreme learning machine: random neurons, and a readout in closed form.

    It is `fit(basis.random(key, x, units), x, y)`, and also takes a data frame and text labels.
    With `rounds`, the neurons come from `basis.adapted`.

    Args:
        key: a JAX random key, from which the neurons are drawn.
        x: the raw inputs: an array of shape `(rows, inputs)` or `(rows,)`, or a data frame.
        y: the targets, of shape `(rows,)` or `(rows, outputs)`, or `(rows,)` labels.
        units: the number of neurons.
        rounds: how often to redraw half of the neurons to suit the targets. Three suit most
            tables, and zero gives the textbook ELM. Adapted neurons have seen `y`, so
            `info.evidence` flatters them.
        alpha: the penalty, one for all outputs or one for each. `None` chooses it by the evidence.
        weights: the rows' weights, of shape `(rows,)`. Whole numbers act as repeated rows.
        groups: one label for each row, for rows that depend on each other, such as the readings
            of one patient or a block of time. A penalty left to `None` is then chosen by five-fold
            cross-validation that keeps each group together, at the price of an SVD for each fold.
            The labels fix shapes, so they cannot be traced.
        classes: the number of classes, for the labels `0 … classes − 1`. Text labels need none.
        activation: `"tanh"`, `"relu"`, `"sigmoid"`, `"sine"`, or an elementwise function.
        scale: multiplies the neurons' weights and biases. Larger gives sharper features.
        method: how to solve, as in `ridge`.
        max_bytes: work that needs more memory than this is refused.

    Returns:
        `(model, info)`: a `Model` whose `coef` has shape `(units,)` or `(units, outputs)`, and a
        `FitInfo`. Check `info.ok`.

    Example:
        >>> x = np.linspace(0, 1, 20, dtype=np.float32)
        >>> model, info = je.fit_elm(jax.random.key(0), x, x**2, units=16)
        >>> print(info.ok, f"{je.predict(model, [0.5])[0]:.2f}")
        True 0.25
    """
    x, y, classes, encoder, labels = from_table(x, y, weights, classes, groups)
    x = as_inputs(x)
    shared: dict[str, Any] = {"weights": weights, "max_bytes": max_bytes}
    draw = partial(random, key, x)
    if checks.size("rounds", rounds, least=0):
        draw = partial(adapted, key, x, y, rounds=rounds, classes=classes, groups=groups)
    basis = draw(units, activation=activation, scale=scale, **shared)
    model, info = fit(
        basis, x, y, alpha=alpha, groups=groups, classes=classes, method=method, **shared
    )
    return replace(model, encoder=encoder, labels=labels), info
