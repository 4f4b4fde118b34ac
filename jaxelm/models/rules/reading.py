"""Reading a model as a rule and its exceptions."""

from dataclasses import field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxelm.basis.affine import Constant, Linear
from jaxelm.basis.base import STATIC, evaluate
from jaxelm.basis.combined import parts_of
from jaxelm.basis.curves import BENDS, Curves
from jaxelm.basis.radial_units import Radial
from jaxelm.core import checks
from jaxelm.core.data import Inputs, as_inputs
from jaxelm.core.trees import all_finite, nan_unless, record
from jaxelm.linalg.products import matmul, nonzero, sum_of_squares
from jaxelm.model import Model, check_model, encoded, predict
from jaxelm.models.rules.fitting import RuleInfo
from jaxelm.models.rules.problem import IGNORED
from jaxelm.models.rules.wording import class_names, describe
from jaxelm.runtime.chunks import chunk_rows, sum_chunks
from jaxelm.runtime.padding import COARSE, map_rows, pad_rows
from jaxelm.runtime.stages import compiled
from jaxelm.table.encoding import Encoder
from jaxelm.training.parameters import exception_rows

# The slope at each end of a curve is taken over this share of the range between its outer bends.
_END = 0.1


@record
class Exceptions:
    """A model's units, the most important first, and its rule. `str()` puts them in words.

    With two classes, heights and slopes are in log-odds of the second. With more classes or
    several outputs they have a last axis for those.

    Attributes:
        center: `(units, inputs)`, in the caller's units. That of an unused unit is far away.
        width: the same. One width from its centre, an exception is down to 61% of its height.
            It is infinite for an input that the exception ignores.
        height: `(units,)`, what the exception adds to the rule at its centre.
        rows: `(units,)`, how many rows of `x` lie where it is above half its height.
        active: `(units,)`, whether the unit is in use.
        unit: `(units,)`, its place among the model's units.
        slope: `(inputs,)`, the average slopes.
        offset: the rule is `x @ slope + offset`, plus its curves.
        curved: `(inputs,)`, whether the input has a curve.
        end_slopes: `(inputs, 2)`, the slope at its low and its high end, apart from any steps.
        step_at: `(inputs, 2)`, the places of its steps.
        step_height: `(inputs, 2)`, how far the rule rises there. It is zero if there is no step.
        height_error: the standard errors of `height`, if `info` was given.
        slope_error: those of `slope`.
        shares: as in `RuleInfo`, if `info` was given. So are `interaction` and `status`.
    """

    center: Array
    width: Array
    height: Array
    rows: Array
    active: Array
    unit: Array
    slope: Array
    offset: Array
    curved: Array
    end_slopes: Array
    step_at: Array
    step_height: Array
    height_error: Array | None
    slope_error: Array | None
    shares: Array | None = None
    interaction: Array | None = None
    status: Array | None = None
    encoder: Encoder | None = None
    classes: tuple[str, ...] | None = field(default=None, metadata=STATIC)

    def __str__(self) -> str:
        traced = checks.is_traced(self.height)
        return repr(self) if traced or self.center.ndim != 2 else describe(jax.device_get(self))


def rule(model: Model) -> tuple[Array, Array]:
    """Gives a model's linear part, `x @ slope + offset`, in the caller's units.

    Where `fit_rule` has given an input a curve, its slope is the average one: that of the
    least-squares line through its effect on the training rows.

    Args:
        model: its basis must be `basis.linear`, or hold it beside others. For a model of a data
            frame, `model.encoder.features` names the slopes.

    Returns:
        `(slope, offset)`, of shapes `(inputs,)` and `()`, or `(inputs, outputs)` and `(outputs,)`.

    Example:
        >>> x = np.arange(4.0)
        >>> slope, offset = je.rule(je.fit(je.basis.linear(x), x, 2 * x + 1, alpha=0)[0])
        >>> print(slope.round(2), offset.round(2))
        [2.] 1.0
    """
    return _rule(replace(_check_has_rule(model), encoder=None, labels=None))


