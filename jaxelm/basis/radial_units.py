"""Radial units: features that depend on the distance to a centre."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxelm.basis.base import STATIC, ScaledBasis
from jaxelm.core import checks
from jaxelm.core.closures import register_with_closures
from jaxelm.core.data import Inputs, as_inputs, as_weights
from jaxelm.core.trees import all_finite, cast, float_type, nan_unless
from jaxelm.core.typing import Numbers, Table
from jaxelm.geometry.clustering import find_centers, isotropic_scaler, nearest, rescaled
from jaxelm.geometry.distances import gaussian_sums, squared_distances
from jaxelm.geometry.kernels import Kernel, apply_kernel, check_kernel, profile
from jaxelm.geometry.scaling import Scaler, fit_scaler, row_shares
from jaxelm.geometry.warping import fit_warp
from jaxelm.linalg.products import nonzero
from jaxelm.runtime.chunks import chunk_rows, map_chunks
from jaxelm.runtime.padding import pad_rows
from jaxelm.runtime.stages import compiled, staged
from jaxelm.table.naming import by_name

# The default width is this many times the distance to the next centre, so that neighbouring units
# overlap and their sum is smooth. It is a rule of thumb.
_OVERLAP = 1.5


@register_with_closures
@dataclass(frozen=True)
class Radial(ScaledBasis):
    """`kernel(‖(x − center) / width‖)` for each unit.

    Attributes:
        locations: `(units, inputs)` centres in standardised coordinates.
        log_widths: logarithms of the widths in those coordinates, `(units or 1, inputs or 1)`.
        kernel: the kernel's name, or a function of the distance.
        normalize: whether each row of features is divided by its sum.
    """

    locations: Array
    log_widths: Array
    kernel: Kernel = field(default="gaussian", metadata=STATIC)
    normalize: bool = field(default=False, metadata=STATIC)

    @property
    def centers(self) -> Array:
        """`(units, inputs)` centres in the caller's units."""
        return self.scaler.invert(self.locations)

    @property
    def widths(self) -> Array:
        """`(units, inputs)` widths in the caller's units, repeated where they are shared."""
        widths = jnp.broadcast_to(jnp.exp(self.log_widths), self.locations.shape)
        # A warp has a slope of its own at each centre.
        return jax.jvp(self.scaler.invert, (self.locations,), (widths,))[1]

    def expand(self, z: Array) -> Array:
        q = squared_distances(z, self.locations, self.log_widths, exact=profile(self.kernel).cusp)
        return apply_kernel(self.kernel, q, self.normalize)

    @property
    def separable(self) -> bool:
        # A subclass may have other features.
        return not self.normalize and type(self).expand is Radial.expand

    def take(self, units: Array) -> Self:
        log_widths = self.log_widths[units] if len(self.log_widths) > 1 else self.log_widths
        return replace(self, locations=self.locations[units], log_widths=log_widths)

    def weighted_sum(self, x: Inputs, coef: Array) -> Array:
        if self.kernel != "gaussian" or not self.separable:
            return super().weighted_sum(x, coef)
        return gaussian_sums(self.scaler(x), self.locations, self.log_widths, coef)

    def parameters(self) -> dict[str, Any]:
        return {"centers": self.locations, "widths": self.log_widths}

    def with_parameters(self, parameters: dict[str, Any]) -> Self:
        return replace(self, locations=parameters["centers"], log_widths=parameters["widths"])


@by_name
def radial(
    key: Array,
    x: Table,
    units: int,
    *,
    kernel: Kernel = "gaussian",
    width: ArrayLike | None = None,
    width_per: str = "unit",
    normalize: bool = False,
    standardize: bool = True,
    warp: bool = False,
    weights: Numbers | None = None,
    max_bytes: int = checks.MAX_BYTES,
) -> Radial:
    """Makes radial units, centred by k-means on the standardised inputs.

    Args:
        key: a JAX random key.
        x: `(rows, inputs)` or `(rows,)`.
        units: the number of units.
        kernel: a name or a function of the distance, as in `radial_at`.
        width: one positive number, in standard deviations of the inputs. It may be traced.
            `None` takes each width from the gaps between centres and rows.
        width_per: what has a width of its own to train: the whole `"network"`, each `"unit"`,
            or each `"input"` of each unit.
        normalize: divide each row of features by its sum.
        standardize: `False` clusters the inputs as they are, and takes `width` in their units.
        warp: shorten the long tails of inputs by a monotone map, and then standardise them.
        weights: `(rows,)` weights for the statistics and the clustering.
        max_bytes: a basis is refused if fitting it would need more memory than this.

    Returns:
        A basis whose `centers` and `widths` are `(units, inputs)`, in the units of `x`.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> je.basis.radial(jax.random.key(0), x, 3).centers.shape
        (3, 1)
    """
    inputs, units = as_inputs(x), checks.size("units", units)
    needed = 4 * units * min(units, len(inputs.value)) * float_type(inputs).itemsize
    checks.memory(f"Fitting {units:,} radial units", needed, max_bytes, "Use fewer units")
    return _on_clusters(
        checks.random_key(key),
        *pad_rows(inputs, as_weights(weights, len(inputs.value))),
        None if width is None else checks.positive_number("width", width),
        units=units,
        kernel=check_kernel(kernel),
        width_per=checks.choice("width_per", width_per, ("network", "unit", "input")),
        normalize=checks.flag("normalize", normalize),
        standardize=checks.flag("standardize", standardize),
        warp=checks.flag("warp", warp),
    )


