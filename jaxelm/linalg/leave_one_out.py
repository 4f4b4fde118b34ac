"""Exact leave-one-out errors, without refitting.

Leaving a row out divides its residual by its gap, which is one less its leverage. Where the units
can interpolate, both vanish with the penalty and are lost in the subtraction. Then they are summed
from what the penalty holds back, and the penalty cancels.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxelm.core.chunks import chunk_rows, sum_chunks
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import matmul, nonzero, norm
from jaxelm.linalg.spectrum import Spectrum
from jaxelm.linalg.tangents import derived_as, no_derivative
from jaxelm.linalg.trial import tolerance


class Sums(NamedTuple):
    """Sums over rows, for each model.

    Attributes:
        squares: `(outputs, models)` squared leave-one-out residuals, for targets of length one.
        cross, doubt: their products with their squared rounding errors, and those errors alone.
        lost: `(models,)` how many gaps were lost in rounding.
    """

    squares: Array
    cross: Array
    doubt: Array
    lost: Array

    def finish(self, length: Array, total: Array) -> tuple[Array, Array]:
        """The mean squared errors, and whether rounding left each within ten tolerances."""
        shares, limit = jnp.square(length / length.max()), tolerance(length.dtype)
        error = matmul(shares, 2 * jnp.sqrt(self.cross) + self.doubt)
        allowed = matmul(shares, 10 * limit * self.squares + limit**2)
        mean = matmul(jnp.square(length / jnp.sqrt(total)), self.squares) / len(length)
        return mean, (error <= allowed) & (self.lost == 0) & jnp.isfinite(mean)


def leave_out(weights: Array, residuals: Array, wobble: Array, gaps: Array, slack: Array) -> Sums:
    """From `(rows, outputs, models)` residuals, `(rows, models)` gaps, and the errors of each."""
    lost = (weights[:, None] > 0) & ~(gaps > 2 * slack)
    factors = jnp.where(weights[:, None] > 0, 1 / jnp.maximum(gaps, slack), 0)[:, None]
    squares = jnp.square(residuals * factors)
    doubt = jnp.square(wobble * factors) + squares * jnp.square(slack[:, None] * factors)
    sums = squares.sum(axis=0), (squares * doubt).sum(axis=0), doubt.sum(axis=0)
    return Sums(*sums, lost.sum(axis=0, dtype=gaps.dtype))


def centred_chunk(
    problem: Problem, pairs: Any, weights: Array, means: tuple[Array, Array]
) -> list[Array]:
    """A chunk's centred matrix and targets, each row times the root of its weight."""
    columns = problem.columns(pairs, jnp.sqrt(weights), jnp.concatenate(means))
    return jnp.split(columns[1:].T, [problem.units], axis=1)


def over_penalties(
    problem: Problem, alphas: Array, spectrum: Spectrum, fitted: Array, intercept: bool
) -> tuple[Array, Array]:
    """The error for each penalty, and whether it is accurate. `fitted` comes from `shrink`.

    The errors carry first derivatives in the problem and the penalties.
    """
    errors, accurate = _all_at_once(
        *lax.stop_gradient((problem, alphas)), spectrum, fitted, intercept
    )
    # Beyond first order, a moving problem reaches the directions that the spectrum lacks.
    lacking = spectrum.resolved.sum() < problem.units
    one = no_derivative(jnp.ones((), errors.dtype), (problem, alphas), where=lacking)
    formula = functools.partial(_one_by_one, intercept)
    return derived_as(formula, errors, (problem, alphas), (spectrum, one)), accurate


def _interpolates(spectrum: Spectrum, alpha: Array) -> Array:
    """Whether gaps and residuals are better summed from what the penalty holds back."""
    least = jnp.where(spectrum.resolved, spectrum.values, jnp.inf).min()
    blur = jnp.where(spectrum.resolved, spectrum.rounding / spectrum.values, 0).max()
    sharp = (blur < tolerance(blur.dtype) / 10) | (jnp.sqrt(alpha) < least)
    return (spectrum.resolved.sum() == spectrum.room) & sharp


def _held_back(spectrum: Spectrum, alpha: Array) -> Array:
    """`alpha / (values² + alpha)`, up to a factor that stays finite without a penalty."""
    gains = jnp.where(spectrum.resolved, spectrum.gains(alpha), 0)
    return jnp.square(gains / nonzero(gains.max()))


