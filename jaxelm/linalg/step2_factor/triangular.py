"""Step 2: a triangular factor of the system with one penalty."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxelm.linalg.products import matmul, probes, sum_of_squares, triangulate
from jaxelm.linalg.step1_summarise.system import System
from jaxelm.runtime.chunks import few_at_once

# The trace of the hat matrix is exact up to this many units. Beyond, it is estimated from so many
# random vectors, since each vector costs a triangular solve.
_EXACT_TRACE_UNITS, _TRACE_PROBES = 64, 32


class NullSpace(NamedTuple):
    """Undetermined directions of the coefficients.

    Attributes:
        projector: orthogonal, onto those directions, in the columns' own units.
        size: how many there are.
        clear: whether they lie well apart from the others, so that the rank is not in doubt.
    """

    projector: Array
    size: Array
    clear: Array


class Triangular(NamedTuple):
    """The penalised system as `R @ coef = targets`. `spectrum.Diagonal` has the same methods.

    Attributes:
        triangle: `R`, for which `RᵀR` is the Gram matrix plus the penalty.
        spread: the length against which each column's Gram entries were rounded, if any were.
        null: the directions that `R` pins to zero, if any were looked for.
    """

    triangle: Array
    targets: Array
    spread: Array | None = None
    null: NullSpace | None = None

    def solve_transposed(self, values: Array) -> Array:
        return _substitute(self.triangle, values, "T")

    def coefficients(self, system: System) -> Array:
        """The solution of least norm."""
        coef, scale = (
            _substitute(self.triangle, self.targets, "N"),
            system.unit_scale[:, None],
        )
        if self.null is None:
            return coef
        return coef - scale * matmul(self.null.projector, coef / scale)

    def pivots(self, system: System, roots: Array) -> Array:
        """Positive numbers whose product is the factor's determinant."""
        return jnp.abs(jnp.diagonal(self.triangle))

    def freedom(self, system: System, roots: Array) -> Array:
        """The trace of the hat matrix; with many units, from random probes (Hutchinson, 1989)."""
        exact = system.span is not None or system.units <= _EXACT_TRACE_UNITS
        sides = probes(system.units, roots.dtype, system.units if exact else _TRACE_PROBES)
        shrinkage = sum_of_squares(self.solve_transposed(roots[:, None] * sides))
        return jnp.maximum(system.units - shrinkage - nullity(self), 0)

    def defect(self) -> tuple[float, float]:
        """The distortion of `RᵀR` and the error in the fit, beyond those of a stable factor."""
        return 0.0, 0.0


def nullity(factor: Any) -> Any:
    """How many directions a factor, or its inverse, was found to leave undetermined."""
    return 0 if factor.null is None else factor.null.size


def _substitute(triangle: Array, values: Array, trans: str) -> Array:
    solve = functools.partial(solve_triangular, trans=trans)
    if jax.__version_info__ < (0, 12):
        # Two batched LAPACK calls that run side by side can each wait for the other's thread.
        return few_at_once(solve, math.inf)(triangle, values)
    return solve(triangle, values)


def factorise(system: System, roots: Array) -> Triangular:
    """Factors the system with the penalty `‖roots · coef‖²`.

    Householder QR takes the columns that the summary has rows for, and Cholesky the others.
    The penalty's rows stand first, which keeps a huge penalty from swamping the data.
    """
    units, width = system.units, len(system.scale)
    leading = min(width - len(system.spread), units)
    penalty = roots[:leading, None] * jnp.eye(leading, width, dtype=roots.dtype)
    if leading == units:
        top = triangulate(penalty, system.rows)[:units]
        return Triangular(top[:, :units], top[:, units:])

    stacked = jnp.concatenate([penalty, system.rows])
    q, corner = jnp.linalg.qr(stacked[:, :leading], mode="complete")
    coupling, left = jnp.split(matmul(q.T, stacked[:, leading:]), [leading])
    gram = system.spread[:, None] * system.gram * system.spread[None] + matmul(left.T, left)
    others = units - leading
    lower = lax.linalg.cholesky(
        gram[:others, :others] + jnp.diag(roots[leading:] ** 2), symmetrize_input=False
    )
    targets = solve_triangular(lower, gram[:others, others:], lower=True)
    top = jnp.hstack([corner[:leading], coupling[:, :others]])
    return Triangular(
        jnp.concatenate([top, jnp.pad(lower.T, ((0, 0), (leading, 0)))]),
        jnp.concatenate([coupling[:, others:], targets]),
        jnp.pad(jnp.sqrt(system.spread**2 + sum_of_squares(left, axis=0)), (leading, 0)),
    )
