"""The caller's functions, when they close over values that a transform is tracing.

`lambda z: jnp.tanh(a * z)` hides `a` from JAX's pytrees. A custom derivative would then take `a`
for a constant, and a model that left a `vmap` would still point into it. So such a function is
traced once, and the values that it closes over become leaves.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.core import checks

Record = TypeVar("Record", bound=type)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Closure:
    """A function with one result, traced for arguments of one shape, and what it closes over."""

    jaxpr: Any = dataclasses.field(metadata={"static": True})
    values: list[Array]

    def __call__(self, *arguments: Any) -> Array:
        def in_traced_dtypes(leaves: list[Any], variables: list[Any]) -> list[Array]:
            return [jnp.asarray(a, v.aval.dtype) for a, v in zip(leaves, variables, strict=True)]

        values = in_traced_dtypes(self.values, self.jaxpr.constvars)
        leaves = in_traced_dtypes(jax.tree.leaves(arguments), self.jaxpr.invars)
        return jax.core.eval_jaxpr(self.jaxpr, values, *leaves)[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Elementwise(Closure):
    """A `Closure` of one number, applied to each entry of an array."""

    def __call__(self, array: Array) -> Array:  # type: ignore[override]
        return jnp.vectorize(super().__call__)(array).astype(array.dtype)


def capture(function: Callable[..., Array], *examples: Any) -> Closure | None:
    """`function` as a `Closure` for arguments like these, if it closes over a traced value."""
    if checks.can_evaluate():
        return None
    traced = jax.make_jaxpr(function)(*examples)
    return Closure(traced.jaxpr, traced.consts) if checks.is_traced(traced.consts) else None


def capture_elementwise(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """An activation or a kernel, as an `Elementwise` if it closes over a traced value."""
    found = capture(lambda entry: jnp.squeeze(function(entry[None, None])), 0.0)
    return function if found is None else Elementwise(found.jaxpr, found.values)


def register_with_closures(cls: Record) -> Record:
    """`jax.tree_util.register_dataclass`, except that a `Closure` is never static."""
    static = [field.name for field in dataclasses.fields(cls) if field.metadata.get("static")]

    def flatten(record: Any) -> Any:
        dynamic = dict(vars(record))
        fixed = [name for name in static if not isinstance(dynamic[name], Closure)]
        settings = tuple((name, dynamic.pop(name)) for name in fixed)
        children = [(jax.tree_util.GetAttrKey(name), value) for name, value in dynamic.items()]
        return children, (tuple(dynamic), settings)

    def unflatten(layout: Any, children: Any) -> Any:
        names, settings = layout
        return cls(**dict(zip(names, children, strict=True)), **dict(settings))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls
