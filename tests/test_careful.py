"""JAX's strict modes, and Ctrl-C."""

import _thread
import signal

import jax
import numpy as np
import pytest

import jaxelm as je
from jaxelm.geometry import clustering
from jaxelm.linalg.step1_summarise import sketch, summary
from jaxelm.models.svm import dual
from jaxelm.training import softmax
from tests import references

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = np.float32(RNG.normal(size=(128, 3)))
Y = np.sin(X[:, 0]) + np.float32(0.1 * RNG.normal(size=128))
BASIS = je.basis.radial_at(X[:12], 2.0)
MODEL = je.Model(BASIS, *jax.device_put((Y[:12], Y[0])))


def streamed(x, y, labels):
    return je.stream.solve(je.stream.update(je.stream.init(BASIS, x, y), x, y))


def observed(x, y, labels):
    return je.predict_std(je.observe(je.fit_posterior(BASIS, x, y)[0], x, y), x)


CALLS = {
    "elm": lambda x, y, labels: je.fit_elm(KEY, x, y, units=12),
    "classifier": lambda x, y, labels: je.predict_proba(je.fit(BASIS, x, labels, classes=2)[0], x),
    "labels": lambda x, y, labels: je.predict_label(je.fit(BASIS, x, labels, classes=2)[0], x),
    "sketch": lambda x, y, labels: je.fit(BASIS, x, y, alpha=1, weights=labels, method="sketch"),
    "ridge": lambda x, y, labels: je.ridge(x, y, 0.0),
    "radial": lambda x, y, labels: je.basis.radial(KEY, x, 4),
    "k-means": lambda x, y, labels: je.basis.kmeans(KEY, x, 4),
    "polynomial": lambda x, y, labels: je.features(je.basis.polynomial(x, 2), x),
    "autoencoder": lambda x, y, labels: je.basis.autoencoder(KEY, x, 12),
    "path": lambda x, y, labels: je.path(BASIS, x, y, [0.1, 1]),
    "folds": lambda x, y, labels: je.cross_validate(BASIS, x, y, [0.1, 1]),
    "prefixes": lambda x, y, labels: je.score_prefixes(BASIS, x, y, alpha=1.0),
    "prune": lambda x, y, labels: je.prune(BASIS, x, y, units=5, alpha=1.0),
    "posterior": observed,
    "interval": lambda x, y, labels: je.predict_interval(MODEL, x, held_out=(x, y), adaptive=True),
    "stream": streamed,
    "softmax": lambda x, y, labels: je.fit_softmax(BASIS, x, labels, classes=2, alpha=1.0),
    "interpolate": lambda x, y, labels: je.interpolate(x, y, smoothing=0.1),
    "svm": lambda x, y, labels: je.fit_svm(x, labels, gamma=1.0),
    "votes": lambda x, y, labels: je.fit_votes(x, labels, classes=2, k=3),
    "collocate": lambda x, y, labels: je.collocate(BASIS, [(lambda u, p, v: u(p) - v, x, y)]),
    "metrics": lambda x, y, labels: (je.metrics.rmse(y, labels), je.weigh_classes(labels, 2)),
}


@pytest.mark.parametrize("name", CALLS)
def test_strict_promotion_and_the_transfer_guard_change_nothing(name):
    arrays = jax.device_put((X, Y, np.int32(Y > 0)))
    with jax.numpy_dtype_promotion("strict"), jax.transfer_guard("disallow"):
        found = CALLS[name](*arrays)
    jax.tree.map(np.testing.assert_array_equal, found, CALLS[name](*arrays))


LONG = np.tile(X, (400, 1)), np.tile(Y, 400)
LONG_CALLS = {
    (sketch, "_gram_pass"): lambda: je.fit(BASIS, *LONG, alpha=1.0, method="sketch")[0].coef,
    (summary, "moments_of"): lambda: je.fit(BASIS, *LONG, alpha=1.0, method="qr")[0].coef,
    (clustering, "_step"): lambda: je.basis.kmeans(KEY, X, 4).centers,
    (dual, "_take_steps"): lambda: je.fit_svm(X, Y > 0, gamma=1.0)[0].coef,
    (softmax, "_newton_step"): lambda: je.fit_softmax(BASIS, X, Y > 0, classes=2)[0].coef,
}


@pytest.mark.parametrize(("module", "stage"), LONG_CALLS, ids=[name for _, name in LONG_CALLS])
@pytest.mark.usefixtures("no_collection")
def test_ctrl_c_is_heard_between_the_stages_of_a_long_fit(module, stage, monkeypatch):
    run, original, calls = LONG_CALLS[module, stage], getattr(module, stage), []

    def counted(*args, **kwargs):
        calls.append(interrupt)
        if calls.count(True) == 1:
            _thread.interrupt_main()
        return original(*args, **kwargs)

    monkeypatch.setattr(module, stage, counted)
    interrupt = False
    before, interrupt = run(), True
    # A process in the background starts out ignoring the signal.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        run()
    signal.signal(signal.SIGINT, handler)
    assert calls.count(True) < calls.count(False)
    monkeypatch.setattr(module, stage, original)
    np.testing.assert_array_equal(run(), before)


@pytest.mark.parametrize("intercept", [True, False])
def test_qr_block_by_block_gives_the_ridge_solution(intercept):
    x, y = LONG[0], LONG[1] + np.linspace(0, 1, len(LONG[1]), dtype=np.float32)
    model, info = je.fit(BASIS, x, y, alpha=1.0, intercept=intercept, method="qr")
    coef, _ = references.ridge(je.features(BASIS, x), y, 1.0, intercept=intercept)
    assert info.ok
    assert references.distance(model.coef, coef) < 1e-3
