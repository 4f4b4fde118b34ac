"""Exact leave-one-out errors, without refitting: PRESS (Allen, 1974).

Leaving a row out divides its residual by its *gap*, which is one less its leverage. A *whitener*
turns the columns into uncorrelated directions, and gaps and residuals are sums over those.

Where the units can interpolate, both vanish with the penalty and are lost in the subtraction. Then
they are summed from what the penalty holds back, and the penalty cancels.

Errors here are mean squares relative to the largest target's variance, so they cannot underflow.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve

from jaxelm.core.trees import select
from jaxelm.linalg.derivative import derived_as, no_derivative
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import epsilon, identity, matmul, nonzero, norm
from jaxelm.linalg.step2_factor.triangular import nullity
from jaxelm.linalg.step3_solve.error import tolerance
from jaxelm.linalg.step3_solve.solution import Solution
from jaxelm.linalg.step3_solve.spectrum import Diagonal, Spectrum
from jaxelm.runtime.chunks import chunk_rows

# The estimates of rounding errors hold only while those errors are small. So a prefix is flagged
# once rounding has moved one of its directions by this share. It is a round figure, not tuned.
_MOST_ROUNDING = 0.05


class _Directions(NamedTuple):
    """Coordinates in which the columns are uncorrelated, and each target has length one.

    Attributes:
        whitener: `(units, directions)`, which multiplies the centred matrix.
        means: what centres the matrix and the targets.
        length: the weighted norm of each centred target.
    """

    whitener: Array
    means: tuple[Array, Array]
    length: Array

    def of_rows(self, problem: Problem, pairs: Any, factors: Array) -> list[Array]:
        """A chunk's matrix and targets in these coordinates, each row times its factor."""
        matrix, targets = problem.centred(pairs, self.means)
        parts = matmul(matrix.T, self.whitener), targets.T / self.length[None]
        # A row of weight zero must add nothing, even where its features overflow.
        return [jnp.where(factors[:, None] == 0, 0, factors[:, None] * part) for part in parts]

    def mean(self, squares: Array) -> Array:
        """The mean over outputs of `(outputs, ...)` squares, relative to the longest target."""
        return matmul(jnp.square(self.length / self.length.max()), squares) / len(self.length)


def over_penalties(
    problem: Problem, alphas: Array, spectrum: Spectrum, intercept: bool
) -> tuple[Array, Array]:
    """The error for each penalty, with its derivatives, and whether it is accurate.

    Along the singular vectors each penalty is a diagonal filter, so one pass serves them all.
    """
    system, values = spectrum.system, nonzero(spectrum.values)
    whitener = system.in_columns(spectrum.right) * ((spectrum.values > 0) / values)[None]
    directions = _Directions(whitener, system.means, system.scale[system.units :])
    projection = jnp.where(spectrum.resolved[:, None], spectrum.targets, 0)
    # The singular vectors are not quite orthogonal, which one step of refinement mends.
    projection -= matmul(spectrum.overlap, projection)

    def filters(alpha: Array) -> Any:
        """One penalty's `base`, `to_gaps` and `to_residuals`, as `_leave_out` takes them."""
        factor = Diagonal(spectrum, spectrum.gains(alpha))
        interpolates, held = _held_back(spectrum, alpha)
        subtracted = 1, -jnp.square(factor.cosines), -factor.cosines * factor.targets
        return select(interpolates, (0, held[:, None], held[:, None] * projection), subtracted)

    rounding = jnp.hypot(norm(jnp.triu(spectrum.overlap), axis=0), spectrum.rounding / values)
    errors, accurate = _leave_out(
        lax.stop_gradient(problem),
        intercept,
        directions,
        sizes=spectrum.values,
        entry_error=rounding / len(values) ** 0.5 + epsilon(values),
        add_up=functools.partial(jnp.tensordot, axes=1, precision=lax.Precision.HIGHEST),
        shares=jax.vmap(filters, out_axes=-1)(lax.stop_gradient(alphas)),
    )
    # Beyond first order, a moving problem reaches the directions that the spectrum lacks. This
    # factor of one makes those higher derivatives NaN.
    lacking = spectrum.resolved.sum() < problem.units
    one = no_derivative(jnp.ones((), errors.dtype), (problem, alphas), where=lacking)
    formula = functools.partial(_one_by_one, intercept)
    return derived_as(formula, errors, (problem, alphas), (spectrum, directions, one)), accurate


