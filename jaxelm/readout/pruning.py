"""How many units are needed, and which."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.basis.base import Basis, count_units
from jaxelm.basis.combined import Concat, parts_of
from jaxelm.core import checks
from jaxelm.core.data import Data, as_data
from jaxelm.core.status import Outcome, Status, first_failure
from jaxelm.core.trees import nan_unless, record
from jaxelm.core.typing import Numbers, Table
from jaxelm.linalg.derivative import no_derivative
from jaxelm.linalg.products import epsilon, matmul, nonzero, norm
from jaxelm.linalg.solver import solve_summary, triangular_summary
from jaxelm.linalg.step1_summarise.system import System, prepare
from jaxelm.linalg.step3_solve.solution import Penalty
from jaxelm.model import Model
from jaxelm.readout.fitting import check_fit, fit_readout, set_up
from jaxelm.readout.least_squares import FitInfo, valid_penalty
from jaxelm.readout.leave_one_out import over_prefixes
from jaxelm.readout.selection import Candidates, in_target_units
from jaxelm.runtime.stages import compiled
from jaxelm.table.naming import by_name

# A column adds nothing new if the chosen ones leave less of its length than this many epsilons.
# It is a round figure, well above the rounding that a projection leaves.
_DEPENDENT = 100
# The factor is units × units even where the rows are few.
_check = functools.partial(check_fit, per_output=False, square=True)


@record
class PrefixInfo(Outcome, Candidates):
    """What `score_prefixes` reports. Entry `i` is for the first `i + 1` units.

    Attributes:
        status: `(units,)` `Status` values.
        alpha: the one penalty used.
        loo: `(units,)` leave-one-out mean squared errors.
        score: as in `PathInfo`, like `loo`.
    """

    alpha: Array
    loo: Array
    score: Array


@by_name
def score_prefixes(
    basis: Basis,
    x: Table,
    y: Numbers,
    *,
    alpha: Numbers | None = None,
    weights: Numbers | None = None,
    intercept: bool = True,
    classes: int | None = None,
    penalty_weights: Numbers | None = None,
    max_bytes: int = checks.MAX_BYTES,
) -> PrefixInfo:
    """Gives the leave-one-out error of the first 1, 2, … units of a basis, from one factorisation.

    If the whole basis is singular at the penalty, every prefix is flagged. The derivative is NaN.

    Args:
        basis: the features, from `jaxelm.basis`.
        x: the inputs, of shape `(rows, inputs)`, or `(rows,)` for one input.
        y: the targets, of shape `(rows,)` or `(rows, outputs)`, or `(rows,)` labels with `classes`.
        alpha: one penalty for every prefix. `None` takes the one that `fit` chooses for them all.
        weights: the rows' weights, of shape `(rows,)`.
        intercept: whether to fit a constant, which is never penalised.
        classes: the number of classes, for a classifier over the labels `0 … classes − 1`.
        penalty_weights: `(units,)` factors on the penalty. A zero leaves that unit unpenalised.
        max_bytes: work that needs more memory than this is refused.

    Returns:
        A `PrefixInfo`, whose `loo` has shape `(units,)`.

    Example:
        >>> x = np.linspace(0, 1, 20, dtype=np.float32)
        >>> y = 2 * x + 0.1 * np.cos(40 * x)
        >>> info = je.score_prefixes(je.basis.polynomial(x, 4), x, y, alpha=0.01)
        >>> print(info.best + 1, "unit")
        1 unit
    """
    data = as_data(x, y, weights, classes)
    basis, penalty = _check(basis, data, alpha, penalty_weights, max_bytes)
    return _score_prefixes(basis, data.padded(), penalty, checks.flag("intercept", intercept))


@by_name
def prune(
    basis: Basis,
    x: Table,
    y: Numbers,
    *,
    units: int,
    alpha: Numbers | None = None,
    weights: Numbers | None = None,
    intercept: bool = True,
    classes: int | None = None,
    penalty_weights: Numbers | None = None,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, FitInfo]:
    """Fits the most useful units of a basis. The model is smaller, and predicts faster.

    Units are picked one at a time, each for the error that it removes, and stay in that order.
    The picking has seen every row, so judge the result on other rows.

    Args:
        basis: neurons or radial units, alone or beside other bases, which are kept whole.
        x: the inputs, of shape `(rows, inputs)`, or `(rows,)` for one input.
        y: the targets, of shape `(rows,)` or `(rows, outputs)`, or `(rows,)` labels with `classes`.
        units: how many neurons or radial units to keep.
        alpha: one penalty. `None` chooses it for the picking, and again for the fit.
        weights: the rows' weights, of shape `(rows,)`.
        intercept: whether to fit a constant, which is never penalised.
        classes: the number of classes, for a classifier over the labels `0 … classes − 1`.
        penalty_weights: `(units,)` factors on the penalty. A zero leaves that unit unpenalised.
        max_bytes: work that needs more memory than this is refused.

    Returns:
        `(model, info)`, as from `fit` on the smaller basis.

    Example:
        >>> x = np.linspace(0, 1, 20, dtype=np.float32)
        >>> y = 2 * x + 0.1 * np.cos(40 * x)
        >>> basis = je.basis.random(jax.random.key(0), x, 8)
        >>> model, info = je.prune(basis, x, y, units=2, alpha=0.01)
        >>> print(model.coef.shape)
        (2,)
    """
    data = as_data(x, y, weights, classes)
    basis, penalty = _check(basis, data, alpha, penalty_weights, max_bytes)
    units, intercept = checks.size("units", units), checks.flag("intercept", intercept)
    smaller, factors = _prune(basis, data.padded(), penalty, units, intercept)
    return fit_readout(smaller, data, penalty.alpha, intercept=intercept, penalty_weights=factors)


@compiled("intercept")
def _score_prefixes(basis: Basis, data: Data, penalty: Penalty, intercept: bool) -> PrefixInfo:
    rows, problem, penalty = set_up(basis, data, penalty)
    fixed, outputs = lax.stop_gradient(problem), rows.targets.shape[1]
    summary = triangular_summary(fixed, intercept)
    solution = solve_summary(summary, outputs, lax.stop_gradient(penalty), intercept)
    score, accurate = over_prefixes(fixed, solution, intercept)
    loo = in_target_units(score, solution.length.max() / solution.total**0.5)
    valid = rows.valid & valid_penalty(penalty)
    status = first_failure(
        (valid, Status.BAD_INPUT),
        (solution.finite, Status.NOT_FINITE),
        (accurate & jnp.isfinite(loo), Status.INACCURATE),
    )
    errors = no_derivative(nan_unless(valid, (loo, score)), (problem, penalty))
    return PrefixInfo(status, solution.alpha, *errors)


@compiled("units", "intercept")
def _prune(
    basis: Basis, data: Data, penalty: Penalty, units: int, intercept: bool
) -> tuple[Basis, Array | None]:
    """The smaller basis, and its units' penalty weights."""
    parts = list(parts_of(basis))
    separable = [part.separable for part in parts]
    if sum(separable) != 1:
        raise TypeError(
            f"the basis has {sum(separable)} parts whose units can be dropped; expected one, from "
            "basis.random, basis.neurons, or basis.radial without normalize."
        )
    index, sizes = separable.index(True), [count_units(part, data.x) for part in parts]
    if units > sizes[index]:
        raise ValueError(
            f"units is {units}; expected at most the {sizes[index]} that the basis has."
        )

    _, problem, fixed = lax.stop_gradient(set_up(basis, data, penalty))
    summary, outputs = triangular_summary(problem, intercept), problem.targets.shape[1]
    if (alpha := fixed.alpha) is None:
        alpha = solve_summary(summary, outputs, fixed, intercept).alpha
    diagonal = alpha if fixed.weights is None else alpha * fixed.weights
    # The columns of the other parts are picked first.
    forced, start = ~np.repeat(separable, sizes), sum(sizes[:index])
    system = prepare(summary, outputs, intercept)
    picked = _select_forward(system, diagonal, forced.sum() + units, forced)[-units:]
    parts[index] = parts[index].take(picked - start)
    kept = jnp.insert(np.flatnonzero(forced), start, picked)
    smaller = Concat(tuple(parts)) if isinstance(basis, Concat) else parts[0]
    return smaller, None if penalty.weights is None else penalty.weights[kept]


