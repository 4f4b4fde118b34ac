"""Work that stays cheap under `vmap`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_batching.custom_vmap
def any_in_batch(flag: Array) -> Array:
    """`flag`; under `vmap`, whether it holds for any member.

    A `cond` on a batched flag runs both branches. On this one it stays a real branch, so the
    branch that it guards must be right for every member.
    """
    return flag


@any_in_batch.def_vmap
def _any_in_batch_batched(size: int, batched: Any, flag: Array) -> tuple[Array, bool]:
    return any_in_batch(jnp.any(flag)), False
