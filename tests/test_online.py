"""Posteriors that take one row at a time, against Bayesian linear regression in NumPy."""

import jax
import numpy as np
import pytest

import jaxelm as je
from tests.references import distance, ridge, slopes

RNG = np.random.default_rng(0)
X = np.float32(RNG.normal(size=(100_000, 3)))
Y = np.float32(np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + 0.1 * RNG.normal(size=len(X)))
BASIS = je.basis.random(jax.random.key(0), X[:100], 40)
H = np.c_[np.float64(je.features(BASIS, X)), np.ones(len(X))]


def check(posterior, rows, diagonal, weights=None, intercept=True):
    """Compares means and deviations on rows not seen, for noise of 0.1."""
    h, weights = H[:, : 40 + intercept], np.ones(rows) if weights is None else weights
    weighted = h[:rows].T * weights[None]
    precision = weighted @ h[:rows] + np.diag(np.r_[diagonal * np.ones(40), 0][: 40 + intercept])
    new = h[-200:]
    mean = new @ np.linalg.solve(precision, weighted @ Y[:rows])
    deviation = 0.1 * np.sqrt((new * np.linalg.solve(precision, new.T).T).sum(axis=1))
    assert distance(je.predict(posterior.model, X[-200:]), mean) < 1e-3
    found = je.predict_std(posterior, X[-200:], with_noise=False)
    np.testing.assert_allclose(found, deviation, rtol=1e-3)


def begun(rows=3, alpha=0.01, **options):
    return je.fit_posterior(BASIS, X[:rows], Y[:rows], alpha=alpha, noise=0.1, **options)[0]


@pytest.mark.parametrize(("first", "intercept"), [(1, True), (3, False), (60, True)])
def test_observed_rows_give_the_batch_posterior(first, intercept, no_compilation):
    weights = np.float32(np.r_[np.ones(first), np.arange(110 - first) % 3])
    posterior = begun(first, intercept=intercept)
    posterior = je.observe(posterior, X[first:64], Y[first:64], weights=weights[first:64])
    with no_compilation():
        posterior = je.observe(posterior, X[64:110], Y[64:110], weights=weights[64:])
    check(posterior, 110, 0.01, weights, intercept)


def test_100000_single_rows_in_float32_stay_near_the_batch_answer():
    def step(posterior, row):
        return je.observe(posterior, *row), None

    posterior, _ = jax.lax.scan(step, begun(alpha=1e-4), (X[3:, None], Y[3:, None]))
    assert posterior.model.coef.dtype == np.float32
    check(posterior, len(X), 1e-4)


def test_a_streams_posterior_and_penalty_weights():
    factors = np.float32(np.arange(40) % 4)
    state = je.stream.update(je.stream.init(BASIS, X, Y), X[:200], Y[:200])
    streamed, info = je.stream.posterior(state, alpha=0.1, penalty_weights=factors)
    batch, _ = je.fit_posterior(BASIS, X[:200], Y[:200], alpha=0.1, penalty_weights=factors)
    hat = H[:200] @ np.linalg.solve(
        H[:200].T @ H[:200] + np.diag(np.r_[factors / 10, 0]), H[:200].T
    )
    noise = np.linalg.norm(Y[:200] - hat @ Y[:200]) / np.sqrt(200 - np.trace(hat))
    assert info.ok
    np.testing.assert_allclose([streamed.noise, batch.noise], noise, rtol=1e-3)
    posterior, _ = je.stream.posterior(state, alpha=0.1, noise=0.1, penalty_weights=factors)
    check(je.observe(posterior, X[200:250], Y[200:250]), 250, factors / 10)


def test_a_sweep_and_the_gradient_in_the_new_targets():
    def fitted(y):
        return je.predict(je.observe(begun(), X[3:20], y).model, X[-1:])[0]

    precision = H[:20].T @ H[:20] + np.diag(np.r_[np.full(40, 0.01), 0])
    smoother = H[:20] @ np.linalg.solve(precision, H[-1])
    targets = np.stack([Y[3:20], np.nan * Y[3:20]])
    values, found = jax.jit(jax.vmap(jax.value_and_grad(fitted)))(targets)
    np.testing.assert_allclose(values[0], smoother @ Y[:20], rtol=1e-3)
    assert distance(found[0], smoother[3:]) < 1e-3 and np.isnan(values[1])


def test_the_derivative_reaches_the_first_rows():
    def fitted(weight):
        first = begun(weights=weight * np.ones(3, np.float32))
        return je.predict(je.observe(first, X[3:20], Y[3:20]).model, X[-1:])[0]

    def wanted(weight):
        weights = np.r_[np.repeat(weight, 3), np.ones(17)]
        coef, level = ridge(H[:20, :40], Y[:20], 0.01, weights, intercept=True)
        return H[-1, :40] @ coef + level

    assert jax.jit(jax.grad(fitted))(0.02) == pytest.approx(slopes(wanted, [0.02])[0], rel=1e-2)


@pytest.mark.slow
def test_a_million_sorted_rows_stay_near_the_batch_answer():
    rng = np.random.default_rng(1)
    x = np.float32(rng.normal(size=(1_000_000, 3)))
    x = x[np.argsort(x[:, 0])]
    y = np.float32(np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + 0.1 * rng.normal(size=len(x)))
    basis = je.basis.random(jax.random.key(0), X[:100], 12)
    first, _ = je.fit_posterior(basis, x[:100], y[:100], alpha=0.01, noise=0.1)
    posterior = je.observe(first, x[100:], y[100:])
    h, new = (np.c_[np.float64(je.features(basis, v)), np.ones(len(v))] for v in (x, X[:200]))
    covariance = np.linalg.inv(h.T @ h + np.diag(np.r_[np.full(12, 0.01), 0]))
    assert distance(je.predict(posterior.model, X[:200]), new @ covariance @ (h.T @ y)) < 1e-4
    deviation = 0.1 * np.sqrt((new @ covariance * new).sum(axis=1))
    np.testing.assert_allclose(
        je.predict_std(posterior, X[:200], with_noise=False), deviation, rtol=1e-4
    )


def test_an_improper_posterior_is_refused_or_gives_nan():
    improper = begun(alpha=0.0)
    with pytest.raises(ValueError, match="larger alpha"):
        je.observe(improper, X[3:4], Y[3:4])
    assert np.isnan(jax.jit(je.observe)(improper, X[3:4], Y[3:4]).model.coef).all()
    with pytest.raises(ValueError, match=r"y has shape \(1, 3\)"):
        je.observe(begun(), X[3:4], X[3:4])
