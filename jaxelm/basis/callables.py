"""The caller's own functions as features."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxelm.basis.base import STATIC, Basis
from jaxelm.core.trees import is_float, record
from jaxelm.core.typing import PyTree


@record
class Functions(Basis):
    """One feature per callable."""

    callables: tuple[Callable[[Array], ArrayLike], ...] = field(metadata=STATIC)

    def __call__(self, x: Array) -> Array:
        for function in self.callables:
            _check_indices(function, x.shape[1])
        return jax.vmap(self._row)(x[:, 0] if x.shape[1] == 1 else x)

    def _row(self, row: Array) -> Array:
        values = [jnp.asarray(function(row), row.dtype) for function in self.callables]
        for index, value in enumerate(values):
            if value.ndim:
                raise ValueError(
                    f"function {index} gave shape {value.shape} for one row; expected a scalar. "
                    "Pass one function for each column."
                )
        return jnp.stack(values)


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class Wrapped(Basis):
    """The features `apply(params, x)` of the caller's own network."""

    apply: Callable[[PyTree, Array], Array] = field(metadata=STATIC)
    params: PyTree

    def __call__(self, x: Array) -> Array:
        return self.apply(self.params, x)

    def parameters(self) -> dict[str, Any]:
        return {"params": [leaf if is_float(leaf) else None for leaf in jax.tree.leaves(self)]}

    def with_parameters(self, parameters: dict[str, Any]) -> Self:
        leaves, structure = jax.tree.flatten(self)
        pairs = zip(leaves, parameters["params"], strict=True)
        return jax.tree.unflatten(structure, [old if new is None else new for old, new in pairs])

    def tree_flatten(self) -> tuple[list[Any], Any]:
        # An Equinox module has its activation functions among its leaves. They stay static.
        leaves, structure = jax.tree.flatten(self.params, is_leaf=lambda leaf: leaf is None)
        fixed = tuple(leaf if callable(leaf) or isinstance(leaf, str) else None for leaf in leaves)
        arrays = [leaf for leaf, kept in zip(leaves, fixed, strict=True) if kept is None]
        return arrays, (self.apply, structure, fixed)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> Self:
        apply, structure, fixed = static
        arrays = iter(leaves)
        return cls(apply, structure.unflatten(next(arrays) if f is None else f for f in fixed))


def wrap(apply: Callable[[PyTree, Array], Array], params: PyTree) -> Wrapped:
    """Makes a basis of any network, such as one from Flax or Equinox.

    Args:
        apply: `apply(params, x)` maps `(rows, inputs)` raw inputs to `(rows, units)` features,
            each row alone. For Flax it is `module.apply`; for Equinox,
            `lambda net, x: jax.vmap(net)(x)`. A new function compiles again, so define it once.
        params: any pytree. `train` moves its floating-point leaves, unless `freeze="params"`.

    Returns:
        A basis with one unit for each output of the network.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> basis = je.basis.wrap(lambda w, x: jnp.tanh(x @ w), np.ones((1, 3)))
        >>> je.features(basis, x).shape
        (5, 3)
    """
    if not callable(apply):
        raise TypeError(f"apply is a {type(apply).__name__}; expected a function of (params, x).")
    return Wrapped(apply, params)


def functions(*callables: Callable[[Array], ArrayLike]) -> Functions:
    """Makes a basis of your own functions, with one column for each.

    Args:
        *callables: each maps one row of raw inputs to one number. A row has shape `(inputs,)`,
            or is a number if there is one input. Write them with `jax.numpy`.

    Returns:
        A basis with one unit for each function.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> basis = je.basis.functions(jnp.exp, lambda t: t**2)
        >>> print(np.round(je.features(basis, x)[-1], 2))
        [2.72 1.  ]
    """
    if not callables or not all(map(callable, callables)):
        raise TypeError(
            f"functions got {callables!r}; expected one or more callables, each its own argument."
        )
    return Functions(callables)


def _check_indices(function: Callable[[Any], ArrayLike], inputs: int) -> None:
    """Refuses a function that reads past the end of a row, where JAX would give the last input."""
    try:
        # NumPy does check indices, so the function is tried on a NumPy row.
        with np.errstate(all="ignore"):
            jax.eval_shape(lambda: function(np.zeros(inputs).squeeze()))
    except IndexError as error:
        raise IndexError(
            f"a function of the basis failed with: {error}. Expected indices below {inputs}, the "
            "number of inputs. With one input, a row is a number and takes no index."
        ) from error
    except Exception:
        pass  # It may need a JAX array. A real fault shows when it meets a real row.
