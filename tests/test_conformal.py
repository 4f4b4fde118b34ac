import jax
import numpy as np
import pytest

import jaxelm as je
from benchmarks import coverage


def identity_model(inputs=1):
    basis = je.basis.linear(np.zeros((1, inputs)), standardize=False)
    return je.Model(basis, np.eye(inputs, dtype=np.float32)[-1], np.float32(0))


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


def adaptive(model, new, x, y, **options):
    return np.array(je.predict_interval(model, new, held_out=(x, y), adaptive=True, **options))


def test_an_adaptive_bound_is_where_full_conformal_prediction_first_rejects(rng):
    x, new = rng.uniform(size=40), np.array([0.1, 0.8])
    errors = rng.normal(size=40) * 10**x
    high = adaptive(identity_model(), new, x, x + errors, coverage=0.8)[1]
    choosing, rows = np.split(np.random.RandomState(0).permutation(40), [8])

    def accepts(point, error):
        z = np.append(x[rows], point) / x[choosing].std() / (0.7 * 32**-0.2)
        kernel = (np.exp(-((z[:, None] - z) ** 2) / 2) + 0.05 / 32) * (1 - np.eye(33))
        sizes = np.abs(np.append(errors[rows], error))
        scores = sizes * kernel.sum(axis=1) / (kernel @ sizes)
        return (scores < scores[-1]).sum() < np.ceil(0.8 * 33)

    for point, radius in zip(new, high - new, strict=True):
        assert accepts(point, radius * 0.9999) and not accepts(point, radius * 1.0001)


def test_adaptive_intervals_keep_the_exact_guarantee(rng):
    """Of 23 rows 19 calibrate, so the coverage is 18 in 20 whatever the noise."""
    x = rng.normal(size=(8000, 24, 2))
    y = x[..., 1] + rng.standard_cauchy((8000, 24)) * np.exp(2 * x[..., 0])

    def covered(x, y):
        options = {"held_out": (x[1:], y[1:]), "adaptive": True}
        low, high = je.predict_interval(identity_model(2), x[:1], **options)
        return (low <= y[0]) & (y[0] <= high)

    assert jax.jit(jax.vmap(covered))(x, y).mean() == pytest.approx(0.9, abs=0.01)


@pytest.mark.slow
def test_adaptive_intervals_find_the_input_that_the_noise_follows(rng, no_compilation):
    def draw(rows):
        x = rng.uniform(size=(rows, 5))
        return x, x[:, -1] + rng.normal(size=rows) * 10 ** x[:, 0]

    def thirds(rows):
        x, y = draw(rows + 100)
        low, high = adaptive(identity_model(5), x, *draw(rows))
        return coverage.by_third(x[:, 0], (low <= y) & (y <= high), 0, 1)

    thirds(200)
    with no_compilation():
        shares = np.mean([thirds(rows) for rows in range(200, 230)], axis=0)
    np.testing.assert_allclose(shares, 0.9, atol=0.04)


def test_adaptive_outputs_are_separate_and_follow_their_units(rng):
    x, scales = rng.uniform(size=40), np.float32([1, 1e-15, 1])
    y = x + rng.normal(size=40) * x
    expected = adaptive(identity_model(), x[:2], x, y)
    model = je.Model(identity_model().basis, scales[None], 0 * scales)
    targets = np.c_[y, 1e-15 * y, x]
    for bounds in (
        adaptive(model, x[:2], x, targets),
        jax.jit(lambda y: je.predict_interval(model, x[:2], held_out=(x, y), adaptive=True))(
            targets
        ),
    ):
        found = np.array(bounds) / scales
        np.testing.assert_allclose(found[..., :2], np.dstack([expected] * 2), rtol=1e-4)
        np.testing.assert_allclose(found[..., 2], [x[:2]] * 2, rtol=1e-6)


def test_misuse_is_refused():
    model, x = identity_model(), np.zeros(9)
    with pytest.raises(ValueError, match="coverage is 90"):
        je.predict_interval(model, x, held_out=(x, x), coverage=90)
    with pytest.raises(ValueError, match=r"shape \(9, 1\)"):
        je.predict_interval(model, x, held_out=(x, x[:, None]))
