from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.special import softmax

import jaxelm as je


def network(rng, inputs, outputs, classes=None, widths=(0.8, 2)):
    """A rule and four units, in the caller's own coordinates."""
    x, centers = rng.normal(size=(30, inputs)), rng.normal(size=(4, inputs))
    radial = je.basis.radial_at(centers, rng.uniform(*widths, 4))
    basis = je.basis.concat(je.basis.linear(x, standardize=False), radial)
    coef, intercept = rng.normal(size=(inputs + 4, outputs)), rng.normal(size=outputs)
    return je.Model(basis, coef, intercept, 1.0, classes), x


@pytest.mark.parametrize(("inputs", "outputs", "classes"), [(2, 2, None), (5, 12, None), (5, 3, 3)])
def test_gradients_are_the_textbooks_update_rules(x64, rng, inputs, outputs, classes):
    model, x = network(rng, inputs, outputs, classes)
    y = rng.integers(3, size=30) if classes else rng.normal(size=(30, outputs))
    radial = model.basis.parts[1]
    gaps, s = x[:, None] - np.asarray(radial.centers)[None], np.asarray(radial.widths[:, 0])
    squares = np.square(gaps).sum(axis=2)
    p = np.exp(-squares / (2 * s**2))
    scores = np.hstack([x, p]) @ model.coef + model.intercept
    e = np.eye(3)[y] - softmax(scores, axis=1) if classes else y - scores
    pull = (e @ model.coef[inputs:].T) * p

    gradient = jax.jit(jax.grad(je.loss))(model, x, y)
    factor = -30 if classes else -30 / 2
    of_units = gradient.basis.parts[1]
    steps = [
        (gradient.coef, np.hstack([x, p]).T @ e),
        (gradient.intercept, e.sum(axis=0)),
        (
            of_units.locations / radial.scaler.scale[None],
            np.einsum("nh,nhi->hi", pull / s**2, gaps),
        ),
        (of_units.log_widths[:, 0] / s, (pull * squares / s**3).sum(axis=0)),
    ]
    for found, expected in steps:
        np.testing.assert_allclose(factor * found, expected, rtol=1e-9, atol=1e-12)


def test_the_gradient_in_the_inputs_matches_that_of_predict(x64, rng):
    model, x = network(rng, 5, 1)
    y = rng.normal(size=(30, 1))
    expected = jax.grad(lambda x: ((je.predict(model, x) - y) ** 2).mean())(x)
    np.testing.assert_allclose(jax.grad(je.loss, 1)(model, x, y), expected, rtol=1e-9)


def test_fit_is_a_stationary_point_of_the_loss(x64, rng):
    basis = network(rng, 2, 2)[0].basis
    x, y = rng.normal(size=(70_000, 2)), rng.normal(size=(70_000, 2))  # Several chunks.
    weights, each = rng.uniform(size=70_000), np.arange(6.0)
    options = {"alpha": np.array([30.0, 500]), "weights": weights, "penalty_weights": each}
    model, _ = je.fit(basis, x, y, **options)
    value, gradient = jax.value_and_grad(je.loss)(model, x, y, **options)
    np.testing.assert_allclose(np.vstack([gradient.coef, gradient.intercept]), 0, atol=1e-12)
    errors = weights @ np.square(np.asarray(je.predict(model, x)) - y)
    penalties = options["alpha"] * (each @ np.square(np.asarray(model.coef)))
    assert value == pytest.approx((errors + penalties).sum() / weights.sum(), rel=1e-12)


def test_traced_bad_input_gives_nan(rng):
    model, x = network(rng, 2, 3, classes=3)
    labels = np.stack([np.arange(30) % 3, np.arange(30) % 4, np.arange(30) % 3 - 1])
    losses = jax.vmap(lambda y: je.loss(model, x, y))(labels)
    assert np.isnan(losses).tolist() == [False, True, True]


def test_partition_holds_only_what_may_move(rng):
    model, x = network(rng, 2, 1)
    model = replace(model, coef=1e9 * model.coef, intercept=model.intercept + 1e11, scale=1e9)
    params, rebuild = je.partition(model)
    assert set(params) == {"centers", "widths", "coef", "intercept"}
    assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(params)) < 5
    np.testing.assert_allclose(je.predict(rebuild(params), x), je.predict(model, x), rtol=1e-6)

    params, rebuild = je.partition(model, freeze=["rule", "widths"])
    assert set(params) == {"centers", "coef"}
    moved = rebuild(jax.tree.map(lambda leaf: leaf + 1, params))
    np.testing.assert_array_equal(moved.coef[:2], model.coef[:2].astype(np.float32))
    np.testing.assert_allclose(moved.coef[2:], model.coef[2:] + 1e9, rtol=1e-5)
