"""Radial profiles, each a function of `q`, the squared distance in widths."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.core import checks
from jaxelm.linalg.products import nonzero, safe_sqrt

Kernel = str | Callable[[Array], Array]


def _log(q: Array) -> Array:
    """The logarithm. XLA's own is not vectorised in float64, so this sums a series there."""
    if q.dtype != jnp.float64:
        return jnp.log(q)
    mantissa, exponent = jnp.frexp(q)
    s = (mantissa - 0.5**0.5) / (mantissa + 0.5**0.5)
    half = functools.reduce(lambda total, odd: total * (s * s) + 1 / odd, range(21, 0, -2), 0 * s)
    return 2 * s * half + (exponent.astype(q.dtype) - 0.5) * math.log(2)


def _matern32(q: Array) -> Array:
    r = safe_sqrt(3 * q)
    return (1 + r) * jnp.exp(-r)


def _matern52(q: Array) -> Array:
    r = safe_sqrt(5 * q)
    return (1 + r + r * r / 3) * jnp.exp(-r)


def _wendland(q: Array) -> Array:
    r = jnp.minimum(safe_sqrt(q), 1)
    return (1 - r) ** 4 * (4 * r + 1)


# The signs are SciPy's, which make each kernel (conditionally) positive definite.
KERNELS: dict[str, Callable[[Array], Array]] = {
    "gaussian": lambda q: jnp.exp(-q / 2),
    "inverse_quadratic": lambda q: 1 / (1 + q),
    "inverse_multiquadric": lambda q: 1 / jnp.sqrt(1 + q),
    "multiquadric": lambda q: -jnp.sqrt(1 + q),
    "linear": lambda q: -safe_sqrt(q),
    "thin_plate_spline": lambda q: q * _log(nonzero(q)) / 2,
    "cubic": lambda q: q * safe_sqrt(q),
    "quintic": lambda q: -q * q * safe_sqrt(q),
    "matern12": lambda q: jnp.exp(-safe_sqrt(q)),
    "matern32": _matern32,
    "matern52": _matern52,
    "wendland": _wendland,
}

# These underflow a few widths out, so they are normalised from their logarithms.
_LOGARITHMS: dict[str, Callable[[Array], Array]] = {
    "gaussian": lambda q: -q / 2,
    "matern12": lambda q: -safe_sqrt(q),
    "matern32": lambda q: jnp.log1p(safe_sqrt(3 * q)) - safe_sqrt(3 * q),
    "matern52": lambda q: jnp.log1p(safe_sqrt(5 * q) + 5 * q / 3) - safe_sqrt(5 * q),
}

# These have a finite slope in q at zero, so they do not magnify rounding in a small distance.
SMOOTH_IN_Q = frozenset(KERNELS) - {"linear", "matern12"}


def apply_kernel(kernel: Kernel, q: Array) -> Array:
    """The kernel's value. The caller's own kernel takes the distance in widths, not its square."""
    if kernel != "gaussian":
        q = jnp.maximum(q, 0)  # Rounding can leave it just below zero, where roots fail.
    return KERNELS[kernel](q) if isinstance(kernel, str) else kernel(safe_sqrt(q))


def normalized_kernel(kernel: Kernel, q: Array) -> Array:
    """The kernel's values over their sum in each row; zeros in a row that no unit reaches."""
    if isinstance(kernel, str) and kernel in _LOGARITHMS:
        return jax.nn.softmax(_LOGARITHMS[kernel](jnp.maximum(q, 0)), axis=1)
    values = apply_kernel(kernel, q)
    return values / nonzero(values.sum(axis=1, keepdims=True))


def check_kernel(kernel: Kernel) -> Kernel:
    """`kernel`, which must be a known name or a callable."""
    return kernel if callable(kernel) else checks.choice("kernel", kernel, KERNELS)
