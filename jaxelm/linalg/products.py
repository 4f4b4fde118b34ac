"""Matrix products and norms at full precision."""

import math

import jax.numpy as jnp
from jax import Array, lax

_SPLIT_UNIT = 64
_MOST_BLOCKS = 7


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, never in TF32 or bfloat16, which accelerators would otherwise choose."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def thin_matmul(few: Array, large: Array) -> Array:
    """`few @ large`. XLA's loop for a single row is five times slower than its product with two."""
    if len(few) > 1:
        return matmul(few, large)
    return matmul(jnp.pad(few, ((0, 1), (0, 0))), large)[:1]


def gram_blocks(*parts: Array) -> list[list[Array]]:
    """The lower blocks of the parts' joint Gram matrix: XLA has no symmetric product of its own.

    A part holds one column of the data in each row, which makes every block contiguous.
    """
    blocks = [block for part in parts if len(part) for block in _split(part)]
    return [[matmul(row, other.T) for other in blocks[: i + 1]] for i, row in enumerate(blocks)]


def _split(part: Array) -> list[Array]:
    """More blocks save more of the work, but smaller products run slower and compile longer."""
    count = round(math.sqrt(len(part) / _SPLIT_UNIT))
    return jnp.array_split(part, min(max(count, 1), _MOST_BLOCKS))


def join_gram(lower: list[list[Array]]) -> Array:
    """The symmetric matrix that `gram_blocks` gave half of."""
    indices = range(len(lower))
    return jnp.block([[lower[i][j] if j <= i else lower[j][i].T for j in indices] for i in indices])


def norm(a: Array, axis: int | None = None) -> Array:
    """The Euclidean norm, whose squares neither overflow nor flush to zero."""
    peak = lax.stop_gradient(nonzero(jnp.abs(a).max(axis, keepdims=True, initial=0)))
    return peak.squeeze(axis) * safe_sqrt(jnp.square(a / peak).sum(axis))


def nonzero(scale: Array) -> Array:
    """`scale` with ones in place of zeros, to divide by."""
    return jnp.where(scale == 0, 1, scale)


def safe_sqrt(square: Array) -> Array:
    """The square root, with a zero derivative at zero in place of an infinite one."""
    return jnp.where(square == 0, 0, jnp.sqrt(nonzero(square)))
