import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.stats import gmean, skew
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import Ridge

import jaxelm as je
from benchmarks import tables
from jaxelm import plot
from jaxelm.core.data import Inputs, Rows, as_inputs
from jaxelm.models.rbf.subnetwork import _screened

ROWS, UNITS, STEPS, NOISE = 200, 45, 60, 0.05
# 45 units make one group, and 55 make two. Weights always come, so that most tests share
# one compilation.
fit = functools.partial(je.fit_rbf, units=UNITS, steps=STEPS, weights=np.ones(ROWS, np.float32))


def truth(x):
    return np.sin(2 * x[:, 0]) * np.cos(x[:, 1])


def rmse(model, x, y):
    return np.sqrt(np.mean((np.asarray(je.predict(model, x), float) - y) ** 2))


@pytest.fixture
def data(rng):
    """Training rows with noise, and test rows without."""
    x, x_test = rng.uniform(-2, 2, (2, ROWS, 2))
    return x, truth(x) + NOISE * rng.normal(size=ROWS), x_test, truth(x_test)


def test_fits_below_the_noise_and_reports_its_loss(key, data):
    x, y, *test = data
    model, info = fit(key, x, y)
    assert info.ok and info.steps == STEPS and info.losses.shape == (STEPS,)
    assert model.basis.parts[1].centers.shape == (UNITS, 2) and model.coef.shape == (2 + UNITS,)
    assert rmse(model, *test) < NOISE
    penalty = info.alpha * np.sum(model.coef**2) / ROWS
    np.testing.assert_allclose(info.loss, rmse(model, x, y) ** 2 + penalty, rtol=1e-3)
    assert info.losses[-1] < info.losses[0] / 2


def test_the_penalty_follows_the_noise(key, data, rng):
    x, _, x_test, y_test = data
    clean, clean_info = fit(key, x, truth(x))
    noise, noise_info = fit(key, x, rng.normal(size=ROWS))
    assert noise_info.alpha > 100 * clean_info.alpha
    assert rmse(clean, x_test, y_test) < 0.02
    assert np.hypot(1, rmse(noise, x_test, 0)) < 1.1  # Against the least possible test error.


def test_new_values_compile_nothing(key, data, no_compilation):
    x, y, *_ = data
    other = jax.random.key(1)
    first = fit(key, x, y)[0]
    with no_compilation():
        second = fit(other, x + 1, y, learning_rate=0.05)[0]
    assert not np.allclose(first.coef, second.coef)


@pytest.mark.parametrize(
    ("scale", "origin", "y_scale"),
    [([1e-10, 1e10], [0, 0], 1e-10), ([10, 1], [1.7e9, -1e6], 1e10)],
    ids=["extreme units", "unix time"],
)
def test_units_and_origin_do_not_matter(key, data, scale, origin, y_scale):
    x, y, x_test, _ = data
    expected = je.predict(fit(key, x, y)[0], x_test)
    model, info = fit(key, x * scale + origin, y_scale * (y + 5))
    assert info.ok
    found = je.predict(model, x_test * scale + origin) / y_scale - 5
    np.testing.assert_allclose(found, expected, atol=0.02)


def test_skewed_inputs_are_warped_and_even_ones_are_not(key, data):
    x, y, x_test, y_test = data
    x, x_test = (np.column_stack([np.exp(2 * part[:, 0]), part[:, 1]]) for part in (x, x_test))
    model, _ = fit(key, x, y)
    radial = model.basis.parts[1]
    warped = np.asarray(radial.scaler(as_inputs(x)))
    assert skew(x[:, 0]) > 1.5 and abs(skew(warped[:, 0])) < 0.5
    np.testing.assert_allclose(warped[:, 1], (x[:, 1] - x[:, 1].mean()) / x[:, 1].std(), atol=1e-4)
    np.testing.assert_allclose(radial.scaler.invert(warped), x, rtol=1e-3, atol=1e-4)
    assert rmse(model, x_test, y_test) < 2 * NOISE

    # A hundredth of a width from its centre, a unit's exponent has fallen by 1e-4 / 2.
    centers, widths = np.asarray(radial.centers, float), np.asarray(radial.widths, float)
    moved = radial.scaler(as_inputs(centers + widths / 100)) - radial.locations
    assert np.median(np.abs(100 * moved / np.exp(radial.log_widths) - 1)) < 0.02


