"""A linear rule, and radial units for the exceptions to it."""

import functools
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxelm.basis.affine import Linear, linear
from jaxelm.basis.combined import concat
from jaxelm.basis.radial_units import Radial
from jaxelm.core import checks
from jaxelm.core.data import Data, Inputs, as_data, as_inputs
from jaxelm.core.stages import compiled
from jaxelm.core.status import combine
from jaxelm.core.transforms import cast, float_type
from jaxelm.linalg.products import matmul, nonzero
from jaxelm.linalg.solution import Penalty
from jaxelm.model import Model, check_model, predict, predict_proba
from jaxelm.models.pursuit import pursue
from jaxelm.readout.fitting import fit, fit_readout
from jaxelm.readout.least_squares import check_memory, check_penalty
from jaxelm.training.descent import Optimizer, annealed_adam, check_optimizer
from jaxelm.training.objective import shared_rows
from jaxelm.training.parameters import check_freeze, exception_rows, rule_parts
from jaxelm.training.softmax import ALPHA, fit_softmax
from jaxelm.training.trainer import TrainInfo, train_model

_LEARNING_RATE = 0.05
# Near even odds, a change in probability takes this many times the change in logit.
_LOGITS_PER_PROBABILITY = 4


def fit_rule(
    key: Array,
    x: Any,
    y: Any,
    *,
    units: int = 8,
    mode: str = "joint",
    alpha: Any = None,
    weights: Any = None,
    classes: int | None = None,
    optimizer: Optimizer | None = None,
    learning_rate: Any = None,
    steps: int = 500,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, TrainInfo]:
    """A linear rule plus Gaussian units for its exceptions; `rule` and `explain` read it.

    The first stage is `fit` on `basis.linear(x)`, or `fit_softmax` for a classifier. The units
    then start, one by one, where they explain most of its residuals, and are trained with a width
    for each input. Several outputs have an equal say, whatever their units.

    Args:
        key: a JAX random key.
        x: `(rows, inputs)` or `(rows,)`.
        y: `(rows,)` or `(rows, outputs)` values, or `(rows,)` labels with `classes`.
        units: the most exceptions to look for.
        mode: `"joint"` trains the rule with the units, which frees it from the exceptions' pull.
            `"staged"` keeps the first stage's rule bit for bit, whatever the optimiser.
        alpha: the penalty. `None` chooses one for the rule and one for the units, `info.alpha`,
            by generalised cross-validation; for a classifier it is 0.1.
        weights: one per row.
        classes: makes a softmax classifier over the labels `0 … classes − 1`.
        optimizer: as in `train`. `None` is Adam, at a rate that rises and then falls to zero.
        learning_rate: as in `train`, or the peak rate of that default, 0.05.
        steps: how many steps to train for. The model of least loss among them is returned.
        max_bytes: work that needs more memory than this is refused.

    Returns:
        The `Model` and a `TrainInfo`.
    """
    key, data = checks.random_key(key), as_data(x, y, weights, classes)
    units, steps = checks.size("units", units), checks.size("steps", steps, least=0)
    staged = checks.choice("mode", mode, ("joint", "staged")) == "staged"
    if optimizer is None:
        optimizer = _default_optimizer(steps)
        learning_rate = _LEARNING_RATE if learning_rate is None else learning_rate
    learning_rate = check_optimizer(optimizer, learning_rate)
    alpha = ALPHA if alpha is None and classes else alpha
    penalty = check_penalty(alpha, None, units, data.output_shape)
    (rows, columns), alpha = data.x.value.shape, penalty.alpha
    dtype = float_type(data.numbers)
    check_memory(rows, columns + units, data.output_shape, dtype, penalty, max_bytes)

    solve: Any = functools.partial(fit if classes is None else fit_softmax, max_bytes=max_bytes)
    inputs = linear(data.x, weights=weights)
    first, first_info = solve(inputs, data.x, y, alpha=alpha, weights=weights, classes=classes)
    chosen = first_info.alpha if alpha is None else None
    start, penalty = _add_exceptions(key, first, data, alpha, chosen, units=units, staged=staged)
    model, info = train_model(
        start,
        data,
        penalty,
        learning_rate,
        optimizer=optimizer,
        steps=steps,
        frozen=check_freeze(start, "rule" if staged else ()),
        keep_best=True,
        balanced=True,
    )
    return model, replace(info, status=combine(first_info.status, info.status))


