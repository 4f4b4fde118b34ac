"""The one training loop: any optax optimiser over any pytree."""

from collections.abc import Callable
from dataclasses import field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxelm.core.trees import all_finite, record
from jaxelm.core.typing import PyTree
from jaxelm.runtime.loops import Progress, iterate
from jaxelm.runtime.stages import compiled, when
from jaxelm.training.optimizers import Optimizer, build_optimizer, explain_failures

# A run has diverged if its loss ends this many times above its start. The figure is a judgement:
# noisy batches should not reach it.
_FAR_ABOVE = 10
# Optimisers jitter around an exact fit, whose loss may then grow by any factor. So a loss below
# this share of a constant prediction's is never taken for divergence.
_HARMLESS_LOSS = 0.5


class Point(NamedTuple):
    """What an objective reports for one set of parameters.

    Attributes:
        loss: scaled so that about 1 is no better than a constant prediction.
        gradient: of `loss`, in the form of the parameters.
        answer: any pytree to hand back if this point is chosen.
        score: a validation loss, if there is one. It then chooses the point.
    """

    loss: Array
    gradient: PyTree
    answer: PyTree
    score: Array | None = None


class OptState(NamedTuple):
    """Where a run ended: the steps taken so far, and the optax optimiser's own state."""

    step: Array
    optimizer: Any


class Descent(NamedTuple):
    """The outcome of `descend`.

    Attributes:
        answer: that of the chosen `Point`.
        loss: that point's loss.
        losses: `(steps,)`, the loss before each step.
        scores: `(steps,)`, the validation loss before each step, if there is one.
        steps: how many steps were taken.
        diverged: whether the run diverged.
        state: where to resume.
    """

    answer: PyTree
    loss: Array
    losses: Array
    scores: Array | None
    steps: Array
    diverged: Array
    state: OptState | None


@record
class _Setup:
    """What stays the same in all steps of a run."""

    objective: Callable[[Any, Array], Point]
    optimizer: Optimizer = field(metadata={"static": True})
    learning_rate: Any
    patience: Any


class _Run(NamedTuple):
    """A run between two steps: the point that it has just evaluated, and the best one so far."""

    params: PyTree
    state: OptState
    last_step: Array
    latest: Point
    best: Point
    best_step: Array
    running: Array

    @property
    def record(self) -> tuple[Array, Array | None]:
        """What `iterate` collects after each step."""
        return self.latest.loss, self.latest.score


def descend(
    objective: Callable[[Any, Array], Point],
    params: PyTree,
    optimizer: Optimizer,
    steps: int,
    *,
    learning_rate: ArrayLike | None = None,
    state: OptState | None = None,
    patience: ArrayLike | None = None,
    confirm: Callable[[Any], Array] | None = None,
    progress: Progress = None,
) -> Descent:
    """Minimises `objective`, and returns the last point, or the best if there are scores.

    A run has diverged if its loss is not finite, or has not `ended_well`. The best point is
    returned then too.

    Args:
        objective: maps the parameters and the step's number to a `Point`. Pass a `Partial` of a
            function at the top of a module, so that it is compiled only once.
        params: where to start.
        optimizer: an optax optimiser, or a function that builds one from `learning_rate`.
        steps: how many steps to take.
        learning_rate: for an `optimizer` that is a function.
        state: the state of an earlier run, to continue it.
        patience: stop after this many steps without a better point. The curves of losses then
            repeat their last value.
        confirm: where the loss is only a batch's, this is given the last answer of a run that
            seems to have diverged, and says whether it ended well after all.
        progress: is told of the steps taken, unless the call is under a transform.
    """
    objective = objective if isinstance(objective, Partial) else Partial(objective)
    setup = _Setup(objective, optimizer, learning_rate, patience)
    run = _init(setup, params, state, steps)
    # One step more evaluates the last point, without a second copy of the objective to compile.
    run, curves = iterate(Partial(_step, setup), run, steps + 1, patience is not None, progress)

    losses, scores = curves
    good, doubtful = _check_divergence(run.latest, losses[0])
    if confirm is not None:
        good = when(doubtful, lambda: confirm(run.latest.answer), good)
    answer, loss, taken, diverged = _finish(run, steps, good, scores is not None)
    losses, scores = jax.tree.map(lambda curve: curve[:-1], curves)
    return Descent(answer, loss, losses, scores, taken, diverged, run.state)


def ended_well(last: Array, first: Array) -> Array:
    """Whether a loss has ended at most ten times its start, or well below a constant's."""
    return last <= jnp.maximum(_FAR_ABOVE * first, _HARMLESS_LOSS)


@jax.jit
def _evaluate(objective: Any, params: PyTree, step: Array) -> Point:
    return objective(params, step)