def over_prefixes(problem: Problem, solution: Solution, intercept: bool) -> tuple[Array, Array]:
    """The error of each prefix of the columns, without derivatives, and whether it is accurate.

    A triangular factor's leading block is the factor of those columns alone, so leverages and
    fitted values are running sums over the whitened columns.
    """
    directions = _directions_of(solution)

    # The full fit's coefficients would carry the rounding of late columns into early prefixes.
    def project(pairs: Any, weights: Array) -> Array:
        white, targets = directions.of_rows(problem, pairs, jnp.sqrt(weights))
        return matmul(white.T, targets)

    def running_sums(entries: Array, shares: Array) -> Array:
        return jnp.cumsum(entries[:, None] * shares.T, axis=2)

    projection = problem.sum(project, chunk_rows(problem.width, least=256))
    column_sizes = jnp.hypot(solution.inverse.scale, jnp.sqrt(solution.total) * solution.means[0])
    rounding = epsilon(projection) * norm(column_sizes[:, None] * directions.whitener, axis=0)
    # Every prefix starts from one and from the targets, and each of its columns takes some away.
    ones = jnp.ones_like(rounding)
    errors, accurate = _leave_out(
        problem,
        intercept,
        directions,
        sizes=0 * ones,
        entry_error=2 * rounding / jnp.sqrt(ones.cumsum()),
        add_up=running_sums,
        shares=(ones, -ones[:, None, None], -projection[..., None]),
        from_rows=True,
    )
    # Pinning a null space mixes the columns, after which no block is the factor of a prefix.
    regular = nullity(solution.inverse) == 0
    return errors, accurate & regular & (lax.cummax(rounding) < _MOST_ROUNDING)


def of_solution(
    problem: Problem, diagonal: Array, solution: Solution, intercept: bool
) -> tuple[Array, Array]:
    """The error for any `diagonal` penalty, with its derivatives, and whether it is accurate."""
    fixed, solution = lax.stop_gradient((problem, solution))
    errors, accurate = over_prefixes(fixed, solution, intercept)
    formula = functools.partial(_textbook, intercept)
    # The model is not taken to interpolate, so nothing is held back.
    constants = _directions_of(solution), False, 0 * diagonal
    return derived_as(formula, errors[-1], (problem, diagonal), constants), accurate[-1]


def _directions_of(solution: Solution) -> _Directions:
    return _Directions(solution.inverse.root().T, solution.means, solution.length)


def _held_back(spectrum: Spectrum, alpha: Array) -> tuple[Array, Array]:
    """Whether the model interpolates, and the share that the penalty holds back in each direction.

    That is `alpha / (values² + alpha)`, up to a factor that stays finite without a penalty.
    """
    resolved, values = spectrum.resolved, spectrum.values
    # It takes as many directions as the rows allow, each well resolved or above the penalty.
    sharp = (spectrum.rounding < values * tolerance(values.dtype) / 10).all(where=resolved)
    sharp |= (jnp.sqrt(alpha) < values).all(where=resolved)
    gains = jnp.where(resolved, spectrum.gains(alpha), 0)
    interpolates = (resolved.sum() == spectrum.largest_rank) & sharp
    return interpolates, jnp.square(gains / nonzero(gains.max()))


def _leave_out(
    problem: Problem,
    intercept: bool,
    directions: _Directions,
    sizes: Array,
    entry_error: Array,
    add_up: Callable[[Array, Array], Array],
    shares: tuple[Array, Array, Array],
    from_rows: bool = False,
) -> tuple[Array, Array]:
    """The errors of several models in one pass, and whether each is right to ten tolerances.

    Args:
        problem: the rows.
        intercept: whether the models have a constant.
        directions: the coordinates that the models share.
        sizes: the length of the matrix along each direction, or zeros if it is not known.
        entry_error: the rounding error of one whitened entry, in each direction.
        add_up: from `(rows, directions)` entries and the shares below, each model's sum over the
            directions, as `(rows, outputs or 1, models)`.
        shares: `base`, which for each model is 1 if its gaps start from one and its residuals
            from the targets, and 0 if both start from zero. Then what each direction adds to a
            gap for each squared entry, and to a residual for each entry.
        from_rows: whether those last shares were summed from whitened rows. They then hold the
            rows' rounding, even along directions that the targets do not reach.
    """
    base, to_gaps, to_residuals = shares
    base, total = base[None, None], problem.weights.sum()
    residual_error = jnp.sqrt(add_up(entry_error[None] ** 2, to_residuals**2))

    def term(pairs: Any, weights: Array) -> list[Array]:
        white, targets = directions.of_rows(problem, pairs, jnp.sqrt(weights))
        weights = weights[:, None, None]
        gaps = base * (1 - intercept * weights / total) + add_up(white**2, to_gaps)
        residuals = base * targets[..., None] + add_up(white, to_residuals)
        # A row that outweighs the others holds more than its share of the rounding.
        row_size = matmul(white**2, jnp.square(sizes / nonzero(norm(sizes))))[:, None, None]
        row_size = jnp.sqrt(1 + 4 * len(sizes) * row_size)
        gap_error = 2 * jnp.sqrt(add_up(jnp.square(white * entry_error[None]), to_gaps**2))
        gap_error = row_size * gap_error + 4 * epsilon(gaps) * base
        error = row_size * jnp.sqrt(abs(1 - base * gaps)) * residual_error + from_rows * gap_error

        # The squared leave-one-out residuals, and the variance that rounding gives their roots.
        factors = jnp.where(weights > 0, 1 / jnp.maximum(gaps, gap_error), 0)
        squares = jnp.square(residuals * factors)
        variance = (error * factors) ** 2 + squares * (gap_error * factors) ** 2
        lost = (weights > 0) & ~(gaps > 2 * gap_error)
        return [part.sum(axis=0) for part in (squares, squares * variance, variance, lost)]

    size = chunk_rows(max(problem.width, len(directions.length) * base.size), least=512)
    squares, cross, variance, lost = problem.sum(term, size)
    limit = tolerance(squares.dtype)
    excess = directions.mean(2 * jnp.sqrt(cross) + variance - 10 * limit * squares - limit**2)
    errors = directions.mean(squares)
    return errors, (excess <= 0) & (lost[0] == 0) & jnp.isfinite(errors)


