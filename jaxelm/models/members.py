"""Training one of the small networks that `fit_rbf` averages.

Everything here is in standardised coordinates. A row's `x` holds the warped inputs, which the
units see, and then the plain ones, which the linear rule sees. Row weights sum to one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_solve

from jaxelm.core.chunks import chunk_rows, sum_chunks
from jaxelm.core.data import Inputs, Rows
from jaxelm.geometry.distances import gaussian_columns, squared_distances
from jaxelm.linalg.products import matmul, nonzero
from jaxelm.training.descent import Descent, Point, descend

Params = dict[str, Array]

# Centres that move more slowly than widths stay spread over the rows.
_CENTER_PACE = 0.4
# Draws each unit's own widths back towards the shared ones, with less force the more rows.
_PULL = 0.7
# The largest step in the penalty's logarithm, and the spread of that logarithm's prior.
_PENALTY_RATE, _PENALTY_SPREAD = 0.2, 3.0
# A classifier's units need large coefficients, and its linear rule overfits with them.
_READOUT_PACE, _RULE_PACE = 6.0, 0.1
# About how much a classifier's logits shrink, relatively, as the penalty's logarithm rises by one.
_SHRINKAGE = 0.2
_CHECK_EVERY = 20


class Units(NamedTuple):
    """Gaussian units with a width for each input. One that is not `present` only pads a stack."""

    centers: Array
    log_widths: Array
    present: Array


class Member(NamedTuple):
    """A network. `coef` has a row for each input and then for each unit."""

    units: Units
    coef: Array
    intercept: Array
    alpha: Array


class Task(NamedTuple):
    """What a member learns from.

    Attributes:
        draw: maps a step's number to its batch.
        held_out: rows that no batch holds. They steer the penalty and choose the step to keep.
        rows: all of the rows.
        optimizer: a built optimiser.
        steps: how many steps to take.
    """

    draw: Callable[[Array], Rows]
    held_out: Rows
    rows: Rows
    optimizer: optax.GradientTransformation
    steps: int


def train_regressor(start: Units, task: Task, alpha: Array, relief: float | None) -> Descent:
    """Variable projection: the readout is solved at every step, and only the units are trained.

    The penalty starts at `alpha` and follows the held-out error, unless `relief` is `None`.
    Averaging removes variance too, so it aims for the best penalty divided by `1 + relief`.
    """
    count, held_out = effective_rows(task.rows), task.held_out

    # One vector compiles sooner than four arrays, and steps faster.
    unmoved, unravel = ravel_pytree(_unmoved(start))

    def objective(both: tuple[Array, Array], step: Array) -> Point:
        (flat, log_ratio), batch = both, task.draw(step)
        relative = alpha * jnp.exp(log_ratio) / jnp.minimum(count, len(batch.weights))
        columns, pull_back = jax.vjp(lambda f: _columns(_moved(start, unravel(f)), batch.x), flat)
        coef, intercept, factor = _ridge_on(columns, batch, relative)

        def loss(columns: Array, flat: Array) -> Array:
            errors = batch.targets.T - matmul(coef.T, columns) - intercept[:, None]
            error = (batch.weights[None] * errors**2).sum() + relative * (coef**2).sum()
            return error / len(intercept) * _pull(unravel(flat), count)

        # The loss is stationary in a solved readout, so the gradient need not pass through it.
        value, (by_columns, direct) = jax.value_and_grad(loss, (0, 1))(columns, flat)

        unseen = _columns(_moved(start, unravel(flat)), held_out.x)
        errors = held_out.targets.T - matmul(coef.T, unseen) - intercept[:, None]
        score, change = (held_out.weights[None] * errors**2).sum(), 0 * log_ratio
        if relief is not None:
            # How the errors grow with the penalty's logarithm. The intercept takes up the mean.
            growth = matmul(relative * cho_solve((factor, True), coef).T, unseen)
            growth -= matmul(growth, held_out.weights)[:, None]
            weighted = held_out.weights[None] * growth / nonzero(score)
            curvature = (weighted * growth).sum()
            slope = (weighted * errors).sum() + relief * curvature
            change = _penalty_step(log_ratio, slope, (1 + relief) * curvature, held_out)
        gradient = direct + pull_back(by_columns)[0]
        baseline = (batch.weights[:, None] * batch.targets**2).sum() / len(intercept)
        return Point(value, (gradient, change), both, _favour_late(score, step, task), baseline)

    run = descend(objective, (unmoved, 0 * alpha), _first_of_pair(task.optimizer), task.steps)
    flat, log_ratio = run.answer
    member = _solve_on(task.rows, _moved(start, unravel(flat)), alpha * jnp.exp(log_ratio))
    return run._replace(answer=member)


def train_classifier(
    start: Units, task: Task, alpha: Array, relief: float | None, sample: Rows
) -> Descent:
    """Cross-entropy in units and readout alike, from a least-squares readout on `sample`.

    Unless `relief` is `None`, the penalty rises from `alpha` while the held-out rows find the
    logits too large by more than `1 + relief`, and otherwise falls.
    """
    count, held_out = effective_rows(task.rows), task.held_out
    units, inputs = start.centers.shape
    pace = jnp.where(jnp.arange(inputs + units) < inputs, _RULE_PACE, _READOUT_PACE)
    pace = pace.astype(count.dtype)[:, None]
    coef, intercept, _ = _ridge_on(
        pace * _columns(start, sample.x), sample, 1 / effective_rows(sample)
    )

    # Near even odds, a logit moves by the number of classes for each unit of probability.
    readout = optax.tree.scale(len(intercept), {"coef": coef, "intercept": intercept})
    initial, unravel = ravel_pytree(_unmoved(start) | readout)

    def network(flat: Array, log_ratio: Array) -> Member:
        params, penalty = unravel(flat), alpha * jnp.exp(log_ratio)
        return Member(_moved(start, params), pace * params["coef"], params["intercept"], penalty)

    def logits(member: Member, x: Inputs) -> Array:
        return matmul(member.coef.T, _columns(member.units, x)) + member.intercept[:, None]

    def loss(flat: Array, log_ratio: Array, batch: Rows) -> Array:
        member = network(flat, log_ratio)
        log_chances = jax.nn.log_softmax(logits(member, batch.x), axis=0)
        error = -(batch.weights[None] * batch.targets.T * log_chances).sum()
        penalty = (member.alpha.reshape(1, -1) * member.coef**2).sum() / count
        return (error + penalty) * _pull(unravel(flat), count)

    def check(both: tuple[Array, Array], step: Array) -> tuple[Array, Array]:
        unseen = logits(network(*both), held_out.x) / (1 + (relief or 0))
        chances = jax.nn.softmax(unseen, axis=0)
        errors, weights = chances - held_out.targets.T, held_out.weights[None]
        # The Brier score: cross-entropy would stop at the first few confident mistakes.
        score, change = _favour_late((weights * errors**2).sum(), step, task), 0 * both[1]
        if relief is not None:
            unseen -= (chances * unseen).sum(axis=0, keepdims=True)
            slope, curvature = (
                -(weights * errors * unseen).sum(),
                (weights * chances * unseen**2).sum(),
            )
            change = _penalty_step(both[1], slope, _SHRINKAGE * curvature, held_out)
        return score, change

    def objective(both: tuple[Array, Array], step: Array) -> Point:
        due = ((task.steps - step) % _CHECK_EVERY == 0) | (step == 0)
        score, change = lax.cond(due, check, lambda *_: (count + jnp.inf, 0 * count), both, step)
        value, gradient = jax.value_and_grad(loss)(*both, task.draw(step))
        return Point(value, (gradient, change), both, score)

    run = descend(objective, (initial, 0 * count), _first_of_pair(task.optimizer), task.steps)
    return run._replace(answer=network(*run.answer))


def effective_rows(rows: Rows) -> Array:
    """How many equal rows the weighted ones are worth, and at least one."""
    return 1 / nonzero(jnp.square(rows.weights).sum())


def _unmoved(start: Units) -> Params:
    """Changes to the centres, and to the log widths by input, by unit and by both."""
    zeros = jnp.zeros_like(start.centers)
    return {"centers": zeros, "by_input": zeros[:1], "by_unit": zeros[:, :1], "by_both": zeros}


def _moved(start: Units, params: Params) -> Units:
    return start._replace(
        centers=start.centers + _CENTER_PACE * params["centers"],
        log_widths=start.log_widths + params["by_input"] + params["by_unit"] + params["by_both"],
    )


def _pull(params: Params, count: Array) -> Array:
    """A factor on the loss, so that the pull is weak where there is little noise."""
    return 1 + _PULL * ((params["by_unit"] ** 2).sum() + (params["by_both"] ** 2).sum()) / count


def _penalty_step(log_ratio: Array, slope: Array, curvature: Array, held_out: Rows) -> Array:
    """A bounded Newton step in the penalty's logarithm, on one held-out row's log loss."""
    prior = 1 / (_PENALTY_SPREAD**2 * effective_rows(held_out))
    return -_PENALTY_RATE * jnp.tanh((slope + prior * log_ratio) / (curvature + prior))


def _favour_late(score: Array, step: Array, task: Task) -> Array:
    """An earlier step is kept only if it is better by more than the held-out rows' own noise."""
    remaining = (1 - step / max(task.steps, 1)).astype(score.dtype)
    score += jnp.finfo(score.dtype).eps ** 2  # With no rows held out, the last step wins.
    return score * (1 + 4 * remaining / jnp.sqrt(effective_rows(task.held_out)))


