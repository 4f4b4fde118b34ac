"""The subnetworks that `fit_rbf` adds up: several trained ones, and one smooth one.

Each is a model of the standardised or 0/1 targets, on the linear rule beside radial units.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.basis.combined import Concat, concat
from jaxelm.basis.radial_units import Radial
from jaxelm.core.data import Data, Inputs, Rows
from jaxelm.core.status import Status, combine, first_failure
from jaxelm.core.trees import cast, select
from jaxelm.geometry.kernels import Kernel
from jaxelm.geometry.scaling import identity_scaler, running_weights
from jaxelm.linalg.products import matmul, nonzero, sum_of_squares
from jaxelm.linalg.step3_solve.solution import Penalty
from jaxelm.model import Model, outputs
from jaxelm.models.rbf import preparation
from jaxelm.models.rbf.preparation import Prepared
from jaxelm.readout.fitting import as_problem, fit_readout
from jaxelm.readout.held_out import choose_by_folds
from jaxelm.runtime.chunks import chunk_rows, map_chunks
from jaxelm.runtime.loops import Progress, scan_in_rounds
from jaxelm.runtime.stages import compiled
from jaxelm.training.forms import reformed, settled
from jaxelm.training.parameters import Params
from jaxelm.training.task import Plan, Task, minimise

# The share of the targets' variance that is taken for noise until held-out rows have measured it.
_FIRST_NOISE = 0.2
# Under a prior of about unit variance on each coefficient, a regression's penalty is the noise.
_PENALTY_PER_NOISE = 1.2
# Classes that hardly overlap need large logits, so a classifier's penalty is this factor times the
# noise to the power 1.5. The least one keeps the logits finite where the classes can be separated.
_LOGIT_PENALTY, _LEAST_LOGIT_PENALTY = 0.15, 1e-4
# `train`'s `pool_widths`, for each unit of the inputs' total variance.
_POOLING = 0.15
# Lower bounds on the penalty, in multiples of machine epsilon: of a subnetwork's readout, and of
# the normal equations in a training step. Below the second, their Cholesky factor can be NaN.
_LEAST_PENALTY, _LEAST_STEP_PENALTY = 960, 16
# With a free intercept, the second bound must grow as the units do, and not as their root. So a
# subnetwork with more units than this, which can do without one, trains with its intercept fixed.
_FEW_UNITS = 64
# These subnetworks each open a round, and use the noise that all before them have measured.
_ROUNDS = 0, 1, 3
# The smooth subnetwork's penalty is at least this share of its residual variance.
_LEAST_SMOOTHING = 0.03
# A few groups can choose far too small a penalty by chance, so with groups the share is larger.
# It was found on rows whose inputs and noise drift in time.
_LEAST_GROUPED_SMOOTHING = 0.25


class Subnetwork(NamedTuple):
    """A model and how it does.

    Attributes:
        fitted: its outputs on every row.
        out_of_fold: what those would be on a held-out row, had its readout not seen that row.
        status: of its solve.
    """

    model: Model
    fitted: Array
    out_of_fold: Array
    status: Array


class Ensemble(NamedTuple):
    """What is known of the trained subnetworks so far.

    Attributes:
        fitted: the sum of their outputs on every row.
        out_of_fold: on each row, the mean output of those that held it out.
        holdout_counts: how many of them held out each row.
        noise: the squared error of `out_of_fold`, relative to that of a constant.
        status: the first failure.
    """

    fitted: Array
    out_of_fold: Array
    holdout_counts: Array
    noise: Array
    status: Array


@compiled("shape", "kernel", cold=True)
def init(
    key: Array,
    data: Data,
    fold_rows: Array | None,
    smooth_units: int,
    shape: tuple[int, int, int],
    kernel: Kernel,
) -> tuple[Prepared, Ensemble, Concat]:
    """The prepared rows, an empty ensemble, and the smooth subnetwork's basis."""
    prepared = preparation.prepare(key, data, fold_rows, shape)
    (_, targets, weights), z = prepared.rows, prepared.warped
    totals, present = running_weights(weights), np.arange(shape[1]) < smooth_units
    centers = preparation.centers_on_rows(z, totals, prepared.draws[0, :, 1], present)
    log_widths = preparation.smooth_log_widths(prepared.spread, *centers.shape)
    # An absent unit lies far away, and must not be so wide that it reaches the rows.
    log_widths = jnp.where(present[:, None], log_widths, 0)
    zeros, noise = jnp.zeros_like(targets), jnp.asarray(_FIRST_NOISE, z.dtype)
    empty = Ensemble(zeros, zeros, zeros[:, 0], noise, jnp.int32(Status.OK.value))
    units = Radial(prepared.warp, centers, log_widths, kernel)
    return prepared, empty, concat(prepared.rule, units)


def fit_smooth(
    basis: Concat, prepared: Prepared, fold_rows: Array | None, classify: bool
) -> Subnetwork:
    """The subnetwork whose units stay where they start, with a penalty chosen as `fit` does."""
    if fold_rows is not None:
        alpha, out_of_fold = _cross_fit(basis, prepared, fold_rows)
        return _solve_readout(basis, prepared, alpha)._replace(out_of_fold=out_of_fold)
    model, info = fit_readout(basis, Data(*prepared.rows, None), None)
    smooth = _scored(model, prepared, info.freedom, info.status)
    if classify:
        return smooth
    # A tiny penalty admits huge coefficients that cancel, which any drift in an input upsets.
    return _solve_readout(basis, prepared, _floored(info.alpha, prepared, smooth.fitted))


def train_ensemble(
    prepared: Prepared,
    empty: Ensemble,
    plan: Plan,
    present: np.ndarray,
    kernel: Kernel,
    *,
    grouped: bool,
    trial_runs: int,
    steps: int,
    progress: Progress,
) -> tuple[Ensemble, tuple[Model, Array, Array]]:
    """The ensemble, and a stack of its subnetworks' models, penalties and loss curves.

    Args:
        prepared: the rows.
        empty: the ensemble before any training.
        plan: how to train. Its `method` is `None` for a classifier.
        present: `(subnetworks, units)`, which units are real and not padding.
        kernel: the units' kernel.
        grouped: whether the rows of a fold depend on each other.
        trial_runs: how many more times the first subnetwork is trained, only to measure the noise.
        steps: for each subnetwork.
        progress: is told of the steps taken.
    """
    classify = plan.method is None

    def train_one(ensemble: Ensemble, item: tuple[Array, Array]) -> Any:
        index, own_units = item
        task, params, inputs, alpha = _make_task(
            prepared, ensemble.noise, plan, index, own_units, kernel
        )
        run = minimise(task, params, steps, progress=progress)
        model = _on_raw_inputs(prepared, task, run.answer, inputs)
        if classify or grouped:
            as_trained = _scored(model, prepared, np.zeros((), prepared.size.dtype), empty.status)
        # A regression's readout is solved once more, on all rows. Leverage can then undo the sight
        # of one row, but not that of its whole group.
        final = as_trained if classify else _solve_readout(model.basis, prepared, alpha)
        report = final.fitted, as_trained.fitted if grouped else final.out_of_fold, final.status
        return (index, report, run.diverged), (final.model, alpha, run.losses)

    def add(ensemble: Ensemble, report: Any) -> Ensemble:
        return _add(ensemble, empty, prepared, *report, classify)

    order = np.arange(-trial_runs, len(present), dtype=np.int32).clip(0)
    items, opens_round = (order, present[order]), np.isin(order, _ROUNDS)
    ensemble, stacked = scan_in_rounds(train_one, add, empty, items, opens_round)
    return ensemble, jax.tree.map(lambda leaf: leaf[trial_runs:], stacked)


