"""The one training loop: any optax optimiser over any pytree, in one scan."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxelm.core import checks
from jaxelm.core.transforms import all_finite, any_member, select

Optimizer: TypeAlias = optax.GradientTransformation | Callable[..., optax.GradientTransformation]

_BUILT = optax.GradientTransformation, optax.MultiSteps
# Keeps the derivative of Adam's square root finite, and is far too small to change a step.
_EPS_ROOT = 1e-30
_FAR_ABOVE = 10
# Optimisers jitter around an exact fit, so a loss below this is no divergence.
_HARMLESS_LOSS = 0.5


class Point(NamedTuple):
    """What an objective reports for one set of parameters.

    Attributes:
        loss: scaled so that about 1 is no better than a constant prediction.
        gradient: of `loss`, in the form of the parameters.
        answer: any pytree to hand back if this point is chosen.
        score: a validation loss, if there is one. It then chooses the point.
        baseline: a constant prediction's `loss`, where the rows differ from step to step.
    """

    loss: Array
    gradient: Any
    answer: Any
    score: Array | None = None
    baseline: Array | None = None


class OptState(NamedTuple):
    """Where a run ended: the steps taken so far, and the optax optimiser's own state."""

    step: Array
    optimizer: Any


class Descent(NamedTuple):
    """The outcome of `descend`. The curves hold the value before each step."""

    answer: Any
    loss: Array
    losses: Array
    scores: Array | None
    steps: Array
    diverged: Array
    state: OptState


class _Progress(NamedTuple):
    params: Any
    state: OptState
    latest: Point
    best: Point
    best_step: Array
    running: Array


def check_optimizer(optimizer: Any, learning_rate: Any) -> Any:
    """Checks a built optimiser, or a function that builds one, and gives the learning rate."""
    if isinstance(optimizer, _BUILT):
        if learning_rate is not None:
            raise ValueError(
                "learning_rate came with a built optimiser, which has its own. Pass "
                "optimizer=optax.adam(rate), or optimizer=optax.adam with learning_rate=rate."
            )
        return None
    if not callable(optimizer):
        raise TypeError(
            f"optimizer is {optimizer!r}; expected an optax optimiser such as optax.adam(1e-2), "
            "or optax.adam with learning_rate."
        )
    if callable(learning_rate):
        raise TypeError(
            "learning_rate is a schedule; expected a number. Pass optimizer=optax.adam(schedule)."
        )
    if learning_rate is not None:
        return checks.scalar("learning_rate", checks.non_negative("learning_rate", learning_rate))
    try:
        inspect.signature(optimizer).bind()
    except TypeError:
        raise ValueError(
            "optimizer is a function that builds an optimiser; expected learning_rate with it."
        ) from None
    return None


def build_optimizer(optimizer: Optimizer, learning_rate: Any) -> optax.GradientTransformation:
    """The optimiser that a checked pair of arguments stands for."""
    if isinstance(optimizer, _BUILT):
        return optimizer
    root = inspect.signature(optimizer).parameters.get("eps_root")
    options = {"eps_root": _EPS_ROOT} if root and root.default == 0 else {}
    return optimizer(**options) if learning_rate is None else optimizer(learning_rate, **options)


