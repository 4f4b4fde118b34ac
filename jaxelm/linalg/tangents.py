"""Derivatives for values that came from factorisations, which cannot be differentiated."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxelm.linalg.derivative import _jvp

Tree = TypeVar("Tree")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def derived_as(formula: Callable[..., Any], value: Any, inputs: tuple, constants: tuple) -> Any:
    """`value`, which equals `formula(*inputs, *constants)` and takes its derivative from it.

    The formula runs only when a derivative is asked for, so it may be the slow way to the value.
    """
    return value


@functools.partial(derived_as.defjvp, symbolic_zeros=True)
def _derived_as_jvp(formula: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    _, inputs, constants = primals
    change = _jvp(lambda moving: formula(*moving, *constants), inputs, tangents[1])
    return derived_as(formula, *primals), change


def no_derivative(value: Tree, inputs: Any, where: Any = True) -> Tree:
    """`value`, which depends on `inputs` in an unknown way: its derivative is NaN, not zero."""
    one = _poisoned_one(jnp.asarray(where), inputs)
    return jax.tree.map(
        lambda leaf: leaf if leaf.dtype.kind != "f" else leaf * one.astype(leaf.dtype), value
    )


@jax.custom_jvp
def _poisoned_one(where: jax.Array, inputs: Any) -> jax.Array:
    return jnp.float32(1)


@_poisoned_one.defjvp
def _poisoned_one_jvp(primals: Any, tangents: Any) -> Any:
    moving = [t for t in jax.tree.leaves(tangents[1]) if t.dtype != jax.dtypes.float0]
    total = sum(t.sum().astype(jnp.float32) for t in moving)
    return _poisoned_one(*primals), jnp.where(primals[0], jnp.float32(jnp.nan), 0) * total