@compiled()
def _cross_fit(basis: Concat, prepared: Prepared, fold_rows: Array) -> tuple[Array, Array]:
    """The penalty of least error on held-out folds, and each row's output when it is held out."""
    x, targets, weights = prepared.rows
    alpha = choose_by_folds(as_problem(basis, prepared.rows), Penalty(None), fold_rows, True)

    def hold_out(found: Array, fold: Array) -> tuple[Array, Array]:
        held = prepared.folds == fold
        model, _ = fit_readout(basis, Data(x, targets, jnp.where(held, 0, weights), None), alpha)
        fitted = _evaluate(model, prepared, 0 * alpha)[0]
        total_error = matmul(jnp.where(held, weights, 0), fitted - targets)
        return jnp.where(held[:, None], fitted, found), total_error

    outputs, totals = lax.scan(hold_out, jnp.zeros_like(targets), jnp.arange(len(fold_rows)))
    # Dependent errors do not average out. Their sums over folds show the noise that they are worth.
    noise = lax.stop_gradient(jnp.square(totals).mean(axis=1).sum() / prepared.size)
    return jnp.maximum(alpha, _LEAST_GROUPED_SMOOTHING * noise), outputs


@compiled(cold=True)
def _floored(alpha: Array, prepared: Prepared, fitted: Array) -> Array:
    errors = jnp.square(fitted - prepared.rows.targets).mean(axis=1)
    noise = lax.stop_gradient((prepared.rows.weights * errors).sum() / prepared.size)
    return jnp.maximum(alpha, _LEAST_SMOOTHING * noise)


def _solve_readout(basis: Concat, prepared: Prepared, alpha: Array) -> Subnetwork:
    model, info = fit_readout(basis, Data(*prepared.rows, None), alpha)
    return _scored(model, prepared, info.freedom, info.status)


@compiled("kernel", cold=True)
def _make_task(
    prepared: Prepared, noise: Array, plan: Plan, index: Array, present: Array, kernel: Kernel
) -> tuple[Task, Params, Any, Array]:
    """A subnetwork's task and first parameters, the inputs that it sees, and its penalty."""
    (_, targets, weights), dtype = prepared.rows, prepared.size.dtype
    weights, plan = jnp.where(prepared.held_out(index), 0, weights), cast(plan, dtype)
    rows = Rows(Inputs(prepared.warped), targets, weights / weights.sum())
    center_draws, width_draws = prepared.draws[index, :, 0], prepared.draws[index, :, 1:]
    rows, inputs = _screened(rows, width_draws.shape[1], index)
    z, totals = rows.x.value, running_weights(weights)
    spread = jnp.minimum(prepared.spread, z.shape[1])
    centers = preparation.centers_on_rows(z, totals, center_draws, present)
    log_widths = preparation.starting_log_widths(spread, width_draws)
    basis = Radial(identity_scaler(z.shape[1], dtype), centers, log_widths, kernel)

    outputs, one, alpha = targets.shape[1], jnp.ones((), dtype), plan.penalty.alpha
    coef = jnp.zeros((len(present), outputs), dtype)
    model = Model(reformed(basis, pool=True, thaw=False), coef, coef[0], one)
    if plan.method is None:
        model = replace(model, intercept=jnp.log(prepared.class_shares), classes=outputs)
        alpha = _LOGIT_PENALTY * noise**1.5 + _LEAST_LOGIT_PENALTY if alpha is None else alpha
        alpha_per_row, loss_unit = alpha / prepared.size, one
    else:
        eps = jnp.finfo(dtype).eps
        alpha = jnp.maximum(
            _PENALTY_PER_NOISE * noise if alpha is None else alpha.mean(), _LEAST_PENALTY * eps
        )
        if len(present) <= _FEW_UNITS:
            least = _LEAST_STEP_PENALTY / 2 * len(present) * eps
        else:
            least = _LEAST_STEP_PENALTY * len(present) ** 0.5 * eps
            plan = replace(plan, frozen=frozenset({"intercept"}))
        batch = jnp.minimum(prepared.size, plan.batch_size or prepared.size)
        alpha_per_row, loss_unit = jnp.maximum(alpha / batch, least), outputs**0.5 * one
    pooling = _POOLING * spread / prepared.size
    plan = replace(plan, penalty=Penalty(alpha_per_row), pool_widths=pooling)
    seed = (lax.stop_gradient(center_draws[0]) * 2.0**32).astype(np.uint32)
    task = Task(model, rows, None, totals, seed, plan, coef[0], loss_unit)
    return task, task.start(), inputs, alpha


