"""The same bad and degenerate inputs, through every kind of fit."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxelm as je

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(12, 2)).astype(np.float32)
Y, LABELS = np.sin(X[:, 0]) + X[:, 1], (X[:, 0] > 0).astype(np.int32)


def on_inputs(fit, **fixed):
    return lambda x, y, **options: fit(je.basis.linear(x), x, y, **fixed, **options)


def path(basis, x, y, **options):
    return jax.tree.map(lambda leaf: leaf[0], je.path(basis, x, y, [0.1], **options))


def train(basis, x, y, classes=None, **options):
    shape = (classes,) if classes else ()
    start = je.Model(
        basis, np.zeros((2, *shape), "f"), np.zeros(shape, "f"), np.float32(1), classes
    )
    return je.train(start, x, y, optimizer=optax.adam, learning_rate=0.1, steps=300, **options)


FITS = {
    "fit": on_inputs(je.fit, alpha=0.1),
    "path": on_inputs(path),
    "stream": on_inputs(je.stream.fit, alpha=0.1),
    "train": on_inputs(train),
    "elm": lambda x, y, **options: je.fit_elm(KEY, x, y, units=4, **options),
    "rbf": lambda x, y, **options: je.fit_rbf(KEY, x, y, units=4, steps=20, **options),
    "rule": lambda x, y, **options: je.fit_rule(KEY, x, y, units=2, steps=20, alpha=0.1, **options),
    "votes": je.fit_votes,
    "interpolate": je.interpolate,
    "softmax": on_inputs(je.fit_softmax),
    "svm": lambda x, y, classes: je.fit_svm(x, y, gamma=1.0),
}
REGRESSORS = [name for name in FITS if name not in ("softmax", "svm")]
CLASSIFIERS = [name for name in FITS if name != "interpolate"]
UNWEIGHTED = ("votes", "interpolate", "svm")


def spoil(array, value):
    array = array.astype(type(value))
    array[3] = value
    return array


@pytest.mark.parametrize("name", FITS)
def test_bad_rows_are_named(name):
    y, options = (Y, {}) if name in REGRESSORS else (LABELS, {"classes": 2})
    cases = [
        ({"x": spoil(X, np.inf)}, "x has inf in row 3"),
        ({"y": spoil(y, np.nan)}, "y has nan in row 3"),
        ({"x": X[:0], "y": y[:0]}, "at least one row"),
        ({"y": y[1:]}, "12"),
        ({"x": X * np.array([1, 1e-50])}, "x reaches only .* in column 1"),
    ]
    if name in CLASSIFIERS:
        cases += [({"y": spoil(LABELS, bad), "classes": 2}, f"y has {bad} in") for bad in (2, -1)]
    if name not in UNWEIGHTED:
        cases += [({"weights": spoil(np.ones(12), -1.0)}, "weights has -1.0 in row 3")]
    # A stream takes any one chunk that is tiny or weightless.
    if name not in (*UNWEIGHTED, "stream"):
        cases += [({"weights": np.zeros(12)}, "all zero")]
    if name in REGRESSORS and name != "stream":
        cases += [({"y": np.float64(Y) * 1e-50}, "y reaches only")]
    for change, message in cases:
        with pytest.raises(ValueError, match=message):
            FITS[name](**{"x": X, "y": y} | options | change)


@pytest.mark.parametrize("name", FITS)
def test_half_precision_becomes_float32_even_with_x64_on(name, x64):
    def answers(x):
        if name not in CLASSIFIERS:
            return je.predict(model := FITS[name](x, x[:, 0])[0], x), model
        return je.predict_proba(model := FITS[name](x, LABELS, classes=2)[0], x), model

    leaves = jax.tree.leaves(jax.eval_shape(answers, X.astype(jnp.bfloat16)))
    assert {leaf.dtype.name for leaf in leaves} == {"float32"}


@pytest.mark.parametrize("name", ["path", "stream", "rule", "votes"])
@pytest.mark.slow
def test_one_row_is_predicted_everywhere(name):
    model, info = FITS[name](X[:1], Y[:1])
    assert info.ok == (name != "path")  # Leaving the one row out leaves no score.
    np.testing.assert_allclose(je.predict(model, X), Y[0], atol=1e-6)


@pytest.mark.parametrize("name", ["stream", "train", "rule", "votes", "softmax"])
@pytest.mark.slow
def test_one_class_and_a_class_with_no_rows(name):
    for labels in 0 * LABELS + 1, LABELS:
        model, info = FITS[name](X, labels, classes=3)
        assert info.ok and je.predict_proba(model, X)[:, 2].max() < 0.2
        np.testing.assert_array_equal(je.predict_label(model, X), labels)


@pytest.mark.parametrize("fit", [je.fit_elm, je.fit_rbf, je.fit_rule])
def test_too_many_units_are_refused_before_they_are_made(fit):
    with pytest.raises(ValueError, match="max_bytes"):
        fit(KEY, X, Y, units=10**10)


def test_clustering_that_could_not_be_fitted_is_refused():
    with pytest.raises(ValueError, match="1,000,000 radial units"):
        je.basis.radial(KEY, np.zeros(10**6, np.float32), 10**6)


def test_unusual_types():
    expected = je.features(je.basis.linear(X), X)
    np.testing.assert_array_equal(je.features(je.basis.linear(X), X.astype(">f4")), expected)
    np.testing.assert_array_equal(je.weigh_classes(jnp.uint8([0, 100]), 300), 1)
    with pytest.raises(TypeError, match=r"x has dtype key.*expected real numbers"):
        je.basis.linear(KEY)
    for build in je.basis.linear, lambda x, **given: je.basis.polynomial(x, 2, **given):
        with pytest.raises(TypeError, match="standardize is 'no'"):
            build(X, standardize="no")


def test_a_buffer_may_be_reused_as_soon_as_a_call_returns(rng):
    # JAX reads an array that starts on a cache line in place, whenever it gets to the work.
    memory = np.empty(2 * 50_000 + 16, np.float32)
    x = memory[-memory.ctypes.data % 64 // 4 :][:100_000].reshape(-1, 2)
    x[:] = rng.normal(size=x.shape)
    model = je.Model(je.basis.random(KEY, X, 64), np.ones(64, "f"), np.float32(0))
    expected = np.asarray(je.predict(model, x.copy()))
    found = je.predict(model, x)
    x[:] = np.nan
    np.testing.assert_array_equal(found, expected)


@pytest.mark.slow
def test_a_sweep_whose_triangular_solves_could_run_side_by_side_ends(key, rng):
    x, keys = np.float32(rng.normal(size=(1000, 8))), jax.random.split(key, 100)

    def fit(key):
        return je.fit_elm(key, x, x[:, 0] ** 2, units=64, alpha=1.0, method="cholesky")

    sweep = jax.jit(jax.vmap(fit))
    models, infos = [jax.block_until_ready(sweep(keys)) for _ in range(10)][-1]
    assert infos.ok.all()
    np.testing.assert_allclose(models.coef[77], fit(keys[77])[0].coef, atol=5e-3)
