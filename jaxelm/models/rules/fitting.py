"""A rule of slopes and curves, and Gaussian units for the exceptions to it."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxelm.basis.affine import Linear, linear
from jaxelm.basis.combined import Concat, concat
from jaxelm.basis.curves import BENDS, STEPS
from jaxelm.basis.radial_units import Radial
from jaxelm.core import checks
from jaxelm.core.data import Data, Inputs, as_data, as_groups
from jaxelm.core.status import Status, combine, first_failure
from jaxelm.core.trees import all_finite, cast, float_type, nan_unless, record, select
from jaxelm.geometry.scaling import fit_scaler
from jaxelm.linalg.products import nonzero
from jaxelm.linalg.step3_solve.solution import Penalty
from jaxelm.model import Model
from jaxelm.models.rules.candidates import Shapes, best_interaction, make_grid
from jaxelm.models.rules.curves import MOST_CURVES, Layout, as_basis, lay_out, rule_columns
from jaxelm.models.rules.diagnostics import (
    MOST_INPUTS,
    explained_shares,
    standard_errors,
)
from jaxelm.models.rules.minimum import as_minimum, refine
from jaxelm.models.rules.objective import Fit, Params, Problem, objective
from jaxelm.models.rules.search import make_prices, most_moves, search
from jaxelm.models.rules.survey import Prices, Survey, survey
from jaxelm.readout.fitting import fit
from jaxelm.readout.least_squares import check_penalty, valid_penalty
from jaxelm.runtime.loops import Progress, progress_bar
from jaxelm.runtime.padding import pad_rows
from jaxelm.runtime.stages import compiled, constant, repeat, staged
from jaxelm.table.learning import from_table
from jaxelm.training.objective import shared_rows
from jaxelm.training.optimizers import Optimizer, check_optimizer
from jaxelm.training.parameters import exception_rows
from jaxelm.training.softmax import ALPHA, fit_softmax
from jaxelm.training.trainer import TrainInfo, train

# Without a given penalty, a standardised coefficient has a Gaussian prior of this precision.
_PRIOR = 0.1
# With fewer rows for each input than this, the rule needs the penalty that a plain fit chooses.
_ROWS_PER_INPUT = 20
# With `all_units`, a unit starts at this log-width on the inputs that the search left out, and
# is then refined this many times.
_RELEASED, _LAST_REFITS = 1.5, 3
# Even a unit that ignores every input is zero on all rows if its centre is this far away.
_FAR = 1e15


@record
class RuleInfo(TrainInfo):
    """A `TrainInfo`, with standard errors in the caller's units, and what the fit explains.

    The errors allow for uneven noise, leverage, dependence within `groups`, and doubt about
    centres and widths. They assume that the exceptions found are the right ones. With more than
    two classes they are approximate. Without an optimiser, `losses` repeats the search's `loss`.

    Attributes:
        slope_error: in the form of `rule(model)[0]`. It is infinite if the rows do not determine
            the slope, as for one area in two units.
        height_error: `(units,)` or `(units, outputs)`, in the order of the model's units.
        shares: `(3,)`, the shares of the targets' variance that the slopes, the curves and the
            exceptions explain, in proportion to their own variances. For a classifier, the
            targets are 0 or 1 for each class.
        interaction: `(2,)`, two inputs whose product explains more of the residuals than noise
            could; or −1, if there are none.
    """

    slope_error: Array
    height_error: Array
    shares: Array
    interaction: Array


def fit_rule(
    key: Array,
    x: Any,
    y: Any,
    *,
    units: int = 8,
    curves: bool = True,
    all_units: bool = False,
    mode: str = "joint",
    alpha: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    classes: int | None = None,
    optimizer: Optimizer | None = None,
    learning_rate: ArrayLike | None = None,
    steps: int = 500,
    progress: bool = False,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, RuleInfo]:
    """Fits a rule that people can read, and finds the local exceptions to it.

    The model is `x @ slope + offset + Σ curve(one input) + Σ height · bump(x)`. A stepwise search
    keeps the curves and the Gaussian bumps that noise cannot explain. A curve has no linear trend,
    so a slope is an average slope. A bump holds at most a fifth of the rows, and uses only the
    inputs that it needs. Errors beyond four standard deviations count linearly, and several outputs
    have an equal say. Derivatives are those of the minimum, with the same curves and exceptions.

    Args:
        key: a JAX random key, as for the other fits. The search is not random, and ignores it.
        x: `(rows, inputs)`, `(rows,)` or a data frame.
        y: `(rows,)` or `(rows, outputs)` values, or `(rows,)` labels: text, or with `classes`.
        units: the most exceptions that may be used. The rest have a height of zero.
        curves: whether an input may get a curve, with bends and up to two steps. At most 16 do.
            `False` gives the textbook model, whose rule is linear.
        all_units: use them all, on all inputs, whatever the evidence: for prediction only.
        mode: `"joint"` fits the slopes with all else, which frees them from the exceptions' pull.
            `"staged"` first makes the plain linear fit, `fit` or `fit_softmax` on
            `basis.linear(x)`, and keeps its slopes and offset bit for bit, whatever the optimiser.
        alpha: the penalty on slopes and heights. `None` is a slight one, `info.alpha`. The slopes
            then have the plain fit's default if they are staged, or have under 20 rows each.
        weights: one per row. Only their ratios count as evidence.
        groups: one label per row. The errors and the tests allow for dependence within a group.
        classes: makes a softmax classifier over the labels `0 … classes − 1`.
        optimizer: if given, `train` goes on from what the search found. It knows nothing of the
            limits on an exception, and the standard errors and shares remain the search's.
        learning_rate: for the `optimizer`, as in `train`.
        steps: how many steps the `optimizer` takes.
        progress: show a bar, unless the call is under a transform.
        max_bytes: work that needs more memory than this is refused.

    Returns:
        `(model, info)`, with a `RuleInfo`. `exceptions` and `plot.rule` read them.

    Example:
        >>> x, y, _, _ = je.datasets.noisy_rule(jax.random.key(0))
        >>> model, info = je.fit_rule(jax.random.key(0), x, y)
        >>> print(je.rule(model)[0].round(1), je.exceptions(model, x).active.sum())
        [2.] 2
    """
    x, y, classes, encoder, labels = from_table(x, y, weights, classes, groups)
    checks.random_key(key)
    data = as_data(x, y, weights, classes)
    units, steps = checks.size("units", units), checks.size("steps", steps, least=0)
    fixed = checks.choice("mode", mode, ("joint", "staged")) == "staged"
    if optimizer is not None:
        check_optimizer(optimizer, learning_rate)
    alpha = check_penalty(alpha, None, units, data.output_shape).alpha
    (rows, inputs), outputs = data.x.value.shape, max(sum(data.output_shape), 1)
    # The standard errors take the most: a column for each parameter, and their Gram matrix.
    columns = inputs + (BENDS + STEPS) * min(inputs, MOST_CURVES)
    columns += units * (1 + 2 * min(inputs, MOST_INPUTS))
    numbers = rows * (4 * columns + 32 * inputs + 64 * outputs) + (4 + 3 * outputs) * columns**2
    needed = numbers * float_type(data.numbers).itemsize
    checks.memory(
        f"A search for {units:,} exceptions", needed, max_bytes, "Use fewer units or rows"
    )
    levels = [each.kind == "level" for each in encoder.features] if encoder else [False] * inputs
    flags = checks.flag("curves", curves), checks.flag("all_units", all_units)
    groups = (
        None if groups is None else pad_rows((data.x, data.y, as_groups(groups, rows)), None)[0][2]
    )
    options = _Options(alpha, groups, np.array(levels), fixed, *flags)

    basis, padded = linear(data.x, weights=weights), data.padded()
    if fixed or rows < _ROWS_PER_INPUT * inputs:
        solve: Any = fit if classes is None else fit_softmax
        given = {} if alpha is None else {"alpha": alpha}
        plain, info = solve(
            basis, data.x, y, weights=weights, classes=classes, max_bytes=max_bytes, **given
        )
        first = _Start(plain, info.status, info.alpha if classes is None else ALPHA)
    else:
        first = _level_line(basis, padded)
    with progress_bar(checks.flag("progress", progress), most_moves(units), padded) as tick:
        model, info = _fit_rule(first, padded, options, units, fixed, *flags, steps, tick)
    if optimizer is not None:
        trained, run = train(
            _move_unused(model, _FAR),
            data.x,
            y,
            optimizer=optimizer,
            learning_rate=learning_rate,
            steps=steps,
            alpha=info.alpha,
            weights=weights,
            freeze="rule" if fixed else (),
            progress=progress,
        )
        model = _move_unused(trained, 0.0)
        info = replace(info, **vars(run) | {"status": _combined_status(info.status, run.status)})
    return replace(model, encoder=encoder, labels=labels), info


_combined_status = compiled()(combine)


class _Options(NamedTuple):
    """The checked arguments. `levels` flags the inputs that stand for a level of a category."""

    alpha: Any
    groups: Any
    levels: Any
    staged: Any
    curves: Any
    all_units: Any


class _Start(NamedTuple):
    """A linear model to start from, and the penalty that its slopes need."""

    model: Any
    status: Any
    alpha: Any


@compiled(cold=True)
def _level_line(basis: Linear, data: Data) -> _Start:
    """The model that has no slopes, and knows the targets' mean and scale."""
    dtype, shape = float_type(data.numbers), data.output_shape
    intercept, scale = jnp.zeros(shape, dtype), jnp.ones((), dtype)
    if data.classes is None:
        rows = data.rows(dtype)
        scaler = fit_scaler(Inputs(rows.targets), rows.weights)
        intercept, scale = scaler.shift.reshape(shape), scaler.scale.reshape(shape)
    coef = jnp.zeros((data.x.value.shape[1], *shape), dtype)
    return _Start(Model(basis, coef, intercept, scale, data.classes), np.int32(Status.OK), 0)