def rule(model: Model) -> tuple[Array, Array]:
    """The `(slope, offset)` of a model's linear part, which is `x @ slope + offset`.

    Both are in the caller's units: `(inputs,)` and `()`, or `(inputs, outputs)` and `(outputs,)`.
    The basis must be `basis.linear`, or hold it beside others.
    """
    return _rule(_check_has_rule(model))


def explain(model: Model, x: Any) -> tuple[Array, Array]:
    """`predict(model, x)` as the sum of `(rule_part, exception_part)`."""
    return _explain(_check_has_rule(model), as_inputs(x, allow_empty=True))


@functools.cache
def _default_optimizer(steps: int) -> Optimizer:
    return functools.partial(annealed_adam, steps=steps)  # The same object compiles only once.


@compiled("units", "staged")
def _add_exceptions(
    key: Array,
    first: Model,
    data: Data,
    alpha: Array | None,
    rule_alpha: Array | None,
    units: int,
    staged: bool,
) -> tuple[Model, Penalty]:
    """The rule with units fitted in closed form to its residuals, and the penalty to train with."""
    inputs: Any = cast(first.basis, first.coef.dtype)
    x, targets, shares = shared_rows(data, first.coef.dtype)[0]
    fitted = (predict if data.classes is None else predict_proba)(first, x)
    residuals, z = targets.reshape(fitted.shape) - fitted, inputs.scaler(x)
    relative = residuals.reshape(targets.shape) / nonzero(jnp.reshape(first.scale, (1, -1)))
    rows, widths = pursue(key, z, relative, shares, units, not staged)
    radial = Radial(inputs.scaler, z[rows], jnp.log(widths)[:, None] + jnp.zeros_like(z[:1]))
    basis = concat(first.basis, radial)

    unexplained = Data(x, residuals, data.weights, None)
    change, info = fit_readout(
        radial if staged else basis, unexplained, alpha, intercept=not staged
    )
    gain = 1 if data.classes is None else _LOGITS_PER_PROBABILITY
    if staged:
        start = replace(first, basis=basis, coef=jnp.concatenate([first.coef, gain * change.coef]))
    else:
        coef = (gain * change.coef).at[: len(first.coef)].add(first.coef)
        start = replace(
            first, basis=basis, coef=coef, intercept=first.intercept + gain * change.intercept
        )
    if rule_alpha is None:
        return start, Penalty(info.alpha)
    # Residuals of pure noise choose a huge penalty, which must not shrink the rule.
    factors = jnp.ones(len(start.coef), z.dtype)
    factors = factors.at[: len(first.coef)].set(rule_alpha / nonzero(info.alpha))
    return start, Penalty(info.alpha, factors)


def _check_has_rule(model: Model) -> Model:
    if not rule_parts(check_model(model).basis):
        raise TypeError(
            f"model's basis is a {type(model.basis).__name__} with no linear part; expected "
            "basis.linear, alone or in basis.concat, as from fit_rule."
        )
    return model


@compiled()
def _rule(model: Model) -> tuple[Array, Array]:
    slopes, offset = [], model.intercept
    for part, rows in rule_parts(model.basis):
        coef = model.coef[rows]
        if isinstance(part, Linear):
            slopes.append(coef / jnp.expand_dims(part.scaler.scale, range(1, coef.ndim)))
            offset += matmul(part(jnp.zeros((1, len(coef)), coef.dtype))[0], coef)
        else:
            offset += coef[0]
    return functools.reduce(jnp.add, slopes), offset


@compiled()
def _explain(model: Model, x: Inputs) -> tuple[Array, Array]:
    of_rule = model.coef.at[exception_rows(model)].set(0)
    exceptions = replace(model, coef=model.coef - of_rule, intercept=0 * model.intercept)
    return predict(replace(model, coef=of_rule), x), predict(exceptions, x)
