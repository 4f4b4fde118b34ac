"""Untuned test errors on the public tables, beside CatBoost and other peers.

Three shuffled 80/20 splits of at most 6,000 rows. The error is the RMSE or the log loss, and the
time is the fit's process CPU time, compilation aside: pin the process to one core.
"""

import argparse
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn import base, calibration, compose, ensemble, gaussian_process, neural_network, svm
from sklearn.gaussian_process import kernels
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

import jaxelm as je
from benchmarks import tables

MAX_ROWS, SPLITS = 6_000, 3
# The exact Gaussian process takes tables up to this size, and a length scale for so many inputs.
GP_ROWS, GP_INPUTS = 1_100, 20
LEAST_CHANCE = 1e-7
COLUMNS = ["table", "method", "split", "error", "seconds"]
TEXT = compose.make_column_selector(dtype_exclude="number")
# Small and large, numeric and mixed, values and labels.
TIMED = ("abalone", "concrete", "kin8nm", "phoneme", "segment", "attrition", "saratoga", "titanic")
# `basis.adapted` was developed on these tables, and has only been measured on the others.
DEVELOPMENT = ("airfoil", "concrete", "diamonds", "protein", "wine_quality_red")
DEVELOPMENT += ("letter", "phoneme", "pima_diabetes", "segment")
DEVELOPMENT += ("attrition", "sacramento", "texas_housing", "titanic", "wage")
KINDS = {
    "numeric regression": tables.REGRESSION,
    "numeric classification, without shuttle": set(tables.CLASSIFICATION) - {"shuttle"},
    "mixed": tables.MIXED,
}

# Each method takes `(frame, y, classes, seed)`, fits, and gives the function that predicts
# values or probabilities.


def ours(fit, **options):
    def method(frame, y, classes, seed):
        model, info = fit(jax.random.key(seed), frame, y, classes=classes, **options)
        assert info.ok, je.Status(int(info.status))
        return lambda frame: (je.predict_proba if classes else je.predict)(model, frame)

    return method


def peer(estimator, frame, y, classes):
    """Fits an estimator with scikit-learn's interface."""
    estimator.fit(with_days(frame), y)

    def predict(frame):
        if not classes:
            return estimator.predict(with_days(frame))
        chances = np.zeros((len(frame), classes))
        chances[:, estimator.classes_] = estimator.predict_proba(with_days(frame))
        return chances

    return predict


def with_days(frame):
    """With dates as numbers and no missing text, as the peers need it."""
    text = {name: frame[name].fillna("missing").astype(object) for name in TEXT(frame)}
    for name, column in text.items():
        if column.str.fullmatch(r"\d{4}-\d\d-\d\d").all():
            text[name] = (pd.to_datetime(column) - pd.Timestamp(0)).dt.days
    return frame.assign(**text)


def standardized(estimator, classes):
    """Behind one-hot text and standardised numbers, with medians in their gaps."""
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    columns = compose.make_column_transformer((one_hot, TEXT), remainder=numbers)
    estimator = make_pipeline(columns, estimator)
    if classes:
        return estimator
    return compose.TransformedTargetRegressor(estimator, transformer=StandardScaler())


def catboost(frame, y, classes, seed):
    from catboost import CatBoostClassifier, CatBoostRegressor

    booster = (CatBoostClassifier if classes else CatBoostRegressor)(
        cat_features=TEXT(with_days(frame)),
        random_seed=seed,
        thread_count=1,
        verbose=False,
        allow_writing_files=False,
    )
    return peer(booster, frame, y, classes)


def boosting(frame, y, classes, seed, **options):
    booster = getattr(ensemble, f"HistGradientBoosting{'Classifier' if classes else 'Regressor'}")
    booster = booster(
        random_state=seed, categorical_features=range(len(TEXT(with_days(frame)))), **options
    )
    codes = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, max_categories=255)
    columns = compose.make_column_transformer((codes, TEXT), remainder="passthrough")
    booster.set_params(categorical_features=list(booster.categorical_features) or None)
    return peer(make_pipeline(columns, booster), frame, y, classes)