def _columns(units: Units, x: Inputs, exact: bool = False) -> Array:
    """The features, transposed. `exact` gives the numbers of `predict` for narrow units too."""
    warped, plain = jnp.split(x.value, 2, axis=1)
    if exact:
        values = jnp.exp(-squared_distances(warped, units.centers, units.log_widths).T / 2)
    else:
        values = gaussian_columns(warped, units.centers, units.log_widths)
    return jnp.concatenate([plain.T, jnp.where(units.present[:, None], values, 0)])


def _ridge_on(columns: Array, rows: Rows, alpha: Array) -> tuple[Array, Array, Array]:
    columns = jnp.concatenate([columns, rows.targets.T])
    mean = matmul(columns, rows.weights)
    return _ridge(mean, _scatter(columns, mean, rows.weights), rows.targets.shape[1], alpha)


def _scatter(columns: Array, mean: Array, weights: Array) -> Array:
    centred = (columns - mean[:, None]) * jnp.where(weights > 0, nonzero(weights) ** 0.5, 0)[None]
    return matmul(centred, centred.T)


def _ridge(mean: Array, scatter: Array, outputs: int, alpha: Array) -> tuple[Array, Array, Array]:
    """The coefficients, intercept and Cholesky factor, from the moments of features and targets.

    The general solver takes seconds to compile. This penalty is ours to choose, so a floor that
    stays above rounding makes the normal equations enough.
    """
    gram, eps = scatter[:-outputs, :-outputs], jnp.finfo(scatter.dtype).eps
    floor = 100 * eps * (jnp.diag(gram) + 1e-3)
    factor = lax.linalg.cholesky(gram + jnp.diag(alpha + floor), symmetrize_input=False)
    coef = cho_solve((factor, True), scatter[:-outputs, -outputs:])
    return coef, mean[-outputs:] - matmul(mean[:-outputs], coef), factor


