"""Derivatives for values that came from factorisations, which cannot be differentiated."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.linalg.derivative import sparse_jvp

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
    change = sparse_jvp(lambda moving: formula(*moving, *constants), inputs, tangents[1])
    return derived_as(formula, *primals), change


def no_derivative(value: Tree, inputs: Any, where: Any = True) -> Tree:
    """`value`, which depends on `inputs` in an unknown way: its derivative is NaN, not zero."""
    total = sum(jnp.sum(leaf, dtype=jnp.float32) for leaf in jax.tree.leaves(inputs))
    one = _poisoned_one(jnp.where(where, jnp.float32(jnp.nan), 0), total)
    return jax.tree.map(lambda leaf: leaf * one.astype(leaf.dtype), value)


@jax.custom_jvp
def _poisoned_one(slope: Array, total: Array) -> Array:
    # Made from the arguments, so that `vmap` batches it whenever it batches its tangent.
    return jnp.where(slope == total, jnp.float32(1), 1)


_poisoned_one.defjvps(None, lambda change, _, slope, total: slope * change)
