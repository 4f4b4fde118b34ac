"""Properties that hold for any data. `--hypothesis-profile=long` tries many more cases."""

import collections

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxelm as je
from tests import references
from tests.references import conditioned

LONG = settings().max_examples > 100
ROWS, UNITS = 120, 16
KEY = jax.random.key(0)
SHAPES = [(40, 12, "qr"), (200, 24, "sketch"), (200, 24, "cholesky"), (8, 20, "auto")]
if LONG:
    SHAPES += [(1, 1, "auto"), (3, 3, "svd"), (2, 50, "auto"), (30, 30, "sketch")]
    SHAPES += [(5000, 3, "sketch"), (3000, 100, "sketch"), (60, 150, "svd"), (900, 70, "qr")]
    SHAPES += [(5000, 3, "cholesky"), (20_000, 3, "qr")]

generators = st.integers(0, 2**32).map(np.random.default_rng)
factors = st.sampled_from([1e-10, 1e-3, 1.0, 7.0, 1e10])
# In standard deviations. Float64 on the host holds such offsets, and float32 would not.
origins = st.sampled_from([0.0, -3.0, 1e4, 1.8e9])


def sample(rng):
    x = rng.standard_t(rng.choice([3, 30]), (ROWS, 3))
    y = np.sin(x[:, 0]) + np.tanh(x[:, 1] * x[:, 2]) + 0.2 * rng.normal(size=ROWS)
    return x, y


def gap(found, wanted):
    """The distance between predictions, against the spread of the wanted ones."""
    return np.sqrt(np.mean((np.float64(found) - wanted) ** 2)) / np.std(wanted)


def elm(x, y, **options):
    model, info = je.fit_elm(KEY, x, y, units=UNITS, **options)
    assert info.ok
    return np.float64(je.predict(model, x))


@given(generators, st.tuples(factors, factors, factors), st.tuples(origins, origins, origins))
def test_units_and_origins_of_inputs_do_not_matter(rng, factors, origins):
    x, y = sample(rng)
    assert gap(elm((x + origins) * factors, y), elm(x, y)) < 1e-3


@given(generators, st.sampled_from([0, 2**31, 1_800_000_000, -(2**50)]))
def test_large_integers_keep_their_detail(rng, origin):
    x, y = sample(rng)
    x = np.round(10 * x).astype(np.int64)
    assert gap(elm(x + origin, y), elm(x, y)) < 1e-3


@given(generators, factors, st.sampled_from([0.0, -3.0, 1e3]))
def test_predictions_follow_the_units_and_origin_of_the_target(rng, factor, origin):
    x, y = sample(rng)
    assert gap(elm(x, (y + origin) * factor) / factor - origin, elm(x, y)) < 1e-3


@given(generators, factors, st.sampled_from([None, 0.0]))
def test_constant_and_duplicate_columns_do_no_harm(rng, constant, alpha):
    x, y = sample(rng)
    y = y + x @ [3, -2, 1]
    padded = np.c_[x, x[:, 0], np.full(ROWS, constant)]
    model, info = je.fit(je.basis.linear(padded), padded, y, alpha=alpha)
    coef, intercept = references.ridge(x, y, 0, intercept=True)
    assert info.ok
    assert gap(je.predict(model, padded), x @ coef + intercept) < (1e-4 if alpha == 0 else 2e-2)


@given(generators, st.sampled_from([None, 1e-3, 10.0]))
def test_whole_weights_equal_repeated_rows(rng, alpha):
    x, y = sample(rng)
    counts = rng.multinomial(2 * ROWS, np.full(ROWS, 1 / ROWS))
    basis = je.basis.random(KEY, x, UNITS)
    weighted, _ = je.fit(basis, x, y, alpha=alpha, weights=counts)
    repeated, _ = je.fit(basis, x.repeat(counts, axis=0), y.repeat(counts), alpha=alpha)
    assert gap(je.predict(weighted, x), np.float64(je.predict(repeated, x))) < 1e-3


@given(generators, st.sampled_from([1e-10, -5.0, 1e10, 1e30]))
def test_rows_of_weight_zero_influence_nothing(rng, junk):
    x, y = sample(rng)
    weights = rng.uniform(size=ROWS) * (rng.random(ROWS) < 0.7)
    kept = weights > 0
    spoiled = np.where(kept[:, None], x, junk), np.where(kept, y, junk)
    assert gap(elm(*spoiled, weights=weights)[kept], elm(x, y, weights=weights)[kept]) < 1e-4