def annealed_adam(learning_rate: Any, steps: int) -> optax.GradientTransformation:
    """Adam at a rate that rises over the first twentieth of the steps, then falls to zero."""
    shape = optax.warmup_cosine_decay_schedule(0.1, 1.0, steps // 20, max(steps, 1))
    return optax.adam(lambda step: learning_rate * shape(step), b2=0.99, eps_root=_EPS_ROOT)


def descend(
    objective: Callable[[Any, Array], Point],
    params: Any,
    optimizer: optax.GradientTransformation,
    steps: int,
    *,
    state: OptState | None = None,
    patience: Any = None,
    exact_loss: Callable[[Any], Array] | None = None,
    keep_best: bool = False,
) -> Descent:
    """Takes `steps` steps, and answers with the last point; with the best, if there are scores.

    A run has diverged if its loss is no longer finite, or ends above both 0.5 and ten times its
    start. It then answers with the best point too.

    Args:
        objective: maps the parameters and the step's number to a `Point`. It is compiled once.
        params: where to start.
        optimizer: a built optimiser.
        steps: how many steps to take.
        state: of an earlier run, to continue.
        patience: stop after this many steps without a better point. The curves then stay level.
        exact_loss: maps an answer to its loss, where the objective's is only an estimate.
        keep_best: answer with the best point in any case.
    """
    objective, optimizer = jax.jit(objective), optax.with_extra_args_support(optimizer)
    state = _starting_state(optimizer, params, state)
    first_step = state.step

    def advance(before: _Progress) -> _Progress:
        params, (step, inner) = before.params, before.state
        point = objective(params, step)
        gradient = jax.tree.map(lambda part: _calm_near_zero(part, step), point.gradient)
        value_fn = _for_line_search(objective, step)
        updates, inner = optimizer.update(
            gradient, inner, params, value=point.loss, grad=gradient, value_fn=value_fn
        )
        point = point._replace(gradient=None)
        better = (_merit(point) < _merit(before.best)) & jnp.isfinite(point.loss)
        best, best_step = select(better, (point, step), (before.best, before.best_step))
        running = step < first_step + steps
        if patience is not None:
            running &= step - best_step < patience
        moved = optax.apply_updates(params, updates), OptState(step + 1, inner)
        params, state = select(running, moved, (params, before.state))
        return _Progress(params, state, point, best, best_step, running)

    def advance_if_running(before: _Progress) -> _Progress:
        return select(before.running, advance(before), before)

    def visit(now: _Progress, _: None) -> tuple[_Progress, Any]:
        if patience is None:
            now = advance(now)
        else:
            now = lax.cond(any_member(now.running), advance_if_running, lambda same: same, now)
        return now, (now.latest.loss, now.latest.score, now.latest.baseline)

    shapes = objective.eval_shape(params, first_step)._replace(gradient=None)
    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    blank = blank._replace(loss=blank.loss + jnp.inf, score=_plus_infinity(blank.score))
    start = _Progress(params, state, blank, blank, first_step, jnp.bool_(True))
    # One more visit than steps judges the last point, without a second copy of the objective.
    end, (losses, scores, baselines) = lax.scan(
        jax.checkpoint(visit, prevent_cse=False), start, None, steps + 1
    )

    last, best = end.latest, end.best
    first = losses[0]
    if baselines is not None:
        # An outlier in the last batch would have raised the first loss too.
        first += jnp.maximum(baselines[-1] - baselines[0], 0)
    if exact_loss is not None:
        answers = objective(params, first_step).answer, last.answer, best.answer
        first, *exact = lax.map(exact_loss, jax.tree.map(lambda *each: jnp.stack(each), *answers))
        last, best = last._replace(loss=exact[0]), best._replace(loss=exact[1])
    sound = last.loss <= jnp.maximum(_FAR_ABOVE * first, _HARMLESS_LOSS)
    sound &= all_finite((last.loss, last.answer))
    wants_best = ~sound | keep_best | (scores is not None)
    chosen = select(wants_best & jnp.isfinite(end.best.loss), best, last)
    return Descent(
        chosen.answer,
        chosen.loss,
        losses[:-1],
        None if scores is None else scores[:-1],
        end.state.step - first_step,
        ~sound,
        end.state,
    )


def _starting_state(optimizer: Any, params: Any, given: OptState | None) -> OptState:
    fresh = OptState(jnp.int32(0), optimizer.init(params))
    if given is None:
        return fresh
    if _layout(given) != _layout(fresh):
        raise ValueError(
            "opt_state does not fit this optimiser and these parameters; expected info.opt_state "
            "from a run with the same optimiser, shapes and frozen parts."
        )
    return jax.tree.map(lambda old, new: jnp.asarray(old, jnp.result_type(new)), given, fresh)


def _layout(tree: Any) -> Any:
    return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _merit(point: Point) -> Array:
    return point.loss if point.score is None else point.score


def _plus_infinity(score: Array | None) -> Array | None:
    return None if score is None else score + jnp.inf


def _calm_near_zero(gradient: Array, step: Array) -> Array:
    """Keeps an optimiser that divides by the gradient's size from magnifying rounding."""
    limits = jnp.finfo(gradient.dtype)
    # At a solved readout the gradient is noise, and Adam's first step would follow its sign.
    gradient = jnp.where((step == 0) & (jnp.abs(gradient) < 100 * limits.eps), 0, gradient)
    # The root of a vanishing square has no derivative to pass back.
    return jnp.where(jnp.abs(gradient) < limits.tiny**0.4, lax.stop_gradient(gradient), gradient)


def _for_line_search(objective: Callable[[Any, Array], Point], step: Array) -> Callable[..., Array]:
    """The loss as a function whose derivative is the gradient that the objective reports."""

    def value(params: Any) -> Array:
        fixed = lax.stop_gradient(params)
        point = objective(fixed, step)
        return point.loss + optax.tree.vdot(point.gradient, optax.tree.sub(params, fixed))

    return value
