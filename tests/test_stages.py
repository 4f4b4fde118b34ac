"""A plain call pads its rows and compiles in stages, and neither shows."""

import jax
import numpy as np
import pytest

import jaxelm as je

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = np.float32(RNG.normal(size=(128, 3)))
# The last rows are far out, so that copies of one would show if they counted.
X[[99, 110]] = 5
Y = np.sin(X[:, 0]) + np.float32(0.1 * RNG.normal(size=128))
LABELS, BASIS = 1 * (Y > 0), je.basis.radial_at(X[:12], 2.0)
MODEL = je.Model(BASIS, Y[:12], Y[0])
CHANCES = np.float32(np.c_[1 - LABELS, LABELS] * 0.6 + 0.2)


def fitted(result):
    return je.predict(result[0], X), result[0].scale, result[1].alpha


CALLS = {
    "elm": lambda n: fitted(je.fit_elm(KEY, X[:n], Y[:n], units=12)),
    "classifier": lambda n: fitted(je.fit(BASIS, X[:n], LABELS[:n], classes=2)),
    "k-means": lambda n: je.basis.kmeans(KEY, X[:n], 4),
    "radial": lambda n: je.basis.radial(KEY, X[:n], 4),
    "path": lambda n: je.path(BASIS, X[:n], Y[:n], [0.1, 1])[1].loo,
    "folds": lambda n: je.cross_validate(BASIS, X[:n], Y[:n], [0.1, 1]).by_fold,
    "posterior": lambda n: je.predict_std(je.fit_posterior(BASIS, X[:n], Y[:n])[0], X[:n]),
    "predict": lambda n: je.predict(MODEL, X[:n]),
    "rmse": lambda n: je.metrics.rmse(X[:n, 0], Y[:n]),
    "log loss": lambda n: je.metrics.log_loss(CHANCES[:n], 1 * (X[:n, 0] > 0)),
}


@pytest.mark.parametrize("name", CALLS)
def test_more_rows_compile_nothing_and_give_the_traced_result(name, no_compilation):
    CALLS[name](100)
    with no_compilation():
        plain = CALLS[name](111)
    unpadded = jax.jit(lambda: CALLS[name](111))()
    for pair in zip(jax.tree.leaves(plain), jax.tree.leaves(unpadded), strict=True):
        assert pair[0].shape == pair[1].shape
        np.testing.assert_allclose(*pair, rtol=1e-3, atol=1e-4)


def test_predictions_of_any_number_of_rows_share_a_few_programs(no_compilation):
    x = np.resize(X, (70_000, 3))
    wanted = np.resize(je.predict(MODEL, X), len(x))
    for count in 8 ** np.arange(1, 6):
        je.predict(MODEL, x[:count])
    with no_compilation():
        for count in np.geomspace(1, len(x), 40).astype(int):
            np.testing.assert_allclose(je.predict(MODEL, x[:count]), wanted[:count], atol=1e-5)


def test_an_error_counts_the_callers_rows():
    with pytest.raises(ValueError, match=r"expected \(100,\)"):
        je.fit(BASIS, X[:100], Y[:99])
