"""Matrix products, norms and QR at full precision."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxelm.core.hashing import hashed_uniform

# From each of these numbers of columns on, a Gram matrix is cut into one more piece along each
# side. More pieces skip more of its upper half, but smaller products run slower.
_PIECES_FROM = (1, 96, 200, 800, 1600, 3200)
# XLA sums a product of fewer rows than this term by term, which rounds many times worse.
_TINY = 8
# From this many rows for each column, a second QR adds at most a twentieth to the work.
_LONG_BLOCK = 32


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, never in TF32 or bfloat16, which accelerators would otherwise choose."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def thin_matmul(few: Array, large: Array, least: int = 2) -> Array:
    """`few @ large`, with `few` padded to at `least` so many rows.

    XLA's loop for a single row is five times slower than its product with two.
    """
    return matmul(jnp.pad(few, ((0, max(least - len(few), 0)), (0, 0))), large)[: len(few)]


def gram_blocks(*parts: Array) -> list[list[Array]]:
    """The lower half of the Gram matrix of stacked parts: XLA has no symmetric product.

    A part holds one column of the data in each row, which makes every block contiguous.
    """
    counts = [sum(len(part) >= least for least in _PIECES_FROM) for part in parts]
    pieces = [
        p for part, n in zip(parts, counts, strict=True) if n for p in jnp.array_split(part, n)
    ]
    return [
        [thin_matmul(a, b.T, _TINY) for b in pieces[: index + 1]] for index, a in enumerate(pieces)
    ]


def join_gram(blocks: list[list[Array]]) -> Array:
    """The symmetric matrix that `gram_blocks` gave half of."""
    return jnp.block([row + [low[i].T for low in blocks[i + 1 :]] for i, row in enumerate(blocks)])


def inverse_factor(gram: Array, free: Array | bool = True) -> Array:
    """`W` such that `Wᵀ W` inverts the `free` part of a Gram matrix, whatever its rank."""
    scale = free * lax.rsqrt(nonzero(jnp.diag(gram)))
    # A Gram matrix is rounded by less than this shift, which keeps Cholesky from failing.
    shift = jnp.where(scale > 0, 16 * epsilon(gram) * len(gram) ** 0.5, 1)
    balanced = gram * jnp.outer(scale, scale) + jnp.diag(shift)
    factor = lax.linalg.cholesky(balanced, symmetrize_input=False)
    return solve_triangular(factor, jnp.diag(scale), lower=True)


def triangulate(*blocks: Array) -> Array:
    """The square triangular factor of blocks of rows, by Householder QR."""
    if len(blocks[-1]) > _LONG_BLOCK * blocks[-1].shape[1]:
        # LAPACK adds each row's term to the heavy rows above it, where millions of rows leave it
        # under half a rounding. So a long block is reduced to a triangle of its own first.
        blocks = *blocks[:-1], _householder(*map(jnp.zeros_like, blocks[:-1]), blocks[-1])
    return _householder(*blocks)


def _householder(*blocks: Array) -> Array:
    factor = jnp.linalg.qr(jnp.concatenate(blocks), mode="r")
    return jnp.pad(factor, ((0, factor.shape[1] - len(factor)), (0, 0)))


@functools.lru_cache(maxsize=32)
def probes(length: int, dtype: Any, count: int = 8) -> Any:
    """Columns `P` for which `‖M P‖` estimates `M`'s Frobenius norm; exactly if `count ≥ length`."""
    if count >= length:
        return np.eye(length, dtype=dtype)
    directions = np.linalg.qr(np.random.default_rng(0).standard_normal((length, count)))[0]
    return (directions * np.sqrt(length / count)).astype(dtype)


def scramble(index: Any, dtype: Any) -> Any:
    """A hash of each index in ±[0.5, 1.5]. With signs alone, two equal rows could cancel."""
    uniform = 2 * hashed_uniform(index, dtype) - 1
    return uniform + 0.5 - (uniform < 0).astype(dtype)


def norm(a: Array, axis: int | None = None) -> Array:
    """The Euclidean norm, whose squares neither overflow nor flush to zero."""
    peak = lax.stop_gradient(nonzero(jnp.abs(a).max(axis, keepdims=True, initial=0)))
    return peak.squeeze(axis) * safe_sqrt(jnp.square(a / peak).sum(axis))


def epsilon(array: Any) -> Any:
    """The machine epsilon of an array's precision."""
    return jnp.finfo(array.dtype).eps


def identity(array: Array) -> Array:
    """The identity matrix with an array's number of rows, in its precision."""
    return jnp.eye(len(array), dtype=array.dtype)


def sum_of_squares(array: Array, axis: int | None = None) -> Array:
    """For numbers near one. Where squares could overflow, use `norm`."""
    return jnp.square(array).sum(axis)


def nonzero(scale: Array) -> Array:
    """`scale` with ones in place of zeros, to divide by."""
    return jnp.where(scale == 0, 1, scale)


def safe_sqrt(square: Array) -> Array:
    """The square root, with a zero derivative at zero in place of an infinite one."""
    return jnp.where(square == 0, 0, jnp.sqrt(nonzero(square)))
