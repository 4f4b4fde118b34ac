import jax
import numpy as np
import pytest

import jaxelm as je


def identity_model():
    basis = je.basis.linear(np.zeros(1), standardize=False)
    return je.Model(basis, np.ones(1, np.float32), np.float32(0))


def test_an_interval_takes_the_conformal_rank(rng):
    held_out = np.zeros(9), rng.permutation(9) * np.resize([1, -1], 9) * 1.0
    coverages = np.float32([0.05, 0.5, 0.6, 0.61, 0.9, 0.91, 1.5, np.nan])
    low, high = jax.vmap(
        lambda c: je.predict_interval(identity_model(), [10.0], held_out=held_out, coverage=c)
    )(coverages)
    radii = np.array([0, 4, 5, 6, 8, np.inf, np.nan, np.nan])
    np.testing.assert_array_equal([low[:, 0], high[:, 0]], [10 - radii, 10 + radii])


def test_intervals_cover_heavy_tails_as_promised(rng):
    x, y = np.zeros(19), rng.standard_cauchy((20_000, 20))
    low, high = jax.vmap(lambda y: je.predict_interval(identity_model(), x[:1], held_out=(x, y)))(
        y[:, 1:]
    )
    assert np.mean((low <= y[:, :1]) & (y[:, :1] <= high)) == pytest.approx(0.9, abs=0.007)


def test_misuse_is_refused():
    model, x = identity_model(), np.zeros(9)
    with pytest.raises(ValueError, match="coverage is 90"):
        je.predict_interval(model, x, held_out=(x, x), coverage=90)
    with pytest.raises(ValueError, match=r"shape \(9, 1\)"):
        je.predict_interval(model, x, held_out=(x, x[:, None]))
