import itertools

import numpy as np
import pytest

import jaxelm as je
from tests.test_selection import TALL, refitted, ridge, sample


def prefixes(h, y, w, alpha):
    return je.score_prefixes(je.basis.linear(h, standardize=False), h, y, weights=w, alpha=alpha)


@pytest.mark.parametrize("alpha", [0.0, 3.0])
def test_each_prefix_has_the_error_of_its_refits(rng, alpha):
    h, y, w = sample(rng, TALL)
    info = prefixes(h, y, w, alpha)
    expected = [refitted(h[:, : last + 1], y, w, alpha) for last in range(6)]
    assert info.ok.all()
    np.testing.assert_allclose(info.loo, expected, rtol=1e-4)
    assert info.best == np.argmin(expected)


def test_hard_prefixes_are_right_or_flagged(rng):
    flags = []
    for closeness in np.logspace(-1, -8, 15):
        h, y, w = sample(rng, TALL)
        h[:, 3] = h[:, 0] + closeness * h[:, 3]
        info = prefixes(h, y, w, 0.0)
        expected = np.array([refitted(h[:, : last + 1], y, w, 0) for last in range(6)])
        np.testing.assert_allclose(info.loo[info.ok], expected[info.ok], rtol=1e-2)
        flags.append(~info.ok)
    assert not np.any(flags[:4])
    assert flags[-1][3:].all()


def test_prefixes_of_nearly_exact_fits_are_right_or_flagged(rng):
    # The rounding of a nearly dependent column rivals such small residuals.
    for closeness, noise in itertools.product(np.logspace(-6, -3, 13), [1e-4, 1e-3, 1e-2]):
        h, y, w = sample(rng, TALL)
        h[:, 3], y = h[:, 0] + closeness * h[:, 3], h[:, :2] + noise * y[::-1]
        info = prefixes(h, y, w, 0.0)
        assert info.ok[:3].all() or closeness < 1e-4
        for last in np.flatnonzero(info.ok):
            expected = refitted(h[:, : last + 1], y, w, 0)
            np.testing.assert_allclose(info.loo[last], expected, rtol=1e-2, atol=1e-6)


def test_pruning_picks_as_greedy_refits_do(rng, key):
    x, y, w = sample(rng, TALL)
    y, neurons, linear = y[:, :1], je.basis.random(key, x, 40), je.basis.linear(x)
    basis = je.basis.concat(linear, neurons)
    model, info = je.prune(basis, x, y, units=4, alpha=0.1, weights=w)
    h, kept = np.asarray(je.features(basis, x), float), list(range(6))

    def objective(columns):
        coef, level = ridge(h[:, columns], y, w, 0.1)
        return (w @ (h[:, columns] @ coef + level - y) ** 2).sum() + 0.1 * (coef**2).sum()

    for _ in range(4):
        kept.append(min(set(range(46)) - set(kept), key=lambda unit: objective([*kept, unit])))
    assert info.ok
    np.testing.assert_allclose(je.features(model.basis, x), h[:, kept], atol=1e-5)
    np.testing.assert_allclose(model.coef, ridge(h[:, kept], y, w, 0.1)[0], atol=1e-4)


def test_pruning_finds_planted_radial_units_among_repeats():
    x, centers = np.linspace(0, 10, 60), np.repeat(np.arange(10.0), 2)
    y = 2 * np.exp(-((x - 3) ** 2) / 0.32) - np.exp(-((x - 7) ** 2) / 0.32)
    model, info = je.prune(je.basis.radial_at(centers, np.full(20, 0.4)), x, y, units=2, alpha=0.0)
    assert info.ok
    np.testing.assert_allclose(model.basis.centers[:, 0], [3, 7], atol=1e-5)
    np.testing.assert_allclose(model.coef, [2, -1], atol=1e-4)


def test_misuse_is_refused(rng, key):
    x, y, _ = sample(rng, TALL)
    with pytest.raises(TypeError, match="0 parts"):
        je.prune(je.basis.linear(x), x, y, units=2)
    with pytest.raises(ValueError, match="at most the 40"):
        je.prune(je.basis.random(key, x, 40), x, y, units=41)