def _all_at_once(
    problem: Problem, alphas: Array, spectrum: Spectrum, fitted: Array, intercept: bool
) -> tuple[Array, Array]:
    """One pass over the rows. In the spectrum's coordinates each penalty is a diagonal filter."""
    rank, outputs = fitted.shape[1:]
    values, eps = nonzero(spectrum.values), jnp.finfo(alphas.dtype).eps
    pull = jnp.where(spectrum.resolved[:, None], matmul(spectrum.left.T, spectrum.targets), 0)
    pull -= matmul(spectrum.overlap, pull)

    def filters(alpha: Array, fitted: Array) -> tuple[Array, Array, Array]:
        interpolates, held = _interpolates(spectrum, alpha), _held_back(spectrum, alpha)
        return (
            (~interpolates).astype(alpha.dtype),
            jnp.where(interpolates, held, -jnp.square(spectrum.values * spectrum.gains(alpha))),
            jnp.where(interpolates, held[:, None] * pull, -fitted),
        )

    base, to_gaps, to_residuals = jax.vmap(filters, out_axes=-1)(alphas, fitted)
    # The rounding error of one entry in each left singular vector.
    grain = jnp.hypot(norm(jnp.triu(spectrum.overlap), axis=0), spectrum.rounding / values)
    grain = grain / rank**0.5 + eps
    to_slack = jnp.square(2 * grain[:, None] * to_gaps)
    wobble = norm(grain[:, None, None] * to_residuals, axis=0)
    frame = spectrum.directions / values[None]
    size = chunk_rows(max(problem.width, outputs * len(alphas)), least=512)

    def term(pairs: Any, weights: Array) -> Sums:
        matrix, targets = centred_chunk(problem, pairs, weights, spectrum.means)
        left = jnp.where(spectrum.values[None] > 0, matmul(matrix, frame), 0)
        shares, slack = jnp.split(matmul(left**2, jnp.hstack([to_gaps, to_slack])), 2, axis=1)
        gaps = (1 - intercept * weights / spectrum.total)[:, None] * base[None] + shares
        residuals = matmul(left, to_residuals.reshape(rank, -1)).reshape(len(left), outputs, -1)
        residuals += (targets / spectrum.length[None])[..., None] * base[None, None]
        # A row that outweighs the others holds more than its share of the rounding.
        bulk = matmul(left**2, jnp.square(spectrum.values / norm(values)))
        bulk = jnp.sqrt(1 + 4 * rank * bulk)[:, None]
        lever = bulk * jnp.sqrt(jnp.abs(1 - base[None] * gaps))
        slack = bulk * jnp.sqrt(slack) + 4 * eps * base[None]
        return leave_out(weights, residuals, lever[:, None] * wobble[None], gaps, slack)

    sums = sum_chunks(term, problem.pairs, problem.weights, size)
    return sums.finish(spectrum.length, spectrum.total)


def _one_by_one(
    intercept: bool, problem: Problem, alphas: Array, spectrum: Spectrum, one: Array
) -> Array:
    """The same errors by a formula that stays true, and well conditioned, as the problem moves."""
    error = jax.checkpoint(lambda alpha: _error(intercept, problem, spectrum, alpha))
    return one * lax.map(error, alphas)


def _error(intercept: bool, problem: Problem, spectrum: Spectrum, alpha: Array) -> Array:
    """The textbook formula, in fixed coordinates that make the system nearly the identity."""
    fixed = lax.stop_gradient(alpha)
    interpolates = _interpolates(spectrum, fixed)
    gains = jnp.where(interpolates & ~spectrum.resolved, 0, spectrum.gains(fixed))
    frame, level = spectrum.directions * gains[None], intercept / jnp.sqrt(spectrum.total)
    size = chunk_rows(problem.width, least=512)

    def white(pairs: Any) -> tuple[Array, Array]:
        matrix = problem.expand(pairs[0]).astype(frame.dtype)
        # Only a row of weight zero can be other than finite here.
        matrix = jnp.where(jnp.isfinite(matrix), matrix - spectrum.means[0][None], 0)
        columns = jnp.hstack([jnp.full((len(matrix), 1), level), matmul(matrix, frame)])
        return columns, (pairs[1] - spectrum.means[1][None]) / spectrum.length[None]

    def moments(pairs: Any, weights: Array) -> list[Array]:
        columns, targets = white(pairs)
        return [matmul(columns.T, weights[:, None] * part) for part in (columns, targets)]

    def solve(matrix: Array, side: Array) -> Array:
        return cho_solve((jnp.linalg.cholesky(matrix), True), side)

    gram, pull = sum_chunks(moments, problem.pairs, problem.weights, size)
    gram += jnp.diag(jnp.append(level, gains) == 0)
    penalty, eye = jnp.pad(gains, (1, 0)), jnp.eye(len(gram), dtype=gram.dtype)
    inverse = solve(gram + jnp.diag(alpha * penalty * penalty), eye)
    held = jnp.square(penalty / nonzero(penalty.max()))[:, None] * inverse
    mix = solve(jnp.where(interpolates, gram, eye), jnp.where(interpolates, held, -inverse))
    coef, base = matmul(mix, pull), 1 - interpolates.astype(gram.dtype)

    def squares(pairs: Any, weights: Array) -> Array:
        columns, targets = white(pairs)
        gaps = base + (matmul(weights[:, None] * columns, mix) * columns).sum(axis=1)
        errors = (base * targets + matmul(columns, coef)) / nonzero(gaps)[:, None]
        return (weights[:, None] * errors * errors).sum(axis=0)

    total = sum_chunks(squares, problem.pairs, problem.weights, size)
    return (total * jnp.square(spectrum.length / jnp.sqrt(problem.weights.sum()))).mean()
