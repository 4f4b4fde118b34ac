"""Operations on pytrees."""

import functools
from dataclasses import dataclass, field
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxelm.core.typing import PyTree

Tree = TypeVar("Tree")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[Tree]) -> type[Tree]:
    """Makes a class a frozen dataclass and a pytree."""
    return jax.tree_util.register_dataclass(dataclass(frozen=True)(cls))


def zeros_like(tree: Tree) -> Tree:
    """`jnp.zeros_like` over a pytree."""
    return jax.tree.map(jnp.zeros_like, tree)


def select(flag: Array, chosen: Tree, otherwise: Tree) -> Tree:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, otherwise)


def all_finite(tree: PyTree) -> Array:
    """Whether a pytree holds neither NaN nor infinity."""
    flags = (jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))
    return functools.reduce(jnp.logical_and, flags, jnp.bool_(True))


def all_non_negative(tree: PyTree) -> Array:
    """Whether every number in a pytree is finite, and zero or more."""
    # The root of a negative number is NaN, so one test finds both faults.
    return all_finite(jax.tree.map(jnp.sqrt, tree))


def nan_unless(flag: Array, tree: Tree) -> Tree:
    """The pytree where `flag` holds, and NaN in its floating-point leaves where it does not."""
    return jax.tree.map(lambda a: jnp.where(flag, a, jnp.nan) if is_float(a) else a, tree)


def float_type(*trees: PyTree) -> Any:
    """The precision to work in: the widest among the floating-point leaves, at least float32."""
    leaves = [leaf for leaf in jax.tree.leaves(trees) if is_float(leaf)]
    wide = not leaves or any(jnp.result_type(leaf).itemsize == 8 for leaf in leaves)
    return jnp.result_type(float) if wide else jnp.dtype(jnp.float32)


def cast(tree: Tree, dtype: DTypeLike) -> Tree:
    """The pytree with its floating-point leaves in `dtype`."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype) if is_float(leaf) else leaf, tree)


def is_float(leaf: Any) -> bool:
    """Whether a leaf holds floating-point numbers."""
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
