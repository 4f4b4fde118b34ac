"""`interpolate` by patches. Most tests share one shape, and so one compiled program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import RBFInterpolator

import jaxelm as je
from jaxelm.models.interpolation import fitting
from jaxelm.models.interpolation.cells import partition, weigh_patches
from jaxelm.models.interpolation.patches import Patches

ROWS, NEIGHBORS = 900, 40
RNG = np.random.default_rng(0)
X, QUERIES = RNG.uniform(size=(2, ROWS, 2))


def truth(x):
    return np.sin(4 * x[:, 0]) * np.cos(3 * x[:, -1])


def rmse(values, queries):
    return np.sqrt(np.mean((values - truth(queries)) ** 2))


def fit(x, y, **options):
    model, info = je.interpolate(x, y, **{"neighbors": NEIGHBORS, "width": 1.0} | options)
    assert info.ok and isinstance(model.basis, Patches)
    return model


def arrange(name):
    rng = np.random.default_rng(1)
    x = rng.uniform(size=(2 * ROWS, 2))
    lines = np.c_[x[:ROWS, 0], np.arange(ROWS) % 4 / 3]
    return {
        "uniform": x[:ROWS],
        "hole": x[np.linalg.norm(x - 0.5, axis=1) > 0.3][:ROWS],
        "clusters": np.r_[x[:300], 0.3 + 1e-3 * x[300:600], 0.7 + 0.05 * x[600:900]],
        "lines": lines,
        "slanted lines": (lines - 0.5) @ np.array([[1.2, 0.9], [-0.9, 1.2]]) + 0.5,
        "grid": np.mgrid[:30, :30].reshape(2, -1).T / 29,
    }[name]


@pytest.mark.parametrize("name", ["uniform", "hole", "clusters", "lines", "slanted lines", "grid"])
def test_each_site_is_in_every_patch_that_weighs_on_it_and_no_patch_is_flat(name):
    x = arrange(name)
    cells, sites, loose = partition(x, np.ones(2), NEIGHBORS, 1e-7)
    patches, weights = jax.vmap(weigh_patches, (None, 0))(jax.device_put(cells), x)
    is_member = (sites[patches] == np.arange(ROWS)[:, None, None]) & ~loose[patches]
    assert (weights.sum(axis=1) > 0).all() and is_member.any(axis=2)[weights > 0].all()
    assert np.linalg.cond(x[sites] - x[sites].mean(axis=1, keepdims=True)).max() < 1e3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scipys_neighbors", "factor"),
    # SciPy's local form fails on lines, so there the reference is its dense one.
    [("hole", NEIGHBORS, 1.2), ("clusters", NEIGHBORS, 1.2), ("slanted lines", None, 4)],
)
def test_awkward_sites_in_float32_map_coordinates(name, scipys_neighbors, factor):
    x = arrange(name)
    model = fit(5e6 + 1e3 * x, truth(x))
    assert model.coef.dtype == np.float32
    np.testing.assert_allclose(je.predict(model, 5e6 + 1e3 * x), truth(x), atol=1e-4)
    scipys = rmse(RBFInterpolator(x, truth(x), scipys_neighbors)(QUERIES), QUERIES)
    assert rmse(je.predict(model, 5e6 + 1e3 * QUERIES), QUERIES) < factor * scipys
    assert np.abs(je.predict(model, 5e6 + 3e3 * (QUERIES - 1 / 3))).max() < 10


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [1, 3])
def test_many_rows_go_local_and_are_as_accurate_as_scipys_neighbours(inputs, monkeypatch):
    monkeypatch.setattr(fitting, "_MOST_DENSE_ROWS", ROWS - 1)
    rows = np.random.default_rng(2).uniform(size=(2, ROWS, inputs))
    with jax.enable_x64():
        model = fit(rows[0], truth(rows[0]), neighbors=None)
        at_sites, between = (np.asarray(je.predict(model, x)) for x in rows)
    np.testing.assert_allclose(at_sites, truth(rows[0]), atol=1e-9)
    scipys = RBFInterpolator(rows[0], truth(rows[0]), neighbors=50)(rows[1])
    assert rmse(between, rows[1]) < 1.2 * rmse(scipys, rows[1])


@pytest.mark.slow
def test_the_value_and_the_gradient_are_continuous_through_a_hole_and_beyond_the_sites(x64):
    x = arrange("hole")
    model = fit(x, np.random.default_rng(3).normal(size=ROWS))
    t = np.linspace(-1, 2, 20_000)

    def along(t):
        return je.as_function(model)(jnp.stack([t, 0.2 + 0.6 * t]))

    values, slopes = map(np.asarray, jax.jit(jax.vmap(jax.value_and_grad(along)))(t))
    by_trapezoids = (slopes[1:] + slopes[:-1]) / 2 * np.diff(t)
    np.testing.assert_allclose(np.diff(values), by_trapezoids, atol=1e-3)
    # Across a jump, the largest step would stay the same on a finer grid.
    assert np.abs(np.diff(slopes)).max() < 0.5 * np.abs(np.diff(slopes[::4])).max()


def test_a_plane_is_reproduced_everywhere(x64):
    x, far = arrange("hole"), 100 * (QUERIES - 0.5) ** 3
    np.testing.assert_allclose(je.predict(fit(x, x @ [2, -1]), far), far @ [2, -1], atol=1e-7)


@pytest.mark.slow
def test_repeats_weights_smoothing_and_several_outputs_follow_the_dense_system(x64):
    # One site is repeated more often than a patch has room for, and a region has no weight.
    x = np.r_[X[:800], X[:1].repeat(100, axis=0)]
    y = np.c_[truth(x), x[:, 0] ** 2] + 0.05 * np.random.default_rng(4).normal(size=(ROWS, 2))
    weights = np.where(np.linalg.norm(x - 0.2, axis=1) < 0.15, 0, 1.0 + np.arange(ROWS) % 3)
    kept = weights > 0
    model = fit(x, np.where(kept[:, None], y, 1e6), weights=weights, smoothing=1e-3)
    dense = RBFInterpolator(x[kept], y[kept], smoothing=1e-3 / weights[kept])(x)
    exact = fit(x, y, weights=weights)
    assert np.abs(je.predict(model, x) - dense)[kept].max() < 0.01
    assert np.abs(je.predict(exact, x) - dense)[kept].max() > 0.05
    mean = np.average(y[(same := (x == x[0]).all(axis=1))], axis=0, weights=weights[same])
    np.testing.assert_allclose(je.predict(exact, x)[0], mean, atol=1e-9)


@pytest.mark.slow
def test_a_traced_fit_chooses_the_plain_ones_metric_and_is_linear_in_y(x64):
    x, queries = X * [10, 1], QUERIES * [10, 1]

    def total(y):
        return je.predict(je.interpolate(x, y, neighbors=NEIGHBORS)[0], queries).sum()

    value, slopes = jax.jit(jax.value_and_grad(total))(truth(x))
    model = fit(x, truth(x), width=None)
    np.testing.assert_allclose([value, slopes @ truth(x)], je.predict(model, queries).sum())
    np.testing.assert_allclose(slopes @ x, queries.sum(axis=0))
    scipys = RBFInterpolator(x, truth(x), neighbors=NEIGHBORS)(queries)
    assert rmse(je.predict(model, queries), queries) < 1.5 * rmse(scipys, queries)


def test_one_bad_patch_flags_the_fit(x64):
    x, y = arrange("hole"), truth(arrange("hole"))
    x[1] = x[0] + 1e-13
    _, info = je.interpolate(x, y, width=1.0, neighbors=NEIGHBORS)
    assert info.status == je.Status.INACCURATE


def test_sites_closer_than_rounding_end_the_halving():
    x = np.r_[X, 1e-30 * X]
    cells, *_ = partition(x - 0.5, np.ones(2), NEIGHBORS, 1e-7)
    assert len(cells.reaches) < 50


def test_traced_sites_are_refused():
    with pytest.raises(ValueError, match="not traced"):
        jax.jit(lambda x: je.interpolate(x, truth(X), neighbors=NEIGHBORS))(X)


def test_a_saved_model_predicts_the_same_and_has_float_leaves(x64, tmp_path):
    model = fit(x := arrange("hole"), truth(x))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {"float64"}
    je.save(tmp_path / "surface", model)
    loaded = je.load(tmp_path / "surface")
    np.testing.assert_array_equal(je.predict(loaded, QUERIES), je.predict(model, QUERIES))
