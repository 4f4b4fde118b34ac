"""Two small problems with known answers. Both can be drawn under `jit` and `vmap`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.core import checks
from jaxelm.core.trees import float_type, nan_unless
from jaxelm.runtime.stages import compiled

__all__ = ["Split", "curve", "noisy_curve", "noisy_rule", "rule_and_exceptions"]


class Split(NamedTuple):
    """Noisy training rows, and a tenth as many test rows without noise. Each is `(rows,)`."""

    x: Array
    y: Array
    x_test: Array
    y_test: Array


def curve(x: Any) -> Array:
    """The test curve, `exp(x)·cos(2π·sin(πx))`, elementwise."""
    return _curve(checks.to_float(checks.finite("x", x)))


def rule_and_exceptions(x: Any) -> tuple[Array, Array]:
    """The rule `2x − 0.5` and its exceptions, elementwise.

    The exceptions are two Gaussian bumps: of height 1 and width 0.03 at 0.25, and of height −0.8
    and width 0.02 at 0.7.
    """
    return _rule_and_exceptions(checks.to_float(checks.finite("x", x)))


def noisy_curve(key: Array, rows: int = 100, *, noise: Any = 0.5) -> Split:
    """A sample of `curve` at `x ~ U(0, 1)`.

    Args:
        key: a JAX random key.
        rows: the number of training rows. The test set has `ceil(rows / 10)`.
        noise: training targets get `U(−noise, noise)` added. It is traced.
    """
    return _sample(_curve, key, rows, noise)


def noisy_rule(key: Array, rows: int = 400, *, noise: Any = 0.1) -> Split:
    """A sample of the sum of `rule_and_exceptions`, drawn as in `noisy_curve`."""
    return _sample(_rule_plus_exceptions, key, rows, noise)


@compiled()
def _curve(x: Array) -> Array:
    x = x.astype(float_type(x))
    return jnp.exp(x) * jnp.cos(2 * jnp.pi * jnp.sin(jnp.pi * x))


@compiled()
def _rule_and_exceptions(x: Array) -> tuple[Array, Array]:
    x = x.astype(float_type(x))

    def bump(center: float, width: float) -> Array:
        return jnp.exp(-jnp.square((x - center) / width) / 2)

    return 2 * x - 0.5, bump(0.25, 0.03) - 0.8 * bump(0.7, 0.02)


def _rule_plus_exceptions(x: Array) -> Array:
    return jnp.add(*_rule_and_exceptions(x))


def _sample(truth: Callable[[Array], Array], key: Array, rows: int, noise: Any) -> Split:
    noise = checks.scalar("noise", checks.non_negative("noise", noise))
    return _draw(checks.random_key(key), noise, truth=truth, rows=checks.size("rows", rows))


@compiled("truth", "rows")
def _draw(key: Array, noise: Array, truth: Callable[[Array], Array], rows: int) -> Split:
    draws = jax.random.uniform(key, (2 * rows + math.ceil(rows / 10),))
    x, errors, x_test = jnp.split(draws, [rows, 2 * rows])
    noise = nan_unless((noise >= 0) & (noise < jnp.inf), noise.astype(x.dtype))
    return Split(x, truth(x) + noise * (2 * errors - 1), x_test, truth(x_test))
