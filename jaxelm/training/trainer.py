"""Training a model by gradient."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxelm.basis.hidden_layer import Neurons
from jaxelm.core import checks
from jaxelm.core.data import Data
from jaxelm.core.status import Outcome, Status, combine, first_failure
from jaxelm.core.trees import all_finite, cast, float_type, nan_unless, record, select
from jaxelm.core.typing import Numbers, Table
from jaxelm.linalg.solver import METHODS
from jaxelm.model import Model, encoded
from jaxelm.readout.least_squares import check_memory
from jaxelm.runtime.loops import Progress, progress_bar
from jaxelm.runtime.stages import compiled, staged, when
from jaxelm.training.descent import OptState, Run, descend
from jaxelm.training.forms import Form, find_parts, map_parts
from jaxelm.training.objective import Loss, as_model_data, as_penalty, check_loss
from jaxelm.training.optimizers import Optimizer, check_optimizer
from jaxelm.training.parameters import check_freeze
from jaxelm.training.task import READOUT, Plan, Task, objective, prepare_task

# A run has diverged if its loss more than doubles, and also rises by this share of a constant
# prediction's. Sound runs hover above an exact fit, so a ratio alone would flag them. On four real
# tables, Adam at rates up to 0.03 with batches of 32 hovered at up to 0.6 of this limit.
_HARMLESS_RISE = 0.1


@record
class TrainInfo(Outcome):
    """How training went.

    Attributes:
        status: a `Status`; `ok` says whether it is `OK`. Using up the steps is no failure.
        alpha: the penalty used.
        loss: the returned model's `loss` on the training rows.
        losses: `(steps,)`, the `loss` before each step, on that step's batch. After an early
            stop the last value repeats.
        validation_losses: the same on the validation rows, without the penalty; or `None`.
        steps: how many steps were taken.
        opt_state: pass it back to `train` to resume.
    """

    alpha: Array
    loss: Array
    losses: Array
    validation_losses: Array | None
    steps: Array
    opt_state: OptState | None


def train(
    model: Model,
    x: Table,
    y: Table,
    *,
    optimizer: Optimizer,
    steps: int,
    learning_rate: ArrayLike | None = None,
    alpha: Numbers = 0.0,
    key: Array | None = None,
    batch_size: int | None = None,
    weights: Numbers | None = None,
    penalty_weights: Numbers | None = None,
    freeze: str | Iterable[str] = (),
    validation: tuple[Table, ...] | None = None,
    patience: ArrayLike | None = None,
    opt_state: OptState | None = None,
    solve_readout: bool = False,
    method: str = "auto",
    loss: Loss | None = None,
    pool_widths: ArrayLike | None = None,
    move_neurons: bool = False,
    progress: bool = False,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, TrainInfo]:
    """Trains a model's basis and readout by gradient, in a compiled loop that minimises `loss`.

    The optimiser sees standardised inputs and targets, so one learning rate suits any units.
    A run whose loss overflows, or ends at over twice its start, is flagged `DIVERGED` and gives the
    best model that it met. A rise of under a tenth of a constant prediction's loss is allowed.
    JAX cannot differentiate in reverse through a line search.

    Args:
        model: the starting point, usually from `fit`.
        x: `(rows, inputs)` or `(rows,)`.
        y: targets in the shape of the model's predictions, or `(rows,)` labels.
        optimizer: any optax optimiser, such as `optax.adam(1e-2)` or `optax.lbfgs()`. Each new
            one compiles anew; the function `optax.adam`, with `learning_rate`, does not.
        steps: how many steps to take.
        learning_rate: for an `optimizer` that is a function. It may be traced.
        alpha: the penalty on the readout's coefficients, as in `loss`. It may be traced.
        key: a JAX random key, which draws the batches. It is needed only with `batch_size`.
        batch_size: rows per step, drawn with replacement in proportion to their weights.
            `None` takes them all.
        weights: `(rows,)` weights. `None` is all ones.
        penalty_weights: `(units,)` factors on the penalty.
        freeze: the parts to keep bit for bit, as in `partition`.
        validation: `(x, y)` or `(x, y, weights)`. The model that does best on it is returned.
        patience: stop after this many steps without a better validation loss.
        opt_state: `info.opt_state` of an earlier run, to continue it.
        solve_readout: variable projection, for regression: solve the readout in closed form at
            every step, on its batch, and let the optimiser move only the basis.
        method: how that readout is solved, as in `ridge`.
        loss: another error for each row, as in `loss`.
        pool_widths: lets radial units learn their widths together. The loss is multiplied by
            `1 + pool_widths · Σ change² / Σ weight`, over the changes to log widths that the
            units do not share. Try 1. It may be traced.
        move_neurons: train the weights of hidden layers too.
        progress: show a bar, unless the call is under a transform.
        max_bytes: a solve is refused if it needs more memory than this.

    Returns:
        `(model, info)`: a model with the shapes of the first, and a `TrainInfo`, whose `losses`
        are `(steps,)`. Check `info.ok`.

    Example:
        >>> import optax
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> model = je.Model(je.basis.linear(x, standardize=False), np.ones(1), np.zeros(()))
        >>> model, info = je.train(model, x, 2 * x, optimizer=optax.sgd(0.3), steps=50)
        >>> print(np.round(model.coef, 2), info.ok)
        [2.] True
    """
    numeric, data = as_model_data(model, x, y, weights)
    frozen = check_freeze(numeric, freeze)
    penalty = as_penalty(numeric, alpha, penalty_weights)
    if checks.flag("move_neurons", move_neurons) and (
        "basis" in frozen or not find_parts(numeric.basis, Neurons)
    ):
        raise ValueError("move_neurons found no free hidden layer; expected one from basis.random.")
    if frozen >= READOUT | set(numeric.basis.parameters()) and not move_neurons:
        raise ValueError("freeze names every part of the model; expected something left to train.")
    if batch_size is not None:
        batch_size, key = checks.size("batch_size", batch_size), checks.random_key(key)
        batch_size = batch_size if batch_size < len(data.y) else None
    if solve_readout := checks.flag("solve_readout", solve_readout):
        if numeric.classes or loss or frozen & {"coef", "rule"}:
            raise ValueError(
                "solve_readout came with a classifier, another loss or frozen coefficients; "
                "expected a regression model with a free readout, trained on squared errors."
            )
        dtype = float_type(numeric.basis, numeric.coef, data.numbers)
        check_memory(len(data.y), len(numeric.coef), data.output_shape, dtype, penalty, max_bytes)
    if patience is not None:
        patience = checks.positive_number("patience", patience)
        if validation is None:
            raise ValueError("patience came without validation; expected validation=(x, y) too.")
    if pool_widths is not None:
        pool_widths = checks.non_negative_number("pool_widths", pool_widths)
    plan = Plan(
        penalty,
        check_optimizer(optimizer, learning_rate),
        None if batch_size is None else key,
        patience,
        pool_widths,
        batch_size,
        frozen,
        checks.choice("method", method, METHODS) if solve_readout else None,
        check_loss(loss),
        move_neurons,
    )
    steps = checks.size("steps", steps, least=0)
    arguments = numeric, data.padded(), plan, _as_validation(model, validation), opt_state
    with progress_bar(checks.flag("progress", progress), steps, arguments) as tick:
        trained, info = _train(*arguments, steps, tick)
    return replace(trained, encoder=model.encoder, labels=model.labels), info


@staged("steps", "progress")
def _train(
    model: Model,
    data: Data,
    plan: Plan,
    validation: Data | None,
    opt_state: OptState | None,
    steps: int,
    progress: Progress,
) -> tuple[Model, TrainInfo]:
    task, params, valid = prepare_task(model, data, validation, plan)
    run, curves = descend(
        Partial(objective, task), params, plan.optimizer, steps, progress, opt_state, plan.patience
    )
    # The status speaks of the last point. The best is returned if that diverged, or by validation.
    last, good, wants_best = _on_all_rows(task, run, curves[0], False)
    chosen = when(wants_best, lambda: _on_all_rows(task, run, curves[0], wants_best)[0], last)
    return _finish(model, task, run, curves, chosen, good, valid)


@compiled()
def _on_all_rows(task: Task, run: Run, losses: Array, best: Any) -> tuple[Any, Array, Array]:
    """Judges the run's last point, or its `best`, by its loss on all rows.

    Returns:
        The model with that loss and the status of its solve; whether the loss is harmless beside
        the start's; and whether the best point is wanted in place of this one.
    """
    rows, plan = task.batches.rows, task.plan

    def loss_of(model: Model) -> Array:
        return task.error(model, rows) + task.penalty(model)

    params, loss = select(best, run.best[:2], (run.params, losses[-1]))
    solved, status = task.solved(params, rows)
    model = solved.rebuild(params)
    # The loop's losses will do, unless they were those of batches or held the pooling term.
    first = loss_of(task.model) if plan.batch_size else losses[0]
    loss = loss_of(model) if plan.batch_size or plan.pool_widths is not None else loss
    good = all_finite((model, loss)) & (loss - first <= jnp.maximum(abs(first), _HARMLESS_RISE))
    return (model, loss, status), good, ~good | (task.held_out is not None)


@compiled(cold=True)
def _finish(
    start: Model, task: Task, run: Run, curves: Any, chosen: Any, good: Array, valid: Array
) -> tuple[Model, TrainInfo]:
    """The model and its report, in the caller's units.

    `chosen` and `good` come from `_on_all_rows`, and `valid` from `prepare_task`.
    """
    (model, loss, solve_status), plan, unit = chosen, task.plan, task.unit
    start, basis = cast(start, unit.dtype), map_parts(Form.current, model.basis, Form)
    intercept = start.intercept if "intercept" in plan.frozen else model.intercept + task.origin
    model = replace(start, basis=basis, coef=model.coef, intercept=intercept)
    status = first_failure(
        (valid, Status.BAD_INPUT),
        (all_finite((model, loss)), Status.NOT_FINITE),
        (good, Status.DIVERGED),
    )
    curves = [(curve[:-1] * unit * unit).astype(unit.dtype) for curve in curves]
    model, loss, (losses, scores) = nan_unless(
        valid, (model, loss.astype(unit.dtype) * unit * unit, curves)
    )
    scores = None if task.held_out is None else scores
    steps = len(losses) - (run.last_step - run.state.step)
    status = combine(status, solve_status)
    return model, TrainInfo(status, plan.penalty.alpha, loss, losses, scores, steps, run.state)


def _as_validation(model: Model, validation: Any) -> Data | None:
    if validation is None:
        return None
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
        raise TypeError("validation is not a pair or a triple; expected (x, y) or (x, y, weights).")
    try:
        return as_model_data(*encoded(model, *validation[:2]), *validation[2:])[1].padded()
    except ValueError as error:
        raise ValueError(f"In validation, {error}") from None
