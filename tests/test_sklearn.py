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


def test_a_frame_is_matched_by_name_and_survives_pickling(rng):
    frame = pd.DataFrame({"a": rng.uniform(size=12), "zip": ["02139", "10_001", "2139"] * 4})
    frame.loc[0, "a"], y = np.nan, [3.0, -1, 7] * 4
    estimator = ELMRegressor(8, alpha=1e-9, random_state=0).fit(frame, y)
    assert list(estimator.feature_names_in_) == ["a", "zip"] and estimator.n_features_in_ == 2
    new = frame.assign(extra=1)[["zip", "extra", "a"]]
    predicted = pickle.loads(pickle.dumps(estimator)).predict(new)
    np.testing.assert_array_equal(predicted, estimator.predict(frame))
    np.testing.assert_allclose(predicted, y, atol=0.3)
    with pytest.raises(ValueError, match="lacks the column 'zip'"):
        estimator.predict(frame[["a"]])


def test_dates_mean_the_same_in_any_unit():
    days = pd.DataFrame({"day": np.datetime64("2024-01-01", "ns") + np.arange(12) * 3600 * 10**9})
    estimator = ELMRegressor(8, random_state=0).fit(days, np.arange(12))
    np.testing.assert_allclose(estimator.predict(days.astype("M8[s]")), np.arange(12), atol=0.1)


def test_targets_far_from_zero_keep_their_detail():
    predicted = ELMRegressor(8, random_state=0).fit(np.float32(X), 1e9 + X[:, 0]).predict(X)
    np.testing.assert_allclose(predicted - 1e9, X[:, 0], atol=0.01)


HIDDEN = np.ma.array(np.arange(12.0), mask=np.arange(12) == 3)
NO_NUMBERS = {
    "masked": HIDDEN,
    "dates": np.arange(12).astype("M8[s]"),
    "durations": np.arange(12).astype("m8[s]"),
    "text": np.arange(12).astype(str),
    "objects": np.arange(12).astype(str).astype(object),
}


@pytest.mark.parametrize("kind", NO_NUMBERS)
def test_what_is_no_number_is_refused_wherever_it_comes(kind):
    odd, y = NO_NUMBERS[kind], X[:, 0]
    fitted = ELMRegressor(8).fit(X, y)
    calls = {
        "X": [lambda: fitted.fit(odd[:, None], y), lambda: fitted.predict(odd[:, None])],
        "y": [lambda: fitted.fit(X, odd), lambda: ELMClassifier(8).fit(X, HIDDEN)],
        "sample_weight": [lambda: fitted.fit(X, y, odd)],
    }
    for name, each in calls.items():
        for call in each:
            with pytest.raises((TypeError, ValueError), match=f"^{name} (has masked|.*holds text)"):
                call()


def test_a_failed_refit_changes_nothing():
    y = np.repeat(["a", "b", "c"], 4)
    estimator = ELMClassifier(8, alpha=1e-3, random_state=0).fit(X, y)
    with pytest.raises(ValueError, match="alpha"):
        estimator.set_params(alpha=-1).fit(np.c_[X, X], np.repeat(["x", "y", "z"], 4))
    np.testing.assert_array_equal(estimator.predict(X), y)


def test_float32_stays_float32_and_a_flagged_fit_warns():
    x = X.astype(np.float32)
    estimator = ELMRegressor(8, alpha=1e-30, scale=0.01, random_state=0)
    with pytest.warns(ConvergenceWarning, match="INACCURATE"):
        estimator.fit(x, np.arange(12) % 2)
    assert estimator.info_.status == je.Status.INACCURATE
    assert estimator.predict(x).dtype == np.float32
