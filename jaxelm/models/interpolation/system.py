"""One interpolation system: that of all the sites, or of a patch of them."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.basis.base import STATIC, Basis, evaluate
from jaxelm.basis.combined import concat, parts_of
from jaxelm.basis.polynomials import polynomial
from jaxelm.basis.radial_units import radial_at
from jaxelm.core.closures import register_with_closures
from jaxelm.core.data import Inputs, Rows
from jaxelm.geometry.kernels import Kernel, profile
from jaxelm.geometry.scaling import Scaler
from jaxelm.linalg.products import epsilon, matmul, nonzero
from jaxelm.linalg.saddle import solve_saddle
from jaxelm.model import Model
from jaxelm.runtime.chunks import chunk_rows, map_chunks
from jaxelm.runtime.stages import compiled

# The smoothing of a loose site, in roundings of the largest kernel value. A patch in a hole holds
# a clump of close sites beside far ones, and with less than this float32 cannot solve it.
_LOOSE_ROUNDINGS = 1000


@register_with_closures
@dataclass(frozen=True)
class Spline:
    """The settings of `interpolate`. `width` is `()`, `(inputs,)`, or `None` until chosen."""

    width: Any
    smoothing: Array
    kernel: Kernel = field(metadata=STATIC)
    degree: int = field(metadata=STATIC)


class Interpolant(NamedTuple):
    """A solved system, or a stack of them.

    Attributes:
        model: with `(units, outputs)` coefficients.
        error: `(outputs,)`, an estimate of the largest error from rounding.
        rank: how many terms of the polynomial the sites determine.
    """

    model: Model
    error: Array
    rank: Array


@compiled()
def solve_system(rows: Rows, spline: Spline, loose: Array | None = None) -> Interpolant:
    """Interpolates the rows of positive weight, whose sites must be distinct.

    The rows marked `loose` need not be met exactly, and are smoothed very slightly.
    """
    (x, y, weights), width, degree = rows, spline.width, spline.degree
    facts = profile(spline.kernel)
    basis: Basis = radial_at(x, width[None] if width.ndim else width, kernel=spline.kernel)
    # Without a polynomial the one term is zero: JAX fails to compile a system with none.
    matrix, side = evaluate(basis, x), jnp.full((len(y), 1), degree >= 0, y.dtype)
    if degree > 0:
        terms = polynomial(x, degree, weights=weights, max_bytes=2**63)
        basis, side = concat(basis, terms), jnp.hstack([side, evaluate(terms, x)])
    smoothing = spline.smoothing / nonzero(weights)
    if loose is not None:
        smoothing += loose * _LOOSE_ROUNDINGS * epsilon(y) * jnp.abs(matrix).max()
    origin = y[0] * (degree >= 0)
    solution, residual, correction, rank = solve_saddle(
        matrix,
        smoothing,
        side,
        weights > 0,
        (y - origin[None], jnp.zeros((side.shape[1], y.shape[1]), y.dtype)),
        degree >= facts.degree and x.value.shape[1] <= facts.most_inputs,
    )

    def as_readout(c: Array, d: Array) -> tuple[Array, Array]:
        return jnp.vstack([c, d[1:]]), d[:1].sum(0)

    # A tiny residual can hide a large error between the sites, so the correction is measured
    # halfway between some pairs of them: all pairs of 16 sites, and 250 of 4,000.
    stride = int(len(y) ** 0.5 / 4) or 1
    halfway = jax.tree.map(lambda part: (part / 2 + jnp.roll(part, 1, axis=0) / 2)[::stride], x)
    errors = jnp.vstack([residual, outputs_at(Model(basis, *as_readout(*correction)), halfway)])
    coef, intercept = as_readout(*solution)
    return Interpolant(Model(basis, coef, origin + intercept), jnp.abs(errors).max(axis=0), rank)


def outputs_at(model: Model, x: Inputs) -> Array:
    """An interpolant's outputs, part by part: joining the features would take twice as long."""
    parts: Any = parts_of(model.basis)
    pairs = zip(parts, jnp.split(model.coef, [len(parts[0].locations)]), strict=False)
    return sum((matmul(evaluate(part, x), coef) for part, coef in pairs), model.intercept[None])


def solve_subsets(
    rows: Rows,
    scaler: Scaler,
    spline: Spline,
    sites: Array,
    used: Array,
    loose: Array | None = None,
) -> Interpolant:
    """A stack of interpolants of standardised inputs, one for each row of indices in `sites`.

    `used` and `loose` have the shape of `sites`, and say which count and which are loose.
    """
    z, spline = scaler(rows.x), replace(spline, width=spline.width / scaler.scale)

    def solve(subset: tuple[Array, ...]) -> Interpolant:
        sites, used, loose = subset
        own = Rows(Inputs(z[sites]), rows.targets[sites], rows.weights[sites] * used)
        return solve_system(own, spline, loose)

    return map_chunks(jax.vmap(solve), (sites, used, loose), chunk_rows(sites.shape[1] ** 2, 1))
