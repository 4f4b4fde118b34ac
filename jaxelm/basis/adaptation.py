"""Random neurons, redrawn a few times to suit the targets.

Each round fits the readout, keeps the half of the neurons that it uses most, and fills the other
half with the best of many candidates. Rows that are held out choose among the rounds.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxelm.basis.base import evaluate
from jaxelm.basis.hidden_layer import ARRAYS_HELD, Activation, Neurons, random
from jaxelm.core import checks
from jaxelm.core.data import Data, Rows, as_data, as_groups, count_groups
from jaxelm.core.hashing import hashed_uniform
from jaxelm.core.trees import cast, float_type, nan_unless, select
from jaxelm.core.typing import Numbers, Table
from jaxelm.geometry.scaling import draw_rows
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import matmul, nonzero, norm, sum_of_squares
from jaxelm.linalg.solver import solve
from jaxelm.linalg.step3_solve.solution import Penalty
from jaxelm.runtime.chunks import chunk_rows, map_chunks, sum_chunks, take_rows
from jaxelm.runtime.loops import scan_in_rounds
from jaxelm.runtime.stages import compiled, staged
from jaxelm.table.naming import by_name

# These constants were chosen on the development half of the tables in `benchmarks/accuracy.py`.
# How many candidates are drawn for each unit.
_CANDIDATES = 4
# The spread of the weights' logarithms. It is wider than in `random`, so one input often leads.
_EMPHASIS = 2.5
# The rounds see at most this many rows for each unit, counting at least 512 units.
_ROWS_PER_UNIT = 16
# So many rows of the shuffled sample measure the spread of a candidate's weighted sums.
_SPREAD_ROWS = 512
# Multiples of this number, modulo 2³², follow the golden ratio: they spread evenly and have no
# period. The rows or groups whose multiples fall below the limit, a seventh, are held out.
_GOLDEN, _HELD_OUT_LIMIT = np.uint32(0x9E3779B1), np.uint32(2**32 // 7)


class _Trial(NamedTuple):
    """Neurons and how their readout does.

    Attributes:
        neurons: the neurons.
        coef: their `(units, outputs)` readout.
        residuals: its `(rows, outputs)` errors on the sample, the held-out rows included.
        errors: the squared length of each row's residuals.
    """

    neurons: Neurons
    coef: Array
    residuals: Array
    errors: Array


@by_name
def adapted(
    key: Array,
    x: Table,
    y: Numbers,
    units: int,
    *,
    rounds: int = 3,
    activation: Activation = "tanh",
    scale: ArrayLike = 1.0,
    standardize: bool = True,
    weights: Numbers | None = None,
    classes: int | None = None,
    groups: Numbers | None = None,
    max_bytes: int = checks.MAX_BYTES,
) -> Neurons:
    """Draws random neurons, and redraws half of them a few times to suit the targets.

    Each round is one ridge fit. New neurons point along the inputs and directions in which that
    fit changes, and bend at rows where it errs. A seventh of the rows is held out, and unless a
    round does clearly better on them, the result is `random(key, x, units)`. The rounds see at most
    8,192 rows, or 16 for each unit if that is more.

    The neurons have seen `y`, so on these rows `path`, `cross_validate` and the evidence flatter
    them, and a posterior is too narrow. Judge them on other rows.

    Args:
        key: a JAX random key.
        x: the raw inputs, of shape `(rows, inputs)` or `(rows,)`.
        y: the targets, of shape `(rows,)` or `(rows, outputs)`, or `(rows,)` labels with `classes`.
            Every output counts alike, whatever its units.
        units: the number of neurons.
        rounds: how often to redraw. Zero gives `random`'s neurons.
        activation: `"tanh"`, `"relu"`, `"sigmoid"`, `"sine"`, or an elementwise function.
        scale: multiplies every weight and bias as it is drawn. It may be traced.
        standardize: `False` leaves the inputs as they are.
        weights: the rows' weights, of shape `(rows,)`.
        classes: the number of classes, for the labels `0 … classes − 1`.
        groups: one label for each row. The rows of a group are held out together.
        max_bytes: work that needs more memory than this is refused.

    Returns:
        A basis of the same kind as `random`'s, with `w` of shape `(inputs, units)` and `b` of shape
        `(units,)`. Its weights are NaN if traced arguments were bad.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(400, 10)).astype(np.float32)
        >>> basis = je.basis.adapted(jax.random.key(0), x, np.sin(3 * x[:, 7]), 32)
        >>> print(np.abs(basis.w).sum(axis=1).argmax())
        7
    """
    data, rounds = as_data(x, y, weights, classes), checks.size("rounds", rounds, least=0)
    rows, inputs = data.x.value.shape
    labels = as_groups(groups, rows)
    if labels is not None:
        count_groups(labels)
    first = random(
        key,
        data.x,
        units,
        activation=activation,
        scale=scale,
        standardize=standardize,
        weights=weights,
        max_bytes=max_bytes,
    )
    if not rounds:
        return first
    # The solver and the features each hold about 16 numbers for each pair of units.
    needed = first.b.nbytes * (32 * units + _CANDIDATES * ARRAYS_HELD * inputs)
    checks.memory(f"Adapting {units:,} neurons", needed, max_bytes, "Use fewer units")
    data, numbers = data.padded(), np.arange(rows) if labels is None else labels
    held_out = np.resize(numbers, len(data.y)).astype(np.uint32) * _GOLDEN < _HELD_OUT_LIMIT
    return _adapt(checks.random_key(key), first, data, held_out, scale, rounds)


@staged("rounds")
def _adapt(
    key: Array, first: Neurons, data: Data, held_out: Array, scale: ArrayLike, rounds: int
) -> Neurons:
    first, rows, held_weights = _sample(first, data, held_out)

    def attempt(neurons: Neurons, method: str) -> _Trial:
        problem = Problem(jax.tree_util.Partial(evaluate, neurons), *rows)
        return _trial(neurons, *solve(problem, Penalty(None), True, method)[:2], rows)

    def one_round(last_and_best: tuple[_Trial, _Trial], index: Array) -> Any:
        last, best = last_and_best
        trial = attempt(_redraw(key, index, last, rows, scale), "cholesky")
        return (trial, _better(trial, best, plain, held_weights)), None

    # The rounds take the quickest route, which may need a larger penalty than the best. The first
    # draw takes the careful one, so that it is never replaced for that reason.
    plain, indices = attempt(first, "auto"), np.arange(rounds)
    end, _ = scan_in_rounds(one_round, lambda _, new: new, (plain, plain), indices, indices >= 0)
    return end[1].neurons


@compiled(cold=True)
def _sample(first: Neurons, data: Data, held_out: Array) -> tuple[Neurons, Rows, Array]:
    """The neurons in the rows' precision, a sample to fit on, and its held-out rows' weights."""
    rows = data.rows(dtype := float_type(data.numbers))
    first, count = nan_unless(rows.valid, cast(first, dtype)), len(held_out)
    order = hashed_uniform(jnp.arange(count, dtype=np.uint32), dtype) + (rows.weights > 0)
    picks = lax.top_k(order, min(count, _ROWS_PER_UNIT * max(len(first.b), 512)))[1]
    rows, held_out = take_rows((rows, held_out), picks)
    x, targets, weights = rows = rows.tidied()
    if not data.classes:
        targets /= rows.target_moments()[1][None]
    return first, Rows(x, targets, weights * ~held_out), weights * held_out


@compiled()
def _trial(neurons: Neurons, coef: Array, intercept: Array, rows: Rows) -> _Trial:
    sums = map_chunks(lambda x: neurons.weighted_sum(x, coef), rows.x, chunk_rows(len(coef)))
    residuals = rows.targets - sums - intercept[None]
    return _Trial(neurons, coef, residuals, sum_of_squares(residuals, axis=1))


@compiled(cold=True)
def _better(trial: _Trial, best: _Trial, plain: _Trial, held_weights: Array) -> _Trial:
    """The one that gains more over `plain` on the held-out rows, less a standard error."""

    def sure_gain(errors: Array) -> Array:
        gains = held_weights * (plain.errors - errors)
        return gains.sum() - norm(gains)

    return select(sure_gain(trial.errors) > sure_gain(best.errors), trial, best)


@compiled()
def _redraw(key: Array, index: Array, last: _Trial, rows: Rows, scale: ArrayLike) -> Neurons:
    """The half of the neurons that the last fit used most, and candidates that suit its errors."""
    neurons, coef, residuals, errors = last
    count, z = _CANDIDATES * len(coef), neurons.scaler(rows.x)
    anchors = draw_rows(jnp.cumsum(rows.weights * errors), np.arange(0.5, count) / count)
    pullback = jax.vjp(lambda z: matmul(neurons.expand(z), coef), z[anchors])[1]
    # An input that never varies must take no weight from the others.
    gradients = pullback(jnp.sign(residuals[anchors]))[0].T * z.any(axis=0)[:, None]
    w = _draw_weights(jax.random.fold_in(key, index), gradients, z[:_SPREAD_ROWS])
    w *= jnp.asarray(scale, z.dtype)
    candidates = replace(neurons, w=w, b=-(w * z[anchors].T).sum(axis=0))

    def correlate(chunk: tuple[Array, Array], weights: Array) -> Array:
        return matmul(candidates.expand(chunk[0]).T, weights[:, None] * chunk[1])

    correlations = sum_chunks(correlate, (z, residuals), rows.weights, chunk_rows(count))
    kept = _largest(neurons, coef, len(coef) // 2)
    new = _largest(candidates, correlations, len(coef) - len(kept.b))
    return replace(neurons, w=jnp.hstack([kept.w, new.w]), b=jnp.hstack([kept.b, new.b]))


def _draw_weights(key: Array, gradients: Array, z: Array) -> Array:
    """One column of weights for each column of the fit's `(inputs, candidates)` gradients.

    Each blends that gradient, in a random proportion, with a direction that leans on a few of the
    inputs that matter. The first suits smooth targets, and the second those that step.
    """
    inputs, count = gradients.shape
    draws = jax.random.normal(key, (2 * (inputs + 1) * count,), jnp.float32)
    plain, emphasis = draws.astype(gradients.dtype).reshape(2, -1, count)
    factors = jnp.exp(_EMPHASIS * emphasis)
    leaning = plain[1:] * factors[1:] * norm(gradients, axis=1)[:, None]
    directions = _unit(leaning) + factors[:1] * _unit(gradients)
    # Over the rows `z`, two thirds of the weighted sums get a spread between 0.9 and 8. So most of
    # these neurons are sharper than `random`'s.
    spreads = norm(matmul(z, directions), axis=0) / len(z) ** 0.5
    return directions * jnp.exp(1 + 1.1 * plain[:1]) / nonzero(spreads)[None]


def _unit(columns: Array) -> Array:
    return columns / nonzero(norm(columns, axis=0))[None]


def _largest(neurons: Neurons, scores: Array, count: int) -> Neurons:
    """The neurons whose rows of the `(units, outputs)` scores are longest."""
    return neurons.take(lax.top_k(norm(scores, axis=1), count)[1])
