"""The RBF network with good defaults: the average of a few small trained networks."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxelm.basis.affine import Linear
from jaxelm.basis.combined import concat
from jaxelm.basis.radial_units import Radial
from jaxelm.core import checks
from jaxelm.core.data import Data, as_data
from jaxelm.core.stages import compiled
from jaxelm.core.status import Status, combine, first_failure
from jaxelm.core.transforms import all_finite, cast, float_type, nan_unless
from jaxelm.linalg.solution import Penalty
from jaxelm.model import Model
from jaxelm.models.members import (
    Member,
    Task,
    Units,
    effective_rows,
    train_classifier,
    train_regressor,
)
from jaxelm.models.preparation import Prepared, fold, prepare, subset
from jaxelm.readout.fitting import fit_readout
from jaxelm.readout.least_squares import check_memory, check_penalty
from jaxelm.training.descent import Descent, Optimizer, build_optimizer, check_optimizer
from jaxelm.training.objective import penalty_on, shared_rows, total_error
from jaxelm.training.trainer import TrainInfo, batches

_MEMBERS = 6


class _Settings(NamedTuple):
    """`memory` is Adam's `b2`, `penalty` where it starts, and `relief` that of a large average."""

    batch_rows: int
    steps: int
    learning_rate: float
    memory: float
    penalty: float
    relief: float


_REGRESSION = _Settings(1024, 200, learning_rate=0.12, memory=0.9, penalty=0.1, relief=2.5)
_CLASSIFICATION = _Settings(128, 2000, learning_rate=0.03, memory=0.99, penalty=0.01, relief=0.3)


