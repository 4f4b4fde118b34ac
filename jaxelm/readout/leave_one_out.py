"""Exact leave-one-out errors, without refitting: PRESS (Allen, 1974).

Leaving a row out divides its residual by its gap, which is one less its leverage. Where the units
can interpolate, both vanish with the penalty and are lost in the subtraction. Then they are summed
from what the penalty holds back, and the penalty cancels.

Errors here are mean squares relative to the largest target's variance, so they cannot underflow.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxelm.core.trees import select
from jaxelm.linalg.derivative import derived_as, no_derivative
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import epsilon, identity, matmul, nonzero, norm
from jaxelm.linalg.step2_factor.triangular import nullity
from jaxelm.linalg.step3_solve.error import tolerance
from jaxelm.linalg.step3_solve.solution import Solution
from jaxelm.linalg.step3_solve.spectrum import Diagonal, Spectrum
from jaxelm.runtime.chunks import chunk_rows


class _Sums(NamedTuple):
    """Sums over rows, for each model.

    Attributes:
        squares: `(outputs, models)` squared leave-one-out residuals, for targets of length one.
        cross, variance: their products with their squared rounding errors, and those errors alone.
        lost: `(models,)` how many gaps were lost in rounding.
    """

    squares: Array
    cross: Array
    variance: Array
    lost: Array

    def finish(self, length: Array) -> tuple[Array, Array]:
        """The relative errors, and whether rounding left each within ten tolerances."""
        shares, limit = jnp.square(length / length.max()), tolerance(length.dtype)
        error = matmul(shares, 2 * jnp.sqrt(self.cross) + self.variance)
        allowed = matmul(shares, 10 * limit * self.squares + limit**2)
        mean = matmul(shares, self.squares) / len(length)
        return mean, (error <= allowed) & (self.lost == 0) & jnp.isfinite(mean)


def _leave_out(
    weights: Array, residuals: Array, residual_error: Array, gaps: Array, gap_error: Array
) -> _Sums:
    """From `(rows, outputs, models)` residuals, `(rows, models)` gaps, and the errors of each."""
    lost = (weights[:, None] > 0) & ~(gaps > 2 * gap_error)
    factors = jnp.where(weights[:, None] > 0, 1 / jnp.maximum(gaps, gap_error), 0)[:, None]
    squares = jnp.square(residuals * factors)
    variance = jnp.square(residual_error * factors) + squares * jnp.square(
        gap_error[:, None] * factors
    )
    sums = squares.sum(axis=0), (squares * variance).sum(axis=0), variance.sum(axis=0)
    return _Sums(*sums, lost.sum(axis=0, dtype=gaps.dtype))


def _centred_chunk(
    problem: Problem, pairs: Any, weights: Array, means: tuple[Array, Array]
) -> list[Array]:
    """A chunk's centred matrix and targets, each row times the root of its weight."""
    columns = problem.columns(pairs, jnp.sqrt(weights), jnp.concatenate(means))
    return jnp.split(columns[1:].T, [problem.units], axis=1)


def over_penalties(
    problem: Problem, alphas: Array, spectrum: Spectrum, intercept: bool
) -> tuple[Array, Array]:
    """The error for each penalty, and whether it is accurate.

    The errors carry first derivatives in the problem and the penalties.
    """
    errors, accurate = _all_at_once(*lax.stop_gradient((problem, alphas)), spectrum, intercept)
    # Beyond first order, a moving problem reaches the directions that the spectrum lacks. This
    # factor of one makes those higher derivatives NaN.
    lacking = spectrum.resolved.sum() < problem.units
    one = no_derivative(jnp.ones((), errors.dtype), (problem, alphas), where=lacking)
    formula = functools.partial(_one_by_one, intercept)
    return derived_as(formula, errors, (problem, alphas), (spectrum, one)), accurate


def _interpolates(spectrum: Spectrum, alpha: Array) -> Array:
    """Whether gaps and residuals are better summed from what the penalty holds back."""
    least = jnp.where(spectrum.resolved, spectrum.values, jnp.inf).min()
    relative = jnp.where(spectrum.resolved, spectrum.rounding / spectrum.values, 0).max()
    sharp = (relative < tolerance(relative.dtype) / 10) | (jnp.sqrt(alpha) < least)
    return (spectrum.resolved.sum() == spectrum.largest_rank) & sharp


def _held_back(spectrum: Spectrum, alpha: Array) -> Array:
    """`alpha / (values² + alpha)`, up to a factor that stays finite without a penalty."""
    gains = jnp.where(spectrum.resolved, spectrum.gains(alpha), 0)
    return jnp.square(gains / nonzero(gains.max()))


