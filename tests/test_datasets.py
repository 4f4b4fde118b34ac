import jax
import numpy as np
import pytest
from scipy import stats

from jaxelm import datasets


def true_curve(x):
    return np.exp(x) * np.cos(2 * np.pi * np.sin(np.pi * x))


def test_the_curve_sample_has_uniform_noise_and_a_clean_test_set(key, dtype):
    x, y, x_test, y_test = map(np.asarray, datasets.noisy_curve(key, 1001, noise=0.3))
    assert (x.shape, x_test.shape, y.dtype) == ((1001,), (101,), dtype)
    np.testing.assert_allclose(y_test, true_curve(x_test), atol=1e-5)
    np.testing.assert_allclose(datasets.curve(x_test), y_test, atol=1e-5)
    noise = y - true_curve(x)
    assert stats.kstest(noise, stats.uniform(-0.3, 0.6).cdf).pvalue > 0.01
    assert stats.kstest(x, "uniform").pvalue > 0.01
    assert abs(np.corrcoef(x, noise)[0, 1]) < 0.1


def test_the_exceptions_are_local(key):
    rule, exceptions = datasets.rule_and_exceptions([0, 0.25, 0.5, 0.7, 1])
    np.testing.assert_allclose(rule, [-0.5, 0, 0.5, 0.9, 1.5], atol=1e-6)
    np.testing.assert_allclose(exceptions, [0, 1, 0, -0.8, 0], atol=1e-6)
    x, y, _, _ = datasets.noisy_rule(key, noise=0)
    np.testing.assert_allclose(y, np.add(*datasets.rule_and_exceptions(x)), atol=1e-6)


def test_keys_and_noise_can_be_swept(key):
    keys, noises = jax.random.split(key, 3), np.array([0, 0.5, -1])
    swept = jax.vmap(lambda key, noise: datasets.noisy_curve(key, noise=noise))(keys, noises)
    np.testing.assert_allclose(swept.y[1], datasets.noisy_curve(keys[1]).y, atol=1e-5)
    assert np.isnan(swept.y[2]).all()


def test_misuse_is_refused(key):
    with pytest.raises(ValueError, match="noise"):
        datasets.noisy_curve(key, noise=-1)
    with pytest.raises(ValueError, match="rows"):
        datasets.noisy_rule(key, 0)
    with pytest.raises(TypeError, match="key"):
        datasets.noisy_curve(0)
