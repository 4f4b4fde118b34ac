import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import RidgeCV
from sklearn.utils.class_weight import compute_class_weight

import jaxelm as je

ALPHAS = np.array([0, 1e-6, 0.1, 10], np.float32)
TALL, WIDE = (30, 6), (12, 20)


def ridge(h, y, w, alpha, intercept=True):
    h, y, w = (np.asarray(part, float) for part in (h, y, w))
    mean, level = (np.average(part, 0, w) * intercept for part in (h, y))
    matrix = np.vstack([np.sqrt(w)[:, None] * (h - mean), np.sqrt(alpha) * np.eye(h.shape[1])])
    side = np.vstack([np.sqrt(w)[:, None] * (y - level), np.zeros((h.shape[1], y.shape[1]))])
    coef = np.linalg.lstsq(matrix, side, rcond=1e-12)[0]
    return coef, level - mean @ coef


def refitted(h, y, w, alpha, intercept=True):
    """The leave-one-out error, by one fit for each row."""
    fits = (ridge(h, y, w * keep, alpha, intercept) for keep in 1 - np.eye(len(w)))
    errors = [y[i] - h[i] @ coef - level for i, (coef, level) in enumerate(fits)]
    return np.average(np.square(errors), 0, w).mean()


def sample(rng, shape, dtype=np.float32):
    h = rng.normal(size=shape) + 1
    y = h[:, :2] + rng.normal(size=(len(h), 2))
    w = np.r_[0, rng.uniform(0.5, 2, len(h) - 1)]
    return h.astype(dtype), y.astype(dtype), w.astype(dtype)


def raw_path(h, y, w, alphas=ALPHAS, **options):
    return je.path(je.basis.linear(h, standardize=False), h, y, alphas, weights=w, **options)


@pytest.mark.parametrize(("shape", "intercept"), [(TALL, True), (WIDE, True), (WIDE, False)])
def test_models_and_errors_equal_refits(rng, shape, intercept):
    h, y, w = sample(rng, shape)
    models, info = raw_path(h, y, w, intercept=intercept)
    assert info.ok.all()
    assert info.loo.dtype == models.coef.dtype == np.float32
    expected = [refitted(h, y, w, alpha, intercept) for alpha in ALPHAS]
    np.testing.assert_allclose(info.loo, expected, rtol=1e-4)
    # The smallest penalties of a wide problem tie to within rounding.
    assert expected[info.best] <= (1 + 1e-4) * min(expected) < max(expected)
    for index, alpha in enumerate(ALPHAS):
        coef, level = ridge(h, y, w, alpha, intercept)
        np.testing.assert_allclose(models.coef[index], coef, atol=2e-5)
        np.testing.assert_allclose(models.intercept[index], level, atol=5e-5)


def test_repeated_and_constant_columns_give_the_least_norm(rng):
    h, y, w = sample(rng, TALL)
    h[:, 1], h[:, 2] = h[:, 0], 3
    models, info = raw_path(h, y, w)
    assert info.ok[0]
    np.testing.assert_allclose(models.coef[0], ridge(h, y, w, 0)[0], atol=1e-5)
    np.testing.assert_allclose(info.loo[0], refitted(h, y, w, 0), rtol=1e-4)


@pytest.mark.parametrize("unit", [1e-10, 1e10])
def test_units_do_not_matter(rng, unit):
    h, y, w = sample(rng, TALL)
    _, info = raw_path(h * unit, y * unit, w, ALPHAS * unit**2)
    assert info.ok.all()
    np.testing.assert_allclose(info.loo / unit**2, raw_path(h, y, w)[1].loo, rtol=1e-4)


