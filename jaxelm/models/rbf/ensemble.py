"""The subnetworks that `fit_rbf` adds up: several trained ones, and one smooth one.

Each comes with its *out-of-fold* outputs: what it would give on a row that it had not seen.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxelm.core.data import Data
from jaxelm.core.status import combine
from jaxelm.linalg.products import matmul, nonzero, sum_of_squares
from jaxelm.linalg.solver import solve
from jaxelm.linalg.step3_solve.solution import Penalty, Solution
from jaxelm.model import Model, predict
from jaxelm.models.rbf import subnetwork
from jaxelm.models.rbf.preparation import Layout, Prepared, Units, prepare, smooth_units
from jaxelm.models.rbf.subnetwork import Subnetwork
from jaxelm.readout.fitting import as_problem
from jaxelm.readout.held_out import choose_by_folds
from jaxelm.runtime.loops import Progress, scan_in_rounds
from jaxelm.runtime.stages import compiled
from jaxelm.training.descent import descend
from jaxelm.training.optimizers import CheckedOptimizer

# The share of the targets' variance that is taken for noise until held-out rows have measured it.
_FIRST_NOISE = 0.2
# The subnetworks of one round train side by side, on the noise that the earlier rounds measured.
# These are the indices of those that open a round.
_ROUNDS = 0, 1, 3
# The smooth subnetwork's penalty is at least this share of its residual variance.
_LEAST_SMOOTHING = 0.03
# A few groups can choose far too small a penalty by chance, so with groups the share is larger.
# It was found on rows whose inputs and noise drift in time.
_LEAST_GROUPED_SMOOTHING = 0.25


class Ensemble(NamedTuple):
    """What is known of the trained subnetworks so far.

    Attributes:
        out_of_fold: on each row, the mean output of those that held it out.
        holdout_counts: how many of them held out each row.
        noise: the squared error of `out_of_fold`, relative to that of a constant.
    """

    out_of_fold: Array
    holdout_counts: Array
    noise: Array


@compiled(cold=True)
def init(
    key: Array, data: Data, fold_rows: Array | None, layout: Layout, alpha: Array | None
) -> tuple[Prepared, Ensemble, Units]:
    """The prepared rows, an empty ensemble, and the smooth subnetwork's units."""
    prepared = prepare(key, data, fold_rows, layout, alpha)
    zeros = jnp.zeros_like(prepared.rows.targets)
    empty = Ensemble(zeros, zeros[:, 0], zeros[0, 0] + _FIRST_NOISE)
    return prepared, empty, smooth_units(prepared)


def fit_smooth(
    prepared: Prepared, units: Units, fold_rows: Array | None
) -> tuple[Subnetwork, Array]:
    """The subnetwork whose units stay where they start, and its out-of-fold outputs."""
    if fold_rows is not None:
        alpha, out_of_fold = _cross_fit(prepared, units, fold_rows)
        return _fit_readout(prepared, units, alpha)[0], out_of_fold
    if prepared.layout.classify:
        return _fit_readout(prepared, units, None)
    chosen = solve(as_problem(prepared.basis(units), prepared.rows), Penalty(None), True)
    return _fit_readout(prepared, units, _raised_penalty(chosen))


def train_ensemble(
    prepared: Prepared,
    empty: Ensemble,
    order: np.ndarray,
    optimizer: CheckedOptimizer,
    steps: int,
    progress: Progress,
) -> tuple[Ensemble, tuple[Subnetwork, Array, Array]]:
    """The ensemble, and a stack of each run's subnetwork, penalty and curve of losses.

    Args:
        prepared: the rows.
        empty: the ensemble before any training.
        order: the subnetworks to train. The first may come several times, to measure the noise.
        optimizer: for each subnetwork.
        steps: for each subnetwork.
        progress: is told of the steps taken.
    """

    def train_one(ensemble: Ensemble, index: Array) -> Any:
        task, params, alpha = subnetwork.init(prepared, index, ensemble.noise, steps)
        objective = Partial(subnetwork.objective, task)
        run, (losses, _) = descend(objective, params, optimizer, steps, progress)
        trained = subnetwork.finish(prepared, task, run, losses)
        if prepared.layout.classify:
            out_of_fold = _outputs(prepared, *trained[:3])
        else:
            # A regression's readout is solved on all rows. Leverage can then undo the sight of one
            # row, but not that of its whole group, which takes a solve without the group.
            trained, out_of_fold = _fit_readout(prepared, trained.units, alpha, trained.status)
            if prepared.layout.grouped:
                unseen = _with_weights(prepared, task.batches.rows.weights)
                out_of_fold = _fit_readout(unseen, trained.units, task.alpha)[1]
        return (prepared, index, out_of_fold), (trained, alpha, losses)

    return scan_in_rounds(train_one, _add, empty, order, np.isin(order, _ROUNDS))


