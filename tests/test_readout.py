"""`fit`, `fit_elm` and prediction."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge

import jaxelm as je
from tests import references
from tests.references import distance

UNITS = 16


@pytest.fixture
def rows(rng):
    x = rng.normal(size=(200, 3)).astype(np.float32)
    return x, np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + np.float32(0.1 * rng.normal(size=200))


def largest_array(function, *arguments):
    """The most bytes that the compiled program holds beside its arguments and results."""
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("method", ["auto", "sketch", "cholesky"])
def test_fit_matches_scikit_learn(rng, key, rows, method, intercept):
    x, y = rows
    y, weights = np.c_[y + 9, 1e3 * x[:, 0]], rng.uniform(0, 2, len(x))
    basis = je.basis.random(key, x, UNITS)
    model, info = je.fit(basis, x, y, alpha=2, weights=weights, intercept=intercept, method=method)
    hidden = np.float64(je.features(basis, x))
    peer = Ridge(2, fit_intercept=intercept).fit(hidden, y, weights)
    assert info.ok
    assert info.alpha == 2
    for found, wanted in zip(je.predict(model, x).T, peer.predict(hidden).T, strict=True):
        assert distance(found, wanted) < 1e-4


@pytest.mark.slow
def test_many_chunks_and_a_hard_problem_that_takes_a_second_pass(rng, key):
    x = np.sort(rng.uniform(-1, 1, (20_011, 2)).astype(np.float32), axis=0)
    x[:, 1] = rng.permutation(x[:, 1])
    y = np.sin(4 * x[:, 0] * x[:, 1])
    basis = je.basis.random(key, x, 200, scale=0.5)
    hidden = np.float64(je.features(basis, x))
    coef, intercept = references.ridge(hidden, y, 1e-5, intercept=True)
    assert not je.fit(basis, x, y, alpha=1e-5, method="cholesky")[1].ok
    model, info = je.fit(basis, x, y, alpha=1e-5)
    assert info.ok
    assert distance(je.predict(model, x), hidden @ coef + intercept) < 1e-3


@pytest.mark.parametrize("width", [1e-5, 3e-5, 1e-4, 1e-3])
@pytest.mark.parametrize("kept", [slice(None), slice(1, None, 2), slice(5000, 5300)])
@pytest.mark.slow
def test_rows_and_units_that_a_sample_would_miss(rng, width, kept):
    x = np.linspace(0, 1, 100_000, dtype=np.float32)
    y, weights = np.sin(40 * x) + np.float32(rng.normal(size=len(x))), np.zeros_like(x)
    weights[kept] = 1
    basis = je.basis.radial_at(rng.uniform(size=64), np.repeat([width, 0.05], 32))
    hidden = np.float64(je.features(basis, x[kept]))
    coef, intercept = references.ridge(hidden, y[kept], 0.01, intercept=True)
    model, info = je.fit(basis, x, y, alpha=0.01, weights=weights)
    assert info.ok
    assert (
        distance(hidden @ np.float64(model.coef) + model.intercept, hidden @ coef + intercept)
        < 1e-3
    )


def test_more_units_than_rows(key, rows):
    x, y = (part[:10] for part in rows)
    model, info = je.fit_elm(key, x, y, units=UNITS, alpha=0.01)
    coef, intercept = references.ridge(je.features(model.basis, x), y, 0.01, intercept=True)
    assert info.ok
    assert distance(model.coef, coef) < 1e-4
    assert_allclose(model.intercept, intercept, rtol=1e-3)


@pytest.mark.slow
def test_neither_fit_nor_predict_holds_the_feature_matrix(key):
    x, y = jax.ShapeDtypeStruct((200_000, 3), np.float32), np.zeros(200_000, np.float32)

    def fit_and_predict(x, y):
        return je.predict(je.fit_elm(key, x, y, units=256, alpha=1.0)[0], x)

    assert largest_array(fit_and_predict, x, y) < 200_000 * 256 * 4 / 10


def test_weights_mean_repeats():
    x = [0, 1, 2]
    model, _ = je.fit(
        je.basis.linear(x, standardize=False), x, [0, 1, 4], weights=[1, 2, 1], alpha=1
    )
    assert_allclose([model.coef[0], model.intercept], [4 / 3, 1 / 6], rtol=1e-5)


def test_repeated_rows_that_the_units_interpolate_predict_as_weights_do(rng, key, dtype):
    x, y, counts = rng.random((15, 30)), rng.random(15), np.arange(15) % 5
    basis = je.basis.random(key, x, 24, weights=counts)
    weighted, _ = je.fit(basis, x, y, weights=counts)
    repeated, _ = je.fit(basis, x.repeat(counts, axis=0), y.repeat(counts))
    assert distance(je.predict(repeated, x), je.predict(weighted, x)) < 1e-3


@pytest.mark.slow
def test_the_error_estimate_grows_with_the_folds_of_a_long_qr(rng, key):
    x = np.float32(rng.normal(size=(250_000, 2)))
    y, basis = np.sin(3 * x[:, 0]) * x[:, 1], je.basis.random(key, x, 32, scale=0.2)
    hidden = np.float64(je.features(basis, x))
    coef, _ = references.ridge(hidden, y, 1e-6, intercept=True)
    model, info = je.fit(basis, x, y, alpha=1e-6, method="qr")
    error = np.std(hidden @ (np.float64(model.coef) - coef)) / y.std()
    assert info.error / 20 < error < 2 * info.error


@pytest.mark.slow
def test_millions_of_rows_are_not_lost_beside_the_triangle(rng):
    x = rng.standard_normal((4_000_000, 3), np.float32)
    y, basis = x @ np.float32([1, 2, 3]) + 4, je.basis.linear(x[:9], standardize=False)
    model, info = je.fit(basis, x, y, alpha=0.0)
    assert distance(model.coef, [1, 2, 3]) < info.error < 1e-5
    assert je.cross_validate(basis, x, y, [0.0], folds=2).score[0] < 1e-5**2


def test_the_targets_of_many_classes_count_against_the_memory_limit(key):
    x, y = np.linspace(0, 1, 200_000, dtype=np.float32), np.arange(200_000) % 1000
    with pytest.raises(ValueError, match=r"stream\.fit"):
        je.fit_elm(key, x, y, classes=1000, max_bytes=2**28)


def test_a_cubic_far_from_zero():
    x = np.arange(2000, 2011)
    model, info = je.fit(je.basis.polynomial(x, 3), x, (x - 2005) ** 3, alpha=0)
    assert info.ok
    assert_allclose(je.predict(model, [2011]), [216], rtol=1e-4)


def test_tiny_penalties_in_a_sweep(rng, x64):
    x, slopes = rng.normal(size=(20, 5)), np.arange(1.0, 6)
    basis = je.basis.linear(x, standardize=False)
    models, infos = jax.vmap(lambda a: je.fit(basis, x, x @ slopes, alpha=a))(
        jnp.array([1e-15, 1e-14])
    )
    assert infos.ok.all()
    assert_allclose(models.coef, [slopes, slopes], rtol=1e-12)


def test_repeated_centres():
    x = [0.0, 1, 1, 2]
    model, info = je.fit(je.basis.radial_at(x, 1.0), x, [0, 1, 3, 0], alpha=0)
    assert info.ok
    assert_allclose(je.predict(model, x), [0, 2, 2, 0], atol=1e-4)


def test_very_flat_units_are_no_worse_than_the_mean_or_flagged():
    x = np.linspace(0, 1, 20, dtype=np.float32)
    y = np.sin(6 * x)
    model, info = je.fit(je.basis.radial_at(x, 100.0), x, y, alpha=0)
    assert not info.ok or np.mean((je.predict(model, x) - y) ** 2) <= y.var()


@pytest.mark.parametrize("inputs", [1, 784])
def test_the_default_scale_suits_any_number_of_inputs(rng, key, inputs):
    labels = np.arange(100) % 2
    x = np.float32(rng.normal(size=(100, inputs)) / 3 + 2 * labels[:, None] - 1)
    model, info = je.fit_elm(key, x, labels, units=10, classes=2)
    assert info.ok
    assert np.median(np.std(je.features(model.basis, x), axis=0)) > 0.1
    assert np.mean(je.predict_label(model, x) == labels) >= 0.99


def test_probabilities_agree_with_labels(key):
    x, labels = [-2, -1, 1, 2], [0, 0, 1, 1]
    model, _ = je.fit(je.basis.linear(x), x, labels, classes=2)
    probabilities = je.predict_proba(model, x)
    assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-6)
    assert_array_equal(probabilities.argmax(axis=1), labels)
    assert_array_equal(je.predict_label(model, x), labels)


def test_probabilities_are_near_the_true_ones(rng, key):
    x = rng.normal(size=(4000, 2)).astype(np.float32)
    truth = 1 / (1 + np.exp(-2 * x[:, 0]))
    model, _ = je.fit_elm(key, x, rng.random(4000) < truth, units=UNITS, classes=2)
    assert np.abs(je.predict_proba(model, x)[:, 1] - truth).mean() < 0.05


@pytest.mark.parametrize("label", [3, -1, 0.5])
def test_a_label_out_of_range(label):
    x, labels = np.arange(3.0), np.float32([0, 1, label])
    with pytest.raises(ValueError, match=f"y has {label}.* in row 2"):
        je.fit(je.basis.linear(x), x, labels, classes=3)
    assert traced_fit(je.basis.linear(x), x, labels, classes=3)[1].status == je.Status.BAD_INPUT


traced_fit = jax.jit(je.fit, static_argnames="classes")


@pytest.mark.parametrize("name", ["x", "y", "weights"])
def test_nan_is_named_or_flagged(key, rows, name):
    basis = je.basis.random(key, rows[0], UNITS)
    arrays = {"x": rows[0], "y": rows[1], "weights": np.ones(200, np.float32)}
    arrays[name][7] = np.nan
    with pytest.raises(ValueError, match=f"{name} has nan in row 7"):
        je.fit_elm(key, **arrays)
    assert traced_fit(basis, **arrays)[1].status == je.Status.BAD_INPUT


def test_a_basis_that_overflows_is_flagged():
    x = np.float32([1, 2, 200])
    _, info = je.fit(je.basis.functions(jnp.exp), x, x, alpha=1.0)
    assert info.status == je.Status.NOT_FINITE


def test_a_traced_bad_row_predicts_nan_alone(key, rows):
    x, y = rows
    model, _ = je.fit_elm(key, x, y, units=UNITS)
    x[4, 1] = np.inf
    assert np.flatnonzero(np.isnan(jax.jit(je.predict)(model, x))).tolist() == [4]


@pytest.mark.parametrize("value", [0.0, 1e10])
def test_constant_targets(key, rows, value):
    model, info = je.fit_elm(key, rows[0], np.full(200, value, np.float32), units=UNITS)
    assert info.ok
    assert_allclose(je.predict(model, rows[0] + 1), value, rtol=1e-6)


def test_one_row_one_unit_and_no_rows(key):
    model, info = je.fit_elm(key, [[1.0, 2.0]], [3.0], units=1)
    assert info.ok
    assert_allclose(je.predict(model, [[5.0, -1.0]]), [3])
    assert je.predict(model, np.empty((0, 2))).shape == (0,)
    with pytest.raises(ValueError, match="at least one row"):
        je.fit_elm(key, np.empty((0, 2)), [])


def test_one_class_and_classes_with_no_rows(key, rows):
    model, info = je.fit_elm(key, rows[0], np.ones(200, int), units=UNITS, classes=3)
    assert info.ok
    assert (je.predict_proba(model, rows[0])[:, 1] > 0.95).all()


@pytest.mark.parametrize("half", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_solved_in_float32(key, rows, half):
    x, y = (jnp.asarray(part, half) for part in rows)
    model, info = je.fit_elm(key, x, y, units=UNITS)
    wanted, _ = je.fit_elm(key, np.float32(x), np.float32(y), units=UNITS)
    assert info.ok
    assert distance(model.coef, wanted.coef) < 1e-4


def test_float32_stays_float32_with_x64_on(key, rows, x64):
    model, _ = je.fit_elm(key, *rows, units=UNITS)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {"float32"}
    assert je.predict(model, rows[0]).dtype == np.float32
    by_hand = je.Model(model.basis, model.coef, model.intercept)
    assert je.predict(by_hand, rows[0]).dtype == np.float32


def test_lists_and_data_frames(key, rows):
    x, y = rows
    wanted = je.predict(je.fit_elm(key, x, y, units=UNITS)[0], x)
    for form in ((x.tolist(), y.tolist()), (pd.DataFrame(x), pd.Series(y))):
        assert distance(je.predict(je.fit_elm(key, *form, units=UNITS)[0], form[0]), wanted) < 1e-4


def test_a_sweep_over_key_penalty_and_scale_equals_a_loop(key, rows, no_compilation):
    def predictions(key, alpha, scale):
        return je.predict(je.fit_elm(key, *rows, units=UNITS, alpha=alpha, scale=scale)[0], rows[0])

    members = jax.random.split(key, 3), np.float32([1e-2, 0.1, 1]), np.float32([2, 1, 0.5])
    first, *others = zip(*members, strict=True)
    looped = [predictions(*first)]
    with no_compilation():
        looped += [predictions(*member) for member in others]
    assert distance(jax.jit(jax.vmap(predictions))(*members), looped) < 1e-4


def test_a_sweep_over_penalties_reads_the_rows_once(key):
    x = np.zeros((100_000, 3), np.float32)
    basis = je.basis.random(key, x, 64)

    def sweep(alphas):
        return jax.vmap(lambda alpha: je.fit(basis, x, x[:, 0], alpha=alpha)[0].coef)(alphas)

    # Any batched pass would carry the 7 members beside a chunk's thousands of rows.
    program = str(jax.make_jaxpr(sweep)(np.ones(7, np.float32)))
    shapes = [json.loads(shape) for shape in set(re.findall(r"f32(\[\d+(?:,\d+)+\])", program))]
    assert any(7 in shape for shape in shapes)
    assert not [shape for shape in shapes if 7 in shape and max(shape) > 1000]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda k, x, y: je.fit_elm(0, x, y), TypeError, r"jax.random.key\(0\)"),
        (lambda k, x, y: je.fit_elm(k, x, y, units=0), ValueError, "at least 1"),
        (lambda k, x, y: je.fit_elm(k, x, y, units=2.5), TypeError, "integer"),
        (lambda k, x, y: je.fit_elm(k, x, y, activation="swish"), ValueError, "'tanh'"),
        (lambda k, x, y: je.fit_elm(k, x, y, scale=-1), ValueError, "scale"),
        (lambda k, x, y: je.fit_elm(k, x, y[1:], units=UNITS), ValueError, "200 rows"),
        (lambda k, x, y: je.fit_elm(k, x[None], y), ValueError, "Reshape"),
        (lambda k, x, y: je.fit_elm(k, x, y, weights=0 * y), ValueError, "all zero"),
        (lambda k, x, y: je.fit(x, x, y), TypeError, "jaxelm.basis"),
        (lambda k, x, y: je.predict(je.fit_elm(k, x, y, units=UNITS), x), TypeError, "unpack"),
        (lambda k, x, y: je.features(je.basis.linear(x), x[:, :2]), ValueError, "takes 3"),
        (
            lambda k, x, y: je.predict_proba(je.fit_elm(k, x, y, units=UNITS)[0], x),
            ValueError,
            "classes=K",
        ),
    ],
)
def test_misuse_is_refused(key, rows, call, error, message):
    with pytest.raises(error, match=message):
        call(key, *rows)


def test_a_full_network_on_a_million_rows_is_refused():
    x = np.linspace(0, 1, 10**6, dtype=np.float32)
    with pytest.raises(ValueError, match=r"basis\.radial\(key"):
        je.fit(je.basis.radial_at(x, 0.1), x, x)
