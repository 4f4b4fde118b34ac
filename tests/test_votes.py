import jax
import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import jaxelm as je

RNG = np.random.default_rng(0)
X, QUERIES = RNG.normal(size=(2, 60, 4))
LABELS, VALUES = RNG.integers(3, size=60), RNG.normal(size=(60, 2))


def gaussian(distances):
    return np.exp(-((distances / 0.7) ** 2) / 2)


@pytest.mark.parametrize(("k", "width"), [(5, None), (5, 0.7), (None, 0.7)])
def test_votes_match_scikit_learn(k, width):
    options = {"k": k, "width": width, "standardize": False}
    theirs = {"n_neighbors": k or len(X), "weights": gaussian if width else "uniform"}
    model, info = je.fit_votes(X, LABELS, classes=3, **options)
    reference = KNeighborsClassifier(**theirs).fit(X, LABELS)
    assert info.ok
    expected = reference.predict_proba(QUERIES)
    np.testing.assert_allclose(je.predict_proba(model, QUERIES), expected, atol=1e-5)
    np.testing.assert_array_equal(je.predict_label(model, QUERIES), reference.predict(QUERIES))
    model, _ = je.fit_votes(X, VALUES, **options)
    expected = KNeighborsRegressor(**theirs).fit(X, VALUES).predict(QUERIES)
    np.testing.assert_allclose(je.predict(model, QUERIES), expected, atol=1e-5)


def test_narrow_widths_approach_the_nearest_neighbour(dtype):
    def answers(width):
        model, info = je.fit_votes(X, LABELS, width=width, classes=3)
        return je.predict_label(model, QUERIES), info.ok

    labels, ok = jax.vmap(answers)(np.array([1e-3, 0, -1]))
    nearest = KNeighborsClassifier(1).fit(X / X.std(0), LABELS).predict(QUERIES / X.std(0))
    np.testing.assert_array_equal(labels[0], nearest)
    assert ok.tolist() == [True, False, False]
    assert (labels[1:] == -1).all()


def test_the_defaults_ignore_units_and_stay_finite_far_away():
    model = je.fit_votes(X, VALUES)[0]
    scale, shift = np.array([1e-10, 1e10, 1e3, 1]), np.array([0, 0, 1.7e9, 0])
    moved = je.predict(je.fit_votes(X * scale + shift, VALUES)[0], QUERIES * scale + shift)
    np.testing.assert_allclose(moved, je.predict(model, QUERIES), atol=1e-4)
    assert np.abs(je.predict(model, QUERIES * 1e6)).max() <= np.abs(VALUES).max() + 1e-6


def test_the_width_has_a_derivative(x64):
    @jax.jit
    def score(width):
        model, _ = je.fit_votes(X, LABELS, k=5, width=width, classes=4)
        return je.predict_proba(model, QUERIES)[:, 0].var()

    expected = (score(0.7 + 1e-6) - score(0.7 - 1e-6)) / 2e-6
    np.testing.assert_allclose(jax.grad(score)(0.7), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 61}, "at most the number of rows, 60"),
        ({"k": 0}, "k is 0"),
        ({"width": -1}, "width is -1"),
        ({"kernel": "cubic"}, "kernel is 'cubic'"),
        ({"classes": 2}, "y has 2"),
    ],
)
def test_misuse_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        je.fit_votes(X, LABELS, **options)
