"""Step 4 by conjugate gradients, preconditioned by the factor of an approximate solution.

A product with the Gram matrix costs rows × units, where forming it costs rows × units². So a very
large problem is solved on a sketch of its rows, and a few products correct the answer (as in
Blendenpik). Derivatives use the same steps to win back what a Gram matrix rounded away.

In this file a *sketch* is the `compressed` problem, whose rows are random sums of the true ones.
The solver's `"sketch"` route is another thing: it summarises whatever rows it is given.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.core.data import Rows
from jaxelm.core.trees import select
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import matmul, nonzero, norm, safe_sqrt, scramble, thin_matmul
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
# A derivative keeps what it has by then.
_MOST_STEPS = 30
# The steps end once the error, as a norm over all rows, is under this share of the targets' norm,
# and under this share of one row's noise. So a column that few rows determine is solved too.
_TARGETS_SHARE, _NOISE_SHARE = 2.5e-4, 0.25
# The mean square of `scramble`, by which a sketch's Gram matrix is too large.
_SKETCH_GAIN = 13 / 12


class Iterate(NamedTuple):
    """Where conjugate gradients stand, with a column for each output.

    `energy` is `residualᵀ M⁻¹ residual`, for the preconditioner `M`: about the squared error.
    The last row of the unknowns is the intercept of the centred problem. `unfinished` says whether
    any output's energy is still above its goal.
    """

    unknowns: Array
    residual: Array
    direction: Array
    energy: Array
    unfinished: Any


def precondition(solution: Solution, intercept: bool, side: Array) -> Array:
    """`solution`'s inverse on `side`, whose last row belongs to the centred intercept."""
    return jnp.vstack([solution.inverse(side[:-1]), intercept * side[-1] / solution.total])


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
    large = rows * units**2 >= _LEAST_WORK and rows >= 8 * units
    if not (large and problem.targets.itemsize == 4 and gram_matrix_is_costly(problem)):
        return 1
    # Costs for one entry of the matrix, in multiply-adds, as timed on two cores: to make the entry,
    # to solve directly, and to take one step. A sketch with more rows for each unit needs fewer.
    entry = 20 + sum(map(np.size, jax.tree.leaves(problem.expand))) / units
    direct, product = 0.7 * units + 4 * entry, entry + 8 * outputs
    time, best = min(
        (direct / each + (2 + 15 / math.log(rows / each / units)) * product, each)
        for each in _COMPRESSIONS
        if rows >= 4 * units * each
    )
    # The costs are rough, so the steps must promise to save a quarter of the time.
    return best if time < 0.75 * direct else 1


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
    start, diagonal, goal = _begin(rough, penalty, len(problem.weights))
    first = _moments(problem, rough, start, with_targets=True)
    end = _descend(problem, rough, diagonal, intercept, start, first[0], goal)
    # The factors are left behind, so that they are not copied.
    bare: Any = rough._replace(inverse=None)  # type: ignore[arg-type]
    solution = _finish(start, end, first, goal, bare, diagonal, problem, intercept)
    return solution._replace(inverse=rough.inverse)


def invert(
    problem: Problem, solution: Solution, diagonal: Array, intercept: bool, side: Array
) -> Array:
    """The inverse Hessian times `side`. Steps are taken only if the solution's factor is rough."""
    guess, wanted = precondition(solution, intercept, side), tolerance(side.dtype)
    # The steps work on numbers near one, whose squares cannot overflow.
    size = nonzero(norm(safe_sqrt(jnp.abs(side)) * safe_sqrt(jnp.abs(guess)), axis=0))[None]
    rough, side = solution.estimate.distortion > wanted, side / size
    goal = jnp.where(rough, wanted**2 * (side * (guess / size)).sum(axis=0), jnp.inf)
    end = _descend(problem, solution, diagonal, intercept, 0 * side, side, goal)
    return jnp.where(rough, size * end.unknowns, guess)


def _descend(
    problem: Problem,
    rough: Solution,
    diagonal: Array,
    intercept: bool,
    start: Array,
    moments: Array,
    goal: Array,
) -> Iterate:
    """Conjugate gradients from `start`, whose `_moments` are given, down to a `goal` energy."""
    advance = functools.partial(_step, rough, diagonal, intercept, goal)

    def step(last: Iterate) -> Iterate:
        return advance(last, _moments(problem, rough, last.direction)[0], first=False)

    first = advance(Iterate(start, start, start, goal, np.True_), moments, first=True)
    return repeat(step, first, lambda now: now.unfinished, _MOST_STEPS)


