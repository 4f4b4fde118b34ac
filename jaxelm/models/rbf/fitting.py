"""The RBF network with good defaults: a weighted sum of a few small subnetworks.

A fit takes four steps. It prepares the rows (`preparation.py`), trains the subnetworks and solves
one smooth one (`ensemble.py`), chooses how to blend them (`stacking.py`), and lays all their units
side by side in one model (`_finish`, below).
"""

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
from jax.typing import ArrayLike

from jaxelm.basis.combined import Concat, concat, parts_of
from jaxelm.core import checks
from jaxelm.core.data import Data, as_data, as_groups, count_groups
from jaxelm.core.status import Status, combine, first_failure
from jaxelm.core.trees import all_finite, cast, float_type, nan_unless
from jaxelm.core.typing import Numbers, Table
from jaxelm.geometry.kernels import Kernel, apply_kernel, check_kernel
from jaxelm.linalg.step3_solve.solution import Penalty
from jaxelm.model import Model
from jaxelm.models.rbf.ensemble import Ensemble, Subnetwork, fit_smooth, init, train_ensemble
from jaxelm.models.rbf.preparation import FOLDS, Prepared
from jaxelm.models.rbf.stacking import blend
from jaxelm.readout.fitting import fit_readout
from jaxelm.readout.held_out import deal_folds
from jaxelm.readout.least_squares import check_memory, check_penalty, valid_penalty
from jaxelm.runtime.loops import Progress, progress_bar
from jaxelm.runtime.padding import padded_count
from jaxelm.runtime.stages import compiled, staged
from jaxelm.runtime.threads import parallel_map
from jaxelm.table.learning import from_table
from jaxelm.training.objective import loss, penalty_on, row_errors
from jaxelm.training.optimizers import Optimizer, check_optimizer
from jaxelm.training.task import Plan
from jaxelm.training.trainer import TrainInfo

# A trained subnetwork's units see no more inputs than this.
_MOST_INPUTS = 128
# A classifier's logits need large coefficients, so these move this many times faster than the rest.
_LOGIT_PACE = 4.0
# The default number of steps grows with the root of the rows past this many, up to five times.
_MANY_ROWS = 10_240


class _Defaults(NamedTuple):
    """How many subnetworks are trained, and how. `b2` is Adam's decay of its second moments."""

    subnetworks: int
    batch_size: int
    steps: int
    learning_rate: float
    b2: float


_REGRESSION = _Defaults(6, batch_size=1024, steps=200, learning_rate=0.08, b2=0.9)
_CLASSIFICATION = _Defaults(16, batch_size=128, steps=1000, learning_rate=0.05, b2=0.99)


class _Sizes(NamedTuple):
    """The trained units in all, the smooth ones, and the runs that train them."""

    units: int
    smooth_units: int
    subnetworks: int
    trial_runs: int
    steps: int


