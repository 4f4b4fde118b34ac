"""How long users wait for the compiler, in first calls of a hand-written jitted ELM.

Each figure comes from new processes. Compilation is tracing, lowering and XLA's own work.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

import jaxelm as je
from benchmarks.streaming import peak_bytes
from benchmarks.timing import in_new_process, take_turns

ROWS, INPUTS, UNITS = 2000, 8, 512
RECIPES, MEMBERS = ("fit_rbf", "fit_rule"), 4


def sample(rows):
    rng = np.random.default_rng(rows)
    x = rng.normal(size=(rows, INPUTS))
    y = np.sin(x[:, 0] + x[:, 1]) + np.tanh(x[:, 2] * x[:, 3]) + 0.1 * rng.normal(size=rows)
    return np.float32(x), np.float32(y)


@contextlib.contextmanager
def watch():
    """Gives the `wall` time, the time spent `compiling`, and how many `programs` XLA compiled."""
    seen, spans = SimpleNamespace(programs=0, compiling=0), []

    def listen(event, start, end, **_):
        if event.startswith("/jax/core/compile/"):
            spans.append((start, end))
            seen.programs += event.endswith("backend_compile_duration")

    jax.monitoring.register_event_time_span_listener(listen)
    began, reached = time.perf_counter(), 0
    yield seen
    seen.wall = time.perf_counter() - began
    jax.monitoring.unregister_event_time_span_listener(listen)
    for start, end in sorted(spans):  # Traces nest, so their spans overlap.
        seen.compiling += max(end - max(start, reached), 0)
        reached = max(reached, end)


@jax.jit
def by_hand(key, x, y):
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    of_w, of_b = jax.random.split(key)
    w, b = jax.random.normal(of_w, (INPUTS, UNITS)), jax.random.normal(of_b, (UNITS,))
    hidden = jnp.tanh(z @ w + b)
    q, r = jnp.linalg.qr(hidden)
    return hidden @ jax.scipy.linalg.solve_triangular(r, q.T @ y)


def elm(key, x, y):
    return je.predict(je.fit_elm(key, x, y)[0], x)


def first_call(work, cache=None):
    if cache:
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    key, data = jax.random.key(0), sample(ROWS)
    with watch() as seen:
        jax.block_until_ready({"by hand": by_hand, "elm": elm}[work](key, *data))
    return seen.wall


def sweep(name):
    return jax.jit(jax.vmap(getattr(je, name)))


def sweep_arguments():
    """A key and rows for each fit. On the same rows, `fit_rule` would make one fit for all keys."""
    x, y = sample(MEMBERS * ROWS)
    keys = jax.random.split(jax.random.key(0), MEMBERS)
    return keys, x.reshape(MEMBERS, ROWS, INPUTS), y.reshape(MEMBERS, ROWS)


def first_less_second(name, swept):
    """The seconds that a recipe's first call takes beyond its second."""
    work = sweep(name) if swept else getattr(je, name)
    arguments = sweep_arguments() if swept else (jax.random.key(0), *sample(ROWS))
    (timing,) = take_turns(lambda: work(*arguments), repeats=1)
    return timing.first - timing.seconds


def first_waits(repeats=1):
    """Markdown lines of the main waits. Returns the baseline's seconds."""

    def median(*call):
        return statistics.median(in_new_process(*call) for _ in range(repeats))

    unit = statistics.median(in_new_process(first_call, "by hand") for _ in range(3))
    yield from (f"| Wait, JAX {jax.__version__} | Baselines of {unit:.2f} s |", "| --- | --: |")
    yield f"| First `fit_elm` and `predict` | {median(first_call, 'elm') / unit:.1f} |"
    for name in RECIPES:
        for call, swept in (name, False), (f"jit(vmap({name}))", True):
            wait = median(first_less_second, name, swept) / unit
            yield f"| First `{call}`, less the second | {wait:.1f} |"
    return unit


def more_row_counts():
    key = jax.random.key(0)
    elm(key, *sample(ROWS))
    with watch() as seen:
        for rows in np.geomspace(200, 20_000, 30).astype(int):
            elm(key, *sample(rows))
    return seen.compiling


def five_folds(name, classes):
    """Compilation in the first fit, and the programs compiled in the four after it."""
    key, (x, y) = jax.random.key(0), sample(2500)
    y = y if classes is None else 1 * (y > 0)
    fold, watched = np.repeat(np.arange(5), [500, 470, 530, 485, 515]), []
    for kept in (fold != index for index in range(5)):
        with watch() as seen:
            jax.block_until_ready(getattr(je, name)(key, x[kept], y[kept], classes=classes))
        watched.append(seen)
    return watched[0].compiling, sum(seen.programs for seen in watched[1:])


def serving():
    """Programs compiled for 100 batch sizes, and the MiB that 100 more sizes then add."""
    key, (x, y) = jax.random.key(0), sample(20_000)
    model, _ = je.fit_elm(key, x[:500], y[:500], units=64)
    classifier, _ = je.fit_elm(key, x[:500], y[:500] > 0, units=64, classes=2)
    posterior, _ = je.fit_posterior(model.basis, x[:500], y[:500])
    chances, held_out = np.asarray(je.predict_proba(classifier, x)), (x[500:700], y[500:700])
    calls = {
        "predict": lambda n: je.predict(model, x[:n]),
        "predict_proba": lambda n: je.predict_proba(classifier, x[:n]),
        "predict_std": lambda n: je.predict_std(posterior, x[:n]),
        "predict_interval": lambda n: je.predict_interval(model, x[:n], held_out=held_out),
        "metrics.rmse": lambda n: je.metrics.rmse(y[:n], -y[:n]),
        "metrics.log_loss": lambda n: je.metrics.log_loss(chances[:n], y[:n] > 0),
    }
    counts, programs = np.arange(100) + np.geomspace(1, 19_000, 100).astype(int), {}
    for name, call in calls.items():
        with watch() as seen:
            for count in counts:
                call(count)
        programs[name] = seen.programs
    before = peak_bytes()
    for call in calls.values():
        for count in counts + 101:
            call(count)
    return programs, (peak_bytes() - before) / 2**20


def lines(repeats):
    def median(*call):
        return statistics.median(in_new_process(*call) for _ in range(repeats))

    unit = yield from first_waits(repeats)
    with tempfile.TemporaryDirectory() as cache:
        in_new_process(first_call, "elm", cache)
        yield f"| The same, persistent cache | {median(first_call, 'elm', cache) / unit:.1f} |"
    yield f"| Compilation for 30 more row counts | {median(more_row_counts) / unit:.1f} |"
    for name in RECIPES:
        for kind, classes in ("regression", None), ("two classes", 2):
            first, later = in_new_process(five_folds, name, classes)
            yield f"| Compilation in the first `{name}`, {kind} | {first / unit:.1f} |"
            yield f"| Programs compiled in four more folds | {later} |"
    programs, growth = in_new_process(serving)
    for name, count in programs.items():
        yield f"| Programs compiled for 100 row counts, `{name}` | {count} |"
    yield f"| MiB that 100 more row counts add | {growth:.0f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="processes for each median")
    for line in lines(parser.parse_args().repeats):
        print(line, flush=True)
