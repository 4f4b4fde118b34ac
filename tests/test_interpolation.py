import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import RBFInterpolator
from scipy.stats import qmc
from sklearn.gaussian_process.kernels import Matern
from sklearn.kernel_ridge import KernelRidge

import jaxelm as je

X = qmc.Halton(2, seed=0).random(40)
Y = np.sin(4 * X[:, 0]) * np.cos(3 * X[:, 1])
QUERIES = np.random.default_rng(1).uniform(size=(40, 2))


def scipy_answers(x, y, kernel, width, queries=QUERIES, **options):
    epsilon = 1 / width / (2**0.5 if kernel == "gaussian" else 1)
    return RBFInterpolator(x, y, kernel=kernel, epsilon=epsilon, **options)(queries)


@pytest.mark.parametrize(
    ("kernel", "degree"),
    [
        ("gaussian", None),
        ("inverse_quadratic", 4),
        ("inverse_multiquadric", -1),
        ("multiquadric", -1),
        ("linear", None),
        ("thin_plate_spline", None),
        ("cubic", None),
        ("quintic", None),
    ],
)
def test_scipys_kernels_agree_with_scipy(x64, kernel, degree):
    for smoothing in 0.0, 0.1:
        options = {"degree": degree, "smoothing": smoothing}
        model, info = je.interpolate(X, Y, kernel=kernel, width=0.2, **options)
        assert info.ok
        expected = scipy_answers(X, Y, kernel, 0.2, **options)
        np.testing.assert_allclose(je.predict(model, QUERIES), expected, rtol=0, atol=1e-9)


def test_kernel_ridge_with_several_outputs_and_a_width_per_input():
    y, widths = np.column_stack([Y, 5 + X[:, 0]]), np.array([0.2, 0.5])
    model, info = je.interpolate(X, y, kernel="matern32", width=widths, degree=-1, smoothing=0.01)
    kernel = Matern(widths, nu=1.5)
    reference = KernelRidge(0.01, kernel="precomputed").fit(kernel(X), y)
    assert info.ok
    assert model.coef.dtype == np.float32
    expected = reference.predict(kernel(QUERIES, X))
    np.testing.assert_allclose(je.predict(model, QUERIES), expected, atol=1e-4)


def test_the_callers_kernel_need_not_be_definite(x64):
    model, info = je.interpolate(X, Y, kernel=lambda r: r, width=1.0)
    assert info.ok
    np.testing.assert_allclose(
        je.predict(model, QUERIES), scipy_answers(X, Y, "linear", 1), atol=1e-9
    )


@pytest.mark.parametrize("kernel", ["thin_plate_spline", "gaussian"])
def test_the_defaults_ignore_units_and_origins(kernel):
    plain = je.predict(je.interpolate(X, Y, kernel=kernel)[0], QUERIES)
    assert np.median(np.abs(plain - np.sin(4 * QUERIES[:, 0]) * np.cos(3 * QUERIES[:, 1]))) < 0.05
    scale, shift = np.array([1e-10, 1e3]), np.array([0, 1.7e9])
    model, info = je.interpolate(X * scale + shift, 1e10 * (Y + 3), kernel=kernel)
    assert info.ok
    moved = je.predict(model, QUERIES * scale + shift)
    np.testing.assert_allclose(moved / 1e10 - 3, plain, atol=1e-4)


@pytest.mark.parametrize("stretch", [1, 10], ids=["map coordinates", "different units"])
def test_the_default_metric_is_the_better_of_two(stretch):
    def truth(x):
        return np.sin(3 * x[:, 0] / stretch) * np.cos(3 * x[:, 1])

    x, queries = qmc.Halton(2, seed=0).random(300) * [10, 1], QUERIES * [10, 1]
    metrics = np.ones(2), x.std(axis=0)
    answers = [RBFInterpolator(x / metric, truth(x))(queries / metric) for metric in metrics]
    errors = [np.std(answer - truth(queries)) for answer in answers]
    assert max(errors) > 2 * min(errors) and np.argmin(errors) == (stretch > 1)
    model, info = je.interpolate(x, truth(x))
    assert info.ok
    np.testing.assert_allclose(je.predict(model, queries), answers[np.argmin(errors)], atol=1e-3)


def test_outlying_sites_do_not_decide_the_metric(rng):
    def truth(x):
        return np.exp(-8 * np.square(x / [3, 1] - 0.4).sum(axis=1))

    for _ in range(8):
        x, queries = ((0.5 + 0.2 * rng.normal(size=(rows, 2))) * [3, 1] for rows in (300, 4000))
        metrics = np.ones(2), x.std(axis=0)
        answers = [RBFInterpolator(x / metric, truth(x))(queries / metric) for metric in metrics]
        best = min(np.linalg.norm(answer - truth(queries)) for answer in answers)
        found = je.predict(je.interpolate(x, truth(x))[0], queries)
        assert np.linalg.norm(found - truth(queries)) < 1.5 * best


def test_repeated_rows_are_met_at_their_mean():
    x, y = np.array([0.0, 1, 1, 2]), np.array([0.0, 1, 3, 0])
    model, info = je.interpolate(x, y, width=1.0)
    assert info.ok
    np.testing.assert_allclose(je.predict(model, x), [0, 2, 2, 0], atol=1e-5)
    smoothed, _ = je.interpolate(x, y, width=1.0, smoothing=0.5)
    expected = RBFInterpolator(x[:, None], y, smoothing=0.5)(x[:, None])
    np.testing.assert_allclose(je.predict(smoothed, x), expected, atol=1e-5)


