"""A linear rule, and Gaussian units for the exceptions to it."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxelm.basis.affine import Linear, linear
from jaxelm.basis.combined import concat
from jaxelm.basis.radial_units import Radial
from jaxelm.core import checks
from jaxelm.core.data import Data, Inputs, as_data
from jaxelm.core.status import Status, combine, first_failure
from jaxelm.core.trees import all_finite, cast, float_type, nan_unless, select
from jaxelm.geometry.scaling import fit_scaler
from jaxelm.linalg.products import nonzero
from jaxelm.linalg.step3_solve.solution import Penalty
from jaxelm.model import Model
from jaxelm.models.rules.bumps import Fit, Params, Problem, Survey, mean_loss, survey
from jaxelm.models.rules.candidates import Shapes, make_grid
from jaxelm.models.rules.minimum import as_minimum
from jaxelm.models.rules.pursuit import Prices, make_prices, most_moves, pursue
from jaxelm.models.rules.sandwich import MOST_INPUTS, standard_errors
from jaxelm.readout.fitting import fit
from jaxelm.readout.least_squares import check_penalty, valid_penalty
from jaxelm.runtime.stages import compiled, staged
from jaxelm.table.learning import from_table
from jaxelm.training.descent import Descent, Point, descend
from jaxelm.training.objective import shared_rows
from jaxelm.training.optimizers import Optimizer, annealed_adam, check_optimizer
from jaxelm.training.softmax import ALPHA, fit_softmax
from jaxelm.training.trainer import TrainInfo, progress_bar

_LEARNING_RATE = 0.05
# Without a given penalty, a standardised coefficient has a Gaussian prior of this precision.
_PRIOR = 0.1
# With fewer rows for each input than this, the rule needs the penalty that a plain fit chooses.
_ROWS_PER_INPUT = 20
# With `all_units`, a unit starts at this log-width on the inputs that the search left out.
_RELEASED = 1.5


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RuleInfo(TrainInfo):
    """A `TrainInfo`, with standard errors in the caller's units.

    They assume that rows with different inputs are independent, and that the exceptions found are
    the right ones, on the right inputs. They allow for uneven noise, and for doubt about centres
    and widths. With more than two classes they are approximate.

    Attributes:
        slope_error: in the form of `rule(model)[0]`.
        height_error: `(units,)` or `(units, outputs)`, in the order of the model's units.
    """

    slope_error: Array
    height_error: Array


def fit_rule(
    key: Array,
    x: Any,
    y: Any,
    *,
    units: int = 8,
    all_units: bool = False,
    mode: str = "joint",
    alpha: Any = None,
    weights: Any = None,
    classes: int | None = None,
    optimizer: Optimizer | None = None,
    learning_rate: Any = None,
    steps: int = 500,
    progress: bool = False,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, RuleInfo]:
    """A linear rule plus Gaussian units for its exceptions; `rule` and `exceptions` read it.

    A stepwise search finds the exceptions that noise cannot explain, and the inputs that each
    needs. The optimiser then trains what it found. Errors beyond four standard deviations count
    linearly, and several outputs have an equal say, whatever their units. Derivatives are those
    of the minimum, with the same exceptions on the same inputs.

    Args:
        key: a JAX random key. It shifts the places where the search looks first.
        x: `(rows, inputs)`, `(rows,)` or a data frame.
        y: `(rows,)` or `(rows, outputs)` values, or `(rows,)` labels: text, or with `classes`.
        units: the most exceptions that may be used. The rest have a height of zero.
        all_units: use them all, on all inputs, whatever the evidence: for prediction only.
        mode: `"joint"` trains the rule with the units, which frees it from the exceptions' pull.
            `"staged"` first makes the plain linear fit, `fit` or `fit_softmax` on
            `basis.linear(x)`, and keeps its rule bit for bit, whatever the optimiser.
        alpha: the penalty. `None` is a slight one, `info.alpha`. The rule then has the plain fit's
            default instead if it is staged, or has under 20 rows for each input.
        weights: one per row.
        classes: makes a softmax classifier over the labels `0 … classes − 1`.
        optimizer: as in `train`. `None` is Adam, at a rate that rises and then falls to zero.
        learning_rate: as in `train`, or the peak rate of that default, 0.05.
        steps: how many steps to train for. The model of least loss among them is returned.
        progress: show a bar, unless the call is under a transform.
        max_bytes: work that needs more memory than this is refused.

    Returns:
        The `Model` and a `RuleInfo`.
    """
    x, y, classes, encoder, labels = from_table(x, y, weights, classes)
    key, data = checks.random_key(key), as_data(x, y, weights, classes)
    units, steps = checks.size("units", units), checks.size("steps", steps, least=0)
    fixed = checks.choice("mode", mode, ("joint", "staged")) == "staged"
    if optimizer is None:
        optimizer = _default_optimizer(steps)
        learning_rate = _LEARNING_RATE if learning_rate is None else learning_rate
    learning_rate = check_optimizer(optimizer, learning_rate)
    alpha = check_penalty(alpha, None, units, data.output_shape).alpha
    (rows, inputs), outputs = data.x.value.shape, max(sum(data.output_shape), 1)
    # The standard errors take the most: a column for each parameter, and their Gram matrix.
    columns = inputs + units * (1 + 2 * min(inputs, MOST_INPUTS))
    numbers = rows * (2 * columns + 3 * inputs + 64 * outputs) + (4 + 3 * outputs) * columns**2
    needed = numbers * float_type(data.numbers).itemsize
    checks.memory(
        f"A search for {units:,} exceptions", needed, max_bytes, "Use fewer units or rows"
    )
    options = _Options(alpha, learning_rate, checks.flag("all_units", all_units))

    basis, padded = linear(data.x, weights=weights), data.padded()
    if fixed or rows < _ROWS_PER_INPUT * inputs:
        solve: Any = fit if classes is None else fit_softmax
        given = {} if alpha is None else {"alpha": alpha}
        plain, info = solve(
            basis, data.x, y, weights=weights, classes=classes, max_bytes=max_bytes, **given
        )
        first = _Start(plain, info.status, info.alpha if classes is None else ALPHA)
    else:
        first = _constant(basis, padded)
    with progress_bar(progress, most_moves(units) + steps, (first, padded, options, key)) as tick:
        sizes = units, fixed, optimizer, steps
        model, info = _add_exceptions(key, first, padded, options, *sizes, tick)
    return replace(model, encoder=encoder, labels=labels), info


class _Options(NamedTuple):
    alpha: Array | None
    learning_rate: Any
    all_units: Any


class _Start(NamedTuple):
    """A linear model to start from, and the penalty that its rule needs."""

    model: Any
    status: Any
    alpha: Any


@functools.cache
def _default_optimizer(steps: int) -> Optimizer:
    return functools.partial(annealed_adam, steps=steps)  # The same object compiles only once.


@compiled(cold=True)
def _constant(basis: Linear, data: Data) -> _Start:
    dtype, shape = float_type(data.numbers), data.output_shape
    intercept, scale = jnp.zeros(shape, dtype), jnp.ones((), dtype)
    if data.classes is None:
        rows = data.rows(dtype)
        scaler = fit_scaler(Inputs(rows.targets), rows.weights)
        intercept, scale = scaler.shift.reshape(shape), scaler.scale.reshape(shape)
    coef = jnp.zeros((data.x.value.shape[1], *shape), dtype)
    return _Start(Model(basis, coef, intercept, scale, data.classes), np.int32(Status.OK), 0)


@staged("units", "fixed", "optimizer", "steps", "progress")
def _add_exceptions(
    key: Array,
    first: _Start,
    data: Data,
    options: _Options,
    units: int,
    fixed: bool,
    optimizer: Optimizer,
    steps: int,
    progress: Any,
) -> tuple[Model, RuleInfo]:
    problem, valid, *rest = _pose(key, first, data, options, fixed, units=units)
    # Neither the search nor the optimiser is differentiated: only the minimum that they reach.
    held, grid, prices, start, rate = lax.stop_gradient((problem, *rest, options.learning_rate))
    start = survey(held, start)
    found = pursue(held, grid, prices, start, progress)

    fit, params = _trainable(found.fit, options.all_units, fixed=fixed, shape=data.output_shape)
    objective = Partial(_point, held, fit, found.noise)
    run = descend(
        objective, params, optimizer, steps, learning_rate=rate, keep_best=True, progress=progress
    )
    found = survey(held, run.answer)

    spread = standard_errors(held, found)
    if fixed:
        spread = standard_errors(replace(held, staged=np.bool_(False)), start)[0], spread[1]
    return _conclude(first, options.alpha, problem, valid, found, run, spread)


@compiled("units", cold=True)
def _pose(
    key: Array, first: _Start, data: Data, options: _Options, fixed: Any, units: int
) -> tuple[Problem, Array, Shapes, Prices, Fit]:
    """The standardised problem, whether the input is valid, and what the search starts from."""
    model, classify, alpha = first.model, data.classes is not None, options.alpha
    dtype = model.coef.dtype
    valid = data.rows(dtype).valid & valid_penalty(Penalty(alpha))
    if options.learning_rate is not None:
        valid &= (options.learning_rate >= 0) & (options.learning_rate < jnp.inf)
    (x, targets, shares), total = shared_rows(data, dtype)
    z, scale = cast(model.basis.scaler, dtype)(x).T, _scale(model)
    inputs, outputs, intercept = len(z), len(scale), model.intercept.reshape(-1, 1)
    sites, low, high = _number_sites(z), z.min(axis=1), z.max(axis=1)
    count = (jax.ops.segment_sum(shares, sites, len(sites)) > 0).sum(dtype=dtype)
    # Small weights must not make the rows count for less than they are.
    boost = jnp.where(total < 0.999 * count, count / total, 1)

    column = np.arange(1 + inputs + units)
    prior = (column > 0) * (alpha is None) * _PRIOR
    penalised = (column > 0) & ((column <= inputs) | (alpha is not None))
    # A deviance is twice the cross-entropy.
    alpha = jnp.asarray(first.alpha if alpha is None else alpha, dtype) * boost * (1 + classify)
    rule = jnp.hstack([intercept * int(classify), model.coef.reshape(inputs, -1).T / scale])
    problem = Problem(
        powers=jnp.vstack([jnp.ones_like(z[:1]), z, z * z]),
        targets=targets.T if classify else (targets.T - intercept) / scale,
        weights=shares * total * boost,
        sites=sites,
        count=count,
        site_weight=total * boost / count,
        bounds=jnp.stack([low, high]),
        binary=((z == low[:, None]) | (z == high[:, None])).all(axis=1),
        first=rule,
        staged=jnp.asarray(fixed, bool),
        alpha=jnp.outer(jnp.broadcast_to(alpha, (outputs,)), jnp.asarray(penalised, dtype)),
        prior=jnp.asarray(prior, dtype),
        all_units=jnp.asarray(options.all_units, bool),
        classify=classify,
    )
    blank = np.zeros((units, inputs), dtype)
    start = Fit(Params(jnp.pad(rule, ((0, 0), (0, units))), blank, blank), blank > 0)  # type: ignore[arg-type]
    return problem, valid, make_grid(key, problem), make_prices(problem), start


def _scale(model: Any) -> Array:
    return nonzero(jnp.broadcast_to(model.scale, model.intercept.shape)).reshape(-1, 1)


def _number_sites(z: Array) -> Array:
    """A number for each row, which rows share if their inputs have the same hash."""
    bits = lax.bitcast_convert_type(lax.stop_gradient(z).astype(jnp.float32), jnp.uint32)
    odd = np.random.default_rng(0).integers(2**32, size=(len(z), 1), dtype=np.uint32) | 1
    mixed = (bits ^ (bits >> 16)) * odd
    hashes = (mixed ^ (mixed >> 15)).sum(axis=0, dtype=jnp.uint32)
    return jnp.searchsorted(jnp.sort(hashes), hashes)


@compiled("fixed", "shape", cold=True)
def _trainable(fit: Fit, all_units: Any, fixed: bool, shape: tuple[int, ...]) -> tuple[Fit, Any]:
    """The fit to train, and its parameters as `partition` lays them out, so `train` can resume."""
    (readout, centers, log_widths), used = fit
    log_widths = jnp.where(all_units & ~used, _RELEASED, log_widths)
    readout = readout.T.reshape(-1, *shape)
    free = (
        {"coef": readout[-len(used) :]} if fixed else {"coef": readout[1:], "intercept": readout[0]}
    )
    return Fit(fit.params, used | all_units), free | {
        "centers": {1: centers},
        "widths": {1: log_widths},
    }


def _point(problem: Problem, fit: Fit, noise: Array, params: Any, step: Array) -> Point:
    def loss(params: Any) -> tuple[Array, Fit]:
        readout = fit.params.readout.T
        free = [
            params[name].reshape(-1, len(noise)) for name in ("intercept", "coef") if name in params
        ]
        readout = jnp.vstack([readout[: len(readout) - sum(map(len, free))], *free]).T
        moved = Fit(Params(readout, params["centers"][1], params["widths"][1]), fit.used)
        return mean_loss(problem, *moved, noise), moved

    (value, answer), gradient = jax.value_and_grad(loss, has_aux=True)(params)
    return Point(value, gradient, answer)


@compiled(cold=True)
def _conclude(
    first: _Start,
    alpha: Array | None,
    problem: Problem,
    valid: Array,
    found: Survey,
    run: Descent,
    spread: tuple[Array, Array],
) -> tuple[Model, RuleInfo]:
    """The model and its record, in the caller's units."""
    plain = first.model
    scaler, scale = cast(plain.basis.scaler, plain.coef.dtype), _scale(plain)
    inputs, shape = len(plain.coef), plain.intercept.shape

    def as_coef(readout: Array) -> Array:
        return (readout * scale).T.reshape(-1, *shape)

    params, loss = as_minimum(problem, found, run.loss)
    readout = as_coef(params.readout)
    joint = readout[1 : 1 + inputs], readout[0] + plain.intercept * (not problem.classify)
    slopes, intercept = select(problem.staged, (plain.coef, plain.intercept), joint)
    model = replace(
        plain,
        basis=concat(plain.basis, Radial(scaler, params.centers, params.log_widths)),
        coef=jnp.concatenate([slopes, readout[1 + inputs :]]),
        intercept=intercept,
    )
    status = first_failure(
        (valid, Status.BAD_INPUT),
        (jnp.isfinite(loss), Status.NOT_FINITE),
        (~run.diverged, Status.DIVERGED),
        (all_finite(model), Status.NOT_FINITE),
    )
    if alpha is None and problem.classify:
        alpha = jnp.asarray(_PRIOR / 2, loss.dtype)
    elif alpha is None:
        alpha = _PRIOR * jnp.square(found.noise).reshape(shape)
    size = 1 if problem.classify else jnp.square(scale).sum()
    errors = as_coef(spread[0] / scaler.scale[None]), as_coef(spread[1])
    model, losses, errors = nan_unless(valid, (model, (loss * size, run.losses * size), errors))
    status = combine(first.status, status)
    return model, RuleInfo(status, alpha, *losses, None, run.steps, run.state, *errors)
