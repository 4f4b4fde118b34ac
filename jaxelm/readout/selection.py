"""The models and leave-one-out errors of many penalties, from one factorisation."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.basis.base import Basis, count_units
from jaxelm.core import checks
from jaxelm.core.data import Data, as_data
from jaxelm.core.stages import compiled
from jaxelm.core.status import Status, combine, first_failure
from jaxelm.core.transforms import float_type
from jaxelm.linalg.derivative import derived_as
from jaxelm.linalg.leave_one_out import over_penalties
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.solution import Penalty
from jaxelm.linalg.solver import choose_route, solve, summarise
from jaxelm.linalg.spectrum import decompose
from jaxelm.model import Model
from jaxelm.readout.fitting import as_model, as_problem, check_fit
from jaxelm.readout.least_squares import FitInfo


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PathInfo(FitInfo):
    """A `FitInfo` with one entry for each penalty.

    Attributes:
        loo: the leave-one-out mean squared error, over rows by weight and over outputs. Where
            rounding may have moved it by more than 1% in float32, or 1e-5 in float64, the status
            is `INACCURATE`.
    """

    loo: Array

    @property
    def best(self) -> Array:
        """The index of the least `loo` among the members that are `ok`; 0 if none is."""
        return least_sound(self.loo, self.ok)


def path(
    basis: Basis,
    x: Any,
    y: Any,
    alphas: Any,
    *,
    weights: Any = None,
    intercept: bool = True,
    classes: int | None = None,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, PathInfo]:
    """`fit` for each of `alphas`, with exact leave-one-out errors, for the price of a few fits.

    A row is left out with all of its weight, and the basis stays fixed. The models and `info.loo`
    are differentiable in the basis, the data, the weights and the penalties; a derivative costs
    about as much as a few fits for each penalty.

    Args:
        alphas: `(penalties,)`. The other arguments are as in `fit`.

    Returns:
        The models, stacked on a leading axis, and a `PathInfo`.
    """
    data, alphas = as_data(x, y, weights, classes), check_alphas(alphas)
    check_fit(basis, data, None, None, max_bytes)
    units, dtype = count_units(basis, data.x), float_type(basis, data.numbers)
    numbers = sum(jnp.size(leaf) for leaf in jax.tree.leaves(basis))
    numbers += 4 * (units + (len(data.y) if classes else 0)) * max(data.output_shape, default=1)
    needed = len(alphas) * numbers * dtype.itemsize
    checks.memory(f"A path of {len(alphas):,} models", needed, max_bytes, "Use fewer penalties")
    # A wide problem stays wide.
    data = data.padded(most=units - 1 if len(data.y) < units else None)
    return _path(basis, data, alphas, checks.flag("intercept", intercept))


def check_alphas(alphas: Any) -> Any:
    """Checks a vector of penalties."""
    alphas = checks.non_negative("alphas", alphas)
    if alphas.ndim != 1 or not alphas.size:
        raise ValueError(
            f"alphas has shape {alphas.shape}; expected (penalties,), with at least one. "
            "For a single penalty, pass [alpha]."
        )
    return alphas


def least_sound(errors: Array, ok: Array) -> Array:
    """The index of the least error that can be trusted, along the last axis."""
    return jnp.where(ok, errors, jnp.inf).argmin(axis=-1)


@compiled("intercept")
def _path(basis: Basis, data: Data, alphas: Array, intercept: bool) -> tuple[Model, PathInfo]:
    dtype = float_type(basis, data.numbers)
    rows, alphas = data.rows(dtype), alphas.astype(dtype)
    problem = as_problem(basis, rows)
    summary = summarise(
        lax.stop_gradient(problem), choose_route(problem, "whole", Penalty(alphas)), intercept
    )
    spectrum = decompose(summary, rows.targets.shape[1], intercept)

    def member(alpha: Array, loo: Array, accurate: Array) -> tuple[Model, PathInfo]:
        solution, formula = (
            spectrum.solve(lax.stop_gradient(alpha)),
            functools.partial(_readout, intercept),
        )
        coef, offset = derived_as(formula, solution[:2], (problem, alpha), ())
        solution = solution._replace(coef=coef, intercept=offset, alpha=alpha)
        model, info = as_model(basis, solution, Penalty(alpha), rows.valid, rows, data)
        status = combine(info.status, first_failure((accurate, Status.INACCURATE)))
        loo = jnp.where(status == Status.BAD_INPUT.value, jnp.nan, loo)
        return model, PathInfo(**vars(info) | {"status": status}, loo=loo)

    return jax.vmap(member)(alphas, *over_penalties(problem, alphas, spectrum, intercept))


def _readout(intercept: bool, problem: Problem, alpha: Array) -> tuple[Array, Array]:
    solution = solve(problem, Penalty(alpha), intercept)
    return solution.coef, solution.intercept
