"""How near the default penalty comes to the best one: `python -m benchmarks.penalty`.

The best is that of least test error among eight penalties a decade, from the float64 spectrum of
the same features. Regression is scored by RMSE over the best, and classifiers by points of
extra error.
"""

import argparse

import jax
import numpy as np

import jaxelm as je
from benchmarks import tables

ALPHAS = np.logspace(-7, 5, 97)
CURVES = {
    "sine": (1, lambda x: np.sin(6 * x[:, 0])),
    "Runge": (1, lambda x: 1 / (1 + 25 * x[:, 0] ** 2)),
    "kink": (1, lambda x: np.abs(x[:, 0])),
    "waves": (2, lambda x: np.sin(3 * x[:, 0]) * np.cos(2 * x[:, 1])),
    "bump": (4, lambda x: np.exp(-(x**2).sum(axis=1))),
}


def error(predictions, y, classes):
    if classes:
        return 100 * np.mean(predictions.argmax(axis=1) != y)
    return np.sqrt(np.mean((predictions.ravel() - y) ** 2))


def errors(seed, x, y, x_test, y_test, classes=None):
    """The test error of `fit_elm`, and the least that any penalty gives."""
    model, info = je.fit_elm(jax.random.key(seed), x, y, classes=classes)
    assert info.ok
    train, test = (np.float64(je.features(model.basis, rows)) for rows in (x, x_test))
    targets = np.eye(classes)[y] if classes else y[:, None]
    train, test = train - train.mean(axis=0), test - train.mean(axis=0)
    squares, right = np.linalg.eigh(train.T @ train)
    test, along = test @ right, right.T @ (train.T @ targets)
    fits = (test @ (along / (squares + alpha)[:, None]) for alpha in ALPHAS)
    best = min(error(fitted + targets.mean(axis=0), y_test, classes) for fitted in fits)
    return error(np.asarray(je.predict(model, x_test)), y_test, classes), best


def on_table(name, seeds):
    """At 300, 1,200 and 4,800 rows, or at four fifths of the table if it has fewer."""
    x, y, classes = tables.load(name)
    for rows in sorted({min(size, len(x) * 4 // 5) for size in (300, 1200, 4800)}):
        for seed in range(seeds):
            train, test, _ = np.split(
                np.random.default_rng(seed).permutation(len(x)), [rows, rows + 2000]
            )
            ours, best = errors(seed, x[train], y[train], x[test], y[test], classes)
            yield ours - best if classes else ours / best


def on_curve(name, rows):
    inputs, curve = CURVES[name]
    x, x_test = np.split(np.random.default_rng(0).uniform(-1, 1, (rows + 2000, inputs)), [rows])
    model, _ = je.fit_elm(jax.random.key(0), x, curve(x))
    return error(np.asarray(je.predict(model, x_test)), curve(x_test), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = parser.parse_args().seeds
    for title, names in ("regression", tables.REGRESSION), ("classifiers", tables.CLASSIFICATION):
        scores = {name: list(on_table(name, seeds)) for name in names}
        scores[title] = np.concatenate(list(scores.values()))
        for name, own in scores.items():
            print(f"{name:20} mean {np.mean(own):.3f}  worst {max(own):.3f}  fits {len(own)}")
    print("Noise-free curves: RMSE at 60, 300 and 1,200 rows")
    for name in CURVES:
        print(f"{name:20}", *(f"{on_curve(name, rows):.1e}" for rows in (60, 300, 1200)))


if __name__ == "__main__":
    main()