@staged("units", "fixed", "curves", "all_units", "steps", "tick")
def _fit_rule(
    first: _Start,
    data: Data,
    options: _Options,
    units: int,
    fixed: bool,
    curves: bool,
    all_units: bool,
    steps: int,
    tick: Progress,
) -> tuple[Model, RuleInfo]:
    problem, valid, *rest = _prepare(first, data, options, units=units)
    # The search is not differentiated: only the minimum that it reaches.
    held, layout, prices, grid, start = constant((problem, *rest))
    # With `all_units` any bump is welcome, and any input that helps a little.
    asked = prices._replace(bump=np.float32(-1e4), input=np.float32(4)) if all_units else prices
    start = survey(held, layout, asked, start, False)
    found = search(held, layout, asked, grid, start, tick)
    if all_units:
        found = repeat(
            lambda at: survey(held, layout, prices, refine(held, at, at.tuned), True),
            survey(held, layout, prices, _on_all_inputs(found.fit), True),
            lambda at: held.all_units,
            _LAST_REFITS,
        )
    errors = standard_errors(held, layout, found, options.levels)
    # Staged slopes are the plain fit's, and so are their errors.
    joint = replace(held, staged=np.False_)
    of_slopes = standard_errors(joint, layout, start, options.levels) if fixed else errors
    pair = best_interaction(held, prices, found)[0]
    results = problem, layout, found, valid, of_slopes, errors, pair
    return _in_callers_units(first, options.alpha, *results, curves=curves, steps=steps)


