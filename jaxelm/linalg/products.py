"""Matrix products, norms and QR at full precision."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_SPLIT_UNIT = 64
_TINY = 8


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, never in TF32 or bfloat16, which accelerators would otherwise choose."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def thin_matmul(few: Array, large: Array) -> Array:
    """`few @ large`. XLA's loop for a single row is five times slower than its product with two."""
    if len(few) > 1:
        return matmul(few, large)
    return matmul(jnp.pad(few, ((0, 1), (0, 0))), large)[:1]


def gram_blocks(first: Array, rest: Array | None = None) -> Any:
    """The lower half of the Gram matrix of `[first; rest]`: XLA has no symmetric product.

    A part holds one column of the data in each row, which makes every block contiguous.
    """
    if rest is None or not len(rest):
        # More halving saves more of the work, but smaller products run slower.
        return _halved(first, round(math.log(max(len(first) / _SPLIT_UNIT, 1), 4)))
    return gram_blocks(first), _block(rest, first), gram_blocks(rest)


def join_gram(blocks: Any) -> Array:
    """The symmetric matrix that `gram_blocks` gave half of."""
    if not isinstance(blocks, tuple):
        return blocks
    top, corner, bottom = blocks
    return jnp.block([[join_gram(top), corner.T], [corner, join_gram(bottom)]])


def _halved(part: Array, times: int) -> Any:
    if times == 0:
        return _block(part, part)
    top, bottom = jnp.array_split(part, 2)
    return _halved(top, times - 1), _block(bottom, top), _halved(bottom, times - 1)


def _block(a: Array, b: Array) -> Array:
    """`a @ b.T`. XLA sums a tiny product term by term, which rounds many times worse."""
    if max(len(a), len(b)) >= _TINY:
        return matmul(a, b.T)
    left, right = (jnp.pad(part, ((0, _TINY - len(part)), (0, 0))) for part in (a, b))
    return matmul(left, right.T)[: len(a), : len(b)]


def triangulate(*blocks: Array) -> Array:
    """The square triangular factor of blocks of rows, by Householder QR."""
    factor = jnp.linalg.qr(jnp.concatenate(blocks), mode="r")
    return jnp.pad(factor, ((0, factor.shape[1] - len(factor)), (0, 0)))


@functools.lru_cache(maxsize=32)
def probes(length: int, dtype: Any, count: int = 8) -> Any:
    """Columns `P` for which `‖M P‖` estimates `M`'s Frobenius norm; exactly if `count ≥ length`."""
    if count >= length:
        return np.eye(length, dtype=dtype)
    directions = np.linalg.qr(np.random.default_rng(0).standard_normal((length, count)))[0]
    return (directions * np.sqrt(length / count)).astype(dtype)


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
