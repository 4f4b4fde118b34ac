"""Equations whose solutions are known in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxelm as je
from tests import references
from tests.references import distance

pytestmark = pytest.mark.usefixtures("x64")

T, FRESH, ZERO = np.linspace(0, 1, 60), np.linspace(0.003, 0.99, 41), np.zeros(1)


def sines(scale=2.0, key=0):
    return je.basis.random(jax.random.key(key), T, 30, activation="sin", scale=scale)


def equals(u, t, value):
    return u(t) - value


def decay(rate, basis, **options):
    """u′ = −rate·u and u(0) = 1."""
    conditions = [(lambda u, t: jax.grad(u)(t) + rate * u(t), T), (equals, ZERO, ZERO + 1)]
    return je.collocate(basis, conditions, **options)


def growth(u, t, rate):
    return jax.grad(u)(t) - rate * u(t) * (1 - u(t))


def logistic(rate, t=T, **options):
    conditions = [(growth, t, rate + 0 * t), (equals, ZERO, ZERO + 0.2)]
    return je.collocate(sines(), conditions, **options)


def logistic_curve(rate):
    return 1 / (1 + 4 * jnp.exp(-rate * FRESH))


def test_a_linear_problem_takes_one_solve_and_reports_its_residuals():
    model, info = decay(3.0, sines())
    assert info.ok and info.steps == 1 and info.relative < 1e-9
    assert distance(je.predict(model, FRESH), np.exp(-3 * FRESH)) < 1e-10
    model, info = decay(3.0, sines(), alpha=1.0)
    u = je.as_function(model)
    inside = jax.vmap(jax.grad(u))(T) + 3 * jax.vmap(u)(T)
    np.testing.assert_allclose(info.residuals, [np.sqrt(np.mean(inside**2)), abs(u(0.0) - 1)])
    assert info.ok and info.relative > 0.1


def test_given_weights_and_a_penalty_give_the_ridge_solution(rng):
    basis, y = sines(), rng.normal(size=60)
    conditions = [(equals, T[:40], y[:40]), (equals, T[40:], y[40:])]
    model, info = je.collocate(basis, conditions, alpha=0.1, weights=[1, 5])
    weights = np.repeat([1, 5], [40, 20])
    wanted = references.ridge(je.features(basis, T), y, 0.1, weights, intercept=True)
    assert info.ok and info.steps == 1
    np.testing.assert_allclose(
        np.append(model.coef, model.intercept), np.append(*wanted), atol=1e-9
    )


def test_a_nonlinear_problem_converges_or_is_flagged(no_compilation):
    model, info = logistic(2.0)
    assert info.ok and info.steps > 2
    assert distance(je.predict(model, FRESH), logistic_curve(2.0)) < 1e-8
    assert logistic(2.0, start=model)[1].steps == 1
    with no_compilation(of="backend"):
        assert logistic(2.5, T[:-5], steps=1)[1].status == je.Status.NOT_CONVERGED


def test_halved_steps_reach_what_whole_ones_overshoot():
    start = je.Model(sines(), np.zeros(30), np.float64(5))
    model, info = je.collocate(sines(), [(lambda u, t: jnp.arctan(u(t) - t), T)], start=start)
    assert info.ok and distance(je.predict(model, FRESH), FRESH) < 1e-9


def test_a_start_that_no_step_can_leave_is_flagged():
    conditions = [(lambda u, t: jax.grad(u)(t) ** 2 - 1, T), (equals, ZERO, ZERO)]
    assert je.collocate(sines(), conditions)[1].status == je.Status.NOT_CONVERGED


@pytest.mark.slow
def test_a_system_with_a_robin_end_in_any_units_and_order(rng):
    def solve(unit, order):
        def turning(u, t, unit):
            return (jax.jacfwd(u)(t) - jnp.array([u(t)[1], -u(t)[0]])) * jnp.array([1, unit])

        conditions = [
            (turning, T[order], unit + 0 * T),
            (lambda u, t: u(t)[0], ZERO),
            (lambda u, t: jax.jacfwd(u)(t)[0] + 2 * u(t)[0] - np.cos(1) - 2 * np.sin(1), ZERO + 1),
        ]
        return je.collocate(sines(), conditions, outputs=2)

    for model, info in solve(1, np.arange(60)), solve(1e12, rng.permutation(60)):
        assert info.ok and info.steps == 1
        assert distance(je.predict(model, FRESH), np.c_[np.sin(FRESH), np.cos(FRESH)]) < 1e-10


@pytest.mark.parametrize("seed", range(3))
def test_weights_act_as_repeats_and_units_do_not_matter(seed):
    rng = np.random.default_rng(seed)
    y, unit = rng.normal(size=60), 10.0 ** rng.uniform(-30, 30)
    first, rest = (equals, T[:20], y[:20]), (equals, T[20:], y[20:])
    twice = (equals, np.tile(T[:20], 2), np.tile(y[:20], 2) * unit), (equals, T[20:], y[20:] * unit)
    weighted, _ = je.collocate(sines(), [first, rest], alpha=0.1, weights=[2, 1])
    repeated, _ = je.collocate(sines(), twice[::-1], alpha=0.1, weights=[1, 1])
    assert distance(repeated.coef / unit, weighted.coef) < 1e-9


@pytest.mark.slow
def test_poisson_on_the_centres_of_radial_units():
    side = np.linspace(0, 1, 12)
    grid = np.stack(np.meshgrid(side, side), -1).reshape(-1, 2)
    on_edge, wanted = (grid % 1 == 0).any(axis=1), np.sin(np.pi * grid).prod(axis=1)

    def inside(u, p, f):
        return jnp.trace(jax.hessian(u)(p)) + 2 * np.pi**2 * f

    conditions = [(inside, grid[~on_edge], wanted[~on_edge]), (lambda u, p: u(p), grid[on_edge])]
    model, info = je.collocate(je.basis.radial_at(grid, 0.5, kernel="multiquadric"), conditions)
    assert info.ok and distance(je.predict(model, grid), wanted) < 2e-3


@pytest.mark.slow
def test_a_sweep_over_keys_scales_and_parameters_spares_its_sound_members():
    def solve(key, scale, rate):
        conditions = [(lambda u, t: growth(u, t, rate), T), (equals, ZERO, ZERO + 0.2)]
        model, info = je.collocate(sines(scale, key), conditions)
        return je.predict(model, FRESH), info

    rates = np.array([0.0, 2, np.nan])
    curves, info = jax.jit(jax.vmap(solve))(np.arange(3), np.array([1.5, 2, 2]), rates)
    assert info.ok.tolist() == [True, True, False] and info.steps[0] == 1 < info.steps[1]
    np.testing.assert_allclose(curves[:2], jax.vmap(logistic_curve)(rates[:2]), atol=1e-7)


@pytest.mark.slow
def test_the_gradient_in_a_parameter_is_that_of_the_exact_solution():
    found = jax.grad(lambda rate: je.predict(logistic(rate)[0], FRESH).sum())(2.0)
    np.testing.assert_allclose(found, jax.grad(lambda r: logistic_curve(r).sum())(2.0), rtol=1e-5)


@pytest.mark.slow
def test_derivatives_of_an_inexact_fit_match_differences_and_stop_at_first_order():
    def misfit(numbers):
        model, info = decay(numbers[0], sines(numbers[1]), alpha=numbers[2])
        return info.residuals.sum() + model.intercept

    at, steps = np.array([3.0, 2.0, 0.1]), 1e-6 * np.eye(3)
    wanted = [(misfit(at + step) - misfit(at - step)) / 2e-6 for step in steps]
    first, second = jax.jit(lambda at: jax.jvp(jax.jacfwd(misfit), (at,), (at,)))(at)
    np.testing.assert_allclose(first, wanted, rtol=1e-5)
    assert np.isnan(second).all()


def test_a_residual_that_reads_a_changed_variable_is_not_stale():
    def level(u, t):
        return u(t) - height

    for height in (1.0, 2.0):
        np.testing.assert_allclose(je.predict(je.collocate(sines(), [(level, T)])[0], T), height)


@pytest.mark.slow
def test_ridge_gives_a_good_answer_where_singular_values_fall_to_rounding(rng):
    points = rng.uniform(size=(900, 2))
    a = (
        np.sin(points @ rng.normal(0, 3, (2, 300)) + rng.uniform(0, 7, 300))
        * rng.lognormal(size=300)[None]
    )
    b = np.sin(4 * points).prod(axis=1)
    coef, info = je.ridge(a[:700], b[:700], 0.0)
    wanted = np.linalg.lstsq(a[:700], b[:700])[0]
    assert info.ok and distance(a @ coef, b) < 3 * distance(a @ wanted, b) < 1e-6


@pytest.mark.parametrize(
    ("conditions", "options", "message"),
    [
        ([], {}, "conditions is empty"),
        ((equals, T, T), {}, "Put even one condition in a list"),
        ([(equals, T, T[1:])], {}, "condition 0's column 0 has shape"),
        ([(equals, T, T), (equals, T * np.nan, T)], {}, "condition 1's points has nan in row 0"),
        ([(equals, T, T)], {"weights": [1, 2]}, "one per condition"),
        ([(equals, T, T)], {"weights": [0]}, "all zero"),
        ([(lambda u, t: None, T)], {}, "gave None"),
        ([(equals, T, T)], {"max_bytes": 10}, "GiB"),
    ],
)
def test_misuse_is_refused(conditions, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        je.collocate(sines(), conditions, **options)


@pytest.mark.slow
def test_a_nonlinear_problem_does_not_stop_a_step_short(key, rng):
    def solution(p):
        return jnp.sin(jnp.pi * p).prod()

    def operator(u, p):
        return u(p) ** 3 - jnp.trace(jax.hessian(u)(p))

    inner, edge = rng.uniform(size=(900, 2)), rng.uniform(size=(300, 2))
    edge[np.arange(300), rng.integers(2, size=300)] = rng.integers(2, size=300)
    source = jax.vmap(lambda p: operator(solution, p))(inner)
    conditions = [(lambda u, p, f: operator(u, p) - f, inner, source), (lambda u, p: u(p), edge)]
    for scale in 0.9, 1.0, 1.2:
        basis = je.basis.random(key, inner, 300, activation="sin", scale=scale)
        model, info = je.collocate(basis, conditions)
        assert info.ok
        np.testing.assert_allclose(je.predict(model, inner), jax.vmap(solution)(inner), atol=1e-11)


def second_order(u, t, a, b, c, f):
    return a * jax.grad(jax.grad(u))(t) + b * jax.grad(u)(t) + c * u(t) - f


def boundary_problem(terms, length, at, values, f=0.0, points=60, basis=None, **options):
    """a·u″ + b·u′ + c·u = f on [0, length], with values of u `at` some points."""
    t = np.linspace(0, length, points)
    columns = [term + 0 * t for term in (*terms, f(t) if callable(f) else f)]
    basis = basis or {"activation": "sin", "scale": 2.0}
    conditions = [
        (second_order, t, *columns),
        (equals, np.array(at, float), np.array(values, float)),
    ]
    model, info = je.collocate(
        je.basis.random(jax.random.key(0), t, 30, **basis), conditions, **options
    )
    return je.predict(model, length * FRESH), info


def layer(width):
    return lambda t: (np.exp((t - 1) / width) - np.exp(-1 / width)) / (1 - np.exp(-1 / width))


# Each family, from easy to impossible for the basis: a, b and c, the length, and the solution.
FAMILIES = {
    "waves": [((1, 0, 1), length, np.sin) for length in (2, 10, 20, 30, 40, 60, 100)],
    "growth": [((0, 1, -1), length, np.exp) for length in (2, 6, 10, 14, 18, 22, 30)],
    "layers": [((width, -1, 0), 1, layer(width)) for width in np.geomspace(0.3, 1e-3, 9)],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_solution_is_right_to_one_percent_or_flagged(family):
    verdicts = []
    for terms, length, solution in FAMILIES[family]:
        at = np.array([0.0] if family == "growth" else [0.0, length])
        found, info = boundary_problem(terms, length, at, solution(at))
        error = distance(found, solution(length * FRESH))
        assert error < 0.01 if info.ok else error > 1e-4
        verdicts.append(info.status)
    assert verdicts[0] == je.Status.OK and verdicts[-1] == je.Status.INACCURATE


@pytest.mark.parametrize(
    "problem",
    [
        ((1, 0, np.pi**2), 1, [0, 1], [0, 0], 1.0),
        ((1, 0, 1), 1, [0], [1]),
        ((1, 0, 1), 1, [0], [0]),
        ((1, 0, 0), 1, [1], [np.e], np.exp),
        ((1, 0, 100), 1, [0, 1], [0, 1], 0.0, 4),
    ],
    ids=["no solution", "one end", "one end, zero", "one end, forced", "few points"],
)
def test_conditions_that_do_not_determine_one_solution_are_flagged(problem):
    assert boundary_problem(*problem)[1].status == je.Status.UNDETERMINED


def test_zero_is_a_solution_and_few_points_may_be_enough():
    found, info = boundary_problem((1, 0, 1), 1, [0, 1], [0, 0])
    assert info.ok and not found.any()
    found, info = boundary_problem((1, 0, 1), 1, [0, 1], [0, np.sin(1)], points=14)
    assert info.ok and distance(found, np.sin(FRESH)) < 1e-4


def test_a_basis_with_kinks_is_flagged_though_its_residuals_are_small():
    relu = {"activation": "relu"}
    straight = boundary_problem((1, 0, 0), 1, [0, 1], [100, 50], basis=relu)
    # Blind to u″, the units follow the right side, which happens to meet the ends.
    bent = boundary_problem((-1, 0, 1), 1, [0, 1], [0, 0], lambda t: np.sin(np.pi * t), basis=relu)
    assert straight[1].status == bent[1].status == je.Status.UNDETERMINED
    assert bent[1].error < 0.01


@pytest.mark.parametrize(("count", "noise"), [(10, 0.02), (60, 0.02), (60, 0.3)])
def test_noise_in_observations_is_told_from_a_misfit(count, noise, rng):
    at = rng.uniform(0, 6, count)
    readings = np.sin(at) + noise * rng.normal(size=count)
    found, info = boundary_problem((1, 0, 1), 6, at, readings)
    assert info.ok and distance(found, np.sin(6 * FRESH)) < 2 * noise
    assert boundary_problem((1, 0, 25), 6, at, readings)[1].status == je.Status.INACCURATE


def test_sparse_readings_of_fast_waves_are_no_noise():
    at = np.linspace(0, 100, 60)
    assert boundary_problem((1, 0, 1), 100, at, np.sin(at))[1].status == je.Status.INACCURATE


def test_a_complex_residual_is_solved():
    def turning(u, t):
        def z(t):
            return u(t)[0] + 1j * u(t)[1]

        return jax.jacfwd(z)(t) - 2j * z(t)

    conditions = [(turning, T), (lambda u, t: u(t) - jnp.array([1, 0]), ZERO)]
    model, info = je.collocate(sines(), conditions, outputs=2)
    assert info.ok
    assert distance(je.predict(model, FRESH), np.c_[np.cos(2 * FRESH), np.sin(2 * FRESH)]) < 1e-9


def test_the_points_of_a_periodic_edge_may_have_fewer_coordinates(key, rng):
    def joined(u, time):
        return u(jnp.array([0.0, time])) - u(jnp.array([1.0, time]))

    inner = rng.uniform(size=(250, 2))
    conditions = [
        (lambda u, p: jax.grad(u)(p).sum(), inner),
        (equals, np.c_[T, 0 * T], np.sin(2 * np.pi * T)),
        (joined, T),
    ]
    model, info = je.collocate(je.basis.random(key, inner, 90, activation="sin"), conditions)
    wanted = np.sin(2 * np.pi * (inner[:, 0] - inner[:, 1]))
    assert info.ok and distance(je.predict(model, inner), wanted) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "transforms",
    [
        "jit",
        "vmap",
        "grad",
        "jit vmap",
        "vmap jit",
        "jit grad",
        "grad jit",
        "vmap grad",
        "grad vmap",
    ],
)
def test_a_residual_may_close_over_a_traced_value(transforms):
    basis = je.basis.polynomial(T, 10)

    def transformed(function):
        rate = np.array([0.5, 1.5]) if "vmap" in transforms else 1.5
        for name in reversed(transforms.split()):
            inner = function
            function = getattr(jax, name)(
                inner if name != "grad" else lambda r, f=inner: f(r).sum()
            )
        return function(rate)

    found = transformed(lambda rate: je.as_function(decay(rate, basis)[0])(0.7))
    np.testing.assert_allclose(found, transformed(lambda rate: jnp.exp(-0.7 * rate)), rtol=1e-6)