def fit_rbf(
    key: Array,
    x: Any,
    y: Any,
    *,
    units: int | None = None,
    alpha: Any = None,
    weights: Any = None,
    classes: int | None = None,
    optimizer: Optimizer | None = None,
    steps: int | None = None,
    learning_rate: Any = None,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, TrainInfo]:
    """Gaussian units beside a linear rule, on raw data, with learned centres and widths.

    The units are trained in groups of 32 to 256, as networks whose average is the model. Each
    starts in closed form and holds out some rows, which choose its penalty and when it stops.
    Regression trains by variable projection, and classification on the cross-entropy. The units
    see skewed and heavy-tailed inputs through a monotone warp.

    Args:
        key: a JAX random key.
        x: `(rows, inputs)` or `(rows,)`.
        y: `(rows,)` or `(rows, outputs)` values, or `(rows,)` labels with `classes`.
        units: the number of radial units in all. `None` takes six groups: 192 to 1536 units.
        alpha: the penalty, as in `loss`; for regression the readout is then `fit`'s. `None`
            leaves it to each group, and `info.alpha` is what that amounts to.
        weights: one per row.
        classes: makes a softmax classifier over the labels `0 … classes − 1`.
        optimizer: as in `train`. `None` is Adam, at a rate that falls to zero.
        steps: for each group. `None` takes 200, or 2000 for a classifier, and more past
            10,000 rows. A step sees at most 1024 rows, or 128.
        learning_rate: as in `train`, or the peak rate of the default: 0.12, or 0.03.
        max_bytes: work that needs more memory than this is refused.

    Returns:
        The `Model`, whose basis has a linear and a radial part, and a `TrainInfo`. Its `losses`
        are the mean of the groups' curves, and it has no `opt_state`.
    """
    key, data = checks.random_key(key), as_data(x, y, weights, classes)
    (rows, inputs), classify = data.x.value.shape, classes is not None
    settings = _CLASSIFICATION if classify else _REGRESSION
    group = min(max(rows // 5, 32), 256)
    units = _MEMBERS * group if units is None else checks.size("units", units)
    if steps is None:
        steps = round(settings.steps * min(max(rows / 10_000, 1) ** 0.5, 5))
    if optimizer is None and learning_rate is None:
        learning_rate = settings.learning_rate
    penalty = check_penalty(alpha, None, units, data.output_shape)
    solved = inputs + (min(group, units) if alpha is None or classify else units)
    dtype = float_type(data.numbers)
    check_memory(max(rows, solved), solved, data.output_shape, dtype, penalty, max_bytes)
    needed = 8 * units * (inputs + sum(data.output_shape)) * dtype.itemsize
    checks.memory(f"A network of {units:,} units", needed, max_bytes, "Use fewer units")
    return _fit_rbf(
        key,
        data,
        penalty.alpha,
        check_optimizer(_adam if optimizer is None else optimizer, learning_rate),
        units=units,
        members=math.ceil(units / group),
        optimizer=optimizer,
        steps=checks.size("steps", steps, least=0),
    )


@compiled("units", "members", "optimizer", "steps")
def _fit_rbf(
    key: Array,
    data: Data,
    alpha: Array | None,
    learning_rate: Any,
    units: int,
    members: int,
    optimizer: Optimizer | None,
    steps: int,
) -> tuple[Model, TrainInfo]:
    dtype, classify = float_type(data.numbers), data.classes is not None
    settings = _CLASSIFICATION if classify else _REGRESSION
    alpha, learning_rate = cast((alpha, learning_rate), dtype)
    valid = data.rows(dtype).valid & all_finite(jax.tree.map(jnp.sqrt, (alpha, learning_rate)))
    raw, total_weight = shared_rows(data, dtype)
    size = math.ceil(units / members)
    present = units > np.arange(size * members).reshape(size, members).T
    table = prepare(key, raw, data.weights, members, size)
    rows = table.rows._replace(targets=raw.targets) if classify else table.rows

    # A member's penalty is on rows of weight one, and its coefficients count for 1 / members.
    to_whole = members * total_weight / effective_rows(rows)
    penalty = jnp.asarray(settings.penalty, dtype) if alpha is None else alpha / to_whole
    relief = settings.relief * (1 - 1 / members) if alpha is None else None
    default = functools.partial(_adam, steps=steps, memory=settings.memory)
    built = build_optimizer(default if optimizer is None else optimizer, learning_rate)

    def train_member(numbered: tuple[Array, Units]) -> Descent:
        index, start = numbered
        kept, held_out = (subset(rows, table.order[ranks]) for ranks in fold(len(data.y), index))
        weighted = data.weights is not None
        draw = batches(jax.random.fold_in(key, index), kept, settings.batch_rows, weighted)
        task = Task(draw, held_out, rows, built, steps)
        if classify:
            return train_classifier(start, task, penalty, relief, subset(rows, table.sample))
        return train_regressor(start, task, penalty.mean(), relief)

    starts = Units(table.centers, table.log_widths, jnp.asarray(present))
    runs = lax.map(train_member, (jnp.arange(members), starts))
    model, status = _average(runs.answer, present, table, data), jnp.int32(Status.OK.value)
    if alpha is None:
        alpha = to_whole * jnp.exp(jnp.log(runs.answer.alpha).mean())
    elif not classify:
        model, solved = fit_readout(model.basis, data, alpha)
        status = solved.status

    loss = total_error(model, raw) + penalty_on(model, Penalty(alpha)) / total_weight
    losses = runs.losses.mean(0) * jnp.square(model.scale).sum()
    failure = first_failure(
        (valid, Status.BAD_INPUT),
        (~runs.diverged.any(), Status.DIVERGED),
        (all_finite(model), Status.NOT_FINITE),
    )
    model, loss, losses = nan_unless(valid, (model, loss, losses))
    status = combine(failure, status)
    return model, TrainInfo(status, alpha, loss, losses, None, runs.steps[0], None)


def _average(stack: Member, present: np.ndarray, table: Prepared, data: Data) -> Model:
    """The mean of a stack of members, as one model in the caller's units."""
    centers, log_widths, _ = stack.units
    basis = concat(Linear(table.of_x), Radial(table.warp, centers[present], log_widths[present]))
    of_rule, of_units = jnp.split(stack.coef, [centers.shape[2]], axis=1)
    coef = jnp.vstack([of_rule.mean(axis=0), of_units[present] / len(present)])
    intercept, shape = stack.intercept.mean(axis=0), data.output_shape
    if data.classes is not None:
        return Model(basis, coef, intercept, jnp.ones((), coef.dtype), data.classes)
    coef, intercept = coef * table.of_y.scale[None], table.of_y.invert(intercept[None])
    scale = table.of_y.scale.reshape(shape)
    return Model(basis, coef.reshape(-1, *shape), intercept.reshape(shape), scale)


def _adam(learning_rate: Array, steps: int, memory: float) -> optax.GradientTransformation:
    """Adam, at a rate that falls to zero over the second half of the steps."""
    shape = optax.linear_schedule(1.0, 0.0, steps - steps // 2, steps // 2)
    return optax.adam(
        lambda step: learning_rate * shape(step), b2=memory, eps=1e-12, eps_root=1e-30
    )
