"""Very large fits: a sketch of the rows, corrected by conjugate gradients."""

import os

import jax
import numpy as np
import pytest

import jaxelm as je
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.step1_summarise import sketch
from jaxelm.linalg.step4_correct import iteration
from jaxelm.linalg.step4_correct.iteration import best_compression
from jaxelm.runtime import placement
from tests import references
from tests.references import distance

ROWS, UNITS = 30_001, 96


@pytest.fixture(autouse=True)
def whole_passes(monkeypatch):
    """Sends these small problems down the route of large ones, and lists its fallbacks."""
    calls, by_sketch = [], sketch.by_sketch

    def noting(problem):
        if problem.expand.func is not iteration._mix:
            calls.append(problem)
        return by_sketch(problem)

    monkeypatch.setattr(iteration, "best_compression", lambda problem: 4)
    monkeypatch.setattr(sketch, "by_sketch", noting)
    return calls


@pytest.fixture
def problem(key, rng):
    x = np.float32(rng.normal(size=(ROWS, 4)))
    y = np.c_[np.sin(x[:, 0] + x[:, 1]), 50 + 1e3 * x[:, 2] * x[:, 3]]
    y = np.float32(y + [0.1, 100] * rng.normal(size=y.shape))
    return je.basis.random(key, x, UNITS), x, y


def exact(basis, x, y, alpha, weights=None, intercept=True):
    features = np.float64(je.features(basis, x))
    coef, level = references.ridge(features, y, alpha, weights, intercept=intercept)
    return features @ coef + level


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("order", ["shuffled", "sorted", "uneven weights"])
def test_the_sketch_leaves_no_trace(problem, rng, whole_passes, intercept, order):
    basis, x, y = problem
    picks = np.argsort(x[:, 0]) if order == "sorted" else slice(None)
    x, y, weights = x[picks], y[picks], np.ones(ROWS, np.float32)
    if order == "uneven weights":
        weights = np.float32(rng.lognormal(size=ROWS) * (rng.random(ROWS) > 0.2))
    model, info = je.fit(basis, x, y, alpha=0.1, weights=weights, intercept=intercept)
    wanted = exact(basis, x, y, 0.1, weights, intercept)
    assert info.ok
    assert not whole_passes
    assert all(map(lambda a, b: distance(a, b) < 1e-3, je.predict(model, x).T, wanted.T))


@pytest.mark.parametrize("alpha", [1e-3, 1.0])
def test_columns_that_one_row_determines_are_solved(rng, alpha):
    a = np.float32(rng.normal(size=(ROWS, UNITS)))
    a[:, 16:] = 0
    a[rng.choice(ROWS, UNITS - 16, replace=False), np.arange(16, UNITS)] = 1
    b = np.float32(a @ rng.normal(scale=10, size=UNITS) + 0.1 * rng.normal(size=ROWS))
    coef, info = je.ridge(a, b, alpha)
    assert info.ok
    assert np.abs(a @ (coef - references.ridge(a, b, alpha)[0])).max() < 0.03


def test_the_evidence_is_that_of_the_rows_and_not_of_the_sketch(problem, whole_passes):
    basis, x, y = problem
    info = je.fit(basis, x, y, alpha=0.1)[1]
    assert not whole_passes
    assert info.evidence == pytest.approx(references.evidence(je.features(basis, x), y, 0.1), abs=1)


def test_a_penalty_chosen_on_the_sketch_suits_the_rows(problem, whole_passes):
    basis, x, y = problem
    weights = np.float32(np.arange(ROWS) < 24_000)
    model, info = je.fit(basis, x, y, weights=weights)
    assert info.ok
    assert not whole_passes
    assert distance(je.predict(model, x), exact(basis, x, y, info.alpha, weights)) < 1e-3

    def error(fitted):
        return distance(fitted[24_000:], y[24_000:])

    best = min(error(exact(basis, x, y, alpha, weights)) for alpha in np.logspace(-4, 2, 7))
    assert error(je.predict(model, x)) < 1.01 * best


@pytest.mark.slow
def test_a_singular_problem_falls_back_to_whole_passes(rng, whole_passes):
    a = np.float32(references.conditioned(rng, ROWS, UNITS, 10, rank=UNITS - 6))
    b = np.float32(a @ rng.normal(size=UNITS) + 0.01 * rng.normal(size=ROWS))
    coef, info = je.ridge(a, b, 0.0)
    assert whole_passes
    assert info.ok
    assert distance(coef, np.linalg.lstsq(np.float64(a), b, rcond=1e-5)[0]) < 1e-3


@pytest.mark.slow
def test_a_sweep_and_its_gradient(problem):
    basis, x, y = problem
    alphas = np.float32([0.1, 30])

    def error(alpha, x, y):
        return je.metrics.rmse(je.predict(je.fit(basis, x, y, alpha=alpha)[0], x), y)

    def wanted(alpha):
        return np.sqrt(np.mean((exact(basis, x, y[:, 0], alpha) - y[:, 0]) ** 2))

    sweep = jax.jit(jax.vmap(jax.value_and_grad(error), (0, None, None)))
    for alpha, value, slope in zip(np.float64(alphas), *sweep(alphas, x, y[:, 0]), strict=True):
        assert value == pytest.approx(wanted(alpha), rel=1e-4)
        change = wanted(1.001 * alpha) - wanted(0.999 * alpha)
        assert slope == pytest.approx(change / (0.002 * alpha), rel=1e-2)


def test_the_number_of_cores_does_not_change_a_bit(problem, monkeypatch):
    basis, x, y = problem
    x, y = np.tile(x, (3, 1)), np.tile(y, (3, 1))
    models = []
    for cores in (1, 3):
        monkeypatch.setattr(os, "cpu_count", lambda cores=cores: cores)
        models.append(je.fit(basis, x, y, alpha=0.1)[0])
    np.testing.assert_array_equal(models[0].coef, models[1].coef)


def test_only_large_float32_problems_on_a_cpu_are_sketched(monkeypatch):
    def compression(rows, units, dtype=np.float32):
        a = np.broadcast_to(dtype(1), (rows, units))
        return best_compression(
            Problem(jax.tree_util.Partial(jax.numpy.asarray), a, a[:, :1], a[:, 0])
        )

    assert compression(20_000, 512) == compression(200_000, 2048, np.float64) == 1
    # A sketch must keep several rows for each unit.
    assert compression(10_000, 4096) == 1
    assert 1 < compression(50_000, 3000) <= 4 < compression(1_000_000, 3000)
    monkeypatch.setattr(placement, "_HOST_PLATFORM", None)
    assert compression(1_000_000, 3000) == 1