def explain(model: Model, x: Any) -> tuple[Array, Array]:
    """Splits each prediction into what the rule says and what the exceptions add.

    Args:
        model: any model with a linear part. Curves from `fit_rule` belong to the rule.
        x: `(rows, inputs)`, `(rows,)` or a data frame.

    Returns:
        `(rule_part, exception_part)`, each in the form of `predict(model, x)`, which is their sum.

    Example:
        >>> basis = je.basis.concat(
        ...     je.basis.linear([0.0], standardize=False), je.basis.radial_at([1.0], 0.1)
        ... )
        >>> model = je.Model(basis, np.array([2.0, 5.0]), np.array(0.0))
        >>> print(*(part.round(2) for part in je.explain(model, [1.0, 3.0])))
        [2. 6.] [5. 0.]
    """
    model, x, _ = encoded(_check_has_rule(model), x)
    return map_rows(_explain, model, as_inputs(x, allow_empty=True), chunk_rows(len(model.coef)))


def exceptions(model: Model, x: Any, *, info: RuleInfo | None = None) -> Exceptions:
    """Reads a model as a rule and its exceptions, to print or to compute with.

    Args:
        model: from `fit_rule`, or another with Gaussian units beside a linear part.
        x: the rows to count. An exception's importance is its sum of squares over them.
        info: from the same `fit_rule` call. It adds the standard errors, what each part explains,
            and a warning if structure is left or the fit is flagged.

    Returns:
        An `Exceptions` record. `print` puts it in words.

    Example:
        >>> basis = je.basis.concat(
        ...     je.basis.linear([0.0], standardize=False), je.basis.radial_at([1.0], 0.1)
        ... )
        >>> model = je.Model(basis, np.array([2.0, 5.0]), np.array(0.0))
        >>> print(str(je.exceptions(model, [1.0, 3.0])).splitlines()[4])
          +5 where x0 is 1 ± 0.1 (1 row)
    """
    bare, x, _ = encoded(_check_has_rule(model), x)
    if not isinstance(info, RuleInfo | None):
        raise TypeError(f"info is a {type(info).__name__}; expected the one from fit_rule.")
    errors = info and (info.height_error, info.slope_error)
    x = as_inputs(x)
    found = _exceptions(bare, *pad_rows(x, np.ones(len(x.value), bool), COARSE), errors)
    if info:
        found = replace(found, shares=info.shares, interaction=info.interaction, status=info.status)
    return replace(found, encoder=model.encoder, classes=class_names(model))


def read_widths(units: Radial) -> Array:
    """The widths in the caller's units. They are infinite on an input that a unit ignores."""
    # Further training may have moved an ignored width, though never near the data's range.
    return jnp.where(units.log_widths > IGNORED / 2, jnp.inf, units.widths)


def _check_has_rule(model: Model) -> Model:
    if not check_model(model).basis.rule_parts():
        raise TypeError(
            f"model's basis is a {type(model.basis).__name__} with no linear part; expected "
            "basis.linear, alone or in basis.concat, as from fit_rule."
        )
    return model


@compiled(cold=True)
def _rule(model: Model) -> tuple[Any, Array]:
    slopes, offset = [], model.intercept
    for part, rows in model.basis.rule_parts():
        coef = model.coef[rows]
        if isinstance(part, Linear):
            slopes.append(coef / jnp.expand_dims(part.scaler.scale, range(1, coef.ndim)))
            offset += matmul(part(jnp.zeros((1, len(coef)), coef.dtype))[0], coef)
        elif isinstance(part, Constant):
            offset += coef[0]
    return sum(slopes), offset