def mlp(frame, y, classes, seed):
    network = neural_network.MLPClassifier if classes else neural_network.MLPRegressor
    options = {"early_stopping": True, "max_iter": 500, "n_iter_no_change": 20}
    network = network(hidden_layer_sizes=(128, 128), random_state=seed, **options)
    return peer(standardized(network, classes), *stratifiable(frame, y, classes), classes)


def stratifiable(frame, y, classes):
    """Without a class of one row, which scikit-learn's own splits refuse."""
    kept = np.bincount(y)[y] > 1 if classes else slice(None)
    return frame[kept], y[kept]


def long_boosting(frame, y, classes, seed):
    options = {"max_iter": 1000, "learning_rate": 0.05, "min_samples_leaf": 5}
    options |= {"early_stopping": True, "n_iter_no_change": 30}
    return boosting(*stratifiable(frame, y, classes), classes, seed, **options)


def gaussian_svm(frame, y, classes, seed):
    machine = calibration.CalibratedClassifierCV(svm.SVC(), cv=2) if classes else svm.SVR()
    return peer(standardized(machine, classes), *stratifiable(frame, y, classes), classes)


def erbf(frame, y, classes, seed):
    from erbf import ERBFRegressor

    return peer(standardized(ERBFRegressor(random_state=seed), classes), frame, y, classes)


class Hpelm(base.RegressorMixin, base.BaseEstimator):
    def fit(self, x, y):
        from benchmarks.elm import fit_hpelm

        self.machine_ = fit_hpelm(x, y, 512)
        return self

    def predict(self, x):
        return self.machine_.predict(x)[:, 0]


def hpelm(frame, y, classes, seed):
    np.random.seed(seed)  # hpelm draws from the global generator.
    return peer(standardized(Hpelm(), classes), frame, y, classes)


def exact_gp(frame, y, classes, seed):
    inputs = frame.shape[1]
    each = not TEXT(frame) and inputs <= GP_INPUTS
    kernel = 1.0 * kernels.Matern(np.full(inputs if each else 1, inputs**0.5), nu=2.5)
    if classes:
        process = gaussian_process.GaussianProcessClassifier(kernel)
    else:
        process = gaussian_process.GaussianProcessRegressor(kernel + kernels.WhiteKernel(0.1))
    return peer(standardized(process, classes), frame, y, classes)


METHODS = {
    "fit_rbf": ours(je.fit_rbf),
    "catboost": catboost,
    "boosting": boosting,
    "mlp": mlp,
    "exact_gp": exact_gp,
    "fit_elm": ours(je.fit_elm),
    "adapted": ours(je.fit_elm, rounds=3),
}
# These run only if they are named. The last two give no probabilities, and so only regress.
EVERY_METHOD = METHODS | {"long_boosting": long_boosting, "svm": gaussian_svm}
EVERY_METHOD |= {"erbf": erbf, "hpelm": hpelm}


def test_error(guess, y, classes):
    """The log loss of probabilities, or the RMSE of values."""
    guess = np.asarray(guess, np.float64)
    if classes:
        return -np.log(np.maximum(guess[np.arange(len(y)), y], LEAST_CHANCE)).mean()
    return np.mean((guess - y) ** 2) ** 0.5


def measure(table, method, split):
    """The test error and the fitting time of one method on one split."""
    frame, y, classes = tables.read(table)
    if (method == "exact_gp" and len(y) > GP_ROWS) or (classes and method in ("erbf", "hpelm")):
        return np.nan, np.nan
    frame, y, unseen, y_test = tables.split(frame, y, split, max_rows=MAX_ROWS)
    with warnings.catch_warnings(action="ignore"):
        start = time.process_time()
        predict = EVERY_METHOD[method](frame, y, classes, split)
        seconds = time.process_time() - start
        return test_error(predict(unseen), y_test, classes), seconds


def run(names=tables.NUMERIC + tables.MIXED, methods=METHODS, splits=SPLITS, file=None):
    """One row for each table, method and split. Rows already in `file` are not measured again."""
    known = pd.read_csv(file).to_numpy().tolist() if file and file.exists() else []
    for table in names:
        for method in methods:
            for split in range(splits):
                if not any(row[:3] == [table, method, split] for row in known):
                    known.append([table, method, split, *measure(table, method, split)])
                    if file:
                        pd.DataFrame(known, columns=COLUMNS).to_csv(file, index=False)
    results = pd.DataFrame(known, columns=COLUMNS)
    wanted = results.table.isin(names) & results.method.isin(methods) & (results.split < splits)
    return results[wanted]


