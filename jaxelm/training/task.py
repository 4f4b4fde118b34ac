"""A model, its rows and a plan, as the objective that `descend` minimises."""

from dataclasses import field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxelm.basis.base import STATIC
from jaxelm.basis.hidden_layer import Neurons
from jaxelm.basis.radial_units import Radial
from jaxelm.core.data import Data, Inputs, Rows
from jaxelm.core.status import Status
from jaxelm.core.trees import all_finite, all_non_negative, cast, float_type, record
from jaxelm.geometry.scaling import scaler_and_varying
from jaxelm.linalg.products import nonzero, norm
from jaxelm.linalg.solver import solve
from jaxelm.linalg.step3_solve.solution import Penalty
from jaxelm.model import Model
from jaxelm.readout.fitting import as_problem
from jaxelm.readout.least_squares import valid_penalty
from jaxelm.runtime.stages import compiled
from jaxelm.training.batches import Batches, make_batches
from jaxelm.training.descent import Point
from jaxelm.training.forms import as_form, map_parts, with_pooling
from jaxelm.training.objective import (
    Loss,
    penalty_on,
    row_errors,
    shared_rows,
    sum_over_rows,
    summed_error,
    total_error,
)
from jaxelm.training.optimizers import CheckedOptimizer
from jaxelm.training.parameters import Params, to_model, to_params

READOUT = frozenset({"coef", "intercept"})


@record
class Plan:
    """The checked options of `train`, which documents most of them.

    Attributes:
        frozen: the names of what stays fixed.
        method: how the readout is solved at each step, or `None` if the optimiser moves it.
    """

    penalty: Penalty
    optimizer: CheckedOptimizer
    key: Any
    patience: Any
    pool_widths: Any
    batch_size: int | None = field(metadata=STATIC)
    frozen: frozenset[str] = field(metadata=STATIC)
    method: str | None = field(metadata=STATIC)
    loss: Loss | None = field(metadata=STATIC)
    move_neurons: bool = field(metadata=STATIC)


class Task(NamedTuple):
    """A training problem in standardised coordinates.

    Attributes:
        model: the start, with outputs measured from `origin` and a `scale` for each.
        batches: of rows whose weights sum to one, and whose targets are measured from `origin`.
        held_out: the validation rows in the same form, or `None`.
        plan: the options.
        total_weight: the sum of the weights as they were given, which divides the penalties.
        origin: the mean of a regression's targets.
        unit: the loss is divided by `unit²`, which makes that of a constant prediction about 1.
    """

    model: Model
    batches: Batches
    held_out: Rows | None
    plan: Plan
    total_weight: Array
    origin: Array
    unit: Array

    def start(self) -> Params:
        """The first values of the parameters that the optimiser moves."""
        frozen = self.plan.frozen
        return to_params(self.model, 0.0, frozen | READOUT if self.plan.method else frozen)

    def rebuild(self, params: Params) -> Model:
        """The model with these parameters, which may have vectors of one in place of scalars."""
        params = jax.tree.map(lambda new, old: new.reshape(old.shape), params, self.start())
        return to_model(self.model, 0.0, params)

    def error(self, model: Model, rows: Rows) -> Array:
        """The mean error on some rows."""
        return total_error(model, rows, self.plan.loss, self.unit)

    def penalty(self, model: Model) -> Array:
        """The penalty on the readout."""
        return penalty_on(model, self.plan.penalty, self.unit) / self.total_weight

    def solved(self, params: Params, rows: Rows) -> tuple["Task", Any]:
        """The task with the best readout for these parameters and rows, and the solver's status.

        A task whose optimiser moves the readout stays as it is.
        """
        if self.plan.method is None:
            return self, Status.OK.value
        model, fixed = self.model, "intercept" in self.plan.frozen
        # A frozen intercept is taken off the targets, and the rest is solved without one.
        kept = fixed * model.intercept
        rows = Rows(rows.x, rows.targets - kept.reshape(1, -1), rows.weights * self.total_weight)
        problem = as_problem(self.rebuild(params).basis, rows)
        best = solve(problem, self.plan.penalty, not fixed, self.plan.method)
        coef, intercept = best.coef.reshape(model.coef.shape), best.intercept.reshape(kept.shape)
        model = replace(model, coef=coef, intercept=kept + intercept)
        return self._replace(model=model), best.status()


