"""Keeping the number of rows out of compiled shapes.

A plain call pads its rows on the host to one of a few sizes, with copies of the last row at
weight zero, and trims the results there. Under a transform nothing is padded.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from jaxelm.runtime.chunks import map_chunks, row_count
from jaxelm.runtime.stages import compiled, is_plain

Tree = TypeVar("Tree")

# How fast the sizes grow: for work that pays for its padding, and for work that skips it or is
# too cheap to notice. `FINE` has four or eight sizes in each doubling.
FINE, DOUBLING, COARSE = 1, 2, 8
_LEAST_ROWS = 64
_CHEAP_ELEMENTS, _MOST_ELEMENTS = 2**20, 2**22
_BLOCK_ROWS = 2**15


def padded_count(rows: Any, growth: int = FINE) -> int:
    """The size to which a pytree of rows is padded. The sizes of a large one grow more slowly."""
    count, columns, size = row_count(rows), _columns(rows), _LEAST_ROWS
    while size < count:
        size *= max(growth, DOUBLING) if size * growth * columns <= _CHEAP_ELEMENTS else DOUBLING
    if growth != FINE and size * columns <= _MOST_ELEMENTS:
        return size
    step = max(2 ** (count - 1).bit_length() // (8 if count <= _BLOCK_ROWS else 16), _LEAST_ROWS)
    return -(-count // step) * step


def pad_rows(
    rows: Tree, weights: Any, growth: int = FINE, most: int | None = None
) -> tuple[Tree, Any]:
    """The rows and their weights, padded if the call is plain, though not beyond `most` rows."""
    if not is_plain(rows, weights):
        return rows, weights
    count, size = row_count(rows), padded_count(rows, growth)
    size = size if most is None else max(min(size, most), count)
    weights = np.ones(count, np.float32) if weights is None else np.asarray(weights)
    return extended(rows, size), extended(weights, size, filler=0)


def trim_rows(rows: Tree, count: int) -> Tree:
    """The first `count` rows of each leaf of a result."""
    if not is_plain(rows):
        return rows
    return jax.tree.map(lambda leaf: jax.device_put(np.asarray(leaf)[:count]), rows)


def map_rows(apply: Callable[[Any, Any], Tree], shared: Any, rows: Any, chunk: int) -> Tree:
    """`apply(shared, rows)`, for a module's function that treats each row alone.

    It is compiled for five sizes at most, and sees at most `chunk` rows at once.
    """
    count = row_count(rows)
    if not is_plain(shared, rows) or count == 0:
        return _map_block(shared, rows, None, apply=apply, chunk=chunk)
    size = _LEAST_ROWS // COARSE
    while size < min(count, _BLOCK_ROWS) and size * COARSE * _columns(rows) <= _MOST_ELEMENTS:
        size *= COARSE
    # Chunks of nothing but padding are skipped, so small ones waste little.
    stage = functools.partial(_map_block, apply=apply, chunk=min(chunk, max(size // COARSE, 64)))
    blocks = []
    for start in range(0, count, size):
        block = jax.tree.map(lambda leaf, at=start: np.asarray(leaf)[at : at + size], rows)
        blocks.append(stage(shared, extended(block, size), row_count(block)))
    return jax.tree.map(lambda *parts: jax.device_put(np.concatenate(parts)[:count]), *blocks)


@compiled("apply", "chunk")
def _map_block(shared: Any, rows: Any, count: Array | None, apply: Any, chunk: int) -> Any:
    return map_chunks(functools.partial(apply, shared), rows, chunk, count)


def _columns(rows: Any) -> int:
    return max(np.prod(leaf.shape[1:], dtype=int) for leaf in jax.tree.leaves(rows))


def extended(rows: Tree, size: int, filler: Any = None) -> Tree:
    """Concrete rows, made up to `size` with the `filler` or with copies of the last."""

    def extend(leaf: Any) -> np.ndarray:
        leaf = np.asarray(leaf)
        if len(leaf) == size:
            return leaf
        longer = np.empty((size, *leaf.shape[1:]), leaf.dtype)
        longer[: len(leaf)], longer[len(leaf) :] = leaf, leaf[-1] if filler is None else filler
        return longer

    return jax.tree.map(extend, rows)
