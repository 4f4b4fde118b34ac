"""How often `fit_rule` tells the truth on planted tables, and how it does on real ones."""

import argparse
import time

import jax
import numpy as np
from scipy.optimize import linear_sum_assignment

import jaxelm as je
from benchmarks import planted, rule_peers, tables
from jaxelm.models.rules.wording import input_names

# A true bump is found if one exception's values on the rows have this cosine with its own.
LEAST_COSINE = 0.7
# For each kind of noise, the numbers of bumps that are planted in each shape of table.
COUNTS = {
    "gaussian": (0, *range(6), *range(6)),
    "heavy": (0, 3),
    "uneven": (0, 3),
    "labels": (0, 1, 3, 5),
    "curved": (0, 1, 2, 3) * 2,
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
    curved = [any(curve.input == at for curve in table.curves) for at in range(shape[1])]
    result["curves on exactly their inputs"] = [found.curved.tolist() == curved]
    if classes is None and not table.curves:
        best, _, errors = planted.oracle(table)
        ours = np.asarray(je.predict(model, table.x(table.z_test))) / table.y_unit
        ratio = np.divide(*np.linalg.norm([ours, best] - table.truth(table.z_test), axis=1))
        result["all slopes within 4 of the oracle's errors"] = [(misses < 4 * errors).all()]
        result["median error over the oracle's"] = [ratio]
    return result


def truth(seed, kinds, shapes):
    """A column of results for each kind of noise."""
    columns = {}
    for kind in kinds:
        cases = [(shape, count) for shape in shapes for count in COUNTS[kind]]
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


def real(names, rows, all_units):
    """Test errors over an additive spline model's, and whether both halves tell one story.

    One key is enough: `tests/test_rules.py` shows that another gives the same model, bit for bit.
    """
    models = "linear", "`fit_rule`", "`all_units=True`", "EBM"
    print_row("table", "splines", *models, "curves, exceptions", "slopes that flip", "flagged")
    print_row(*["---"] * 9)
    for name in names:
        x, y, x_test, y_test, classes = table = split(name, rows)
        first = np.arange(len(y)) % 2 == 0
        # Halves are taken by weights, so that they compile nothing.
        variants = [{}, {"weights": first}, {"weights": ~first}] + [{"all_units": True}] * all_units
        fits = [je.fit_rule(jax.random.key(0), x, y, classes=classes, **each) for each in variants]
        answer = je.predict_proba if classes else je.predict
        ours = [rule_peers.error(y_test, answer(fit[0], x_test), classes) for fit in fits[::3]]
        if name in tables.MIXED:
            # The other models get the numbers that `fit_rule` made of the frame.
            encoder = fits[0][0].encoder
            numbers = je.table.encode(encoder, x, y), je.table.encode(encoder, x_test)
            table = np.float64(numbers[0]), y, np.float64(numbers[1]), y_test, classes
        splines = rule_peers.splines(table)
        errors = [rule_peers.linear(table), *ours] + [np.nan] * (not all_units)
        errors.append(rule_peers.boosting(table))
        found = [jax.device_get(je.exceptions(model, x, info=info)) for model, info in fits[:3]]
        # A half may lack a level of a category, so the slopes are matched by name.
        scores = [
            dict(zip(input_names(each), each.slope / each.slope_error.clip(1e-30), strict=True))
            for each in found
        ]
        common = [name for name in scores[0] if all(name in each for each in scores)]
        scores = np.array([[each[name] for name in common] for each in scores])
        print_row(
            name,
            f"{splines:.4g}",
            *(f"{error / splines:.3f}".replace("nan", "") for error in errors),
            f"{found[0].curved.sum()}, {found[0].active.sum()}",
            f"{((scores > 3).any(axis=0) & (scores < -3).any(axis=0)).sum()} of {scores[0].size}",
            str(sum(not info.ok for _, info in fits)),
        )
        jax.clear_caches()  # Each table has programs of its own, which would use up memory maps.


def split(name, rows):
    """`(x, y, x_test, y_test, classes)`. A table with text, dates or gaps stays a frame."""
    x, y, classes = (tables.read if name in tables.MIXED else tables.load)(name)
    return *tables.split(x, y, max_rows=rows), classes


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
    parts = {
        "truth": lambda: truth(options.seed, options.noise, planted.SHAPES[: options.shapes]),
        "real": lambda: real(options.tables, options.rows, options.all_units),
        "speed": speed,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seed", type=int, default=1, help="draws other planted tables")
    parser.add_argument("--noise", nargs="+", choices=COUNTS, default=COUNTS)
    parser.add_argument("--shapes", type=int, help="plants only the first so many shapes")
    names = tables.NUMERIC + tables.MIXED
    parser.add_argument("--tables", nargs="+", choices=names, default=names)
    parser.add_argument("--rows", type=int, default=5000, help="of each real table")
    parser.add_argument("--all-units", action="store_true", help="adds that fit of each real table")
    options = parser.parse_args()
    for name in options.only:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
