"""Long loops, which a plain call can interrupt, show in a bar and spread over the cores."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tqdm import tqdm

from jaxelm.runtime.batching import any_in_batch
from jaxelm.runtime.placement import array_module, is_plain
from jaxelm.runtime.stages import compiled
from jaxelm.runtime.threads import parallel_map

# It is told how many steps have just been taken.
Progress = Callable[[int], Any] | None

# A plain call returns to Python about this often, so that it can be interrupted without a
# noticeable delay. The second limit is the length of the array that holds a segment's records.
_SEGMENT_SECONDS, _SEGMENT_STEPS = 0.5, 4096


def iterate(
    step: Callable[[Any], Any], state: Any, steps: int, stops_early: bool, progress: Progress = None
) -> tuple[Any, Any]:
    """Applies `step` while `state.running`, and stacks the `state.record` after each step.

    Args:
        step: a `jax.tree_util.Partial` of a module's function, so that it is compiled once.
        state: a pytree with a boolean `running`, and a pytree of numbers, `record`.
        steps: the step after which `running` is false at the latest. After an earlier stop, the
            last record repeats.
        stops_early: whether there can be such a stop. Allowing for one slows a traced loop.
        progress: a plain call tells it of each step that leaves the state running.
    """
    if not is_plain(step, state):
        return _scan(step, state, steps, stops_early)
    pieces, size = [], 1
    while state.running:
        began = time.perf_counter()
        state, *report = _segment(step, state, size)
        count, records = jax.device_get(report)
        pieces.append(jax.tree.map(lambda curve, end=count: curve[:end], records))
        rate = size / (time.perf_counter() - began)
        size = int(np.clip(rate * _SEGMENT_SECONDS, 1, _SEGMENT_STEPS))
        if progress is not None:
            progress(int(count) - (not state.running))
    return state, jax.tree.map(lambda *parts: _joined_and_extended(parts, steps), *pieces)


def scan_in_rounds(
    work: Callable[[Any, Any], tuple[Any, Any]],
    merge: Callable[[Any, Any], Any],
    state: Any,
    items: Any,
    opens_round: np.ndarray,
) -> tuple[Any, Any]:
    """A scan in which each item sees the state as its round found it, so a round can run at once.

    Args:
        work: `work(state, item)` gives a report to merge, and a result.
        merge: `merge(state, report)` gives the next state.
        state: the first state.
        items: a pytree of NumPy arrays, with an entry for each item on the first axis.
        opens_round: whether each item is the first of its round.

    Returns:
        The last state, and the stacked results.
    """
    if not is_plain(state):
        # One scan over all rounds compiles `work` once.
        def step(states: Any, entry: Any) -> Any:
            now, at_opening = states
            at_opening = lax.cond(entry[0], lambda: now, lambda: at_opening)
            report, result = work(at_opening, entry[1])
            return (merge(now, report), at_opening), result

        (state, _), results = lax.scan(step, (state, state), (opens_round, items))
        return state, results
    results = []
    for indices in np.split(np.arange(len(opens_round)), np.flatnonzero(opens_round)[1:]):
        batch = (jax.tree.map(lambda leaf, at=index: leaf[at], items) for index in indices)
        for report, result in parallel_map(functools.partial(work, state), batch):
            state = merge(state, report)
            results.append(result)
    return state, jax.tree.map(lambda *parts: array_module().stack(parts), *results)


@contextlib.contextmanager
def progress_bar(wanted: bool, steps: int, arguments: Any) -> Iterator[Progress]:
    """The `Progress` of a call on these arguments. It moves a bar on, if one is `wanted`.

    Once the call has ended, as by Ctrl-C, it stops any thread that is still at work.
    """
    if not is_plain(arguments):
        yield None
        return
    ended = False

    def tick(count: int) -> None:
        if ended:
            raise InterruptedError
        if bar is not None:
            bar.update(count)

    with tqdm(total=steps, unit=" steps") if wanted else contextlib.nullcontext() as bar:
        try:
            yield tick
        finally:
            ended = True


def _joined_and_extended(parts: tuple[np.ndarray, ...], length: int) -> np.ndarray:
    curve = np.concatenate(parts)
    return np.pad(curve, (0, length - len(curve)), "edge")


def _scan(step: Callable[[Any], Any], state: Any, steps: int, stops_early: bool) -> Any:
    """The loop as a scan, which reverse mode can differentiate."""

    def if_running(state: Any) -> Any:
        return lax.cond(state.running, step, lambda same: same, state)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def visit(state: Any, _: None) -> Any:
        if stops_early:
            state = lax.cond(any_in_batch(state.running), if_running, lambda same: same, state)
        else:
            state = step(state)
        return state, state.record

    return lax.scan(visit, state, None, steps)


@compiled()
def _segment(step: Callable[[Any], Any], state: Any, size: int) -> Any:
    """The state after at most `size` steps, how many were taken, and their records."""

    def visit(now: Any) -> Any:
        state, at = step(now[0]), now[1]
        put = functools.partial(lax.dynamic_update_index_in_dim, index=at, axis=0)
        return state, at + 1, jax.tree.map(put, now[2], state.record)

    blank = jax.tree.map(lambda leaf: np.zeros(_SEGMENT_STEPS, leaf.dtype), state.record)
    start = state, jnp.int32(0), blank
    return lax.while_loop(lambda now: now[0].running & (now[1] < size), visit, start)
