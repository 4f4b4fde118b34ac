"""How often 90% intervals hold the target, on every regression table.

Each of five shuffles keeps at most 12,000 rows: 60% fit the default ELM, 20% calibrate the
conformal interval and 20% test. The Bayesian interval is 1.645 predictive standard deviations.
Widths are means, in standard deviations of the target.
"""

import jax
import numpy as np

import jaxelm as je
from benchmarks import tables

SHUFFLES = 5


def measure(x, y, seed):
    x, y, x_test, y_test = tables.split(x, y, seed, max_rows=12_000)
    x, y, *held_out = tables.split(x, y, seed, test_share=0.25)
    posterior, info = je.fit_posterior(je.basis.random(jax.random.key(seed), x, 512), x, y)
    assert info.ok
    center, reach = je.predict(posterior.model, x_test), 1.645 * je.predict_std(posterior, x_test)
    conformal = je.predict_interval(posterior.model, x_test, held_out=held_out)
    return [
        (np.mean((low <= y_test) & (y_test <= high)), np.mean(high - low) / y.std())
        for low, high in np.array([conformal, (center - reach, center + reach)])
    ]


def run():
    """Each table's name, and the coverage and width of the two intervals."""
    for name in tables.REGRESSION:
        x, y, _ = tables.load(name)
        yield name, np.mean([measure(x, y, seed) for seed in range(SHUFFLES)], axis=0).ravel()


if __name__ == "__main__":
    line, seen = "| {} | {:.1%} | {:.2f} | {:.1%} | {:.2f} |", []
    print("| table | conformal coverage | width | Bayesian coverage | width |")
    print("| --- " * 5 + "|")
    for name, figures in run():
        seen.append(figures)
        print(line.format(name, *figures), flush=True)
    print(line.format("mean", *np.mean(seen, axis=0)))
