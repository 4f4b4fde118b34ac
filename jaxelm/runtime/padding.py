"""Keeping the number of rows out of compiled shapes.

A plain call pads its rows to one of a few sizes, with copies of the last row at
weight zero, and trims the results. NumPy does that for a CPU, and compiles nothing. An accelerator
does it itself, so that the rows stay there. Under a transform nothing is padded.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from jaxelm.runtime.blocks import slices_of
from jaxelm.runtime.chunks import extended, map_chunks, row_count
from jaxelm.runtime.placement import array_module, is_plain, on_cpu
from jaxelm.runtime.stages import compiled, lenient

Tree = TypeVar("Tree")

# How fast the padded sizes grow. `FINE` has four or eight sizes in each doubling, for work that
# pays for its padding. `COARSE` suits work that skips its padding, or is too cheap to notice it.
FINE, DOUBLING, COARSE = 1, 2, 8
# The limits below are round figures that trade padding against compiling.
# Fewer rows than this all share one size.
_LEAST_ROWS = 64
# Above the first number of entries, sizes at most double. Above the second, they grow finely.
_CHEAP_ELEMENTS, _MOST_ELEMENTS = 2**20, 2**22
# `map_rows` takes at most this many rows in one call, and longer tables get eight fine sizes.
_BLOCK_ROWS = 2**15


def padded_count(rows: Any, growth: int = FINE) -> int:
    """The size to which a pytree of rows is padded. The sizes of a large one grow more slowly."""
    count, columns, size = row_count(rows), _columns(rows), _LEAST_ROWS
    while size < count:
        size *= max(growth, DOUBLING) if size * growth * columns <= _CHEAP_ELEMENTS else DOUBLING
    if growth != FINE and size * columns <= _MOST_ELEMENTS:
        return size
    # A fine size is a multiple of an eighth, or a sixteenth, of the next power of two.
    step = max(2 ** (count - 1).bit_length() // (8 if count <= _BLOCK_ROWS else 16), _LEAST_ROWS)
    return -(-count // step) * step


@lenient
def pad_rows(
    rows: Tree, weights: Any, growth: int = FINE, most: int | None = None
) -> tuple[Tree, Any]:
    """The rows and their weights, padded if the call is plain, though not beyond `most` rows.

    Weights of `None` stand for ones, and only a plain call has to fill them in.
    """
    if not is_plain(rows, weights):
        return rows, weights
    count, size = row_count(rows), padded_count(rows, growth)
    size = size if most is None else max(min(size, most), count)
    weights = array_module().ones(count, np.float32) if weights is None else weights
    return extended(rows, size), extended(weights, size, "constant")


@lenient
def trim_rows(rows: Tree, count: int) -> Tree:
    """The first `count` rows of each leaf of a result."""
    if not is_plain(rows):
        return rows
    xp = array_module()
    return jax.tree.map(lambda leaf: jax.device_put(xp.asarray(leaf)[:count]), rows)


def padded_pieces(rows: Tree, weights: Any, sizes: tuple[int, ...]) -> Iterator[tuple[Tree, Any]]:
    """The rows and their weights, which a plain call cuts into pieces of the given `sizes`.

    A piece is padded if it is at least a quarter full, so the least size must be one.
    """
    if not is_plain(rows, weights):
        yield rows, weights
        return
    start = 0
    while start < len(weights):
        size = max(size for size in sizes if size <= 4 * (len(weights) - start))
        piece, own = jax.tree.map(operator.itemgetter(slice(start, start + size)), (rows, weights))
        yield extended(piece, size), extended(own, size, "constant")
        start += size


def map_rows(apply: Callable[[Any, Any], Tree], shared: Any, rows: Any, chunk: int) -> Tree:
    """`apply(shared, rows)`, for a module's function that treats each row alone.

    It is compiled for a few sizes only, and sees at most `chunk` rows at once.
    """
    count = row_count(rows)
    if not is_plain(shared, rows) or count == 0:
        return _map_block(shared, rows, None, apply=apply, chunk=chunk)
    if not on_cpu():
        padded = pad_rows(rows, None, DOUBLING)[0]
        return trim_rows(_map_block(shared, padded, count, apply=apply, chunk=chunk), count)
    size = _LEAST_ROWS // COARSE
    while size < min(count, _BLOCK_ROWS) and size * COARSE * _columns(rows) <= _MOST_ELEMENTS:
        size *= COARSE
    # Chunks of nothing but padding are skipped, so small ones waste little.
    stage = functools.partial(_map_block, apply=apply, chunk=min(chunk, max(size // COARSE, 64)))
    blocks = [stage(shared, extended(own, size), row_count(own)) for own in slices_of(rows, size)]
    return trim_rows(jax.tree.map(lambda *parts: np.concatenate(parts), *blocks), count)


@compiled("apply", "chunk")
def _map_block(shared: Any, rows: Any, count: Array | None, apply: Any, chunk: int) -> Any:
    return map_chunks(functools.partial(apply, shared), rows, chunk, count)


def _columns(rows: Any) -> int:
    return max(np.prod(leaf.shape[1:], dtype=int) for leaf in jax.tree.leaves(rows))
