"""Numbers that look random, without a key. `jax.random` takes far longer to compile."""

from typing import Any

import numpy as np
from jax.typing import DTypeLike


def hashed(words: Any) -> Any:
    """A hash of each entry of a `uint32` array, from NumPy or JAX."""
    # The multipliers are large odd numbers, so each round maps distinct words to distinct words.
    for multiplier in (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D):
        words = (words ^ (words >> 15)) * np.uint32(multiplier) + np.uint32(1)
    return words


def hashed_uniform(words: Any, dtype: DTypeLike) -> Any:
    """The hash as a number from 0 up to, but not including, 1."""
    return (hashed(words) >> 8).astype(dtype) / 2**24
