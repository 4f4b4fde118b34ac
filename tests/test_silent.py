"""Ways to be wrong without a word, each with the right answer or its flag."""

import warnings

import jax
import numpy as np
import pytest
from sklearn.svm import SVC

import jaxelm as je
from tests.references import distance

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 2))
Y = 2 * X[:, 0] - X[:, 1] + 3 + 0.1 * RNG.normal(size=40)
LINEAR, ALPHAS = je.basis.linear(X), [1e4, 100, 1, 1e-3]
REPEATS = RNG.integers(4, size=40)


@pytest.mark.parametrize(
    "scores",
    [
        lambda y: je.path(LINEAR, X, y, ALPHAS)[1],
        lambda y: je.cross_validate(LINEAR, X, y, ALPHAS),
        lambda y: je.score_prefixes(LINEAR, X, y, alpha=1.0),
    ],
    ids=["path", "folds", "prefixes"],
)
def test_the_best_is_the_same_where_squared_errors_underflow(scores):
    wanted = scores(Y)
    for unit in np.geomspace(1e-30, 1e15, 10):
        found = scores(unit * Y)
        assert found.ok.all() and found.best == wanted.best > 0
        np.testing.assert_allclose(found.score, wanted.score, rtol=1e-3)
    assert not scores(1e25 * Y).ok.any()


WHOLE = np.int64(np.round(100 * X))
FAR = {
    "y": lambda: je.fit(LINEAR, X, Y + 1e9),
    "posterior": lambda: je.fit_posterior(LINEAR, X, Y - 1e7),
    "int32 y": lambda: je.fit(LINEAR, X, np.int32(WHOLE[:, 0] + 2**30)),
    "one of two outputs": lambda: je.fit(LINEAR, X, np.c_[Y, Y + 1e9]),
    "int64 x": lambda: je.basis.linear(WHOLE + 2**60),
    "unscaled basis": lambda: je.fit(je.basis.linear(X, standardize=False), X + 1e9, Y),
    "own function": lambda: je.fit(je.basis.functions(lambda row: row[0]), X + 1e6, Y),
    "ridge": lambda: je.ridge(X + 1e9, Y, 1.0),
    "stream": lambda: je.stream.update(je.stream.init(LINEAR, X, Y), X, Y + 1e9),
    "traced rmse": lambda: jax.jit(lambda found: je.metrics.rmse(found, Y + 1e9))(Y),
}


@pytest.mark.parametrize("name", FAR)
def test_detail_that_float32_cannot_hold_is_warned_of(name):
    with pytest.warns(RuntimeWarning, match="x64"):
        FAR[name]()


def test_detail_that_can_be_kept_is_kept_in_silence():
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert je.metrics.rmse([1e9 + 1, 1e9 - 1], [1e9, 1e9]) == pytest.approx(1)
        assert je.metrics.rmse(2**62 + np.array([3, -3]), np.full(2, 2**62)) == pytest.approx(3)
        for x in X + 1e9, WHOLE + 2**36:
            model, _ = je.fit(je.basis.linear(x), x, Y + 100)
            assert je.metrics.rmse(je.predict(model, x), Y + 100) < 0.12
        je.fit(LINEAR, X, np.full(40, 1e9 + 0.1))


@pytest.mark.parametrize("cells", [["02139", "10_001"], [1.0, b"2"]])
def test_text_among_objects_is_not_taken_for_numbers(cells):
    with pytest.raises(TypeError, match=r"holds text.*data frame"):
        je.basis.linear(np.array(cells, object))


def test_an_interpolant_that_its_sites_do_not_fix_is_flagged():
    t = np.arange(8.0)
    for angle in np.linspace(0.1, 3, 10):
        sites = np.outer(t, [np.cos(angle), np.sin(angle)]) + angle
        assert je.interpolate(sites, np.sin(t))[1].status == je.Status.UNDETERMINED
    assert je.interpolate(np.c_[t, 0 * t], np.sin(t))[1].ok
    assert je.interpolate(t % 3, np.sin(t), degree=4)[1].status == je.Status.UNDETERMINED
    assert je.interpolate(t % 5, np.sin(t), degree=4)[1].ok


@pytest.mark.parametrize("absent", range(3))
def test_a_class_of_no_weight_gets_no_probability(absent):
    labels = np.digitize(Y + RNG.normal(size=40), [2, 4])
    kept, others = labels != absent, np.arange(3) != absent
    model, info = je.fit(LINEAR, X, labels, classes=3, weights=kept, alpha=1.0)
    two, _ = je.fit(LINEAR, X, labels == labels[kept].max(), classes=2, weights=kept, alpha=1.0)
    found = np.asarray(je.predict_proba(model, 3 * X))
    assert info.ok and found[:, absent].max() < 1e-9
    np.testing.assert_allclose(found[:, others], je.predict_proba(two, 3 * X), atol=1e-4)


