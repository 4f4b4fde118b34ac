"""Interpolation and kernel ridge: a radial unit on every row."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.basis.base import Basis, evaluate
from jaxelm.basis.combined import concat
from jaxelm.basis.polynomials import count_terms, polynomial
from jaxelm.basis.radial_units import radial_at
from jaxelm.core import checks
from jaxelm.core.data import Data, Inputs, as_data
from jaxelm.core.status import Outcome, Status, first_failure
from jaxelm.core.trees import all_finite, float_type, nan_unless
from jaxelm.geometry.distances import squared_distances
from jaxelm.geometry.kernels import Kernel, check_kernel, profile
from jaxelm.geometry.scaling import fit_scaler, scaler_and_varying
from jaxelm.linalg.products import matmul, nonzero
from jaxelm.linalg.saddle import solve_saddle, span_and_inverse
from jaxelm.model import Model
from jaxelm.runtime.stages import compiled
from jaxelm.table.naming import by_name

_PROBES = 256


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InterpolationInfo(Outcome):
    """How `interpolate` went.

    Attributes:
        error: an estimate of the largest error from rounding, on the rows and between them, as a
            share of the targets' range. Above 1e-3 in float32, or 1e-6 in float64, the status is
            `INACCURATE`.
    """

    error: Array


@by_name
def interpolate(
    x: Any,
    y: Any,
    *,
    kernel: Kernel = "thin_plate_spline",
    width: Any = None,
    degree: int | None = None,
    smoothing: Any = 0.0,
    weights: Any = None,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, InterpolationInfo]:
    """A radial unit on every row plus a polynomial, through the data or, smoothed, near it.

    Solves `(K + smoothing·I)·c + P·d = y` with `Pᵀc = 0`, where `K` holds the kernel between rows
    and `P` their polynomial terms. Repeated rows are met at their mean target. Kernel matrices
    are ill conditioned: if the result is flagged, smooth, narrow the width or use float64.
    If the rows do not fix the polynomial, as when they lie on a slanted line in a plane, the status
    is `UNDETERMINED`: lower the degree. An input that is constant has no terms.

    Args:
        x: `(rows, inputs)` or `(rows,)`.
        y: `(rows,)` or `(rows, outputs)`.
        kernel: as in `basis.radial_at`.
        width: one number, or one per input (not per unit, as in `basis.radial_at`), in the units
            of `x`. SciPy's `epsilon` is `1 / width`, or `1 / (√2·width)` for the Gaussian. `None`
            takes each input's standard deviation, times the typical gap between rows if the kernel
            has a scale. So for coordinates that share a unit, give a number.
        degree: of the polynomial; −1 for none, which with smoothing is plain kernel ridge.
            `None` takes the least that the kernel needs, and at least a constant.
        smoothing: zero or more. It and `width` are traced.
        weights: `(rows,)`. A row's smoothing is divided by its weight, as if it were repeated.
        max_bytes: the limit on memory, which grows as `rows²`. Time grows as `rows³`.
    """
    data, kernel = as_data(x, y, weights), check_kernel(kernel)
    rows, inputs = data.x.value.shape
    if degree is None:
        degree = max(profile(kernel).degree, 0)
    degree = checks.size("degree", degree, least=-1)
    if width is not None:
        width = checks.positive("width", width)
        if width.shape not in ((), (inputs,), (1, inputs)):
            raise ValueError(
                f"width has shape {width.shape}; expected one number, or ({inputs},) for one per "
                "input. Use jax.vmap to sweep it."
            )
    smoothing = checks.scalar("smoothing", checks.non_negative("smoothing", smoothing))
    units = rows + count_terms(inputs, max(degree, 0))
    checks.memory(
        f"Interpolating {rows:,} rows with degree {degree}",
        4 * units**2 * float_type(data.numbers).itemsize,
        max_bytes,
        "Use fit_rbf, or fit on basis.radial, with fewer units than rows",
    )
    return _interpolate(data, width, smoothing, kernel=kernel, degree=degree)


@compiled("kernel", "degree")
def _interpolate(
    data: Data, width: Array | None, smoothing: Array, kernel: Kernel, degree: int
) -> tuple[Model, InterpolationInfo]:
    dtype = float_type(data.numbers)
    rows = data.rows(dtype)
    (x, y, weights), count = rows.tidied(), len(rows.targets)
    width = _natural_widths(x, weights, kernel) if width is None else width
    units = radial_at(x, width.reshape(1, -1) if width.size > 1 else width.squeeze(), kernel=kernel)
    basis: Basis = units
    side = jnp.ones((count, int(degree >= 0)), dtype)
    if degree > 0:
        terms = polynomial(x, degree, weights=weights, max_bytes=2**63)
        basis, side = concat(units, terms), jnp.hstack([side, evaluate(terms, x)])

    # The first of each set of equal rows stands for all, which keeps the system regular.
    first = _first_equal(jax.lax.stop_gradient(units.locations))
    repeats = nonzero(jnp.zeros(count, dtype).at[first].add(weights))
    origin = y[0] * (degree >= 0)
    means = (
        jnp.zeros_like(y).at[first].add(weights[:, None] * (y - origin[None])) / repeats[:, None]
    )
    (c, d), residual, correction = solve_saddle(
        evaluate(units, x),
        smoothing.astype(dtype) / repeats,
        side,
        first == jnp.arange(count),
        (means, jnp.zeros((side.shape[1], y.shape[1]), dtype)),
        degree >= profile(kernel).degree and x.value.shape[1] <= profile(kernel).most_inputs,
    )

    extent = nonzero(jnp.maximum(y.max(0), origin) - jnp.minimum(y.min(0), origin))
    # Centring can round distinct rows together, and a curve through their mean misses both.
    merged = jnp.hstack([part != part[first] for part in jax.tree.leaves(x)]).any(axis=1)
    merged = jnp.zeros(count, bool).at[first].max(merged)[first] & (smoothing == 0)
    missed = jnp.where(merged[:, None], y - origin[None] - means[first], 0)
    errors = jnp.vstack([residual, missed, _between_rows(basis, x, *correction)])
    error = (jnp.abs(errors) / extent[None]).max()
    valid = rows.valid & all_finite((units, smoothing)) & (smoothing >= 0)
    finite = all_finite((c, d, error))
    status = first_failure(
        (valid, Status.BAD_INPUT),
        (finite, Status.NOT_FINITE),
        (error <= (1e-3 if dtype == jnp.float32 else 1e-6), Status.INACCURATE),
        (degree < 1 or _fixes_terms(side, x, degree), Status.UNDETERMINED),
    )
    coef, intercept = nan_unless(valid & finite, (jnp.vstack([c, d[1:]]), origin + d[:1].sum(0)))
    scale, shape = rows.target_moments()[1], data.output_shape
    model = Model(basis, coef.reshape(-1, *shape), intercept.reshape(shape), scale.reshape(shape))
    return model, InterpolationInfo(status, error)


def _fixes_terms(side: Array, x: Inputs, degree: int) -> Array:
    """Whether the rank of `side` is the number of terms in the inputs that vary."""
    varying = scaler_and_varying(x)[1].sum()
    needed = jnp.array([math.comb(n + degree, degree) for n in range(x.value.shape[1] + 1)])
    span, _ = span_and_inverse(jax.lax.stop_gradient(side))
    return (span != 0).any(axis=0).sum() >= needed[varying]


def _between_rows(basis: Basis, x: Inputs, c: Array, d: Array) -> Array:
    """A network's values halfway between rows, where a tiny residual can hide a large error."""
    stride = -(-len(c) // _PROBES)
    probes = jax.tree.map(lambda part: (part / 2 + jnp.roll(part, 1, axis=0) / 2)[::stride], x)
    return matmul(evaluate(basis, probes), jnp.vstack([c, d[1:]])) + d[:1].sum(0)[None]


def _natural_widths(x: Inputs, weights: Array, kernel: Kernel) -> Array:
    scaler, gaps = fit_scaler(x, weights), profile(kernel).gaps
    if gaps is None:
        return scaler.scale
    z = scaler(x)
    q = squared_distances(z, z, jnp.zeros((1, 1), z.dtype), exact=True)
    q = jnp.where(q > 0, q, jnp.inf).min(axis=1)
    gap = jnp.average(jnp.sqrt(jnp.where(q < jnp.inf, q, 1)), weights=weights)
    return scaler.scale * gap * gaps


def _first_equal(z: Array) -> Array:
    """For each row, the index of the first row equal to it."""
    index = jnp.arange(len(z))

    # Splits the sets by one input at a time: one sort on every input would be slow to compile.
    def split(first: Array, column: Array) -> tuple[Array, None]:
        sets, values, order = jax.lax.sort((first, column, index), num_keys=2)
        starts = (sets != jnp.roll(sets, 1)) | (values != jnp.roll(values, 1))
        return first.at[order].set(order[jax.lax.cummax(jnp.where(starts, index, 0))]), None

    return jax.lax.scan(split, jnp.zeros_like(index), z.T)[0]
