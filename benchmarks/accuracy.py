"""Untuned test errors on the public tables, beside gradient boosting and other peers.

Three shuffled 80/20 splits of at most 12,000 rows. The error is the RMSE or the error rate, and
the time is the fit's process CPU time, compilation aside: pin the process to one core.
"""

import argparse
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn import ensemble, neural_network, svm
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxelm as je
from benchmarks import tables

MAX_ROWS, SPLITS, ELM_UNITS = 12_000, 3, 512
LONG_BOOSTING = {
    "max_iter": 1000,
    "learning_rate": 0.05,
    "early_stopping": True,
    "n_iter_no_change": 30,
    "min_samples_leaf": 5,
}
COLUMNS = ["table", "method", "split", "error", "seconds"]

# Each method takes `(x, y, classes, seed)`, fits, and gives the function that predicts.


def ours(fit, **options):
    def method(x, y, classes, seed):
        model, info = fit(jax.random.key(seed), x, y, classes=classes, **options)
        assert info.ok, je.Status(int(info.status))
        return lambda x: (je.predict_label if classes else je.predict)(model, x)

    return method


def boosting(**options):
    def method(x, y, classes, seed):
        kind = "Classifier" if classes else "Regressor"
        booster = getattr(ensemble, f"HistGradientBoosting{kind}")
        return booster(random_state=seed, **options).fit(*stratifiable(x, y, classes)).predict

    return method


def stratifiable(x, y, classes):
    """Without a class of one row, which scikit-learn's early stopping refuses."""
    kept = np.bincount(y)[y] > 1 if classes else slice(None)
    return x[kept], y[kept]


def standardized(estimator, x, y, classes):
    estimator = make_pipeline(StandardScaler(), estimator)
    if not classes:
        estimator = TransformedTargetRegressor(estimator, transformer=StandardScaler())
    return estimator.fit(x, y).predict


def mlp(x, y, classes, seed):
    network = neural_network.MLPClassifier if classes else neural_network.MLPRegressor
    options = {"early_stopping": True, "max_iter": 500, "n_iter_no_change": 20}
    network = network(hidden_layer_sizes=(128, 128), random_state=seed, **options)
    return standardized(network, *stratifiable(x, y, classes), classes)


def gaussian_svm(x, y, classes, seed):
    return standardized(svm.SVC() if classes else svm.SVR(), x, y, classes)


def erbf(x, y, classes, seed):
    from erbf import ERBFRegressor

    return standardized(ERBFRegressor(random_state=seed), x, y, classes)


def hpelm(x, y, classes, seed):
    from hpelm import ELM

    targets = np.eye(classes)[y] if classes else y[:, None]
    of_x, of_y = StandardScaler().fit(x), StandardScaler().fit(targets)
    np.random.seed(seed)  # hpelm draws from the global generator.
    elm = ELM(x.shape[1], targets.shape[1])
    elm.add_neurons(ELM_UNITS, "tanh")
    elm.train(of_x.transform(x), of_y.transform(targets))

    def predict(x):
        values = of_y.inverse_transform(elm.predict(of_x.transform(x)))
        return values.argmax(axis=1) if classes else values[:, 0]

    return predict


METHODS = {
    "fit_rbf": ours(je.fit_rbf),
    "boosting": boosting(),
    "long_boosting": boosting(**LONG_BOOSTING),
    "mlp": mlp,
    "svm": gaussian_svm,
    "erbf": erbf,
    "fit_elm": ours(je.fit_elm, units=ELM_UNITS),
    "hpelm": hpelm,
}


def measure(table, method, split):
    """The test error and the fitting time of one method on one split."""
    x, y, classes = tables.load(table)
    x, y, x_test, y_test = tables.split(x, y, split, max_rows=MAX_ROWS)
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        predict = METHODS[method](x, y, classes, split)
    seconds = time.process_time() - start
    guess = np.asarray(predict(x_test))
    return np.mean(guess != y_test) if classes else np.mean((guess - y_test) ** 2) ** 0.5, seconds


def run(names=tables.REGRESSION + tables.CLASSIFICATION, methods=METHODS, splits=SPLITS, file=None):
    """One row for each table, method and split. Rows already in `file` are not measured again."""
    known = pd.read_csv(file).to_numpy().tolist() if file and file.exists() else []
    for table in names:
        for method in methods:
            if method == "erbf" and table in tables.CLASSIFICATION:
                continue
            for split in range(splits):
                if not any(row[:3] == [table, method, split] for row in known):
                    known.append([table, method, split, *measure(table, method, split)])
                    if file:
                        pd.DataFrame(known, columns=COLUMNS).to_csv(file, index=False)
    results = pd.DataFrame(known, columns=COLUMNS)
    return results[results.table.isin(names) & results.method.isin(methods)]


def report(results):
    """Markdown tables of mean errors, with the ratios to the better boosting on each table."""
    grouped = results.groupby(["table", "method"])
    # The median time leaves out the first split's compilation.
    errors, seconds = grouped.error.mean().unstack(), grouped.seconds.median().unstack()
    best = errors[["boosting", "long_boosting"]].idxmin(axis=1)
    baseline, its_time = (
        pd.Series({table: frame.at[table, best[table]] for table in best.index})
        for frame in (errors, seconds)
    )
    methods = [method for method in METHODS if method in errors]
    lines = []
    for title, names in ("RMSE", tables.REGRESSION), ("error rate", tables.CLASSIFICATION):
        names = [name for name in names if name in errors.index]
        counted = [name for name in names if name != "shuttle"]
        if not counted:
            continue
        shown = errors.loc[names, methods].dropna(axis=1, how="all")
        cells = shown.map(lambda error: f"{error:.4g}" if error < 1e4 else f"{error:.0f}")
        ratios = shown.div(baseline[names], axis=0).loc[counted]
        cells.loc["ratio to the baseline"] = ratios.apply(gmean).map("{:.3f}".format)
        if "fit_rbf" in shown:
            for label, ratio, form in (
                ("error ratio", errors.fit_rbf / baseline, "{:.2f}"),
                ("time ratio", seconds.fit_rbf / its_time, "{:.1f}"),
            ):
                cells[label] = [*map(form.format, [*ratio[names], gmean(ratio[counted])])]
        rows = [[title, *cells], ["---"] * (cells.shape[1] + 1), *cells.itertuples()]
        lines += ["| " + " | ".join(row) + " |" for row in rows] + [""]
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = tables.REGRESSION + tables.CLASSIFICATION
    parser.add_argument("--tables", nargs="+", choices=names, default=names)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--splits", type=int, default=SPLITS)
    parser.add_argument("--results", type=Path, help="a CSV file that keeps what was measured")
    options = parser.parse_args()
    methods = list(dict.fromkeys([*options.methods, "boosting", "long_boosting"]))
    print(report(run(options.tables, methods, options.splits, options.results)))


if __name__ == "__main__":
    main()