def report(results):
    """Markdown tables of CatBoost's mean error, and of the others' as ratios to it."""
    grouped = results.groupby(["table", "method"])
    # The least time leaves out compilation.
    errors, seconds = grouped.error.mean().unstack(), grouped.seconds.min().unstack()
    others = [method for method in EVERY_METHOD if method in errors and method != "catboost"]
    ratios = errors[others].div(errors.catboost, axis=0)
    for method in ratios.columns.intersection(["fit_rbf", "adapted"]):
        ratios[f"{method} time"] = seconds[method] / seconds.catboost
    lines = []
    for title, names in ("mixed", tables.MIXED), ("numeric", tables.NUMERIC):
        shown = ratios[ratios.index.isin(names)].copy()
        if shown.empty:
            continue
        shown.loc["geometric mean"] = shown.apply(gmean)
        cells = shown.map(lambda ratio: "" if np.isnan(ratio) else f"{ratio:.3f}")
        own = errors.catboost.map(lambda error: f"{error:.4g}" if error < 1e4 else f"{error:.0f}")
        cells.insert(0, "CatBoost's error", own.reindex(cells.index, fill_value=""))
        if "fit_rbf" in ratios:
            took = seconds.fit_rbf.map("{:.1f}".format)
            cells["seconds"] = took.reindex(cells.index, fill_value="")
        lines += markdown(title, cells)
    return "\n".join(lines + markdown("geometric mean", by_half(ratios).map("{:.3f}".format)))


def by_half(ratios):
    """The geometric means for each kind of table: in all, in development, and outside it."""
    developed, means = ratios.index.isin(DEVELOPMENT), {}
    for kind, names in KINDS.items():
        for half, among in ("all", True), ("development", developed), ("others", ~developed):
            if len(own := ratios[ratios.index.isin(names) & among]):
                means[f"{kind}, {half}"] = own.apply(gmean)
    return pd.DataFrame(means).T


def markdown(title, cells):
    """The lines of a table of text, and an empty one."""
    rows = [[title, *cells], ["---"] * (cells.shape[1] + 1), *cells.itertuples()]
    return ["| " + " | ".join(row) + " |" for row in rows] + [""]


def widening(rows=1000):
    """How the error and the wait, with compilation, grow with inputs that mean nothing."""
    yield from ("| inputs | RMSE | seconds |", "| --- | --- | --- |")
    for inputs in 50, 500, 5000:
        rng = np.random.default_rng(0)
        x = rng.normal(size=(2 * rows, inputs)).astype(np.float32)
        y = np.tanh(2 * x[:, 0]) + x[:, 1] * (1 + x[:, 2]) / 2 + x[:, 2] / 2
        y += 0.1 * rng.normal(size=2 * rows)
        start = time.perf_counter()
        predict = METHODS["fit_rbf"](x[:rows], y[:rows], None, 0)
        seconds = time.perf_counter() - start
        yield f"| {inputs} | {test_error(predict(x[rows:]), y[rows:], None):.2f} | {seconds:.0f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = tables.NUMERIC + tables.MIXED
    parser.add_argument("--tables", nargs="+", choices=names, default=names)
    parser.add_argument("--methods", nargs="+", choices=EVERY_METHOD, default=list(METHODS))
    parser.add_argument("--splits", type=int, default=SPLITS)
    parser.add_argument("--results", type=Path, help="a CSV file that keeps what was measured")
    parser.add_argument("--timings", action="store_true", help="only fit_rbf, on eight tables")
    parser.add_argument("--wide", action="store_true", help="only fit_rbf, on ever more inputs")
    options = parser.parse_args()
    if options.wide:
        print(*widening(), sep="\n")
        return
    if options.timings:
        options.tables, options.methods, options.splits = TIMED, ["fit_rbf"], 2
    methods = list(dict.fromkeys([*options.methods, "catboost"]))
    print(report(run(options.tables, methods, options.splits, options.results)))


if __name__ == "__main__":
    main()
