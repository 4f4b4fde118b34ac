from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

import jaxelm as je
from jaxelm.geometry.kernels import KERNELS

RNG = np.random.default_rng(0)
MEANS = 6 * RNG.normal(size=(6, 4))
BLOBS = (MEANS[np.arange(300) % 6] + RNG.normal(size=(300, 4))).astype(np.float32)


@pytest.mark.parametrize("shape", [(), (6,), (1, 4), (6, 4)])
def test_gaussian_features_follow_the_formula(rng, shape):
    width = rng.uniform(1, 3, shape)
    basis, full = je.basis.radial_at(MEANS, width), width[:, None] if shape == (6,) else width
    expected = np.exp(-np.square((BLOBS[:, None] - MEANS) / full).sum(axis=2) / 2)
    np.testing.assert_allclose(je.features(basis, BLOBS), expected, atol=1e-4)
    np.testing.assert_allclose(basis.centers, MEANS, atol=1e-5)
    np.testing.assert_allclose(basis.widths, np.broadcast_to(full, (6, 4)), rtol=1e-5)


def test_narrow_units_far_from_the_origin_do_not_cancel(rng):
    centers = 1.7e9 + 50 * MEANS
    x = centers[np.arange(300) % 6] + rng.normal(size=(300, 4))
    expected = np.exp(-cdist(x, centers, "sqeuclidean") / 2)
    np.testing.assert_allclose(
        je.features(je.basis.radial_at(centers, 1.0), x), expected, atol=2e-4
    )


def test_a_row_on_a_centre_has_zero_gradient():
    def on_centre(center):
        bases = [je.basis.radial_at(center, 0.7, kernel=kernel) for kernel in KERNELS]
        return je.features(je.basis.concat(*bases), BLOBS[:1, :2])[0]

    np.testing.assert_array_equal(jax.jit(jax.jacrev(on_centre))(BLOBS[:1, :2]), 0)


# Each kernel's second and fourth derivatives at its centre, from its Taylor series, if they exist.
AT_THE_CENTRE = {
    "gaussian": (-1, 3),
    "inverse_quadratic": (-2, 24),
    "inverse_multiquadric": (-1, 9),
    "multiquadric": (-1, 3),
    "cubic": (0,),
    "quintic": (0, 0),
    "matern32": (-3,),
    "matern52": (-5 / 3, 25),
    "wendland": (-20,),
    jnp.cos: (-1, 1),
}


def along(direction, basis, point, orders):
    """The features and their derivatives along a line, up to an order."""

    def higher(f):
        return lambda t: (*f(t), jax.jvp(f, (t,), (1.0,))[1][-1])

    f = lambda t: (je.features(basis, (point + t * direction)[None])[0],)  # noqa: E731
    for _ in range(orders):
        f = higher(f)
    return jax.jit(f)(0.0)


@pytest.mark.parametrize("inputs", [2, 4])
@pytest.mark.slow
def test_every_derivative_that_exists_at_a_centre_is_right(x64, inputs):
    centres, direction = MEANS[:2, :inputs], np.full(inputs, inputs**-0.5)
    basis = je.basis.concat(*(je.basis.radial_at(centres, 2.0, kernel=k) for k in AT_THE_CENTRE))
    derived = np.array(along(2 * direction, basis, centres[0], 4))[1:, ::2].T
    for found, even in zip(derived, AT_THE_CENTRE.values(), strict=True):
        wanted = np.ravel([(0, value) for value in even])
        np.testing.assert_allclose(found[: len(wanted)], wanted, atol=1e-5)


@pytest.mark.parametrize("r", [1e-7, 0.4])
def test_derivatives_beside_a_centre_follow_the_closed_forms(x64, r):
    kernels, s, t = ("matern32", "matern52", "wendland"), 3**0.5 * r, 5**0.5 * r
    basis = je.basis.concat(*(je.basis.radial_at([0.0], 1.0, kernel=k) for k in kernels))
    found = along(np.ones(1), basis, np.array([r]), 4)
    second = (
        3 * (s - 1) / np.e**s,
        5 / 3 * (t * t - t - 1) / np.e**t,
        20 * (1 - r) ** 2 * (4 * r - 1),
    )
    fourth = 9 * (s - 3) / np.e**s, 25 / 3 * (t * t - 5 * t + 3) / np.e**t, 480 * r - 360
    np.testing.assert_allclose([found[2], found[4]], [second, fourth], rtol=1e-6)


