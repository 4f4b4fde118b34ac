"""Test errors and sizes of other readable models, for `benchmarks.rules`.

This imports no JAX, since imodels needs an environment with six and scikit-learn below 1.8.
"""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import tables

RESULTS = Path("out/rule_peers.json")
NAMES = tables.REGRESSION + tables.CLASSIFICATION


def split(name):
    x, y, classes = tables.load(name)
    return *tables.split(x, y, max_rows=5000), classes


def error(y, answers, classes):
    """RMSE, or the log loss of probabilities."""
    if classes is None:
        return root_mean_squared_error(y, answers)
    answers = np.asarray(answers, float).clip(1e-15)
    return log_loss(y, answers / answers.sum(axis=1, keepdims=True), labels=range(classes))


def score(model, name):
    x, y, x_test, y_test, classes = split(name)
    model.fit(x, y)
    if classes is None:
        return error(y_test, model.predict(x_test), classes)
    chances = np.zeros((len(x_test), classes))
    chances[:, np.unique(y)] = model.predict_proba(x_test)
    return error(y_test, chances, classes)


def linear(name):
    """Least squares, or logistic regression with the penalty of `fit_softmax`."""
    classes = split(name)[-1]
    model = LogisticRegression(C=10 if classes == 2 else 5, max_iter=2000)
    return score(make_pipeline(StandardScaler(), model if classes else LinearRegression()), name)


def rulefit(name):
    """The error, and how many slopes, weights and thresholds it has. Two classes at most."""
    from imodels import RuleFitClassifier, RuleFitRegressor

    if (classes := split(name)[-1]) not in (None, 2):
        return None
    model = (RuleFitClassifier if classes else RuleFitRegressor)(random_state=0)
    found = score(model, name)
    return found, int(np.count_nonzero(model.coef) + sum(len(r.agg_dict) for r in model.rules_))


def boosting(name):
    """The error, and how many entries its tables have."""
    from interpret.glassbox import ExplainableBoostingClassifier, ExplainableBoostingRegressor

    kind = ExplainableBoostingClassifier if split(name)[-1] else ExplainableBoostingRegressor
    model = kind(outer_bags=1, n_jobs=1, random_state=0)
    found = score(model, name)
    return found, int(sum(np.count_nonzero(scores) for scores in model.term_scores_))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.parent.mkdir(exist_ok=True)
    warnings.simplefilter("ignore")
    for name in parser.parse_args().names:
        if name not in results:
            results[name] = {"RuleFit": rulefit(name), "EBM": boosting(name)}
            RESULTS.write_text(json.dumps(results))
        print(name, results[name], flush=True)


if __name__ == "__main__":
    main()
