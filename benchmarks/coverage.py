"""How often 90% intervals hold the target, on every regression table.

Each of five shuffles keeps at most 12,000 rows: 60% fit the default ELM, 20% calibrate the
conformal intervals and 20% test. The Bayesian interval is 1.645 predictive standard deviations.
Widths are means, in standard deviations of the target.
"""

import jax
import numpy as np
import pandas as pd

import jaxelm as je
from benchmarks import tables

SHUFFLES, DRAWS = 5, 200


def measure(x, y, seed):
    x, y, x_test, y_test = tables.split(x, y, seed, max_rows=12_000)
    x, y, *held_out = tables.split(x, y, seed, test_share=0.25)
    posterior, info = je.fit_posterior(je.basis.random(jax.random.key(seed), x, 512), x, y)
    assert info.ok
    center, reach = je.predict(posterior.model, x_test), 1.645 * je.predict_std(posterior, x_test)
    conformal = [
        je.predict_interval(posterior.model, x_test, held_out=held_out, adaptive=adaptive)
        for adaptive in (False, True)
    ]
    return [
        (np.mean((low <= y_test) & (y_test <= high)), np.mean(high - low) / y.std())
        for low, high in np.array([*conformal, (center - reach, center + reach)])
    ]


def run():
    """Each table's name, and the coverage and width of the three intervals."""
    for name in tables.REGRESSION:
        x, y, _ = tables.load(name)
        yield name, np.mean([measure(x, y, seed) for seed in range(SHUFFLES)], axis=0).ravel()


def by_third(position, covered, start, end):
    """The share of rows covered in each third of a range."""
    third = np.minimum(3 * (position - start) // (end - start), 2)
    return [covered[third == each].mean() for each in range(3)]


def mcycle(rng):
    rows = rng.permutation(pd.read_csv(tables.DATA.parent / "mixed/mcycle.csv").to_numpy())
    return rows[:, :1], rows[:, 1]


def planted(rng, rows, inputs):
    x = rng.uniform(size=(rows, inputs))
    return x, np.sin(3 * x[:, -1]) + 0.1 * 10 ** x[:, 0] * rng.normal(size=rows)


UNEVEN = {
    "mcycle, 133 rows": mcycle,
    "planted, 400 rows, 1 input": lambda rng: planted(rng, 400, 1),
    "planted, 1,000 rows, 10 inputs": lambda rng: planted(rng, 1000, 10),
}


def uneven(draw):
    """Coverage in each third of the first input and overall, with one width and adaptive."""
    seen = []
    for seed in range(DRAWS):
        x, y = draw(np.random.default_rng(seed))
        fit, held, test = np.split(np.arange(len(y)), [len(y) // 2, 3 * len(y) // 4])
        model, _ = je.fit_elm(jax.random.key(seed), x[fit], y[fit], units=64)
        covered = []
        for adaptive in False, True:
            options = {"held_out": (x[held], y[held]), "adaptive": adaptive}
            low, high = np.array(je.predict_interval(model, x[test], **options))
            covered.append((low <= y[test]) & (y[test] <= high))
        seen.append([x[test, 0], *covered])
    position, *covered = np.hstack(seen)
    return [[*by_third(position, c, position.min(), position.max()), c.mean()] for c in covered]


if __name__ == "__main__":
    print("| data | one width: thirds | all | adaptive: thirds | all |\n" + "| --- " * 5 + "|")
    for name, draw in UNEVEN.items():
        cells = ("{:.0%}, {:.0%}, {:.0%} | {:.1%}".format(*each) for each in uneven(draw))
        print("|", name, "|", " | ".join(cells), "|", flush=True)
    line, seen = "| {} |" + " {:.1%} | {:.2f} |" * 3, []
    print("\n| table | one width | width | adaptive | width | Bayesian | width |")
    print("| --- " * 7 + "|")
    for name, figures in run():
        seen.append(figures)
        print(line.format(name, *figures), flush=True)
    print(line.format("mean", *np.mean(seen, axis=0)))