# What follows gives the derivatives, and runs only when one is asked for.


def _one_by_one(
    intercept: bool,
    problem: Problem,
    alphas: Array,
    spectrum: Spectrum,
    directions: _Directions,
    one: Array,
) -> Array:
    """The errors of `over_penalties`, each in coordinates that suit its own penalty."""

    @jax.checkpoint
    def error(alpha: Array) -> Array:
        fixed = lax.stop_gradient(alpha)
        interpolates, held = _held_back(spectrum, fixed)
        gains = jnp.where(interpolates & ~spectrum.resolved, 0, spectrum.gains(fixed))
        own = directions._replace(whitener=spectrum.system.in_columns(spectrum.right) * gains[None])
        return _textbook(intercept, problem, alpha, own, interpolates, held)

    return one * lax.map(error, alphas)


def _textbook(
    intercept: bool,
    problem: Problem,
    diagonal: Array,
    directions: _Directions,
    interpolates: Array,
    held: Array,
) -> Array:
    """One error by the textbook's formula, which stays true as the problem moves.

    In the fixed `directions` the matrix is `Z`, and the system is nearly the identity. With
    `G = ZᵀWZ` and the penalty `P`, one less the hat matrix is `I − Z (G + P)⁻¹ ZᵀW`. Where the
    model `interpolates`, that is `Z G⁻¹ P (G + P)⁻¹ ZᵀW`, and `held` is `P`'s diagonal up to a
    factor, which cancels.
    """
    total, whitener = problem.weights.sum(), directions.whitener
    fixed_total, size = lax.stop_gradient(total), chunk_rows(problem.width, least=512)

    def with_constant(pairs: Any, weights: Array) -> tuple[Array, Array]:
        # The weights are applied later, since a square root has no derivative at zero.
        white, targets = directions.of_rows(problem, pairs, jnp.ones_like(weights))
        constant = intercept * lax.rsqrt(fixed_total)
        return jnp.pad(white, ((0, 0), (1, 0)), constant_values=constant), targets

    def moments(pairs: Any, weights: Array) -> list[Array]:
        columns, targets = with_constant(pairs, weights)
        return [matmul(columns.T, weights[:, None] * part) for part in (columns, targets)]

    gram, projection = problem.sum(moments, size)
    # A direction that is not in use gets a one on the diagonal, which changes nothing else.
    gram += jnp.diag(~jnp.append(intercept, whitener.any(axis=0)))
    penalty = jnp.pad(matmul(whitener.T * diagonal.reshape(1, -1), whitener), (1, 0))
    eye = identity(gram)
    inverse = solve(gram + penalty, eye, assume_a="pos")
    held_back = jnp.pad(held, (1, 0))[:, None] * inverse
    base, matrix, side = select(interpolates, (0, gram, held_back), (1, eye, -inverse))
    mix = solve(matrix, side, assume_a="pos")

    def squares(pairs: Any, weights: Array) -> Array:
        columns, targets = with_constant(pairs, weights)
        mixed = matmul(columns, mix)
        gaps = base + weights * (mixed * columns).sum(axis=1)
        errors = (base * targets + matmul(mixed, projection)) / nonzero(gaps)[:, None]
        return (weights[:, None] * errors * errors).sum(axis=0)

    return directions.mean(problem.sum(squares, size)) * (fixed_total / total)