def test_a_row_of_weight_zero_and_a_constant_target_do_no_harm(rng, no_compilation):
    h, y, w = sample(rng, TALL)
    expected = raw_path(h, y, w)[1].loo
    h[0], y[0] = 1e30, -1e30
    with no_compilation():
        infos = raw_path(h, y, w)[1], raw_path(h, 0 * y + 7, w, 2 * ALPHAS)[1]
    assert infos[0].ok.all()
    assert infos[1].ok.all()
    np.testing.assert_allclose(infos[0].loo, expected, rtol=1e-5)
    np.testing.assert_allclose(infos[1].loo, 0, atol=1e-10)


@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_hard_problems_are_right_or_flagged(rng, shape):
    flags = []
    for case in range(24):
        h, y, w = sample(rng, shape)
        if case % 3 == 0:
            h[1] *= 10 ** rng.uniform(1, 4)
        elif case % 3 == 1:
            h[:, 0] = np.eye(len(h))[1]
        else:
            h = np.tanh(h[:, :2] @ h[:2] / 10)
        info = raw_path(h, y, w)[1]
        flags.append(~info.ok)
        expected = np.array([refitted(h, y, w, alpha) for alpha in ALPHAS])
        np.testing.assert_allclose(info.loo[info.ok], expected[info.ok], rtol=1e-2)
    assert np.any(flags)
    # Only the outlying row is beyond float32 at an ordinary penalty.
    assert not np.reshape(flags, (-1, 3, len(ALPHAS)))[:, 1:, 2:].any()


@pytest.mark.slow
def test_a_large_path_agrees_with_ridgecv_in_float32(rng, key):
    x = rng.normal(size=(17_000, 3)).astype(np.float32)
    y = np.sin(x.prod(axis=1)) + 0.3 * rng.standard_normal(len(x), np.float32)
    basis, alphas = je.basis.random(key, x, 128), np.logspace(-6, 3, 4)
    models, info = je.path(basis, x, y, alphas)
    h = np.asarray(je.features(basis, x), float)
    peer = RidgeCV(alphas, gcv_mode="svd", store_cv_results=True).fit(h, y)
    assert info.ok.all()
    np.testing.assert_allclose(info.loo, peer.cv_results_.mean(axis=0), rtol=1e-3)
    coef, level = ridge(h, y[:, None], np.ones(len(y)), alphas[0])
    change = h @ (coef[:, 0] - models.coef[0]) + level - float(models.intercept[0])
    assert np.sqrt(np.mean(change**2)) < 1e-3 * y.std()


def test_a_tiny_penalty_finds_the_true_slopes(rng, x64):
    x, slopes = rng.normal(size=(20, 5)), rng.normal(size=5)
    models, info = raw_path(x, x @ slopes, None, [1e-15, 1e-14])
    assert info.ok.all()
    np.testing.assert_allclose(models.coef, [slopes, slopes], rtol=1e-12)
    assert (info.loo < 1e-25).all()


def test_labels_are_left_out_as_zeros_and_ones():
    x = np.array([0.0, 0, 1, 1])
    models, info = raw_path(x, [0, 1, 0, 1], None, [1.0], classes=2)
    np.testing.assert_allclose(info.loo, [0.64], rtol=1e-5)
    assert info.ok.all()
    assert models.classes == 2


def test_traced_bad_input_flags_only_its_member(rng):
    h, y, w = sample(rng, TALL)
    alphas = np.stack([ALPHAS, [1, -1, np.nan, 1], ALPHAS])
    hs = np.stack([h, h, np.where(h > 2, np.nan, h)])
    basis = je.basis.linear(h, standardize=False)
    _, info = jax.vmap(lambda h, alphas: je.path(basis, h, y, alphas, weights=w))(hs, alphas)
    np.testing.assert_array_equal(info.status, [[0, 0, 0, 0], [0, 1, 1, 0], [1, 1, 1, 1]])
    np.testing.assert_array_equal(np.isnan(info.loo), ~info.ok)
    np.testing.assert_allclose(info.loo[0], raw_path(h, y, w)[1].loo, rtol=1e-5)


