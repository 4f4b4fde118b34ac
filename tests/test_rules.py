import jax
import numpy as np
import optax
import pytest
from scipy.spatial.distance import cdist

import jaxelm as je

SLOPE, OFFSET = np.array([1.5, -2.0]), 0.5


def planted(seed):
    """A plane with three narrow bumps: noisy targets, their true values and the bumps' places."""
    rng = np.random.default_rng(seed)
    x, places = rng.uniform(-1, 1, (1000, 2)), rng.uniform(-0.75, 0.75, (3, 2))
    bumps = np.exp(-cdist(x, places, "sqeuclidean") / (2 * 0.08**2)) @ [2, -1.5, 1]
    truth = x @ SLOPE + OFFSET + bumps
    return x, truth + 0.05 * rng.normal(size=1000), truth, places


X, Y, TRUTH, PLACES = planted(0)


@pytest.mark.parametrize("mode", ["joint", "staged"])
@pytest.mark.parametrize("seed", range(4))
def test_six_units_find_three_bumps(seed, mode):
    x, y, truth, places = planted(seed)
    model, info = je.fit_rule(jax.random.key(seed), x, y, units=6, mode=mode)
    assert info.ok and je.metrics.rmse(je.predict(model, x), truth) < 0.03
    assert cdist(places, model.basis.parts[1].centers).min(axis=1).max() < 0.06
    if mode == "joint":
        np.testing.assert_allclose(np.append(*je.rule(model)), [*SLOPE, OFFSET], atol=0.02)


def test_a_staged_rule_stays_bit_for_bit_under_weight_decay(key):
    first, _ = je.fit(je.basis.linear(X), X, Y)
    decay = optax.adamw(0.01, weight_decay=0.5)
    model, info = je.fit_rule(key, X, Y, units=6, mode="staged", optimizer=decay, steps=30)
    assert info.ok and info.losses[-1] != info.losses[0]
    np.testing.assert_array_equal(model.coef[:2], first.coef)
    np.testing.assert_array_equal(np.append(*je.rule(model)), np.append(*je.rule(first)))


@pytest.mark.parametrize("mode", ["joint", "staged"])
def test_a_classifier_finds_an_island_on_the_wrong_side(key, mode):
    island = np.hypot(*(X - [0.5, -0.4]).T) < 0.22
    labels = ((X @ SLOPE > 0) ^ island).astype(int)
    model, info = je.fit_rule(key, X, labels, units=2, classes=2, mode=mode)
    right = je.predict_label(model, X) == labels
    assert info.ok and right.mean() > 0.96 and right[island].mean() > 0.85
    assert (je.explain(model, X)[0].argmax(axis=1) != labels)[island].all()
    first, _ = je.fit_softmax(je.basis.linear(X), X, labels, classes=2)
    same = (model.coef[:2] == first.coef).all() and (model.intercept == first.intercept).all()
    assert same == (mode == "staged")


def test_units_and_origin_do_not_matter_and_compile_nothing(key, no_compilation):
    je.fit_rule(key, X, Y, units=6)
    x, y = X * [1e-10, 1e3] + [0, 1.7e9], 1e10 * (Y + 20)
    with no_compilation():
        model, info = je.fit_rule(key, x, y, units=6, learning_rate=0.04)
    assert info.ok and je.metrics.rmse(je.predict(model, x) / 1e10 - 20, TRUTH) < 0.03
    np.testing.assert_allclose(je.rule(model)[0] * np.array([1e-20, 1e-7]), SLOPE, atol=0.02)


def test_outputs_in_different_units_have_an_equal_say(key):
    places = np.array([[-0.5, 0.5], [0.5, 0.2]])
    bumps, units = np.exp(-cdist(X, places, "sqeuclidean") / 0.02), np.array([1e-6, 1e6])
    model, info = je.fit_rule(key, X, (X + bumps) * units, units=2, alpha=1e-3)
    assert info.ok
    np.testing.assert_allclose(np.asarray(je.predict(model, X)) / units, X + bumps, atol=0.01)


@pytest.mark.parametrize("slope", [0 * SLOPE, SLOPE])
def test_a_rule_with_no_exceptions_stays_exact(key, slope):
    model, info = je.fit_rule(key, X, X @ slope + 7, units=6)
    assert info.ok
    np.testing.assert_allclose(je.predict(model, X), X @ slope + 7, atol=1e-3)


def test_noise_alone_does_not_shrink_the_rule(key):
    model, info = je.fit_rule(key, X, X @ SLOPE + Y - TRUTH, units=6)
    assert info.ok
    np.testing.assert_allclose(je.rule(model)[0], SLOPE, atol=0.02)


def test_a_sweep_ignores_rows_of_weight_zero_and_flags_members_alone(key):
    weights = np.float32(np.arange(1000) % 10 > 0)
    ys = np.float32([Y, np.where(weights, Y, 1e20), np.where(weights, np.nan, Y)])
    models, infos = jax.vmap(lambda y: je.fit_rule(key, X, y, units=3, weights=weights))(ys)
    assert infos.status.tolist() == [je.Status.OK, je.Status.OK, je.Status.BAD_INPUT]
    np.testing.assert_allclose(models.coef[1], models.coef[0], atol=1e-4)


def test_the_derivative_matches_finite_differences(key, x64):
    @jax.jit
    @jax.value_and_grad
    def slope(alpha):
        return je.rule(je.fit_rule(key, X[:100], Y[:100], units=2, alpha=alpha, steps=5)[0])[0][0]

    expected = (slope(1 + 1e-5)[0] - slope(1 - 1e-5)[0]) / 2e-5
    np.testing.assert_allclose(slope(1.0)[1], expected, rtol=1e-4)


def test_rule_and_explain_read_any_model_with_a_linear_part(rng):
    x, coef, intercept = 3 * X + 10, rng.normal(size=(6, 2)), rng.normal(size=2)
    radial = je.basis.radial_at(3 * PLACES + 10, 1.0)
    basis = je.basis.concat(radial, je.basis.constant(), je.basis.linear(x))
    model = je.Model(basis, coef, intercept)
    slope, offset = je.rule(model)
    np.testing.assert_allclose(slope, coef[4:] / x.std(axis=0)[:, None], rtol=1e-5)
    rule_part, exception_part = je.explain(model, x)
    np.testing.assert_allclose(rule_part, x @ np.asarray(slope) + np.asarray(offset), atol=1e-5)
    np.testing.assert_allclose(exception_part, je.features(radial, x) @ coef[:3], atol=1e-5)
    np.testing.assert_allclose(rule_part + exception_part, je.predict(model, x), atol=1e-5)


def test_misuse_is_refused(key):
    with pytest.raises(ValueError, match="mode is 'frozen'"):
        je.fit_rule(key, X, Y, mode="frozen")
    with pytest.raises(ValueError, match="y has 2 in row 2"):
        je.fit_rule(key, X, np.arange(1000) % 3, classes=2)
    with pytest.raises(TypeError, match="no linear part"):
        je.rule(je.Model(je.basis.constant(), np.ones(1), 0.0))
