"""The small networks that `fit_rbf` adds up: several trained ones, and one smooth one.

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
from jaxelm.linalg.products import matmul, nonzero
from jaxelm.linalg.step3_solve.solution import Penalty
from jaxelm.model import Model, outputs
from jaxelm.models.rbf import preparation
from jaxelm.models.rbf.preparation import Table
from jaxelm.readout.fitting import fit_readout
from jaxelm.runtime.chunks import chunk_rows, map_chunks
from jaxelm.runtime.loops import scan_in_rounds
from jaxelm.runtime.stages import compiled
from jaxelm.training.forms import reformed, settled
from jaxelm.training.parameters import Params
from jaxelm.training.task import Plan, Task, minimise

# The share of the targets' variance that counts as noise until some member has been judged.
_FIRST_NOISE = 0.2
# `pool_widths` for each input.
_POOLING = 0.15
# The least penalty in roundings: of a member's readout; and for each √unit, of a step's normal
# equations, whose factor is NaN if their rounding outweighs it.
_LEAST_PENALTY, _LEAST_STEP_PENALTY = 960, 16
# A free intercept makes that rounding grow as the units do. More than these can do without it.
_FEW_UNITS = 64
# The members that open a round.
_ROUNDS = 0, 1, 3
# The smooth member's least penalty, in residual variances.
_LEAST_SMOOTHING = 0.03


class Member(NamedTuple):
    """A model and how it does.

    Attributes:
        fitted: its outputs on every row.
        unseen: the same, had its readout not seen the row, estimated from the mean leverage.
        status: of its solve.
    """

    model: Model
    fitted: Array
    unseen: Array
    status: Array


class Tally(NamedTuple):
    """The trained members so far.

    Attributes:
        fitted: the sum of their outputs on every row.
        unseen: the mean of their outputs on the rows that they held out.
        judges: how many of them held out each row.
        noise: the squared error of `unseen`, relative to a constant's.
        status: the first failure.
    """

    fitted: Array
    unseen: Array
    judges: Array
    noise: Array
    status: Array


@compiled("shape", "kernel", cold=True)
def begin(
    key: Array, data: Data, smooth_units: int, shape: tuple[int, int, int], kernel: Kernel
) -> tuple[Table, Tally, Concat]:
    """The table, an empty tally, and the smooth member's basis."""
    table = preparation.prepare(key, data, shape)
    (_, targets, weights), z = table.rows, table.warped
    totals, present = running_weights(weights), np.arange(shape[1]) < smooth_units
    centers = preparation.centers_on_rows(z, totals, table.fractions[0, :, 1], present)
    log_widths = preparation.smooth_log_widths(table.spread, *centers.shape)
    # Only a width that reaches no row makes a unit absent.
    log_widths = jnp.where(present[:, None], log_widths, 0)
    none, noise = jnp.zeros_like(targets), jnp.asarray(_FIRST_NOISE, z.dtype)
    tally = Tally(none, none, none[:, 0], noise, jnp.int32(Status.OK.value))
    return table, tally, concat(table.rule, Radial(table.warp, centers, log_widths, kernel))


def smooth_member(basis: Concat, table: Table, classify: bool) -> Member:
    """The member whose units stay where they start, and whose penalty the evidence chooses."""
    model, info = fit_readout(basis, Data(*table.rows, None), None)
    member = _member(model, table, info.freedom, info.status)
    if classify:
        return member
    # That choice admits huge coefficients that cancel, which the least drift in an input upsets.
    return _in_closed_form(basis, table, _floored(info.alpha, table, member.fitted))


@compiled(cold=True)
def _floored(alpha: Array, table: Table, fitted: Array) -> Array:
    errors = jnp.square(fitted - table.rows.targets).mean(axis=1)
    noise = lax.stop_gradient((table.rows.weights * errors).sum() / table.size)
    return jnp.maximum(alpha, _LEAST_SMOOTHING * noise)


def _in_closed_form(basis: Concat, table: Table, alpha: Array) -> Member:
    model, info = fit_readout(basis, Data(*table.rows, None), alpha)
    return _member(model, table, info.freedom, info.status)


def train_members(
    table: Table,
    empty: Tally,
    plan: Plan,
    present: np.ndarray,
    pilots: int,
    kernel: Kernel,
    **options: Any,
) -> tuple[Tally, tuple[Model, Array, Array]]:
    """The tally, and a stack of the members' models, penalties and loss curves.

    They are trained in rounds, each at the noise that the rounds before it measured. The first
    member is trained `pilots` more times, only to measure it.
    """

    def train(tally: Tally, own: tuple[Array, Array]) -> Any:
        task, params, inputs, alpha = _start(table, tally.noise, plan, *own, kernel)
        run = minimise(task, params, **options)
        model = _on_raw_inputs(table, task, run.answer, inputs)
        if plan.method:
            member = _in_closed_form(model.basis, table, alpha)
        else:
            member = _member(model, table, np.zeros((), table.size.dtype), empty.status)
        return (own[0], member[1:], run.diverged), (member.model, alpha, run.losses)

    def count(tally: Tally, verdict: Any) -> Tally:
        return _count(tally, empty, table, *verdict, plan.method is None)

    order = np.arange(-pilots, len(present), dtype=np.int32).clip(0)
    each, opens_round = (order, present[order]), np.isin(order, _ROUNDS)
    tally, stacked = scan_in_rounds(train, count, empty, each, opens_round)
    return tally, jax.tree.map(lambda leaf: leaf[pilots:], stacked)