def test_a_radial_basis_takes_the_same_warp(key, data):
    x = np.exp(2 * data[0])
    radial = je.basis.radial(key, x, 4, warp=True)
    warped = np.asarray(radial.scaler(as_inputs(x)))
    assert np.abs(skew(warped)).max() < 0.5
    np.testing.assert_allclose([warped.mean(0), warped.std(0)], [[0, 0], [1, 1]], atol=1e-4)


def test_rows_of_weight_zero_influence_nothing(key, data):
    x, y, x_test, y_test = data
    weights = (np.arange(ROWS) % 4 > 0).astype(np.float32)
    model, _ = fit(key, x, y, weights=weights)
    x[::4], y[::4] = 1e30, -1e30
    other, info = fit(key, x, y, weights=weights)
    assert info.ok and rmse(model, x_test, y_test) < 2 * NOISE
    np.testing.assert_array_equal(je.predict(other, x_test), je.predict(model, x_test))


def test_weights_decide_between_rows_that_disagree(key, data):
    x, _, x_test, _ = data
    x[1::2], odd = x[::2], np.arange(ROWS) % 2
    model, _ = fit(key, x, odd * 1.0, weights=np.float32(1e6 * (1 + 8 * odd)))
    assert rmse(model, x_test, 0.9) < 0.1


def test_degenerate_data(key, data):
    x, y, x_test, _ = data
    for case, weights, expected in (
        ((x, 0 * y + 3), np.ones(ROWS), 3),
        ((0 * x + 7, y), np.ones(ROWS), y.mean()),
        ((x, y), np.arange(ROWS) == 5, y[5]),
    ):
        model, info = fit(key, *case, weights=np.float32(weights))
        assert info.ok
        np.testing.assert_allclose(je.predict(model, 0 * x_test + case[0][5]), expected, atol=1e-3)


@pytest.mark.slow
def test_one_row_in_half_precision(key):
    model, info = je.fit_rbf(key, np.float16([1]), np.float16([2]), units=3, steps=2)
    assert info.ok and model.coef.dtype == np.float32
    np.testing.assert_allclose(je.predict(model, [1.0, 5.0]), 2)


def test_divergence_is_flagged_with_a_finite_model(key, data):
    x, y, *test = data
    model, info = fit(key, x, y, learning_rate=1e6)
    assert info.status == je.Status.DIVERGED and rmse(model, *test) < y.std()


@pytest.mark.slow
def test_an_outlier_in_the_last_batch_is_no_divergence(rng):
    x = rng.normal(size=(4000, 2))
    y = np.sin(x[:, 0]) + x[:, 1] + 1000 * (np.arange(4000) == 7)
    for seed in range(24):
        assert je.fit_rbf(jax.random.key(seed), x, y, units=8, steps=20)[1].ok
    assert not je.fit_rbf(jax.random.key(0), x, y, units=8, steps=20, learning_rate=1e6)[1].ok


def test_the_model_trains_on_and_is_drawn(key, data):
    x, y, *_ = data
    model, _ = fit(key, x, y)
    info = je.train(model, x, y, optimizer=optax.adam, learning_rate=1e-4, steps=20)[1]
    assert info.ok and info.loss < rmse(model, x, y) ** 2
    assert len(plot.centers(model, x).patches) == UNITS


@pytest.mark.slow
def test_a_sweep_with_given_penalties_in_float64(key, data, x64):
    x, y = data[0][:40], np.column_stack([data[1], 100 * data[0][:, 0] ** 2])[:40]
    keys = jnp.stack([key, key, key, jax.random.key(1), key, key])
    alphas, rates = np.array([[0, 1, 1, 1, -1, 1], [0.1, 0.1, 0.01, 0.1, 0.1, np.nan]])
    models, infos = jax.jit(
        jax.vmap(lambda k, a, r: je.fit_rbf(k, x, y, units=5, steps=8, alpha=a, learning_rate=r))
    )(keys, alphas, rates)
    np.testing.assert_array_equal(infos.status, [0, 0, 0, 0, *[je.Status.BAD_INPUT] * 2])
    np.testing.assert_array_equal(infos.alpha, alphas)
    assert models.coef.dtype == np.float64 and np.isnan(models.coef[4:]).all()
    assert len(set(infos.loss[:4].tolist())) == 4
    alone = je.fit_rbf(key, x, y, units=5, steps=8, alpha=1.0, learning_rate=0.1)[0]
    np.testing.assert_allclose(alone.coef, models.coef[1], rtol=1e-6)
    for member in range(4):
        model = jax.tree.map(lambda leaf, member=member: leaf[member], models)
        reference = Ridge(alphas[member], solver="svd").fit(je.features(model.basis, x), y)
        np.testing.assert_allclose(model.coef, reference.coef_.T, rtol=1e-6, atol=1e-8)


