"""Step 4 by conjugate gradients, preconditioned by the factor of an approximate solution.

A product with the Gram matrix costs rows × units, where forming it costs rows × units². So a very
large problem is solved on a sketch of its rows, and a few products correct the answer (as in
Blendenpik). Derivatives use the same steps to win back what a Gram matrix rounded away.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.core.trees import select
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import matmul, nonzero, norm, safe_sqrt, scramble, thin_matmul
from jaxelm.linalg.step1_summarise.moments import tally_weights
from jaxelm.linalg.step3_solve.error import tolerance
from jaxelm.linalg.step3_solve.solution import Penalty, Solution
from jaxelm.runtime.blocks import sum_blocks
from jaxelm.runtime.chunks import chunk_rows, extended, gram_matrix_is_costly
from jaxelm.runtime.placement import array_module
from jaxelm.runtime.stages import compiled, repeat

# Below this many rows × units², compiling the steps takes longer than they save in many fits.
_LEAST_WORK = 2**36
# How many rows may be mixed into each row of a sketch. Each choice compiles a program of its own.
_COMPRESSIONS = (2, 3, 4, 8, 16, 32, 64)
# A solve that has not arrived after this many steps starts afresh, with a Gram matrix of all rows.
_MOST_STEPS = 30
# The steps end once the error, as a norm over all rows, is under this share of the targets' norm,
# and under this share of one row's noise. So a column that few rows determine is solved too.
_TARGETS_SHARE, _NOISE_SHARE = 2.5e-4, 0.25
# The mean square of `scramble`, by which a sketch's Gram matrix is too large.
_SKETCH_GAIN = 13 / 12

Operator = Callable[[Array], Array]


class Iterate(NamedTuple):
    """Where conjugate gradients stand, with a column for each output.

    `energy` is `residualᵀ M⁻¹ residual`, for the preconditioner `M`: about the squared error.
    """

    unknowns: Array
    residual: Array
    direction: Array
    energy: Array


def _line_search(last: Iterate, image: Array) -> tuple[Array, Array]:
    """The best unknowns along the direction, whose `image` this is, and their residual."""
    length = (last.energy / nonzero((last.direction * image).sum(axis=0)))[None]
    return last.unknowns + length * last.direction, last.residual - length * image


def _next_direction(
    last: Iterate, unknowns: Array, residual: Array, approximate_inverse: Operator
) -> Iterate:
    """The iterate with its next conjugate direction (Hestenes and Stiefel, 1952)."""
    steepest = approximate_inverse(residual)
    energy = (residual * steepest).sum(axis=0)
    turn = jnp.where(last.energy > 0, energy / nonzero(last.energy), 0)[None]
    return Iterate(unknowns, residual, steepest + turn * last.direction, energy)


def invert(matrix: Operator, approximate_inverse: Operator, side: Array, rough: Array) -> Array:
    """`matrix⁻¹ side`, within the tolerance. Steps are taken only if the inverse is too `rough`."""
    guess = approximate_inverse(side)
    size = nonzero(norm(safe_sqrt(jnp.abs(side)) * safe_sqrt(jnp.abs(guess)), axis=0))[None]
    side, unit = side / size, guess / size
    start = Iterate(0 * side, side, unit, (side * unit).sum(axis=0))

    def needed(now: Iterate) -> Array:
        return rough & (now.energy > tolerance(side.dtype) ** 2 * start.energy).any()

    def step(last: Iterate) -> Iterate:
        return select(
            needed(last),
            _next_direction(last, *_line_search(last, matrix(last.direction)), approximate_inverse),
            last,
        )

    return jnp.where(rough, size * repeat(step, start, needed, 2 * _MOST_STEPS).unknowns, guess)


def precondition(solution: Solution, intercept: bool, side: Array) -> Array:
    """`solution`'s inverse on `side`, whose last row belongs to the centred intercept."""
    constant = side[-1] / solution.total if intercept else side[-1]
    return jnp.vstack([solution.inverse(side[:-1]), constant])


