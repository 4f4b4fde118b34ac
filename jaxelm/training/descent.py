"""The one training loop: any optax optimiser over any pytree."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxelm.core.trees import all_finite, cast, float_type, select
from jaxelm.core.typing import PyTree
from jaxelm.runtime.loops import Progress, iterate
from jaxelm.runtime.stages import compiled
from jaxelm.training.optimizers import CheckedOptimizer, explain_failures


class Point(NamedTuple):
    """What an objective reports for one set of parameters.

    Attributes:
        loss: scaled so that about 1 is no better than a constant prediction.
        gradient: of `loss`, in the form of the parameters.
        score: a validation loss, if there is one. It says which point is the best; without it,
            the loss does.
    """

    loss: Array
    gradient: PyTree
    score: Array | None = None


# A function of the parameters and the step's number.
Objective = Callable[[PyTree, Array], Point]


class OptState(NamedTuple):
    """Where a run ended: the steps taken so far, and the optax optimiser's own state."""

    step: Array
    optimizer: Any


class Best(NamedTuple):
    """The best parameters so far, their loss and score, and the step that met them."""

    params: PyTree
    loss: Array
    score: Array
    step: Array


class Run(NamedTuple):
    """A run between two steps, or at its end.

    Attributes:
        params: the next parameters to evaluate, or at the end the last ones.
        state: where to resume.
        best: the point to fall back on.
        record: the latest loss and score, which `iterate` collects after each step.
        last_step: the step at which the run ends, unless its patience ends sooner.
        running: whether it goes on.
    """

    params: PyTree
    state: OptState
    best: Best
    record: tuple[Array, Array]
    last_step: Array
    running: Array


def descend(
    objective: Objective,
    params: PyTree,
    optimizer: CheckedOptimizer,
    steps: int,
    progress: Progress = None,
    state: OptState | None = None,
    patience: ArrayLike | None = None,
) -> tuple[Run, tuple[Array, Array]]:
    """Steps an optimiser on an objective. Whether the run diverged is for the caller to judge.

    Args:
        objective: a `Partial`. One of a function at the top of a module is compiled only once.
        params: where to start.
        optimizer: from `check_optimizer`.
        steps: how many steps to take.
        progress: is told of the steps taken, unless the call is under a transform.
        state: the state of an earlier run, to continue it.
        patience: stop after this many steps without a better point. The curves then repeat
            their last value.

    Returns:
        The ended run, and its curves of losses and scores. Each curve has `steps + 1` values: one
        before each step, and one after the last.
    """
    run = _init(optimizer, params, state, steps)
    step = Partial(_step, objective, optimizer, patience)
    # One step more evaluates the last point, without a second copy of the objective to compile.
    return iterate(step, run, steps + 1, patience is not None, progress)


@compiled(cold=True)
def _init(optimizer: CheckedOptimizer, params: PyTree, given: OptState | None, steps: int) -> Run:
    """A run that has not yet evaluated its parameters."""
    with explain_failures():
        state = OptState(jnp.int32(0), optimizer.build(params).init(params))
    if given is not None and _layout(given) != _layout(state):
        raise ValueError(
            "opt_state does not fit this optimiser and these parameters; expected info.opt_state "
            "from a run with the same optimiser, shapes and frozen parts."
        )
    # Explicit dtypes leave no leaf weakly typed, so a resumed run compiles nothing new.
    state = jax.tree.map(
        lambda leaf, new: jnp.asarray(leaf, jnp.result_type(new)).reshape(jnp.shape(new)),
        given or state,
        state,
    )
    # An infinite score makes the first real point the best so far.
    worst = jnp.full((), jnp.inf, float_type(params))
    best = Best(params, worst, worst, state.step)
    return Run(params, state, best, (worst, worst), state.step + steps, jnp.bool_(True))


def _step(objective: Objective, optimizer: CheckedOptimizer, patience: Any, run: Run) -> Run:
    """Evaluates the parameters, and moves them unless the run ends here."""
    params, (step, inner) = run.params, run.state
    # A schedule-free optimiser steps at one point, but its result is an average of its own.
    if averaged := optax.tree.get(inner, "ScheduleFreeState"):
        averaged = optax.contrib.schedule_free_eval_params(averaged, params)
        params = select(step == run.last_step, averaged, params)
    loss, gradient, score = objective(params, step)
    loss, score = cast((loss, loss if score is None else score), run.best.score.dtype)
    better = (score < run.best.score) & jnp.isfinite(loss)
    best = select(better, Best(params, loss, score, step), run.best)
    running = (step < run.last_step) & (patience is None or step - best.step < patience)

    gradient = _without_rounding_noise(gradient, step)
    # A line search needs the loss and a function for it. Other optimisers ignore both.
    value_fn = _for_line_search(objective, step)
    with explain_failures():
        updates, new_inner = optax.with_extra_args_support(optimizer.build(params)).update(
            gradient, inner, params, value=loss, grad=gradient, value_fn=value_fn
        )
    moved = optax.apply_updates(params, updates), new_inner
    # Some optimisers divide by the size of the gradients so far, and give NaN if that is zero.
    sound = ravel_pytree(gradient)[0].any() | all_finite(moved)
    params, inner = select(running & sound, moved, (params, inner))
    return Run(params, OptState(step + running, inner), best, (loss, score), run.last_step, running)


def _layout(tree: Any) -> Any:
    """The structure and shapes. A saved state may hold a scalar where a run has a vector of one."""
    return jax.tree.structure(tree), [jnp.shape(leaf) or (1,) for leaf in jax.tree.leaves(tree)]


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


def _for_line_search(objective: Objective, step: Array) -> Callable[..., Array]:
    """The loss as a function whose derivative is the gradient that the objective reports."""

    def value(params: PyTree) -> Array:
        fixed = lax.stop_gradient(params)
        point = objective(fixed, step)
        return point.loss + optax.tree.vdot(point.gradient, optax.tree.sub(params, fixed))

    return value
