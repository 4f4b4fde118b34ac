"""Long passes over the rows, which a plain call on a CPU runs block by block from Python.

The row count is then in no compiled shape, Ctrl-C is heard between blocks, and the blocks can
share the cores. An accelerator takes all rows in one program, so that it never waits for the host.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxelm.runtime.chunks import extended, row_count
from jaxelm.runtime.placement import on_host
from jaxelm.runtime.threads import parallel_map

Total = TypeVar("Total")


def sum_blocks(
    stage: Callable[[Any, Any, Any], Total], shared: Any, rows: Any, weights: Any, size: int
) -> Total:
    """`stage(shared, rows, weights)`, which must be a sum over rows, `size` of them at a time."""
    if len(weights) <= size or not on_host(shared, rows, weights):
        return stage(shared, rows, weights)
    results = parallel_map(lambda block: stage(shared, *block), blocks_of(rows, weights, size))
    first = next(results)
    totals = jax.tree.map(lambda leaf: np.array(leaf, np.float64), first)
    # The caller flags a sum that overflows.
    with np.errstate(over="ignore", invalid="ignore"):
        for result in results:
            jax.tree.map(lambda total, leaf: np.add(total, leaf, out=total), totals, result)
        return jax.tree.map(lambda total, leaf: total.astype(leaf.dtype), totals, first)


def fold_blocks(
    stage: Callable[[Total, Any, Any], Total], total: Total, rows: Any, weights: Any, size: int
) -> Total:
    """`stage(total, rows, weights)`, which takes rows into a total, `size` of them at a time."""
    if len(weights) <= size or not on_host(total, rows, weights):
        return stage(total, rows, weights)
    for block in blocks_of(rows, weights, size):
        # Waiting keeps the queue short, so that Ctrl-C ends the work.
        total = jax.block_until_ready(stage(total, *block))
    return total


def blocks_of(rows: Any, weights: Any, size: int) -> Iterator[tuple[Any, Any]]:
    """Concrete rows in blocks of exactly `size`, but for any later ones that have no weight."""
    for index, block in enumerate(slices_of((rows, weights), size)):
        if index == 0 or block[1].any():
            yield extended(block[0], size), extended(block[1], size, "constant")


def slices_of(rows: Any, size: int) -> Iterator[Any]:
    """NumPy views of concrete rows, at most `size` of them at a time."""
    for start in range(0, row_count(rows), size):
        yield jax.tree.map(lambda leaf, at=start: np.asarray(leaf)[at : at + size], rows)
