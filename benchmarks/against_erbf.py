"""The time that `fit_rbf` takes to reach the test error of the erbf package's defaults.

On each regression table, the cheapest of a fixed ladder of sizes that reaches that error is timed.
If none does, the last is, and its error shows the miss.
"""

import functools

import jax
import numpy as np
from erbf import ERBFRegressor
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxelm as je
from benchmarks import tables
from benchmarks.timing import Result, take_turns

MAX_ROWS = 12_000
# Units and steps, by rising cost.
LADDER = (24, 20), (32, 40), (48, 60), (64, 100), (128, 150), (None, None)


def compare(table):
    x, y, x_test, y_test = tables.split(*tables.load(table)[:2], max_rows=MAX_ROWS)
    key = jax.random.key(0)

    def error(predict):
        return np.sqrt(np.mean((np.asarray(predict(x_test)) - y_test) ** 2))

    def peer():
        network = make_pipeline(StandardScaler(), ERBFRegressor(random_state=0))
        return TransformedTargetRegressor(network, transformer=StandardScaler()).fit(x, y).predict

    goal = error(peer())
    for units, steps in LADDER:
        fit = functools.partial(je.fit_rbf, key, x, y, units=units, steps=steps)
        (trial,) = take_turns(fit, repeats=1)
        reached = error(functools.partial(je.predict, trial.value[0]))
        if reached <= goal:
            break
    ours, theirs = take_turns(fit, peer, repeats=1)
    size = f"{table}, " + (f"{units} units, {steps} steps" if units else "defaults")
    errors = f"RMSE {reached:.4g}", f"RMSE {goal:.4g}"
    return Result(
        "reaching erbf's error", size, "erbf", ours.seconds, theirs.seconds, trial.first, *errors
    )


def run():
    return map(compare, tables.REGRESSION)