def residual_moments(
    problem: Problem, means: Any, at: Any, dual: Any = None, skip: bool = False, unit: Any = 1
) -> tuple[Array, Array, Array | None, Array]:
    """`HᵀWr`, `1ᵀWr`, `HᵀWλ` with `λ` held constant, and `rᵀWr / unit²`, for the residuals `r`.

    `H` is the matrix less its `means`, and `W` holds the weights. The residuals are taken `at` a
    pair of coefficients and centred intercept, and `λ` is `H dual[0] + dual[1] r`.
    """

    def term(pairs: Any, weights: Array) -> Any:
        columns, targets = problem.centred(pairs, means)
        residuals = targets - at[1][:, None] - thin_matmul(at[0].T, columns)
        weighted, turning = weights[None] * residuals, None
        if dual is not None:
            multipliers = lax.stop_gradient(thin_matmul(dual[0].T, columns) + dual[1].T * residuals)
            turning = thin_matmul(weights[None] * multipliers, columns.T).T
        squares = (weights[None] * jnp.square(residuals / jnp.reshape(unit, (-1, 1)))).sum(axis=1)
        return thin_matmul(weighted, columns.T).T, weighted.sum(axis=1), turning, squares

    size = chunk_rows(4 * problem.width, least=128)
    return problem.sum(term, size, skip)


def best_compression(problem: Problem) -> int:
    """How many rows to add into each row of a sketch; 1 if a direct solve is as quick."""
    (rows, outputs), units = problem.targets.shape, problem.units
    if rows * units**2 < _LEAST_WORK or problem.targets.itemsize > 4:
        return 1
    if not gram_matrix_is_costly(problem):
        return 1
    # Costs for one entry of the matrix, in multiply-adds: to make the entry, to solve directly,
    # and to take one step. A sketch with more rows for each unit needs fewer steps.
    entry = 20 + sum(map(np.size, jax.tree.leaves(problem.expand))) / units
    direct, product = 0.7 * units + 4 * entry, entry + 8 * outputs

    def time(compression: int) -> float:
        steps = 15 / math.log(rows / compression / units)
        return direct / compression + (2 + steps) * product

    fitting = [each for each in _COMPRESSIONS if rows >= 4 * units * each]
    best = min(fitting, key=time, default=1)
    return best if best > 1 and time(best) < 0.75 * direct else 1


def compressed(problem: Problem, compression: int) -> Problem:
    """A problem of fewer rows and much the same moments, each a random mix of rows far apart.

    Unlike a sample, this misses no outlying row (Clarkson and Woodruff, 2013).
    """
    xp, count = array_module(problem), len(problem.weights)

    def grouped(leaf: Any, padding: Any = "edge") -> Any:
        leaf = extended(leaf, count + -count % compression, padding)
        return leaf.reshape(compression, -1, *leaf.shape[1:]).swapaxes(0, 1)

    signs = scramble(xp.arange(count, dtype=np.uint32), problem.weights.dtype)
    factors = grouped(xp.sqrt(problem.weights) * signs, "constant")
    # As a weighted mean, a mix needs no column of ones of its own.
    sums = factors.sum(axis=1, keepdims=True)
    shares = factors / xp.where(sums == 0, 1, sums)
    targets = (shares[..., None] * grouped(problem.targets)).sum(axis=1)
    rows = jax.tree.map(grouped, problem.rows), shares
    return Problem(jax.tree_util.Partial(_mix, problem.expand), rows, targets, sums[:, 0] ** 2)


def _mix(expand: Callable[[Any], Array], rows: tuple[Any, Array]) -> Array:
    def term(index: Any) -> Array:
        own, share = jax.tree.map(lambda leaf: leaf[:, index], rows)
        return jnp.where(share[None] == 0, 0, share[None] * expand(own).T)

    return lax.fori_loop(1, rows[1].shape[1], lambda at, total: total + term(at), term(0)).T


def correct(rough: Solution, problem: Problem, penalty: Penalty, intercept: bool) -> Solution:
    """From a sketch's solution to the problem's. It is `improvable` if the steps fell short."""

    def moments(last: Iterate, first: bool) -> Any:
        shared = problem.expand, rough.means, rough.length, last, first
        size = 256 * chunk_rows(4 * problem.width, least=16)
        return sum_blocks(_gradient_pass, shared, problem.pairs, problem.weights, size)

    def step(last: Iterate, first: Any = None) -> Iterate:
        sums = (first or moments(last, False))[0]
        return _step(last, sums, rough, penalty, first is not None, goal, intercept)

    def needed(now: Iterate) -> Array:
        return ~xp.asarray(rough.improvable) & (xp.asarray(now.energy) > goal).any()

    xp = array_module(rough)
    coef, residual, length, floor = map(
        xp.asarray, (rough.coef, rough.residual, rough.length, rough.estimate.floor)
    )
    noise = residual / length / len(problem.weights) ** 0.5
    goal = xp.clip(_NOISE_SHARE * noise, floor, _TARGETS_SHARE) ** 2
    unknowns = xp.pad(coef / length[None], ((0, 1), (0, 0)))
    start = Iterate(unknowns, 0 * unknowns, unknowns, 0 * unknowns[0])
    first = moments(start, True)
    end = repeat(step, step(start, first), needed, _MOST_STEPS)
    bare: Any = rough._replace(inverse=None)  # type: ignore[arg-type]
    solution = _finish(start, end, first, goal, bare, penalty, *problem[2:], intercept)
    return solution._replace(inverse=rough.inverse)