@compiled("kernel", cold=True)
def _start(
    table: Table, noise: Array, plan: Plan, index: Array, present: Array, kernel: Kernel
) -> tuple[Task, Params, Any, Array]:
    """A member's task and first parameters, the inputs that it sees, and its penalty."""
    (_, targets, weights), dtype, classify = table.rows, table.size.dtype, plan.method is None
    weights, plan = jnp.where(table.held_out(index), 0, weights), cast(plan, dtype)
    rows = Rows(Inputs(table.warped), targets, weights / weights.sum())
    place, jitter = table.fractions[index, :, 0], table.fractions[index, :, 1:]
    rows, inputs = _screened(rows, jitter.shape[1])
    z, totals = rows.x.value, running_weights(weights)
    spread = jnp.minimum(table.spread, z.shape[1])
    centers = preparation.centers_on_rows(z, totals, place, present)
    log_widths = preparation.starting_log_widths(spread, jitter)
    basis = Radial(identity_scaler(z.shape[1], dtype), centers, log_widths, kernel)

    width, one, alpha = targets.shape[1], jnp.ones((), dtype), plan.penalty.alpha
    coef = jnp.zeros((len(present), width), dtype)
    model = Model(reformed(basis, pool=True, thaw=False), coef, coef[0], one)
    if classify:
        model = replace(model, intercept=jnp.log(table.shares), classes=width)
        alpha = 0.15 * noise**1.5 + 1e-4 if alpha is None else alpha
        relative, unit = alpha / table.size, one
    else:
        # Under a prior of about unit variance on each coefficient, the penalty is the noise.
        eps = jnp.finfo(dtype).eps
        alpha = jnp.maximum(1.2 * noise if alpha is None else alpha.mean(), _LEAST_PENALTY * eps)
        if len(present) <= _FEW_UNITS:
            least = _LEAST_STEP_PENALTY / 2 * len(present) * eps
        else:
            least = _LEAST_STEP_PENALTY * len(present) ** 0.5 * eps
            plan = replace(plan, frozen=frozenset({"intercept"}))
        batch = jnp.minimum(table.size, plan.batch_size or table.size)
        relative, unit = jnp.maximum(alpha / batch, least), width**0.5 * one
    plan = replace(plan, penalty=Penalty(relative), pool_widths=_POOLING * spread / table.size)
    seed = (lax.stop_gradient(place[0]) * 2.0**32).astype(np.uint32)
    task = Task(model, rows, None, totals, seed, plan, coef[0], unit)
    return task, task.start(), inputs, alpha


def _screened(rows: Rows, most: int) -> tuple[Rows, Any]:
    """The rows with only the inputs that correlate most with the targets (Fan and Lv, 2008)."""
    (z, _), targets, weights = rows
    if z.shape[1] == most:
        return rows, None
    centred = weights[:, None] * (targets - matmul(weights, targets)[None])
    inputs = lax.top_k(lax.stop_gradient(jnp.square(matmul(centred.T, z)).sum(axis=0)), most)[1]
    return rows._replace(x=Inputs(z[:, inputs])), inputs


@compiled(cold=True)
def _on_raw_inputs(table: Table, task: Task, params: Params, inputs: Any) -> Model:
    """A trained network as a member, with the linear rule at zero."""
    model, width = task.rebuild(params), table.warped.shape[1]
    units: Any = settled(model.basis)
    centers, log_widths = units.locations, units.log_widths
    if inputs is not None:
        blank = jnp.zeros((len(centers), width), centers.dtype)
        centers = blank.at[:, inputs].set(centers)
        log_widths = (blank + preparation.IGNORED).at[:, inputs].set(log_widths)
    basis = concat(table.rule, Radial(table.warp, centers, log_widths, units.kernel))
    coef = jnp.pad(model.coef, [(width, 0), (0, 0)])
    return Model(basis, coef, model.intercept, jnp.ones_like(model.intercept))


def _member(model: Model, table: Table, freedom: Any, status: Array) -> Member:
    fitted, unseen = _evaluate(model, table, freedom)
    return Member(model, fitted, unseen, status)


@compiled()
def _evaluate(model: Model, table: Table, freedom: Array) -> tuple[Array, Array]:
    x, targets, _ = table.rows
    fitted = map_chunks(lambda chunk: outputs(model, chunk), x, chunk_rows(len(model.coef)))
    # The solver gives the degrees of freedom no derivative, and a whole number has none.
    leverage = jnp.minimum(jnp.round(freedom) / table.size, 0.9)
    return fitted, (fitted - leverage * targets) / (1 - leverage)


@compiled("classify", cold=True)
def _count(
    tally: Tally,
    empty: Tally,
    table: Table,
    index: Array,
    member: Any,
    diverged: Array,
    classify: bool,
) -> Tally:
    (fitted, unseen, status), (_, targets, weights) = member, table.rows
    held, tally = table.held_out(index), select(index == 0, empty, tally)
    judges = tally.judges + held.astype(weights.dtype)
    change = (unseen - tally.unseen) / nonzero(judges)[:, None]
    unseen = tally.unseen + jnp.where(held[:, None], change, 0)

    guess, variance = unseen, jnp.asarray(targets.shape[1], unseen.dtype)
    if classify:
        guess, variance = jax.nn.softmax(unseen), nonzero(1 - jnp.square(table.shares).sum())
    weights = jnp.where(judges > 0, weights, 0)
    noise = (weights[:, None] * jnp.square(guess - targets)).sum() / nonzero(weights.sum())
    noise = jnp.where(weights.sum() > 0, jnp.minimum(noise / variance, 1), tally.noise)
    status = combine(tally.status, combine(first_failure((~diverged, Status.DIVERGED)), status))
    return Tally(tally.fitted + fitted, unseen, judges, noise, status)
