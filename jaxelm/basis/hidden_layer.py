"""The hidden layer of an extreme learning machine."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxelm.basis.base import STATIC, ScaledBasis
from jaxelm.core import checks
from jaxelm.core.closures import capture_elementwise, register_with_closures
from jaxelm.core.data import as_inputs, as_weights
from jaxelm.core.trees import float_type, nan_unless
from jaxelm.core.typing import Numbers
from jaxelm.geometry.scaling import identity_scaler, scaler_and_varying
from jaxelm.linalg.products import matmul, nonzero, safe_sqrt
from jaxelm.runtime.stages import compiled
from jaxelm.table.naming import by_name

Activation = str | Callable[[Array], Array]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "sin": jnp.sin,
    "sine": jnp.sin,
    "tanh": jnp.tanh,
}

# The next three constants are rules of thumb, which `benchmarks/accuracy.py` puts to the test.
# The spread of the weights' logarithms: a few inputs lead each neuron, as they lead most targets.
_EMPHASIS = 1.5
# The typical length of a neuron's weights, and how far from the mean it may bend.
_SLOPE, _REACH = 1.3, 1.7
# By XLA's memory analysis, a draw peaks at 9 to 15 times the size of its result.
ARRAYS_HELD = 16


@register_with_closures
@dataclass(frozen=True)
class Neurons(ScaledBasis):
    """`activation(z @ w + b)` of the standardised inputs `z`. Training leaves it as drawn."""

    w: Array
    b: Array
    activation: Activation = field(metadata=STATIC)

    def expand(self, z: Array) -> Array:
        named = isinstance(self.activation, str)
        activate: Any = ACTIVATIONS[str(self.activation)] if named else self.activation
        # The solver reads one unit per row, and XLA transposes more slowly than it multiplies.
        return activate(matmul(self.w.T, z.T) + self.b[:, None]).T

    @property
    def separable(self) -> bool:
        return type(self).expand is Neurons.expand

    def take(self, units: Array) -> Self:
        return replace(self, w=self.w[:, units], b=self.b[units])


@by_name
def random(
    key: Array,
    x: Numbers,
    units: int,
    *,
    activation: Activation = "tanh",
    scale: ArrayLike = 1.0,
    standardize: bool = True,
    weights: Numbers | None = None,
    max_bytes: int = checks.MAX_BYTES,
) -> Neurons:
    """Draws random neurons that suit the inputs' ranges.

    A neuron is `activation(z @ w + b)`, for the standardised inputs `z`. However many inputs there
    are, its weights have a length between 0.5 and 3.5 and lean on a few of them, and it bends
    within 1.7 standard deviations of the mean. `adapted` also looks at the targets, and `neurons`
    takes weights of your own.

    Args:
        key: a JAX random key.
        x: the raw inputs, of shape `(rows, inputs)` or `(rows,)`. The basis records their means and
            standard deviations.
        units: the number of neurons.
        activation: `"tanh"`, `"relu"`, `"sigmoid"`, `"sine"`, or an elementwise function.
        scale: multiplies every weight and bias. Larger gives sharper features. It may be traced.
        standardize: `False` leaves the inputs as they are.
        weights: the rows' weights in those statistics, of shape `(rows,)`.
        max_bytes: a draw that needs more memory than this is refused.

    Returns:
        A basis with the weights `w`, of shape `(inputs, units)`, and the biases `b`, of shape
        `(units,)`.

    Example:
        >>> x = np.linspace(0, 1, 20, dtype=np.float32)
        >>> je.features(je.basis.random(jax.random.key(0), x, 16), x).shape
        (20, 16)
    """
    key, inputs, units = checks.random_key(key), as_inputs(x), checks.size("units", units)
    rows, count = inputs.value.shape
    scale = checks.non_negative_number("scale", scale)
    activation, standardize = _check_activation(activation), checks.flag("standardize", standardize)
    needed = ARRAYS_HELD * units * (count + 1) * float_type(inputs).itemsize
    checks.memory(f"Drawing {units:,} neurons", needed, max_bytes, "Use fewer units")
    scaler, varying = scaler_and_varying(inputs, as_weights(weights, rows), standardize)
    w, b = _draw(key, varying, scale, units, float_type(inputs))
    return Neurons(scaler, w, b, activation)


def neurons(w: Numbers, b: Numbers, *, activation: Activation) -> Neurons:
    """Makes the neurons `activation(x @ w + b)` from weights of your own, on unscaled inputs.

    Args:
        w: the weights, of shape `(inputs, units)`, or `(units,)` for one input.
        b: the biases, of shape `(units,)`.
        activation: `"tanh"`, `"relu"`, `"sigmoid"`, `"sine"`, or an elementwise function.

    Returns:
        A basis of `units` features, of the same kind as `random`'s.

    Example:
        >>> basis = je.basis.neurons([1.0, -1.0], [0.0, 0.0], activation="relu")
        >>> print(je.features(basis, [3.0]))
        [[3. 0.]]
    """
    w, b = checks.finite("w", w), checks.finite("b", b)
    dtype = float_type(w, b)
    if w.ndim not in (1, 2) or b.shape != w.shape[-1:] or w.size == 0:
        raise ValueError(
            f"w has shape {w.shape} and b has {b.shape}; expected (inputs, units) and (units,)."
        )
    w, b = jnp.atleast_2d(jnp.asarray(w, dtype)), jnp.asarray(b, dtype)
    return Neurons(identity_scaler(len(w), dtype), w, b, _check_activation(activation))


@compiled("units", "dtype", cold=True)
def _draw(key: Array, varying: Array, scale: Array, units: int, dtype: Any) -> tuple[Array, Array]:
    scale, varying = scale.astype(dtype), varying[:, None]
    # A flat draw compiles four times sooner.
    draws = jax.random.normal(key, (2 * (len(varying) + 1) * units,), jnp.float32)
    draws = draws.astype(dtype).reshape(2, -1, units)
    (plain, emphasis), (slope, place) = draws[:, 1:], jax.lax.erf(draws[:, 0] / 2**0.5)
    w = plain * jnp.where(varying, jnp.exp(_EMPHASIS * emphasis), 1)
    length = nonzero(safe_sqrt(jnp.where(varying, w * w, 0).sum(axis=0)))[None]
    # An input that has not varied yet gets an ordinary weight, and takes none from the others.
    w /= jnp.where(varying, length, jnp.sqrt(nonzero(varying.sum().astype(dtype))))
    slope = _SLOPE * jnp.exp(slope)
    w, b = slope[None] * w, slope * _REACH * place
    return nan_unless(scale >= 0, (scale * w, scale * b))


def _check_activation(activation: Activation) -> Activation:
    if callable(activation):
        return capture_elementwise(activation)
    return checks.choice("activation", activation, ACTIVATIONS)
