"""A rule of slopes and curves, and Gaussian units for the exceptions to it."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxelm.basis.affine import linear
from jaxelm.basis.combined import concat
from jaxelm.basis.curves import BENDS, STEPS
from jaxelm.basis.radial_units import Radial
from jaxelm.core import checks
from jaxelm.core.data import as_data, as_groups
from jaxelm.core.status import Status, combine, first_failure
from jaxelm.core.trees import all_finite, all_non_negative, cast, float_type, nan_unless, record
from jaxelm.core.typing import Table
from jaxelm.geometry.scaling import Scaler
from jaxelm.model import Model
from jaxelm.models.rules.curves import MOST_CURVES, as_basis
from jaxelm.models.rules.diagnostics import MOST_INPUTS, explained_shares, standard_errors
from jaxelm.models.rules.minimum import with_derivative
from jaxelm.models.rules.preparing import PRIOR, Request, prepare
from jaxelm.models.rules.problem import Fit, Problem
from jaxelm.models.rules.search import most_moves, search
from jaxelm.models.rules.settling import settle
from jaxelm.models.rules.survey import Survey, survey
from jaxelm.readout.fitting import fit
from jaxelm.readout.least_squares import check_penalty
from jaxelm.runtime.loops import Progress, progress_bar
from jaxelm.runtime.padding import pad_rows
from jaxelm.runtime.stages import compiled, constant, staged, when_traced
from jaxelm.table.learning import from_table
from jaxelm.training.objective import loss
from jaxelm.training.optimizers import Optimizer, annealed_adam, check_optimizer
from jaxelm.training.softmax import ALPHA, fit_softmax
from jaxelm.training.trainer import TrainInfo, train

# With fewer rows for each input than this, the rule needs the penalty that a plain fit chooses. It
# is a rule of thumb.
_ROWS_PER_INPUT = 20
# A price so far below zero that the search takes whatever has it.
_WELCOME = np.float32(-1e4)
# With `all_units`, a unit starts at this log-width on the inputs that the search left out: 4.5
# standard deviations, which changes it little.
_RELEASED = 1.5


@record
class RuleInfo(TrainInfo):
    """A `TrainInfo`, with standard errors in the caller's units, and what the fit explains.

    The errors allow for uneven noise, leverage, dependence within `groups`, and doubt about
    centres and widths. Where structure is left, the units ran out, or there are both curves and
    exceptions, a slope's error also covers how far these have moved it. With more than two classes
    the errors are approximate. Without an optimiser, `losses` repeats `loss`.

    Attributes:
        slope_error: in the form of `rule(model)[0]`. It is infinite if the rows do not determine
            the slope, as for one area in two units.
        height_error: `(units,)` or `(units, outputs)`, in the order of the model's units.
        shares: `(3,)`, the shares of the targets' variance that the slopes, the curves and the
            exceptions explain, in proportion to their own variances. For a classifier, the
            targets are 0 or 1 for each class.
        interaction: `(2,)`, two inputs that act together too widely for an exception, as in a
            product. A single such input is named twice. They are −1 if none was found, and always
            with `all_units`.
    """

    slope_error: Array
    height_error: Array
    shares: Array
    interaction: Array


def fit_rule(
    key: Array,
    x: Table,
    y: Table,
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
    inputs that it needs. A wider interaction is left unfitted, and `info.interaction` names it.
    Errors beyond four standard deviations count linearly, and several outputs have an equal say.
    Derivatives are those of the minimum, with the same curves and exceptions.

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
        learning_rate: for the `optimizer`, as in `train`. Without one, it asks for the same
            training by Adam, at this rate, which falls to zero over the second half of the steps.
        steps: how many steps that training takes.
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
    curves, all_units = checks.flag("curves", curves), checks.flag("all_units", all_units)
    if optimizer is None and learning_rate is not None:
        optimizer = annealed_adam(steps, 0.99)
    if optimizer is not None:
        check_optimizer(optimizer, learning_rate)
    alpha = check_penalty(alpha, None, units, data.output_shape).alpha
    (rows, inputs), outputs = data.x.value.shape, max(sum(data.output_shape), 1)
    # The standard errors take the most: a column for each parameter, and their Gram matrix.
    columns = inputs + (BENDS + STEPS) * min(inputs, MOST_CURVES)
    columns += units * (1 + 2 * min(inputs, MOST_INPUTS))
    numbers = rows * (4 * columns + 64 * (inputs + outputs)) + (4 + 3 * outputs) * columns**2
    needed = numbers * float_type(data.numbers).itemsize
    checks.memory(
        f"A search for {units:,} exceptions", needed, max_bytes, "Use fewer units or rows"
    )

    line, status = linear(data.x, weights=weights), np.int32(Status.OK)
    slope_alpha = 0.0 if alpha is None else alpha
    if fixed or rows < _ROWS_PER_INPUT * inputs:
        solve: Any = fit_softmax if classes else fit
        slope_alpha = ALPHA if classes and alpha is None else alpha
        plain, info = solve(
            line,
            data.x,
            y,
            alpha=slope_alpha,
            weights=weights,
            classes=classes,
            max_bytes=max_bytes,
        )
        # A regression may have chosen its own.
        status, slope_alpha = info.status, slope_alpha if classes else info.alpha
    levels = [each.kind == "level" for each in encoder.features] if encoder else [False] * inputs
    groups = pad_rows((data.x, data.y, as_groups(groups, rows)), None)[0][2]
    request = Request(
        line,
        data.padded(),
        groups,
        np.array(levels),
        alpha,
        slope_alpha,
        plain if fixed else None,
        status,
    )
    with progress_bar(checks.flag("progress", progress), most_moves(units), request) as tick:
        model, info = _fit_rule(request, units, curves, all_units, steps, tick)
    if optimizer is not None:
        model, run = train(
            model,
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
        info = replace(info, **vars(run) | {"status": _combined_status(info.status, run.status)})
    return replace(model, encoder=encoder, labels=labels), info


_combined_status = compiled()(combine)


@staged("units", "curves", "all_units", "steps", "tick")
def _fit_rule(
    request: Request, units: int, curves: bool, all_units: bool, steps: int, tick: Progress
) -> tuple[Model, RuleInfo]:
    problem, scaler, *rest = prepare(request, units, curves, all_units)
    # The search is not differentiated: only the minimum that it reaches.
    held, grid, first = constant((problem, *rest))
    start = survey(held, first, np.False_)
    if all_units:
        # Any bump is welcome, with any input that helps a little. In the end it gets them all.
        found, cleared, interaction = search(
            replace(held, bump_price=_WELCOME, input_price=np.float32(4)), grid, start, tick
        )
        released = found.fit._replace(log_widths=found.fit.log_widths.clip(max=_RELEASED))
        found = settle(replace(held, input_price=_WELCOME), found, released, np.True_)
    else:
        found, cleared, interaction = search(held, grid, start, tick)
    of_slopes, of_heights = standard_errors(held, start, found, request.levels, cleared)
    if request.frozen:
        # Staged slopes are the plain fit's, and so are their errors.
        joint = replace(held, staged=np.False_)
        of_slopes = standard_errors(joint, start, start, request.levels, cleared)[0]
    best = when_traced(lambda: with_derivative(problem, found), found.fit)
    reading = of_slopes, of_heights, interaction
    return _in_callers_units(request, problem, scaler, found, best, *reading, curves, steps)


@compiled("curves", "steps", cold=True)
def _in_callers_units(
    request: Request,
    problem: Problem,
    of_targets: Scaler,
    found: Survey,
    best: Fit,
    slope_error: Array,
    height_error: Array,
    interaction: Array,
    curves: bool,
    steps: int,
) -> tuple[Model, RuleInfo]:
    """The model of the `best` fit, which is that of `found` with its derivative, and its record."""
    data, frozen, alpha, dtype = request.data, request.frozen, request.alpha, found.cost.dtype
    scaler, shape = cast(request.line.scaler, dtype), data.output_shape

    def as_coef(readout: Array) -> Array:
        return (readout.T * of_targets.scale[None]).reshape(-1, *shape)

    slopes = as_coef(best.readout[:, 1 : 1 + len(scaler.scale)])
    intercept = of_targets.invert(best.readout.T[:1]).reshape(shape)
    if frozen:
        slopes, intercept = frozen.coef, frozen.intercept
    bends, of_bends = as_basis(problem, best, scaler)
    parts = request.line, Radial(scaler, best.centers, best.log_widths), bends
    coefs = slopes, as_coef(best.heights), as_coef(of_bends)
    scale = jnp.ones((), dtype) if problem.classify else of_targets.scale.reshape(shape)
    basis, coef = concat(*parts[: 2 + curves]), jnp.concatenate(coefs[: 2 + curves])
    model = Model(basis, coef, intercept, scale, data.classes)

    valid = data.rows(dtype).valid & all_non_negative(alpha)
    status = first_failure((valid, Status.BAD_INPUT), (all_finite(model), Status.NOT_FINITE))
    if alpha is None:
        alpha = PRIOR * (0.5 if problem.classify else found.noise.reshape(shape) ** 2)
    value = loss(model, data.x, data.y, alpha=alpha, weights=data.weights)
    shares = explained_shares(lax.stop_gradient(problem), found)
    reading = as_coef(slope_error / scaler.scale[None]), as_coef(height_error), shares
    model, reading = nan_unless(valid, (model, reading))
    training: Any = (
        jnp.asarray(alpha, dtype),
        value,
        jnp.full(steps, value),
        None,
        jnp.int32(0),
        None,
    )
    return model, RuleInfo(combine(request.status, status), *training, *reading, interaction)  # type: ignore[call-arg]