def _screened(rows: Rows, most: int, subnetwork: Array) -> tuple[Rows, Any]:
    """The rows with only the inputs that matter most, and the indices of those inputs.

    An input's score is its squared correlation with the targets (Fan and Lv, 2008), plus that of
    its best product with any input, itself included. So interactions and symmetric effects count.
    """
    (z, _), targets, weights = rows
    if z.shape[1] == most:
        return rows, None
    centred = weights[:, None] * (targets - matmul(weights, targets)[None])
    # Products cost inputs² for each row and output, so the subnetworks take the outputs in turn.
    partners = z * centred[:, subnetwork % centred.shape[1], None]

    def score(columns: Array) -> Array:
        alone, paired = matmul(columns, centred), matmul(columns, partners)
        return sum_of_squares(alone, axis=1) + jnp.square(paired).max(axis=1)

    inputs = lax.top_k(lax.stop_gradient(map_chunks(score, z.T, most)), most)[1]
    return rows._replace(x=Inputs(z[:, inputs])), inputs


@compiled(cold=True)
def _on_raw_inputs(prepared: Prepared, task: Task, params: Params, inputs: Any) -> Model:
    """A trained subnetwork as a model of the raw inputs, with the linear rule at zero."""
    model, count = task.rebuild(params), prepared.warped.shape[1]
    units: Any = settled(model.basis)
    centers, log_widths = units.locations, units.log_widths
    if inputs is not None:
        blank = jnp.zeros((len(centers), count), centers.dtype)
        centers = blank.at[:, inputs].set(centers)
        log_widths = (blank + preparation.IGNORED).at[:, inputs].set(log_widths)
    basis = concat(prepared.rule, Radial(prepared.warp, centers, log_widths, units.kernel))
    coef = jnp.pad(model.coef, [(count, 0), (0, 0)])
    return Model(basis, coef, model.intercept, jnp.ones_like(model.intercept))


def _scored(model: Model, prepared: Prepared, freedom: Any, status: Array) -> Subnetwork:
    fitted, out_of_fold = _evaluate(model, prepared, freedom)
    return Subnetwork(model, fitted, out_of_fold, status)


@compiled()
def _evaluate(model: Model, prepared: Prepared, freedom: Array) -> tuple[Array, Array]:
    """The outputs on every row, and their leave-one-out values at the rows' mean leverage."""
    x, targets, _ = prepared.rows
    fitted = map_chunks(lambda chunk: outputs(model, chunk), x, chunk_rows(len(model.coef)))
    # The solver gives the degrees of freedom no derivative, and a whole number has none.
    leverage = jnp.minimum(jnp.round(freedom) / prepared.size, 0.9)
    return fitted, (fitted - leverage * targets) / (1 - leverage)


@compiled("classify", cold=True)
def _add(
    ensemble: Ensemble,
    empty: Ensemble,
    prepared: Prepared,
    index: Array,
    report: tuple[Array, Array, Array],
    diverged: Array,
    classify: bool,
) -> Ensemble:
    """The ensemble with one more subnetwork. The first replaces its own trial runs."""
    (fitted, own, status), (_, targets, weights) = report, prepared.rows
    held, ensemble = prepared.held_out(index), select(index == 0, empty, ensemble)
    counts = ensemble.holdout_counts + held.astype(weights.dtype)
    change = (own - ensemble.out_of_fold) / nonzero(counts)[:, None]
    out_of_fold = ensemble.out_of_fold + jnp.where(held[:, None], change, 0)

    predicted, variance = out_of_fold, jnp.asarray(targets.shape[1], fitted.dtype)
    if classify:
        predicted = jax.nn.softmax(out_of_fold)
        variance = nonzero(1 - sum_of_squares(prepared.class_shares))
    weights = jnp.where(counts > 0, weights, 0)
    noise = (weights[:, None] * jnp.square(predicted - targets)).sum() / nonzero(weights.sum())
    noise = jnp.where(weights.sum() > 0, jnp.minimum(noise / variance, 1), ensemble.noise)
    status = combine(ensemble.status, combine(first_failure((~diverged, Status.DIVERGED)), status))
    return Ensemble(ensemble.fitted + fitted, out_of_fold, counts, noise, status)