@compiled(cold=True)
def prepare_task(
    model: Model, data: Data, validation: Data | None, plan: Plan
) -> tuple[Task, Params, Array]:
    """The task, the parameters to start from, and whether the arguments are valid."""
    dtype = float_type(model.basis, model.coef, data.numbers)
    model, plan = cast((model, plan), dtype)
    valid = data.rows(dtype).valid & valid_penalty(plan.penalty) & all_finite(model)
    valid &= all_non_negative((plan.optimizer, plan.pool_widths))
    valid &= validation is None or validation.rows(dtype).valid
    valid &= plan.patience is None or plan.patience > 0

    rows, total_weight = shared_rows(data, dtype)
    origin, scale, unit = _target_scales(model, rows, plan.loss)

    def centred(rows: Rows) -> Rows:
        return rows._replace(targets=rows.targets - origin.reshape(1, -1))

    held_out = None if validation is None else centred(shared_rows(validation, dtype)[0])
    # The kinds of part that are trained as a `Form`.
    reformed = (Radial,) * (plan.pool_widths is not None) + (Neurons,) * plan.move_neurons
    basis = map_parts(as_form, model.basis, reformed)
    model = replace(model, basis=basis, intercept=model.intercept - origin, scale=scale)
    seed = plan.batch_size and jax.random.bits(plan.key, dtype=np.uint32)
    batches = make_batches(centred(rows), plan.batch_size, seed)
    task = Task(model, batches, held_out, plan, total_weight, origin, unit)
    # Some optimisers, such as SM3, need each parameter to have an axis.
    return task, jax.tree.map(jnp.atleast_1d, task.start()), valid


def objective(task: Task, params: Params, step: Array) -> Point:
    """The loss and its gradient on one step's batch.

    With variable projection (Golub and Pereyra, 1973), the readout is solved first. The loss is
    stationary in a solved readout, so the gradient need not pass through it.
    """
    rows = task.batches(step)
    task, plan = task.solved(params, rows)[0], task.plan

    def of_chunk(x: Inputs, y: Array, weights: Array) -> tuple[Array, Params]:
        # Each chunk is differentiated at once, so that its features are neither kept nor remade.
        return jax.value_and_grad(
            lambda free: summed_error(task.rebuild(free), x, y, weights, plan.loss, task.unit)
        )(params)

    def penalised(error: Array, free: Params) -> Array:
        model = task.rebuild(free)
        loss = error + task.penalty(model)
        if plan.pool_widths is None:
            return loss
        return with_pooling(loss, model.basis, plan.pool_widths / task.total_weight)

    error, of_error = sum_over_rows(of_chunk, rows, len(task.model.coef))
    # The chain rule joins the error's gradient to that of the penalties.
    loss, (slope, of_penalties) = jax.value_and_grad(penalised, (0, 1))(error, params)
    score = None if task.held_out is None else task.error(task.rebuild(params), task.held_out)
    return Point(loss, optax.tree.add_scale(of_penalties, slope, of_error), score)


def _target_scales(model: Model, rows: Rows, loss: Loss | None) -> tuple[Array, Array, Array]:
    """`Task.origin`, the size of each output, and `Task.unit`."""
    origin = jnp.zeros_like(model.intercept, rows.weights.dtype)
    if loss is not None:
        # The caller's loss sees uncentred values. Its size is that of predicting zero.
        errors = row_errors(model, 0 * rows.targets, rows.targets, loss, 1)
        size = (rows.weights[:, None] * jnp.abs(errors)).sum()
        return origin, model.scale + origin, jnp.where(size < jnp.inf, nonzero(size), 1) ** 0.5
    if model.classes is not None:
        return origin, model.scale + origin, jnp.ones((), origin.dtype)
    scaler, varies = scaler_and_varying(Inputs(rows.targets), rows.weights)
    # A constant target has no size of its own, so the model's stands in.
    scale = jnp.where(varies, scaler.scale, nonzero(jnp.ravel(model.scale)))
    return scaler.shift.reshape(origin.shape), scale.reshape(origin.shape), norm(scale)
