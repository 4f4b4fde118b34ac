"""The caller's own functions as features."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxelm.basis.base import STATIC, Basis
from jaxelm.core.trees import is_float


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Functions(Basis):
    """One feature per callable."""

    callables: tuple[Callable[[Array], ArrayLike], ...] = field(metadata=STATIC)

    def __call__(self, x: Array) -> Array:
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
    """`apply(params, x)`."""

    apply: Callable[[Any, Array], Array] = field(metadata=STATIC)
    params: Any

    def __call__(self, x: Array) -> Array:
        return self.apply(self.params, x)

    def parameters(self) -> dict[str, Any]:
        return {"params": [leaf if is_float(leaf) else None for leaf in jax.tree.leaves(self)]}

    def with_parameters(self, parameters: dict[str, Any]) -> Self:
        leaves, structure = jax.tree.flatten(self)
        pairs = zip(leaves, parameters["params"], strict=True)
        return jax.tree.unflatten(structure, [old if new is None else new for old, new in pairs])

    def tree_flatten(self) -> tuple[list[Any], Any]:
        # An Equinox module has its activation functions among its leaves.
        leaves, structure = jax.tree.flatten(self.params, is_leaf=lambda leaf: leaf is None)
        fixed = tuple(leaf if callable(leaf) or isinstance(leaf, str) else None for leaf in leaves)
        moving = [leaf for leaf, kept in zip(leaves, fixed, strict=True) if kept is None]
        return moving, (self.apply, structure, fixed)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> Self:
        (apply, structure, fixed), moving = static, iter(leaves)
        return cls(apply, structure.unflatten(next(moving) if f is None else f for f in fixed))


def wrap(apply: Callable[[Any, Array], Array], params: Any) -> Wrapped:
    """A basis from any network. `train` moves its floating-point `params`, under that name.

    Args:
        apply: `apply(params, x)` maps `(rows, inputs)` raw inputs to `(rows, units)` features,
            each row alone. For Flax it is `module.apply`; for Equinox,
            `lambda net, x: jax.vmap(net)(x)`. A new function compiles again, so define it once.
        params: any pytree.
    """
    if not callable(apply):
        raise TypeError(f"apply is a {type(apply).__name__}; expected a function of (params, x).")
    return Wrapped(apply, params)


def functions(*callables: Callable[[Array], ArrayLike]) -> Functions:
    """One column per callable, which maps a raw row (a scalar for one input) to a scalar.

    The callables must be traceable: use `jax.numpy` in them.
    """
    if not callables or not all(map(callable, callables)):
        raise TypeError(
            f"functions got {callables!r}; expected one or more callables, each its own argument."
        )
    return Functions(callables)
