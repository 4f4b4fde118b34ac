"""Reading a model as a rule and its exceptions."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.basis.affine import Linear
from jaxelm.basis.base import STATIC, evaluate
from jaxelm.basis.combined import parts_of
from jaxelm.basis.radial_units import Radial
from jaxelm.core.data import Inputs, as_inputs
from jaxelm.core.trees import all_finite, nan_unless
from jaxelm.linalg.products import matmul, nonzero
from jaxelm.model import Model, check_model, encoded, predict
from jaxelm.models.rules.bumps import IGNORED
from jaxelm.models.rules.fitting import RuleInfo
from jaxelm.models.rules.wording import describe
from jaxelm.runtime.chunks import chunk_rows, sum_chunks
from jaxelm.runtime.padding import COARSE, map_rows, pad_rows
from jaxelm.runtime.stages import compiled
from jaxelm.table.encoding import Encoder
from jaxelm.training.parameters import exception_rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Exceptions:
    """A model's units, the most important first, and its rule. `str()` puts them in words.

    With two classes, heights and slopes are in log-odds of the second. With more classes or
    several outputs they have a last axis for those.

    Attributes:
        center: `(units, inputs)`, in the caller's units.
        width: the same. One width from its centre, an exception is down to 61% of its height.
            It is infinite for an input that the exception ignores.
        height: `(units,)`, what the exception adds to the rule at its centre.
        rows: `(units,)`, how many rows of `x` lie where it is above half its height.
        active: `(units,)`, whether the unit is in use.
        unit: `(units,)`, its place among the model's units.
        slope: `(inputs,)`.
        offset: the rule is `x @ slope + offset`.
        height_error: the standard errors of `height`, if `info` was given.
        slope_error: those of `slope`.
    """

    center: Array
    width: Array
    height: Array
    rows: Array
    active: Array
    unit: Array
    slope: Array
    offset: Array
    height_error: Array | None
    slope_error: Array | None
    encoder: Encoder | None = None
    classes: tuple[str, ...] | None = field(default=None, metadata=STATIC)

    def __str__(self) -> str:
        traced = isinstance(self.height, jax.core.Tracer)
        return repr(self) if traced or self.center.ndim != 2 else describe(jax.device_get(self))


def rule(model: Model) -> tuple[Array, Array]:
    """The `(slope, offset)` of a model's linear part, which is `x @ slope + offset`.

    Both are in the caller's units: `(inputs,)` and `()`, or `(inputs, outputs)` and `(outputs,)`.
    The basis must be `basis.linear`, or hold it beside others. For a model of a data frame,
    `model.encoder.features` names the slopes, and so does `print(exceptions(model, x))`.
    """
    return _rule(replace(_check_has_rule(model), encoder=None, labels=None))


def explain(model: Model, x: Any) -> tuple[Array, Array]:
    """`predict(model, x)` as the sum of `(rule_part, exception_part)`."""
    model, x, _ = encoded(_check_has_rule(model), x)
    return map_rows(_explain, model, as_inputs(x, allow_empty=True), chunk_rows(len(model.coef)))


def exceptions(model: Model, x: Any, *, info: RuleInfo | None = None) -> Exceptions:
    """The rule and its exceptions, to print or to compute with.

    Args:
        model: from `fit_rule`, or another with Gaussian units beside a linear part.
        x: the rows to count. An exception's importance is its sum of squares over them.
        info: from the same `fit_rule` call, for standard errors.
    """
    bare, x, _ = encoded(_check_has_rule(model), x)
    if not isinstance(info, RuleInfo | None):
        raise TypeError(f"info is a {type(info).__name__}; expected the one from fit_rule.")
    errors = None if info is None else (info.height_error, info.slope_error)
    if errors and sum(map(len, errors)) != len(model.coef):
        raise ValueError("info has other sizes than model; expected both from one fit_rule call.")
    found = _exceptions(bare, *pad_rows(as_inputs(x), None, COARSE), errors)
    names = model.labels or [f"class {label}" for label in range(model.classes or 0)]
    classes = tuple(map(str, names)) if model.classes else None
    return replace(found, encoder=model.encoder, classes=classes)


def _check_has_rule(model: Model) -> Model:
    if not check_model(model).basis.rule_parts():
        raise TypeError(
            f"model's basis is a {type(model.basis).__name__} with no linear part; expected "
            "basis.linear, alone or in basis.concat, as from fit_rule."
        )
    return model


@compiled(cold=True)
def _rule(model: Model) -> tuple[Array, Array]:
    slopes, offset = [], model.intercept
    for part, rows in model.basis.rule_parts():
        coef = model.coef[rows]
        if isinstance(part, Linear):
            slopes.append(coef / jnp.expand_dims(part.scaler.scale, range(1, coef.ndim)))
            offset += matmul(part(jnp.zeros((1, len(coef)), coef.dtype))[0], coef)
        else:
            offset += coef[0]
    return functools.reduce(jnp.add, slopes), offset


def _explain(model: Model, x: Inputs) -> tuple[Array, Array]:
    of_rule = model.coef.at[exception_rows(model)].set(0)
    rest = replace(model, coef=model.coef - of_rule, intercept=0 * model.intercept)
    return predict(replace(model, coef=of_rule), x), predict(rest, x)


def _gaussian_units(model: Model) -> Radial:
    ruled = [part for part, _ in model.basis.rule_parts()]
    rest = [part for part in parts_of(model.basis) if not any(part is each for each in ruled)]
    units = rest[0] if len(rest) == 1 else None
    if not isinstance(units, Radial) or units.kernel != "gaussian" or units.normalize:
        raise TypeError(
            f"beside its rule the model has {[type(part).__name__ for part in rest]}; expected one "
            "set of plain Gaussian units, as from fit_rule. explain takes any model with a rule."
        )
    return units


@compiled(cold=True)
def _exceptions(model: Model, x: Inputs, weights: Array | None, errors: Any) -> Exceptions:
    units, height = _gaussian_units(model), model.coef[exception_rows(model)]

    def tally(rows: Inputs, weights: Array) -> tuple[Array, Array]:
        values = jnp.where(weights[:, None] > 0, evaluate(units, rows), 0)
        return (values > 0.5).sum(axis=0), jnp.square(values).sum(axis=0)

    weights = jnp.ones_like(x.value[:, 0]) if weights is None else weights
    rows, mass = sum_chunks(tally, x, weights, chunk_rows(len(height)))
    relative = height.reshape(len(height), -1) / nonzero(jnp.reshape(model.scale, (1, -1)))
    active = (height.reshape(len(height), -1) != 0).any(axis=1)
    order = jnp.argsort(jnp.where(active, -mass * jnp.square(relative).sum(axis=1), 1))
    readout = height[order], *_rule(model)
    errors = (None, None) if errors is None else (errors[0][order], errors[1])
    if model.classes is not None:
        scale = jnp.asarray(model.scale, height.dtype)
        readout = jax.tree.map(lambda part: part / jnp.broadcast_to(scale, part.shape), readout)
    if model.classes == 2:
        readout = jax.tree.map(lambda part: part[..., 1] - part[..., 0], readout)
        errors = jax.tree.map(lambda part: part.sum(axis=-1), errors)
    height, slope, offset = nan_unless(all_finite(x), readout)
    # Further training may have moved an ignored width, though never near the data's range.
    width = jnp.where(units.log_widths > IGNORED / 2, jnp.inf, units.widths)
    center = units.centers[order]
    return Exceptions(
        center, width[order], height, rows[order], active[order], order, slope, offset, *errors
    )
