"""The RBF network with good defaults: a weighted sum of a few small subnetworks.

A fit takes four steps. It prepares the rows (`preparation.py`), trains the subnetworks
(`subnetwork.py`) and solves one smooth one (`ensemble.py`), chooses how to blend them
(`stacking.py`), and lays all their units side by side in one model (`_blended`, below).
"""

import math
import operator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxelm.core import checks
from jaxelm.core.data import Data, as_data, as_groups, count_groups
from jaxelm.core.status import Status, combine, first_failure
from jaxelm.core.trees import all_finite, all_non_negative, float_type, nan_unless
from jaxelm.core.typing import Numbers, Table
from jaxelm.geometry.kernels import Kernel, apply_kernel, check_kernel
from jaxelm.linalg.step3_solve.solution import Penalty
from jaxelm.model import Model
from jaxelm.models.rbf.ensemble import Ensemble, fit_smooth, init, train_ensemble
from jaxelm.models.rbf.preparation import FOLDS, Layout, Prepared
from jaxelm.models.rbf.stacking import blend
from jaxelm.models.rbf.subnetwork import Subnetwork
from jaxelm.readout.fitting import fit_readout
from jaxelm.readout.held_out import deal_folds
from jaxelm.readout.least_squares import check_memory, check_penalty
from jaxelm.runtime.loops import Progress, progress_bar
from jaxelm.runtime.padding import padded_count
from jaxelm.runtime.stages import compiled, staged
from jaxelm.runtime.threads import parallel_map
from jaxelm.table.learning import from_table
from jaxelm.training.objective import mean_loss
from jaxelm.training.optimizers import CheckedOptimizer, Optimizer, annealed_adam, check_optimizer
from jaxelm.training.trainer import TrainInfo

