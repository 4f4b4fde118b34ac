import jax
import numpy as np
import pytest

import jaxelm as je
from jaxelm.readout import covariance
from tests import references

TALL, WIDE = (30, 6), (12, 20)


def sample(rng, shape):
    x, new = (rng.normal(size=size).astype(np.float32) + 1 for size in (shape, (5, shape[1])))
    y = x[:, :2] + np.float32([[1, 10]]) * rng.standard_normal((len(x), 2), np.float32)
    return x, y, np.r_[0, rng.uniform(0.5, 2, len(x) - 1)].astype(np.float32), new


def posterior_of(x, y, w, **options):
    return je.fit_posterior(je.basis.linear(x, standardize=False), x, y, weights=w, **options)


def bayes(x, y, w, new, alpha):
    """The mean, the noise, and the curve's variance in units of the noise's."""
    a, b = (np.c_[np.ones(len(rows)), rows] for rows in (x, new))
    covariance = np.linalg.inv(a.T * w @ a + np.diag(np.r_[0, np.full(x.shape[1], alpha)]))
    coef, freedom = covariance @ (a.T * w) @ y, np.trace(a @ covariance @ (a.T * w))
    noise = np.sqrt(w @ (y - a @ coef) ** 2 / (np.count_nonzero(w) - freedom))
    return b @ coef, noise, np.diag(b @ covariance @ b.T)


@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_the_deviation_follows_the_bayesian_formula(rng, shape):
    x, y, w, new = sample(rng, shape)
    posterior, info = posterior_of(x, y, w, alpha=2.0)
    mean, noise, variance = bayes(x, y, w, new, 2.0)
    assert info.ok
    np.testing.assert_allclose(je.predict(posterior.model, new), mean, atol=1e-4)
    std, curve = (je.predict_std(posterior, new, with_noise=flag) for flag in (True, False))
    assert std.dtype == np.float32
    np.testing.assert_allclose(std, np.outer(np.sqrt(1 + variance), noise), rtol=1e-4)
    np.testing.assert_allclose(curve, np.outer(np.sqrt(variance), noise), rtol=1e-4)


def test_the_deviation_has_a_gradient_in_x(rng):
    x, y, w, new = sample(rng, TALL)
    posterior, _ = posterior_of(x, y, w, alpha=2.0)
    gradient = jax.jit(jax.grad(lambda new: je.predict_std(posterior, new)[:, 0].sum()))(new)
    step = 1e-5 * rng.normal(size=new.shape)
    (_, noise, up), (_, _, down) = (bayes(x, y, w, new + s, 2.0) for s in (step, -step))
    change = noise[0] * (np.sqrt(1 + up) - np.sqrt(1 + down)).sum() / 2
    np.testing.assert_allclose((gradient * step).sum(), change, rtol=1e-3)


def test_an_undetermined_direction_is_infinitely_uncertain(rng):
    x, y, w, new = sample(rng, TALL)
    x[:, 1], new[0, 1] = x[:, 0], new[0, 0]
    std = je.predict_std(posterior_of(x, y, w, alpha=0.0)[0], new)
    _, noise, variance = bayes(x[:, 1:], y, w, new[:, 1:], 0)
    np.testing.assert_allclose(std[0], noise * np.sqrt(1 + variance[0]), rtol=1e-4)
    assert np.isposinf(std[1:]).all()


def test_an_interpolating_fit_needs_to_be_told_the_noise(rng):
    x, y, w, new = sample(rng, WIDE)
    assert posterior_of(x, y, w, alpha=1e-6)[1].status == je.Status.INACCURATE
    posterior, info = posterior_of(x, y, w, alpha=1e-6, noise=[1.0, 2.0])
    assert info.ok
    expected = np.outer(np.sqrt(1 + bayes(x, y, w, new, 1e-6)[2]), [1, 2])
    np.testing.assert_allclose(je.predict_std(posterior, new), expected, rtol=1e-3)


def test_misuse_is_refused():
    x = np.zeros(9)
    model = je.Model(je.basis.linear(x), np.ones(1, np.float32), np.float32(0))
    with pytest.raises(TypeError, match="fit_posterior"):
        je.predict_std(model, x)
    with pytest.raises(ValueError, match="noise has shape"):
        je.fit_posterior(model.basis, x, x, noise=[1, 2])


@pytest.mark.parametrize(("shape", "noise"), [(TALL, None), (WIDE, None), (WIDE, 0.5)])
def test_the_deviation_has_a_gradient_in_the_basis_the_penalty_and_the_weights(rng, shape, noise):
    x, y, w, new = sample(rng, shape)
    mixing = np.float32(rng.normal(size=(shape[1], shape[1])) / 4)

    def outputs(numbers):
        basis = je.basis.neurons(numbers[0] * mixing, 0 * mixing[0], activation="tanh")
        weights = w * (1 + numbers[2] * w)
        posterior, _ = je.fit_posterior(basis, x, y, alpha=numbers[1], noise=noise, weights=weights)
        return je.predict_std(posterior, new).sum(), je.predict(posterior.model, new).sum()

    def wanted(numbers):
        h, h_new = (np.tanh(numbers[0] * (np.float64(rows) @ mixing)) for rows in (x, new))
        mean, estimate, variance = bayes(h, y, w * (1 + numbers[2] * w), h_new, numbers[1])
        return np.array(
            [np.outer(np.sqrt(1 + variance), [noise] * 2 if noise else estimate).sum(), mean.sum()]
        )

    start = np.float32([1, 2, 0.1])
    found = jax.jit(jax.jacrev(outputs))(start)
    np.testing.assert_allclose(found, references.slopes(wanted, start).T, rtol=2e-3, atol=1e-4)


