"""Loops over rows in chunks, so that a rows × units matrix never exists whole.

`rows` is any pytree whose leaves share their first axis. The last chunk is padded with copies
of the last row, which keeps it finite; the folds give those copies zero weight.

On a mesh the rows are first cut into one lane for each device, and the loop is mapped over the
lanes. The compiler then leaves each lane where its rows are, and only the totals cross over.
(`shard_map` says the same, but JAX cannot differentiate what its loops close over.)
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.runtime.placement import array_module, is_plain, on_cpu
from jaxelm.runtime.sharding import device_count

Total = TypeVar("Total")

# A chunk of this many numbers stays in a CPU core's own cache, and a group in the shared one.
_CACHED_ELEMENTS, _GROUP_ELEMENTS = 2**18, 2**20
# An accelerator gets larger chunks. It may add up a product's terms one by one, so their rows are
# limited too, and the chunks' results are added afterwards.
_ACCELERATOR_ELEMENTS, _ACCELERATOR_ROWS = 2**26, 2**14
# Longer sums are summed in groups: the roundings of many like terms all go the same way.
MOST_TERMS = 64


def chunk_rows(columns: int, least: int = 64) -> int:
    """How many rows of `columns` numbers to take at once.

    A CPU wants a chunk in its cache, and an accelerator wants enough work to fill it.
    """
    # A power of two divides a padded size.
    shift = round(math.log2(max(columns, 1)))
    if on_cpu():
        return max(least, _CACHED_ELEMENTS >> shift)
    return max(least, min(_ACCELERATOR_ELEMENTS >> shift, _ACCELERATOR_ROWS))


def additions_in_turn(terms: Any) -> Any:
    """How many additions follow one another in a matrix product's sum of so many `terms`.

    A CPU's product rounds as if it added blocks of 256. Nothing is assumed of an accelerator's.
    """
    return terms / 256 if on_cpu() else terms


def gram_matrix_is_costly(rows: Any) -> bool:
    """Whether many passes over these rows can beat one Gram matrix, as they do on a single CPU."""
    return on_cpu() and device_count(rows) == 1


def row_count(rows: Any) -> int:
    """The length of the first axis."""
    return jax.tree.leaves(rows)[0].shape[0]


def extended(rows: Total, size: int, mode: str = "edge") -> Total:
    """The rows, made up to `size` with copies of the last, or in `"constant"` mode with zeros."""
    xp, extra = array_module(rows), size - row_count(rows)

    def extend(leaf: Any) -> Any:
        return xp.pad(leaf, [(0, extra)] + [(0, 0)] * (leaf.ndim - 1), mode)

    return jax.tree.map(extend, rows) if extra else rows


def fold_chunks(
    step: Callable[[Total, Any, Array], Total],
    start: Total,
    rows: Any,
    weights: Array,
    size: int,
    merge: Callable[[Total, Total], Total],
    skip: bool = False,
) -> Total:
    """Runs `total = step(total, chunk, chunk_weights)` over chunks of at most `size` rows.

    `merge` joins the totals of disjoint sets of rows, and `start` must be neutral for it.
    To `skip` the chunks after the last positive weight rules out reverse derivatives.
    """
    lanes = device_count(rows)
    if lanes == 1:
        return _fold(step, start, rows, weights, size, skip)
    totals = jax.vmap(lambda own: _fold(step, start, own[0], own[1], size))(
        _deal(rows, weights, lanes)
    )
    return lax.scan(lambda total, part: (merge(total, part), None), start, totals)[0]


def sum_chunks(
    term: Callable[[Any, Array], Total], rows: Any, weights: Array, size: int, skip: bool = False
) -> Total:
    """The sum of the pytrees `term(chunk, chunk_weights)`, in which zero weights add nothing."""
    lanes = device_count(rows)
    if lanes == 1:
        return _sum(term, rows, weights, size, skip)
    totals = jax.vmap(lambda own: _sum(term, own[0], own[1], size))(_deal(rows, weights, lanes))
    return jax.tree.map(lambda leaf: leaf.sum(axis=0, dtype=leaf.dtype), totals)


def map_chunks(
    apply: Callable[[Any], Total], rows: Any, size: int, wanted: Array | None = None
) -> Total:
    """`apply(rows)` for a function that treats each row alone, computed chunk by chunk.

    If only the first `wanted` rows are needed, the chunks after them give zeros.
    """
    count, lanes = row_count(rows), device_count(rows)
    if jax.export.is_symbolic_dim(count):
        # Mapped over single rows, `apply` never meets the unknown size.
        return _unsplit(jax.vmap(apply)(jax.tree.map(lambda leaf: leaf[:, None], rows)), count)
    if count <= size:
        return apply(rows)
    if lanes == 1:
        return _map(apply, rows, size, wanted)
    return _unsplit(jax.vmap(lambda own: _map(apply, own, size))(_split(rows, lanes)), count)


def few_at_once(work: Callable[..., Total], elements: float) -> Callable[..., Total]:
    """`work`, which a `vmap` takes in groups that fit in the cache. Each holds so many `elements`.

    It has no reverse derivative.
    """
    if is_plain() or not on_cpu() or jax.device_count() > 1:
        return work
    grouped = jax.custom_batching.custom_vmap(work)

    @grouped.def_vmap
    def in_groups(size: int, batched: Any, *arguments: Any) -> tuple[Total, Any]:
        most = max(int(_GROUP_ELEMENTS / elements), 1)
        group = max(count for count in range(1, most + 1) if size % count == 0)

        def one(index: Array) -> Total:
            own = jax.tree.map(lambda a, b: _pick(a, index) if b else a, arguments, tuple(batched))
            return (work if group > 1 else grouped)(*own)

        results = lax.map(one, jnp.arange(size), batch_size=group if group > 1 else None)
        return results, jax.tree.map(lambda _: True, results)

    return grouped


def take_rows(rows: Total, picks: Array) -> Total:
    """Each leaf's `leaf[picks]`. Plain indexing would send all rows of a mesh to every device."""
    lanes = device_count(rows)
    if lanes == 1:
        return jax.tree.map(lambda leaf: leaf[picks], rows)

    def offer(own: Array, lane: Array) -> Array:
        places = jnp.where(picks // len(own) == lane, picks % len(own), len(own))
        return own.at[places].get(mode="fill", fill_value=0)

    return jax.tree.map(
        lambda leaf: jax.vmap(offer)(leaf, jnp.arange(lanes)).sum(axis=0, dtype=leaf.dtype),
        _split(rows, lanes),
    )


def _fold(
    step: Callable[..., Total],
    start: Total,
    rows: Any,
    weights: Array,
    size: int,
    skip: bool = False,
) -> Total:
    if row_count(rows) <= size:
        return step(start, rows, weights)
    chunks = _deal(rows, weights, _chunks(rows, size))
    if not skip:
        body = jax.checkpoint(lambda total, chunk: (step(total, *chunk), None), prevent_cse=False)
        return lax.scan(body, start, chunks)[0]
    ends = lax.broadcasted_iota(jnp.int32, chunks[1].shape, 0) + 1
    end = jnp.where(chunks[1] == 0, 0, ends).max()
    return lax.fori_loop(0, end, lambda at, total: step(total, *_pick(chunks, at)), start)


def _sum(
    term: Callable[[Any, Array], Total], rows: Any, weights: Array, size: int, skip: bool = False
) -> Total:
    if row_count(rows) <= size:
        return term(rows, weights)
    if row_count(rows) > MOST_TERMS * size:
        term, size = functools.partial(_sum, term, size=size, skip=skip), MOST_TERMS * size
    term, chunks = jax.jit(term), _chunks(rows, size)  # One trace serves for shapes and the loop.
    first = jax.eval_shape(lambda *both: _pick(_split(both, chunks), 0), rows, weights)
    start = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), term.eval_shape(*first))

    def add(total: Total, *chunk: Any) -> Total:
        return jax.tree.map(jnp.add, total, term(*chunk))

    return _fold(add, start, rows, weights, size, skip)


