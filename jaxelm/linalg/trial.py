"""The solution for one penalty, with an estimate of what rounding did to it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxelm.linalg.probes import probes
from jaxelm.linalg.products import matmul, nonzero, norm
from jaxelm.linalg.rank import NullSpace, reveal
from jaxelm.linalg.system import System, factorise

_TRACE_PROBES = 32
_EXACT_TRACE_UNITS = 64
_MANY_UNITS = 512


def tolerance(dtype: Any) -> float:
    """How far rounding may move the fitted values, relative to the targets, without a flag."""
    return 1e-3 if dtype == jnp.float32 else 1e-6


class Trial(NamedTuple):
    """A solution in the system's coordinates. Errors are relative, and one for each output.

    Attributes:
        coef: `(units, outputs)`.
        triangle: the penalised factor.
        null: its null space, where one was looked for.
        squared_residual: the weighted sum of squared errors.
        freedom: the effective number of coefficients, the trace of the hat matrix.
        slopes: the derivatives of those two with respect to the logarithm of the penalty.
        floor: the error that the working precision causes on any route.
        excess: the error that forming a Gram matrix added.
        distortion: the relative error of the factor in its weakest direction.
        weakness: how much the factor magnifies a unit column; near 1 / eps if it is singular.
    """

    coef: Array
    triangle: Array
    null: NullSpace | None
    squared_residual: Array
    freedom: Array
    slopes: tuple[Array, Array]
    floor: Array
    excess: Array
    distortion: Array
    weakness: Array

    @property
    def faithful(self) -> Array:
        """Whether the factor is near enough to the truth for the estimates to mean anything."""
        return self.distortion < 0.25

    @property
    def blurred(self) -> Array:
        """Whether a better summary would give a noticeably better answer."""
        wanted = 7.5e-4 if self.coef.dtype == jnp.float32 else 3e-10
        return ~((self.excess <= wanted).all() & (self.distortion < 0.1))

    @property
    def error(self) -> Array:
        """The estimated error of the fitted values."""
        return jnp.where(self.faithful, jnp.hypot(self.floor, self.excess), jnp.inf)


class Options(NamedTuple):
    """How much care to take.

    Attributes:
        singular: whether a null space may be looked for; `None` rules it out when compiling.
        always_svd: look for it even where the factor seems regular.
        exact_trace: compute `freedom` exactly at any size.
    """

    singular: Array | None
    always_svd: bool = False
    exact_trace: bool = False


def attempt(system: System, roots: Array, options: Options) -> Trial:
    """Solves the system with the penalty `‖roots · coef‖²`, `roots` in the columns' own units."""
    units, dtype, scale = system.units, roots.dtype, system.scale[: system.units]
    roots = roots / scale
    factor, null = factorise(system, roots), None
    if options.singular is not None:
        factor, null = reveal(factor, roots, scale, options.singular, options.always_svd)
    coef = factor.solve(factor.targets)
    if null is not None:
        coef = coef - scale[:, None] * matmul(null.projector, coef / scale[:, None])
    squared_residual = system.squared_residual(coef)

    # One triangular solve measures how the factor magnifies the penalty and each kind of rounding.
    exact = options.exact_trace or units <= _EXACT_TRACE_UNITS
    trace_probes = probes(units, dtype, units if exact else _TRACE_PROBES)
    spots = probes(len(system.blur) + units, dtype)
    sides = [
        roots[:, None] * trace_probes,
        roots[:, None] * (roots[:, None] * coef),
        system.size[:, None] * probes(units, dtype),
        factor.spread[:units, None] * spots[:units] + matmul(system.blur.T[:units], spots[units:]),
    ]
    solved = factor.solve_transposed(jnp.concatenate(sides, axis=1))
    edges = [sum(side.shape[1] for side in sides[:end]) for end in (1, 2, 3)]
    shrunk, pull, by_size, by_blur = jnp.split(solved, edges, axis=1)
    shrinkage = jnp.square(shrunk).sum()
    freedom_slope = jnp.square(roots[:, None] * factor.solve(shrunk)).sum() - shrinkage

    # First-order perturbation theory, with rounding errors taken as independent.
    eps = jnp.finfo(dtype).eps
    cancellation = jnp.square(system.size[:, None] * coef).sum(axis=0)
    weakness = jnp.sqrt(jnp.square(by_size).sum())
    leakage = weakness**2 * squared_residual / nonzero(system.observations)
    floor = 2 * eps * jnp.sqrt(system.folds * (cancellation + leakage))
    if null is not None:
        # What was dropped could have explained the residual, unless it is a true null space.
        doubtful = (null.size > 0) & ((roots > 0).all() | ~null.clear)
        floor = floor + jnp.where(doubtful, jnp.sqrt(squared_residual), 0)
    mix = system.combination(coef)
    exposed = jnp.square(jnp.concatenate([matmul(system.blur, mix), factor.spread[:, None] * mix]))
    blur = system.noise * jnp.square(by_blur).sum()
    # With few units, a few roundings make the excess, which then strays far from its mean.
    margin = min(1 + 16 / units**0.5, 3)
    return Trial(
        coef=coef,
        triangle=factor.triangle,
        null=null,
        squared_residual=squared_residual,
        freedom=jnp.maximum(units - shrinkage - (0 if null is None else null.size), 0),
        slopes=(2 * jnp.square(pull).sum(axis=0), freedom_slope),
        floor=floor,
        excess=margin * jnp.sqrt(system.noise * blur * exposed.sum(axis=0)),
        distortion=blur * _concentration(by_blur),
        weakness=weakness,
    )


def _concentration(probed: Array) -> Array | float:
    """About how much of a random distortion's whole size falls in its worst direction.

    It is 1 if one direction is weak. With many, the probes' images are nearly orthogonal.
    """
    units, count = probed.shape
    if units <= _MANY_UNITS:
        return 1.0
    probed = probed / nonzero(norm(probed, axis=0))[None]
    cosines = jnp.square(matmul(probed.T, probed)).sum() - count
    return jnp.clip(cosines / (count * (count - 1)), 1 / units, 1) ** 0.25
