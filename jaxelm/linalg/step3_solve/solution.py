"""Step 3: from a factor to coefficients, in the caller's units."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxelm.core.status import Status, first_failure
from jaxelm.core.trees import all_finite
from jaxelm.linalg.products import matmul
from jaxelm.linalg.step1_summarise.system import System
from jaxelm.linalg.step2_factor.triangular import NullSpace, Triangular
from jaxelm.linalg.step3_solve.error import Estimate, estimate_error, tolerance


class Penalty(NamedTuple):
    """`alpha · Σ weights · coef²`. No `alpha` means that GCV chooses it; no `weights`, ones."""

    alpha: Any
    weights: Any = None


class Inverse(NamedTuple):
    """The pseudo-inverse of `A`, the centred Gram matrix plus the penalty, in factors.

    Attributes:
        triangle: the factor of `A` with its columns divided by `scale`.
        null: the directions that `A` does not determine, if any were looked for.
        span: for a wide problem, the directions that its rows reach. The other attributes are
            then in these coordinates, and outside them `A` is the penalty alone.
    """

    triangle: Array
    scale: Array
    null: NullSpace | None
    span: Array | None

    def __call__(self, values: Array) -> Array:
        """`A⁺ @ values`, within the span."""
        return self.outward(
            solve_triangular(self.triangle, self.half(values)) / self.scale[:, None]
        )

    def half(self, values: Array) -> Array:
        """Columns whose squared lengths are `vᵀ A⁺ v`, for the columns `v` of `values`."""
        return solve_triangular(self.triangle, self.inward(values) / self.scale[:, None], trans="T")

    def unseen(self, values: Array) -> Array:
        """The part of `values` in the null space or outside the span."""
        return values - self.outward(self.inward(values))

    def inward(self, values: Array) -> Array:
        return self._determined(values if self.span is None else matmul(self.span.T, values))

    def outward(self, values: Array) -> Array:
        values = self._determined(values)
        return values if self.span is None else matmul(self.span, values)

    def _determined(self, values: Array) -> Array:
        return values if self.null is None else values - matmul(self.null.projector, values)


class Solution(NamedTuple):
    """A ridge solution. `predictions = matrix @ coef + intercept`.

    Attributes:
        coef: `(units, outputs)`.
        intercept: `(outputs,)`; zero if none was asked for.
        alpha: the penalty used.
        error: the estimated rounding error of each output's fitted values, relative to `length`.
        finite: whether the matrix held only finite numbers.
        estimate: the parts of `error`.
        improvable: whether a better summary would improve it.
        means: what centred the matrix and the targets.
        length: the weighted norm of each centred target.
        residual: the weighted norm of each output's errors.
        freedom: the effective number of coefficients, without the intercept.
        observations: the number of observations.
        total: their total weight.
        inverse: the factors, for derivatives, leverages and variances.
    """

    coef: Array
    intercept: Array
    alpha: Array
    error: Array
    finite: Array
    estimate: Estimate
    improvable: Array
    means: tuple[Array, Array]
    length: Array
    residual: Array
    freedom: Array
    observations: Array
    total: Array
    inverse: Inverse

    def status(self, valid: Array) -> Array:
        """The status, given whether the caller's arguments were `valid`."""
        return first_failure(
            (valid, Status.BAD_INPUT),
            (self.finite, Status.NOT_FINITE),
            ((self.error <= tolerance(self.error.dtype)).all(), Status.INACCURATE),
            (all_finite((self.coef, self.intercept)), Status.NOT_FINITE),
        )


def solve_factored(system: System, factor: Any, alpha: Array, roots: Array) -> Solution:
    """The solution from a `Triangular` or `Diagonal` factor with the penalty `‖roots · coef‖²`."""
    coef, (scale, length) = factor.coefficients(system), jnp.split(system.scale, [system.units])
    squared_residual = system.squared_residual(coef)
    estimate = estimate_error(system, factor, roots, coef, squared_residual)
    coef, means = system.in_columns(coef * (length[None] / scale[:, None])), system.means
    improvable = system.finite & estimate.improvable
    if len(system.gram):
        # Only a whole triangular factor can show a null space, and a sketch that missed where a
        # narrow unit lives can overflow.
        regular = 30 * jnp.finfo(coef.dtype).eps * estimate.condition < 1
        improvable |= ~system.finite | ~regular
    improvable &= (alpha >= 0) & (alpha < jnp.inf)
    inverse: Any = None
    if isinstance(factor, Triangular):
        inverse = Inverse(
            factor.triangle, scale, factor.null, system.span and system.span.directions
        )
    return Solution(
        coef=coef,
        intercept=means[1] - matmul(means[0], coef),
        alpha=alpha,
        error=estimate.total,
        finite=system.finite,
        estimate=estimate,
        improvable=improvable,
        means=means,
        length=length,
        residual=length * jnp.sqrt(squared_residual),
        freedom=factor.freedom(system, roots),
        observations=system.observations,
        total=system.total,
        inverse=inverse,
    )
