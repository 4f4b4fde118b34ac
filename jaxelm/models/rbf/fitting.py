"""The RBF network with good defaults: a weighted sum of a few small networks."""

import functools
import math
import operator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxelm.basis.combined import Concat, concat, parts_of
from jaxelm.core import checks
from jaxelm.core.data import Data, as_data
from jaxelm.core.status import Status, combine, first_failure
from jaxelm.core.trees import all_finite, cast, float_type, nan_unless
from jaxelm.geometry.kernels import Kernel, apply_kernel, check_kernel
from jaxelm.linalg.step3_solve.solution import Penalty
from jaxelm.model import Model
from jaxelm.models.rbf.members import Member, Tally, begin, smooth_member, train_members
from jaxelm.models.rbf.preparation import Table
from jaxelm.models.rbf.stacking import stack
from jaxelm.readout.fitting import fit_readout
from jaxelm.readout.least_squares import check_memory, check_penalty, valid_penalty
from jaxelm.runtime.loops import progress_bar
from jaxelm.runtime.padding import padded_count
from jaxelm.runtime.stages import compiled, staged
from jaxelm.runtime.threads import parallel_map
from jaxelm.table.learning import from_table
from jaxelm.training.objective import loss, penalty_on, row_errors
from jaxelm.training.optimizers import Optimizer, check_optimizer
from jaxelm.training.task import Plan
from jaxelm.training.trainer import TrainInfo

# A trained member's units see no more inputs than this.
_MOST_INPUTS = 128
# A classifier's units need large coefficients.
_LOGIT_PACE = 4.0


class _Defaults(NamedTuple):
    members: int
    batch_size: int
    steps: int
    learning_rate: float
    b2: float


_REGRESSION = _Defaults(members=6, batch_size=1024, steps=200, learning_rate=0.08, b2=0.9)
_CLASSIFICATION = _Defaults(members=16, batch_size=128, steps=1000, learning_rate=0.05, b2=0.99)


