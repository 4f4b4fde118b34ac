import jax
import numpy as np
import pytest

import jaxelm as je
from tests.test_selection import ALPHAS, TALL, ridge, sample


def by_refits(h, y, w, fold, alpha):
    """The mean squared error of each row, from the fit without its fold."""
    squares = np.zeros(len(h))
    for held in (fold == name for name in set(fold)):
        coef, level = ridge(h, y, w * ~held, alpha)
        squares[held] = np.square(h[held] @ coef + level - y[held]).mean(axis=1)
    return squares


def validate(h, y, w, alphas=ALPHAS, folds=4, **options):
    basis = je.basis.linear(np.zeros(TALL, np.float32), standardize=False)
    return je.cross_validate(basis, h, y, alphas, weights=w, folds=folds, **options)


# Groups of 8, 7, 6, 5, 2 and 2 rows: the last two join the smallest folds.
GROUPS = np.random.default_rng(0).permutation(np.repeat(list("abcdef"), [8, 7, 6, 5, 2, 2]))
GROUP_FOLDS = np.array([dict(a=0, b=1, c=2, d=3, e=3, f=2)[name] for name in GROUPS])  # noqa: C408


@pytest.mark.parametrize(("groups", "fold"), [(None, np.arange(30) % 4), (GROUPS, GROUP_FOLDS)])
def test_folds_equal_refits(rng, groups, fold):
    h, y, w = sample(rng, TALL)
    h += 100
    info = validate(h, y, w, groups=groups)
    squares = np.array([by_refits(h, y, w, fold, alpha) for alpha in ALPHAS])
    assert info.ok.all()
    np.testing.assert_allclose(info.mse, np.average(squares, 1, w), rtol=1e-4)
    np.testing.assert_allclose(info.by_fold[:, 2], np.average(squares, 1, w * (fold == 2)), 1e-4)
    assert info.best == np.average(squares, 1, w).argmin()


def test_a_fold_of_no_weight_is_passed_over(rng):
    (h, y, w), fold = sample(rng, TALL), np.arange(30) % 4
    w[fold == 0], h[0] = 0, 1e30
    info = validate(h, y, w)
    assert info.ok.all()
    assert np.isnan(info.by_fold[:, 0]).all()
    h[0] = 0
    np.testing.assert_allclose(info.mse[2], np.average(by_refits(h, y, w, fold, 0.1), 0, w), 1e-4)
    assert (validate(h, y, w * (fold == 1)).status == je.Status.BAD_INPUT).all()


@pytest.mark.slow
def test_the_error_has_the_derivative_of_refits(rng):
    (h, y, w), fold = sample(rng, TALL), np.arange(30) % 4
    gradient = jax.jit(jax.grad(lambda h: validate(h, y, w).mse[3]))(h)
    step = 1e-5 * rng.normal(size=h.shape)
    up, down = (np.average(by_refits(h + s, y, w, fold, 10), 0, w) for s in (step, -step))
    np.testing.assert_allclose((gradient * step).sum(), (up - down) / 2, rtol=1e-3)


def test_misuse_is_refused(rng):
    h, y, w = sample(rng, TALL)
    with pytest.raises(ValueError, match="number of rows or groups, 6"):
        validate(h, y, w, groups=GROUPS, folds=7)
    with pytest.raises(ValueError, match="groups has nan in row 0"):
        validate(h, y, w, groups=np.r_[np.nan, 1:30])
    with pytest.raises(TypeError, match="groups is traced"):
        jax.jit(lambda groups: validate(h, y, w, groups=groups))(GROUP_FOLDS)
