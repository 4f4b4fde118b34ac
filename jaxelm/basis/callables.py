"""The caller's own functions as features."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxelm.basis.base import STATIC, Basis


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


def functions(*callables: Callable[[Array], ArrayLike]) -> Functions:
    """One column per callable, which maps a raw row (a scalar for one input) to a scalar.

    The callables must be traceable: use `jax.numpy` in them.
    """
    if not callables or not all(map(callable, callables)):
        raise TypeError(
            f"functions got {callables!r}; expected one or more callables, each its own argument."
        )
    return Functions(callables)