def _all_at_once(
    problem: Problem, alphas: Array, spectrum: Spectrum, intercept: bool
) -> tuple[Array, Array]:
    """One pass over the rows. In the spectrum's coordinates each penalty is a diagonal filter."""
    system, (rank, outputs) = spectrum.system, spectrum.targets.shape
    length = system.scale[rank:]
    values, eps = nonzero(spectrum.values), epsilon(alphas)
    projection = jnp.where(spectrum.resolved[:, None], spectrum.targets, 0)
    projection -= matmul(spectrum.overlap, projection)

    def filters(alpha: Array) -> tuple[Array, Array, Array]:
        """Whether to subtract from one, and each direction's share of the gaps and residuals."""
        factor = Diagonal(spectrum, spectrum.gains(alpha))
        interpolates, held = _interpolates(spectrum, alpha), _held_back(spectrum, alpha)
        return (
            (~interpolates).astype(alpha.dtype),
            jnp.where(interpolates, held, -jnp.square(factor.cosines[:, 0])),
            jnp.where(interpolates, held[:, None] * projection, -factor.cosines * factor.targets),
        )

    base, to_gaps, to_residuals = jax.vmap(filters, out_axes=-1)(alphas)
    # The rounding error of one entry in each left singular vector.
    entry_error = jnp.hypot(norm(jnp.triu(spectrum.overlap), axis=0), spectrum.rounding / values)
    entry_error = entry_error / rank**0.5 + eps
    to_gap_error = jnp.square(2 * entry_error[:, None] * to_gaps)
    residual_error = norm(entry_error[:, None, None] * to_residuals, axis=0)
    whitener = system.in_columns(spectrum.right) / values[None]
    size = chunk_rows(max(problem.width, outputs * len(alphas)), least=512)

    def term(pairs: Any, weights: Array) -> _Sums:
        matrix, targets = _centred_chunk(problem, pairs, weights, system.means)
        left = jnp.where(spectrum.values[None] > 0, matmul(matrix, whitener), 0)
        shares, gap_error = jnp.split(
            matmul(left**2, jnp.hstack([to_gaps, to_gap_error])), 2, axis=1
        )
        gaps = (1 - intercept * weights / system.total)[:, None] * base[None] + shares
        residuals = matmul(left, to_residuals.reshape(rank, -1)).reshape(len(left), outputs, -1)
        residuals += (targets / length[None])[..., None] * base[None, None]
        # A row that outweighs the others holds more than its share of the rounding.
        row_size = matmul(left**2, jnp.square(spectrum.values / norm(values)))
        row_size = jnp.sqrt(1 + 4 * rank * row_size)[:, None]
        exposure = row_size * jnp.sqrt(jnp.abs(1 - base[None] * gaps))
        gap_error = row_size * jnp.sqrt(gap_error) + 4 * eps * base[None]
        return _leave_out(
            weights, residuals, exposure[:, None] * residual_error[None], gaps, gap_error
        )

    return problem.sum(term, size).finish(length)


def _one_by_one(
    intercept: bool, problem: Problem, alphas: Array, spectrum: Spectrum, one: Array
) -> Array:
    """The same errors by a formula that stays true, and well conditioned, as the problem moves."""
    system = spectrum.system

    @jax.checkpoint
    def error(alpha: Array) -> Array:
        fixed = lax.stop_gradient(alpha)
        interpolates = _interpolates(spectrum, fixed)
        gains = jnp.where(interpolates & ~spectrum.resolved, 0, spectrum.gains(fixed))
        whitener = system.in_columns(spectrum.right) * gains[None]
        length, held = system.scale[system.units :], _held_back(spectrum, fixed)
        return _textbook(
            intercept, problem, alpha, whitener, system.means, length, interpolates, held
        )

    return one * lax.map(error, alphas)


def of_solution(
    problem: Problem, diagonal: Array, solution: Solution, intercept: bool
) -> tuple[Array, Array]:
    """The error of one solution with any `diagonal` penalty, and whether it is accurate."""
    fixed, solution = lax.stop_gradient((problem, solution))
    errors, accurate = over_prefixes(fixed, solution, intercept)
    formula = functools.partial(_textbook, intercept)
    # The model is not taken to interpolate, so nothing is held back.
    constants = (
        solution.inverse.root().T,
        solution.means,
        solution.length,
        False,
        0 * solution.inverse.scale,
    )
    return derived_as(formula, errors[-1], (problem, diagonal), constants), accurate[-1]