def test_a_streams_posterior_and_an_improper_one_have_gradients(rng):
    x, y, w, new = sample(rng, TALL)
    x[:, 1] = x[:, 0]
    new[:, 1] = new[:, 0]
    basis = je.basis.linear(x, standardize=False)

    def deviations(numbers):
        rows, weights = x * numbers[0], w * (1 + numbers[1] * w)
        both = (
            streamed(basis, rows, y, weights, alpha=2.0),
            posterior_of(rows, y, weights, alpha=0.0),
        )
        return [je.predict_std(posterior, new).sum() for posterior, _ in both]

    def wanted(numbers):
        rows, weights = np.float64(x) * numbers[0], w * (1 + numbers[1] * w)
        # Without a penalty, the copied column changes no prediction.
        both = bayes(rows, y, weights, new, 2.0), bayes(rows[:, 1:], y, weights, new[:, 1:], 0.0)
        return np.array([np.sqrt(1 + variance).sum() * noise.sum() for _, noise, variance in both])

    start = np.float32([1, 0.1])
    found = jax.jit(jax.jacrev(deviations))(start)
    np.testing.assert_allclose(found, references.slopes(wanted, start).T, rtol=2e-3, atol=1e-4)


def test_a_derivative_that_is_not_known_is_nan(rng, monkeypatch):
    monkeypatch.setattr(covariance, "MOST_DENSE_UNITS", 0)
    x, y, w, new = sample(rng, (3, 7))

    def deviations(w):
        return je.predict_std(posterior_of(x, y, w, alpha=1.0, noise=1.0)[0], new)

    assert np.isnan(jax.jit(lambda w: jax.jvp(deviations, (w,), (w,))[1])(w)).all()


def streamed(basis, x, y, weights=None, **options):
    state = je.stream.update(je.stream.init(basis, x, y), x, y, weights=weights)
    return je.stream.posterior(state, **options)


@pytest.mark.parametrize("fit", [je.fit_posterior, streamed])
@pytest.mark.parametrize("noise", [1e-2, 1e-3, 1e-5])
def test_the_penalty_suits_a_known_noise(fit, noise):
    covered = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        x = np.float32(rng.random((515, 2)))
        y = np.sin(6 * x[:, 0]) * np.cos(4 * x[:, 1])
        basis = je.basis.random(jax.random.key(seed), x[:15], 300)
        posterior, info = fit(basis, x[:15], y[:15], noise=noise)
        errors = np.abs(je.predict(posterior.model, x[15:]) - y[15:])
        assert info.ok
        covered.append(np.mean(errors < 1.96 * je.predict_std(posterior, x[15:])))
    assert np.mean(covered) > 0.8


@pytest.mark.parametrize("fit", [je.fit_posterior, streamed])
def test_whole_weights_are_precisions(rng, fit):
    x, y, _, new = sample(rng, TALL)
    w, basis = np.float32([4, 16] * 15), je.basis.linear(x, standardize=False)
    posterior, info = fit(basis, x, y, weights=w)
    _, noise, variance = bayes(x, y, w, new, float(info.alpha))
    wanted = np.outer(np.sqrt(1 / 4 + variance), noise)
    np.testing.assert_allclose(je.predict_std(posterior, new, weights=[4] * 5), wanted, rtol=1e-4)
    assert info.alpha == fit(basis, x, y, weights=1.001 * w)[1].alpha


@pytest.mark.parametrize(("shape", "alpha"), [(TALL, 2.0), (WIDE, 2.0), (WIDE, 1e-10)])
def test_samples_have_the_posteriors_mean_and_covariance(rng, key, shape, alpha):
    x, y, w, new = sample(rng, shape)
    posterior, _ = posterior_of(x, y, w, alpha=alpha, noise=[1.0, 2.0])
    models = je.sample(key, posterior, 4000)
    curves = np.float64(jax.vmap(je.predict, (0, None))(models, new))
    mean, _, variance = bayes(x, y, w, new, alpha)
    scores = (curves - mean) / np.outer(np.sqrt(variance), [1, 2])
    np.testing.assert_allclose(scores.mean(axis=0), 0, atol=0.06)
    np.testing.assert_allclose(scores.std(axis=0), 1, atol=0.05)
    assert abs(np.corrcoef(scores[:, 0].T)[0, 1]) < 0.06


def test_an_improper_posterior_has_no_samples(rng, key):
    x, y, w, _ = sample(rng, WIDE)
    with pytest.raises(ValueError, match="positive alpha"):
        je.sample(key, posterior_of(x, y, w, alpha=0.0, noise=[1.0, 2.0])[0], 2)
