"""Neurons that are redrawn to suit the targets. The tests share shapes, and so programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxelm as je

ROWS, INPUTS, UNITS = 500, 10, 48


def sample(seed, rows=ROWS):
    """A target that follows two of the inputs, with a noise of 0.05."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, INPUTS))
    y = np.sin(2 * x[:, 3]) + np.tanh(4 * x[:, 7]) + 0.05 * rng.normal(size=rows)
    return np.float32(x), np.float32(y)


(X, Y), (X_TEST, Y_TEST) = sample(0), sample(1)


def rmse(basis, x=X, y=Y, y_test=Y_TEST, **options):
    model, info = je.fit(basis, x, y, **options)
    assert info.ok
    return np.sqrt(np.mean(np.square(je.predict(model, X_TEST) - y_test), axis=0))


def same(first, second):
    return jax.tree.all(jax.tree.map(np.array_equal, first, second))


def test_the_neurons_find_the_inputs_that_matter(key):
    basis, plain = je.basis.adapted(key, X, Y, UNITS), je.basis.random(key, X, UNITS)
    assert type(basis) is type(plain)
    assert set(np.abs(basis.w).sum(axis=1).argsort()[-2:]) == {3, 7}
    assert rmse(basis) < rmse(plain) / 3


def test_the_neurons_find_a_direction_that_follows_no_input(key):
    y, y_test = (np.sin(2 * x.sum(axis=1) / INPUTS**0.5) for x in (X, X_TEST))
    basis, plain = je.basis.adapted(key, X, y, UNITS), je.basis.random(key, X, UNITS)
    assert rmse(basis, y=y, y_test=y_test) < rmse(plain, y=y, y_test=y_test) / 2


def test_no_rounds_give_the_plain_draw(key):
    assert same(je.basis.adapted(key, X, Y, UNITS, rounds=0), je.basis.random(key, X, UNITS))


@pytest.mark.parametrize("spread", [1, 0])
def test_targets_with_no_signal_keep_the_plain_draw(key, rng, spread):
    y = np.float32(spread * rng.normal(size=ROWS))
    assert same(je.basis.adapted(key, X, y, UNITS), je.basis.random(key, X, UNITS))


def test_the_rows_of_a_group_are_held_out_together(key):
    # The first group is held out, so its targets can choose a round but shape no neuron.
    groups, shuffled = np.arange(ROWS) // 10, np.r_[Y[9::-1], Y[10:]]

    def change(**options):
        first, second = (
            je.basis.adapted(key, X, y, UNITS, rounds=1, **options).w for y in (Y, shuffled)
        )
        return np.abs(first - second).max()

    assert change(groups=groups) < 0.05 < change()


def test_rows_of_no_weight_have_no_say(key):
    weights = np.float32(np.arange(ROWS) % 5 > 0)
    x, y = np.where(weights[:, None], X, 1e20), np.where(weights, Y, -1e20)
    basis = je.basis.adapted(key, x, y, UNITS, weights=weights)
    assert same(basis, je.basis.adapted(key, X, Y, UNITS, weights=weights))
    assert rmse(basis, weights=weights) < 0.2


