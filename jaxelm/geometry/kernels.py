"""Radial kernels, each a function of `q`, the squared distance in widths.

The root of `q` has no derivative at a unit's centre, though the kernel may have several. So a
kernel that takes the root defines its own derivative in `q`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.core import checks
from jaxelm.core.closures import Closure, capture_elementwise
from jaxelm.linalg.products import nonzero, safe_sqrt

Kernel = str | Callable[[Array], Array]


class Profile(NamedTuple):
    """What the library knows of a kernel.

    Attributes:
        value: the kernel, as a function of `q`.
        underflows: whether it decays exponentially. `value` then takes a second argument, the least
            `q` of a row, and divides by the exponential there, so that ratios do not underflow.
        cusp: whether its slope in `q` is infinite at zero, which magnifies rounding there.
        degree: the least degree of polynomial that makes its interpolation matrix definite. It is
            −1 for the kernels that fall with distance.
        most_inputs: with more inputs than this, the matrix need not be definite.
        gaps: an interpolant's default width, as a multiple of the typical distance between
            neighbouring rows. It is `None` if the width has no effect.
    """

    value: Callable[..., Array]
    underflows: bool = False
    cusp: bool = False
    degree: int = -1
    most_inputs: float = math.inf
    gaps: int | None = 2


def _matern(order: int) -> Callable[..., Array]:
    """Matérn's kernel of smoothness `order / 2`."""
    shape = _matern_value if order > 1 else _matern_value.fun
    return lambda q, at=0.0: shape(order, order * q, jnp.sqrt(order * at))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _matern_value(order: int, square: Array, least_r: Array) -> Array:
    """`exp(least_r − r)` times 1, `1 + r` or `1 + r + r² / 3`, for order 1, 3 or 5."""
    r = safe_sqrt(square)
    return sum([r, square / 3][: order // 2], 1.0) * jnp.exp(least_r - r)


@_matern_value.defjvp
def _matern_value_jvp(order: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The slope in `r²` is a multiple of the kernel two orders lower, which is finite at zero."""
    rougher = (_matern_value if order > 3 else _matern_value.fun)(order - 2, *primals)
    return _matern_value(order, *primals), rougher * tangents[0] / (4 - 2 * order)


def _wendland_gap(q: Array) -> Array:
    return jnp.where(q >= 1, 0, 1 - safe_sqrt(q))


@jax.custom_jvp
def _wendland(q: Array) -> Array:
    return _wendland_gap(q) ** 4 * (5 - 4 * _wendland_gap(q))


_wendland.defjvps(lambda change, _, q: -10 * _wendland_gap(q) ** 3 * change)

# The signs are SciPy's, which make each kernel (conditionally) positive definite.
KERNELS: dict[str, Profile] = {
    "gaussian": Profile(lambda q, at=0.0: jnp.exp((at - q) / 2), underflows=True, gaps=1),
    "inverse_quadratic": Profile(lambda q: 1 / (1 + q)),
    "inverse_multiquadric": Profile(lambda q: 1 / jnp.sqrt(1 + q)),
    "multiquadric": Profile(lambda q: -jnp.sqrt(1 + q), degree=0),
    "linear": Profile(lambda q: -safe_sqrt(q), cusp=True, degree=0, gaps=None),
    "thin_plate_spline": Profile(lambda q: q * jnp.log(nonzero(q)) / 2, degree=1, gaps=None),
    "cubic": Profile(lambda q: q * safe_sqrt(q), degree=1, gaps=None),
    "quintic": Profile(lambda q: -q * q * safe_sqrt(q), degree=2, gaps=None),
    "matern12": Profile(_matern(1), underflows=True, cusp=True),
    "matern32": Profile(_matern(3), underflows=True),
    "matern52": Profile(_matern(5), underflows=True),
    "wendland": Profile(_wendland, most_inputs=3, gaps=8),
}


def profile(kernel: Kernel) -> Profile:
    """The properties of a kernel. A caller's function takes the distance, not its square."""
    if isinstance(kernel, str):
        return KERNELS[kernel]
    pytree = kernel if isinstance(kernel, Closure) else jax.tree_util.Partial(kernel)
    return Profile(lambda q: kernel(safe_sqrt(q)) + _at_center(pytree, q), cusp=True, most_inputs=0)


@jax.custom_jvp
def _at_center(kernel: Callable[[Array], Array], q: Array) -> Array:
    """Zero, with the derivatives that the kernel's Taylor series gives it where `q` is zero."""
    # Made from both arguments, so that `vmap` batches it whenever it batches its derivative.
    return jnp.minimum(q, 0) * kernel(jnp.ones((1, 1), q.dtype))[0, 0].astype(q.dtype)


@_at_center.defjvp
def _at_center_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    def second_derivative(f: Any) -> Any:
        return jax.jacfwd(jax.jacfwd(f))

    kernel, q = primals
    curvature = second_derivative(lambda r: kernel(r[None, None])[0, 0])
    terms = (f(jnp.zeros((), q.dtype)) for f in (curvature, second_derivative(curvature)))
    second, fourth = (jnp.where(jnp.isfinite(term), term, 0) for term in terms)
    return _at_center(kernel, q), jnp.where(q == 0, second / 2 + fourth / 12 * q, 0) * tangents[1]


def apply_kernel(kernel: Kernel, q: Array, normalize: bool = False) -> Array:
    """The kernel's values, or their shares of each row's sum. A row out of reach gets zeros."""
    properties = profile(kernel)
    if normalize or kernel != "gaussian":
        # Rounding can leave `q` just below zero, where roots fail. A maximum would cut the slope.
        q = q - lax.stop_gradient(jnp.minimum(q, 0))
    if not normalize:
        return properties.value(q)
    nearest = [lax.stop_gradient(q).min(axis=1, keepdims=True)] if properties.underflows else []
    values = properties.value(q, *nearest)
    return values / nonzero(values.sum(axis=1, keepdims=True))


def check_kernel(kernel: Kernel) -> Kernel:
    """`kernel`, which must be a known name or a callable."""
    if callable(kernel):
        return capture_elementwise(kernel)
    return checks.choice("kernel", kernel, KERNELS)