@given(generators, st.sampled_from(["sketch", "svd"]), st.sampled_from([1e-4, 1.0]))
def test_row_order_and_method_change_only_rounding(rng, method, alpha):
    x, y = sample(rng)
    basis, order = je.basis.random(KEY, x, UNITS), rng.permutation(ROWS)
    plain, _ = je.fit(basis, x, y, alpha=alpha)
    other, info = je.fit(basis, x[order], y[order], alpha=alpha, method=method)
    assert info.ok
    assert gap(je.predict(other, x), np.float64(je.predict(plain, x))) < 1e-3


def hostile_problem(rng, rows, columns, dtype):
    digits = np.finfo(dtype).precision
    rank = rng.integers(1, columns + 1) if rng.random() < 0.3 else None
    a = conditioned(rng, rows, columns, 10 ** rng.uniform(0, min(digits + 2, 10)), rank)
    a = a + rng.choice([0, 0, 1, 100]) * a.std()
    a = a * 10 ** (rng.choice([0, 2]) * rng.uniform(-1, 1, columns) + rng.uniform(-6, 6))
    b = a @ rng.normal(size=columns)
    b = b + rng.choice([0, 1e-3, 1]) * np.sqrt(np.mean(b**2)) * rng.normal(size=rows)
    weights = rng.choice([1, 1e3]) ** rng.uniform(-1, 1, rows)
    alpha = np.linalg.norm(a) ** 2 * 10 ** rng.uniform(-min(2 * digits + 2, 18), 1)
    return (np.asarray(part, dtype) for part in (a, b, alpha, weights))


def is_ok(rng, rows, columns, method, dtype):
    """Solves a hostile problem, and holds a result that is not flagged to the tolerance."""
    a, b, alpha, weights = hostile_problem(rng, rows, columns, dtype)
    coef, info = je.ridge(a, b, alpha, weights=weights, method=method)
    if info.ok:
        roots, wanted = np.sqrt(weights), references.ridge(a, b, alpha, weights)[0]
        error = np.linalg.norm(roots * (np.float64(a) @ (np.float64(coef) - wanted)))
        assert error <= (1e-3 if dtype is np.float32 else 1e-6) * np.linalg.norm(roots * b)
    return bool(info.ok)


def test_long_narrow_sums_are_right_or_flagged():
    # With these seeds, one long product rounds tens of times worse than a short one.
    for seed in 960, 1000, 1681, 1775:
        is_ok(np.random.default_rng(seed), 5000, 3, "cholesky", np.float32)
    assert is_ok(np.random.default_rng(376120533), 5000, 3, "sketch", np.float32)


@pytest.mark.parametrize(("rows", "columns", "method"), SHAPES)
def test_a_result_is_right_or_flagged(dtype, rows, columns, method):
    outcomes = collections.Counter()

    @given(generators)
    def check(rng):
        outcomes[is_ok(rng, rows, columns, method, dtype)] += 1

    check()
    print(f"{dtype.__name__} {rows}×{columns} {method}: {outcomes.total()} cases,", end=" ")
    print(f"{outcomes[False]} flagged")
    assert outcomes[True] >= outcomes.total() * (0.3 if method == "cholesky" else 0.7)


@pytest.mark.parametrize("intercept", [False, True])
def test_a_traced_fit_on_few_rows_is_right_or_flagged(dtype, intercept):
    outcomes = collections.Counter()

    @jax.jit
    def fit(a, b, alpha, weights):
        basis = je.basis.linear(a, standardize=False)
        return je.fit(basis, a, b, alpha=alpha, weights=weights, intercept=intercept)

    @given(generators)
    def check(rng):
        a, b, alpha, weights = hostile_problem(rng, 20, 12, dtype)
        model, info = fit(a, b, alpha, weights)
        outcomes[bool(info.ok)] += 1
        if info.ok:
            coef, level = references.ridge(a, b, alpha, weights, intercept=intercept)
            errors = a @ (np.float64(model.coef) - coef) + (float(model.intercept) - level)
            limit = 1e-3 if dtype is np.float32 else 1e-6
            assert weights @ errors**2 <= limit**2 * (weights @ np.float64(b) ** 2)

    check()
    assert outcomes[True] >= 0.7 * outcomes.total()
