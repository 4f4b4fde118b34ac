"""The models and leave-one-out errors of many penalties, from one factorisation."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.basis.base import Basis, count_units
from jaxelm.core import checks
from jaxelm.core.data import Data, as_data
from jaxelm.core.status import Status, combine, first_failure
from jaxelm.core.trees import float_type, nan_unless, record
from jaxelm.core.typing import Numbers, Table
from jaxelm.linalg.derivative import derived_as
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.solver import solve, triangular_summary
from jaxelm.linalg.step3_solve.solution import Penalty, Solution
from jaxelm.linalg.step3_solve.spectrum import decompose
from jaxelm.model import Model
from jaxelm.readout.fitting import as_model, check_fit, set_up
from jaxelm.readout.least_squares import FitInfo
from jaxelm.readout.leave_one_out import of_solution, over_penalties
from jaxelm.runtime.stages import compiled
from jaxelm.table.naming import by_name


class Candidates:
    """What the reports on several candidate models share. Each has a `score` and is `ok` or not."""

    @property
    def best(self: Any) -> Array:
        """The index of the least error among the candidates that are `ok`; 0 if none is."""
        return jnp.where(self.ok, self.score, jnp.inf).argmin(axis=-1)


@record
class PathInfo(FitInfo, Candidates):
    """A `FitInfo` with one entry for each penalty.

    Attributes:
        loo: the leave-one-out mean squared error, over rows by weight and over outputs. Where
            rounding may have moved it by more than 1% in float32, or 1e-5 in float64, the status
            is `INACCURATE`.
        score: `loo` over the targets' variance, which holds where tiny targets make `loo` zero.
    """

    loo: Array
    score: Array


@by_name
def path(
    basis: Basis,
    x: Table,
    y: Numbers,
    alphas: Numbers,
    *,
    weights: Numbers | None = None,
    intercept: bool = True,
    classes: int | None = None,
    penalty_weights: Numbers | None = None,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, PathInfo]:
    """Fits many penalties, with exact leave-one-out errors, for the price of a few fits.

    A row is left out with all of its weight, and the basis stays fixed. The models and `info.loo`
    are differentiable in the basis, the data, the weights and the penalties; a derivative costs
    about as much as a few fits for each penalty.

    Args:
        basis: the features, from `jaxelm.basis`.
        x: the inputs, of shape `(rows, inputs)`, or `(rows,)` for one input.
        y: the targets, of shape `(rows,)` or `(rows, outputs)`, or `(rows,)` labels with `classes`.
        alphas: the penalties, of shape `(penalties,)`.
        weights: the rows' weights, of shape `(rows,)`.
        intercept: whether to fit a constant, which is never penalised.
        classes: the number of classes, for a classifier over the labels `0 … classes − 1`.
        penalty_weights: `(units,)` factors on the penalty. With these, each penalty costs a fit,
            and an error near interpolation is more often flagged.
        max_bytes: work that needs more memory than this is refused.

    Returns:
        `(models, info)`: the models, stacked on a leading axis of length `penalties`, and a
        `PathInfo`.

    Example:
        >>> x = np.linspace(0, 1, 20, dtype=np.float32)
        >>> y = 2 * x + 0.1 * np.cos(40 * x)
        >>> models, info = je.path(je.basis.linear(x), x, y, [0.01, 100.0])
        >>> print(models.coef.shape, info.best)
        (2, 1) 0
    """
    data, alphas = as_data(x, y, weights, classes), check_alphas(alphas)
    basis, penalty = check_fit(basis, data, None, penalty_weights, max_bytes)
    penalty = penalty._replace(alpha=alphas)
    units, dtype = count_units(basis, data.x), float_type(basis, data.numbers)
    # Each model holds a copy of the basis and a few of its readout, a classifier also its scores,
    # and with penalty weights each has factors of its own.
    numbers = sum(jnp.size(leaf) for leaf in jax.tree.leaves(basis))
    numbers += 4 * (units + (len(data.y) if classes else 0)) * max(data.output_shape, default=1)
    numbers += 0 if penalty_weights is None else 8 * units**2
    needed = len(alphas) * numbers * dtype.itemsize
    checks.memory(f"A path of {len(alphas):,} models", needed, max_bytes, "Use fewer penalties")
    # A wide problem stays wide.
    data = data.padded(most=units - 1 if len(data.y) < units else None)
    return _path(basis, data, penalty, checks.flag("intercept", intercept))


def check_alphas(alphas: Any) -> Any:
    """Checks a vector of penalties."""
    alphas = checks.non_negative("alphas", alphas)
    if alphas.ndim != 1 or not alphas.size:
        raise ValueError(
            f"alphas has shape {alphas.shape}; expected (penalties,), with at least one. "
            "For a single penalty, pass [alpha]."
        )
    return alphas


def in_target_units(score: Array, deviation: Array) -> Array:
    """The mean squared error of a score, which is relative to the square of `deviation`."""
    # The barrier keeps the compiler from squaring the deviation first, which could overflow.
    return deviation * lax.optimization_barrier(deviation * score)


@compiled("intercept")
def _path(basis: Basis, data: Data, penalty: Penalty, intercept: bool) -> tuple[Model, PathInfo]:
    rows, problem, penalty = set_up(basis, data, penalty)
    alphas, factors = penalty[:2]

    def candidate(solution: Solution, score: Array, accurate: Array) -> tuple[Model, PathInfo]:
        own = Penalty(solution.alpha, factors)
        model, info = as_model(basis, solution, own, rows.valid, rows, data)
        loo = in_target_units(score, solution.length.max() / solution.total**0.5)
        accurate &= jnp.isfinite(loo)
        status = combine(info.status, first_failure((accurate, Status.INACCURATE)))
        loo, score = nan_unless(status != Status.BAD_INPUT.value, (loo, score))
        return model, PathInfo(**vars(info) | {"status": status}, loo=loo, score=score)

    def by_factor(alpha: Array) -> tuple[Model, PathInfo]:
        solution = solve(problem, Penalty(alpha, factors), intercept, "qr")
        return candidate(solution, *of_solution(problem, alpha * factors, solution, intercept))

    def refit(problem: Problem, alpha: Array) -> tuple[Array, ...]:
        """The parts of a solution that carry derivatives, from a solve of their own."""
        return solve(problem, Penalty(alpha), intercept)[:4]

    def by_spectrum(alpha: Array, *leave_one_out: Array) -> tuple[Model, PathInfo]:
        solution = spectrum.solve(lax.stop_gradient(alpha))
        moving = derived_as(refit, solution[:4], (problem, alpha), ())
        return candidate(Solution(*moving, alpha, *solution[5:]), *leave_one_out)  # type: ignore[call-arg, arg-type]

    if factors is not None:
        # No one set of directions makes every such penalty diagonal, if some weight is zero.
        return jax.vmap(by_factor)(alphas)
    summary = triangular_summary(lax.stop_gradient(problem), intercept, penalty)
    spectrum = decompose(summary, rows.targets.shape[1], intercept)
    return jax.vmap(by_spectrum)(alphas, *over_penalties(problem, alphas, spectrum, intercept))
