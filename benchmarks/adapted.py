"""Test error against fitting time: the plain ELM, the adapted ELM, hpelm and CatBoost.

It takes the numeric regression tables of over 8,000 rows, whole, on one 80/20 split. hpelm's
penalty is chosen on the test rows, in no time. Our times are those of a second call.
"""

import argparse
import time
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scipy.linalg
from scipy.stats import gmean

import jaxelm as je
from benchmarks import tables
from benchmarks.accuracy import markdown, test_error
from benchmarks.elm import fit_hpelm

LONG = "california_housing", "diamonds", "kin8nm", "power_plant", "protein"
PICTURED = "california_housing"
# The units, or trees, that each method is tried with.
SIZES = {
    "hpelm": (128, 256, 512, 1024, 2048, 4096),
    "adapted ELM": (128, 256, 512, 1024),
    "plain ELM": (128, 256, 512, 1024, 2048),
    "CatBoost": (30, 100, 300, 1000),
}
COLUMNS = ["table", "method", "size", "error", "wall", "cpu"]


def timed(fit):
    """What `fit()` gives, and its wall-clock and CPU seconds."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = jax.block_until_ready(fit())
    return result, time.perf_counter() - wall, time.process_time() - cpu


def measure(table, method, size, known_error=None):
    """The test error and the two times. With `known_error`, hpelm's penalty is not tuned again."""
    x, y, x_test, y_test = tables.split(*tables.load(table)[:2])
    x, x_test = ((part - x.mean(axis=0)) / x.std(axis=0) for part in (x, x_test))
    y, y_test = y - y.mean(), y_test - y.mean()
    if method == "hpelm":
        np.random.seed(0)  # hpelm draws from the global generator.
        machine, *times = timed(lambda: fit_hpelm(x, y, int(size), norm=1e-3))
        return known_error or tuned_error(machine, x_test, y_test), *times
    if method == "CatBoost":
        from catboost import CatBoostRegressor

        booster = CatBoostRegressor(size, verbose=False, allow_writing_files=False)
        _, *times = timed(lambda: booster.fit(x, y))
        return test_error(booster.predict(x_test), y_test, None), *times

    def fit():
        return je.fit_elm(jax.random.key(0), x, y, units=size, rounds=3 * (method != "plain ELM"))

    timed(fit)
    (model, info), *times = timed(fit)
    assert info.ok
    return test_error(je.predict(model, x_test), y_test, None), *times


def tuned_error(machine, x_test, y_test):
    """The least test error of hpelm's neurons, over penalties a decade apart."""
    (gram, moments), hidden, errors = machine.nnet.get_corr(), machine.project(x_test), []
    # hpelm starts its sum from the penalty that it was given.
    diagonal = gram.diagonal() - machine.nnet.norm
    for alpha in np.logspace(-6, 2, 9):
        np.fill_diagonal(gram, diagonal + alpha)
        coef = scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram), moments)
        errors.append(test_error(hidden @ coef[:, 0], y_test, None))
    return min(errors)


def run(file):
    """One row for each table, method and size. Rows already in `file` are not measured again."""
    known = pd.read_csv(file).to_numpy().tolist() if file.exists() else []

    def error(*case):
        if not any(tuple(row[:3]) == case for row in known):
            known.append([*case, *measure(*case)])
            pd.DataFrame(known, columns=COLUMNS).to_csv(file, index=False)
        return next(row[3] for row in known if tuple(row[:3]) == case)

    for table in LONG:
        goal = min(error(table, "hpelm", size) for size in SIZES["hpelm"])
        for size in SIZES["hpelm"]:
            if error(table, "adapted ELM", size) <= goal:
                break
    for method, sizes in SIZES.items():
        for size in sizes:
            error(PICTURED, method, size)
    return pd.read_csv(file)


def finishers(results):
    """For each table, hpelm's best row, and the smallest adapted ELM that is as good, if any."""
    for _, own in results.groupby("table"):
        peer = own.loc[own[own.method == "hpelm"].error.idxmin()]
        yield peer, own[(own.method == "adapted ELM") & (own.error <= peer.error)].head(1)


def report(results, clock):
    """A Markdown table of how much sooner the adapted ELM reaches hpelm's best error."""
    cells, ratios = {}, []
    for peer, ours in finishers(results):
        ratios.append(peer[clock] / ours[clock].min())
        sides = peer, *(row for _, row in ours.iterrows())
        text = [f"{row.error:.4g}, {row['size']} units, {row[clock]:.2f} s" for row in sides]
        cells[peer.table] = text[0], text[1] if len(ours) else "never", f"{ratios[-1]:.1f}"
    cells["geometric mean"] = "", "", f"{gmean(ratios):.1f}"
    names = ["hpelm's best", "adapted ELM", "times sooner"]
    return "\n".join(markdown("table", pd.DataFrame(cells, index=names).T))


def draw(results, clock, file):
    """Error against time on one table, with each point's size beside it."""
    figure, axes = plt.subplots(figsize=(7.5, 4.2), layout="constrained")
    for method, own in results[results.table == PICTURED].groupby("method", sort=False):
        (line,) = axes.semilogx(own[clock], own.error, "o-", label=method)
        style = {"textcoords": "offset points", "fontsize": 8, "color": line.get_color()}
        for size, *point in zip(own["size"], own[clock], own.error, strict=True):
            axes.annotate(size, point, (4, 4), **style)
    seconds = "CPU seconds" if clock == "cpu" else "seconds"
    axes.set(xlabel=f"{seconds} to fit", ylabel="test RMSE")
    axes.set_title("California housing, by the number of units or trees")
    axes.legend()
    figure.savefig(file, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a CSV file that keeps what was measured")
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall")
    parser.add_argument("--retime", choices=["table", "picture"], help="time its rows again")
    parser.add_argument("--picture", type=Path, help="where to save the picture")
    options = parser.parse_args()
    results = run(options.results)
    again = {
        "table": [at for peer, ours in finishers(results) for at in (peer.name, *ours.index)],
        "picture": results.index[results.table == PICTURED],
    }
    for at in again.get(options.retime, []):
        results.loc[at, COLUMNS[3:]] = measure(*results.loc[at, COLUMNS[:4]])
    results.to_csv(options.results, index=False)
    print(report(results, options.clock))
    if options.picture:
        draw(results, options.clock, options.picture)


if __name__ == "__main__":
    main()
