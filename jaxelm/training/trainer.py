"""Training a model by gradient."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxelm.core import checks
from jaxelm.core.chunks import take_rows
from jaxelm.core.data import Data, Inputs, Rows
from jaxelm.core.stages import compiled
from jaxelm.core.status import Outcome, Status, combine, first_failure
from jaxelm.core.transforms import all_finite, cast, float_type, nan_unless
from jaxelm.geometry.scaling import fit_scaler
from jaxelm.linalg.products import nonzero, norm
from jaxelm.linalg.solution import Penalty
from jaxelm.model import Model, check_model
from jaxelm.readout.fitting import fit_readout
from jaxelm.readout.least_squares import check_memory, valid_penalty
from jaxelm.training.descent import (
    Optimizer,
    OptState,
    Point,
    build_optimizer,
    check_optimizer,
    descend,
)
from jaxelm.training.objective import (
    as_model_data,
    as_penalty,
    penalty_on,
    shared_rows,
    sum_over_rows,
    summed_error,
    total_error,
)
from jaxelm.training.parameters import Params, check_freeze, to_model, to_params

_READOUT = frozenset({"coef", "intercept"})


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
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, TrainInfo]:
    """Minimises `loss` over the centres, the widths and the readout, in one compiled loop.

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
            every step, and let the optimiser move only the basis.
        max_bytes: such a solve is refused if it needs more memory than this.

    Returns:
        `(model, info)`, with a `TrainInfo`.
    """
    data = as_model_data(check_model(model), x, y, weights)
    frozen, penalty = check_freeze(model, freeze), as_penalty(model, alpha, penalty_weights)
    if frozen >= _READOUT | set(model.basis.parameters()):
        raise ValueError("freeze names every part of the model; expected something left to train.")
    if batch_size is not None:
        batch_size, key = checks.size("batch_size", batch_size), checks.random_key(key)
    solve_readout = checks.flag("solve_readout", solve_readout)
    if solve_readout and (model.classes or batch_size or frozen & {"coef", "rule"}):
        raise ValueError(
            "solve_readout came with a classifier, batch_size or frozen coefficients; expected a "
            "regression model with a free readout, trained on all rows at once."
        )
    if solve_readout:
        dtype = float_type(model.basis, model.coef, data.numbers)
        check_memory(len(data.y), len(model.coef), data.output_shape, dtype, penalty, max_bytes)
    if patience is not None:
        patience = checks.scalar("patience", checks.positive("patience", patience))
        if validation is None:
            raise ValueError("patience came without validation; expected validation=(x, y) too.")
    return train_model(
        model,
        data,
        penalty,
        check_optimizer(optimizer, learning_rate),
        optimizer=optimizer,
        steps=checks.size("steps", steps, least=0),
        frozen=frozen,
        key=None if batch_size is None else key,
        batch_size=batch_size,
        validation=None if validation is None else _as_validation(model, validation),
        patience=patience,
        opt_state=opt_state,
        solve_readout=solve_readout,
    )


def _as_validation(model: Model, validation: Any) -> Data:
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
        raise TypeError("validation is not a pair or a triple; expected (x, y) or (x, y, weights).")
    try:
        return as_model_data(model, *validation)
    except ValueError as error:
        raise ValueError(f"In validation, {error}") from None


@compiled("optimizer", "steps", "frozen", "batch_size", "solve_readout", "keep_best", "balanced")
def train_model(
    model: Model,
    data: Data,
    penalty: Penalty,
    learning_rate: Any,
    *,
    optimizer: Optimizer,
    steps: int,
    frozen: frozenset[str] = frozenset(),
    key: Array | None = None,
    batch_size: int | None = None,
    validation: Data | None = None,
    patience: Any = None,
    opt_state: OptState | None = None,
    solve_readout: bool = False,
    keep_best: bool = False,
    balanced: bool = False,
) -> tuple[Model, TrainInfo]:
    """`train` on checked arguments, for recipes.

    `keep_best` gives the model of least loss. `balanced` weights each output's error by the
    inverse of its variance, so that outputs in different units have an equal say.
    """
    dtype = float_type(model.basis, model.coef, data.numbers)
    model, penalty, learning_rate = cast((model, penalty, learning_rate), dtype)
    valid = data.rows(dtype).valid & valid_penalty(penalty) & all_finite((model, learning_rate))
    valid &= True if learning_rate is None else learning_rate >= 0
    valid &= True if validation is None else validation.rows(dtype).valid
    valid &= True if patience is None else patience > 0

    rows, total_weight = shared_rows(data, dtype)
    frame = _Frame.around(model, rows, balanced)
    inner, rows = frame.model(model), frame.rows(rows)
    held_out = None if validation is None else frame.rows(shared_rows(validation, dtype)[0])
    alpha = jnp.asarray(penalty.alpha)
    penalty = penalty._replace(alpha=alpha / total_weight)
    draw = batches(key, rows, batch_size, weighted=data.weights is not None)

    def rebuild(params: Params) -> Model:
        return to_model(inner, 0.0, params)

    def objective(params: Params, step: Array) -> Point:
        solved: Params = {}
        status = jnp.int32(Status.OK.value)
        if solve_readout:
            solved, status = _solve(rebuild(params), rows, penalty, frozen)
        # The loss is stationary in a solved readout, so the gradient need not pass through it.
        value, gradient = _loss_and_gradient(
            lambda free: rebuild(free | solved), params, draw(step), penalty
        )
        score = None if held_out is None else total_error(rebuild(params | solved), held_out)
        return Point(value, gradient, (params | solved, status), score)

    def exact_loss(answer: tuple[Params, Array]) -> Array:
        return total_error(rebuild(answer[0]), rows) + penalty_on(rebuild(answer[0]), penalty)

    run = descend(
        objective,
        to_params(inner, 0.0, frozen | _READOUT if solve_readout else frozen),
        build_optimizer(optimizer, learning_rate),
        steps,
        state=opt_state,
        patience=patience,
        exact_loss=None if batch_size is None else exact_loss,
        keep_best=keep_best,
    )
    params, solve_status = run.answer
    trained = to_model(replace(model, scale=frame.scale), frame.origin, params)
    status = first_failure(
        (valid, Status.BAD_INPUT),
        (jnp.isfinite(run.loss), Status.NOT_FINITE),
        (~run.diverged, Status.DIVERGED),
        (all_finite(trained), Status.NOT_FINITE),
    )
    curves = jax.tree.map(frame.loss, (run.loss, run.losses, run.scores))
    final, losses, scores = nan_unless(valid, curves)
    status = combine(status, solve_status)
    info = TrainInfo(status, alpha, final, losses, scores, run.steps, run.state)
    return nan_unless(valid, replace(trained, scale=model.scale)), info


@dataclass(frozen=True)
class _Frame:
    """Outputs measured from `origin`, in `unit`s. Equal units only rescale the loss.

    `scale` is each output's own size, in which its parameters are measured.
    """

    origin: Array
    scale: Array
    unit: Array

    @classmethod
    def around(cls, model: Model, rows: Rows, balanced: bool) -> "_Frame":
        if model.classes is not None:
            one = jnp.ones_like(model.intercept, model.coef.dtype)
            return cls(0 * one, model.scale * one, one)
        scaler = fit_scaler(Inputs(rows.targets), rows.weights)
        # A constant target has no size of its own, so the model's stands in.
        varies = (scaler(Inputs(rows.targets)) != 0).any(axis=0)
        scale = jnp.where(varies, scaler.scale, nonzero(jnp.ravel(model.scale)))
        unit = scale * len(scale) ** 0.5 if balanced else jnp.full_like(scale, norm(scale))
        return cls(*(part.reshape(model.intercept.shape) for part in (scaler.shift, scale, unit)))

    def model(self, model: Model) -> Model:
        coef, intercept = model.coef / self.unit[None], (model.intercept - self.origin) / self.unit
        return replace(model, coef=coef, intercept=intercept, scale=self.scale / self.unit)

    def rows(self, rows: Rows) -> Rows:
        origin, unit = self.origin.reshape(1, -1), self.unit.reshape(1, -1)
        return rows._replace(targets=(rows.targets - origin) / unit)

    def loss(self, value: Array) -> Array:
        unit = norm(self.unit.ravel()) / self.unit.size**0.5
        return value * unit * unit


def _loss_and_gradient(
    rebuild: Callable[[Params], Model], params: Params, rows: Rows, penalty: Penalty
) -> tuple[Array, Params]:
    """Differentiates each chunk while it is in the cache, so nothing is kept or recomputed."""

    def of_chunk(*chunk: Any) -> tuple[Array, Params]:
        return jax.value_and_grad(lambda free: summed_error(rebuild(free), *chunk))(params)

    error = sum_over_rows(of_chunk, rows, len(rebuild(params).coef))
    cost = jax.value_and_grad(lambda free: penalty_on(rebuild(free), penalty))(params)
    return optax.tree.add(error, cost)


def batches(key: Any, rows: Rows, size: int | None, weighted: bool) -> Callable[[Array], Rows]:
    """The function from a step's number to its rows."""
    count, dtype = len(rows.weights), rows.weights.dtype
    if size is None or size >= count:
        return lambda step: rows
    ends = jnp.cumsum(rows.weights)

    def draw(step: Array) -> Rows:
        own = jax.random.fold_in(key, step)
        if weighted:
            picks = jnp.searchsorted(ends[:-1], jax.random.uniform(own, (size,), dtype) * ends[-1])
        else:
            picks = jax.random.randint(own, (size,), 0, count)
        x, targets = take_rows(rows[:2], picks)
        return Rows(x, targets, jnp.full(size, 1 / size, dtype))

    return draw


def _solve(
    model: Model, rows: Rows, penalty: Penalty, frozen: frozenset[str]
) -> tuple[Params, Array]:
    """The best readout for the model's basis, as parameters, and the solver's status."""
    y = rows.targets.reshape(-1, *model.intercept.shape)
    free_intercept = "intercept" not in frozen
    data = Data(rows.x, y if free_intercept else y - model.intercept[None], rows.weights, None)
    solved, info = fit_readout(
        model.basis, data, penalty.alpha, intercept=free_intercept, penalty_weights=penalty.weights
    )
    params = to_params(replace(solved, scale=model.scale), 0.0, frozen)
    return {name: params[name] for name in _READOUT - frozen}, info.status
