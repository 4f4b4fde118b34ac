"""Linear, random, combined and user-written bases."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxelm as je


@pytest.fixture
def x(rng):
    return rng.normal(5, 3, (50, 2)).astype(np.float32)


@pytest.mark.parametrize(
    ("activation", "reference"),
    [
        ("relu", lambda v: np.maximum(v, 0)),
        ("tanh", np.tanh),
        ("sigmoid", expit),
        ("sine", np.sin),
        (jnp.abs, np.abs),
    ],
)
def test_neurons_are_the_plain_formula(rng, x, activation, reference):
    w, b = rng.normal(size=(2, 7)), rng.normal(size=7)
    found = je.features(je.basis.neurons(w, b, activation=activation), x)
    assert_allclose(found, reference(x @ w + b), atol=1e-5)


def test_linear_standardises_with_weights(rng, x):
    weights = rng.uniform(size=50)
    mean = np.average(x, axis=0, weights=weights)
    spread = np.sqrt(np.average((x - mean) ** 2, axis=0, weights=weights))
    found = je.features(je.basis.linear(x, weights=weights), x)
    assert_allclose(found, (x - mean) / spread, atol=1e-5)


@pytest.mark.parametrize("kind", [np.float64, np.int64, np.int32])
def test_unix_times_keep_their_seconds(kind):
    seconds = np.arange(50)
    times = (1_800_000_011 + seconds).astype(kind)
    found = je.features(je.basis.linear(times), times)[:, 0]
    assert_allclose(found, (seconds - seconds.mean()) / seconds.std(), atol=1e-5)


def test_concat_gives_direct_links_beside_neurons(key, x):
    parts = je.basis.constant(), je.basis.linear(x, standardize=False), je.basis.random(key, x, 5)
    wanted = np.c_[np.ones(50), x, je.features(parts[2], x)]
    assert_allclose(je.features(je.basis.concat(*parts), x), wanted, atol=1e-6)


def test_functions_take_one_row(x):
    basis = je.basis.functions(lambda row: row[0] * row[1], jnp.sum)
    assert_allclose(je.features(basis, x), np.c_[x.prod(axis=1), x.sum(axis=1)], rtol=1e-6)
    with pytest.raises(ValueError, match="expected a scalar"):
        je.features(je.basis.functions(jnp.sin), x)


@dataclasses.dataclass(frozen=True)
class Wave(je.basis.Basis):
    frequency: jax.Array

    def __call__(self, x):
        return jnp.hstack([jnp.sin(self.frequency * x), jnp.cos(self.frequency * x)])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RegisteredWave(Wave):
    pass


def test_a_basis_of_the_users_own_is_fitted_and_trained():
    x = np.linspace(0, 3, 50, dtype=np.float32)
    y = np.sin(2.2 * x + 1)
    with pytest.raises(TypeError, match="register_dataclass"):
        je.fit(Wave(jnp.float32(2)), x, y)
    model, _ = je.fit(RegisteredWave(jnp.float32(2)), x, y, alpha=0.0)
    model, info = je.train(model, x, y, optimizer=optax.adam(1e-2), steps=500)
    assert info.ok
    assert_allclose(model.basis.frequency, 2.2, atol=1e-2)


def test_a_function_cannot_read_past_the_end_of_a_row(x):
    with pytest.raises(IndexError, match="indices below 2"):
        je.features(je.basis.functions(lambda row: row[0] * row[2]), x)
    # Neither what only JAX arrays can do nor a division by zero upsets the check.
    basis = je.basis.functions(lambda row: row.at[0].set(1).sum(), lambda row: 1 / row[-1])
    assert_allclose(je.features(basis, x), np.c_[1 + x[:, 1], 1 / x[:, 1]], rtol=1e-5, atol=1e-6)
