"""Timing two sides fairly, and the record of one comparison."""

import importlib
import multiprocessing
import os
import platform
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import jax
from threadpoolctl import ThreadpoolController

# Idle BLAS and OpenMP threads spin for a moment, and would take a core from the next side.
_SETTLE_SECONDS = 0.15


@dataclass(frozen=True)
class Timing:
    """The median warm time, the first call's time, and what the last call returned."""

    seconds: float
    first: float
    value: object


@dataclass(frozen=True)
class Result:
    """One size of one kind of work. The errors are short text, in the work's own measure."""

    work: str
    size: str
    peer: str
    seconds: float
    peer_seconds: float
    first_call: float
    error: str = ""
    peer_error: str = ""

    @property
    def ratio(self):
        return self.peer_seconds / self.seconds


def processor():
    """The name of the host's processor."""
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return f"{names[0] if names else platform.processor()}, with {os.cpu_count()} cores"


def take_turns(*sides, repeats=3):
    """Warms each callable once, then times them in turn. Gives one `Timing` for each."""
    first = [_timed(side)[0] for side in sides]
    rounds = [[_timed(side) for side in sides] for _ in range(repeats)]
    return [
        Timing(statistics.median(seconds for seconds, _ in runs), cold, runs[-1][1])
        for cold, runs in zip(first, zip(*rounds, strict=True), strict=True)
    ]


def on_best_threads(side):
    """A peer on one BLAS thread if a trial shows that to be faster, as it is for small work."""
    pools = ThreadpoolController()

    def single():
        with pools.limit(limits=1):
            return side()

    timings = take_turns(side, single, repeats=2)
    return side if timings[0].seconds <= timings[1].seconds else single


def report(results):
    """Prints each result as it arrives, and gives them all."""
    seen = []
    for result in results:
        print(f"{result.ratio:.2f}×", result, flush=True)
        seen.append(result)
    return seen


def run_module(name):
    return report(importlib.import_module(f"benchmarks.{name}").run())


def in_new_process(function, *arguments):
    """Calls a module's function where nothing is compiled yet, and no peer's threads linger."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _timed(side):
    time.sleep(_SETTLE_SECONDS)
    start = time.perf_counter()
    value = jax.block_until_ready(side())
    return time.perf_counter() - start, value
