"""The evidence, the penalty that it chooses, and the penalty of rows in groups."""

import jax
import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.stats import multivariate_normal

import jaxelm as je
from benchmarks import penalty as benchmark
from tests import references

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = np.float32(RNG.normal(size=(60, 3)))
Y = np.float32(np.c_[np.sin(X[:, 0]), 100 * X[:, 1]] + [[0.1, 30]] * RNG.normal(size=(60, 2)))
WEIGHTS = np.float32(np.r_[0, RNG.uniform(0.5, 2, 59)])
BASIS = je.basis.random(KEY, X, 20)
H = np.float64(je.features(BASIS, X))


def test_the_reference_is_the_gaussian_density_of_the_centred_targets():
    contrasts = np.linalg.svd(np.ones((1, 60)))[2][1:]
    covariance = 0.04 * (np.eye(59) + contrasts @ H @ H.T @ contrasts.T / 0.5)
    wanted = multivariate_normal(cov=covariance).logpdf(contrasts @ Y[:, 0])
    assert references.evidence(H, Y[:, 0], 0.5, noise=0.2) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("rows", "method"), [(60, "auto"), (60, "sketch"), (60, "cholesky"), (60, "svd"), (12, "auto")]
)
def test_the_evidence_is_the_same_on_every_route(rows, method):
    info = je.fit(BASIS, X[:rows], Y[:rows], alpha=0.5, weights=WEIGHTS[:rows], method=method)[1]
    wanted = references.evidence(H[:rows], Y[:rows], 0.5, WEIGHTS[:rows])
    assert info.evidence == pytest.approx(wanted, abs=0.02)


def test_streams_paths_and_posteriors_report_the_evidence():
    wanted = references.evidence(H, Y, 0.5, WEIGHTS)
    streamed = je.stream.fit(BASIS, X, Y, alpha=0.5, weights=WEIGHTS)[1].evidence
    on_path = je.path(BASIS, X, Y, [0.5, 0.0], weights=WEIGHTS)[1].evidence
    np.testing.assert_allclose([streamed, on_path[0]], wanted, atol=0.01)
    assert on_path[1] == -np.inf
    info = je.fit_posterior(BASIS, X, Y, alpha=0.5, noise=[0.2, 40], weights=WEIGHTS)[1]
    assert info.evidence == pytest.approx(references.evidence(H, Y, 0.5, WEIGHTS, noise=[0.2, 40]))


def test_each_output_and_each_column_may_have_its_own_penalty():
    factors, alphas = np.float32(np.arange(20) % 3), [0.5, 7.0]
    info = je.ridge(H, Y, alphas, penalty_weights=factors)[1]
    each = (
        references.evidence(H, y, a, None, factors, False) for y, a in zip(Y.T, alphas, strict=True)
    )
    assert info.evidence == pytest.approx(sum(each), abs=0.01)


def test_whole_weights_have_the_evidence_of_repeated_rows():
    repeats = np.arange(60) % 3
    wanted = references.evidence(H.repeat(repeats, 0), Y.repeat(repeats, 0), 0.5)
    assert je.fit(BASIS, X, Y, alpha=0.5, weights=repeats)[1].evidence == pytest.approx(wanted)


ROUTES = {
    "fit": lambda b, x, y, a, w: je.fit(b, x, y, alpha=a, weights=w)[1].evidence,
    "path": lambda b, x, y, a, w: je.path(b, x, y, a[None], weights=w)[1].evidence[0],
    "stream": lambda b, x, y, a, w: (
        je.stream.solve(je.stream.update(je.stream.init(b, x, y), x, y, weights=w), alpha=a)[
            1
        ].evidence
    ),
}


def moved(numbers, rows):
    """The basis, rows, penalty and weights, as functions of four numbers."""
    scale, alpha, bend, power = (numbers[i] for i in range(4))
    w, b = (scale * np.asarray(part) for part in (BASIS.w, BASIS.b))
    x, weights = X[1 : 1 + rows], WEIGHTS[1 : 1 + rows] ** power
    return w, b, x, Y[1 : 1 + rows] + bend * x[:, 1:] ** 2, alpha, weights


def reference_at(numbers, rows):
    w, b, x, *rest = moved(np.float64(numbers), rows)
    return references.evidence(np.tanh(x @ w + b), *rest)


def evidence_at(numbers, rows, route="fit"):
    w, b, *rest = moved(numbers, rows)
    return ROUTES[route](je.basis.neurons(w, b, activation="tanh"), *rest)


START = np.float32([1, 0.5, 0.1, 1])


@pytest.mark.parametrize(
    ("rows", "route"),
    [
        (59, "fit"),
        (12, "fit"),
        *(pytest.param(59, r, marks=pytest.mark.slow) for r in ("path", "stream")),
    ],
)
def test_the_evidence_has_its_gradient(rows, route):
    found = jax.jit(jax.grad(lambda numbers: evidence_at(numbers, rows, route)))(START)
    wanted = references.slopes(lambda numbers: reference_at(numbers, rows), START)
    np.testing.assert_allclose(found, wanted, rtol=2e-3, atol=2e-3)


@pytest.mark.slow
def test_the_second_derivative_is_right_or_nan():
    def curvature(rows):
        return jax.jit(jax.hessian(lambda scale: evidence_at([scale, *START[1:]], rows)))(1.0)

    low, middle, high = (reference_at([scale, *START[1:]], 59) for scale in (0.999, 1, 1.001))
    assert curvature(59) == pytest.approx((low - 2 * middle + high) / 1e-6, rel=1e-2)
    assert np.isnan(curvature(12))


