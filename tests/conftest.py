import contextlib
import gc
import itertools
import os
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pytest
from hypothesis import settings

from benchmarks import tables

matplotlib.use("Agg")
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True)
settings.register_profile("long", max_examples=1000, deadline=None, derandomize=False)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--optimized",
        action="store_true",
        help="compile as a user's program does, which takes about three times as long",
    )


def pytest_configure(config):
    # Workers inherit this. BLAS threads that compete for a core slow LAPACK a hundredfold.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # Nearly all of the tests' time goes into compiling, so workers and later runs share programs.
    cache = os.environ.get("JAX_COMPILATION_CACHE_DIR", Path(config.rootpath, ".jax_cache"))
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # The rest goes into tracing, which makes many small objects and records where each came from.
    gc.set_threshold(100_000)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if not config.getoption("optimized"):
        jax.config.update("jax_disable_most_optimizations", True)
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # For processes that tests start.
        if jax.__version_info__ < (0, 11):
            flags = os.environ.get("XLA_FLAGS", "")
            os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false"


_MAPS, _finished = Path("/proc/self/maps"), itertools.count(1)


def pytest_runtest_teardown():
    # Each compiled kernel maps memory, and Linux ends a process that has 65,530 mappings.
    if next(_finished) % 5 == 0 and _MAPS.exists() and _MAPS.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()


@pytest.fixture
def no_collection():
    """A KeyboardInterrupt that lands in a callback of the garbage collector is lost."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Runs a test with x64 off and on."""
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.fixture
def data_folder():
    if not tables.DATA.is_dir():
        pytest.skip("the public tables are not in ../shared/data")
    return tables.DATA.parent


@pytest.fixture
def table(data_folder):
    """`table(name)` gives `(x, y, classes)`."""
    return tables.load


@pytest.fixture
def no_compilation():
    """A context in which tracing or compiling fails the test; `of="backend"` may trace."""

    @contextlib.contextmanager
    def watch(of=""):
        events = []

        def listen(event, duration, **details):
            if event.startswith(f"/jax/core/compile/{of}"):
                events.append((event, details))

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
        assert not events

    return watch
