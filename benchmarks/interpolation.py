"""`interpolate` and its evaluation beside SciPy's `RBFInterpolator`, both in float64."""

from functools import partial

import jax
import numpy as np
from scipy.interpolate import RBFInterpolator

import jaxelm as je
from benchmarks.timing import Result, take_turns

PEER = "SciPy RBFInterpolator"
QUERIES = 20_000
CASES = [  # Rows, inputs, kernel, width, and SciPy's epsilon for that width.
    (1000, 2, "thin_plate_spline", 1.0, 1.0),
    (2000, 5, "gaussian", 0.2, 1 / (0.2 * 2**0.5)),
    (4000, 3, "cubic", 1.0, 1.0),
]


def truth(x):
    return np.sin(4 * x[:, 0]) * np.cos(3 * x[:, 1:].mean(axis=1))


def compare(rows, inputs, kernel, width, epsilon):
    rng = np.random.default_rng(0)
    x, queries = rng.uniform(size=(rows, inputs)), rng.uniform(size=(QUERIES, inputs))
    fits = take_turns(
        partial(je.interpolate, x, truth(x), kernel=kernel, width=width),
        partial(RBFInterpolator, x, truth(x), kernel=kernel, epsilon=epsilon),
    )
    model, info = fits[0].value
    assert info.ok
    answers = take_turns(partial(je.predict, model, queries), partial(fits[1].value, queries))
    errors = [f"RMSE {je.metrics.rmse(side.value, truth(queries)):.3e}" for side in answers]
    size = f"{rows:,} × {inputs}, {kernel}"
    return [
        Result(work, size, PEER, ours.seconds, peer.seconds, ours.first, *errors)
        for work, (ours, peer) in [("interpolate", fits), ("evaluate an interpolant", answers)]
    ]


def run():
    for case in CASES:
        with jax.enable_x64():
            results = compare(*case)
        yield from results
