"""How good three kinds of probability are, on the same random neurons."""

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


def run(units=512, splits=1):
    """The lines of a Markdown table."""
    yield "| table | probabilities | accuracy | log loss | calibration error |"
    yield "| --- " * 5 + "|"
    for name in "letter", "satimage":
        runs = [measure(name, seed, units) for seed in range(splits)]
        for readout in runs[0]:
            accuracy, loss, error = np.mean([scores[readout] for scores in runs], axis=0)
            yield f"| {name} | {readout} | {accuracy:.1%} | {loss:.3f} | {error:.3f} |"


if __name__ == "__main__":
    for line in run():
        print(line, flush=True)
