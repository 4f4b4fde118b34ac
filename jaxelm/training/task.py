"""A model, its rows and a plan, as the objective that `descend` minimises."""

from dataclasses import field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import Partial

from jaxelm.basis.base import STATIC
from jaxelm.core.data import Data, Inputs, Rows
from jaxelm.core.hashing import hashed_uniform
from jaxelm.core.trees import all_finite, cast, float_type, record
from jaxelm.geometry.scaling import draw_rows, running_weights, scaler_and_varying
from jaxelm.linalg.products import nonzero, norm
from jaxelm.linalg.solver import solve
from jaxelm.linalg.step3_solve.solution import Penalty
from jaxelm.model import Model
from jaxelm.readout.fitting import as_problem
from jaxelm.readout.least_squares import valid_penalty
from jaxelm.runtime.chunks import take_rows
from jaxelm.runtime.stages import compiled
from jaxelm.training.descent import Descent, Point, descend, ended_well
from jaxelm.training.forms import reformed, settled, unshared_squares
from jaxelm.training.objective import (
    Loss,
    penalty_on,
    row_errors,
    shared_rows,
    sum_over_rows,
    summed_error,
    total_error,
)
from jaxelm.training.optimizers import Optimizer
from jaxelm.training.parameters import Params, to_model, to_params

READOUT = frozenset({"coef", "intercept"})


@record
class Plan:
    """The checked options of `train`, which documents most of them.

    Attributes:
        coef_pace: the coefficients move this many times as fast as the other parameters.
        frozen: the names of what stays fixed.
        method: how the readout is solved at each step, or `None` if the optimiser moves it.
    """

    penalty: Penalty
    optimizer: Optimizer = field(metadata=STATIC)
    learning_rate: Any = None
    key: Any = None
    patience: Any = None
    pool_widths: Any = None
    coef_pace: Any = 1.0
    batch_size: int | None = field(default=None, metadata=STATIC)
    frozen: frozenset[str] = field(default=frozenset(), metadata=STATIC)
    method: str | None = field(default=None, metadata=STATIC)
    loss: Loss | None = field(default=None, metadata=STATIC)
    move_neurons: bool = field(default=False, metadata=STATIC)


class Task(NamedTuple):
    """A training problem in standardised coordinates.

    Attributes:
        model: the start, with outputs measured from `origin` and a `scale` for each.
        rows: with weights that sum to one, and targets measured from `origin`.
        held_out: the validation rows in the same form, or `None`.
        totals: the running totals of the weights, if batches are drawn.
        seed: 32 random bits, which choose the batches.
        plan: the options, with `alpha` and `pool_widths` divided by the total weight.
        origin: the mean of a regression's targets.
        unit: the loss is divided by `unit²`, which makes that of a constant prediction about 1.
    """

    model: Model
    rows: Rows
    held_out: Rows | None
    totals: Any
    seed: Any
    plan: Plan
    origin: Array
    unit: Array

    def rebuild(self, params: Params) -> Model:
        """The model with these parameters, in the task's coordinates."""
        if "coef" in params:
            params = params | {"coef": params["coef"] * self.plan.coef_pace}
        like = self.model.basis.parameters() | {"intercept": self.origin}
        shaped = {
            name: jax.tree.map(lambda new, old: new.reshape(jnp.shape(old)), params[name], old)
            for name, old in like.items()
            if name in params
        }
        return to_model(self.model, 0.0, params | shaped)

    def parameters(self, model: Model) -> Params:
        """The inverse of `rebuild`. Scalars become vectors, since some optimisers need an axis."""
        params = jax.tree.map(jnp.atleast_1d, to_params(model, 0.0, self.plan.frozen))
        return params | ({"coef": params["coef"] / self.plan.coef_pace} if "coef" in params else {})

    def start(self) -> Params:
        """The first values of the parameters that the optimiser moves."""
        solved = READOUT if self.plan.method else ()
        return {k: v for k, v in self.parameters(self.model).items() if k not in solved}

    def error(self, params: Params, rows: Rows) -> Array:
        """The mean error on some rows."""
        return total_error(self.rebuild(params), rows, self.plan.loss, self.unit)

    def penalty(self, params: Params) -> Array:
        """The penalty on the readout."""
        return penalty_on(self.rebuild(params), self.plan.penalty, self.unit)

    def batch(self, step: Array) -> Rows:
        """The rows of one step."""
        size, dtype = self.plan.batch_size, self.unit.dtype
        if size is None:
            return self.rows
        # One row from each of `size` even slices of the total weight, at a random place in it.
        counters = self.seed + step.astype(np.uint32) * size + np.arange(size, dtype=np.uint32)
        fractions = (np.arange(1, size + 1, dtype=dtype) - hashed_uniform(counters, dtype)) / size
        x, targets = take_rows(self.rows[:2], draw_rows(self.totals, fractions))
        return Rows(x, targets, jnp.full(size, 1 / size, dtype))

    def solve(self, params: Params, rows: Rows) -> tuple[Params, Array]:
        """The best readout on some rows, as parameters, and the solver's status."""
        model = self.rebuild(params)
        fit_intercept = "intercept" not in self.plan.frozen
        if not fit_intercept:
            rows = rows._replace(targets=rows.targets - model.intercept.reshape(1, -1))
        problem = as_problem(model.basis, rows)
        best = solve(problem, self.plan.penalty, fit_intercept, str(self.plan.method))
        coef = best.coef.reshape(model.coef.shape)
        intercept = best.intercept.reshape(self.origin.shape)
        params = self.parameters(replace(model, coef=coef, intercept=intercept))
        readout = {name: params[name] for name in READOUT - self.plan.frozen}
        return readout, best.status()

    def result(self, params: Params, start: Model) -> Model:
        """The trained model in the caller's units."""
        model = self.rebuild(params)
        intercept = model.intercept + self.origin if "intercept" in params else start.intercept
        return replace(start, basis=settled(model.basis), coef=model.coef, intercept=intercept)


