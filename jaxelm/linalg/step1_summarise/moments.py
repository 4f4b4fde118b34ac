"""Step 1 by Householder QR: a triangle that takes in more rows, forgets old ones and joins others.

The QR route, the folds of a cross-validation and streams all use it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import matmul, nonzero, safe_sqrt, triangulate
from jaxelm.runtime.chunks import fold_chunks

# From `_WIDE` columns on, a triangle takes in a square of rows by panels of at least `_PANEL`
# columns, which skip its zeros. At 2,048 units that was measured to save a third of the time, and
# nothing on a long block of rows. Narrower triangles save less than the panels take to compile.
_WIDE, _PANEL = 2000, 256


class Moments(NamedTuple):
    """The triangular factor of `√weights · [1, [matrix, targets] − shift]`.

    `shift` follows the column means, so a stream may drift far from where it began.
    `tally` holds the total weight, and the numbers of positive and of fractional weights. Each row
    counts in it by how much of the row is remembered.
    """

    shift: Array
    triangle: Array
    tally: Array

    @classmethod
    def empty(cls, width: int, dtype: Any) -> "Moments":
        return cls(*(jnp.zeros(shape, dtype) for shape in (width - 1, (width, width), 3)))

    def faded(self, factor: Array) -> "Moments":
        """With every weight multiplied by `factor`."""
        return Moments(self.shift, safe_sqrt(factor) * self.triangle, factor * self.tally)

    def about(self, shift: Array) -> Array:
        """The factor for another shift."""
        return self.triangle + self.triangle[:, :1] * jnp.pad(self.shift - shift, (1, 0))[None]

    def absorb(
        self, columns: Array, weights: Array, decay: Any = 1, centre: bool = True
    ) -> "Moments":
        """With more rows, given as `[matrix, targets]` transposed, and how much each is kept.

        If `centre` is false, the shift stays zero, and zeros stand in for the column of ones: a
        reflection on that would only mix large rows into small ones.
        """
        kept, tally = weights * decay, self.tally + tally_weights(weights, decay)
        # A row of weight zero must add nothing, even where its features overflow.
        columns = jnp.where(kept[None] == 0, self.shift[:, None], columns)
        step = ((columns - self.shift[:, None]) * (kept / nonzero(tally[0]))[None]).sum(axis=1)
        shift = lax.stop_gradient(self.shift + centre * step)
        block = jnp.pad(columns - shift[:, None], ((1, 0), (0, 0)), constant_values=centre)
        return Moments(shift, _factor(self.about(shift), (block * safe_sqrt(kept)[None]).T), tally)

    def join(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows."""
        tally = self.tally + other.tally
        share = other.tally[0] / nonzero(tally[0])
        # Starting from the heavier side keeps an outlying shift from leaving its rounding behind.
        start, step = jnp.where(share > 0.5, other.shift, self.shift), other.shift - self.shift
        shift = lax.stop_gradient(start + (share - (share > 0.5)) * step)
        return Moments(shift, _factor(self.about(shift), other.about(shift)), tally)


def tally_weights(weights: Array, decay: Any = 1) -> Array:
    """The total weight, and the numbers of positive and of fractional weights, times `decay`."""
    each = jnp.stack([weights, weights > 0, weights % 1 != 0], dtype=weights.dtype)
    return (each * jnp.reshape(decay, (1, -1))).sum(axis=1)


def moments_of(
    problem: Problem, size: int, centre: bool = True, earlier: Moments | None = None
) -> Moments:
    """The moments of a problem's rows, taken `size` at a time, and of any `earlier` rows."""

    def absorb(moments: Moments, pairs: Any, weights: Array) -> Moments:
        columns = problem.columns(pairs, jnp.ones_like(weights))[1:]
        return moments.absorb(columns, weights, centre=centre)

    start = earlier or Moments.empty(problem.width, problem.targets.dtype)
    return fold_chunks(absorb, start, problem.pairs, problem.weights, size, Moments.join, skip=True)


@jax.custom_jvp
def _factor(top: Array, bottom: Array) -> Array:
    """The triangular factor of a triangle above more rows."""
    if len(top) == len(bottom) >= _WIDE:
        return _by_panels(top, bottom.T)
    return triangulate(top, bottom)


def _by_panels(top: Array, columns: Array) -> Array:
    """Householder QR in wider panels than LAPACK's, and so at the speed of matrix products.

    A panel's reflections act together, in the UT transform (Joffrain and others, 2006).
    """
    finished, width = [], len(top)
    while len(top):
        size = min(max(_PANEL, width // 16), len(top))
        panel, rest = jnp.split(columns, [size])
        raw, tau = jnp.linalg.qr(jnp.vstack([top[:size, :size], panel.T]), mode="raw")
        corner, vectors = jnp.split(raw, [size], axis=1)
        overlaps = matmul(vectors, vectors.T) * tau[None]
        along = tau[:, None] * (top[:size, size:] + matmul(vectors, rest.T))
        along = solve_triangular(overlaps, along, trans="T", unit_diagonal=True)
        rows = jnp.hstack([jnp.triu(corner.T), top[:size, size:] - along])
        finished.append(jnp.pad(rows, ((0, 0), (width - len(top), 0))))
        top, columns = top[size:, size:], rest - matmul(along.T, vectors)
    return jnp.vstack(finished)


@_factor.defjvp
def _factor_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Only `RᵀR` matters, so the tangent need not be triangular, and it exists at any rank."""
    q, triangle = _qr_without_derivative(jnp.concatenate(primals))
    return triangle, matmul(q.T, jnp.concatenate(tangents))


@jax.custom_jvp
def _qr_without_derivative(rows: Array) -> tuple[Array, Array]:
    """A QR that refuses to be differentiated, since a second derivative would be wrong."""
    return tuple(jnp.linalg.qr(rows))  # type: ignore[return-value]


@_qr_without_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "a stream has only first derivatives in its basis and its rows. Use jaxelm.fit for more."
    )