@pytest.mark.slow
def test_gradient_matches_finite_differences(key, data, rng, x64):
    x, y, direction = data[0][:24], data[1][:24], rng.normal(size=24)

    def through_training(t):
        model, _ = je.fit_rbf(key, x, y + t * direction, units=4, steps=3, learning_rate=0.1 + t)
        return je.predict(model, data[2]).mean()

    both = jax.jit(jax.value_and_grad(through_training))
    expected = (both(1e-6)[0] - both(-1e-6)[0]) / 2e-6
    np.testing.assert_allclose(both(0.0)[1], expected, rtol=1e-4)


@pytest.mark.slow
def test_a_line_search(key, data):
    x, y, *test = data
    model, info = fit(key, x, y, optimizer=optax.lbfgs(), steps=25)
    assert info.ok and rmse(model, *test) < 1.5 * NOISE


def test_probabilities_and_a_class_with_no_rows(key, data, rng):
    x, _, x_test, y_test = data
    classify = functools.partial(fit, classes=3, steps=300)
    chance, expected = (1 / (1 + np.exp(-6 * values)) for values in (truth(x), y_test))
    labels, errors = 1 * (rng.uniform(size=ROWS) < chance), []
    for own in jax.random.split(key, 6):
        model, info = classify(own, x, labels)
        found = je.predict_proba(model, x_test)
        assert info.ok and found[:, 2].max() < 0.05
        errors.append(np.abs(found[:, 1] - expected).mean())
    boosted = HistGradientBoostingClassifier().fit(x, labels).predict_proba(x_test)
    assert np.mean(errors) < np.abs(boosted[:, 1] - expected).mean()

    model, info = classify(key, x, np.ones(ROWS, int))
    assert info.ok and (je.predict_label(model, x_test) == 1).all()


@pytest.mark.slow
def test_many_inputs(key, rng):
    labels = np.arange(100) % 2
    x, x_test = rng.normal(size=(2, 100, 784)) + (2 * labels - 1)[:, None]
    model, info = je.fit_rbf(key, x, labels, units=10, classes=2, steps=0)
    assert info.ok and (je.features(model.basis.parts[1], x_test).mean(axis=0) > 1e-3).mean() >= 0.5
    np.testing.assert_array_equal(je.predict_label(model, x_test), labels)


@pytest.mark.slow
def test_many_rows_need_no_large_array(key):
    rows = 200_000
    x, y = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((rows, 3), (rows,)))
    program = jax.jit(functools.partial(je.fit_rbf, units=100)).lower(key, x, y).compile()
    assert program.memory_analysis().temp_size_in_bytes < rows * 100 * 4 / 2


@pytest.mark.slow
def test_inputs_that_mean_nothing_are_screened_out_without_a_leak(key, rng):
    x, x_test = rng.normal(size=(2, 128, 300))
    run = functools.partial(je.fit_rbf, key, x, units=64, steps=40)
    model, info = run(np.tanh(2 * x[:, 250]))
    assert info.ok and rmse(model, x_test, np.tanh(2 * x_test[:, 250])) < 0.3
    assert rmse(run(rng.normal(size=128))[0], x_test, 0) < 0.4


def test_screening_keeps_inputs_that_act_only_in_a_square_or_a_product(rng):
    z = np.float32(rng.normal(size=(800, 1000)))
    y = z[:, 700] ** 2 + z[:, 800] * z[:, 900] + z[:, 600] / 2
    # A subnetwork looks for products in one output, and the noise is the other's.
    targets = np.c_[np.float32(rng.normal(size=800)), y]
    rows = Rows(Inputs(z), targets, np.full(800, 1 / 800, np.float32))
    inputs = jax.jit(_screened, static_argnums=1)(rows, 4, 3)
    assert set(inputs.tolist()) == {600, 700, 800, 900}


