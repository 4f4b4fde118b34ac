"""Test errors of other readable models, for `benchmarks.rules`."""

import numpy as np
from interpret.glassbox import ExplainableBoostingClassifier, ExplainableBoostingRegressor
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeCV
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, SplineTransformer, StandardScaler


def error(y, answers, classes):
    """RMSE, or the log loss of probabilities."""
    if classes is None:
        return root_mean_squared_error(y, answers)
    answers = np.asarray(answers, float).clip(1e-15)
    return log_loss(y, answers / answers.sum(axis=1, keepdims=True), labels=range(classes))


def score(model, table):
    x, y, x_test, y_test, classes = table
    model.fit(x, y)
    if classes is None:
        return error(y_test, model.predict(x_test), classes)
    chances = np.zeros((len(x_test), classes))
    chances[:, np.unique(y)] = model.predict_proba(x_test)
    return error(y_test, chances, classes)


def linear(table):
    """Least squares, or logistic regression with the penalty of `fit_softmax`."""
    classes = table[-1]
    model = LogisticRegression(C=10 if classes == 2 else 5, max_iter=2000)
    return score(make_pipeline(StandardScaler(), model if classes else LinearRegression()), table)


def splines(table):
    """An additive model: each input, and cubic splines on eight of its quantiles, with a penalty.

    Leave-one-out chooses the penalty of a regression, and three folds that of a classifier.
    It is level beyond the training rows.
    """
    readout = RidgeCV(np.logspace(-4, 3, 15))
    if table[-1]:
        penalties = {"C": [0.1, 1, 10, 100]}
        readout = GridSearchCV(
            LogisticRegression(max_iter=300), penalties, scoring=held_out_score, cv=3
        )
    x = table[0]
    knots = [np.unique(np.quantile(column, np.linspace(0, 1, 8))) for column in x.T]
    knots = [own if len(own) > 1 else own + np.arange(2) for own in knots]
    curves = [(SplineTransformer(knots=own[:, None]), [at]) for at, own in enumerate(knots)]
    inside = FunctionTransformer(lambda rows: rows.clip(x.min(axis=0), x.max(axis=0)))
    columns = make_union(StandardScaler(), make_column_transformer(*curves))
    return score(make_pipeline(inside, columns, readout), table)


def held_out_score(model, x, y):
    """The log likelihood of a fold, which may hold a class that the other folds lack."""
    chances = (model.predict_proba(x) * (model.classes_ == y[:, None])).sum(axis=1)
    return np.log(chances.clip(1e-15)).mean()


def boosting(table):
    """An explainable boosting machine, with its default pairs of inputs and one bag."""
    kind = ExplainableBoostingClassifier if table[-1] else ExplainableBoostingRegressor
    return score(kind(outer_bags=1, n_jobs=1, random_state=0), table)