@compiled("units", cold=True)
def _prepare(
    first: _Start, data: Data, options: _Options, units: int
) -> tuple[Problem, Array, Layout, Prices, Shapes, Fit]:
    """The standardised problem, whether the input is valid, and what the search starts from."""
    model, classify, given = first.model, data.classes is not None, options.alpha is not None
    dtype = model.coef.dtype
    valid = data.rows(dtype).valid & valid_penalty(Penalty(options.alpha))
    (x, targets, shares), total = shared_rows(data, dtype)
    z, scale = cast(model.basis.scaler, dtype)(x).T, _scale(model)
    inputs, intercept = len(z), model.intercept.reshape(-1, 1)
    copies, low, high = _number_copies(z, targets), z.min(axis=1), z.max(axis=1)
    count = (jax.ops.segment_sum(shares, copies, len(copies)) > 0).sum(dtype=dtype)
    # A deviance is twice the cross-entropy.
    alpha = (options.alpha if given else first.alpha) * count / total * (1 + classify)
    alpha = jnp.broadcast_to(alpha, (len(scale),)).astype(dtype)
    plain = jnp.hstack([intercept * int(classify), model.coef.reshape(inputs, -1).T / scale])
    problem = Problem(
        powers=jnp.vstack([jnp.ones_like(z[:1]), z, z * z]),
        targets=targets.T if classify else (targets.T - intercept) / scale,
        weights=shares * count,
        count=count,
        groups=copies if options.groups is None else options.groups,
        bounds=jnp.stack([low, high]),
        binary=((z == low[:, None]) | (z == high[:, None])).all(axis=1),
        plain=plain,
        staged=jnp.asarray(options.staged, bool),
        alpha=alpha,
        height_alpha=alpha * given,
        prior=jnp.asarray(0 if given else _PRIOR, dtype),
        all_units=jnp.asarray(options.all_units, bool),
        classify=classify,
    )
    held = lax.stop_gradient(problem)
    layout, blank = lay_out(held), jnp.zeros((units, inputs), dtype)
    off = jnp.zeros_like(layout.sharpness)
    params = Params(jnp.pad(plain, ((0, 0), (0, off.size + units))), blank, blank)
    start = Fit(params, blank > 0, off[:, BENDS:] + _FAR, off)
    return problem, valid, layout, make_prices(held, layout, options.curves), make_grid(held), start


