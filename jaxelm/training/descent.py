"""The one training loop: any optax optimiser over any pytree."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jaxelm.core.trees import all_finite
from jaxelm.runtime.loops import Progress, iterate
from jaxelm.runtime.stages import compiled, when
from jaxelm.training.optimizers import Optimizer, build_optimizer, explained

# A run has diverged if its loss ends this many times above its start. Optimisers jitter around an
# exact fit, so a loss below half that of a constant prediction is never taken for divergence.
_FAR_ABOVE, _HARMLESS_LOSS = 10, 0.5


class Point(NamedTuple):
    """What an objective reports for one set of parameters.

    Attributes:
        loss: scaled so that about 1 is no better than a constant prediction.
        gradient: of `loss`, in the form of the parameters.
        answer: any pytree to hand back if this point is chosen.
        score: a validation loss, if there is one. It then chooses the point.
    """

    loss: Array
    gradient: Any
    answer: Any
    score: Array | None = None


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
    state: OptState | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Setting:
    """What stays the same in all steps of a run."""

    objective: Callable[[Any, Array], Point]
    optimizer: Optimizer = field(metadata={"static": True})
    learning_rate: Any
    patience: Any


class _Run(NamedTuple):
    """A run between two steps: the point that it has just evaluated, and the best one so far."""

    params: Any
    state: OptState
    last_step: Array
    latest: Point
    best: Point
    best_step: Array
    running: Array

    @property
    def record(self) -> tuple[Array, Array | None]:
        return self.latest.loss, self.latest.score


def descend(
    objective: Callable[[Any, Array], Point],
    params: Any,
    optimizer: Optimizer,
    steps: int,
    *,
    learning_rate: Any = None,
    state: OptState | None = None,
    patience: Any = None,
    confirm: Callable[[Any], Array] | None = None,
    keep_best: bool = False,
    progress: Progress = None,
) -> Descent:
    """Takes `steps` steps, and answers with the last point; with the best, if there are scores.

    A run has diverged if its loss is no longer finite, or is not `sound`. It then answers with
    the best point too.

    Args:
        objective: maps the parameters and the step's number to a `Point`. In a plain call it is
            a `Partial` of a module's function, so that it is compiled once.
        params: where to start.
        optimizer: as `check_optimizer` admits it, with `learning_rate`.
        steps: how many steps to take.
        state: of an earlier run, to continue.
        patience: stop after this many steps without a better point. The curves then stay level.
        confirm: says if the last answer is sound after all, where the loss is only an estimate.
        keep_best: answer with the best point in any case.
        progress: a plain call tells it of the steps taken.
    """
    objective = objective if isinstance(objective, Partial) else Partial(objective)
    setting = _Setting(objective, optimizer, learning_rate, patience)
    run = _init(setting, params, state, steps)
    # One step more evaluates the last point, without a second copy of the objective to compile.
    run, curves = iterate(Partial(_step, setting), run, steps + 1, patience is not None, progress)

    good, doubtful = _check_divergence(run.latest, curves[0][0])
    if confirm is not None:
        good = when(doubtful, lambda: confirm(run.latest.answer), good)
    answer, loss, taken, diverged = _finish(run, steps, good, keep_best or curves[1] is not None)
    losses, scores = jax.tree.map(lambda curve: curve[:-1], curves)
    return Descent(answer, loss, losses, scores, taken, diverged, run.state)


def sound(last: Array, first: Array) -> Array:
    """Whether a loss has ended at most ten times its start, or well below a constant's."""
    return last <= jnp.maximum(_FAR_ABOVE * first, _HARMLESS_LOSS)


@jax.jit
def _evaluate(objective: Any, params: Any, step: Array) -> Point:
    return objective(params, step)


@compiled(cold=True)
def _init(setting: _Setting, params: Any, given: OptState | None, steps: int) -> _Run:
    """A run that has not yet evaluated its parameters."""
    optimizer = build_optimizer(setting.optimizer, setting.learning_rate)
    with explained():
        state = OptState(jnp.int32(0), optimizer.init(params))
    if given is not None and _layout(given) != _layout(state):
        raise ValueError(
            "opt_state does not fit this optimiser and these parameters; expected info.opt_state "
            "from a run with the same optimiser, shapes and frozen parts."
        )
    # Naming each type leaves none of them weak, so that all segments share one program.
    state = jax.tree.map(jnp.asarray, state)
    state = jax.tree.map(
        lambda a, new: jnp.asarray(a, new.dtype).reshape(new.shape), given or state, state
    )
    shapes = _evaluate.eval_shape(setting.objective, params, state.step)._replace(gradient=None)
    blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    worst = jax.tree.map(lambda zero: zero + np.inf, (blank.loss, blank.score))
    blank = blank._replace(loss=worst[0], score=worst[1])
    return _Run(params, state, state.step + steps, blank, blank, state.step, jnp.bool_(True))


