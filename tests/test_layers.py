"""Chained, wrapped and autoencoded bases, and one penalty for each band of columns."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxelm as je
from tests import references
from tests.references import distance

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = np.float32(RNG.normal(size=(50, 4)) * [1, 2, 3, 4] + 1)
Y = np.float32(np.sin(X[:, 0]) + X[:, 1] + 0.3 * RNG.normal(size=50))
NETWORK = {"w": np.float32(RNG.normal(size=(4, 6)) / 5), "act": jnp.tanh, "order": np.arange(6)}
FACTORS, ALPHAS = np.float32([0, 1, 30, 0.2]), np.float32([0.1, 30])
RAW = je.basis.linear(X, standardize=False)


def apply(params, x):
    return params["act"](x @ params["w"])[:, params["order"]]


def test_a_chain_of_a_wrapped_network_and_neurons_fits_and_trains(tmp_path):
    w, b = np.float32(RNG.normal(size=(6, 8))), np.float32(RNG.normal(size=8))
    top = je.basis.neurons(w, b, activation="sin")
    basis = je.basis.chain(je.basis.wrap(apply, NETWORK), top)
    hidden = np.sin(np.tanh(np.float64(X) @ NETWORK["w"]) @ w + b[None])
    coef, level = references.ridge(hidden, Y, 0.1, intercept=True)
    model, info = je.fit(basis, X, Y, alpha=0.1)
    assert info.ok and distance(je.predict(model, X), hidden @ coef + level) < 1e-4

    trained, _ = je.train(model, X, Y, optimizer=optax.adam(0.01), steps=30)
    moved = trained.basis.parts[0].params
    assert moved["act"] is jnp.tanh and moved["order"].dtype.kind == "i"
    assert distance(moved["w"], NETWORK["w"]) > 0.01
    assert je.loss(trained, X, Y) < je.loss(model, X, Y)

    custom = {"apply": apply, "act": jnp.tanh}
    je.save(tmp_path / "deep", trained, custom=custom)
    loaded = je.load(tmp_path / "deep", custom=custom)
    np.testing.assert_array_equal(je.predict(loaded, X), je.predict(trained, X))


def test_a_fit_has_the_dense_formulas_gradient_in_wrapped_parameters():
    def ours(w):
        return je.fit(je.basis.wrap(apply, NETWORK | {"w": w}), X, Y, alpha=1.0)[0].coef.sum()

    def dense(w):
        h = jnp.tanh(X @ w) - jnp.tanh(X @ w).mean(axis=0, keepdims=True)
        return jnp.linalg.solve(h.T @ h + jnp.eye(6), h.T @ Y).sum()

    stack = np.stack([NETWORK["w"], 2 * NETWORK["w"]])
    assert distance(*(jax.jit(jax.vmap(jax.grad(f)))(stack) for f in (ours, dense))) < 1e-3


def test_an_autoencoders_weights_are_the_transposed_readout():
    z = (X - X.mean(axis=0)) / X.std(axis=0)
    hidden = je.features(je.basis.random(KEY, X, 7), X)
    w = references.ridge(hidden, z, 0.5, intercept=True)[0].T
    w /= np.sqrt(np.mean((z @ w) ** 2))
    assert distance(je.basis.autoencoder(KEY, X, 7, alpha=0.5).w, w) < 1e-4

    def weights(alpha):
        return je.basis.autoencoder(KEY, X, 7, alpha=alpha, scale=2.0).w

    def both(alpha):
        return jax.jvp(weights, (alpha,), (jnp.ones_like(alpha),))

    found, slopes = jax.jit(jax.vmap(both))(np.float32([0.49, 0.5, 0.51, -1]))
    assert distance(found[1], 2 * w) < 1e-4 and np.isnan(found[3]).all()
    assert distance(slopes[1], (found[2] - found[0]) / 0.02) < 1e-2


def held_out_error(folds, alpha, factors, intercept=True):
    errors = np.zeros(50)
    for fold in np.unique(folds):
        coef, level = references.ridge(X, Y, alpha, folds != fold, factors, intercept)
        errors[folds == fold] = (X @ coef + level - Y)[folds == fold]
    return np.mean(errors**2)


@pytest.mark.parametrize(("name", "folds"), [("path", 50), ("cross_validate", 5)])
def test_held_out_errors_and_their_gradients_follow_the_penalty_weights(name, folds):
    def errors(factors):
        found = getattr(je, name)(RAW, X, Y, ALPHAS, penalty_weights=factors)
        info = found[1] if name == "path" else found
        return info.loo if name == "path" else info.mse, info

    def wanted(factors):
        return np.array(
            [held_out_error(np.arange(50) % folds, a, np.float64(factors)) for a in ALPHAS]
        )

    slopes, info = jax.jit(jax.jacrev(errors, has_aux=True))(FACTORS)
    assert info.ok.all() and info.best == wanted(FACTORS).argmin()
    np.testing.assert_allclose(info.loo if name == "path" else info.mse, wanted(FACTORS), rtol=1e-4)
    steps = [(wanted(FACTORS + step) - wanted(FACTORS)) / 1e-6 for step in 1e-6 * np.eye(4)]
    assert distance(slopes, np.transpose(steps)) < 1e-2


def test_pruning_passes_over_a_unit_that_its_penalty_weight_forbids():
    basis = je.basis.concat(RAW, je.basis.radial_at(X[:3], 3.0))
    y, factors = je.features(basis, X) @ np.float32([1, 0, 0, 0, 9, 3, 0]), np.arange(7.0)
    factors[4] = 1e6
    model, info = je.prune(basis, X, y, units=1, alpha=0.01, penalty_weights=factors)
    kept = int(np.abs(model.basis.parts[1].centers - X[:3]).sum(axis=1).argmin())
    hidden, factors = je.features(model.basis, X), factors[[0, 1, 2, 3, 4 + kept]]
    assert info.ok and kept != 0
    assert distance(model.coef, references.ridge(hidden, y, 0.01, None, factors, True)[0]) < 1e-4