def _map(apply: Callable[[Any], Total], rows: Any, size: int, wanted: Array | None = None) -> Total:
    count = row_count(rows)
    if count <= size:
        return apply(rows)
    chunks = _split(rows, parts := _chunks(rows, size))
    if wanted is None:
        return _unsplit(lax.map(jax.checkpoint(apply, prevent_cse=False), chunks), count)
    apply = jax.jit(apply)
    shapes = apply.eval_shape(jax.eval_shape(_pick, chunks, 0))  # type: ignore[attr-defined]
    blank = jax.tree.map(lambda leaf: jnp.zeros((parts, *leaf.shape), leaf.dtype), shapes)

    def fill(at: Array, pieces: Total) -> Total:
        put = functools.partial(lax.dynamic_update_index_in_dim, index=at, axis=0)
        return jax.tree.map(put, pieces, apply(_pick(chunks, at)))

    return _unsplit(lax.fori_loop(0, -(-wanted // -(-count // parts)), fill, blank), count)


def _pick(chunks: Total, at: Any) -> Total:
    return jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, at, keepdims=False), chunks)


def _chunks(rows: Any, size: int) -> int:
    return -(-row_count(rows) // size)


def _deal(rows: Any, weights: Array, parts: int) -> tuple[Any, Array]:
    return _split(rows, parts), _split(weights, parts, "constant")


def _split(rows: Any, parts: int, padding: str = "edge") -> Any:
    """Each leaf as `(parts, rows, ...)`, in even parts so that little padding is needed."""
    size = _chunks(rows, parts)
    rows = extended(rows, parts * size, padding)
    return jax.tree.map(lambda leaf: leaf.reshape(parts, size, *leaf.shape[1:]), rows)


def _unsplit(parts: Total, count: Any) -> Total:
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], parts)