@compiled(cold=True)
def _init(setup: _Setup, params: PyTree, given: OptState | None, steps: int) -> _Run:
    """A run that has not yet evaluated its parameters."""
    with explain_failures():
        optimizer = build_optimizer(setup.optimizer, setup.learning_rate)
        state = OptState(jnp.int32(0), optimizer.init(params))
    if given is not None and _layout(given) != _layout(state):
        raise ValueError(
            "opt_state does not fit this optimiser and these parameters; expected info.opt_state "
            "from a run with the same optimiser, shapes and frozen parts."
        )
    # Explicit dtypes leave no leaf weakly typed, so a resumed run compiles nothing new.
    state = jax.tree.map(jnp.asarray, state)
    state = jax.tree.map(
        lambda a, new: jnp.asarray(a, new.dtype).reshape(new.shape), given or state, state
    )
    shapes = _evaluate.eval_shape(setup.objective, params, state.step)._replace(gradient=None)
    blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    # An infinite loss makes the first real point the best so far.
    loss, score = jax.tree.map(lambda zero: zero + np.inf, (blank.loss, blank.score))
    blank = blank._replace(loss=loss, score=score)
    return _Run(params, state, state.step + steps, blank, blank, state.step, jnp.bool_(True))


def _step(setup: _Setup, run: _Run) -> _Run:
    """Evaluates the parameters, and moves them unless the run ends here."""
    objective, patience = setup.objective, setup.patience
    step, params = run.state.step, run.params
    # A schedule-free optimiser steps at one point, but its result is an average of its own.
    if averaged := _schedule_free_state(run.state.optimizer):
        averaged = optax.contrib.schedule_free_eval_params(averaged, params)
        params = _pick(step == run.last_step, averaged, params)
    point = _evaluate(objective, params, step)
    gradient, point = point.gradient, point._replace(gradient=None)
    better = (_criterion(point) < _criterion(run.best)) & jnp.isfinite(point.loss)
    best, best_step = _pick(better, (point, step), (run.best, run.best_step))
    running = (step < run.last_step) & (True if patience is None else step - best_step < patience)

    def move() -> tuple[Any, OptState]:
        built = build_optimizer(setup.optimizer, setup.learning_rate)
        built = optax.with_extra_args_support(built)
        grad = _without_rounding_noise(gradient, step)
        extra = {"value": point.loss, "grad": grad, "value_fn": _for_line_search(objective, step)}
        with explain_failures():
            updates, inner = built.update(grad, run.state.optimizer, params, **extra)
        moved = optax.apply_updates(params, updates), inner
        # Some optimisers divide by the size of the gradients so far, and give NaN if that is zero.
        skip = (ravel_pytree(grad)[0] == 0).all() & ~all_finite(moved)
        new_params, inner = _pick(skip, (params, run.state.optimizer), moved)
        return new_params, OptState(step + 1, inner)

    params, state = lax.cond(running, move, lambda: (params, run.state))
    return _Run(params, state, run.last_step, point, best, best_step, running)


@compiled(cold=True)
def _check_divergence(last: Point, first: Array) -> tuple[Array, Array]:
    """Whether the run ended well, and whether only the size of its loss speaks against that."""
    finite = all_finite((last.loss, last.answer))
    return finite & ended_well(last.loss, first), finite & ~ended_well(last.loss, first)


@compiled("wants_best", cold=True)
def _finish(run: _Run, steps: int, good: Array, wants_best: bool) -> tuple[Any, ...]:
    """The chosen point's answer and loss, the steps taken, and whether the run diverged."""
    chosen = _pick((~good | wants_best) & jnp.isfinite(run.best.loss), run.best, run.latest)
    return chosen.answer, chosen.loss, run.state.step - run.last_step + steps, ~good


def _pick(flag: Array, chosen: Any, otherwise: Any) -> Any:
    """Like `trees.select`, but as one branch, which compiles sooner than a `where` per leaf."""
    return lax.cond(flag, lambda: chosen, lambda: otherwise)


def _layout(tree: Any) -> Any:
    return jax.tree.structure(tree), [jnp.shape(leaf) or (1,) for leaf in jax.tree.leaves(tree)]


def _criterion(point: Point) -> Array:
    """The number by which the best point is chosen."""
    return point.loss if point.score is None else point.score


def _schedule_free_state(state: Any) -> Any:
    """The state of a schedule-free optimiser within `state`, or `None`."""
    kind = optax.contrib.ScheduleFreeState
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kind))
    return next((part for part in parts if isinstance(part, kind)), None)


def _without_rounding_noise(gradient: PyTree, step: Array) -> Any:
    """Keeps an optimiser that divides by the gradient's size from magnifying rounding."""

    def clean(part: Array) -> Array:
        limits = jnp.finfo(part.dtype)
        # At a solved readout the gradient is noise, and Adam's first step would follow its sign.
        # The loss is about 1, so a hundred times epsilon is a generous bound on that noise.
        part = jnp.where((step == 0) & (jnp.abs(part) < 100 * limits.eps), 0, part)
        # Adam takes the root of the squared gradient, whose derivative overflows as the square
        # nears underflow. The power is a little under a half, to stop short of that.
        return jnp.where(jnp.abs(part) < limits.tiny**0.4, lax.stop_gradient(part), part)

    return jax.tree.map(clean, gradient)


def _for_line_search(objective: Any, step: Array) -> Callable[..., Array]:
    """The loss as a function whose derivative is the gradient that the objective reports."""

    def value(params: PyTree) -> Array:
        fixed = lax.stop_gradient(params)
        point = _evaluate(objective, fixed, step)
        return point.loss + optax.tree.vdot(point.gradient, optax.tree.sub(params, fixed))

    return value
