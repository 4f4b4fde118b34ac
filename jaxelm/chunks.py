"""Loops over rows in chunks, so that a rows × units matrix never exists whole.

`rows` is any pytree whose leaves share their first axis. The last chunk is padded with copies
of the last row, which keeps it finite; the folds give those copies zero weight. On a mesh,
each device loops over its own rows, and only the totals cross between devices.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.sharding import Devices

Total = TypeVar("Total")

_CACHED_ELEMENTS = 2**18
_ACCELERATOR_ELEMENTS = 2**26


def chunk_rows(columns: int, least: int = 64) -> int:
    """How many rows of `columns` numbers to take at once.

    A CPU wants a chunk in its cache, and an accelerator wants enough work to fill it.
    """
    on_cpu = jax.default_backend() == "cpu"
    return max(least, (_CACHED_ELEMENTS if on_cpu else _ACCELERATOR_ELEMENTS) // max(columns, 1))


def row_count(rows: Any) -> int:
    """The length of the first axis."""
    return jax.tree.leaves(rows)[0].shape[0]


def fold_chunks(
    step: Callable[[Total, Any, Array], Total],
    start: Total,
    rows: Any,
    weights: Array,
    size: int,
    merge: Callable[[Total, Total], Total],
) -> Total:
    """Runs `total = step(total, chunk, chunk_weights)` over chunks of at most `size` rows.

    `merge` joins the totals of disjoint sets of rows, and `start` must be neutral for it.
    """
    if (devices := Devices(rows)).count > 1:

        def fold_and_merge(*own: Any) -> Total:
            totals = lax.all_gather(fold_chunks(step, start, *own, size, merge), devices.axes)
            return lax.scan(lambda total, part: (merge(total, part), None), start, totals)[0]

        return devices.each(fold_and_merge, by_rows=False)(*_dealt(rows, weights, devices.count))
    if row_count(rows) <= size:
        return step(start, rows, weights)
    chunks = _split(rows, size, "edge"), _split(weights, size, "constant")
    body = jax.checkpoint(lambda total, chunk: (step(total, *chunk), None), prevent_cse=False)
    return lax.scan(body, start, chunks)[0]


def sum_chunks(term: Callable[[Any, Array], Total], rows: Any, weights: Array, size: int) -> Total:
    """The sum of the pytrees `term(chunk, chunk_weights)`, in which zero weights add nothing."""
    if (devices := Devices(rows)).count > 1:
        return devices.each(
            lambda *own: lax.psum(sum_chunks(term, *own, size), devices.axes), by_rows=False
        )(*_dealt(rows, weights, devices.count))
    if row_count(rows) <= size:
        return term(rows, weights)
    term = jax.jit(term)  # One trace serves for the shapes and for the loop.
    first = jax.eval_shape(
        lambda *both: jax.tree.map(lambda leaf: leaf[0], _split(both, size, "edge")), rows, weights
    )
    start = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), term.eval_shape(*first))
    return fold_chunks(
        lambda total, *chunk: _add(total, term(*chunk)), start, rows, weights, size, _add
    )


def map_chunks(apply: Callable[[Any], Total], rows: Any, size: int) -> Total:
    """`apply(rows)` for a function that treats each row alone, computed chunk by chunk."""
    count = row_count(rows)
    if jax.export.is_symbolic_dim(count) or count <= size:
        return apply(rows)
    if (devices := Devices(rows)).count > 1:
        mapped = devices.each(lambda own: map_chunks(apply, own, size), by_rows=True)
        return jax.tree.map(lambda leaf: leaf[:count], mapped(_pad(rows, devices.count, "edge")))
    pieces = lax.map(jax.checkpoint(apply, prevent_cse=False), _split(rows, size, "edge"))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], pieces)


def _add(left: Total, right: Total) -> Total:
    return jax.tree.map(jnp.add, left, right)


def _split(rows: Any, size: int, padding: str) -> Any:
    """Each leaf as `(chunks, rows, ...)`, in even chunks so that little padding is needed."""
    chunks = -(-row_count(rows) // size)
    return jax.tree.map(
        lambda leaf: leaf.reshape(chunks, len(leaf) // chunks, *leaf.shape[1:]),
        _pad(rows, chunks, padding),
    )


def _dealt(rows: Any, weights: Array, devices: int) -> tuple[Any, Array]:
    return _pad(rows, devices, "edge"), _pad(weights, devices, "constant")


def _pad(rows: Any, parts: int, padding: str) -> Any:
    """The rows, lengthened to a multiple of `parts`."""
    extra = -row_count(rows) % parts

    def pad(leaf: Array) -> Array:
        return jnp.pad(leaf, [(0, extra)] + [(0, 0)] * (leaf.ndim - 1), mode=padding)

    return jax.tree.map(pad, rows) if extra else rows