def _step(setting: _Setting, run: _Run) -> _Run:
    """Evaluates the parameters, and moves them unless the run ends here."""
    objective, patience = setting.objective, setting.patience
    step, params = run.state.step, run.params
    if averaged := _schedule_free(run.state.optimizer):
        averaged = optax.contrib.schedule_free_eval_params(averaged, params)
        params = _pick(step == run.last_step, averaged, params)
    point = _evaluate(objective, params, step)
    gradient, point = point.gradient, point._replace(gradient=None)
    better = (_merit(point) < _merit(run.best)) & jnp.isfinite(point.loss)
    best, best_step = _pick(better, (point, step), (run.best, run.best_step))
    running = (step < run.last_step) & (True if patience is None else step - best_step < patience)

    def move() -> tuple[Any, OptState]:
        built = build_optimizer(setting.optimizer, setting.learning_rate)
        built = optax.with_extra_args_support(built)
        calm = _calm_near_zero(gradient, step)
        extra = {"value": point.loss, "grad": calm, "value_fn": _for_line_search(objective, step)}
        with explained():
            updates, inner = built.update(calm, run.state.optimizer, params, **extra)
        moved = optax.apply_updates(params, updates), inner
        # Some optimisers divide by the size of the gradients so far. They skip one that is zero.
        skip = (ravel_pytree(calm)[0] == 0).all() & ~all_finite(moved)
        moved = _pick(skip, (params, run.state.optimizer), moved)
        return moved[0], OptState(step + 1, moved[1])

    params, state = lax.cond(running, move, lambda: (params, run.state))
    return _Run(params, state, run.last_step, point, best, best_step, running)


@compiled(cold=True)
def _check_divergence(last: Point, first: Array) -> tuple[Array, Array]:
    """Whether the run ended well, and whether only the size of its loss speaks against that."""
    finite = all_finite((last.loss, last.answer))
    return finite & sound(last.loss, first), finite & ~sound(last.loss, first)


@compiled("wants_best", cold=True)
def _finish(run: _Run, steps: int, good: Array, wants_best: bool) -> tuple[Any, ...]:
    chosen = _pick((~good | wants_best) & jnp.isfinite(run.best.loss), run.best, run.latest)
    return chosen.answer, chosen.loss, run.state.step - run.last_step + steps, ~good


def _pick(flag: Array, chosen: Any, otherwise: Any) -> Any:
    """One branch compiles sooner than a `where` for each leaf."""
    return lax.cond(flag, lambda: chosen, lambda: otherwise)


def _layout(tree: Any) -> Any:
    return jax.tree.structure(tree), [jnp.shape(leaf) or (1,) for leaf in jax.tree.leaves(tree)]


def _merit(point: Point) -> Array:
    return point.loss if point.score is None else point.score


def _schedule_free(state: Any) -> Any:
    """The part of a state that holds other parameters to evaluate than to train, if any."""
    kind = optax.contrib.ScheduleFreeState
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kind))
    return next((part for part in parts if isinstance(part, kind)), None)


def _calm_near_zero(gradient: Any, step: Array) -> Any:
    """Keeps an optimiser that divides by the gradient's size from magnifying rounding."""

    def calm(part: Array) -> Array:
        limits = jnp.finfo(part.dtype)
        # At a solved readout the gradient is noise, and Adam's first step would follow its sign.
        part = jnp.where((step == 0) & (jnp.abs(part) < 100 * limits.eps), 0, part)
        # The root of a vanishing square has no derivative to pass back.
        return jnp.where(jnp.abs(part) < limits.tiny**0.4, lax.stop_gradient(part), part)

    return jax.tree.map(calm, gradient)


def _for_line_search(objective: Any, step: Array) -> Callable[..., Array]:
    """The loss as a function whose derivative is the gradient that the objective reports."""

    def value(params: Any) -> Array:
        fixed = lax.stop_gradient(params)
        point = _evaluate(objective, fixed, step)
        return point.loss + optax.tree.vdot(point.gradient, optax.tree.sub(params, fixed))

    return value
