"""Step 3: what rounding did to a solution.

This is the first-order perturbation theory of least squares (Wedin, 1973), with rounding errors
taken as independent, and norms of the inverse measured by random probes (Kenney and Laub, 1994).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxelm.linalg.products import epsilon, matmul, nonzero, probes, sum_of_squares
from jaxelm.linalg.step1_summarise.system import System


def tolerance(dtype: Any) -> float:
    """How far rounding may move the fitted values, relative to the targets, without a flag."""
    return 1e-3 if dtype == jnp.float32 else 1e-6


class Estimate(NamedTuple):
    """Errors of each output's fitted values, relative to its targets, and the factor's quality.

    Attributes:
        floor: the error that the working precision causes on any route.
        excess: the error that forming a Gram matrix added.
        distortion: a cautious estimate of the factor's relative error in its weakest direction.
        condition: how much the factor magnifies a unit column; near 1 / eps if it is singular.
    """

    floor: Array
    excess: Array
    distortion: Array
    condition: Array

    @property
    def reliable(self) -> Array:
        """Whether the factor is near enough to the truth for the estimates to mean anything."""
        return self.distortion < 0.25

    @property
    def total(self) -> Array:
        """The estimated error."""
        return jnp.where(self.reliable, jnp.hypot(self.floor, self.excess), jnp.inf)

    @property
    def improvable(self) -> Array:
        """Whether a better summary would give a noticeably better answer."""
        # Float32 asks for three quarters of its tolerance, which leaves room for the floor. Float64
        # asks for many more digits. A distortion of a tenth is near to making the estimates void.
        wanted = 7.5e-4 if self.floor.dtype == jnp.float32 else 3e-10
        return ~((self.excess <= wanted).all() & (self.distortion < 0.1))


def estimate_error(
    system: System, factor: Any, roots: Array, coef: Array, squared_residual: Array
) -> Estimate:
    """The estimate for the `coef` that a `Triangular` or `Diagonal` factor gave."""
    units, dtype = system.units, coef.dtype
    by_size = factor.solve_transposed(system.size[:, None] * probes(units, dtype))
    condition = jnp.sqrt(sum_of_squares(by_size))
    # Rounding the matrix has two effects. Large terms that cancel leave their errors in the fit,
    # and some of the residual leaks into the weak directions.
    cancellation = sum_of_squares(system.size[:, None] * coef, axis=0)
    leakage = condition**2 * squared_residual / nonzero(system.observations)
    floor = 2 * epsilon(coef) * jnp.sqrt(system.roundings * (cancellation + leakage))
    if factor.null is not None:
        # What was dropped could have explained the residual, unless it is a true null space.
        unclear = (factor.null.size > 0) & ((roots > 0).all() | ~factor.null.clear)
        floor += jnp.where(unclear, jnp.sqrt(squared_residual), 0)
    distortion, error = factor.defect()
    exact = Estimate(
        floor + error, jnp.zeros_like(floor), jnp.asarray(distortion, dtype), condition
    )
    if not len(system.perturbation):
        return exact

    # A Gram matrix was rounded too. That error is the product of how much the factor magnifies it
    # and of how much of the solution is exposed to it.
    mix, directions = system.combination(coef), probes(len(system.perturbation) + units, dtype)
    sides = matmul(system.perturbation.T[:units], directions[units:])
    exposed = sum_of_squares(matmul(system.perturbation, mix), axis=0)
    if factor.spread is not None:
        sides += factor.spread[:units, None] * directions[:units]
        exposed += sum_of_squares(factor.spread[:, None] * mix, axis=0)
    images = factor.solve_transposed(sides)
    size = system.roundoff * sum_of_squares(images)
    # With few units, a few roundings make the excess, which then strays far from its mean.
    margin = min(1 + 16 / units**0.5, 3)
    excess = margin * jnp.sqrt(system.roundoff * size * exposed)
    excess *= system.compression is None  # Conjugate gradients remove it.
    return exact._replace(excess=excess, distortion=distortion + size)