def test_normalised_units_have_the_right_curvature_at_a_centre(x64):
    point, kernel = np.zeros(1), {"kernel": "matern52"}
    plain = je.basis.radial_at([0.0, 1.0], 1.0, **kernel)
    (f, df, ddf), normalised = along(1, plain, point, 2), replace(plain, normalize=True)
    share = f / f.sum()
    slope = (df - share * df.sum()) / f.sum()
    wanted = (ddf - 2 * slope * df.sum() - share * ddf.sum()) / f.sum()
    np.testing.assert_allclose(along(1, normalised, point, 2)[2], wanted, rtol=1e-12)


@pytest.mark.parametrize("kernel", ["gaussian", "matern52"])
def test_a_normalised_network_answers_with_the_nearest_unit_far_away(kernel):
    basis = je.basis.radial_at([0.0, 1.0], 0.1, kernel=kernel, normalize=True)
    values = je.features(basis, [-1e3, 0.5, 1e3, 1e30])
    np.testing.assert_allclose(values[:3], [[1, 0], [0.5, 0.5], [0, 1]], atol=1e-6)
    assert values[3].sum() == 1


def test_repeated_centres_share_their_rows():
    x = np.float32([0, 1, 1, 2])
    model, info = je.fit(je.basis.radial_at(x, 0.5), x, np.float32([0, 1, 3, 0]), alpha=0.0)
    assert info.ok
    np.testing.assert_allclose(je.predict(model, x), [0, 2, 2, 0], atol=1e-4)


def test_very_flat_units_are_no_worse_than_the_mean_or_flagged():
    x = np.linspace(0, 1, 20, dtype=np.float32)
    model, info = je.fit(je.basis.radial_at(x, 100.0), x, np.sin(6 * x), alpha=0.0)
    assert (
        not info.ok or je.metrics.rmse(je.predict(model, x), np.sin(6 * x)) <= np.sin(6 * x).std()
    )


def test_units_are_alive_among_many_inputs(key, rng):
    y = np.arange(100) % 2
    x = (2.0 * y[:, None] - 1 + rng.normal(size=(100, 784))).astype(np.float32)
    basis = je.basis.radial(key, x, 10)
    assert (je.features(basis, x).max(axis=1) > 0.1).all()
    model, info = je.fit(basis, x, y, classes=2)
    assert info.ok and (je.predict_label(model, x) == y).all()


def test_many_rows_need_no_large_array(key):
    def fit(x, y):
        model = je.Model(je.basis.radial(key, x, 100), jnp.zeros(100), 0.0)
        return je.train(model, x, y, optimizer=optax.adam(0.1), steps=5)

    x, y = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(200_000, 3), (200_000,)])
    memory = jax.jit(fit).lower(x, y).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 200_000 * 100 * 4 / 2


def test_units_origin_and_rows_of_weight_zero_do_not_matter(key):
    weights = np.float32(np.arange(300) % 7 > 0)
    expected = je.features(je.basis.radial(key, BLOBS, 6, weights=weights), BLOBS)
    moved = (BLOBS + 50) * np.float32([1e-10, 1, 1e3, 1e10])
    spoilt = np.where(weights[:, None] > 0, moved, np.float32(1e30))
    found = je.features(je.basis.radial(key, spoilt, 6, weights=weights), moved)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_sweep_over_keys_and_widths_matches_a_loop(key, no_compilation):
    def features(key, width):
        return je.features(je.basis.radial(key, BLOBS, 6, width=width), BLOBS)

    keys, widths = list(jax.random.split(key, 3)), np.float32([0.01, 2, 0])
    swept = jax.vmap(features)(jnp.stack(keys), widths)
    first = features(keys[0], widths[0])
    with no_compilation():
        second = features(keys[1], widths[1])
    np.testing.assert_allclose(swept[:2], [first, second], atol=1e-5)
    assert np.isnan(swept[2]).all()


@pytest.mark.parametrize(("name", "shape"), [("network", (1, 1)), ("input", (3, 2))])
def test_more_units_than_distinct_rows(key, name, shape):
    basis = je.basis.radial(key, np.float32([[1, 2], [1, 2]]), 3, width_per=name)
    assert basis.parameters()["widths"].shape == shape
    np.testing.assert_array_equal(basis.centers, [[1, 2]] * 3)
    assert (basis.widths > 0).all()