def _with_weights(prepared: Prepared, weights: Array) -> Prepared:
    return prepared._replace(rows=prepared.rows._replace(weights=weights))


def _outputs(prepared: Prepared, units: Units, coef: Array, intercept: Array) -> Array:
    return predict(Model(prepared.basis(units), coef, intercept), prepared.rows.x)


def _fit_readout(
    prepared: Prepared, units: Units, alpha: Array | None, status: Any = 0
) -> tuple[Subnetwork, Array]:
    """The best subnetwork with these units, and its out-of-fold outputs.

    `status` is that of the training that placed the units.
    """
    solution = solve(as_problem(prepared.basis(units), prepared.rows), Penalty(alpha), True)
    readout = solution.coef, solution.intercept
    status, out_of_fold = _judge(prepared, solution, _outputs(prepared, units, *readout), status)
    return Subnetwork(units, *readout, status), out_of_fold


@compiled(cold=True)
def _judge(
    prepared: Prepared, solution: Solution, fitted: Array, status: Array
) -> tuple[Array, Array]:
    """The status after a solve, and the leave-one-out outputs at the rows' mean leverage."""
    _, targets, weights = prepared.rows
    # The solver gives the degrees of freedom no derivative, and a whole number has none. The cap
    # keeps a residual from being enlarged more than tenfold. A row of weight zero was never seen.
    mean_leverage = jnp.minimum(jnp.round(solution.freedom) / prepared.size, 0.9)
    leverage = mean_leverage * (weights[:, None] > 0)
    return combine(status, solution.status()), (fitted - leverage * targets) / (1 - leverage)


@compiled(cold=True)
def _raised_penalty(chosen: Solution) -> Array:
    """The chosen penalty, or `_LEAST_SMOOTHING` times the residual variance if that is more.

    A tiny penalty admits huge coefficients that cancel, which any drift in an input upsets.
    """
    noise = lax.stop_gradient(jnp.square(chosen.residual).mean() / chosen.total)
    return jnp.maximum(chosen.alpha, _LEAST_SMOOTHING * noise)


@compiled()
def _cross_fit(prepared: Prepared, units: Units, fold_rows: Array) -> tuple[Array, Array]:
    """The penalty of least error on held-out folds, and each row's output when it is held out."""
    _, targets, weights = rows = prepared.rows
    alpha = choose_by_folds(as_problem(prepared.basis(units), rows), Penalty(None), fold_rows, True)

    def hold_out(found: Array, fold: Array) -> tuple[Array, Array]:
        held = prepared.folds == fold
        outputs = _fit_readout(_with_weights(prepared, weights * ~held), units, alpha)[1]
        return jnp.where(held[:, None], outputs, found), matmul(weights * held, outputs - targets)

    outputs, totals = lax.scan(hold_out, jnp.zeros_like(targets), jnp.arange(len(fold_rows)))
    # Dependent errors do not average out. Their sums over folds show the noise that they are worth.
    noise = lax.stop_gradient(jnp.square(totals).mean(axis=1).sum() / prepared.size)
    return jnp.maximum(alpha, _LEAST_GROUPED_SMOOTHING * noise), outputs


@compiled(cold=True)
def _add(ensemble: Ensemble, report: tuple[Prepared, Array, Array]) -> Ensemble:
    """The ensemble with one more subnetwork. The first replaces its own trial runs."""
    prepared, index, own = report
    (_, targets, weights), held = prepared.rows, prepared.held_out(index)
    counts = (index > 0) * ensemble.holdout_counts + held
    change = (own - ensemble.out_of_fold) / nonzero(counts)[:, None]
    predicted = out_of_fold = ensemble.out_of_fold + jnp.where(held[:, None], change, 0)

    # The squared error of a constant prediction, summed over the outputs.
    variance: Any = targets.shape[1]
    if prepared.layout.classify:
        predicted = jax.nn.softmax(out_of_fold)
        variance = nonzero(1 - sum_of_squares(prepared.class_shares))
    weights = weights * (counts > 0)
    error = (weights[:, None] * jnp.square(predicted - targets)).sum() / nonzero(weights.sum())
    noise = jnp.where(weights.any(), jnp.minimum(error / variance, 1), ensemble.noise)
    return Ensemble(out_of_fold, counts, noise)
