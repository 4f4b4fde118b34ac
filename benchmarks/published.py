"""Four published ELM results, beside jaxelm and a plain NumPy fit of the same neurons.

The source is Liang, Huang, Saratchandran and Sundararajan (2006): a batch ELM with sigmoid units,
weights and biases from U(−1, 1), no output bias and no penalty, as the mean of 50 trials.
"""

import jax
import numpy as np
import pandas as pd
from scipy.special import expit

import jaxelm as je
from benchmarks import tables

PUBLISHED = {  # Training rows, units, and the test RMSE or accuracy.
    "abalone": (3000, 25, 0.0771),
    "california_housing": (8000, 50, 0.1333),
    "segment": (1500, 180, 0.9507),
    "satimage": (4435, 400, 0.8897),
}


def scaled(name):
    """Regression inputs and targets in [0, 1], and a classifier's inputs in [−1, 1]."""
    x, y, classes = tables.load(name)
    if name == "abalone":  # The paper has eight inputs, so sex is one number and not one-hot.
        sex = pd.read_csv(tables.DATA / "abalone.csv")["sex"].map({"M": 0, "F": 1, "I": 2})
        x = np.column_stack([sex, x[:, :-3]])
    x = unit_range(x)
    return (2 * x - 1, y, classes) if classes else (x, unit_range(y), None)


def unit_range(a):
    return (a - a.min(axis=0)) / np.where(np.ptp(a, axis=0) > 0, np.ptp(a, axis=0), 1)


def trial(rng, x, y, classes, rows, units):
    """The scores of jaxelm and NumPy on one split and one draw, and whether the fit was flagged."""
    train, test = np.split(rng.permutation(len(x)), [rows])
    w, b = rng.uniform(-1, 1, (x.shape[1], units)), rng.uniform(-1, 1, units)

    basis = je.basis.neurons(w, b, activation="sigmoid")
    model, info = je.fit(basis, x[train], y[train], alpha=0, intercept=False, classes=classes)
    ours = np.asarray(je.predict(model, x[test]))

    hidden, targets = expit(x @ w + b), np.eye(classes)[y] if classes else y
    plain = hidden[test] @ np.linalg.lstsq(hidden[train], targets[train])[0]

    def score(outputs):
        if classes:
            return np.mean(outputs.argmax(axis=1) == y[test])
        return np.sqrt(np.mean((outputs - y[test]) ** 2))

    return score(ours), score(plain), not info.ok


def measure(name, trials):
    """A `(trials, 3)` array of what `trial` gives."""
    rng, table = np.random.default_rng(0), scaled(name)
    return np.array([trial(rng, *table, *PUBLISHED[name][:2]) for _ in range(trials)])


def run(trials=50):
    """The lines of a Markdown table."""
    yield "| table | units | test score | published | jaxelm | NumPy | gap | flagged |"
    yield "| --- " * 8 + "|"
    for name, (_, units, published) in PUBLISHED.items():
        with jax.enable_x64():
            ours, plain, flagged = measure(name, trials).mean(axis=0)
        score = "RMSE" if name in tables.REGRESSION else "accuracy"
        yield (
            f"| {name} | {units} | {score} | {published:.4f} | {ours:.4f} | {plain:.4f} "
            f"| {ours / published - 1:+.1%} | {flagged:.0%} |"
        )


if __name__ == "__main__":
    for line in run():
        print(line, flush=True)
