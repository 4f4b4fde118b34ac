"""Cross-validation of many penalties."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.basis.base import Basis
from jaxelm.core import checks
from jaxelm.core.data import Data, as_data, as_groups
from jaxelm.core.status import Outcome, Status, combine, first_failure
from jaxelm.core.trees import all_non_negative, nan_unless, record, zeros_like
from jaxelm.core.typing import Numbers, Table
from jaxelm.linalg.derivative import derived_as
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import nonzero
from jaxelm.linalg.solver import solve
from jaxelm.linalg.step3_solve.solution import Penalty
from jaxelm.linalg.step4_correct.iteration import residual_moments
from jaxelm.readout.fitting import check_fit, set_up
from jaxelm.readout.held_out import deal_folds, fold_weights, score_folds, take_fold
from jaxelm.readout.selection import Candidates, check_alphas, in_target_units
from jaxelm.runtime.stages import compiled
from jaxelm.table.naming import by_name


@record
class FoldInfo(Outcome, Candidates):
    """What cross-validation reports, for each penalty.

    Attributes:
        status: a `Status` value, which is `OK` only if every fold's fit is.
        mse: `(penalties,)` held-out mean squared errors, over rows by weight and over outputs.
        by_fold: `(penalties, folds)`, the same within each fold; NaN for a fold of no weight.
        score: `mse` over the targets' variance, as in `PathInfo`.
    """

    mse: Array
    by_fold: Array
    score: Array


@by_name
def cross_validate(
    basis: Basis,
    x: Table,
    y: Numbers,
    alphas: Numbers,
    *,
    folds: int = 5,
    groups: Numbers | None = None,
    weights: Numbers | None = None,
    intercept: bool = True,
    classes: int | None = None,
    penalty_weights: Numbers | None = None,
    max_bytes: int = checks.MAX_BYTES,
) -> FoldInfo:
    """Gives the k-fold error of `fit` for each of several penalties, with the basis fixed.

    It is differentiable like `path`, at the price of one fit for each fold and penalty.

    Args:
        basis: the features, from `jaxelm.basis`.
        x: the inputs, of shape `(rows, inputs)`, or `(rows,)` for one input.
        y: the targets, of shape `(rows,)` or `(rows, outputs)`, or `(rows,)` labels with `classes`.
        alphas: the penalties, of shape `(penalties,)`.
        folds: how many folds. Without `groups`, row `i` is in fold `i % folds`.
        groups: `(rows,)` names or numbers. The rows of a group share a fold, and groups are dealt
            to the smallest fold, largest first. They fix shapes, so they cannot be traced.
        weights: the rows' weights, of shape `(rows,)`.
        intercept: whether to fit a constant, which is never penalised.
        classes: the number of classes, for a classifier over the labels `0 … classes − 1`.
        penalty_weights: `(units,)` factors on the penalty. A zero leaves that unit unpenalised.
        max_bytes: work that needs more memory than this is refused.

    Returns:
        A `FoldInfo`, whose `mse` has shape `(penalties,)`.

    Example:
        >>> x = np.linspace(0, 1, 20, dtype=np.float32)
        >>> y = 2 * x + 0.1 * np.cos(40 * x)
        >>> info = je.cross_validate(je.basis.linear(x), x, y, [0.01, 100.0])
        >>> print(info.best)
        0
    """
    data, alphas = as_data(x, y, weights, classes), check_alphas(alphas)
    folds = checks.size("folds", folds, least=2)
    fold_rows = deal_folds(as_groups(groups, len(data.y)), len(data.y), folds)
    basis, penalty = check_fit(basis, data, None, penalty_weights, max_bytes, folds=folds)
    penalty = penalty._replace(alpha=alphas)
    intercept = checks.flag("intercept", intercept)
    return _cross_validate(basis, data.padded(), penalty, fold_rows, intercept)


@compiled("intercept")
def _cross_validate(
    basis: Basis, data: Data, penalty: Penalty, fold_rows: Array, intercept: bool
) -> FoldInfo:
    rows, problem, penalty = set_up(basis, data, penalty)
    deviation = lax.stop_gradient(rows.target_moments()[1].max())

    def by_refits(problem: Problem, penalty: Penalty, fold_rows: Array, deviation: Array) -> Array:
        """The same parts as `score_folds` gives, slowly, but with derivatives."""

        def part(own: Array, alpha: Array) -> Array:
            others = problem.weights.at[own].set(0, mode="drop", wrap_negative_indices=False)
            fit = solve(problem._replace(weights=others), penalty._replace(alpha=alpha), intercept)
            held_out, origin = take_fold(problem, own), zeros_like(fit.means)
            return residual_moments(held_out, origin, fit[:2], unit=deviation)[3].mean()

        parts = lax.map(lambda own: lax.map(lambda at: part(own, at), penalty.alpha), fold_rows)
        return parts / problem.weights.sum()

    fixed = lax.stop_gradient((problem, penalty))
    parts, statuses, _ = score_folds(*fixed, fold_rows, deviation, intercept)
    parts = derived_as(by_refits, parts, (problem, penalty), (fold_rows, deviation))

    shares = fold_weights(problem, fold_rows).sum(axis=1) / rows.weights.sum()
    valid = rows.valid & (jnp.count_nonzero(shares) > 1)
    valid &= jax.vmap(all_non_negative)(penalty.alpha) & all_non_negative(penalty.weights)
    parts = nan_unless(valid[None], parts)
    squares = in_target_units(parts, deviation)
    overflow = first_failure((jnp.isfinite(squares).all(axis=0), Status.NOT_FINITE))
    status = jnp.where(valid, combine(statuses.max(axis=0), overflow), Status.BAD_INPUT.value)
    by_fold = nan_unless(shares[None] > 0, squares.T / nonzero(shares)[None])
    return FoldInfo(status, squares.sum(axis=0), by_fold, parts.sum(axis=0))
