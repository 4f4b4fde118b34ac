"""A model's trainable arrays, in coordinates where one learning rate suits them all."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxelm.core import checks
from jaxelm.core.trees import cast, float_type
from jaxelm.core.typing import PyTree
from jaxelm.model import Model, check_model
from jaxelm.runtime.stages import compiled

Params = dict[str, PyTree]


def partition(
    model: Model, *, freeze: str | Iterable[str] = ()
) -> tuple[Params, Callable[[Params], Model]]:
    """Splits a model into trainable arrays and the rest, for an optimisation loop of your own.

    Centres are in standardised coordinates, widths are logarithms, and the readout is divided by
    `model.scale`. A regression model's intercept is measured from where it stands now.

    Args:
        model: the starting point.
        freeze: what to leave out, and so keep bit for bit: `"centers"`, `"widths"`, all of the
            `"basis"`, `"coef"`, `"intercept"`, or the `"rule"`, which is the intercept with the
            linear part's coefficients.

    Returns:
        `(params, rebuild)`: a dictionary of arrays, and the function from one back to a model.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> model = je.Model(je.basis.linear(x, standardize=False), np.ones(1), np.zeros(()))
        >>> params, rebuild = je.partition(model, freeze="intercept")
        >>> list(params)
        ['coef']
        >>> print(rebuild({"coef": 3 * params["coef"]}).coef)
        [3.]
    """
    frozen = check_freeze(check_model(model), freeze)
    origin = model.intercept if model.classes is None else 0.0
    params = to_params(replace(model, encoder=None), origin, frozen=frozen)
    return params, jax.tree_util.Partial(to_model, model, origin)


def check_freeze(model: Model, freeze: str | Iterable[str]) -> frozenset[str]:
    """The names of what stays fixed, with `"basis"` and `"rule"` expanded into their parts."""
    of_basis = list(model.basis.parameters())
    options = ["basis", *of_basis, "coef", "intercept"]
    options += ["rule"] if model.basis.rule_parts() else []
    names = [freeze] if isinstance(freeze, str) else freeze
    if not isinstance(names, Iterable):
        raise TypeError(f"freeze is {freeze!r}; expected a name or several, from {options}.")
    frozen = {checks.choice("freeze", name, options) for name in names}
    frozen.update(of_basis if "basis" in frozen else (), ["intercept"] if "rule" in frozen else ())
    return frozenset(frozen)


@compiled("frozen")
def to_params(model: Model, origin: Any, frozen: frozenset[str]) -> Params:
    """What is not frozen, in training coordinates. The intercept is measured from `origin`."""
    model = cast(model, float_type(model.basis, model.coef))
    coef = model.coef[exception_rows(model)] if "rule" in frozen else model.coef
    readout = {
        "coef": coef / jnp.broadcast_to(model.scale, coef.shape),
        "intercept": (model.intercept - origin) / model.scale,
    }
    params = model.basis.parameters() | readout
    return {name: value for name, value in params.items() if name not in frozen}


def to_model(model: Model, origin: Any, params: Params) -> Model:
    """The inverse of `to_params`. Whatever `params` lacks comes from `model`."""
    of_basis = {name: params.get(name, old) for name, old in model.basis.parameters().items()}
    coef, intercept = model.coef, model.intercept
    if "coef" in params:
        free = params["coef"] * jnp.broadcast_to(model.scale, params["coef"].shape)
        whole = len(free) == len(coef)
        coef = free if whole else jnp.asarray(coef, free.dtype).at[exception_rows(model)].set(free)
    if "intercept" in params:
        intercept = origin + params["intercept"] * model.scale
    return replace(
        model, basis=model.basis.with_parameters(of_basis), coef=coef, intercept=intercept
    )


def exception_rows(model: Model) -> Array:
    """The indices of the rows of `coef` that are no part of the rule."""
    free = np.ones(len(model.coef), bool)
    for _, rows in model.basis.rule_parts():
        free[rows] = False
    return jnp.asarray(np.flatnonzero(free))