# The defaults: how many subnetworks are trained, for how many steps, at what peak learning rate,
# and with what decay of Adam's second moments.
_REGRESSION = 6, 200, 0.08, 0.9
_CLASSIFICATION = 16, 1000, 0.05, 0.99
# The default number of steps grows with the root of the rows past this many, up to five times.
_MANY_ROWS = 10_240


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
    subnetworks, usual_steps, usual_rate, b2 = _CLASSIFICATION if classify else _REGRESSION
    # A subnetwork has one unit for every five rows, within bounds.
    each, smooth_units = min(max(rows // 5, 32), 256), units is None
    units = subnetworks * each if units is None else checks.size("units", units)
    kernel, grouped = _check_fading(kernel), groups is not None
    layout = Layout(units, math.ceil(units / each), smooth_units, kernel, classify, grouped)
    # Each subnetwork measures the noise for the next, so a few need trial runs before them.
    runs = max(layout.subnetworks, 3 if alpha is None else 0)
    if steps is None:
        steps = round(usual_steps * min(max(rows / _MANY_ROWS, 1) ** 0.5, 5))
    steps = checks.size("steps", steps, least=0)
    if optimizer is None:
        optimizer = annealed_adam(steps, b2)
        learning_rate = usual_rate if learning_rate is None else learning_rate

    penalty, dtype = check_penalty(alpha, None, units, data.output_shape), float_type(data.numbers)
    # The widest solve is one subnetwork's, or the whole network's for a regression given `alpha`.
    solved = inputs + (min(each, units) if alpha is None or classify else units + each)
    check_memory(max(rows, solved), solved, data.output_shape, dtype, penalty, max_bytes)
    needed = 8 * units * (inputs + sum(data.output_shape)) * dtype.itemsize
    checks.memory(f"A network of {units:,} units", needed, max_bytes, "Use fewer units")
    checked = check_optimizer(optimizer, learning_rate)
    arguments = key, data.padded(), fold_rows, layout, penalty.alpha, checked
    with progress_bar(checks.flag("progress", progress), runs * steps, arguments) as tick:
        model, info = _fit_rbf(*arguments, runs, steps, tick)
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
    """Whether the kernel is all but zero a million widths away, where padding units lie."""
    far: Any = np.full((1, 1), 1e12, np.float32)
    return kernel == "gaussian" or abs(apply_kernel(kernel, far)[0, 0]) < 1e-5


@staged("runs", "steps", "progress")
def _fit_rbf(
    key: Array,
    data: Data,
    fold_rows: Array | None,
    layout: Layout,
    alpha: Array | None,
    optimizer: CheckedOptimizer,
    runs: int,
    steps: int,
    progress: Progress,
) -> tuple[Model, TrainInfo]:
    prepared, empty, units = init(key, data, fold_rows, layout, alpha)
    # Trial runs repeat subnetwork 0: two subnetworks in three runs have the order 0, 0, 1.
    order = np.arange(layout.subnetworks - runs, layout.subnetworks, dtype=np.int32).clip(0)
    # Side by side, the two jobs also compile side by side.
    jobs = (
        lambda: fit_smooth(prepared, units, fold_rows),
        lambda: train_ensemble(prepared, empty, order, optimizer, steps, progress),
    )
    smooth, trained = parallel_map(operator.call, jobs)
    model, info = _blended(data, prepared, *trained, *smooth, alpha)
    status: Any = Status.OK.value
    if alpha is not None and not layout.classify:
        # A given penalty promises `fit`'s readout, so only the blend's units are kept.
        model, solved = fit_readout(model.basis, data, alpha)
        status = solved.status
    loss = mean_loss(model, data, Penalty(info.alpha))
    return _checked(model, replace(info, loss=loss), status, data, alpha, optimizer, layout)


@compiled(cold=True)
def _blended(
    data: Data,
    prepared: Prepared,
    ensemble: Ensemble,
    runs: tuple[Subnetwork, Array, Array],
    smooth: Subnetwork,
    smooth_out_of_fold: Array,
    alpha: Array | None,
) -> tuple[Model, TrainInfo]:
    """The one model that the subnetworks add up to, in the targets' units. Its loss is left out."""
    count, present = prepared.layout.subnetworks, prepared.layout.present
    # Trial runs come first in the stack, and are dropped.
    trained, alphas, losses = jax.tree.map(lambda stack: stack[-count:], runs)
    networks = jax.tree.map(lambda stack, one: jnp.concatenate([stack, one[None]]), trained, smooth)
    of_trained, of_smooth, constant = blend(prepared, ensemble, smooth_out_of_fold)
    factors = jnp.vstack([of_trained / count] * count + [of_smooth])

    scaler, shape = prepared.target_scaler, data.output_shape
    coef = networks.coef * (factors * scaler.scale[None])[:, None]
    of_rule, of_units = jnp.split(coef, [prepared.warped.shape[1]], axis=1)
    coef = jnp.vstack([of_rule.sum(axis=0), of_units[present]]).reshape(-1, *shape)
    intercept = scaler.invert(((factors * networks.intercept).sum(axis=0) + constant)[None])
    scale = scaler.scale[0] if data.classes else scaler.scale.reshape(shape)
    basis = prepared.basis(jax.tree.map(lambda stack: stack[present], networks.units))
    model = Model(basis, coef, intercept.reshape(shape), scale, data.classes)

    alpha = prepared.penalty_ratio * alphas[-1] if alpha is None else alpha.astype(scale.dtype)
    losses = losses[:, :-1].mean(axis=0) * jnp.square(scale).mean()
    steps = jnp.int32(len(losses))
    return model, TrainInfo(networks.status.max(), alpha, 0 * scale, losses, None, steps, None)


@compiled(cold=True)
def _checked(
    model: Model,
    info: TrainInfo,
    solve_status: Array,
    data: Data,
    alpha: Array | None,
    optimizer: CheckedOptimizer,
    layout: Layout,
) -> tuple[Model, TrainInfo]:
    """The result with its status, and with NaN if a traced argument was bad."""
    valid = data.rows(info.loss.dtype).valid & _fades(layout.kernel)
    valid &= all_non_negative((alpha, optimizer))
    status = combine(first_failure((valid, Status.BAD_INPUT)), combine(info.status, solve_status))
    status = combine(status, first_failure((all_finite(model), Status.NOT_FINITE)))
    model, loss, losses = nan_unless(valid, (model, info.loss, info.losses))
    return model, replace(info, status=status, loss=loss, losses=losses)