@pytest.mark.slow
def test_the_gradient_of_a_badly_conditioned_fit_is_within_a_percent():
    x = np.float32(RNG.uniform(-1, 1, size=(3000, 2)))
    y, basis = np.sin(4 * x[:, 0] * x[:, 1]), je.basis.random(jax.random.key(0), x, 100)
    hidden, side = np.float64(je.features(basis, x)), RNG.normal(size=3000)
    left, values, _ = np.linalg.svd(hidden - hidden.mean(axis=0), full_matrices=False)

    @jax.jit
    @jax.grad
    def slope(y, alpha):
        model, info = je.fit(basis, x, y, alpha=alpha, method="sketch")
        return (je.predict(model, x) * side).sum() * info.ok

    for alpha in np.geomspace(1e-6, 1e-2, 10):
        wanted = left @ (values**2 / (values**2 + alpha) * (side @ left)) + side.mean()
        assert distance(slope(y, alpha), wanted) < 1e-2


@pytest.mark.parametrize(
    "fit",
    [
        lambda x, y, w: je.interpolate(x, y, weights=w, smoothing=0.5, kernel="matern52"),
        lambda x, y, w: je.fit_votes(x, y, weights=w),
        lambda x, y, w: je.fit_svm(x, y > 3, weights=w, gamma=0.5),
    ],
    ids=["interpolate", "votes", "svm"],
)
def test_weights_act_as_repeats_in_the_classical_methods(fit):
    far = np.where(REPEATS[:, None] > 0, X, 1e6)
    weighted, info = fit(far, Y, REPEATS)
    repeated, _ = fit(X.repeat(REPEATS, axis=0), Y.repeat(REPEATS), None)
    assert info.ok and distance(je.predict(weighted, X), je.predict(repeated, X)) < 1e-3
    np.testing.assert_allclose(weighted.scale, repeated.scale, rtol=1e-2)


def test_a_weighted_machine_and_weighted_neighbours_match_their_references():
    weights = REPEATS / 2
    machine = je.predict(je.fit_svm(X, Y > 3, weights=weights, gamma=0.5)[0], X)
    wanted = SVC(gamma=0.5, tol=1e-6).fit(X, Y > 3, weights).decision_function(X)
    assert distance(machine[:, 1] - machine[:, 0], wanted) < 1e-3
    gaps = np.where(weights[None] > 0, np.linalg.norm(X[:, None] - X[None], axis=2), np.inf)
    near = gaps.argsort(axis=1)[:, :3]
    model, _ = je.fit_votes(X, Y, k=3, weights=weights, standardize=False)
    assert distance(je.predict(model, X), np.average(Y[near], 1, weights[near])) < 1e-5


@pytest.mark.parametrize("failure", [OSError("the disk went away"), KeyboardInterrupt(), None])
def test_a_stream_that_is_stopped_hands_back_its_state(failure):
    def batches():
        yield X[:25], Y[:25]
        if failure:
            raise failure
        yield X[25:], np.nan * Y[25:]

    with pytest.raises(type(failure) if failure else ValueError) as stopped:
        je.stream.fit(LINEAR, batches(), alpha=1.0)
    rows, state = stopped.value.rows, stopped.value.state
    model, info = je.stream.fit(LINEAR, X[rows:], Y[rows:], alpha=1.0, state=state)
    assert rows == 25 and info.ok
    assert distance(model.coef, je.fit(LINEAR, X, Y, alpha=1.0)[0].coef) < 1e-5


def test_a_raw_key_of_one_word_draws_what_its_typed_form_does():
    with jax.default_prng_impl("philox2x32"):
        raw, typed = (je.basis.random(k(0), X, 4) for k in (jax.random.PRNGKey, jax.random.key))
    np.testing.assert_array_equal(raw.w, typed.w)


def test_a_large_draw_keeps_its_memory_limit():
    def draw(key):
        return je.basis.random(key, X, 10**7)

    memory = jax.jit(draw).lower(jax.random.key(0)).compile().memory_analysis()
    peak = memory.temp_size_in_bytes + memory.output_size_in_bytes
    with pytest.raises(ValueError, match="Drawing 10,000,000 neurons"):
        je.basis.random(jax.random.key(0), X, 10**7, max_bytes=peak - 1)
    with pytest.raises(ValueError, match="Drawing 1,000,000,000 neurons"):
        je.basis.random(jax.random.key(0), X, 10**9)