@compiled()
def _gradient_pass(shared: Any, pairs: Any, weights: Array) -> tuple[Array, Array]:
    """The `first` call gives the initial residual and squared error; later ones give `−A·p`.

    The targets are scaled to length one.
    """
    expand, means, length, (_, _, direction, _), first = shared
    targets = jnp.where(first, (pairs[1] - means[1][None]) / length[None], 0)
    problem, at = Problem(expand, pairs[0], targets, weights), (direction[:-1], direction[-1])
    gradient, total, _, squares = residual_moments(problem, (means[0], 0 * length), at, skip=True)
    return jnp.vstack([gradient, total]), squares


@compiled("intercept", cold=True)
def _step(
    last: Iterate,
    moments: Array,
    rough: Solution,
    penalty: Penalty,
    first: Array,
    goal: Array,
    intercept: bool,
) -> Iterate:
    """One step, given a `_gradient_pass`. The `first` only sets the residual and the direction."""
    diagonal = rough.diagonal(penalty)
    downhill = jnp.vstack([moments[:-1] - diagonal * last.direction[:-1], intercept * moments[-1]])
    moved = select(first, (last.unknowns, downhill), _line_search(last, -downhill))
    now = _next_direction(last, *moved, functools.partial(precondition, rough, intercept))
    # In a sweep, a solve that has arrived stays where it is.
    return select(first | (last.energy > goal).any(), now, last)


@compiled("centre")
def _finish(
    start: Iterate,
    end: Iterate,
    first: tuple[Array, Array],
    goal: Array,
    rough: Solution,
    penalty: Penalty,
    targets: Array,
    weights: Array,
    centre: bool,
) -> Any:
    """The sketch's solution, with what the steps and the true rows say in place of its own."""
    total, positive, fractional = tally_weights(weights)
    centred = jnp.where(weights[:, None] > 0, targets - rough.means[1][None], 0)
    centred = centred - centre * matmul(weights[None] / total, centred)
    coef, constant = jnp.split(end.unknowns * rough.length[None], [len(rough.coef)])
    means = rough.means[0], rough.means[1] + constant[0]
    # A sketch stretches no direction by much more than a factor of two.
    excess, floor = 2 * jnp.sqrt(jnp.abs(end.energy)), rough.estimate.floor
    error = jnp.hypot(floor, excess)
    arrived = (end.energy <= goal) & (error <= tolerance(error.dtype))
    # The squared error is quadratic, so its slopes at both ends of the way give its fall exactly.
    slopes = first[0].at[:-1].add(rough.diagonal(penalty) * end.unknowns[:-1])
    squares = first[1] - (slopes * (end.unknowns - start.unknowns)).sum(axis=0)
    # Mixing rows lowers the determinant, by an amount that the Marchenko–Pastur law predicts.
    load = rough.freedom * (1 / rough.observations - 1 / positive)
    bias = rough.freedom * (math.log(_SKETCH_GAIN) - load / 2 - load**2 / 6)
    return rough._replace(
        coef=coef,
        intercept=means[1] - matmul(means[0], coef),
        error=error,
        estimate=rough.estimate._replace(excess=excess, distortion=jnp.ones((), error.dtype)),
        improvable=(rough.improvable | ~arrived.all()) & (rough.alpha >= 0),
        means=means,
        residual=rough.length * jnp.sqrt(jnp.maximum(squares, floor**2)),
        log_det=rough.log_det - bias,
        length=nonzero(norm(jnp.sqrt(weights)[:, None] * centred, axis=0)),
        observations=jnp.where(fractional == 0, total, positive),
        total=total,
    )
