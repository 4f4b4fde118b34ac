import jax
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import jaxelm as je
from jaxelm import Status

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 3))
LABELS = (X @ RNG.normal(size=(3, 3)) + RNG.gumbel(size=(200, 3))).argmax(axis=1)
WEIGHTS = RNG.integers(4, size=200).astype(float)
W, B = RNG.normal(size=(3, 30)) / 2, RNG.normal(size=30)


def fit(x=X, y=LABELS, alpha=0.1, weights=WEIGHTS, w=W, **options):
    basis = je.basis.neurons(w, B, activation="tanh")
    return je.fit_softmax(basis, x, y, classes=3, alpha=alpha, weights=weights, **options)


@pytest.mark.parametrize("alpha", [1e-3, 10.0])
def test_the_readout_is_scikit_learns_logistic_regression(dtype, alpha):
    model, info = fit(alpha=alpha)
    hidden = np.tanh(X @ W + B)
    peer = LogisticRegression(C=1 / (2 * alpha), solver="newton-cholesky", tol=1e-12)
    expected = peer.fit(hidden, LABELS, WEIGHTS).predict_proba(hidden)
    assert info.ok and model.coef.dtype == dtype
    tolerance = 3e-4 if dtype == np.float32 else 1e-7
    np.testing.assert_allclose(je.predict_proba(model, X), expected, atol=tolerance)
    errors = -WEIGHTS @ np.log(expected[np.arange(200), LABELS])
    least = (errors + alpha * np.square(peer.coef_).sum()) / WEIGHTS.sum()
    np.testing.assert_allclose(info.loss, least, rtol=1e-5)


def test_derivatives_match_finite_differences(x64):
    def score(numbers):
        model, _ = fit(alpha=numbers[0], w=numbers[1] * W, weights=WEIGHTS + numbers[2])
        return je.predict_proba(model, X)[0, 0]

    at = np.array([0.3, 1.0, 0.5])
    expected = [(score(at + h) - score(at - h)) / 2e-4 for h in 1e-4 * np.eye(3)]
    np.testing.assert_allclose(jax.jit(jax.grad(score))(at), expected, rtol=1e-5)


def test_a_sweep_flags_members_alone():
    models, infos = jax.vmap(lambda alpha: fit(alpha=alpha))(np.float32([0.1, -1, np.nan]))
    assert infos.status.tolist() == [Status.OK, Status.BAD_INPUT, Status.BAD_INPUT]
    np.testing.assert_allclose(models.coef[0], fit()[0].coef, atol=1e-3)
    assert np.isnan(models.coef[1:]).all()


def test_no_best_readout_or_too_few_steps_is_flagged(no_compilation):
    assert fit(steps=1)[1].status == Status.NOT_CONVERGED
    with no_compilation():
        model, info = fit(y=X.argmax(axis=1), alpha=0.0)
    assert info.status == Status.NOT_CONVERGED and np.isfinite(model.coef).all()


@pytest.mark.parametrize("labels", [LABELS % 2, 0 * LABELS])
def test_a_class_with_no_rows_gets_no_probability(labels):
    model, info = fit(y=labels)
    assert info.ok and je.predict_proba(model, X)[:, 2].max() < 1e-4


def test_rows_of_weight_zero_influence_nothing():
    spoilt = np.where(WEIGHTS[:, None] > 0, X, 1e30), np.where(WEIGHTS > 0, LABELS, 2)
    np.testing.assert_array_equal(fit(*spoilt)[0].coef, fit()[0].coef)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": LABELS + 1}, "y has 3 in row"),
        ({"alpha": [1, 2, 3]}, "alpha has shape"),
        ({"max_bytes": 100}, "raise max_bytes"),
    ],
)
def test_misuse_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        fit(**change)
