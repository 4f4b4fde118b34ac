"""From a summary to coefficients, in the caller's units."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxelm.core.status import Status, first_failure
from jaxelm.core.transforms import all_finite
from jaxelm.linalg.penalty import choose
from jaxelm.linalg.products import matmul
from jaxelm.linalg.rank import NullSpace
from jaxelm.linalg.summary import Span, Summary
from jaxelm.linalg.system import prepare
from jaxelm.linalg.trial import Options, attempt, tolerance


class Penalty(NamedTuple):
    """`alpha · Σ weights · coef²`. No `alpha` means that GCV chooses it; no `weights`, ones."""

    alpha: Array | None
    weights: Array | None = None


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
        blurred: whether a better summary would improve it.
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
    blurred: Array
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


def solve_summary(
    summary: Summary,
    units: int,
    penalty: Penalty,
    intercept: bool,
    *,
    span: Span | None = None,
    always_svd: bool = False,
) -> Solution:
    """The solution for one scalar penalty. It is not differentiable: see `solver.solve`."""
    system = prepare(summary, units, intercept, span)
    roots = jnp.ones_like(system.size) if penalty.weights is None else jnp.sqrt(penalty.weights)
    # A chosen penalty makes the system regular, unless it leaves some column out.
    singular = jnp.bool_(True) if penalty.alpha is not None else (roots == 0).any()
    regular = len(summary.gram) > 0 or (penalty.alpha is None and penalty.weights is None)
    options = Options(None if regular else singular, always_svd, exact_trace=span is not None)
    if penalty.alpha is None:
        alpha, trial, blind = choose(system, roots, options)
    else:
        alpha, blind = penalty.alpha, jnp.bool_(False)
        trial = attempt(system, jnp.sqrt(alpha) * roots, options)

    (scale, length), (mean, target_mean) = (
        jnp.split(v, [units]) for v in (system.scale, system.mean)
    )
    coef = trial.coef * (length[None] / scale[:, None])
    if span is not None:
        coef, mean = matmul(span.directions, coef), span.shift + matmul(span.directions, mean)
    if len(summary.gram):
        # Only a whole triangular factor can show a null space.
        blind |= ~(30 * jnp.finfo(coef.dtype).eps * trial.weakness < 1)
    finite = all_finite(summary)
    return Solution(
        coef=coef,
        intercept=target_mean - matmul(mean, coef),
        alpha=alpha,
        error=trial.error,
        finite=finite,
        blurred=finite & (alpha >= 0) & (alpha < jnp.inf) & (trial.blurred | blind),
        means=(mean, target_mean),
        length=length,
        residual=length * jnp.sqrt(trial.squared_residual),
        freedom=trial.freedom,
        observations=system.observations,
        total=summary.tally[0],
        inverse=Inverse(trial.triangle, scale, trial.null, span and span.directions),
    )
