"""The SVD of a summary, after which another penalty costs no factorisation."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxelm.core.transforms import all_finite, any_member
from jaxelm.linalg import whitening
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import matmul, nonzero, norm
from jaxelm.linalg.solution import Solution
from jaxelm.linalg.summary import Span, Summary, by_qr, by_span, suits_qr
from jaxelm.linalg.system import prepare
from jaxelm.linalg.trial import tolerance

_LEADING_SHARE = 8
# In multiples of a value's rounding: below which it counts as zero, and where that is in doubt.
_NULL, _DOUBTFUL = 8, (3, 240)


def whole_summary(problem: Problem, intercept: bool) -> Summary:
    """A summary that is all triangle, and so as good in its weak directions as in its strong."""
    if suits_qr(problem):
        return by_qr(problem, intercept)
    rough = whitening.by_sketch(problem)
    return whitening.by_frame(problem, rough.shift, whitening.completed(rough))


def summary_and_span(problem: Problem, intercept: bool) -> tuple[Summary, int, Span | None]:
    """`whole_summary`, its number of columns, and for a wide problem the span that they lie in."""
    rows = len(problem.weights)
    if rows >= problem.units:
        return whole_summary(problem, intercept), problem.units, None
    summary, span = by_span(problem, intercept)
    return summary, rows, span


class Spectrum(NamedTuple):
    """The centred, weighted matrix as `left · values · directionsᵀ`, and what rounding did to it.

    Attributes:
        directions: `(units, k)`, orthonormal.
        values: `(k,)` singular values.
        left: unit columns, in the coordinates of the summary's rows.
        targets: the centred targets in those coordinates, divided by `length`.
        overlap: `leftᵀ left − I`, which an exact SVD would make zero.
        rounding: the size of the rounding errors in each of `values`.
        means, length, observations, total, finite: as in `Solution`.
        room: the largest rank that the rows allow.
    """

    directions: Array
    values: Array
    left: Array
    targets: Array
    overlap: Array
    rounding: Array
    means: tuple[Array, Array]
    length: Array
    observations: Array
    total: Array
    finite: Array
    room: Array

    @property
    def resolved(self) -> Array:
        """Which values stand above their rounding."""
        return self.values > _NULL * self.rounding

    def gains(self, alpha: Array) -> Array:
        """`(values² + alpha)^-½`, and zero in the directions that this leaves undetermined."""
        lengths = jnp.hypot(self.values, jnp.sqrt(alpha))
        return jnp.where(lengths > _NULL * self.rounding, 1 / nonzero(lengths), 0)


def decompose(summary: Summary, units: int, span: Span | None, intercept: bool) -> Spectrum:
    """The spectrum of a whole summary with `units` columns."""
    system = prepare(summary, units, intercept, span)
    (scale, length), (mean, target_mean), (rows, targets) = (
        jnp.split(part, [units], axis=-1) for part in (system.scale, system.mean, system.rows)
    )
    matrix = rows * scale[None]
    finite = all_finite((summary, matrix))
    # LAPACK's SVD may never return from NaN.
    directions = _right_vectors(jnp.where(finite, matrix, 0))

    # The SVD's own values are good only beside the largest. These are measured one by one.
    images = matmul(matrix, directions)
    values = norm(images, axis=0)
    left = images / nonzero(values)[None]
    overlap = jnp.where(jnp.eye(units, dtype=bool), 0, matmul(left.T, left))
    reach = norm((system.size * scale)[:, None] * directions, axis=0)
    blur = norm(matmul(system.blur[:, :units] * scale[None], directions), axis=0)
    # A Gram matrix's noise moves a square, so it matters only for values far below their blur.
    blur *= system.noise * blur / nonzero(jnp.hypot(values, jnp.sqrt(system.noise) * blur))
    if span is not None:
        directions = matmul(span.directions, directions)
        mean = span.shift + matmul(span.directions, mean)
    return Spectrum(
        directions=directions,
        values=values,
        left=left,
        targets=targets,
        overlap=overlap,
        rounding=jnp.hypot(jnp.finfo(reach.dtype).eps * system.folds**0.5 * reach, blur),
        means=(mean, target_mean),
        length=length,
        observations=system.observations,
        total=summary.tally[0],
        finite=finite,
        room=summary.tally[1] - intercept,
    )


def _right_vectors(matrix: Array) -> Array:
    """Right singular vectors, good for values far below the largest too."""

    def by_svd(columns: Array) -> Array:
        # With the long columns first, Householder steps keep the detail of the short ones.
        order = jnp.argsort(-norm(columns, axis=0))
        scaled = columns[:, order] / nonzero(jnp.abs(columns).max())
        return jnp.linalg.svd(scaled, full_matrices=False)[2].T[jnp.argsort(order)]

    def sharpened() -> Array:
        # An SVD's errors scale with its largest value, so the weak directions get one of their own.
        (strong, weak), (above, below) = (jnp.split(m, [leading], 1) for m in (vectors, images))
        lengths = nonzero(values[:leading])
        lean = matmul((above / lengths[None]).T, below) / lengths[:, None]
        lean = jnp.where(jnp.abs(lean) < eps**0.5, lean, 0)
        weak, below = weak - matmul(strong, lean), below - matmul(above, lean)
        return jnp.hstack([strong, matmul(weak, by_svd(below))])

    vectors, leading = by_svd(matrix), matrix.shape[1] // _LEADING_SHARE
    if leading < 2:
        return vectors
    images, eps = matmul(matrix, vectors), jnp.finfo(matrix.dtype).eps
    values = norm(images, axis=0)
    steep = eps * values[0] > tolerance(matrix.dtype) * values[-1]
    return lax.cond(any_member(steep), sharpened, lambda: vectors)


def shrink(spectrum: Spectrum, alpha: Array) -> tuple[Solution, Array]:
    """The solution for one penalty, and its fitted values as `(k, outputs)` multiples of `left`."""
    gains = spectrum.gains(alpha)
    cosines = spectrum.values * gains
    kept = jnp.square(cosines)
    # One step of refinement takes out what the overlap put in.
    pull = matmul(spectrum.left.T, spectrum.targets)
    step = matmul(spectrum.overlap, kept[:, None] * pull)
    white = cosines[:, None] * (pull - step)
    fitted, along = cosines[:, None] * white, gains[:, None] * white
    residual = norm(spectrum.targets - matmul(spectrum.left, fitted), axis=0)
    coef = matmul(spectrum.directions, along) * spectrum.length[None]

    # First-order perturbation theory, as in `trial.attempt`.
    distortion = jnp.sqrt(matmul(kept, matmul(jnp.square(spectrum.overlap), kept)))
    cancellation = norm(spectrum.rounding[:, None] * along, axis=0)
    leakage = norm(spectrum.rounding * gains) * residual / jnp.sqrt(spectrum.observations)
    error = 2 * jnp.hypot(cancellation, leakage)
    error += distortion * norm(cosines[:, None] * step, axis=0)
    # What was dropped could have explained the residual, unless it is a true null space.
    low, high = (spectrum.rounding * factor for factor in _DOUBTFUL)
    unclear = ((spectrum.values > low) & (spectrum.values < high)).any()
    error += jnp.where((gains == 0).any() & ((alpha > 0) | unclear), residual, 0)
    solution = Solution(
        coef=coef,
        intercept=spectrum.means[1] - matmul(spectrum.means[0], coef),
        alpha=alpha,
        error=jnp.where(distortion < 0.25, error, jnp.inf),
        finite=spectrum.finite,
        blurred=jnp.bool_(False),
        means=spectrum.means,
        length=spectrum.length,
        residual=spectrum.length * residual,
        freedom=kept.sum(),
        observations=spectrum.observations,
        total=spectrum.total,
        inverse=None,  # type: ignore[arg-type]
    )
    return solution, fitted