def _textbook(
    intercept: bool,
    problem: Problem,
    diagonal: Array,
    whitener: Array,
    means: tuple[Array, Array],
    length: Array,
    interpolates: Array,
    held: Array,
) -> Array:
    """The textbook formula, in fixed coordinates `Z` that make the system nearly the identity.

    With `G = ZᵀZ` and the penalty `P`, one less the hat matrix is `I − Z (G + P)⁻¹ Zᵀ`. Where the
    model `interpolates`, that is `Z G⁻¹ P (G + P)⁻¹ Zᵀ`, and `held` is `P`'s diagonal up to a
    factor, which cancels.
    """
    total = problem.weights.sum()
    constant = intercept * lax.rsqrt(lax.stop_gradient(total))
    size = chunk_rows(problem.width, least=512)

    def white(pairs: Any) -> tuple[Array, Array]:
        matrix, targets = problem.centred(pairs, means)
        columns = jnp.hstack(
            [jnp.full((targets.shape[1], 1), constant), matmul(matrix.T, whitener)]
        )
        return columns, targets.T / length.max()

    def moments(pairs: Any, weights: Array) -> list[Array]:
        columns, targets = white(pairs)
        return [matmul(columns.T, weights[:, None] * part) for part in (columns, targets)]

    gram, projection = problem.sum(moments, size)
    # A coordinate that is not in use gets a one on the diagonal, which changes nothing else.
    gram += jnp.diag(~jnp.append(intercept, whitener.any(axis=0))).astype(gram.dtype)
    penalty = jnp.pad(matmul(whitener.T * diagonal.reshape(1, -1), whitener), (1, 0))
    eye = identity(gram)
    inverse = _solve(gram + penalty, eye)
    held_back = jnp.pad(held, (1, 0))[:, None] * inverse
    mix = _solve(*select(interpolates, (gram, held_back), (eye, -inverse)))
    coef, base = matmul(mix, projection), jnp.where(interpolates, 0, 1)

    def squares(pairs: Any, weights: Array) -> Array:
        columns, targets = white(pairs)
        gaps = base + (matmul(weights[:, None] * columns, mix) * columns).sum(axis=1)
        errors = (base * targets + matmul(columns, coef)) / nonzero(gaps)[:, None]
        return (weights[:, None] * errors * errors).sum(axis=0)

    mean = problem.sum(squares, size).mean()
    return mean * (lax.stop_gradient(total) / total)


def _solve(matrix: Array, side: Array) -> Array:
    return cho_solve((jnp.linalg.cholesky(matrix), True), side)


def over_prefixes(problem: Problem, solution: Solution, intercept: bool) -> tuple[Array, Array]:
    """The leave-one-out error of each prefix of the columns, and whether it is accurate.

    A triangular factor's leading block is the factor of those columns alone, so leverages and
    fitted values are running sums over the whitened columns.
    """
    inverse, length = solution.inverse, solution.length
    units, eps = problem.units, epsilon(length)
    size = chunk_rows(problem.width * len(length), least=256)

    def whitened(pairs: Any, weights: Array) -> tuple[Array, Array]:
        matrix, targets = _centred_chunk(problem, pairs, weights, solution.means)
        return inverse.whiten(matrix.T).T, targets / length[None]

    # The full fit's coefficients would carry the rounding of late columns into early prefixes.
    def project(pairs: Any, weights: Array) -> Array:
        white, targets = whitened(pairs, weights)
        return matmul(targets.T, white)

    projection = problem.sum(project, size)
    column_sizes = jnp.hypot(inverse.scale, jnp.sqrt(solution.total) * solution.means[0])
    rounding = eps * norm(inverse.whiten(jnp.diag(column_sizes)), axis=1)
    entry_error = rounding / jnp.sqrt(jnp.arange(1, units + 1, dtype=length.dtype))
    residual_error = jnp.sqrt(jnp.cumsum(jnp.square(entry_error[None] * projection), axis=1))

    def term(pairs: Any, weights: Array) -> _Sums:
        white, targets = whitened(pairs, weights)
        leverages = (intercept * weights / solution.total)[:, None] + jnp.cumsum(white**2, axis=1)
        residuals = targets[..., None] - jnp.cumsum(white[:, None] * projection[None], axis=2)
        gap_error = (
            4 * jnp.sqrt(jnp.cumsum(jnp.square(white * entry_error[None]), axis=1)) + 4 * eps
        )
        error = jnp.sqrt(leverages)[:, None] * residual_error[None] + gap_error[:, None]
        return _leave_out(weights, residuals, error, 1 - leverages, gap_error)

    errors, accurate = problem.sum(term, size).finish(length)
    # Pinning a null space mixes the columns, after which no block is the factor of a prefix.
    regular = nullity(inverse) == 0
    return errors, accurate & regular & (lax.cummax(rounding) < 0.05)
