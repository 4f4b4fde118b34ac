"""How good three kinds of probability are, on the same random neurons.

python -m benchmarks.calibration [--units 512] [--splits 3]
"""

import argparse

import jax
import numpy as np

import jaxelm as je
from benchmarks import tables


def measure(name, seed, units):
    """Accuracy, log loss and calibration error of each readout, on one 80/20 split."""
    x, y, classes = tables.load(name)
    x, y, x_test, y_test = tables.split(x, y, seed)
    basis = je.basis.random(jax.random.key(seed), x, units)
    closed, closed_info = je.fit(basis, x, y, classes=classes)
    softmax, softmax_info = je.fit_softmax(basis, x, y, classes=classes)
    assert closed_info.ok and softmax_info.ok
    probabilities = {
        "softmax of raw scores": jax.nn.softmax(je.predict(closed, x_test)),
        "closed form, calibrated": je.predict_proba(closed, x_test),
        "softmax readout": je.predict_proba(softmax, x_test),
    }
    return {
        readout: [
            je.metrics.accuracy(p.argmax(axis=1), y_test),
            je.metrics.log_loss(p, y_test),
            je.metrics.calibration_error(p, y_test),
        ]
        for readout, p in probabilities.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--units", type=int, default=512)
    parser.add_argument("--splits", type=int, default=3)
    options = parser.parse_args()
    print("| table | probabilities | accuracy | log loss | calibration error |")
    print("| --- " * 5 + "|")
    for name in "letter", "satimage":
        runs = [measure(name, seed, options.units) for seed in range(options.splits)]
        for readout in runs[0]:
            accuracy, loss, error = np.mean([run[readout] for run in runs], axis=0)
            print(f"| {name} | {readout} | {accuracy:.1%} | {loss:.3f} | {error:.3f} |", flush=True)


if __name__ == "__main__":
    main()
