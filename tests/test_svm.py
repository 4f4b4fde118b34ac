import jax
import numpy as np
import pytest
from sklearn.svm import SVC

import jaxelm as je

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 2))
X[1] = X[0]
LABELS = (np.hypot(*X.T) + 0.3 * RNG.normal(size=80) > 1.2).astype(int)


def decision(model, x):
    scores = je.predict(model, x)
    return scores[:, 1] - scores[:, 0]


def test_a_sweep_matches_svc_and_flags_its_bad_members():
    gammas = np.array([0.5, 5, 0.05, 1, 0, 1, np.nan, 1])
    bounds = np.array([1, 100, 30, 1e-3, 1, -1, 1, np.inf])
    models, info = jax.vmap(lambda g, c: je.fit_svm(X, LABELS, gamma=g, c=c))(gammas, bounds)
    values = jax.vmap(decision, (0, None))(models, X)
    for gamma, c, value in zip(gammas[:4], bounds, values, strict=False):
        expected = SVC(gamma=gamma, C=c, tol=1e-6).fit(X, LABELS).decision_function(X)
        np.testing.assert_allclose(value, expected, atol=1e-3)
    assert info.status.tolist() == [0] * 4 + [je.Status.BAD_INPUT] * 4
    assert np.isnan(values[4:]).all()


@pytest.mark.parametrize("name", ["banana", "phoneme"])
@pytest.mark.slow
def test_real_tables_match_svc(table, name):
    x, y, _ = table(name)
    model, info = je.fit_svm(x[::2], y[::2], gamma=1.0, c=10.0)
    expected = SVC(gamma=1.0, C=10.0).fit(x[::2], y[::2]).decision_function(x[1::2])
    assert info.ok
    np.testing.assert_allclose(decision(model, x[1::2]), expected, atol=1e-2)
    assert je.metrics.calibration_error(je.predict_proba(model, x[1::2]), y[1::2]) < 0.05


@pytest.mark.parametrize(("gamma", "c"), [(0.5, 1.0), (5.0, 100.0), (2.0, 1000.0)])
def test_probabilities_hold_on_new_rows_even_if_the_machine_overfits(gamma, c, rng):
    x = rng.normal(size=(2000, 2))
    labels = (np.hypot(*x.T) + 0.3 * rng.normal(size=2000) > 1.2).astype(int)
    model, _ = je.fit_svm(X, LABELS, gamma=gamma, c=c)
    margins = (2 * labels - 1) * SVC(gamma=gamma, C=c).fit(X, LABELS).decision_function(x)
    best = min(np.logaddexp(0, -slope * margins).mean() for slope in np.geomspace(0.01, 100, 99))
    found = -np.log(np.asarray(je.predict_proba(model, x))[np.arange(2000), labels]).mean()
    assert found < 1.2 * best


def test_pruning_keeps_the_support_vectors():
    far = X + 1e6
    model, info = je.fit_svm(far, LABELS, gamma=0.5, c=1.0)
    support = np.sort(SVC(gamma=0.5, tol=1e-6).fit(X, LABELS).support_)
    small = je.keep_support_vectors(model)
    np.testing.assert_array_equal(np.flatnonzero(info.support), support)
    assert small.coef.shape == (len(support), 2)
    np.testing.assert_allclose(je.predict(small, far), je.predict(model, far), atol=1e-5)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(je.keep_support_vectors)(model)
    with pytest.raises(TypeError, match="radial units alone"):
        je.keep_support_vectors(je.Model(je.basis.constant(), np.ones(1), 0.0))


def test_failures_are_flagged_and_finite(no_compilation):
    je.fit_svm(X, LABELS, gamma=1.0)
    with no_compilation():
        model, info = je.fit_svm(X, LABELS, gamma=0.5, c=2.0, steps=3)
    assert (info.status, info.steps) == (je.Status.NOT_CONVERGED, 3)
    assert np.isfinite(model.coef).all()
    assert not je.fit_svm(X, LABELS, gamma=0.01, c=1e9, steps=20_000)[1].ok


@pytest.mark.parametrize("label", [0, 1])
def test_one_class(label):
    model, info = je.fit_svm(X, 0 * LABELS + label, gamma=1.0)
    assert info.ok
    assert (je.predict_proba(je.keep_support_vectors(model), X)[:, label] > 0.95).all()


@pytest.mark.slow
def test_derivatives_match_finite_differences(x64):
    @jax.jit
    def score(gamma, c):
        model, _ = je.fit_svm(X, LABELS, gamma=gamma, c=c, tolerance=1e-11)
        return je.predict_proba(model, X + 0.1)[:, 1].var()

    for at in np.array([[0.5, 3.0], [1.0, 0.01]]):
        expected = [(score(*at + step) - score(*at - step)) / 2e-6 for step in 1e-6 * np.eye(2)]
        np.testing.assert_allclose(jax.grad(score, (0, 1))(*at), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": 0}, "gamma is 0"),
        ({"c": [1, 2]}, "jax.vmap"),
        ({"y": 2 * LABELS - 1}, "y has -1"),
        ({"x": X * np.inf}, "x has inf in row 0"),
        ({"x": np.zeros(10**6), "y": np.zeros(10**6)}, "1,000,000 rows.*fit_rbf"),
    ],
)
def test_misuse_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        je.fit_svm(**{"x": X, "y": LABELS, "gamma": 1} | options)
