"""How many units are needed, and which."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.basis.base import Basis, check_basis, count_units
from jaxelm.basis.combined import Concat, parts_of
from jaxelm.basis.hidden_layer import Neurons
from jaxelm.basis.radial_units import Radial
from jaxelm.core import checks
from jaxelm.core.data import Data, as_data
from jaxelm.core.stages import compiled
from jaxelm.core.status import Outcome, Status, combine, first_failure
from jaxelm.core.transforms import cast, float_type, nan_unless
from jaxelm.linalg.solution import Penalty, solve_summary
from jaxelm.linalg.spectrum import whole_summary
from jaxelm.linalg.subsets import over_prefixes, select_forward
from jaxelm.linalg.system import prepare
from jaxelm.linalg.tangents import no_derivative
from jaxelm.model import Model
from jaxelm.readout.fitting import as_problem, fit_readout
from jaxelm.readout.least_squares import FitInfo, check_memory, check_penalty, valid_penalty
from jaxelm.readout.selection import least_sound


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PrefixInfo(Outcome):
    """What `score_prefixes` reports. Entry `i` is for the first `i + 1` units.

    Attributes:
        status: `(units,)` `Status` values.
        alpha: the one penalty used.
        loo: `(units,)` leave-one-out mean squared errors, as in `PathInfo`.
    """

    alpha: Array
    loo: Array

    @property
    def best(self) -> Array:
        """The index of the least `loo` among the prefixes that are `ok`; 0 if none is."""
        return least_sound(self.loo, self.ok)


def score_prefixes(
    basis: Basis,
    x: Any,
    y: Any,
    *,
    alpha: Any = None,
    weights: Any = None,
    intercept: bool = True,
    classes: int | None = None,
    max_bytes: int = checks.MAX_BYTES,
) -> PrefixInfo:
    """The leave-one-out error of the first 1, 2, … units of a basis, from one factorisation.

    `alpha` is one number for every prefix; `None` takes the one that `fit` chooses for the whole
    basis. If the whole basis is singular at that penalty, every prefix is flagged. The other
    arguments are as in `fit`. The derivative is NaN.
    """
    data, penalty = _check(basis, as_data(x, y, weights, classes), alpha, max_bytes)
    return _score_prefixes(basis, data, penalty, checks.flag("intercept", intercept))


def prune(
    basis: Basis,
    x: Any,
    y: Any,
    *,
    units: int,
    alpha: Any = None,
    weights: Any = None,
    intercept: bool = True,
    classes: int | None = None,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, FitInfo]:
    """`fit` on the most useful units of a basis. The model is smaller, and predicts faster.

    Units are picked one at a time, each for the error that it removes, and stay in that order.
    The picking has seen every row, so judge the result on other rows.

    Args:
        basis: neurons or radial units, alone or beside other bases, which are kept whole.
        units: how many neurons or radial units to keep.
        alpha: one number; `None` chooses it for the picking, and again for the fit.
            The other arguments are as in `fit`.
    """
    data, penalty = _check(basis, as_data(x, y, weights, classes), alpha, max_bytes)
    found = [i for i, part in enumerate(parts_of(basis)) if _can_drop_units(part)]
    if len(found) != 1:
        raise TypeError(
            f"the basis has {len(found)} parts whose units can be dropped; expected one, from "
            "basis.random, basis.neurons, or basis.radial without normalize."
        )
    if checks.size("units", units) > (most := count_units(parts_of(basis)[found[0]], data.x)):
        raise ValueError(f"units is {units}; expected at most the {most} that the basis has.")
    return _prune(basis, data, penalty, found[0], int(units), checks.flag("intercept", intercept))


def _check(basis: Basis, data: Data, alpha: Any, max_bytes: int) -> tuple[Data, Penalty]:
    units, dtype = count_units(check_basis(basis), data.x), float_type(basis, data.numbers)
    penalty = check_penalty(alpha, None, units, ())
    # The factor is units × units even where the rows are few.
    check_memory(max(len(data.y), units), units, data.output_shape, dtype, penalty, max_bytes)
    return data, penalty


def _can_drop_units(part: Basis) -> bool:
    return type(part) is Neurons or (type(part) is Radial and not part.normalize)


def _keep(part: Any, kept: Array) -> Basis:
    if isinstance(part, Neurons):
        return replace(part, w=part.w[:, kept], b=part.b[kept])
    log_widths = part.log_widths[kept] if len(part.log_widths) > 1 else part.log_widths
    return replace(part, locations=part.locations[kept], log_widths=log_widths)


@compiled("intercept")
def _score_prefixes(basis: Basis, data: Data, penalty: Penalty, intercept: bool) -> PrefixInfo:
    dtype = float_type(basis, data.numbers)
    rows = data.rows(dtype)
    inputs = as_problem(basis, rows), cast(penalty, dtype)
    problem, penalty = lax.stop_gradient(inputs)
    solution = solve_summary(whole_summary(problem, intercept), problem.units, penalty, intercept)
    loo, accurate = over_prefixes(problem, solution, intercept)
    valid = rows.valid & valid_penalty(penalty)
    failure = first_failure((valid, Status.BAD_INPUT), (solution.finite, Status.NOT_FINITE))
    status = combine(failure, first_failure((accurate, Status.INACCURATE)))
    return PrefixInfo(status, solution.alpha, no_derivative(nan_unless(valid, loo), inputs))


@compiled("index", "units", "intercept")
def _prune(
    basis: Basis, data: Data, penalty: Penalty, index: int, units: int, intercept: bool
) -> tuple[Model, FitInfo]:
    dtype, parts = float_type(basis, data.numbers), list(parts_of(basis))
    problem, fixed = lax.stop_gradient((as_problem(basis, data.rows(dtype)), cast(penalty, dtype)))
    summary, alpha = whole_summary(problem, intercept), fixed.alpha
    if alpha is None:
        alpha = solve_summary(summary, problem.units, fixed, intercept).alpha
    sizes = [count_units(part, data.x) for part in parts]
    forced = np.repeat(np.arange(len(parts)) != index, sizes)
    system = prepare(summary, problem.units, intercept)
    order = select_forward(system, alpha, int(forced.sum()) + units, jnp.asarray(forced))
    parts[index] = _keep(parts[index], order[-units:] - sum(sizes[:index]))
    smaller = Concat(tuple(parts)) if isinstance(basis, Concat) else parts[0]
    return fit_readout(smaller, data, penalty.alpha, intercept=intercept)
