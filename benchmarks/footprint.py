"""What has no peer: peak memory, growth, and the share of the machine."""

import jax
import numpy as np

import jaxelm as je
from benchmarks.elm import KEY, fit_hpelm, sample
from benchmarks.streaming import peak_bytes
from benchmarks.timing import in_new_process, take_turns


def time_and_memory(side, rows, units):
    """Warm seconds, and the peak MiB of the whole process, its data and the compiler included."""
    x, y = sample(rows)
    sides = {
        "jaxelm": lambda: je.fit_elm(KEY, x, y, units=units),
        "hpelm": lambda: fit_hpelm(np.float64(x), np.float64(y), units),
    }
    (timing,) = take_turns(sides[side])
    return timing.seconds, peak_bytes() / 2**20


def product_rate(side=2048):
    """Floating-point operations a second in a large float32 product."""
    matrix = jax.random.normal(KEY, (side, side))
    (timing,) = take_turns(lambda: jax.numpy.matmul(matrix, matrix, precision="highest"))
    return 2 * side**3 / timing.seconds


def tables(units=512):
    """Markdown lines."""
    rate = product_rate()
    yield f"| Rows, {units} units | Seconds | Peak MiB | hpelm, MiB | Of {rate / 1e9:.0f} GFLOP/s |"
    yield "| --: | --: | --: | --: | --: |"
    for rows in (100_000, 1_000_000):
        seconds, peak = in_new_process(time_and_memory, "jaxelm", rows, units)
        _, peer_peak = in_new_process(time_and_memory, "hpelm", rows, units)
        share = rows * units**2 / seconds / rate  # Only half a Gram matrix counts as useful work.
        yield f"| {rows:,} | {seconds:.2f} | {peak:.0f} | {peer_peak:.0f} | {share:.0%} |"
