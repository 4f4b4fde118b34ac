"""The covariance of ridge coefficients as a square root, which one more row changes cheaply."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.core.trees import zeros_like
from jaxelm.linalg.products import epsilon, identity, matmul, norm, sum_of_squares, thin_matmul
from jaxelm.linalg.step2_factor.triangular import nullity
from jaxelm.linalg.step3_solve.solution import Solution
from jaxelm.runtime.stages import when

# Past this, a wide problem keeps only the span of its rows, and cannot take more of them.
MOST_DENSE_UNITS = 2048


class Running(NamedTuple):
    """The sums that each row adds a little to. `Posterior` and `Covariance` describe them."""

    coef: Array
    intercept: Array
    mean: Array
    level: Array
    root: Any = None


class Covariance(NamedTuple):
    """The coefficients' covariance for noise of variance one.

    Attributes:
        root: `rootᵀ root` is the covariance along the directions that are `seen`.
        seen: `seen seenᵀ` projects onto those.
        prior: the standard deviation along the others; zero if there are none.
        remainder: what rounding has dropped from the updates so far.
    """

    root: Array
    seen: Array
    prior: Array
    remainder: Running

    def deviation(self, values: Array, mean: Array) -> Array:
        """The standard deviation of `(v − mean)ᵀ coef`, for each column `v` of `values`."""
        centred = values - mean[:, None]

        def from_prior() -> Array:
            outside = norm(centred - matmul(self.seen, matmul(self.seen.T, centred)), axis=0)
            rounding = 100 * epsilon(mean) * (norm(values, 0) + norm(mean))
            return outside * jnp.where(outside > rounding, self.prior, 0)

        rest = when(self.prior != 0, from_prior, jnp.zeros_like(values[0]))
        return jnp.hypot(norm(matmul(self.root, centred), axis=0), rest)


def covariance(solution: Solution, even_penalty: bool) -> Covariance:
    """From a solution's triangular factor."""
    inverse, units, alpha = solution.inverse, len(solution.coef), lax.stop_gradient(solution.alpha)
    eye = identity(inverse.scale)
    root, seen, span = inverse.root(), inverse.from_span(eye), inverse.span
    # The prior is needed if the factor leaves some directions out.
    partial: Any = nullity(inverse) > 0
    gain = jnp.where(even_penalty, lax.rsqrt(alpha), jnp.inf)
    if span is not None:
        sound = jnp.bool_(False)
        if units <= MOST_DENSE_UNITS:
            # Outside the span the prior holds, unless it is so flat that it magnifies rounding.
            size = norm(inverse.scale) / jnp.sqrt(solution.total) + norm(solution.means[0])
            sound = 100 * epsilon(eye) * size * gain < 1
            outside = identity(span) - matmul(span, span.T)
            root = matmul(span, root) + jnp.where(sound, gain, 0) * outside
            seen = matmul(seen, span.T) + jnp.where(sound, outside, 0)
        partial |= ~sound
    parts = Running(*solution[:2], solution.means[0], alpha, root)
    return Covariance(root, seen, jnp.where(partial, gain, 0), zeros_like(parts))


def absorb(
    state: tuple[Running, Running], row: Array, target: Array, weight: Array
) -> tuple[Running, Running]:
    """Recursive least squares in Potter's square-root form (Bierman, 1977), about a running mean.

    The sums are compensated (Kahan, 1965), since late changes are far smaller than they are.
    """
    now, remainder = state
    centred, error = row - now.mean, target - now.intercept - (row[:, None] * now.coef).sum(axis=0)
    # The mean's own uncertainty counts as noise.
    precision = weight / (1 + weight * now.level**2)
    # XLA's plain product with a vector is several times slower than these two forms.
    white = (now.root * centred[None]).sum(axis=1)
    share, excess = precision * now.level**2, 1 + precision * sum_of_squares(white)
    gain = thin_matmul(white[None], now.root)[0] * (precision / excess)
    change = Running(
        coef=gain[:, None] * error[None],
        intercept=(share / excess - (now.mean * gain).sum()) * error,
        mean=share * centred,
        level=-now.level * share / (1 + lax.rsqrt(1 + weight * now.level**2)),
        root=-white[:, None] * (gain / (1 + lax.rsqrt(excess)))[None],
    )
    owed = jax.tree.map(jnp.add, change, remainder)
    after = jax.tree.map(jnp.add, now, owed)
    return after, jax.tree.map(lambda due, new, old: due - (new - old), owed, after, now)