def fit_rbf(
    key: Array,
    x: Table,
    y: Table,
    *,
    units: int | None = None,
    alpha: ArrayLike | None = None,
    weights: Numbers | None = None,
    groups: Numbers | None = None,
    classes: int | None = None,
    optimizer: Optimizer | None = None,
    steps: int | None = None,
    learning_rate: ArrayLike | None = None,
    kernel: Kernel = "gaussian",
    progress: bool = False,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, TrainInfo]:
    """Fits an RBF network with learned centres and widths, beside a linear rule, to raw data.

    The units are trained in subnetworks of 32 to 256. Their mean is blended with one smooth
    subnetwork, which is solved in closed form. Rows that they hold out choose the blend and the
    penalty. Regression trains by variable projection, and classification on the cross-entropy.
    The units see skewed and heavy-tailed inputs through a monotone warp.

    Args:
        key: a JAX random key.
        x: the inputs: `(rows, inputs)`, `(rows,)` or a data frame.
        y: `(rows,)` or `(rows, outputs)` values; or `(rows,)` labels, as text or with `classes`.
        units: the number of radial units in all. The smooth subnetwork is then the rule alone.
            `None` takes six trained subnetworks, or 16 for a classifier, and a smooth one.
        alpha: the penalty, as in `loss`. For regression the readout is then `fit`'s. `None`
            follows the noise, and `info.alpha` is what that amounts to.
        weights: `(rows,)` weights of the rows.
        groups: `(rows,)` labels for rows that depend on each other, such as a block of time or a
            patient. A group is held out whole. The labels fix shapes, so they cannot be traced.
        classes: makes a softmax classifier over the labels `0 … classes − 1`.
        optimizer: as in `train`. `None` is Adam, at a rate that falls to zero.
        steps: for each subnetwork. `None` takes 200, or 1,000 for a classifier, and more past
            10,000 rows. A step sees at most 1,024 rows, or 128 for a classifier.
        learning_rate: as in `train`. For the default optimiser it is the peak rate, and `None`
            takes 0.08, or 0.05 for a classifier.
        kernel: as in `basis.radial_at`. It must fall to zero with distance.
        progress: whether to show a bar. A call under a transform shows none.
        max_bytes: work that needs more memory than this is refused.

    Returns:
        `(model, info)`. The model's basis has a linear and a radial part. `info` is a `TrainInfo`
        whose `losses`, of shape `(steps,)`, are the subnetworks' mean. It has no `opt_state`.

    Example:
        >>> x = jnp.linspace(-3, 3, 60)
        >>> model, info = je.fit_rbf(jax.random.key(0), x, jnp.sin(x), units=12, steps=20)
        >>> print(info.ok, je.predict(model, jnp.array([1.0])).round(1))
        True [0.8]
    """
    x, y, classes, encoder, labels = from_table(x, y, weights, classes, groups)
    key, data = checks.random_key(key), as_data(x, y, weights, classes)
    fold_rows = None
    if (groups := as_groups(groups, len(data.y))) is not None:
        fold_rows = deal_folds(groups, len(groups), min(count_groups(groups), FOLDS))
    # Sizes follow the padded rows, so that a few rows more compile nothing.
    rows, inputs, classify = padded_count(data.x), data.x.value.shape[1], classes is not None
    defaults = _CLASSIFICATION if classify else _REGRESSION
    units_each = min(max(rows // 5, 32), 256)
    smooth = units_each if units is None else 0
    units = defaults.subnetworks * units_each if units is None else checks.size("units", units)
    subnetworks = math.ceil(units / units_each)
    # Each subnetwork measures the noise for the next, so a few need trial runs before them.
    trial_runs = max(3 - subnetworks, 0) if alpha is None else 0
    if steps is None:
        steps = round(defaults.steps * min(max(rows / _MANY_ROWS, 1) ** 0.5, 5))
    steps = checks.size("steps", steps, least=0)
    if optimizer is None:
        optimizer = _adam(steps, defaults.b2)
        learning_rate = defaults.learning_rate if learning_rate is None else learning_rate

    penalty, dtype = check_penalty(alpha, None, units, data.output_shape), float_type(data.numbers)
    solved = inputs + (min(units_each, units) if alpha is None or classify else units + smooth)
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
    with progress_bar(progress, (trial_runs + subnetworks) * steps, (data, plan)) as tick:
        sizes = _Sizes(units, smooth, subnetworks, trial_runs, steps)
        model, info = _fit_rbf(data.padded(), fold_rows, plan, sizes, _check_fading(kernel), tick)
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
    data: Data, fold_rows: Any, plan: Plan, sizes: _Sizes, kernel: Kernel, progress: Progress
) -> tuple[Model, TrainInfo]:
    units_each, alpha = math.ceil(sizes.units / sizes.subnetworks), plan.penalty.alpha
    # Units are dealt to the subnetworks in turn, so some may lack their last one.
    present = sizes.units > np.arange(units_each * sizes.subnetworks).reshape(units_each, -1).T
    shape = *present.shape, min(data.x.value.shape[1], _MOST_INPUTS)
    prepared, empty, basis = init(plan.key, data, fold_rows, sizes.smooth_units, shape, kernel)
    own = plan if alpha is None else replace(plan, penalty=_own_penalty(alpha, data, prepared))
    # Side by side, the two jobs also compile side by side.
    jobs = (
        lambda: fit_smooth(basis, prepared, fold_rows, data.classes is not None),
        lambda: train_ensemble(
            prepared,
            empty,
            own,
            present,
            kernel,
            grouped=fold_rows is not None,
            trial_runs=sizes.trial_runs,
            steps=sizes.steps,
            progress=progress,
        ),
    )
    smooth, (ensemble, trained) = parallel_map(operator.call, jobs)
    model, info = _finish(data, plan, prepared, ensemble, trained, smooth, sizes)
    if alpha is None or data.classes:
        return model, info
    model, solved = fit_readout(model.basis, data, alpha)
    final = loss(model, data.x, data.y, alpha=alpha, weights=data.weights)
    return model, replace(info, status=_combine(info.status, solved.status), loss=final)


_combine = compiled(cold=True)(combine)


def _penalty_ratio(data: Data, prepared: Prepared) -> Array:
    """The whole network's penalty over that of a subnetwork.

    A subnetwork sees rows of weight about one, and its coefficients are divided among all.
    """
    return len(prepared.draws) * data.rows(prepared.size.dtype).weights.sum() / prepared.size


@compiled(cold=True)
def _own_penalty(alpha: Array, data: Data, prepared: Prepared) -> Penalty:
    return Penalty(cast(alpha, prepared.size.dtype) / _penalty_ratio(data, prepared))


@compiled("sizes", cold=True)
def _finish(
    data: Data,
    plan: Plan,
    prepared: Prepared,
    ensemble: Ensemble,
    trained: Any,
    smooth: Subnetwork,
    sizes: _Sizes,
) -> tuple[Model, TrainInfo]:
    """The one model that the blended subnetworks add up to, in the targets' own units."""
    (networks, alphas, losses), dtype = trained, prepared.size.dtype
    trained_factor, smooth_factor, constant = blend(
        prepared, ensemble, smooth.out_of_fold, data.classes is not None
    )
    trained_factor, smooth_factor = (
        trained_factor.reshape(1, -1) / sizes.subnetworks,
        smooth_factor.reshape(1, -1),
    )
    networks = replace(networks, coef=trained_factor[None] * networks.coef)
    other = replace(smooth.model, coef=smooth_factor * smooth.model.coef)
    basis, coef = _side_by_side(networks, other, sizes)
    intercept = (
        trained_factor * networks.intercept.sum(0)[None]
        + smooth_factor * other.intercept[None]
        + constant[None]
    )

    shape, target_scaler = data.output_shape, prepared.target_scaler
    coef, intercept = (
        (coef * target_scaler.scale[None]).reshape(-1, *shape),
        target_scaler.invert(intercept),
    )
    scale = jnp.ones((), dtype) if data.classes else target_scaler.scale.reshape(shape)
    model = Model(basis, coef, intercept.reshape(shape), scale, data.classes)

    (given, rate), rows = cast((plan.penalty, plan.learning_rate), dtype), data.rows(dtype)
    alpha = _penalty_ratio(data, prepared) * alphas[-1] if given.alpha is None else given.alpha
    values = trained_factor * ensemble.fitted + smooth_factor * smooth.fitted + constant[None]
    errors = row_errors(model, values, prepared.rows.targets, None, 1 / target_scaler.scale[None])
    final = (prepared.rows.weights[:, None] / prepared.size * errors).sum()
    final += penalty_on(model, Penalty(alpha)) / rows.weights.sum()
    losses = losses.mean(axis=0) * jnp.square(scale).mean()
    valid = rows.valid & valid_penalty(given) & all_finite(jax.tree.map(jnp.sqrt, rate))
    valid &= _fades(basis.parts[1].kernel)  # type: ignore[attr-defined]
    status = combine(
        first_failure((valid, Status.BAD_INPUT)), combine(ensemble.status, smooth.status)
    )
    status = combine(status, first_failure((all_finite(model), Status.NOT_FINITE)))
    model, final, losses = nan_unless(valid, (model, final, losses))
    return model, TrainInfo(status, alpha, final, losses, None, jnp.int32(len(losses)), None)


def _side_by_side(networks: Model, smooth: Model, sizes: _Sizes) -> tuple[Concat, Array]:
    """The basis and coefficients of the sum of the stacked subnetworks and the smooth one."""
    (rule, units), (_, own) = parts_of(smooth.basis), parts_of(networks.basis)

    def join(stacked: Array, more: Array) -> Array:
        # Unit by unit, so that those which only pad a subnetwork come last.
        stacked = stacked.swapaxes(0, 1).reshape(-1, more.shape[1])
        return jnp.vstack([stacked[: sizes.units], more[: sizes.smooth_units]])

    units = units.with_parameters(jax.tree.map(join, own.parameters(), units.parameters()))
    inputs = rule.rule_parts()[0][1].stop
    of_rule = networks.coef[:, :inputs].sum(axis=0) + smooth.coef[:inputs]
    of_units = join(networks.coef[:, inputs:], smooth.coef[inputs:])
    return concat(rule, units), jnp.vstack([of_rule, of_units])


@functools.cache
def _adam(steps: int, b2: float) -> Optimizer:
    """Adam, at a rate that falls to zero over the second half of the steps."""
    shape = optax.linear_schedule(1.0, 0.0, steps - steps // 2, steps // 2)
    # One vector compiles sooner than five arrays, and steps faster.
    return lambda rate: optax.flatten(
        optax.adam(lambda step: rate * shape(step), b2=b2, eps=1e-12, eps_root=1e-30)
    )
