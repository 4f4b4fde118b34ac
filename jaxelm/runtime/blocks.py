"""Long passes over the rows, which a plain call runs block by block from Python.

The row count is then in no compiled shape, Ctrl-C is heard between blocks, and the blocks can
share the cores, which one XLA program leaves idle between its products.
"""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxelm.runtime.padding import extended
from jaxelm.runtime.stages import is_plain

Total = TypeVar("Total")

# Each holds a block's work in memory, and XLA's own threads use any further cores.
_MOST_THREADS = 4


def sum_blocks(
    stage: Callable[[Any, Any, Any], Total], shared: Any, rows: Any, weights: Any, size: int
) -> Total:
    """`stage(shared, rows, weights)`, which must be a sum over rows, `size` of them at a time."""
    if len(weights) <= size or not is_plain(shared, rows, weights):
        return stage(shared, rows, weights)
    results = in_threads(lambda block: stage(shared, *block), blocks_of(rows, weights, size))
    first, structure = jax.tree.flatten(next(results))
    totals = [np.array(leaf, np.float64) for leaf in first]
    for result in results:
        for total, leaf in zip(totals, jax.tree.leaves(result), strict=True):
            total += np.asarray(leaf)
    with np.errstate(over="ignore"):
        totals = [total.astype(leaf.dtype) for total, leaf in zip(totals, first, strict=True)]
    return jax.tree.unflatten(structure, totals)


def blocks_of(rows: Any, weights: Any, size: int) -> Iterator[tuple[Any, Any]]:
    """Concrete rows in blocks of exactly `size`, but for any later ones that have no weight."""
    rows, weights = jax.tree.map(np.asarray, (rows, weights))
    for start in range(0, len(weights), size):
        block = jax.tree.map(lambda leaf, at=start: leaf[at : at + size], (rows, weights))
        if start == 0 or block[1].any():
            yield extended(block[0], size), extended(block[1], size, filler=0)


def for_another_thread(work: Callable[[Any], Total]) -> Callable[[Any], Total]:
    """`work`, run to its end under this thread's precision and device, which others lack."""
    x64, device = jnp.result_type(float) == np.float64, jax.config.values["jax_default_device"]

    def run(item: Any) -> Total:
        with jax.enable_x64(x64), jax.default_device(device):
            return jax.block_until_ready(work(item))

    return run


def in_threads(work: Callable[[Any], Total], items: Iterable[Any]) -> Iterator[Total]:
    """`map(work, items)`, in order, with a few at work at once on a CPU."""
    threads = min(os.cpu_count() or 1, _MOST_THREADS) if jax.default_backend() == "cpu" else 1
    run = for_another_thread(work)
    pool, running = ThreadPoolExecutor(threads), collections.deque[Any]()
    try:
        for item in items:
            running.append(pool.submit(run, item))
            if len(running) > threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
