"""The one training loop: any optax optimiser over any pytree."""

import operator
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jaxelm.core.trees import all_finite
from jaxelm.runtime.batching import any_in_batch
from jaxelm.runtime.stages import compiled, is_plain, when
from jaxelm.training.optimizers import Optimizer, build_optimizer, explained

_FAR_ABOVE = 10
# Optimisers jitter around an exact fit, so a loss below this is no divergence.
_HARMLESS_LOSS = 0.5
# A plain call returns to Python about this often, so that it can be interrupted.
_SEGMENT_SECONDS, _SEGMENT_STEPS = 0.5, 4096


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


class _Run(NamedTuple):
    params: Any
    state: OptState
    last_step: Array
    latest: Point
    best: Point
    best_step: Array
    running: Array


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
    progress: Callable[[int], Any] | None = None,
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
    run = _begin(objective, params, state, steps, learning_rate, optimizer)
    setting = objective, learning_rate, patience, optimizer
    # One more visit than steps judges the last point, without a second copy of the objective.
    if is_plain(setting, run):
        run, curves = _in_segments(run, steps + 1, setting, progress)
    else:
        run, curves = _in_one_scan(run, steps + 1, setting)

    good, doubtful = _judge(run.latest, curves[0][0])
    if confirm is not None:
        good = when(doubtful, lambda: confirm(run.latest.answer), good)
    answer, loss, taken, diverged = _choose(run, steps, good, keep_best or curves[1] is not None)
    losses, scores = jax.tree.map(lambda curve: curve[:-1], curves)
    return Descent(answer, loss, losses, scores, taken, diverged, run.state)


def sound(last: Array, first: Array) -> Array:
    """Whether a loss has ended at most ten times its start, or well below a constant's."""
    return last <= jnp.maximum(_FAR_ABOVE * first, _HARMLESS_LOSS)


@jax.jit
def _evaluate(objective: Any, params: Any, step: Array) -> Point:
    return objective(params, step)


@compiled("optimizer", cold=True)
def _begin(
    objective: Any, params: Any, given: OptState | None, steps: int, rate: Any, optimizer: Any
) -> _Run:
    with explained():
        state = OptState(jnp.int32(0), build_optimizer(optimizer, rate).init(params))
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
    shapes = _evaluate.eval_shape(objective, params, state.step)._replace(gradient=None)
    blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    worst = jax.tree.map(lambda zero: zero + np.inf, (blank.loss, blank.score))
    blank = blank._replace(loss=worst[0], score=worst[1])
    return _Run(params, state, state.step + steps, blank, blank, state.step, jnp.bool_(True))


def _visit(run: _Run, objective: Any, rate: Any, patience: Any, optimizer: Any) -> _Run:
    """Evaluates the parameters, and moves them unless the run ends here."""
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
        built = optax.with_extra_args_support(build_optimizer(optimizer, rate))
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


def _in_one_scan(run: _Run, visits: int, setting: tuple[Any, ...]) -> tuple[_Run, Any]:
    def if_running(run: _Run) -> _Run:
        return _pick(run.running, _visit(run, *setting), run)

    @partial(jax.checkpoint, prevent_cse=False)
    def visit(run: _Run, _: None) -> tuple[_Run, Any]:
        if setting[2] is None:
            run = _visit(run, *setting)
        else:
            run = lax.cond(any_in_batch(run.running), if_running, lambda same: same, run)
        return run, (run.latest.loss, run.latest.score)

    return lax.scan(visit, run, None, visits)


def _in_segments(run: _Run, visits: int, setting: Any, progress: Any) -> tuple[_Run, Any]:
    pieces, size = [], 1
    while run.running:
        began = time.perf_counter()
        run, count, curves = _segment(run, size, *setting)
        pieces.append(jax.tree.map(operator.itemgetter(slice(int(count))), jax.device_get(curves)))
        rate = size / (time.perf_counter() - began)
        size = int(np.clip(rate * _SEGMENT_SECONDS, 1, _SEGMENT_STEPS))
        if progress is not None:
            progress(int(count) - (not run.running))
    curves = jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)
    return run, jax.tree.map(lambda curve: np.pad(curve, (0, visits - len(curve)), "edge"), curves)


@compiled("optimizer")
def _segment(run: _Run, size: int, objective: Any, rate: Any, patience: Any, optimizer: Any) -> Any:
    def visit(now: tuple[_Run, Array, Any]) -> tuple[_Run, Array, Any]:
        run, at = _visit(now[0], objective, rate, patience, optimizer), now[1]
        put = partial(lax.dynamic_update_index_in_dim, index=at, axis=0)
        return run, at + 1, jax.tree.map(put, now[2], (run.latest.loss, run.latest.score))

    blank = jax.tree.map(
        lambda a: np.zeros(_SEGMENT_STEPS, a.dtype), (run.best.loss, run.best.score)
    )
    return lax.while_loop(
        lambda now: now[0].running & (now[1] < size), visit, (run, jnp.int32(0), blank)
    )


@compiled(cold=True)
def _judge(last: Point, first: Array) -> tuple[Array, Array]:
    """Whether the run ended well, and whether only the size of its loss speaks against that."""
    finite = all_finite((last.loss, last.answer))
    return finite & sound(last.loss, first), finite & ~sound(last.loss, first)


@compiled("wants_best", cold=True)
def _choose(run: _Run, steps: int, good: Array, wants_best: bool) -> tuple[Any, ...]:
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
