"""Cross-validation from one summary of each fold, so that the rows are read once."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.basis.base import Basis, check_basis, count_units
from jaxelm.basis.combined import warn_if_detail_is_lost
from jaxelm.core import checks
from jaxelm.core.data import Data, as_data, as_groups
from jaxelm.core.status import Outcome, Status, combine, first_failure
from jaxelm.core.trees import cast, float_type, nan_unless
from jaxelm.linalg.derivative import derived_as
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import matmul, nonzero
from jaxelm.linalg.solver import solve, solve_summary
from jaxelm.linalg.step1_summarise.moments import Moments
from jaxelm.linalg.step1_summarise.summary import exact_summary
from jaxelm.linalg.step1_summarise.system import prepare
from jaxelm.linalg.step3_solve.solution import Penalty, Solution
from jaxelm.linalg.step3_solve.spectrum import decompose
from jaxelm.readout.fitting import as_problem
from jaxelm.readout.least_squares import check_penalty, valid_penalty
from jaxelm.readout.selection import argmin_valid, check_alphas
from jaxelm.runtime.chunks import chunk_rows, fold_chunks, sum_chunks, take_rows
from jaxelm.runtime.padding import padded_count
from jaxelm.runtime.stages import compiled, is_plain


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FoldInfo(Outcome):
    """What cross-validation reports, for each penalty.

    Attributes:
        status: a `Status` value, which is `OK` only if every fold's fit is.
        mse: `(penalties,)` held-out mean squared errors, over rows by weight and over outputs.
        by_fold: `(penalties, folds)`, the same within each fold; NaN for a fold of no weight.
        score: `mse` over the targets' variance, as in `PathInfo`.
    """

    mse: Array
    by_fold: Array
    score: Array | None = None

    @property
    def best(self) -> Array:
        """The index of the least `mse` among the penalties that are `ok`; 0 if none is."""
        return argmin_valid(self.mse, self.score, self.ok)


def cross_validate(
    basis: Basis,
    x: Any,
    y: Any,
    alphas: Any,
    *,
    folds: int = 5,
    groups: Any = None,
    weights: Any = None,
    intercept: bool = True,
    classes: int | None = None,
    penalty_weights: Any = None,
    max_bytes: int = checks.MAX_BYTES,
) -> FoldInfo:
    """The k-fold error of `fit` for each of `alphas`, with the basis fixed.

    It is differentiable like `path`, at the price of one fit for each fold and penalty.

    Args:
        alphas: `(penalties,)`.
        folds: how many. Without `groups`, row `i` is in fold `i % folds`.
        groups: `(rows,)` names or numbers. The rows of a group share a fold, and groups are dealt
            to the smallest fold, largest first. They fix shapes, so they cannot be traced.
            The other arguments are as in `fit`.
    """
    data, alphas = as_data(x, y, weights, classes), check_alphas(alphas)
    members = _deal(groups, len(data.y), checks.size("folds", folds, least=2))
    units = count_units(check_basis(basis), data.x)
    warn_if_detail_is_lost(basis, data.x)
    penalty = check_penalty(None, penalty_weights, units, ())._replace(alpha=alphas)
    side = units + max(data.output_shape, default=1)
    needed = (16 + 4 * folds) * side**2 * float_type(basis, data.numbers).itemsize
    work = f"Cross-validation with {folds:,} folds and {side:,} columns"
    checks.memory(work, needed, max_bytes, "Use fewer folds or units, or jaxelm.path")
    intercept = checks.flag("intercept", intercept)
    return _cross_validate(basis, data.padded(), penalty, members, intercept)


def _deal(groups: Any, rows: int, folds: int) -> np.ndarray:
    """The rows of each fold, padded with −1 to one length."""
    if (group := as_groups(groups, rows)) is None:
        fold = np.arange(rows) % folds
    else:
        sizes = np.bincount(group)
        homes, loads = np.zeros_like(sizes), np.zeros(folds)
        for index in np.argsort(-sizes, kind="stable"):
            homes[index] = loads.argmin()
            loads[homes[index]] += sizes[index]
        fold = homes[group]
    counts = np.bincount(fold)
    if len(counts) < folds:
        what = "rows" if groups is None else "groups"
        raise ValueError(f"folds is {folds}; expected at most the number of {what}, {len(counts)}.")
    length = padded_count(np.empty(counts.max())) if is_plain() else counts.max()
    members = np.full((folds, length), -1, np.int32)
    members[np.arange(length)[None] < counts[:, None]] = np.argsort(fold, kind="stable")
    return members


@compiled("intercept")
def _cross_validate(
    basis: Basis, data: Data, penalty: Penalty, members: Array, intercept: bool
) -> FoldInfo:
    dtype = float_type(basis, data.numbers)
    rows, penalty = data.rows(dtype), cast(penalty, dtype)
    problem, deviation = as_problem(basis, rows), lax.stop_gradient(rows.target_moments()[1].max())
    shares = jnp.where(members >= 0, rows.weights[members], 0).sum(axis=1) / rows.weights.sum()
    valid = rows.valid & (jnp.count_nonzero(shares) > 1)
    valid &= jax.vmap(lambda alpha: valid_penalty(Penalty(alpha, penalty.weights)))(penalty.alpha)
    fixed = lax.stop_gradient((problem, penalty))
    parts, statuses = _from_summaries(*fixed, members, deviation, intercept)
    formula = functools.partial(_by_refits, intercept)
    parts = derived_as(formula, parts, (problem, penalty), (members, deviation))
    parts = nan_unless(valid[None], parts)
    squares = deviation * lax.optimization_barrier(deviation * parts)
    overflow = first_failure((jnp.isfinite(squares).all(axis=0), Status.NOT_FINITE))
    status = jnp.where(valid, combine(statuses.max(axis=0), overflow), Status.BAD_INPUT.value)
    by_fold = jnp.where(shares[None] > 0, squares.T / nonzero(shares)[None], jnp.nan)
    return FoldInfo(status, squares.sum(axis=0), by_fold, parts.sum(axis=0))


def _take(problem: Problem, members: Array) -> Problem:
    rows, targets = take_rows(problem.pairs, jnp.maximum(members, 0))
    weights = jnp.where(members >= 0, problem.weights[members], 0)
    return Problem(problem.expand, rows, targets, weights)


def _from_summaries(
    problem: Problem, penalty: Penalty, members: Array, deviation: Array, intercept: bool
) -> tuple[Array, Array]:
    """Each fold's part of the score, and its status: both `(folds, penalties)`."""
    empty, outputs = Moments.empty(problem.width, deviation.dtype), problem.targets.shape[1]
    root = deviation * jnp.sqrt(problem.weights.sum())
    size = chunk_rows(problem.width, least=4 * problem.width)

    def absorb(moments: Moments, pairs: Any, weights: Array) -> Moments:
        ones = jnp.ones_like(weights)
        return moments.absorb(problem.columns(pairs, ones, None)[1:], weights, ones)

    def forward(before: Moments, members: Array) -> tuple[Moments, tuple[Moments, Moments]]:
        fold = _take(problem, members)
        own = fold_chunks(absorb, empty, fold.pairs, fold.weights, size, Moments.join)
        return before.join(own), (before, own)

    def backward(after: Moments, pair: tuple[Moments, Moments]) -> tuple[Moments, Any]:
        before, own = pair
        summary = exact_summary(*before.join(after), folds=1 + members.size // size)
        means = jnp.concatenate(prepare(summary, outputs, intercept).means)
        matrix, targets = jnp.split(own.about(means)[:, 1:], [problem.units], axis=1)

        def score(solution: Solution) -> tuple[Array, Array]:
            errors = (matmul(matrix, solution.coef) - targets) / root
            return jnp.square(errors).sum(axis=0).mean(), solution.status(jnp.bool_(True))

        def by_factor(alpha: Array) -> tuple[Array, Array]:
            return score(solve_summary(summary, outputs, penalty._replace(alpha=alpha), intercept))

        if penalty.weights is not None:
            return after.join(own), lax.map(by_factor, penalty.alpha)
        spectrum = decompose(summary, outputs, intercept)
        return after.join(own), jax.vmap(lambda alpha: score(spectrum.solve(alpha)))(penalty.alpha)

    return lax.scan(backward, empty, lax.scan(forward, empty, members)[1], reverse=True)[1]


def _by_refits(
    intercept: bool, problem: Problem, penalty: Penalty, members: Array, deviation: Array
) -> Array:
    """The same parts from the rows, for their derivatives."""

    def part(members: Array, alpha: Array) -> Array:
        others = problem.weights.at[members].set(0, mode="drop", wrap_negative_indices=False)
        solution = solve(problem._replace(weights=others), penalty._replace(alpha=alpha), intercept)

        def squares(pairs: Any, weights: Array) -> Array:
            fitted = matmul(problem.expand(pairs[0]), solution.coef) + solution.intercept[None]
            return (
                (weights[:, None] * jnp.square((fitted - pairs[1]) / deviation)).sum(axis=0).mean()
            )

        fold, size = _take(problem, members), chunk_rows(problem.width)
        return sum_chunks(squares, fold.pairs, fold.weights / problem.weights.sum(), size)

    return lax.map(
        lambda members: lax.map(functools.partial(part, members), penalty.alpha), members
    )