def test_degenerate_rows_do_no_harm():
    on_a_line, constant_input = X[:, [0, 0]], X * [1, 0]
    for x, status in (on_a_line, je.Status.UNDETERMINED), (constant_input, je.Status.OK):
        model, info = je.interpolate(x, X[:, 0] ** 2)
        assert info.status == status
        np.testing.assert_allclose(je.predict(model, x), X[:, 0] ** 2, atol=1e-4)
    for x, y, level in (X, 0 * Y + 0.1, 0.1), (0 * X, Y, Y.mean()), (X[:1], Y[:1], Y[0]):
        model, info = je.interpolate(x, y)
        assert info.ok
        np.testing.assert_allclose(je.predict(model, QUERIES), level, atol=1e-6)


def test_a_sweep_to_very_flat_units_is_right_or_flagged():
    x, between = np.linspace(0, 1, 20), np.linspace(0, 1, 77)
    y, widths = np.sin(6 * x), np.array([0.02, 0.05, 0.08, 0.1, 100, 0, -1, np.nan])
    models, info = jax.vmap(lambda w: je.interpolate(x, y, kernel="gaussian", width=w))(widths)
    answers = jax.vmap(je.predict, (0, None))(models, between)
    for width, answer in zip(widths[:4], answers, strict=False):
        expected = scipy_answers(x[:, None], y, "gaussian", width, between[:, None])
        np.testing.assert_allclose(answer, expected, atol=2e-3)
    assert info.status.tolist() == [0] * 4 + [je.Status.INACCURATE] + [je.Status.BAD_INPUT] * 3
    assert np.isfinite(answers[4]).all()
    assert np.isnan(answers[5:]).all()


def test_close_rows_with_different_targets_are_flagged():
    x = np.concatenate([X[:39], X[:1] + 1e-6])
    assert je.interpolate(x, Y)[1].status == je.Status.INACCURATE


def test_distinct_rows_that_centring_rounds_together_are_flagged():
    x, y = np.array([0, 1e-9, 1, 2]), np.array([0.0, 1, 3, 0])
    assert je.interpolate(x, y, width=1.0)[1].status == je.Status.INACCURATE
    assert je.interpolate(x, y, width=1.0, smoothing=0.5)[1].ok
    assert je.interpolate(x, np.array([0.0, 0, 3, 0]), width=1.0)[1].ok


def test_derivatives_match_finite_differences_of_scipy(x64):
    def ours(width, smoothing, shear):
        x = jnp.asarray(X).at[:, 0].add(shear * X[:, 1] ** 2)
        model, _ = je.interpolate(x, Y, kernel="cubic", width=width, smoothing=smoothing)
        return je.predict(model, QUERIES).sum()

    def scipys(width, smoothing, shear):
        x = X + np.outer(shear * X[:, 1] ** 2, [1, 0])
        return scipy_answers(x, Y, "cubic", width, smoothing=smoothing).sum()

    at = np.array([0.3, 0.1, 0.05])
    expected = [(scipys(*at + step) - scipys(*at - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(jax.jit(jax.grad(ours, (0, 1, 2)))(*at), expected, rtol=1e-5)


def test_the_gradient_in_the_targets_alone_is_scipys_weights(x64):
    def total(y):
        return je.predict(je.interpolate(X, y, width=1.0)[0], QUERIES).sum()

    expected = RBFInterpolator(X, np.eye(len(X)))(QUERIES).sum(axis=0)
    np.testing.assert_allclose(jax.jit(jax.grad(total))(Y), expected, atol=1e-8)


def test_the_gradient_in_the_smoothing_alone_matches_scipys_differences(x64):
    def total(smoothing):
        return je.predict(je.interpolate(X, Y, width=1.0, smoothing=smoothing)[0], QUERIES).sum()

    ahead, behind = (RBFInterpolator(X, Y, smoothing=0.1 + h)(QUERIES).sum() for h in (1e-6, -1e-6))
    np.testing.assert_allclose(jax.jit(jax.grad(total))(0.1), (ahead - behind) / 2e-6, rtol=1e-5)


def test_new_values_compile_nothing(no_compilation):
    je.interpolate(X, Y)
    with no_compilation():
        je.interpolate(QUERIES, 2 * Y, smoothing=0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 0}, "width is 0"),
        ({"width": 1e-50}, "width is 1e-50"),
        ({"width": [1, 2, 3]}, "one per input"),
        ({"smoothing": -1}, "smoothing is -1"),
        ({"degree": -2}, "degree is -2"),
        ({"kernel": "spline"}, "kernel is 'spline'"),
        ({"y": Y * np.nan}, "y has nan in row 0"),
        ({"x": np.zeros((10**6, 4)), "y": np.zeros(10**6)}, "1,000,000 rows.*fit_rbf"),
        ({"neighbors": 3}, "neighbors is 3; expected at least 8"),
        ({"x": X[:, [0, 1, 0, 1]], "neighbors": 20}, "at most three inputs"),
    ],
)
def test_misuse_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        je.interpolate(**{"x": X, "y": Y} | options)
