"""Independent work on several cores, which one XLA program leaves idle between its products."""

import collections
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import jax

from jaxelm.runtime.placement import on_host
from jaxelm.runtime.stages import lenient

Result = TypeVar("Result")

# Each thread holds its work in memory, and XLA's own threads use any further cores.
_MOST_THREADS = 8
# JAX keeps these settings for each thread apart, so a worker must be given the caller's.
_SETTINGS = (
    "enable_x64",
    "default_device",
    "default_matmul_precision",
    "disable_jit",
    "debug_nans",
    "debug_infs",
    "numpy_rank_promotion",
)


def parallel_map(work: Callable[[Any], Result], items: Iterable[Any]) -> Iterator[Result]:
    """`map(work, items)`, in order. A plain call on a CPU works on several items at once."""
    if not on_host():
        yield from map(work, items)
        return
    settings = {name: jax.config.values[f"jax_{name}"] for name in _SETTINGS}

    @lenient
    def run(item: Any) -> Result:
        with contextlib.ExitStack() as stack:
            for name, value in settings.items():
                stack.enter_context(getattr(jax, name)(value))
            return jax.block_until_ready(work(item))

    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    pool, running = ThreadPoolExecutor(threads), collections.deque[Future[Result]]()
    try:
        for item in items:
            running.append(pool.submit(run, item))
            if len(running) > threads:
                yield _result(running.popleft())
        yield from map(_result, running)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _result(future: Future[Result]) -> Result:
    # A wait without end would not hear a notebook's interrupt on every system.
    while wait([future], 0.2).not_done:
        pass
    return future.result()