@compiled(cold=True)
def _begin(rough: Solution, penalty: Penalty, rows: int) -> tuple[Array, Array, Array]:
    """The unknowns for targets of length one, the penalty on each, and the energy to reach."""
    noise = rough.residual / rough.length / rows**0.5
    goal = jnp.clip(_NOISE_SHARE * noise, rough.estimate.floor, _TARGETS_SHARE) ** 2
    start = jnp.pad(rough.coef / rough.length[None], ((0, 1), (0, 0)))
    # No steps are spent on a factor that is spoiled.
    return start, rough.diagonal(penalty), jnp.where(rough.improvable, jnp.inf, goal)


def _moments(problem: Problem, rough: Solution, at: Array, with_targets: bool = False) -> Any:
    """Minus half the squared error's gradient `at` some unknowns, and that error, by one pass.

    The targets are scaled to length one. Without them, the gradient is the Gram matrix times `at`.
    """
    shared = problem.expand, rough.means, rough.length, at, with_targets
    size = 256 * chunk_rows(4 * problem.width, least=16)
    return sum_blocks(_gradient_pass, shared, problem.pairs, problem.weights, size)


@compiled()
def _gradient_pass(shared: Any, pairs: Any, weights: Array) -> tuple[Array, Array]:
    expand, means, length, at, with_targets = shared
    targets = jnp.where(with_targets, (pairs[1] - means[1][None]) / length[None], 0)
    problem = Problem(expand, pairs[0], targets, weights)
    gradient, total, _, squares = residual_moments(
        problem, (means[0], 0 * length), (at[:-1], at[-1]), skip=True
    )
    return jnp.vstack([gradient, total]), squares


@compiled(cold=True)
def _step(
    rough: Solution,
    diagonal: Array,
    intercept: bool,
    goal: Array,
    last: Iterate,
    moments: Array,
    first: Array,
) -> Iterate:
    """One step (Hestenes and Stiefel, 1952), given the `_moments` of the last direction.

    The `first` only sets the residual and the direction.
    """
    downhill = moments.at[:-1].add(-diagonal * last.direction[:-1])
    length = jnp.where(first, 0, -last.energy / nonzero((last.direction * downhill).sum(axis=0)))
    residual = jnp.where(first, downhill, last.residual + length[None] * downhill)
    steepest = precondition(rough, intercept, residual)
    energy = (residual * steepest).sum(axis=0)
    turn = jnp.where(first, 0, energy / nonzero(last.energy))[None]
    unknowns = last.unknowns + length[None] * last.direction
    now = Iterate(
        unknowns, residual, steepest + turn * last.direction, energy, (energy > goal).any()
    )
    # In a sweep, a solve that has arrived stays where it is.
    return select(last.unfinished, now, last)


@compiled()
def _finish(
    start: Array,
    end: Iterate,
    first: tuple[Array, Array],
    goal: Array,
    rough: Solution,
    diagonal: Array,
    problem: Problem,
    intercept: bool,
) -> Any:
    """The sketch's solution, with what the steps and the true rows say in place of its own."""
    rows = Rows(*problem[1:])
    total, (mean, deviation) = rows.weights.sum(), rows.target_moments()
    coef, constant = jnp.split(end.unknowns * rough.length[None], [len(rough.coef)])
    means = rough.means[0], rough.means[1] + constant[0]
    # A sketch stretches no direction by much more than a factor of two.
    excess, floor = 2 * jnp.sqrt(jnp.abs(end.energy)), rough.estimate.floor
    arrived = (end.energy <= goal) & (jnp.hypot(floor, excess) <= tolerance(floor.dtype))
    # The squared error is quadratic, so its slopes at both ends of the way give its fall exactly.
    slopes = first[0].at[:-1].add(diagonal * end.unknowns[:-1])
    squares = first[1] - (slopes * (end.unknowns - start)).sum(axis=0)
    # Mixing rows lowers the determinant, by an amount that the Marchenko–Pastur law predicts.
    load = rough.freedom * (1 / rough.observations - 1 / (rows.weights > 0).sum(dtype=total.dtype))
    bias = rough.freedom * (math.log(_SKETCH_GAIN) - load / 2 - load**2 / 6)
    # The factor is still the sketch's. A distortion of one makes `invert` correct for that.
    return rough._replace(
        coef=coef,
        intercept=means[1] - matmul(means[0], coef),
        error=jnp.hypot(floor, excess),
        estimate=rough.estimate._replace(distortion=jnp.ones_like(total)),
        improvable=(rough.improvable | ~arrived.all()) & (rough.alpha >= 0),
        means=means,
        residual=rough.length * jnp.sqrt(jnp.maximum(squares, floor**2)),
        log_det=rough.log_det - bias,
        length=jnp.sqrt(total) * jnp.hypot(deviation, jnp.where(intercept, 0, mean)),
        observations=rows.observations,
        total=total,
    )
