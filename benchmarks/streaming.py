"""Time and peak memory of a stream, at two lengths. Each runs in a process of its own.

Usage: python -m benchmarks.streaming [ROWS [UNITS]]
"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

import jaxelm as je

INPUTS, BATCH_ROWS, NOISE = 8, 2**16, 0.1


@dataclass(frozen=True)
class Run:
    """`seconds` covers making the rows, absorbing them and the solve, all already compiled."""

    rows: int
    units: int
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    test_rmse: float
    ok: bool


def batches(rows, seed):
    rng = np.random.default_rng(seed)
    for start in range(0, rows, BATCH_ROWS):
        draws = rng.standard_normal((min(BATCH_ROWS, rows - start), INPUTS + 1), np.float32)
        x = draws[:, 1:]
        yield x, np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 2 + NOISE * draws[:, 0]


def peak_bytes():
    """The process's largest resident size. Linux's `ru_maxrss` would count the parent's too."""
    if sys.platform == "linux":
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(rows, units):
    x, y = next(batches(BATCH_ROWS, seed=0))
    basis = je.basis.random(jax.random.key(0), x, units)
    warm_up = [(x[:size], y[:size]) for size in (1, 16, 256, BATCH_ROWS)]
    jax.block_until_ready(je.stream.fit(basis, warm_up))
    wall, cpu = time.perf_counter(), time.process_time()
    model, info = jax.block_until_ready(je.stream.fit(basis, batches(rows, seed=1)))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    error = float(je.metrics.rmse(je.predict(model, x), y))
    return Run(rows, units, wall, cpu, peak_bytes(), error, bool(info.ok))


def run(rows=20_000_000, units=256):
    """A `Run` for a tenth of the rows, and one for all."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        return list(pool.map(measure, (rows // 10, rows), (units, units)))


if __name__ == "__main__":
    print(
        "| rows | units | seconds | CPU seconds | peak MiB | test RMSE | ok |\n"
        + "| --- " * 7
        + "|"
    )
    for each in run(*map(int, sys.argv[1:])):
        print(
            f"| {each.rows:,} | {each.units} | {each.seconds:.1f} | {each.cpu_seconds:.1f} "
            f"| {each.peak_bytes / 2**20:.0f} | {each.test_rmse:.4f} | {each.ok} |"
        )