@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.slow
def test_the_error_has_the_gradient_of_refits(rng, shape):
    h, y, w = sample(rng, shape)
    basis, alphas = je.basis.linear(h, standardize=False), ALPHAS[1:]
    mix = np.array([1, 2, 3], np.float32)

    def score(h, y, w, alphas):
        return je.path(basis, h, y, alphas, weights=w)[1].loo @ mix

    def expected(h, y, w, alphas):
        return sum(m * refitted(h, y, w, alpha) for m, alpha in zip(mix, alphas, strict=True))

    at = [part.astype(float) for part in (h, y, w, alphas)]
    for index, gradient in enumerate(jax.jit(jax.grad(score, range(4)))(h, y, w, alphas)):
        step = 1e-6 * rng.normal(size=gradient.shape) * at[index]
        up, down = ([*at[:index], at[index] + s, *at[index + 1 :]] for s in (step, -step))
        change = (expected(*up) - expected(*down)) / 2
        np.testing.assert_allclose((gradient * step).sum(), change, rtol=2e-3)


@pytest.mark.slow
def test_the_models_and_the_error_follow_the_width(rng, x64):
    x = rng.uniform(size=(30, 1))
    y = np.sin(6 * x) + 0.1 * rng.normal(size=x.shape)

    def ours(width):
        models, info = je.path(je.basis.radial_at(x[:6], width), x, y, [0.01])
        return jnp.append(models.coef, info.loo)

    def expected(width):
        h, w = np.exp(-((x - x[:6].T) ** 2) / (2 * width**2)), np.ones(30)
        return np.append(ridge(h, y, w, 0.01)[0], refitted(h, y, w, 0.01))

    change = (expected(0.2 + 1e-6) - expected(0.2 - 1e-6)) / 2e-6
    np.testing.assert_allclose(jax.jit(jax.jacfwd(ours))(0.2), change, rtol=1e-5)


def test_misuse_is_refused(rng):
    h, y, w = sample(rng, TALL)
    with pytest.raises(ValueError, match=r"alphas has shape \(\)"):
        raw_path(h, y, w, 1.0)
    with pytest.raises(ValueError, match=r"alphas has -1\.0 in row 1"):
        raw_path(h, y, w, [1.0, -1.0])
    with pytest.raises(ValueError, match="fewer penalties"):
        raw_path(h, y, w, np.ones(10_000), max_bytes=10**6)


def test_balanced_classes_count_row_weights():
    weights = np.array([3.0, 1, 1])
    np.testing.assert_allclose(
        je.weigh_classes([0, 0, 1], 2, weights=weights) / weights, [5 / 8, 5 / 8, 5 / 2]
    )


def test_class_weights_agree_with_scikit_learn_when_a_class_has_no_rows(rng):
    y, w = rng.choice([0, 1, 3], 50), rng.integers(1, 9, 50) / 8
    repeated = np.repeat(y, (8 * w).astype(int))
    each = compute_class_weight("balanced", classes=np.array([0, 1, 3]), y=repeated)
    expected = w * each[np.minimum(y, 2)]
    np.testing.assert_allclose(je.weigh_classes(y, 4, weights=w), expected, rtol=1e-5)
    given = je.weigh_classes(y, 4, class_weights=[0, 1, 2, 3], weights=w)
    np.testing.assert_allclose(given, w * y, rtol=1e-6)


def test_bad_class_weights_are_refused_or_nan():
    with pytest.raises(ValueError, match="y has 2 in row 1"):
        je.weigh_classes([0, 2], 2)
    with pytest.raises(ValueError, match="one per class"):
        je.weigh_classes([0, 1], 2, class_weights=[1, 2, 3])
    with pytest.raises(ValueError, match="class_weights are all zero"):
        je.weigh_classes([0, 1], 2, class_weights=[0, 0])
    assert np.isnan(jax.jit(lambda y: je.weigh_classes(y, 2))(np.array([0, 2]))).all()
