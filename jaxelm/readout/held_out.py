"""Held-out errors from one summary of each fold, so that the rows are read once.

`fit(…, groups=)` chooses its penalty by them, and `cross_validate` reports them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.core.data import Rows
from jaxelm.core.status import Status
from jaxelm.core.trees import cast, nan_unless
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import matmul, norm, sum_of_squares
from jaxelm.linalg.solver import solve_summary
from jaxelm.linalg.step1_summarise.moments import Moments, moments_of
from jaxelm.linalg.step1_summarise.summary import exact_summary
from jaxelm.linalg.step1_summarise.system import prepare
from jaxelm.linalg.step3_solve.penalty import decades
from jaxelm.linalg.step3_solve.solution import Penalty, Solution
from jaxelm.linalg.step3_solve.spectrum import decompose
from jaxelm.runtime.chunks import chunk_rows, take_rows
from jaxelm.runtime.padding import padded_count
from jaxelm.runtime.stages import compiled

# A choice by groups tries this many penalties. It is a round figure, which in float32 gives about
# three to a decade.
_CANDIDATES = 64


def deal_folds(group: np.ndarray | None, rows: int, folds: int) -> np.ndarray:
    """The rows of each fold, padded with −1 to one length.

    Without groups, rows are dealt in turn. Groups go to the smallest fold, largest first.
    """
    group = np.arange(rows) % folds if group is None else group
    sizes = np.bincount(group)
    if len(sizes) < folds:
        raise ValueError(
            f"folds is {folds}; expected at most the number of rows or groups, {len(sizes)}."
        )
    fold_of_group, counts = np.zeros_like(sizes), np.zeros(folds, int)
    for index in np.argsort(-sizes, kind="stable"):
        fold_of_group[index] = counts.argmin()
        counts[fold_of_group[index]] += sizes[index]
    filled = np.arange(padded_count(np.empty(counts.max()))) < counts[:, None]
    fold_rows = np.full(filled.shape, -1, np.int32)
    fold_rows[filled] = np.argsort(fold_of_group[group], kind="stable")
    return fold_rows


@compiled("intercept")
def choose_by_folds(problem: Problem, penalty: Penalty, fold_rows: Array, intercept: bool) -> Array:
    """The penalty of least held-out error. It is NaN if fewer than two folds have any weight."""
    problem, penalty = lax.stop_gradient((problem, cast(penalty, problem.targets.dtype)))
    # Every output counts alike, whatever its units.
    deviations = Rows(*problem[1:]).target_moments()[1]
    parts, statuses, alphas = score_folds(problem, penalty, fold_rows, deviations, intercept)
    ok = (statuses == Status.OK.value).all(axis=0)
    # The least penalty that the folds can resolve may be too small for all rows together.
    best = jnp.where(ok & jnp.roll(ok, -1), parts.sum(axis=0), jnp.inf).argmin()
    folds_with_weight = fold_weights(problem, fold_rows).any(axis=1).sum()
    return nan_unless(folds_with_weight > 1, alphas[best])


def fold_weights(problem: Problem, fold_rows: Array) -> Array:
    """The weights of the rows of one fold or of several, with zeros for their padding."""
    return jnp.where(fold_rows >= 0, problem.weights[fold_rows], 0)


def take_fold(problem: Problem, fold_rows: Array) -> Problem:
    """The problem of one fold's rows."""
    pairs = take_rows(problem.pairs, jnp.maximum(fold_rows, 0))
    return Problem(problem.expand, *pairs, fold_weights(problem, fold_rows))


def score_folds(
    problem: Problem, penalty: Penalty, fold_rows: Array, deviation: Array, intercept: bool
) -> tuple[Array, Array, Array]:
    """Each fold's part of the score and its status, both `(folds, penalties)`, and the penalties.

    Errors are relative to `deviation`. If `penalty.alpha` is `None`, the penalties fall from one
    that flattens every column to one that is lost in rounding.
    """
    empty, outputs = Moments.empty(problem.width, deviation.dtype), problem.targets.shape[1]
    root = deviation.reshape(1, -1) * jnp.sqrt(problem.weights.sum())
    size = chunk_rows(problem.width, least=4 * problem.width)

    # A fold is fitted on all the others. A scan forward joins the folds before it, and a scan
    # backward those after it, so that the joins grow only in step with the number of folds.
    def forward(before: Moments, fold_rows: Array) -> tuple[Moments, tuple[Moments, Moments]]:
        own = moments_of(take_fold(problem, fold_rows), size)
        return before.join(own), (before, own)

    def backward(after: Moments, pair: tuple[Moments, Moments]) -> tuple[Moments, Any]:
        before, own = pair
        summary = exact_summary(*before.join(after), roundings=1 + fold_rows.size // size)
        # The fold's triangle has the same sums of squared errors as its rows.
        means = jnp.concatenate(prepare(summary, outputs, intercept).means)
        matrix, targets = jnp.split(own.about(means)[:, 1:], [problem.units], axis=1)

        def score(solution: Solution) -> tuple[Array, Array]:
            errors = (matmul(matrix, solution.coef) - targets) / root
            return sum_of_squares(errors, axis=0).mean(), solution.status()

        def by_factor(alpha: Array) -> tuple[Array, Array]:
            return score(solve_summary(summary, outputs, penalty._replace(alpha=alpha), intercept))

        if penalty.weights is not None:
            # No one SVD serves all penalties if some of their weights are zero.
            return after.join(own), lax.map(by_factor, alphas)
        spectrum = decompose(summary, outputs, intercept)
        return after.join(own), jax.vmap(lambda alpha: score(spectrum.solve(alpha)))(alphas)

    everything, pairs = lax.scan(forward, empty, fold_rows)
    if (alphas := penalty.alpha) is None:
        low, high = decades(norm(everything.triangle[:, 1:-outputs], axis=0), penalty.weights)
        alphas = 10 ** jnp.linspace(jnp.ceil(high), jnp.floor(low), _CANDIDATES)
    return *lax.scan(backward, empty, pairs, reverse=True)[1], alphas
