"""Matrix products and norms at full precision."""

import itertools

import jax.numpy as jnp
from jax import Array, lax

_BLOCK_COLUMNS = 128
_MOST_BLOCKS = 8


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, never in TF32 or bfloat16, which accelerators would otherwise choose."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def block_edges(count: int) -> list[int]:
    """Where to cut `count` columns into blocks that are still large enough for a fast product."""
    blocks = min(max(count // _BLOCK_COLUMNS, 1), _MOST_BLOCKS)
    return [count * block // blocks for block in range(blocks + 1)]


def gram_blocks(columns: Array) -> list[Array]:
    """The upper block rows of `columns @ columns.T`: XLA has no symmetric product of its own.

    `columns` holds one column of the data in each row, which makes every block contiguous.
    """
    edges = block_edges(len(columns))
    return [matmul(columns[low:high], columns[low:].T) for low, high in itertools.pairwise(edges)]


def join_gram(blocks: list[Array]) -> Array:
    """The symmetric matrix whose upper block rows are `blocks`."""
    count = blocks[0].shape[1]
    upper = jnp.concatenate([jnp.pad(b, ((0, 0), (count - b.shape[1], 0))) for b in blocks])
    return jnp.where(jnp.tri(count, dtype=bool), upper.T, upper)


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