def _scale(model: Model) -> Array:
    return nonzero(jnp.broadcast_to(model.scale, model.intercept.shape)).reshape(-1, 1)


def _number_copies(z: Array, targets: Array) -> Array:
    """A number for each row, which its copies share.

    If rows with equal inputs can differ in their targets, equal rows are chance, and not copies.
    """
    bits = lax.bitcast_convert_type(lax.stop_gradient(z).astype(jnp.float32), jnp.uint32)
    odd = np.random.default_rng(0).integers(2**32, size=(len(z), 1), dtype=np.uint32) | 1
    mixed = (bits ^ (bits >> 16)) * odd
    hashes = (mixed ^ (mixed >> 15)).sum(axis=0, dtype=jnp.uint32)
    order = jnp.argsort(hashes)
    original, own = order[jnp.searchsorted(hashes[order], hashes)], np.arange(len(hashes))
    # A few rows of a large table share a hash by chance.
    differ = (targets[original] != targets).any(axis=1)
    return jnp.where(differ | (differ.sum() > 2 + len(own) // 5000), own, original)


@compiled(cold=True)
def _on_all_inputs(fit: Fit) -> Fit:
    log_widths = jnp.where(fit.used, fit.params.log_widths, _RELEASED)
    return fit._replace(params=fit.params._replace(log_widths=log_widths), used=fit.used | True)


@compiled(cold=True)
def _move_unused(model: Any, place: float) -> Model:
    """Far away, an unused unit has no gradient, so that no optimiser revives it."""
    line, units, *curves = model.basis.parts
    used = model.coef[exception_rows(model)].reshape(len(units.locations), -1).any(axis=1)
    units = replace(units, locations=jnp.where(used[:, None], units.locations, place))
    return replace(model, basis=Concat((line, units, *curves)))


@compiled("curves", "steps", cold=True)
def _in_callers_units(
    first: _Start,
    alpha: Any,
    problem: Problem,
    layout: Layout,
    found: Survey,
    valid: Array,
    of_slopes: Array,
    of_heights: Array,
    interaction: Array,
    curves: bool,
    steps: int,
) -> tuple[Model, RuleInfo]:
    """The model and its record."""
    plain = first.model
    scaler, scale = cast(plain.basis.scaler, plain.coef.dtype), _scale(plain)
    inputs, shape = len(plain.coef), plain.intercept.shape

    def as_coef(readout: Array) -> Array:
        return (readout * scale).T.reshape(-1, *shape)

    best = found.fit._replace(params=as_minimum(problem, layout, found))
    line = as_coef(best.params.readout[:, : 1 + inputs])
    joint = line[1:], line[0] + plain.intercept * (not problem.classify)
    slopes, intercept = select(problem.staged, (plain.coef, plain.intercept), joint)
    bends, of_bends = as_basis(problem, layout, best, scaler)
    parts = plain.basis, Radial(scaler, *best.params[1:]), bends
    coefs = slopes, as_coef(best.params.heights), as_coef(of_bends)
    basis, coef = concat(*parts[: 2 + curves]), jnp.concatenate(coefs[: 2 + curves])
    model = replace(plain, basis=basis, coef=coef, intercept=intercept)

    # The objective, as a mean squared error or a mean cross-entropy.
    variances = jnp.square(found.noise * scale[:, 0])
    loss = objective(problem, rule_columns(problem, layout, best.steps), best, found.noise)
    loss *= (0.5 if problem.classify else variances.mean()) / problem.count
    if alpha is None:
        alpha = _PRIOR * (0.5 if problem.classify else jnp.square(found.noise).reshape(shape))
    status = first_failure((valid, Status.BAD_INPUT), (all_finite(model), Status.NOT_FINITE))
    errors: Any = (
        as_coef(of_slopes[:, :inputs] / scaler.scale[None]),
        as_coef(of_heights[:, inputs:]),
    )
    held = lax.stop_gradient(problem)
    model, loss, errors = nan_unless(valid, (model, loss, (*errors, explained_shares(held, found))))
    record: Any = (
        jnp.asarray(alpha, loss.dtype),
        loss,
        jnp.full(steps, loss),
        None,
        jnp.int32(0),
        None,
    )
    return model, RuleInfo(combine(first.status, status), *record, *errors, interaction)  # type: ignore[call-arg]
