"""Two small problems with known answers. Both can be drawn under `jit` and `vmap`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxelm.core import checks
from jaxelm.core.trees import all_non_negative, float_type, nan_unless
from jaxelm.core.typing import Numbers
from jaxelm.runtime.stages import compiled

__all__ = ["Split", "curve", "noisy_curve", "noisy_rule", "rule_and_exceptions"]


class Split(NamedTuple):
    """Noisy training rows, and a tenth as many test rows without noise. Each is `(rows,)`."""

    x: Array
    y: Array
    x_test: Array
    y_test: Array


def curve(x: Numbers) -> Array:
    """Evaluates the test curve `exp(x)·cos(2π·sin(πx))`.

    Args:
        x: numbers of any shape. The curve is meant for the range 0 to 1.

    Returns:
        The curve's values, in the shape of `x`.

    Example:
        >>> print(np.round(je.datasets.curve([0.0, 1.0]), 2))
        [1.   2.72]
    """
    return _curve(_as_floats(x))


def rule_and_exceptions(x: Numbers) -> tuple[Array, Array]:
    """Evaluates the test rule `2x − 0.5`, and its exceptions.

    The exceptions are two Gaussian bumps: of height 1 and width 0.03 at 0.25, and of height −0.8
    and width 0.02 at 0.7.

    Args:
        x: numbers of any shape. The functions are meant for the range 0 to 1.

    Returns:
        `(rule, exceptions)`, each in the shape of `x`.

    Example:
        >>> rule, exceptions = je.datasets.rule_and_exceptions([0.25, 0.7])
        >>> print(np.array([rule, exceptions]).round(2))
        [[ 0.   0.9]
         [ 1.  -0.8]]
    """
    return _rule_and_exceptions(_as_floats(x))


def noisy_curve(key: Array, rows: int = 100, *, noise: ArrayLike = 0.5) -> Split:
    """Draws a noisy sample of `curve`, with `x` uniform from 0 to 1.

    Args:
        key: a JAX random key.
        rows: the number of training rows. The test set has `ceil(rows / 10)`.
        noise: uniform noise between `−noise` and `noise` is added to the training targets.
            It may be traced.

    Returns:
        A `Split`, which unpacks as `x, y, x_test, y_test`. The test targets have no noise.

    Example:
        >>> x, y, x_test, y_test = je.datasets.noisy_curve(jax.random.key(0), 20)
        >>> y.shape, y_test.shape
        ((20,), (2,))
    """
    return _sample(_curve, key, rows, noise)


def noisy_rule(key: Array, rows: int = 400, *, noise: ArrayLike = 0.1) -> Split:
    """Draws a noisy sample of the sum of `rule_and_exceptions`, with `x` uniform from 0 to 1.

    Args:
        key: a JAX random key.
        rows: the number of training rows. The test set has `ceil(rows / 10)`.
        noise: uniform noise between `−noise` and `noise` is added to the training targets.
            It may be traced.

    Returns:
        A `Split`, which unpacks as `x, y, x_test, y_test`. The test targets have no noise.

    Example:
        >>> x, y, x_test, y_test = je.datasets.noisy_rule(jax.random.key(0), 20)
        >>> y.shape, y_test.shape
        ((20,), (2,))
    """
    return _sample(_rule_plus_exceptions, key, rows, noise)


def _as_floats(x: Numbers) -> Any:
    array = checks.finite("x", x)
    return array.astype(float_type(array))


@compiled()
def _curve(x: Array) -> Array:
    return jnp.exp(x) * jnp.cos(2 * jnp.pi * jnp.sin(jnp.pi * x))


@compiled()
def _rule_and_exceptions(x: Array) -> tuple[Array, Array]:
    def bump(center: float, width: float) -> Array:
        return jnp.exp(-jnp.square((x - center) / width) / 2)

    return 2 * x - 0.5, bump(0.25, 0.03) - 0.8 * bump(0.7, 0.02)


def _rule_plus_exceptions(x: Array) -> Array:
    return jnp.add(*_rule_and_exceptions(x))


def _sample(truth: Callable[[Array], Array], key: Array, rows: int, noise: Any) -> Split:
    noise = checks.non_negative_number("noise", noise)
    return _draw(checks.random_key(key), noise, truth=truth, rows=checks.size("rows", rows))


@compiled("truth", "rows")
def _draw(key: Array, noise: Array, truth: Callable[[Array], Array], rows: int) -> Split:
    draws = jax.random.uniform(key, (2 * rows + math.ceil(rows / 10),))
    x, errors, x_test = jnp.split(draws, [rows, 2 * rows])
    noise = nan_unless(all_non_negative(noise), noise.astype(x.dtype))
    return Split(x, truth(x) + noise * (2 * errors - 1), x_test, truth(x_test))
