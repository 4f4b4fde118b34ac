"""Step 3 for many penalties at once: one SVD, in whose coordinates each factor is diagonal."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxelm.linalg.products import epsilon, matmul, nonzero, norm, sum_of_squares
from jaxelm.linalg.step1_summarise.summary import Summary
from jaxelm.linalg.step1_summarise.system import System, prepare
from jaxelm.linalg.step2_factor.triangular import NullSpace
from jaxelm.linalg.step3_solve.error import tolerance
from jaxelm.linalg.step3_solve.solution import Solution, solve_factored
from jaxelm.runtime.stages import when

# Where the values fall steeply, all but the largest one in this many get a second SVD. With 512
# neurons on a few inputs, that was measured to keep penalties up to 100 times smaller unflagged.
_LEADING_SHARE = 8
# A value counts as zero below `_NULL` times its rounding error. One that lies within the range
# `_UNCLEAR` of such multiples leaves the rank in doubt.
_NULL, _UNCLEAR = 8, (3, 240)


class Spectrum(NamedTuple):
    """A system's centred, weighted matrix as `left · values · rightᵀ`.

    Attributes:
        right: `(units, units)`, orthonormal.
        values: `(units,)` singular values.
        overlap: `leftᵀ left − I`, which an exact SVD would make zero.
        targets: `leftᵀ` times the system's targets, which have length one.
        rounding: the size of the rounding errors in each of `values`.
        largest_rank: the largest rank that the rows allow.
    """

    system: System
    right: Array
    values: Array
    overlap: Array
    targets: Array
    rounding: Array
    largest_rank: Array

    @property
    def resolved(self) -> Array:
        """Which values stand above their rounding."""
        return self.values > _NULL * self.rounding

    def gains(self, alpha: Array) -> Array:
        """`(values² + alpha)^-½`, and zero in the directions that this leaves undetermined."""
        lengths = jnp.hypot(self.values, jnp.sqrt(alpha))
        return jnp.where(lengths > _NULL * self.rounding, 1 / nonzero(lengths), 0)

    def solve(self, alpha: Array) -> Solution:
        """The solution for one penalty. It has no `inverse`."""
        roots = jnp.sqrt(alpha) / self.system.unit_scale
        return solve_factored(self.system, Diagonal(self, self.gains(alpha)), alpha, roots)


class Diagonal(NamedTuple):
    """The factor whose inverse is `scale · right · gains`, with the methods of `Triangular`."""

    spectrum: Spectrum
    gains: Array
    spread: None = None

    @property
    def cosines(self) -> Array:
        """Their squares are Tikhonov's filter factors."""
        return (self.spectrum.values * self.gains)[:, None]

    @property
    def correction(self) -> Array:
        """One step of refinement, which takes out what the overlap put in."""
        spectrum = self.spectrum
        return self.cosines * matmul(spectrum.overlap, self.cosines**2 * spectrum.targets)

    @property
    def targets(self) -> Array:
        return self.cosines * self.spectrum.targets - self.correction

    @property
    def null(self) -> NullSpace:
        values, (low, high) = self.spectrum.values, (self.spectrum.rounding * k for k in _UNCLEAR)
        clear = ~((values > low) & (values < high)).any()
        return NullSpace(None, (self.gains == 0).sum(), clear)  # type: ignore[arg-type]

    def solve_transposed(self, values: Array) -> Array:
        scale = self.spectrum.system.unit_scale[:, None]
        return self.gains[:, None] * matmul(self.spectrum.right.T, scale * values)

    def coefficients(self, system: System) -> Array:
        coef = matmul(self.spectrum.right, self.gains[:, None] * self.targets)
        return system.unit_scale[:, None] * coef

    def pivots(self, system: System, roots: Array) -> Array:
        return jnp.hypot(self.spectrum.values / system.unit_scale, roots)

    def freedom(self, system: System, roots: Array) -> Array:
        return sum_of_squares(self.cosines)

    def defect(self) -> tuple[Array, Array]:
        kept = jnp.square(self.cosines[:, 0])
        distortion = jnp.sqrt(matmul(kept, matmul(jnp.square(self.spectrum.overlap), kept)))
        return distortion, distortion * norm(self.correction, axis=0)


def decompose(summary: Summary, outputs: int, intercept: bool) -> Spectrum:
    """The spectrum of an exact summary."""
    system = prepare(summary, outputs, intercept)
    units, scale = system.units, system.unit_scale
    matrix = system.rows[:, :units] * scale[None]
    # LAPACK's SVD may never return from NaN.
    right = _right_vectors(jnp.where(system.finite, matrix, 0))

    # The SVD's own values are good only beside the largest. These are measured one by one.
    images = matmul(matrix, right)
    values = norm(images, axis=0)
    left = images / nonzero(values)[None]
    overlap = jnp.where(jnp.eye(units, dtype=bool), 0, matmul(left.T, left))
    sizes = norm((system.size * scale)[:, None] * right, axis=0)
    rounding = epsilon(sizes) * system.roundings**0.5 * sizes
    targets = matmul(left.T, system.rows[:, units:])
    return Spectrum(system, right, values, overlap, targets, rounding, summary.tally[1] - intercept)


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
        leak = matmul((above / lengths[None]).T, below) / lengths[:, None]
        leak = jnp.where(jnp.abs(leak) < eps**0.5, leak, 0)
        weak, below = weak - matmul(strong, leak), below - matmul(above, leak)
        return jnp.hstack([strong, matmul(weak, by_svd(below))])

    vectors, leading = by_svd(matrix), matrix.shape[1] // _LEADING_SHARE
    if leading < 2:
        return vectors
    images, eps = matmul(matrix, vectors), epsilon(matrix)
    values = norm(images, axis=0)
    steep = eps * values[0] > tolerance(matrix.dtype) * values[-1]
    return when(steep, sharpened, vectors)