@compiled(cold=True)
def prepare_task(
    model: Model, data: Data, validation: Data | None, plan: Plan
) -> tuple[Task, Params, Array]:
    """The task, the parameters to start from, and whether the arguments are valid."""
    dtype = float_type(model.basis, model.coef, data.numbers)
    model, plan = cast((model, plan), dtype)
    # The root of a negative number is NaN, so one test finds both faults.
    roots = jax.tree.map(jnp.sqrt, (plan.learning_rate, plan.pool_widths))
    valid = data.rows(dtype).valid & valid_penalty(plan.penalty) & all_finite((model, roots))
    valid &= True if validation is None else validation.rows(dtype).valid
    valid &= True if plan.patience is None else plan.patience > 0

    rows, total_weight = shared_rows(data, dtype)
    origin, scale, unit = _target_scales(model, rows, plan.loss)

    def centred(rows: Rows) -> Rows:
        return rows._replace(targets=rows.targets - origin.reshape(1, -1))

    held_out = None if validation is None else centred(shared_rows(validation, dtype)[0])
    basis = reformed(model.basis, plan.pool_widths is not None, plan.move_neurons)
    model = replace(model, basis=basis, intercept=model.intercept - origin, scale=scale)
    alpha, pooling = jax.tree.map(
        lambda a: a / total_weight, (plan.penalty.alpha, plan.pool_widths)
    )
    plan = replace(plan, penalty=plan.penalty._replace(alpha=alpha), pool_widths=pooling)
    totals = seed = None
    if plan.batch_size is not None:
        totals = running_weights(rows.weights)
        seed = jax.random.bits(plan.key, dtype=np.uint32)
    task = Task(model, centred(rows), held_out, totals, seed, plan, origin, unit)
    return task, task.start(), valid


def minimise(task: Task, params: Params, steps: int, **options: Any) -> Descent:
    """Runs `descend` on a task, with any further `options` of `descend`."""
    return descend(
        Partial(_objective, task),
        params,
        task.plan.optimizer,
        steps,
        learning_rate=task.plan.learning_rate,
        patience=task.plan.patience,
        confirm=None if task.plan.batch_size is None else Partial(_ended_well_on_all_rows, task),
        **options,
    )


def _objective(task: Task, params: Params, step: Array) -> Point:
    """The loss and its gradient on one step's batch.

    With variable projection (Golub and Pereyra, 1973), the readout is solved first.
    """
    rows, plan = task.batch(step), task.plan
    # The loss is stationary in a solved readout, so the gradient need not pass through it.
    solved = task.solve(params, rows)[0] if plan.method else {}

    def of_chunk(x: Inputs, y: Array, weights: Array) -> tuple[Array, Params]:
        # Each chunk is differentiated at once, so that its features are neither kept nor remade.
        return jax.value_and_grad(
            lambda free: summed_error(
                task.rebuild(free | solved), x, y, weights, plan.loss, task.unit
            )
        )(params)

    value, gradient = optax.tree.add(
        sum_over_rows(of_chunk, rows, len(task.model.coef)),
        jax.value_and_grad(lambda free: task.penalty(free | solved))(params),
    )
    if plan.pool_widths is not None:
        # The loss is multiplied by `1 + pool_widths · squares`, so that pooling is weak where
        # there is little noise. The product rule gives the gradient.
        squares, of_squares = jax.value_and_grad(
            lambda free: unshared_squares(task.rebuild(free).basis)
        )(params)
        strength = plan.pool_widths * jnp.abs(value)
        factor = 1 + plan.pool_widths * jnp.sign(value) * squares
        gradient = jax.tree.map(lambda a, b: factor * a + strength * b, gradient, of_squares)
        value *= factor
    score = None if task.held_out is None else task.error(params | solved, task.held_out)
    return Point(value, gradient, params | solved, score)


@compiled()
def _ended_well_on_all_rows(task: Task, params: Params) -> Array:
    """`ended_well` for the loss on all rows, since the last batch may have held outliers."""
    first, last = (task.error(each, task.rows) + task.penalty(each) for each in ({}, params))
    return ended_well(last, first)


@compiled()
def evaluate_on_all_rows(task: Task, params: Params) -> tuple[Params, Array, Any]:
    """The parameters with any solved readout from all rows, their loss, and that solve's status."""
    solved, status = task.solve(params, task.rows) if task.plan.method else ({}, 0)
    params = params | solved
    return params, task.error(params, task.rows) + task.penalty(params), status


def _target_scales(model: Model, rows: Rows, loss: Loss | None) -> tuple[Array, Array, Array]:
    """`Task.origin`, the size of each output, and `Task.unit`."""
    zero = jnp.zeros_like(model.intercept, rows.weights.dtype)
    if loss is not None:
        errors = row_errors(model, 0 * rows.targets, rows.targets, loss, 1)
        size = (rows.weights[:, None] * jnp.abs(errors)).sum()
        return zero, model.scale + zero, jnp.where(size < jnp.inf, nonzero(size), 1) ** 0.5
    if model.classes is not None:
        return zero, model.scale + zero, jnp.ones((), zero.dtype)
    scaler, varies = scaler_and_varying(Inputs(rows.targets), rows.weights)
    # A constant target has no size of its own, so the model's stands in.
    scale = jnp.where(varies, scaler.scale, nonzero(jnp.ravel(model.scale)))
    return scaler.shift.reshape(zero.shape), scale.reshape(zero.shape), norm(scale)
