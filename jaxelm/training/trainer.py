"""Training a model by gradient."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.core import checks
from jaxelm.core.data import Data
from jaxelm.core.status import Outcome, Status, combine, first_failure
from jaxelm.core.trees import all_finite, cast, float_type, nan_unless
from jaxelm.linalg.solver import METHODS
from jaxelm.model import Model, encoded
from jaxelm.readout.least_squares import check_memory
from jaxelm.runtime.loops import Progress, progress_bar
from jaxelm.runtime.stages import compiled, staged
from jaxelm.training.descent import Descent, OptState
from jaxelm.training.forms import has_neurons
from jaxelm.training.objective import Loss, as_model_data, as_penalty, check_loss
from jaxelm.training.optimizers import Optimizer, check_optimizer
from jaxelm.training.parameters import check_freeze
from jaxelm.training.task import READOUT, Plan, Task, minimise, on_all_rows, pose


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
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
    x: Any,
    y: Any,
    *,
    optimizer: Optimizer,
    steps: int,
    learning_rate: Any = None,
    alpha: Any = 0.0,
    key: Array | None = None,
    batch_size: int | None = None,
    weights: Any = None,
    penalty_weights: Any = None,
    freeze: str | Iterable[str] = (),
    validation: tuple[Any, ...] | None = None,
    patience: Any = None,
    opt_state: OptState | None = None,
    solve_readout: bool = False,
    method: str = "auto",
    loss: Loss | None = None,
    pool_widths: Any = None,
    move_neurons: bool = False,
    progress: bool = False,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, TrainInfo]:
    """Minimises `loss` over the centres, the widths and the readout, in a compiled loop.

    The optimiser sees standardised inputs and targets, so one learning rate suits any units.
    A run whose loss overflows, or ends far above its start, is flagged `DIVERGED` and gives the
    best model that it met. JAX cannot differentiate in reverse through a line search.

    Args:
        model: the starting point, usually from `fit`.
        x: `(rows, inputs)` or `(rows,)`.
        y: values in the form of the model's predictions, or labels.
        optimizer: any optax optimiser, such as `optax.adam(1e-2)` or `optax.lbfgs()`. Each new
            one compiles anew; the function `optax.adam`, with `learning_rate`, does not.
        steps: how many steps to take.
        learning_rate: for an `optimizer` that is a function. It is traced.
        alpha: the penalty, as in `loss`.
        key: draws the batches.
        batch_size: rows per step, drawn with replacement in proportion to their weights.
            `None` takes them all.
        weights: one per row.
        penalty_weights: multiplies `alpha` for each unit.
        freeze: the parts to keep bit for bit, as in `partition`.
        validation: `(x, y)` or `(x, y, weights)`. The model that does best on it is returned.
        patience: stop after this many steps without a better validation loss. It is traced.
        opt_state: `info.opt_state` of an earlier run, to continue it.
        solve_readout: variable projection, for regression: solve the readout in closed form at
            every step, on its batch, and let the optimiser move only the basis.
        method: of that solve, as in `ridge`.
        loss: another error for each row, as in `loss`.
        pool_widths: lets radial units learn their widths together. The loss is multiplied by
            `1 + pool_widths · Σ change² / Σ weight`, over the changes to log widths that the
            units do not share. Try 1. It is traced.
        move_neurons: train the weights of hidden layers too.
        progress: show a bar, unless the call is under a transform.
        max_bytes: a solve is refused if it needs more memory than this.

    Returns:
        `(model, info)`, with a `TrainInfo`.
    """
    bare, data = as_model_data(model, x, y, weights)
    frozen, penalty = check_freeze(bare, freeze), as_penalty(bare, alpha, penalty_weights)
    if checks.flag("move_neurons", move_neurons) and (
        "basis" in frozen or not has_neurons(bare.basis)
    ):
        raise ValueError("move_neurons found no free hidden layer; expected one from basis.random.")
    if frozen >= READOUT | set(bare.basis.parameters()) and not move_neurons:
        raise ValueError("freeze names every part of the model; expected something left to train.")
    if batch_size is not None:
        batch_size, key = checks.size("batch_size", batch_size), checks.random_key(key)
        batch_size = batch_size if batch_size < len(data.y) else None
    if solve_readout := checks.flag("solve_readout", solve_readout):
        if bare.classes or loss or frozen & {"coef", "rule"}:
            raise ValueError(
                "solve_readout came with a classifier, another loss or frozen coefficients; "
                "expected a regression model with a free readout, trained on squared errors."
            )
        dtype = float_type(bare.basis, bare.coef, data.numbers)
        check_memory(len(data.y), len(bare.coef), data.output_shape, dtype, penalty, max_bytes)
    if patience is not None:
        patience = checks.scalar("patience", checks.positive("patience", patience))
        if validation is None:
            raise ValueError("patience came without validation; expected validation=(x, y) too.")
    if pool_widths is not None:
        pool_widths = checks.scalar("pool_widths", checks.non_negative("pool_widths", pool_widths))
    plan = Plan(
        penalty,
        optimizer,
        check_optimizer(optimizer, learning_rate),
        key=None if batch_size is None else key,
        patience=patience,
        pool_widths=pool_widths,
        batch_size=batch_size,
        frozen=frozen,
        method=checks.choice("method", method, METHODS) if solve_readout else None,
        loss=check_loss(loss),
        move_neurons=move_neurons,
    )
    steps = checks.size("steps", steps, least=0)
    arguments = bare, data.padded(), plan, _as_validation(model, validation), opt_state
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
    task, params, valid = pose(model, data, validation, plan)
    run = minimise(task, params, steps, state=opt_state, progress=progress)
    status = Status.OK.value
    if plan.batch_size or plan.method or plan.pool_widths is not None:
        answer, loss, status = on_all_rows(task, run.answer)
        run = run._replace(answer=answer, loss=loss)
    model, info = _finish(model, task, run._replace(state=None), plan.penalty.alpha, valid, status)
    return model, replace(info, opt_state=run.state)


@compiled(cold=True)
def _finish(
    start: Model, task: Task, run: Descent, alpha: Array, valid: Array, solve_status: Array
) -> tuple[Model, TrainInfo]:
    model = task.result(run.answer, cast(start, task.unit.dtype))
    status = first_failure(
        (valid, Status.BAD_INPUT),
        (jnp.isfinite(run.loss), Status.NOT_FINITE),
        (~run.diverged, Status.DIVERGED),
        (all_finite(model), Status.NOT_FINITE),
    )
    curves = jax.tree.map(lambda a: a * task.unit * task.unit, (run.loss, run.losses, run.scores))
    model, (loss, losses, scores) = nan_unless(valid, (model, curves))
    alpha = jnp.asarray(alpha, task.unit.dtype)
    return model, TrainInfo(
        combine(status, solve_status), alpha, loss, losses, scores, run.steps, None
    )


def _as_validation(model: Model, validation: Any) -> Data | None:
    if validation is None:
        return None
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
        raise TypeError("validation is not a pair or a triple; expected (x, y) or (x, y, weights).")
    try:
        return as_model_data(*encoded(model, *validation[:2]), *validation[2:])[1].padded()
    except ValueError as error:
        raise ValueError(f"In validation, {error}") from None