def _explain(model: Model, x: Inputs) -> tuple[Array, Array]:
    of_rule = model.coef.at[exception_rows(model)].set(0)
    rest = replace(model, coef=model.coef - of_rule, intercept=0 * model.intercept)
    return predict(replace(model, coef=of_rule), x), predict(rest, x)


def _gaussian_units(model: Model) -> Radial:
    rest = [
        part for part in parts_of(model.basis) if not isinstance(part, Linear | Constant | Curves)
    ]
    match rest:
        case [Radial(kernel="gaussian", normalize=False) as units]:
            return units
    raise TypeError(
        f"beside its rule the model has {[type(part).__name__ for part in rest]}; expected one "
        "set of plain Gaussian units, as from fit_rule. explain takes any model with a rule."
    )


def _curves(model: Model, slope: Array) -> tuple[Any, Array, Any, Array]:
    """The fields of `Exceptions` from `curved` to `step_height`."""
    straight = jnp.stack([slope, slope], axis=1)
    for part, rows in model.basis.rule_parts():
        if isinstance(part, Curves):
            coef = model.coef[rows].reshape(*part.centers.shape, -1)
            low, high = part.centers[:, 0], part.centers[:, BENDS - 1]
            reach = _END * (high - low)
            # Sigmoids of no sharpness leave only their share of the trend, and no steps.
            smooth = replace(part, sharpness=part.sharpness.at[:, BENDS:].set(0))
            values = smooth.expand(jnp.stack([low, high - reach, low + reach, high]))
            rises = matmul((values[2:] - values[:2]).T.reshape(len(low), -1, 2).mT, coef)
            bends = rises / nonzero(reach * part.scaler.scale)[:, None, None]
            ends, steps = (each.reshape(straight.shape) for each in (bends, 2 * coef[:, BENDS:]))
            places = part.scaler.invert(part.centers.T[BENDS:]).T
            return coef.any(axis=(1, 2)), straight + ends, places, steps
    return np.zeros(len(slope), bool), straight, np.zeros((len(slope), 2)), 0 * straight


@compiled(cold=True)
def _exceptions(model: Model, x: Inputs, weights: Array, errors: Any) -> Exceptions:
    units, own = _gaussian_units(model), exception_rows(model)
    if errors and [part.shape for part in errors] != [model.coef[own].shape, _rule(model)[0].shape]:
        raise ValueError("info has other sizes than model; expected both from one fit_rule call.")
    height_error, slope_error = jax.tree.map(
        lambda part: part.sum(axis=-1) if model.classes == 2 else part, errors or (None, None)
    )

    def count(rows: Inputs, weights: Array) -> tuple[Array, Array]:
        values = evaluate(units, rows) * weights[:, None]
        return (values > 0.5).sum(axis=0), sum_of_squares(values, axis=0)

    rows, mass = sum_chunks(count, x, weights, chunk_rows(len(own)))
    relative = model.coef[own].reshape(len(own), -1) / nonzero(jnp.reshape(model.scale, (1, -1)))
    active = relative.any(axis=1)
    order = jnp.argsort(jnp.where(active, -mass * sum_of_squares(relative, axis=1), 1))
    model = nan_unless(all_finite(x), in_log_odds(model))
    of_units = units.centers, read_widths(units), model.coef[own], rows, active
    of_units, height_error = jax.tree.map(lambda part: part[order], (of_units, height_error))
    slope, offset = _rule(model)
    fields: Any = *of_units, order, slope, offset, *_curves(model, slope), height_error, slope_error
    return Exceptions(*fields)


def in_log_odds(model: Model) -> Model:
    """A classifier's scores; or with two classes, the log-odds of the second."""
    if model.classes is None:
        return model
    contrast: Any = np.array([-1, 1]) if model.classes == 2 else np.eye(model.classes)
    contrast = contrast / jnp.broadcast_to(model.scale, contrast.shape)
    return replace(
        model, coef=matmul(model.coef, contrast), intercept=matmul(model.intercept, contrast)
    )
