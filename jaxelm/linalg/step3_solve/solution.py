"""Step 3: from a factor to coefficients, in the caller's units."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from jaxelm.core.status import Status, first_failure
from jaxelm.core.trees import all_finite
from jaxelm.linalg.products import epsilon, identity, matmul, nonzero, norm, safe_sqrt
from jaxelm.linalg.step1_summarise.system import System
from jaxelm.linalg.step2_factor.triangular import NullSpace, Triangular, nullity
from jaxelm.linalg.step3_solve.error import Estimate, estimate_error, tolerance


class Penalty(NamedTuple):
    """`alpha · Σ weights · coef²`, and the noise that its evidence assumes.

    Attributes:
        alpha: `None` has it chosen from the data.
        weights: `None` stands for ones.
        noise: the standard deviation of a target of weight one; `None` takes the likeliest.
        precisions: `True` if the rows' weights are precisions even when they are all whole.
    """

    alpha: Any
    weights: Any = None
    noise: Any = None
    precisions: Any = None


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
        return self.from_span(
            solve_triangular(self.triangle, self.whiten(values)) / self.scale[:, None]
        )

    def whiten(self, values: Array) -> Array:
        """Columns whose squared lengths are `vᵀ A⁺ v`, for the columns `v` of `values`."""
        return solve_triangular(
            self.triangle, self.to_span(values) / self.scale[:, None], trans="T"
        )

    def root(self) -> Array:
        """The matrix that `whiten` applies. It has one row for each direction of the span."""
        root = self._replace(span=None).whiten(identity(self.scale))
        return root if self.span is None else matmul(root, self.span.T)

    def undetermined(self, values: Array) -> Array:
        """The part of `values` in the null space or outside the span."""
        return values - self.from_span(self.to_span(values))

    def to_span(self, values: Array) -> Array:
        """From the matrix's columns to the factor's coordinates, less any null space."""
        return self._determined(values if self.span is None else matmul(self.span.T, values))

    def from_span(self, values: Array) -> Array:
        """The transpose of `to_span`."""
        values = self._determined(values)
        return values if self.span is None else matmul(self.span, values)

    def _determined(self, values: Array) -> Array:
        return values if self.null is None else values - matmul(self.null.projector, values)


class Solution(NamedTuple):
    """A ridge solution. `predictions = matrix @ coef + intercept`.

    The first four attributes can carry derivatives in the problem.

    Attributes:
        coef: `(units, outputs)`.
        intercept: `(outputs,)`; zero if none was asked for.
        residual: the weighted norm of each output's errors.
        log_det: `log det(I + HᵀH / alpha)`, for the centred and weighted matrix `H`.
        alpha: the penalty used.
        error: the estimated rounding error of each output's fitted values, relative to `length`.
        finite: whether the matrix held only finite numbers.
        estimate: the parts of `error`.
        improvable: whether a better summary would improve it.
        means: what centred the matrix and the targets.
        length: the weighted norm of each centred target.
        freedom: the effective number of coefficients, without the intercept.
        unpenalised: how many coefficients have no penalty, the intercept among them.
        observations: the number of observations.
        total: their total weight.
        inverse: the factors, for derivatives, leverages and variances.
    """

    coef: Array
    intercept: Array
    residual: Array
    log_det: Array
    alpha: Array
    error: Array
    finite: Array
    estimate: Estimate
    improvable: Array
    means: tuple[Array, Array]
    length: Array
    freedom: Array
    unpenalised: Array
    observations: Array
    total: Array
    inverse: Inverse

    def diagonal(self, penalty: Penalty) -> Array:
        """`(units, 1)` or `(units, outputs)`: the penalty on each squared coefficient."""
        weights = jnp.ones_like(self.coef[:, 0]) if penalty.weights is None else penalty.weights
        return jnp.outer(weights, self.alpha)

    def penalty_norm(self, penalty: Penalty) -> Array:
        """The square root of the penalty's value, for each output."""
        return norm(safe_sqrt(self.diagonal(penalty)) * self.coef, axis=0)

    def noise(self, penalty: Penalty) -> Array:
        """Each output's noise: the likeliest, or else the given one but no less than rounding."""
        if penalty.noise is None:
            spare = jnp.maximum(self.observations - self.unpenalised, 1)
            return jnp.hypot(self.residual, self.penalty_norm(penalty)) / jnp.sqrt(spare)
        rounding = epsilon(self.length) * self.length / jnp.sqrt(self.observations)
        return jnp.maximum(penalty.noise, rounding)

    def evidence(self, penalty: Penalty) -> Array:
        """The log marginal likelihood, for a prior variance of `noise² / alpha` (MacKay, 1992).

        Each output has a noise of its own. A constant output has none, and adds nothing.
        """
        noise = self.noise(penalty)
        divisor, spare = nonzero(noise), self.observations - self.unpenalised
        misfit = (self.residual / divisor) ** 2 + (self.penalty_norm(penalty) / divisor) ** 2
        each = -spare * jnp.log(math.tau**0.5 * divisor) - (misfit + self.log_det) / 2
        return jnp.where(noise == 0, 0, jnp.where(self.alpha == 0, -jnp.inf, each)).sum()

    def status(self, valid: ArrayLike = True) -> Array:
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
        # Only a complete triangular factor can show a null space, and a sketch that missed where a
        # narrow unit lives can overflow. A condition within 30 times of 1 / eps may be singular.
        regular = 30 * epsilon(coef) * estimate.condition < 1
        improvable |= ~system.finite | ~regular
    improvable &= (alpha >= 0) & (alpha < jnp.inf)
    # A column with no penalty has a flat prior, in the caller's units.
    ratios = factor.pivots(system, roots) / jnp.where(roots > 0, roots, 1 / scale)
    flat = jnp.maximum((roots == 0).sum(dtype=coef.dtype) - nullity(factor), 0)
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
        log_det=2 * jnp.log(ratios).sum(),
        unpenalised=flat + system.intercept,
        observations=system.observations,
        total=system.total,
        inverse=inverse,
    )