def test_other_row_counts_compile_nothing_and_padding_never_shows(key, data, no_compilation):
    x, y, x_test, _ = data
    fit(key, x, y)
    with no_compilation():
        model, info = fit(key, x[:195], y[:195], weights=np.ones(195, np.float32))
    weights = np.float32(np.arange(ROWS) < 195)
    padded, its = fit(key, x, y, weights=weights)
    np.testing.assert_array_equal(je.predict(model, x_test), je.predict(padded, x_test))
    assert info.loss == its.loss


@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_rows_and_columns_and_repeats_for_weights_matter_no_more_than_the_key(seed):
    rng, keys = np.random.default_rng(seed), jax.random.split(jax.random.key(seed), 2)
    x, x_test = rng.uniform(-2, 2, (2, ROWS, 2))
    y, ones = truth(x) + NOISE * rng.normal(size=ROWS), np.ones(ROWS, np.float32)
    counts = np.float32(1 + (np.arange(ROWS) < 50))
    order, repeats = np.argsort(y), np.repeat(np.arange(ROWS), counts.astype(int))

    def answers(key, x, y, weights, columns=slice(None)):
        return je.predict(fit(key, x[:, columns], y, weights=weights)[0], x_test[:, columns])

    first = answers(keys[0], x, y, counts)
    by_key = np.abs(answers(keys[1], x, y, counts) - first).mean()
    for other in (
        answers(keys[0], x[order], y[order], counts[order]),
        answers(keys[0], x, y, counts, slice(None, None, -1)),
        answers(keys[0], x[repeats], y[repeats], np.resize(ones, 250)),
    ):
        assert np.abs(other - first).mean() < 3 * by_key < 3 * np.sqrt(2 / np.pi) * NOISE
    np.testing.assert_allclose(answers(keys[0], x, y, 1024 * counts), first, atol=1e-6)


def test_the_order_of_classes_does_not_matter_and_one_with_no_weight_is_never_expected(key, data):
    x, _, x_test, _ = data
    labels, order = np.digitize(truth(x), [-0.3, 0.3]), np.array([2, 0, 1])

    def chances(labels, **options):
        return je.predict_proba(fit(key, x, labels, classes=3, steps=300, **options)[0], x_test)

    assert np.abs(chances(order[labels])[:, order] - chances(labels)).mean() < 0.01
    assert chances(labels, weights=np.float32(labels != 1))[:, 1].max() < 1e-3


def test_the_number_of_threads_does_not_matter(key, data, monkeypatch):
    models = []
    for cores in 1, 4:
        monkeypatch.setattr(os, "cpu_count", lambda cores=cores: cores)
        models.append(fit(key, *data[:2], units=150)[0])
    jax.tree.map(np.testing.assert_array_equal, *models)


@pytest.mark.parametrize("classes", [None, 3])
@pytest.mark.slow
def test_strict_modes_admit_fitting_and_training_on_device_arrays(key, data, classes):
    y = np.digitize(data[1], [-0.3, 0.3]) if classes else np.float32(data[1])
    x, y, weights = jax.device_put((np.float32(data[0]), y, np.ones(ROWS, np.float32)))
    with jax.numpy_dtype_promotion("strict"), jax.transfer_guard("disallow"):
        model, first = fit(key, x, y, weights=weights, classes=classes)
        options = {"optimizer": optax.adam, "learning_rate": 1e-4, "steps": 20}
        model, second = je.train(model, x, y, key=key, batch_size=64, **options)
        loss = je.loss(model, x, y)
    assert first.ok and second.ok and loss == pytest.approx(float(second.loss), rel=1e-3)


@pytest.mark.slow
def test_a_slight_drift_between_inputs_that_nearly_agree_does_no_harm(key, rng):
    x, x_test = rng.uniform(-2, 2, (2, ROWS, 1))
    gap, noise = 1e-3 * x**2, NOISE * rng.normal(size=ROWS)
    model = fit(key, np.hstack([x, x + gap]), x[:, 0] ** 2 + noise, units=None)[0]
    assert rmse(model, np.hstack([x_test, x_test + 0.01]), x_test[:, 0] ** 2) < 2 * NOISE