def test_kmeans_takes_scikit_learns_steps(key, rng):
    weights = rng.uniform(size=300).astype(np.float32)
    starts = BLOBS[[0, 6, 1, 7, 2, 3]]
    found = je.basis.kmeans(key, BLOBS, 6, weights=weights, starts=starts)
    expected = KMeans(6, init=starts).fit(BLOBS, sample_weight=weights)
    np.testing.assert_allclose(found.centers, expected.cluster_centers_, atol=1e-4)
    np.testing.assert_array_equal(found.labels, expected.labels_)
    assert found.inertia == pytest.approx(expected.inertia_, rel=1e-5)


def test_kmeans_starts_find_separate_blobs(key):
    inertias = jax.vmap(lambda key: je.basis.kmeans(key, BLOBS, 6).inertia)(
        jax.random.split(key, 100)
    )
    best = KMeans(6, init=MEANS).fit(BLOBS).inertia_
    assert np.isclose(inertias, best, rtol=1e-4).sum() >= 85  # scikit-learn: 93 in 100.


def test_kmeans_on_tall_narrow_rows(key, rng):
    x = rng.uniform(size=(40_000, 3)).astype(np.float32)
    found = je.basis.kmeans(key, x, 27)
    squares = cdist(x, found.centers, "sqeuclidean")
    np.testing.assert_allclose(squares[np.arange(len(x)), found.labels], squares.min(1), atol=1e-6)
    assert found.inertia == pytest.approx(squares.min(axis=1).sum(), rel=1e-5)
    assert found.inertia / len(x) < 1.06 / 36  # A grid of 27 cubes has 1/36.


def test_an_empty_cluster_is_mended(key):
    found = je.basis.kmeans(key, [0, 0, 5, 5], 2, starts=[0, 0])
    np.testing.assert_allclose(np.sort(found.centers[:, 0]), [0, 5], atol=1e-6)


def test_a_start_whose_distance_overflows_is_an_empty_cluster(key):
    found = je.basis.kmeans(key, np.float32([0, 0, 5, 5, 9]), 3, starts=np.float32([0, 5, 1e25]))
    np.testing.assert_allclose(np.sort(found.centers[:, 0]), [0, 5, 9], atol=1e-5)


def test_kmeans_answers_traced_bad_input_with_nan(key):
    found = jax.jit(lambda x: je.basis.kmeans(key, x, 2))(np.float32([0, 1, np.nan, 3]))
    assert np.isnan(found.centers).all() and (found.labels == -1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda key: je.basis.radial_at(MEANS, 0.0), "width is 0.0; expected a positive"),
        (lambda key: je.basis.radial_at(MEANS, np.ones(4)), "width has shape"),
        (lambda key: je.basis.radial_at(MEANS, 1, kernel="gauss"), "kernel is 'gauss'"),
        (lambda key: je.basis.radial_at(MEANS, 1, normalize="no"), "normalize is 'no'"),
        (lambda key: je.basis.radial(key, BLOBS, 3, width=-1), "width is -1"),
        (lambda key: je.basis.radial(key, BLOBS, 0), "units is 0"),
        (lambda key: je.basis.radial(0, BLOBS, 3), "key is a int"),
        (lambda key: je.basis.kmeans(key, BLOBS, 3, starts=MEANS), "starts has shape"),
    ],
)
def test_misuse_is_refused(key, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(key)


def test_the_thin_plate_kernel_is_exact_in_float64(x64):
    q = np.logspace(-100, 100, 999)
    values, slopes = jax.vmap(jax.value_and_grad(KERNELS["thin_plate_spline"].value))(q)
    np.testing.assert_allclose(values / q, np.log(q) / 2, rtol=1e-15, atol=3e-16)
    np.testing.assert_allclose(slopes, (np.log(q) + 1) / 2, rtol=1e-14)


def test_rows_of_one_input_go_to_their_nearest_centre(key):
    found = je.basis.kmeans(key, [0.0, 1.0, 2.0, 10.0, 11.0], 2)
    np.testing.assert_allclose(
        np.asarray(found.centers)[found.labels, 0], [1, 1, 1, 10.5, 10.5], 1e-5
    )