class _Sizes(NamedTuple):
    units: int
    smooth_units: int
    members: int
    pilots: int
    steps: int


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
    kernel: Kernel = "gaussian",
    progress: bool = False,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, TrainInfo]:
    """Radial units beside a linear rule, on raw data, with learned centres and widths.

    The units are trained in groups of 32 to 256, as networks whose mean is blended with one smooth
    closed-form network. Rows that they hold out choose the blend and the penalty. Regression
    trains by variable projection, and classification on the cross-entropy. The units see skewed
    and heavy-tailed inputs through a monotone warp.

    Args:
        key: a JAX random key.
        x: `(rows, inputs)`, `(rows,)` or a data frame.
        y: `(rows,)` or `(rows, outputs)` values; or `(rows,)` labels, as text or with `classes`.
        units: the number of radial units in all; the smooth network is then the rule alone. `None`
            takes six trained groups, or 16 for a classifier, and a smooth one.
        alpha: the penalty, as in `loss`; for regression the readout is then `fit`'s. `None`
            follows the noise, and `info.alpha` is what that amounts to.
        weights: one per row.
        classes: makes a softmax classifier over the labels `0 … classes − 1`.
        optimizer: as in `train`. `None` is Adam, at a rate that falls to zero.
        steps: for each group. `None` takes 200, or 1000 for a classifier, and more past
            10,000 rows. A step sees at most 1024 rows, or 128.
        learning_rate: as in `train`, or the peak rate of the default: 0.08, or 0.05.
        kernel: as in `basis.radial_at`. It must fall to zero with distance.
        progress: show a bar, unless the call is under a transform.
        max_bytes: work that needs more memory than this is refused.

    Returns:
        The `Model`, whose basis has a linear and a radial part, and a `TrainInfo`. Its `losses`
        are the mean of the groups' curves, and it has no `opt_state`.
    """
    x, y, classes, encoder, labels = from_table(x, y, weights, classes)
    key, data = checks.random_key(key), as_data(x, y, weights, classes)
    # Sizes follow the padded rows, so that a few rows more compile nothing.
    rows, inputs, classify = padded_count(data.x), data.x.value.shape[1], classes is not None
    defaults, group = _CLASSIFICATION if classify else _REGRESSION, min(max(rows // 5, 32), 256)
    smooth = group if units is None else 0
    units = defaults.members * group if units is None else checks.size("units", units)
    members = math.ceil(units / group)
    # Each member measures the noise for the next, so a few need trial runs before them.
    pilots = max(3 - members, 0) if alpha is None else 0
    if steps is None:
        steps = round(defaults.steps * min(max(rows / 10_240, 1) ** 0.5, 5))
    steps = checks.size("steps", steps, least=0)
    if optimizer is None:
        optimizer = _adam(steps, defaults.b2)
        learning_rate = defaults.learning_rate if learning_rate is None else learning_rate

    penalty, dtype = check_penalty(alpha, None, units, data.output_shape), float_type(data.numbers)
    solved = inputs + (min(group, units) if alpha is None or classify else units + smooth)
    check_memory(max(rows, solved), solved, data.output_shape, dtype, penalty, max_bytes)
    needed = 8 * units * (inputs + sum(data.output_shape)) * dtype.itemsize
    checks.memory(f"A network of {units:,} units", needed, max_bytes, "Use fewer units")
    plan = Plan(
        penalty,
        optimizer,
        check_optimizer(optimizer, learning_rate),
        key=key,
        coef_pace=_LOGIT_PACE if classify else 1.0,
        batch_size=defaults.batch_size if rows > defaults.batch_size else None,
        method=None if classify else "cholesky",
    )
    progress = checks.flag("progress", progress)
    with progress_bar(progress, (pilots + members) * steps, (data, plan)) as tick:
        sizes = _Sizes(units, smooth, members, pilots, steps)
        model, info = _fit_rbf(data.padded(), plan, sizes, _check_fading(kernel), tick)
    return replace(model, encoder=encoder, labels=labels), info


def _check_fading(kernel: Kernel) -> Kernel:
    """`kernel`, which must fall to zero with distance. If it is traced, the status tells."""
    kernel = check_kernel(kernel)
    with jax.ensure_compile_time_eval():
        if not checks.is_traced(kernel) and not _fades(kernel):
            raise ValueError(
                f"kernel is {kernel!r}; expected one that falls to zero with distance, such as "
                '"matern32". For any other, use basis.radial and train.'
            )
    return kernel


def _fades(kernel: Kernel) -> Any:
    far: Any = np.full((1, 1), 1e12, np.float32)
    return kernel == "gaussian" or abs(apply_kernel(kernel, far)[0, 0]) < 1e-5


@staged("sizes", "kernel", "progress")
def _fit_rbf(
    data: Data, plan: Plan, sizes: _Sizes, kernel: Kernel, progress: Any
) -> tuple[Model, TrainInfo]:
    size, alpha = math.ceil(sizes.units / sizes.members), plan.penalty.alpha
    present = sizes.units > np.arange(size * sizes.members).reshape(size, -1).T
    shape = *present.shape, min(data.x.value.shape[1], _MOST_INPUTS)
    table, tally, basis = begin(plan.key, data, sizes.smooth_units, shape, kernel)
    own = plan if alpha is None else replace(plan, penalty=_for_members(alpha, data, table))
    arguments = table, tally, own, present, sizes.pilots, kernel
    # Side by side, they also compile side by side.
    jobs = (
        functools.partial(smooth_member, basis, table, data.classes is not None),
        functools.partial(train_members, *arguments, steps=sizes.steps, progress=progress),
    )
    smooth, (tally, trained) = parallel_map(operator.call, jobs)
    model, info = _add_up(data, plan, table, tally, trained, smooth, sizes)
    if alpha is None or data.classes:
        return model, info
    model, solved = fit_readout(model.basis, data, alpha)
    final = loss(model, data.x, data.y, alpha=alpha, weights=data.weights)
    return model, replace(info, status=_combine(info.status, solved.status), loss=final)


_combine = compiled(cold=True)(combine)


def _penalty_ratio(data: Data, table: Table) -> Array:
    """A member's penalty is on rows of weight one, and its coefficients count for a share."""
    return len(table.fractions) * data.rows(table.size.dtype).weights.sum() / table.size


@compiled(cold=True)
def _for_members(alpha: Array, data: Data, table: Table) -> Penalty:
    return Penalty(cast(alpha, table.size.dtype) / _penalty_ratio(data, table))


@compiled("sizes", cold=True)
def _add_up(
    data: Data, plan: Plan, table: Table, tally: Tally, trained: Any, smooth: Member, sizes: _Sizes
) -> tuple[Model, TrainInfo]:
    (members, alphas, losses), dtype = trained, table.size.dtype
    first, second, constant = stack(table, tally, smooth.unseen, data.classes is not None)
    first, second = first.reshape(1, -1) / sizes.members, second.reshape(1, -1)
    members = replace(members, coef=first[None] * members.coef)
    other = replace(smooth.model, coef=second * smooth.model.coef)
    basis, coef = _side_by_side(members, other, sizes)
    intercept = (
        first * members.intercept.sum(0)[None] + second * other.intercept[None] + constant[None]
    )

    shape, of_y = data.output_shape, table.of_y
    coef, intercept = (coef * of_y.scale[None]).reshape(-1, *shape), of_y.invert(intercept)
    scale = jnp.ones((), dtype) if data.classes else of_y.scale.reshape(shape)
    model = Model(basis, coef, intercept.reshape(shape), scale, data.classes)

    (given, rate), rows = cast((plan.penalty, plan.learning_rate), dtype), data.rows(dtype)
    alpha = _penalty_ratio(data, table) * alphas[-1] if given.alpha is None else given.alpha
    values = first * tally.fitted + second * smooth.fitted + constant[None]
    errors = row_errors(model, values, table.rows.targets, None, 1 / of_y.scale[None])
    final = (table.rows.weights[:, None] / table.size * errors).sum()
    final += penalty_on(model, Penalty(alpha)) / rows.weights.sum()
    losses = losses.mean(axis=0) * jnp.square(scale).mean()
    valid = rows.valid & valid_penalty(given) & all_finite(jax.tree.map(jnp.sqrt, rate))
    valid &= _fades(basis.parts[1].kernel)  # type: ignore[attr-defined]
    status = combine(first_failure((valid, Status.BAD_INPUT)), combine(tally.status, smooth.status))
    status = combine(status, first_failure((all_finite(model), Status.NOT_FINITE)))
    model, final, losses = nan_unless(valid, (model, final, losses))
    return model, TrainInfo(status, alpha, final, losses, None, jnp.int32(len(losses)), None)


def _side_by_side(members: Model, smooth: Model, sizes: _Sizes) -> tuple[Concat, Array]:
    """The basis and coefficients of the sum of a stack of members and the smooth one."""
    (rule, units), (_, own) = parts_of(smooth.basis), parts_of(members.basis)

    def join(stacked: Array, more: Array) -> Array:
        # Unit by unit, so that those which only pad a member come last.
        stacked = stacked.swapaxes(0, 1).reshape(-1, more.shape[1])
        return jnp.vstack([stacked[: sizes.units], more[: sizes.smooth_units]])

    units = units.with_parameters(jax.tree.map(join, own.parameters(), units.parameters()))
    inputs = rule.rule_parts()[0][1].stop
    of_rule = members.coef[:, :inputs].sum(axis=0) + smooth.coef[:inputs]
    of_units = join(members.coef[:, inputs:], smooth.coef[inputs:])
    return concat(rule, units), jnp.vstack([of_rule, of_units])


@functools.cache
def _adam(steps: int, b2: float) -> Optimizer:
    """Adam, at a rate that falls to zero over the second half of the steps."""
    shape = optax.linear_schedule(1.0, 0.0, steps - steps // 2, steps // 2)
    # One vector compiles sooner than five arrays, and steps faster.
    return lambda rate: optax.flatten(
        optax.adam(lambda step: rate * shape(step), b2=b2, eps=1e-12, eps_root=1e-30)
    )
