"""Interpolation and kernel ridge: a radial unit on every row."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxelm.basis.polynomials import count_terms
from jaxelm.core import checks
from jaxelm.core.data import Data, Rows, as_data
from jaxelm.core.status import Outcome, Status, first_failure
from jaxelm.core.trees import all_finite, float_type, nan_unless, record
from jaxelm.geometry.kernels import Kernel, check_kernel, profile
from jaxelm.geometry.repeats import first_equal
from jaxelm.geometry.scaling import Scaler, scaler_and_varying
from jaxelm.linalg.products import nonzero
from jaxelm.model import Model
from jaxelm.models.interpolation.patches import solve_patches
from jaxelm.models.interpolation.system import Interpolant, Spline, solve_system
from jaxelm.models.interpolation.widths import default_widths
from jaxelm.runtime.stages import compiled
from jaxelm.table.naming import by_name

# At this size the dense system still takes under 1 GiB. Twice the size takes eight times as long.
_MOST_DENSE_ROWS = 5000
# For each number of inputs, a patch about as accurate as SciPy's with 50 neighbours, by trial.
_NEIGHBORS = {1: 64, 2: 100, 3: 64}
# With fewer, a cell's reach could hardly hold a site.
_LEAST_NEIGHBORS = 8


@record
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
    x: ArrayLike,
    y: ArrayLike,
    *,
    kernel: Kernel = "thin_plate_spline",
    width: ArrayLike | None = None,
    degree: int | None = None,
    smoothing: ArrayLike = 0.0,
    weights: ArrayLike | None = None,
    neighbors: int | None = None,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, InterpolationInfo]:
    """Fits a smooth surface through scattered data or, with smoothing, near it.

    The surface is a radial unit on every site (row of `x`) plus a polynomial. It solves
    `(K + smoothing·I)·c + P·d = y` with `Pᵀc = 0`, where `K` holds the kernel between the sites
    and `P` their polynomial terms. A repeated site is met at its mean target.

    For many sites, it solves that system on small overlapping patches, and blends them by a
    partition of unity. The blend still meets every site, and its gradient is continuous. The
    patches are laid out on the host, so `x` and `weights` must not be traced then. `y`, `width`
    and `smoothing` may always be.

    Args:
        x: the sites, of shape `(rows, inputs)` or `(rows,)`.
        y: the targets, of shape `(rows,)` or `(rows, outputs)`.
        kernel: a name or a function, as in `basis.radial_at`.
        width: one number, or one per input (not per unit, as in `basis.radial_at`), in the units
            of `x`. SciPy's `epsilon` is `1 / width`, or `1 / (√2·width)` for the Gaussian. `None`
            takes each input's standard deviation, or the largest of them for all inputs if that
            predicts left-out sites better; times the typical gap between sites, if the kernel has
            a scale.
        degree: the degree of the polynomial; −1 for none, which with smoothing is kernel ridge.
            `None` takes the least that the kernel needs, and at least a constant.
        smoothing: zero or more. At zero the surface passes through the data.
        weights: `(rows,)`. A row's smoothing is divided by its weight, as if it were repeated.
            A row of weight zero is left out.
        neighbors: about how many sites each patch holds, for one to three inputs. As many as there
            are rows gives the dense system, whose time grows as `rows³`. `None` takes patches for
            more than 5,000 rows wherever they are possible.
        max_bytes: a system is refused if it would need more memory than this.

    Returns:
        `(model, info)`. Check `info.ok`, which covers every patch. If the status is `INACCURATE`,
        smooth, narrow the width or use float64. It is `UNDETERMINED` if the sites do not fix the
        polynomial, as when they lie on one slanted line in a plane: lower the degree.

    Example:
        >>> x = np.linspace(0, 3, 30)
        >>> model, info = je.interpolate(x, np.sin(x))
        >>> print(info.ok, f"{je.predict(model, [1.0])[0]:.3f}")
        True 0.841
    """
    data, kernel = as_data(x, y, weights), check_kernel(kernel)
    count, inputs = data.x.value.shape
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
    smoothing = checks.non_negative_number("smoothing", smoothing)
    can_be_local = inputs <= 3 and not checks.is_traced((data.x, data.weights))
    if neighbors is None:
        neighbors = _NEIGHBORS[inputs] if can_be_local and count > _MOST_DENSE_ROWS else count
    else:
        neighbors = min(checks.size("neighbors", neighbors, least=_LEAST_NEIGHBORS), count)
    if neighbors < count and not can_be_local:
        raise ValueError(
            f"neighbors is {neighbors}, for x of shape {(count, inputs)}; local systems need at "
            "most three inputs, and x and weights that are not traced. Close over them as NumPy "
            "arrays, or leave neighbors out."
        )
    dtype = float_type(data.numbers)
    checks.memory(
        f"Interpolating {neighbors:,} rows at once with degree {degree}",
        4 * (neighbors + count_terms(inputs, max(degree, 0))) ** 2 * dtype.itemsize,
        max_bytes,
        "Use local systems (few neighbors, with untraced sites in up to three inputs), or fit_rbf",
    )

    # Weights that are constants of a program would take XLA seconds to fold.
    if weights is None:
        data = replace(data, weights=np.ones(count, dtype))  # type: ignore[arg-type]
    rows, scaler, varies = _merge_repeats(data)
    spline = Spline(width, smoothing.astype(dtype), kernel, degree)
    width = default_widths(rows, scaler, varies, spline) if width is None else width.squeeze()
    spline = replace(spline, width=width.astype(dtype))
    if neighbors < count:
        return _judge(data, solve_patches(data, rows, spline, neighbors), spline, varies)
    return _judge(data, solve_system(rows, spline), spline, varies)


@compiled()
def _merge_repeats(data: Data) -> tuple[Rows, Scaler, Array]:
    """The rows with distinct sites, their scaler, and which inputs vary.

    The first of each set of equal sites takes their total weight and mean target, which keeps the
    system regular. The others stay, with no weight.
    """
    x, y, weights = data.rows(float_type(data.numbers)).tidied()
    keys = jnp.column_stack([*jax.tree.leaves(x), weights > 0])
    first = first_equal(jax.lax.stop_gradient(keys))
    totals = jnp.zeros_like(weights).at[first].add(weights)
    means = y.at[first].add((weights / nonzero(totals[first]))[:, None] * (y - y[first]))
    return Rows(x, means, totals), *scaler_and_varying(x, weights)


@compiled()
def _judge(
    data: Data, fit: Interpolant, spline: Spline, varies: Array
) -> tuple[Model, InterpolationInfo]:
    """The model in the form of the caller's targets, and its status."""
    model, degree, rows = fit.model, spline.degree, data.rows(fit.error.dtype)
    y = rows.tidied().targets
    # Without a constant term, the model has to span the distance from zero too.
    extent = jnp.ptp(jnp.vstack([y, y[:1] * (degree >= 0)]), axis=0)
    error = (fit.error / nonzero(extent)).max()
    valid = rows.valid & all_finite((jnp.log(spline.width), jnp.sqrt(spline.smoothing)))
    finite = all_finite((model, error))
    # The sites should determine every term in the inputs that vary.
    terms = jnp.array([count_terms(n, max(degree, 0)) for n in range(len(varies) + 1)])
    status = first_failure(
        (valid, Status.BAD_INPUT),
        (finite, Status.NOT_FINITE),
        (error <= (1e-3 if y.dtype == jnp.float32 else 1e-6), Status.INACCURATE),
        (degree < 1 or fit.rank > terms[varies.sum()], Status.UNDETERMINED),
    )
    coef, intercept = nan_unless(valid & finite, (model.coef, model.intercept))
    scale, shape = rows.target_moments()[1], data.output_shape
    readout = coef.reshape(-1, *shape), intercept.reshape(shape), scale.reshape(shape)
    return Model(model.basis, *readout), InterpolationInfo(status, error)