def test_a_frame_with_text_labels_and_a_bar(key, data, capsys):
    x, _, x_test, y_test = data
    frame, unseen = (pd.DataFrame(part, columns=["a", "b"]) for part in (x, x_test))
    names = np.array(["low", "middle", "high"])
    model, info = fit(
        key, frame, names[np.digitize(truth(x), [-0.3, 0.3])], steps=300, progress=True
    )
    assert info.ok and "900/900" in capsys.readouterr().err
    found = je.predict_label(model, unseen[["b", "a"]])
    assert np.mean(found == names[np.digitize(y_test, [-0.3, 0.3])]) > 0.85


@pytest.mark.slow
def test_another_kernel(key, data):
    x, y, *test = data
    model, info = fit(key, x, y, kernel="matern32", units=55)
    assert info.ok and model.basis.parts[1].kernel == "matern32" and rmse(model, *test) < NOISE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"units": 0}, "units is 0"),
        ({"steps": -1}, "steps is -1"),
        ({"alpha": -1.0}, "alpha is -1"),
        ({"kernel": "cubic"}, "falls to zero"),
        ({"classes": 2}, "integer labels"),
        ({"optimizer": optax.adam}, "expected learning_rate"),
        ({"units": 10**6, "alpha": 1.0}, "max_bytes"),
    ],
)
def test_misuse_is_refused(key, data, options, message):
    with pytest.raises(ValueError, match=message):
        fit(key, *data[:2], **options)


@pytest.mark.parametrize("seed", [1, 5])
@pytest.mark.slow
def test_a_clean_table_at_the_least_penalty_does_not_diverge(table, seed):
    # With these rows, the sum of the equal weights rounds low.
    x, y, x_test, y_test = tables.split(*table("energy")[:2], seed)
    model, info = je.fit_rbf(jax.random.key(seed), x, y)
    assert info.ok
    assert je.metrics.rmse(je.predict(model, x_test), y_test) < 0.04 * y.std()


@pytest.mark.slow
def test_the_defaults_keep_up_with_boosting_on_clean_and_noisy_tables(key, table):
    ratios = []
    for name in "concrete", "energy", "kin8nm", "power_plant", "protein", "wine_quality_red":
        # Tables of one shape share their compilation. Inputs that are zero change nothing.
        x, y = table(name)[:2]
        x, y, *test = tables.split(
            np.pad(x, [(0, 0), (0, 11 - x.shape[1])]), y, max_rows=600, test_share=0.5
        )
        boosted = HistGradientBoostingRegressor().fit(x, y).predict(test[0])
        model, info = je.fit_rbf(key, x, y)
        assert info.ok
        ratios.append(rmse(model, *test) / np.sqrt(np.mean((boosted - test[1]) ** 2)))
    assert gmean(ratios) < 0.9 and max(ratios) < 1.1


@pytest.mark.parametrize("inputs", [1, 784])
def test_random_neurons_neither_saturate_nor_stay_linear(key, rng, inputs):
    x = rng.normal(size=(ROWS, inputs))
    spread = np.std(je.features(je.basis.random(key, x, 64, activation=jnp.positive), x), axis=0)
    assert 0.35 < spread.min() < 0.7 and 2.5 < spread.max() < 4.5


def drifting(rng, rows):
    """Inputs and noise that drift slowly, so that neighbouring rows give each other away."""

    def series(memory, columns):
        steps = np.sqrt(1 - memory**2) * rng.normal(size=(rows + 200, columns))
        return lfilter([1], [1, -memory], steps, axis=0)[200:]

    x = series(0.98, 4)
    return x, np.sin(x[:, 0]) + 0.5 * x[:, 1] + 0.7 * series(0.95, 1)[:, 0]


@pytest.mark.slow
def test_groups_keep_drifting_noise_from_being_learned(key, rng):
    errors = []
    for _ in range(8):
        (x, y), x_test = drifting(rng, 1000), rng.normal(size=(2000, 4))
        wanted = np.sin(x_test[:, 0]) + 0.5 * x_test[:, 1]
        models = [
            je.fit_rbf(key, x, y, steps=STEPS, groups=groups)[0]
            for groups in (np.arange(1000) // 100, None)
        ]
        models.append(je.fit(je.basis.linear(x), x, y)[0])
        errors.append([rmse(model, x_test, wanted) for model in models])
    grouped, blind, linear = gmean(errors)
    assert grouped < 0.9 * blind and grouped < 1.1 * linear