def _solve_on(rows: Rows, units: Units, alpha: Array) -> Member:
    """The network of these units, with its readout solved on any number of rows."""
    size = chunk_rows(len(units.centers), least=2048)

    def total(term: Callable[[Array, Array], Array]) -> Array:
        def of_chunk(chunk: Any, weights: Array) -> Array:
            return term(jnp.vstack([_columns(units, chunk[0], exact=True), chunk[1].T]), weights)

        return sum_chunks(of_chunk, rows[:2], rows.weights, size)

    mean = total(matmul)
    scatter = total(lambda columns, weights: _scatter(columns, mean, weights))
    coef, intercept, _ = _ridge(mean, scatter, rows.targets.shape[1], alpha / effective_rows(rows))
    return Member(units, coef, intercept, alpha)


def _first_of_pair(optimizer: Any) -> optax.GradientTransformation:
    """The optimiser moves the first of two parameters. The second's gradient is its step."""
    optimizer = optax.with_extra_args_support(optimizer)

    def update(gradient: Any, state: Any, params: Any, *, value_fn: Any, **extra: Any) -> Any:
        extra |= {"grad": gradient[0], "value_fn": lambda first: value_fn((first, params[1]))}
        updates, state = optimizer.update(gradient[0], state, params[0], **extra)
        return (updates, gradient[1]), state

    return optax.GradientTransformationExtraArgs(lambda params: optimizer.init(params[0]), update)
