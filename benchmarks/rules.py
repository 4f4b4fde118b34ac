"""How often `fit_rule` tells the truth on planted tables, how it predicts real ones, and its time.

Run `python -m benchmarks.rule_peers` first, to have RuleFit and EBM among the real tables.
"""

import argparse
import json
import time

import jax
import numpy as np
from scipy.optimize import linear_sum_assignment

import jaxelm as je
from benchmarks import planted, rule_peers

# A true bump is found if one exception's values on the rows have this cosine with its own.
LEAST_COSINE = 0.7
# For each kind of noise, the numbers of bumps that are planted in each shape of table.
COUNTS = {
    "gaussian": (0, *range(6), *range(6)),
    "heavy": (0, 3),
    "uneven": (0, 3),
    "labels": (0, 1, 3, 5),
}


def judge(seed, shape, count, kind):
    """What one planted table shows."""
    table, classes = planted.plant(seed, shape, count, kind), 2 if kind == "labels" else None
    x = table.x(table.z)
    model, info = je.fit_rule(jax.random.key(seed), x, table.y * table.y_unit, classes=classes)
    found = jax.device_get(je.exceptions(model, x, info=info))
    active, scale = np.flatnonzero(found.active), table.units / table.y_unit
    values = [np.exp(-np.square((x - found.center[u]) / found.width[u]).sum(1) / 2) for u in active]
    truths = [bump(table.z) for bump in table.bumps]
    cosines = [[a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a in values] for b in truths]
    cosines = np.reshape(cosines, (len(truths), len(values)))
    pairs = zip(*linear_sum_assignment(-cosines), strict=True)
    pairs = [(table.bumps[i], active[j]) for i, j in pairs if cosines[i, j] > LEAST_COSINE]
    misses = np.abs(found.slope * scale - table.slope)
    result = {
        "ok": [bool(info.ok)],
        "count right": [len(active) == len(truths)],
        "none invented where there is none": [] if truths else [len(active) == 0],
        "bumps found": [at < len(pairs) for at in range(len(truths))],
        "false ones for each table": [len(active) - len(pairs)],
        "found on exactly their inputs": [
            np.array_equal(np.flatnonzero(found.width[u] < np.inf), b.inputs) for b, u in pairs
        ],
        "95% intervals that cover a slope": list(misses < 1.96 * found.slope_error * scale),
        "95% intervals that cover a height": [
            abs(found.height[u] - b.height * table.y_unit) < 1.96 * found.height_error[u]
            for b, u in pairs
        ],
    }
    if classes is None:
        best, _, errors = planted.oracle(table)
        ours = np.asarray(je.predict(model, table.x(table.z_test))) / table.y_unit
        ratio = np.divide(*np.linalg.norm([ours, best] - table.truth(table.z_test), axis=1))
        result["all slopes within 4 of the oracle's errors"] = [(misses < 4 * errors).all()]
        result["median error over the oracle's"] = [ratio]
    return result


def truth(seed, kinds):
    """A column of results for each kind of noise."""
    columns = {}
    for kind in kinds:
        cases = [(shape, count) for shape in planted.SHAPES for count in COUNTS[kind]]
        first = 10_000 * seed + 1000 * list(COUNTS).index(kind)
        results = [judge(first + at, *case, kind) for at, case in enumerate(cases)]
        column = columns[kind] = {"tables": str(len(cases))}
        for name in results[0]:
            values = [value for result in results for value in result[name]]
            if name.startswith(("median", "false")):
                column[name] = f"{(np.median if 'median' in name else np.mean)(values):.2f}"
            else:
                column[name] = f"{np.mean(values):.0%} of {len(values)}"
    print_row("", *columns)
    print_row(*["---"] * (1 + len(columns)))
    for name in max(columns.values(), key=len):
        print_row(name, *(column.get(name, "") for column in columns.values()))


def real():
    """The linear model's test error; the others' over it, with how many numbers they hold."""
    peers = json.loads(rule_peers.RESULTS.read_text()) if rule_peers.RESULTS.exists() else {}
    print_row("table", "linear", "`fit_rule`", "`all_units=True`", "RuleFit", "EBM")
    print_row(*["---"] * 6)
    for name in rule_peers.NAMES:
        x, y, x_test, y_test, classes = rule_peers.split(name)
        results, linear = [], rule_peers.linear(name)
        for all_units in False, True:
            model, info = je.fit_rule(jax.random.key(0), x, y, classes=classes, all_units=all_units)
            assert info.ok
            answers = (je.predict_proba if classes else je.predict)(model, x_test)
            used = np.asarray(model.basis.parts[1].widths) < 1e6 * (np.ptp(x, axis=0) + 1)
            size = (x.shape[1] + 1 + used.any(axis=1).sum()) * ((classes or 2) - 1) + 2 * used.sum()
            results.append((rule_peers.error(y_test, answers, classes), size))
        results += [peers.get(name, {}).get(peer) for peer in ("RuleFit", "EBM")]
        cells = [f"{each[0] / linear:.2f} ({each[1]:,})" if each else "" for each in results]
        print_row(name, f"{linear:,.{max(0, 3 - int(np.log10(linear)))}f}", *cells)


def speed():
    """Warm seconds on planted tables with three bumps: the median of three."""
    print_row("rows × inputs", "seconds")
    print_row("---", "---")
    for shape in (4000, 8), (16000, 8), (4000, 32), (16000, 32):
        seconds = []
        for seed in 0, 0, 1, 2:
            table, began = planted.plant(seed, shape, 3), time.perf_counter()
            jax.block_until_ready(je.fit_rule(jax.random.key(0), table.z, table.y))
            seconds.append(time.perf_counter() - began)
        print_row(f"{shape[0]:,} × {shape[1]}", f"{np.median(seconds[1:]):.2f}")


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parts = {"truth": lambda: truth(options.seed, options.noise), "real": real, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seed", type=int, default=1, help="draws other planted tables")
    parser.add_argument("--noise", nargs="+", choices=COUNTS, default=COUNTS)
    options = parser.parse_args()
    for name in options.only:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
