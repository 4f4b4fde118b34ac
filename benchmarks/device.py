"""Checks the accuracy of the main fits, and times them, on whatever device JAX finds.

Each closed-form fit is held against a float64 solve in NumPy, and each trained one against the
noise. The command fails if a fit is flagged, or is wrong without a flag.
"""

import argparse
import sys

import jax
import numpy as np

import jaxelm as je
from benchmarks.timing import processor, take_turns

KEY, NOISE, ALPHA = jax.random.key(0), 0.1, 1.0
# How far float32 predictions may be from those of float64, and a trained model from the truth.
ROUNDING, TRAINING = 1e-3, 2 * NOISE


def truth(x):
    return np.sin(x[:, 0] + x[:, 1]) + np.tanh(x[:, 2] * x[:, 3])


def in_float64(basis, x, y, x_test):
    """The predictions of a ridge fit on the same features."""
    hidden, new = (np.float64(je.features(basis, part)) for part in (x, x_test))
    means, mean = hidden.mean(axis=0), np.float64(y).mean()
    hidden -= means
    gram = hidden.T @ hidden + ALPHA * np.eye(len(means))
    return (new - means) @ np.linalg.solve(gram, hidden.T @ (y - mean)) + mean


def cases(rows, units):
    """For each fit: its name, the call, the test rows, the wanted predictions and the limit."""
    rng = np.random.default_rng(0)
    x, x_test = (np.float32(rng.normal(size=(count, 8))) for count in (rows, 2000))
    y = np.float32(truth(x) + NOISE * rng.normal(size=rows))
    basis = je.basis.random(KEY, x, units)
    exact = x_test, in_float64(basis, x, y, x_test), ROUNDING
    yield "fit", lambda: je.fit(basis, x, y, alpha=ALPHA), *exact
    yield "fit, by QR", lambda: je.fit(basis, x, y, alpha=ALPHA, method="qr"), *exact
    yield "stream.fit", lambda: je.stream.fit(basis, x, y, alpha=ALPHA), *exact
    compiled = jax.jit(lambda x, y: je.fit(basis, x, y, alpha=ALPHA))
    yield "fit, under jit", lambda: compiled(x, y), *exact
    yield "fit_rbf", lambda: je.fit_rbf(KEY, x[:2000], y[:2000]), x_test, truth(x_test), TRAINING


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--units", type=int, default=256)
    options = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; the host is {processor()}\n")
    print("| Work | First call | Later calls | Relative error | Passed |\n" + "| --- " * 5 + "|")
    failures = 0
    for name, call, x_test, wanted, limit in cases(options.rows, options.units):
        (timing,) = take_turns(call, repeats=1)
        model, info = timing.value
        error = np.linalg.norm(je.predict(model, x_test) - wanted) / np.linalg.norm(wanted)
        failures += not (passed := bool(info.ok and error < limit))
        print(
            f"| {name} | {timing.first:.1f} s | {timing.seconds:.2f} s | {error:.0e} | {passed} |"
        )
    sys.exit(failures)


if __name__ == "__main__":
    main()