@pytest.mark.parametrize("rows", [60, 12])
def test_the_chosen_penalty_is_a_little_below_the_likeliest(rows):
    alphas = np.logspace(-4, 4, 81)
    evidences = [references.evidence(H[:rows], Y[:rows], alpha) for alpha in alphas]
    info = je.fit(BASIS, X[:rows], Y[:rows], weights=np.ones(rows))[1]
    assert info.alpha < 1.2 * alphas[np.argmax(evidences)]
    assert info.evidence > max(evidences) - 2


@pytest.mark.slow
def test_rows_of_high_leverage_do_not_fool_the_choice(data_folder):
    assert max(benchmark.on_table("airfoil", seeds=2)) < 1.25


@pytest.mark.parametrize("curve", [np.abs, lambda x: np.sin(6 * x)])
def test_a_noise_free_curve_is_fitted_closely(curve):
    x, new = np.linspace(-1, 1, 60, dtype=np.float32), np.linspace(-1, 1, 301, dtype=np.float32)
    model, info = je.fit_elm(KEY, x, curve(x), units=100)
    h, h_new = (np.float64(je.features(model.basis, rows)) for rows in (x, new))
    fits = (references.ridge(h, curve(x), a, intercept=True) for a in np.logspace(-8, 0, 17))
    best = min(references.distance(h_new @ coef + level, curve(new)) for coef, level in fits)
    assert info.ok and references.distance(je.predict(model, new), curve(new)) < 1.5 * best + 1e-4


@pytest.mark.parametrize("trend", [0, 3])
def test_a_valley_of_the_evidence_is_found_between_the_points_of_the_scan(trend):
    x = np.linspace(0, 1, 120, dtype=np.float32)
    y = np.sin(20 * np.pi * x) + trend * x
    for seed in range(4):
        model, info = je.fit_elm(jax.random.key(seed), x, y)
        assert info.ok and references.distance(je.predict(model, x), y) < 0.2


def drifting(rng, rows):
    """Inputs and noise that both change slowly from row to row."""
    x, noise = (
        lfilter([(1 - memory**2) ** 0.5], [1, -memory], rng.normal(size=(rows, width)), axis=0)
        for memory, width in ((0.98, 5), (0.95, 1))
    )
    truth = np.sin(x[:, 0]) + x[:, 1]
    return np.float32(x), np.float32(truth + 0.5 * noise[:, 0]), truth


def test_blocks_of_time_choose_the_penalty_for_rows_that_drift(rng):
    (x, y, _), (new, _, truth) = drifting(rng, 1000), drifting(rng, 4000)
    blocks, alphas = np.arange(1000) // 100, np.logspace(-3, 4, 29)
    (grouped, info), (blind, _) = (
        je.fit_elm(KEY, x, y, units=100, groups=g) for g in (blocks, None)
    )
    errors = [np.std(je.predict(model, new) - truth) for model in (grouped, blind)]
    assert info.ok and errors[0] < 0.8 * errors[1]

    h, folds = np.float64(je.features(grouped.basis, x)), blocks % 5

    def held_out(alpha):
        fits = [references.ridge(h, y, alpha, folds != fold, intercept=True) for fold in range(5)]
        return sum(np.sum((h @ c + b - y)[folds == fold] ** 2) for fold, (c, b) in enumerate(fits))

    assert held_out(info.alpha) < 1.01 * min(map(held_out, alphas))


PAIRS = np.arange(60) // 2


def test_groups_keep_a_noise_free_fit_exact_and_yield_to_a_given_penalty():
    y = np.float32(H @ np.linspace(-1, 1, 40).reshape(20, 2))
    model, info = je.fit(BASIS, X, y, groups=PAIRS.astype(str))
    assert info.ok and references.distance(je.predict(model, X), y) < 1e-3
    assert je.fit(BASIS, X, y, groups=PAIRS, alpha=0.5)[1].alpha == 0.5


def test_the_units_of_an_output_do_not_move_the_choice_by_groups():
    alphas = [je.fit(BASIS, X, Y * np.float32([[1, s]]), groups=PAIRS)[1].alpha for s in (1, 1e-5)]
    assert alphas[0] == alphas[1]


@pytest.mark.slow
def test_groups_under_transforms():
    def fitted(y, weights):
        model, info = je.fit(BASIS, X, y, weights=weights, groups=PAIRS)
        return model.coef.sum(), info

    weights = np.stack([WEIGHTS, np.float32(PAIRS == 3)])
    slopes, info = jax.jit(jax.vmap(jax.grad(fitted, has_aux=True), (None, 0)))(Y, weights)
    assert info.status.tolist() == [je.Status.OK, je.Status.BAD_INPUT]
    assert info.alpha[0] == pytest.approx(float(fitted(Y, WEIGHTS)[1].alpha), rel=1e-4)
    smoother = references.ridge(H, np.eye(60), info.alpha[0], WEIGHTS, intercept=True)[0]
    assert references.distance(slopes[0, :, 0], smoother.sum(axis=0)) < 1e-3


@pytest.mark.parametrize(("groups", "message"), [(PAIRS * 0, "two or more"), (PAIRS[1:], "shape")])
def test_bad_groups_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        je.fit(BASIS, X, Y, groups=groups)