def test_an_input_that_never_varies_gets_no_weight_in_new_neurons(key):
    basis = je.basis.adapted(key, np.where(np.arange(INPUTS) == 0, 5, X), Y, UNITS)
    assert not basis.w[0, UNITS // 2 :].any()


def test_every_output_counts_whatever_its_units(key):
    y, y_test = (np.c_[1e6 * x[:, 0], 1e-6 * np.sin(3 * x[:, 5])] for x in (X, X_TEST))
    basis, plain = je.basis.adapted(key, X, y, UNITS), je.basis.random(key, X, UNITS)
    assert rmse(basis, y=y, y_test=y_test)[1] < rmse(plain, y=y, y_test=y_test)[1] / 2


def test_labels_are_learned(key):
    labels, unseen = (np.int32(np.sin(3 * x[:, 5]) > 0) for x in (X, X_TEST))

    def mistakes(basis):
        return np.sum(je.predict_label(je.fit(basis, X, labels, classes=2)[0], X_TEST) != unseen)

    plain = je.basis.random(key, X, UNITS)
    assert mistakes(je.basis.adapted(key, X, labels, UNITS, classes=2)) < mistakes(plain) / 3


def test_an_elm_with_rounds_is_a_fit_on_adapted_neurons(key):
    options = {"scale": 0.5, "weights": np.float32(1 + np.arange(ROWS) % 2)}
    model, info = je.fit_elm(key, X, Y, units=UNITS, rounds=2, **options)
    assert info.ok and same(model.basis, je.basis.adapted(key, X, Y, UNITS, rounds=2, **options))
    assert same(je.fit_elm(key, X, Y, units=UNITS)[0].basis, je.basis.random(key, X, UNITS))


def test_an_adapted_elm_takes_a_frame_and_text_labels_and_is_saved_whole(key, tmp_path):
    frame, labels = pd.DataFrame(X).add_prefix("x"), np.where(np.sin(3 * X[:, 5]) > 0, "up", "down")
    je.save(tmp_path / "elm", je.fit_elm(key, frame, labels, units=UNITS, rounds=3)[0])
    assert np.mean(je.predict_label(je.load(tmp_path / "elm"), frame) == labels) > 0.85


@pytest.mark.slow
def test_the_sample_of_a_long_table_reaches_the_rows_with_weight(key):
    x, y = sample(2, rows=20_000)
    weights = np.float32(np.arange(len(y)) >= len(y) - ROWS)
    assert rmse(je.basis.adapted(key, x, y, UNITS, weights=weights)) < 0.2


def test_new_values_and_a_few_more_rows_compile_nothing(key, no_compilation):
    je.basis.adapted(key, X, Y, UNITS)
    other, (x, y) = jax.random.key(1), sample(3, ROWS + 5)
    with no_compilation():
        je.basis.adapted(other, x, y, UNITS, scale=2.0, rounds=4)


@pytest.mark.slow
def test_a_sweep_adapts_each_member_and_spoils_only_the_bad_ones(key):
    def adapt(key, scale, y):
        return je.basis.adapted(key, X, y, UNITS, scale=scale)

    scales, ys = np.float32([1, 0.5, -1, 1]), np.stack([Y, Y, Y, np.r_[np.nan, Y[1:]]])
    bases = jax.jit(jax.vmap(adapt))(jax.random.split(key, 4), scales, ys)
    assert np.isnan(bases.w[2:]).all()
    for index in range(2):
        assert rmse(jax.tree.map(lambda leaf, at=index: leaf[at], bases)) < 0.2


@pytest.mark.slow
def test_the_derivative_follows_the_rounds(key, x64):
    x, y = np.float64(X), np.float64(np.tanh(4 * X[:, 7]))

    def size(slope):
        basis = je.basis.adapted(key, x, y, 8, rounds=1, activation=lambda z: jnp.tanh(slope * z))
        return basis.w.sum()

    # The plain draw does not depend on the activation, so only a round gives a derivative.
    both = jax.jit(jax.value_and_grad(size))
    expected = (both(1 + 1e-7)[0] - both(1 - 1e-7)[0]) / 2e-7
    assert abs(expected) > 1e-3
    np.testing.assert_allclose(both(1.0)[1], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounds": -1}, "rounds is -1"),
        ({"groups": np.zeros(3)}, "groups has shape"),
        ({"groups": np.zeros(ROWS)}, "groups has one label"),
        ({"max_bytes": 100_000}, "Adapting 48 neurons"),
    ],
)
def test_misuse_is_refused(key, options, message):
    with pytest.raises(ValueError, match=message):
        je.basis.adapted(key, X, Y, UNITS, **options)