def radial_at(
    centers: Table, width: Numbers, *, kernel: Kernel = "gaussian", normalize: bool = False
) -> Radial:
    """Makes radial units with the centres and widths that you give, in the units of the inputs.

    With `r = ‖(x − center) / width‖`, the `"gaussian"` kernel is `exp(−r² / 2)`. SciPy's
    `"inverse_quadratic"`, `"inverse_multiquadric"`, `"multiquadric"`, `"linear"`,
    `"thin_plate_spline"`, `"cubic"` and `"quintic"` keep its signs, with `epsilon = 1 / width`.
    `"matern12"`, `"matern32"` and `"matern52"` are Matérn's, and `"wendland"` is zero from `r = 1`.

    Args:
        centers: `(units, inputs)`, or `(units,)` for one input.
        width: positive; one number, `(units,)`, `(1, inputs)` or `(units, inputs)`. So a vector
            is one for each unit, unlike in `interpolate`. Training keeps shared widths shared.
        kernel: one of the names above, or an elementwise function of `r`.
        normalize: divide each row of features by its sum.

    Returns:
        A basis whose `centers` and `widths` are `(units, inputs)`.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> basis = je.basis.radial_at([-1.0, 0.0, 1.0], 1.0)
        >>> print(np.round(je.features(basis, x)[0], 2))
        [1.   0.61 0.14]
    """
    points, widths = as_inputs(centers, "centers"), checks.positive("width", width)
    units, inputs = points.value.shape
    if widths.shape not in ((), (units,), (units, 1), (1, inputs), (units, inputs)):
        raise ValueError(
            f"width has shape {widths.shape}; expected one number, ({units},) for one per unit, "
            f"(1, {inputs}) for one per input, or ({units}, {inputs})."
        )
    kernel, normalize = check_kernel(kernel), checks.flag("normalize", normalize)
    return _at_centers(points, widths, kernel=kernel, normalize=normalize)


@staged("units", "kernel", "width_per", "normalize", "standardize", "warp")
def _on_clusters(
    key: Array,
    x: Inputs,
    weights: Array | None,
    width: Array | None,
    units: int,
    kernel: Kernel,
    width_per: str,
    normalize: bool,
    standardize: bool,
    warp: bool,
) -> Radial:
    scaler, z, shares, width = _standardise(x, weights, width, standardize, warp)
    centers = find_centers(key, z, shares, units)
    return _with_widths(scaler, z, shares, centers, width, kernel, width_per, normalize)


@compiled("standardize", "warp")
def _standardise(x: Inputs, weights: Any, width: Any, standardize: bool, warp: bool) -> Any:
    """The scaler, the scaled rows, their shares of the weight, and `width` in scaled units."""
    x, width = cast((x, width), float_type(x))
    shares = row_shares(x, weights)
    if warp:
        scaler: Scaler = fit_warp(x, shares)
    else:
        scaler = fit_scaler(x, weights) if standardize else isotropic_scaler(x, weights)
        width = width if width is None or standardize else width / scaler.scale[0]
    return scaler, jnp.where(shares[:, None] > 0, scaler(x), 0), shares, width


@compiled("kernel", "width_per", "normalize")
def _with_widths(
    scaler: Scaler,
    z: Array,
    shares: Array,
    centers: Array,
    width: Array | None,
    kernel: Kernel,
    width_per: str,
    normalize: bool,
) -> Radial:
    if width is None:
        log_widths = _default_log_widths(z, shares, centers)
    else:
        log_widths = jnp.full((len(centers), 1), jnp.log(width))
    if width_per == "network":
        log_widths = log_widths.mean(keepdims=True)
    elif width_per == "input":
        log_widths = jnp.broadcast_to(log_widths, centers.shape)
    return _nan_unless_finite(Radial(scaler, centers, log_widths, kernel, normalize))


def _default_log_widths(z: Array, shares: Array, centers: Array) -> Array:
    """Widths from two distances: to the next centre, and from a typical row to its own centre.

    The first is the larger with few inputs, and the second with many. Their squares are added.
    """

    def to_next_center(some: Array) -> Array:
        q = squared_distances(some, centers, jnp.zeros((1, 1), z.dtype), exact=True)
        q = jnp.where(q > jnp.finfo(z.dtype).eps, q, jnp.inf).min(axis=1)
        return jnp.where(q < jnp.inf, q, 0)

    labels = nearest(*lax.stop_gradient((z, centers)))
    to_rows = (shares[:, None] * jnp.square(z - centers[labels])).sum()
    squares = map_chunks(to_next_center, centers, chunk_rows(len(centers))) + to_rows
    return jnp.log(_OVERLAP**2 * nonzero(squares))[:, None] / 2


@compiled("kernel", "normalize")
def _at_centers(centers: Inputs, width: Array, kernel: Kernel, normalize: bool) -> Radial:
    centers, width = cast((centers, width), float_type(centers))
    width = width if width.ndim == 2 else width.reshape(-1, 1)
    # Inputs are measured from the centres' mean, in units of the widths' geometric mean. That
    # keeps their detail in float32, and lets one learning rate suit them all.
    typical = width[0] * jnp.exp(jnp.log(width / width[:1]).mean(axis=0))
    scaler = rescaled(lax.stop_gradient(fit_scaler(centers)), typical)
    log_widths = jnp.log(jnp.where(width > 0, width, jnp.nan) / typical[None])
    return _nan_unless_finite(Radial(scaler, scaler(centers), log_widths, kernel, normalize))


def _nan_unless_finite(basis: Radial) -> Radial:
    return nan_unless(all_finite(basis), basis)
