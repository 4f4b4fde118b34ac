import jax
import numpy as np
import pytest

import jaxelm as je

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


def test_an_unknown_derivative_is_nan_and_the_model_keeps_its_own(rng):
    x, y, w, new = sample(rng, TALL)

    def outputs(alpha):
        posterior, _ = posterior_of(x, y, w, alpha=alpha, noise=1.0)
        return je.predict_std(posterior, new), je.predict(posterior.model, new)

    of_std, of_mean = jax.jit(jax.jacfwd(outputs))(2.0)
    up, down = (bayes(x, y, w, new, alpha)[0] for alpha in (2.001, 1.999))
    assert np.isnan(of_std).all()
    np.testing.assert_allclose(of_mean, (up - down) / 0.002, atol=1e-5)