def _select_forward(system: System, diagonal: Array, count: int, forced: np.ndarray) -> Array:
    """`count` columns, each of which lowers the ridge objective most, given those before it.

    This is regularised orthogonal least squares (Chen, Chng and Alkadhimi, 1996). Columns marked
    as `forced` come first. Every output counts alike, whatever its units.
    """
    roots = jnp.sqrt(diagonal) / system.unit_scale
    penalty = roots[:, None] * jnp.eye(len(roots), len(system.scale), dtype=roots.dtype)
    floor = _DEPENDENT * epsilon(roots) * system.size

    def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        # `rows` holds what the picked columns leave of the others, and of the targets.
        rows, priority = state
        matrix, targets = jnp.split(rows, [system.units], axis=1)
        lengths = norm(matrix, axis=0)
        factors = (lengths > floor) / nonzero(lengths)
        gains = factors * norm(matmul(targets.T, matrix), axis=0)
        best = (priority + jnp.nan_to_num(gains)).argmax()
        direction = factors[best] * rows[:, best]
        rows -= jnp.outer(direction, matmul(direction, rows))
        return (rows, priority.at[best].set(-jnp.inf)), best

    start = jnp.vstack([system.rows, penalty]), jnp.where(forced, jnp.inf, 0)
    return lax.scan(step, start, length=count)[1]
