import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxelm as je
from jaxelm.sklearn import ELMClassifier, ELMRegressor, RBFClassifier, RBFRegressor

X = np.repeat([[0.0], [1], [2]], 4, axis=0) + np.linspace(0, 0.1, 12)[:, None]


def expected_failures(estimator):
    if isinstance(estimator, ELMRegressor | ELMClassifier):
        return {}
    reason = "Centres are drawn from the rows, so repeating or shuffling rows changes the draw."
    return {"check_sample_weight_equivalence_on_dense_data": reason}


@pytest.mark.examples
@parametrize_with_checks(
    [ELMRegressor(32), ELMClassifier(32), RBFRegressor(8, steps=20), RBFClassifier(8, steps=20)],
    expected_failed_checks=expected_failures,
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("names", [[5, 9, 2], ["cat", "eel", "ant"]])
def test_labels_come_back_as_given_after_pickling(names):
    y = np.repeat(names, 4)
    estimator = ELMClassifier(8, alpha=1e-3, random_state=0).fit(X, y)
    restored = pickle.loads(pickle.dumps(estimator))
    assert list(restored.classes_) == sorted(names)
    np.testing.assert_array_equal(restored.predict(X), y)
    np.testing.assert_array_equal(restored.predict_proba(X), estimator.predict_proba(X))
    assert restored.predict_proba(X).dtype == np.float64
    assert not jax.config.jax_enable_x64


def test_balanced_classes_combine_with_row_weights():
    y, weights = np.repeat(["a", "b", "c"], [8, 3, 1]), np.r_[3.0, np.ones(10), 0]
    balanced = ELMClassifier(8, alpha=1e-3, class_weight="balanced", random_state=0)
    by_hand = ELMClassifier(8, alpha=1e-3, random_state=0)
    by_hand.fit(X, y, weights * np.where(y == "a", 13 / 20, 13 / 6))
    balanced.fit(X, y, weights)
    np.testing.assert_allclose(balanced.predict_proba(X), by_hand.predict_proba(X), atol=1e-6)


def test_a_grid_search_tunes_a_pipeline_on_a_data_frame(rng):
    frame = pd.DataFrame({"a": rng.uniform(-1, 1, 90), "side": rng.choice(["up", "down"], 90)})
    encode = make_column_transformer((OneHotEncoder(), ["side"]), remainder="passthrough")
    pipeline = Pipeline([("encode", encode), ("elm", ELMRegressor(16, random_state=0))])
    search = GridSearchCV(pipeline, {"elm__alpha": [1e3, 1e-4]}, cv=3, refit=False)
    search.fit(frame, frame.a**2 + (frame.side == "up"))
    assert search.best_params_ == {"elm__alpha": 1e-4}
    assert search.best_score_ > 0.99


def test_float32_stays_float32_and_a_flagged_fit_warns():
    x = X.astype(np.float32)
    estimator = ELMRegressor(8, alpha=1e-30, scale=0.01, random_state=0)
    with pytest.warns(ConvergenceWarning, match="INACCURATE"):
        estimator.fit(x, np.arange(12) % 2)
    assert estimator.info_.status == je.Status.INACCURATE
    assert estimator.predict(x).dtype == np.float32
