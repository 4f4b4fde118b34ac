"""Values, flags and refusals of `ridge`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import jaxelm as je
from tests import references
from tests.references import conditioned, distance

METHODS = ["auto", "sketch", "cholesky", "qr", "svd"]
TALL, WIDE = (300, 24), (12, 40)


def problem(rng, shape, dtype=np.float32):
    a, b = rng.normal(size=shape), rng.normal(size=(shape[0], 2))
    return a.astype(dtype), b.astype(dtype), rng.uniform(0, 2, shape[0]).astype(dtype)


@pytest.mark.parametrize(("shape", "method"), [(TALL, m) for m in METHODS] + [(WIDE, "auto")])
def test_matches_scikit_learn(rng, dtype, shape, method):
    a, b, weights = problem(rng, shape, dtype)
    coef, info = je.ridge(a, b, 0.3, weights=weights, method=method)
    peer = Ridge(0.3, fit_intercept=False, solver="svd").fit(*map(np.float64, (a, b, weights)))
    assert info.ok
    assert coef.dtype == dtype
    assert distance(coef, peer.coef_.T) < 100 * np.finfo(dtype).eps


@pytest.mark.parametrize("method", ["auto", "sketch", "cholesky"])
def test_targets_whose_squares_underflow_are_solved(rng, method):
    a, b, weights = problem(rng, TALL)
    coef, info = je.ridge(a, np.float32(1e-25) * b, 0.3, weights=weights, method=method)
    assert info.ok
    assert distance(1e25 * np.float64(coef), references.ridge(a, b, 0.3, weights)[0]) < 1e-5


@pytest.mark.parametrize("size", [1e-15, 3e-19, 1e-19, 1e-22])
def test_columns_whose_squares_underflow_are_solved_or_flagged(rng, size):
    a, b, weights = problem(rng, TALL)
    coef, info = je.ridge(np.float32(size) * a, b, 0.0, weights=weights, method="cholesky")
    error = distance(size * np.float64(coef), references.ridge(a, b, 0.0, weights)[0])
    assert error < 1e-4 if info.ok else size < 1e-18


def test_a_traced_wide_problem_with_weights_for_each_column(rng):
    a, b, weights = problem(rng, WIDE)
    each = rng.uniform(0.5, 2, WIDE[1]).astype(np.float32)
    coef, info = jax.jit(je.ridge)(a, b, 0.3, weights=weights, penalty_weights=each)
    assert info.ok
    assert distance(coef, references.ridge(a, b, 0.3, weights, each)[0]) < 1e-4


def test_a_penalty_for_each_output_and_weights_for_each_column(rng):
    a, b, _ = problem(rng, TALL)
    factors = np.r_[0, 0, rng.uniform(0, 9, 22)]
    coef, info = je.ridge(a, b, [0.5, 80], penalty_weights=factors)
    assert info.ok
    for output, alpha in enumerate([0.5, 80]):
        wanted, _ = references.ridge(a, b[:, output], alpha, penalty_weights=factors)
        assert distance(coef[:, output], wanted) < 1e-5


@pytest.mark.parametrize("method", ["auto", "sketch", "svd"])
def test_a_singular_problem_has_the_solution_of_least_norm(rng, dtype, method):
    a, b, weights = problem(rng, TALL, dtype)
    a[:, 3], a[:, 7], a[:, 9] = 4 * a[:, 20], 0, a[:, 1] / 8
    coef, info = je.ridge(a, b, 0.0, weights=weights, method=method)
    assert info.ok
    assert distance(coef, references.ridge(a, b, 0, weights)[0]) < 1e3 * np.finfo(dtype).eps


@pytest.mark.parametrize("copy", [1, 20])
def test_least_norm_holds_when_the_fit_is_exact(rng, copy):
    a, _, weights = problem(rng, TALL)
    a[:, copy] = a[:, 0]
    b = a[:, [0, 5]]
    coef, info = je.ridge(a, b, 0.0, weights=weights, method="sketch")
    assert info.ok
    assert distance(coef, references.ridge(a, b, 0, weights)[0]) < 1e-4


def test_a_wide_problem_without_a_penalty_has_the_solution_of_least_norm(rng):
    a, b, weights = problem(rng, WIDE)
    a[5] = a[2]
    coef, info = je.ridge(a, b, 0.0, weights=weights)
    assert info.ok
    assert distance(coef, references.ridge(a, b, 0, weights)[0]) < 1e-4


def test_rank_is_judged_on_equilibrated_columns(rng):
    a, b, weights = problem(rng, TALL)
    scales = np.geomspace(1e-12, 1e12, 24, dtype=np.float32)
    coef, info = je.ridge(a * scales, b, 0.0, weights=weights)
    assert info.ok
    assert (
        distance(np.asarray(coef) * scales[:, None], references.ridge(a, b, 0, weights)[0]) < 1e-5
    )


@pytest.mark.parametrize(
    ("a", "b", "alpha", "wanted"),
    [
        ([[1, 1], [1e-4, 0], [0, 1e-4]], [3, 1e-4, 2e-4], 1e-12, [1, 2]),
        ([[1, 1], [2, 2], [3, 3]], [2, 4, 6], 0, [1, 1]),
    ],
    ids=["nearly dependent", "singular"],
)
def test_small_hard_systems(a, b, alpha, wanted):
    coef, info = je.ridge(a, b, alpha)
    assert info.ok
    assert_allclose(coef, wanted, atol=1e-2 if alpha else 1e-5)


def test_the_normal_equations_are_flagged_where_the_sketch_is_right(rng):
    a = conditioned(rng, *TALL, 1e4).astype(np.float32)
    b, weights = a @ problem(rng, (24, 2))[0], np.ones(300, np.float32)
    wanted = references.ridge(a, b, 1e-10)[0]
    _, info = je.ridge(a, b, 1e-10, weights=weights, method="cholesky")
    assert info.status == je.Status.INACCURATE
    coef, info = je.ridge(a, b, 1e-10, weights=weights, method="sketch")
    assert info.ok
    assert distance(coef, wanted) < 2e-3


@pytest.mark.parametrize(("shape", "method"), [(TALL, "qr"), (TALL, "sketch"), (WIDE, "auto")])
def test_the_chosen_penalty_predicts_nearly_as_well_as_the_best(rng, shape, method):
    """The best is known here from the noise-free targets, which no criterion can see."""
    a, regrets = conditioned(rng, *shape, 1e3), []
    for _ in range(9):
        truth = a @ rng.normal(size=shape[1])
        b = truth + 0.05 * rng.normal(size=shape[0])
        coef, info = je.ridge(a, b, None, method=method)
        assert info.ok
        assert distance(coef, references.ridge(a, b, info.alpha)[0]) < 1e-3
        fits = (a @ references.ridge(a, b, alpha)[0] for alpha in np.geomspace(1e-6, 1, 30))
        regrets.append(distance(a @ coef, truth) / min(distance(fit, truth) for fit in fits))
    assert np.median(regrets) < 1.1


@pytest.mark.parametrize("noise", [0.3, 0])
def test_a_search_on_a_nearly_square_wide_matrix_gives_the_ridge_solution(rng, noise):
    a = conditioned(rng, 100, 140, 1e4)
    b = a @ rng.normal(size=140) + noise * rng.normal(size=100)
    coef, info = je.ridge(a, b, None)
    assert info.ok
    assert distance(a @ coef, a @ references.ridge(a, b, info.alpha)[0]) < 1e-3
    # This route estimates the freedom, so a near tie may fall on the lattice's next point.
    exact, other = je.ridge(a, b, None, method="qr")
    assert distance(a @ coef, a @ exact) < 0.02 or 0.55 < info.alpha / other.alpha < 1.8


@pytest.mark.parametrize("method", ["auto", "sketch"])
def test_a_sweep_equals_a_loop_and_bad_members_spoil_no_other(rng, method):
    a, b, weights = problem(rng, TALL)
    a[:, 1] = a[:, 0]
    alphas = jnp.array([0, 0.1, 1, -1, jnp.nan, jnp.inf])
    coefs, infos = jax.vmap(lambda v: je.ridge(a, b, v, weights=weights, method=method))(alphas)
    assert infos.status.tolist() == [je.Status.OK] * 3 + [je.Status.BAD_INPUT] * 3
    assert np.isnan(coefs[3:]).all()
    for coef, alpha in zip(coefs[:3], alphas[:3], strict=True):
        assert distance(coef, references.ridge(a, b, alpha, weights)[0]) < 1e-3


@pytest.mark.parametrize("method", ["auto", "sketch"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["a", "b", "weights"])
def test_bad_numbers_are_named_or_flagged(rng, name, bad, method):
    arrays = dict(zip(["a", "b", "weights"], problem(rng, TALL), strict=True))
    arrays[name][[17, 40]] = bad
    with pytest.raises(ValueError, match=f"{name} has {bad} in row 17"):
        je.ridge(**arrays, alpha=1.0)
    coef, info = traced_ridge(**arrays, alpha=1.0, method=method)
    assert info.status == je.Status.BAD_INPUT
    assert np.isnan(coef).all()


traced_ridge = jax.jit(je.ridge, static_argnames="method")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"alpha": -1}, ValueError, "alpha is -1"),
        ({"alpha": np.nan}, ValueError, "alpha is nan"),
        ({"alpha": [1, 2]}, ValueError, "vmap"),
        ({"a": np.ones(3)}, ValueError, r"expected \(rows, columns\)"),
        ({"a": np.ones((0, 2))}, ValueError, "at least one"),
        ({"a": np.ones((3, 2), complex)}, TypeError, "real numbers"),
        ({"a": [["one", "two"]] * 3}, TypeError, "text"),
        ({"b": np.ones(4)}, ValueError, "3 rows"),
        ({"weights": [0, 0, 0]}, ValueError, "all zero"),
        ({"weights": [1, -1, 1]}, ValueError, "row 1"),
        ({"penalty_weights": [1]}, ValueError, "one per column"),
        ({"method": "lu"}, ValueError, "'sketch'"),
        ({"max_bytes": 10}, ValueError, "raise max_bytes"),
    ],
)
def test_misuse_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        je.ridge(**{"a": np.eye(3, 2), "b": np.ones(3), "alpha": 1.0} | change)


def test_new_values_compile_nothing(rng, no_compilation):
    a, b, weights = problem(rng, TALL)
    je.ridge(a, b, 0.3, weights=weights)
    with no_compilation():
        for alpha in (7, 0.0, np.float32(2), np.float64(1e-3)):
            je.ridge(2 * a, b, alpha, weights=weights + 1)
