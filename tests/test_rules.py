from dataclasses import replace

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from scipy.optimize import curve_fit
from scipy.signal import lfilter
from scipy.spatial.distance import cdist

import jaxelm as je
from benchmarks import planted as tables

SLOPE, OFFSET = np.array([1.5, -2.0]), 0.5


def planted(seed):
    """A plane with three narrow bumps: noisy targets, their true values and the bumps' places."""
    rng = np.random.default_rng(seed)
    x, places = rng.uniform(-1, 1, (1000, 2)), rng.uniform(-0.75, 0.75, (3, 2))
    bumps = np.exp(-cdist(x, places, "sqeuclidean") / (2 * 0.08**2)) @ [2, -1.5, 1]
    truth = x @ SLOPE + OFFSET + bumps
    return x, truth + 0.05 * rng.normal(size=1000), truth, places


X, Y, TRUTH, PLACES = planted(0)


@pytest.mark.parametrize("mode", ["joint", "staged"])
@pytest.mark.parametrize("seed", range(4))
def test_six_units_find_three_bumps(seed, mode):
    x, y, truth, places = planted(seed)
    model, info = je.fit_rule(jax.random.key(seed), x, y, units=6, mode=mode)
    assert info.ok and je.metrics.rmse(je.predict(model, x), truth) < 0.03
    assert cdist(places, model.basis.parts[1].centers).min(axis=1).max() < 0.06
    if mode == "joint":
        assert je.exceptions(model, x).active.sum() == 3
        np.testing.assert_allclose(np.append(*je.rule(model)), [*SLOPE, OFFSET], atol=0.02)


def test_a_staged_rule_stays_bit_for_bit_under_weight_decay(key):
    first, _ = je.fit(je.basis.linear(X), X, Y)
    decay = optax.adamw(0.01, weight_decay=0.5)
    model, info = je.fit_rule(key, X, Y, units=6, mode="staged", optimizer=decay, steps=30)
    assert info.ok and info.losses[-1] != info.losses[0]
    assert not je.exceptions(model, X).active.all()
    np.testing.assert_array_equal(model.coef[:2], first.coef)
    np.testing.assert_array_equal(np.append(*je.rule(model)), np.append(*je.rule(first)))


@pytest.mark.parametrize("mode", ["joint", "staged"])
def test_a_classifier_finds_an_island_on_the_wrong_side(key, mode):
    island = np.hypot(*(X - [0.5, -0.4]).T) < 0.22
    labels = ((X @ SLOPE > 0) ^ island).astype(int)
    model, info = je.fit_rule(key, X, labels, units=6, classes=2, mode=mode)
    right = je.predict_label(model, X) == labels
    first, _ = je.fit_softmax(je.basis.linear(X), X, labels, classes=2)
    # A staged rule keeps the tilt that the island gave the plain fit, and so its errors elsewhere.
    least = 0.96 if mode == "joint" else (je.predict_label(first, X) == labels)[~island].mean()
    assert info.ok and right[~island].mean() >= least and right[island].mean() > 0.85
    assert (je.explain(model, X)[0].argmax(axis=1) != labels)[island].all()
    same = (model.coef[:2] == first.coef).all() and (model.intercept == first.intercept).all()
    assert same == (mode == "staged")


def test_units_and_origin_do_not_matter_and_compile_nothing(key, no_compilation):
    je.fit_rule(key, X, Y, units=6)
    x, y = X * [1e-10, 1e3] + [0, 1.7e9], 1e10 * (Y + 20)
    with no_compilation():
        model, info = je.fit_rule(key, x, y, units=6)
    assert info.ok and je.metrics.rmse(je.predict(model, x) / 1e10 - 20, TRUTH) < 0.03
    np.testing.assert_allclose(je.rule(model)[0] * np.array([1e-20, 1e-7]), SLOPE, atol=0.02)


@pytest.mark.slow
def test_outputs_in_different_units_have_an_equal_say(key):
    places = np.array([[-0.5, 0.5], [0.5, 0.2]])
    bumps, units = np.exp(-cdist(X, places, "sqeuclidean") / 0.02), np.array([1e-6, 1e6])
    model, info = je.fit_rule(key, X, (X + bumps) * units, units=2, alpha=1e-3)
    assert info.ok
    np.testing.assert_allclose(np.asarray(je.predict(model, X)) / units, X + bumps, atol=0.01)


@pytest.mark.parametrize("slope", [0 * SLOPE, SLOPE])
def test_a_rule_with_no_exceptions_stays_exact(key, slope):
    model, info = je.fit_rule(key, X, X @ slope + 7, units=6)
    assert info.ok
    np.testing.assert_allclose(je.predict(model, X), X @ slope + 7, atol=1e-3)
    assert not je.exceptions(model, X).active.any()


def test_noise_alone_does_not_shrink_the_rule(key):
    model, info = je.fit_rule(key, X, X @ SLOPE + Y - TRUTH, units=6)
    assert info.ok
    np.testing.assert_allclose(je.rule(model)[0], SLOPE, atol=0.02)


@pytest.mark.slow
def test_a_sweep_ignores_rows_of_weight_zero_and_flags_members_alone(key):
    weights = np.float32(np.arange(1000) % 10 > 0)
    ys = np.float32([Y, np.where(weights, Y, 1e20), np.where(weights, np.nan, Y)])
    models, infos = jax.vmap(lambda y: je.fit_rule(key, X, y, units=6, weights=weights))(ys)
    assert infos.status.tolist() == [je.Status.OK, je.Status.OK, je.Status.BAD_INPUT]
    np.testing.assert_allclose(models.coef[1], models.coef[0], atol=1e-4)
    alone, info = je.fit_rule(key, X[weights > 0], Y[weights > 0], units=6)
    first = jax.tree.map(lambda leaf: leaf[0], models)
    np.testing.assert_allclose(je.predict(first, X), je.predict(alone, X), atol=2e-3)
    np.testing.assert_allclose(infos.slope_error[0], info.slope_error, rtol=1e-2)
    found = jax.vmap(je.exceptions, (0, None))(models, X)
    np.testing.assert_array_equal(found.rows[0], je.exceptions(first, X).rows)


@pytest.mark.slow
def test_the_derivative_matches_finite_differences(key, x64):
    @jax.jit
    @jax.value_and_grad
    def slope(alpha):
        return je.rule(je.fit_rule(key, X[:100], Y[:100], units=2, alpha=alpha, steps=5)[0])[0][0]

    expected = (slope(1 + 1e-5)[0] - slope(1 - 1e-5)[0]) / 2e-5
    np.testing.assert_allclose(slope(1.0)[1], expected, rtol=1e-4)


@pytest.mark.slow
def test_a_given_penalty_gives_the_public_loss_and_train_resumes(key):
    options = {"optimizer": optax.adam, "learning_rate": 1e-3, "steps": 30, "alpha": 0.01}
    model, info = je.fit_rule(key, X, Y, units=6, **options)
    assert info.alpha == np.float32(0.01) and info.losses.shape == (30,)
    np.testing.assert_allclose(info.loss, je.loss(model, X, Y, alpha=0.01), rtol=1e-3)
    _, later = je.train(model, X, Y, opt_state=info.opt_state, **options)
    assert later.ok and later.opt_state.step == 60
    wild, info = je.fit_rule(key, X, Y, units=6, **options | {"learning_rate": 1e3})
    assert info.status == je.Status.DIVERGED
    assert je.metrics.rmse(je.predict(wild, X), TRUTH) < 0.03


@pytest.mark.slow
def test_a_learning_rate_alone_asks_for_annealed_adam(key):
    searched, _ = je.fit_rule(key, X, Y, units=6)
    model, info = je.fit_rule(key, X, Y, units=6, learning_rate=0.01, steps=30)
    assert info.ok and info.steps == 30 and (model.coef != searched.coef).any()
    assert je.exceptions(model, X).active.sum() == 3
    assert je.metrics.rmse(je.predict(model, X), TRUTH) < 0.03
    with pytest.raises(ValueError, match="learning_rate"):
        je.fit_rule(key, X, Y, units=6, learning_rate=-1)


def test_the_text_says_when_the_units_ran_out(key):
    x, y, *_ = planted(0)
    y += np.exp(-(cdist(x, [[a, b] for a in (-0.9, 0.9) for b in (-0.9, 0.9)]) ** 2) / 0.01).sum(1)
    model, info = je.fit_rule(key, x, y, units=6)
    assert "Every unit is in use" in str(je.exceptions(model, x, info=info))


def test_all_units_keeps_every_unit_in_use(key):
    model, info = je.fit_rule(key, X, Y, units=6, all_units=True)
    assert info.ok and je.exceptions(model, X).active.all()
    assert je.metrics.rmse(je.predict(model, X), TRUTH) < 0.03


def test_folds_of_unequal_size_compile_once(key, no_compilation):
    je.exceptions(je.fit_rule(key, X, Y, units=6)[0], X)
    with no_compilation():
        for rows in 997, 950:
            je.exceptions(je.fit_rule(key, X[:rows], Y[:rows], units=6)[0], X[:rows])


def test_standard_errors_are_those_of_least_squares(key):
    model, info = je.fit_rule(key, X, Y, units=6)
    found = jax.device_get(je.exceptions(model, X, info=info))

    def curve(x, *p):
        bumps = np.reshape(p[3:], (3, 5))
        squares = np.square((x[:, None] - bumps[:, 1:3]) / bumps[:, 3:]).sum(axis=2)
        return x @ p[:2] + p[2] + np.exp(-squares / 2) @ bumps[:, 0]

    shapes = np.column_stack([found.height, found.center, found.width])[:3]
    start = np.r_[found.slope, found.offset, shapes.ravel()].astype(float)
    best, covariance = curve_fit(curve, X, Y, start)
    errors = np.sqrt(np.diag(covariance))
    assert (np.abs(start - best) < 0.2 * errors).all()
    np.testing.assert_allclose(found.slope_error, errors[:2], rtol=0.1)
    np.testing.assert_allclose(found.height_error[:3], errors[3::5], rtol=0.4)
    staged = je.fit_rule(key, X, X @ SLOPE + Y - TRUTH, units=6, mode="staged")[1]
    np.testing.assert_allclose(staged.slope_error, 0.05 / X.std(axis=0) / 1000**0.5, rtol=0.1)


def fit_planted(table, seed=0, **options):
    x = table.x(table.z)
    model, info = je.fit_rule(jax.random.key(seed), x, table.y * table.y_unit, **options)
    assert info.ok
    return model, jax.device_get(je.exceptions(model, x, info=info))


def inputs_of(found):
    return sorted(np.flatnonzero(width < np.inf).tolist() for width in found.width[found.active])


@pytest.mark.parametrize("kind", ["gaussian", "heavy", "uneven"])
@pytest.mark.parametrize("count", [0, 2, 4])
@pytest.mark.slow
def test_only_the_true_exceptions_are_found_each_on_its_own_inputs(kind, count):
    table = tables.plant(count, (2000, 6), count, kind)
    found = fit_planted(table)[1]
    assert inputs_of(found) == sorted(bump.inputs.tolist() for bump in table.bumps)
    assert (found.height[~found.active] == 0).all()
    assert (
        np.abs(found.slope - table.slope * table.y_unit / table.units) < 4 * found.slope_error
    ).all()


@pytest.mark.parametrize("size", [10, 1e3, 1e5])
def test_a_lone_outlier_is_no_exception_and_leaves_the_rule_alone(key, size):
    y = Y + size * (np.arange(1000) == 7)
    model, info = je.fit_rule(key, X, y, units=6)
    assert info.ok and je.exceptions(model, X).active.sum() == 3
    np.testing.assert_allclose(je.rule(model)[0], SLOPE, atol=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_units_and_the_order_of_rows_and_columns_change_nothing(seed):
    rng, table = np.random.default_rng(seed), tables.plant(10 + seed, (2000, 6), 3)
    rows, columns, x = rng.permutation(2000), rng.permutation(6), table.x(table.z)
    model, found = fit_planted(table)
    moved, _ = je.fit_rule(jax.random.key(0), table.z[rows][:, columns], 5 - table.y[rows])
    expected = np.asarray(je.predict(model, x)) / table.y_unit
    np.testing.assert_allclose(
        5 - je.predict(moved, table.z[:, columns]), expected, atol=0.05 * table.noise
    )
    again = je.exceptions(moved, table.z[:, columns])
    np.testing.assert_allclose(
        (again.width[:3] * table.units[None, columns]), found.width[:3, columns], rtol=0.02
    )


@pytest.mark.parametrize("seed", range(3))
def test_weights_act_as_repeats_and_neither_invents_evidence(key, seed):
    x, y, *_ = planted(seed)
    counts = np.random.default_rng(seed).permutation([0] * 500 + [1, 3] * 250)
    repeated, info = je.fit_rule(key, x.repeat(counts, 0), y.repeat(counts), units=6)
    for factor in 1, 1e-4, 1e3:
        weighted, other = je.fit_rule(key, x, y, units=6, weights=factor * counts)
        assert je.exceptions(weighted, x).active.sum() == 3
        np.testing.assert_allclose(je.predict(weighted, x), je.predict(repeated, x), atol=0.01)
        np.testing.assert_allclose(other.slope_error, info.slope_error, rtol=0.02)


@pytest.mark.parametrize("seed", range(2))
def test_two_classes_are_read_in_log_odds_whichever_comes_first(key, seed):
    rng = np.random.default_rng(seed)
    logits = X @ [1, -1] + 5 * np.exp(-np.square((X[:, 0] + 0.4) / 0.1) / 2) - 1
    labels = (rng.logistic(size=1000) < logits).astype(int)
    model, info = je.fit_rule(key, X, labels, units=6, classes=2)
    found = je.exceptions(model, X, info=info)
    assert inputs_of(found) == [[0]] and "log-odds of class 1" in str(found)
    assert abs(found.height[0] - 5) < 3 * found.height_error[0] < 2.5
    assert (np.abs(found.slope - np.array([1, -1])) < 3 * found.slope_error).all()
    swapped = je.exceptions(je.fit_rule(key, X, 1 - labels, units=6, classes=2)[0], X)
    np.testing.assert_allclose(swapped.height, -found.height, rtol=1e-2)


def test_exceptions_reads_a_known_model():
    units = je.basis.radial_at([[61, 1.2], [40, 0], [0, 0]], [[4, 0.3], [10, 1], [1, 1]])
    units = replace(units, log_widths=units.log_widths.at[1, 1].set(30))
    x = np.array([[61, 1.2], [65, 1.2], [67, 1.2], [40, 9], [50, 3]])
    basis = je.basis.concat(je.basis.linear(x, standardize=False), units)
    found = je.exceptions(je.Model(basis, np.array([0.5, -2, 2.9, -40, 0]), np.array(1234.5)), x)
    assert found.unit.tolist() == [1, 0, 2] and found.rows.tolist() == [2, 2, 0]
    assert str(found).splitlines() == [
        "Rule:",
        "  +1,230",
        "  +0.5 × x0",
        "  -2 × x1",
        "Exceptions:",
        "  -40 where x0 is 40 ± 10 (2 rows)",
        "  +2.9 where x0 is 61 ± 4 and x1 is 1.2 ± 0.3 (2 rows)",
    ]


def test_a_frame_is_read_in_its_names_and_levels(key, rng, tmp_path):
    frame = pd.DataFrame({"age": rng.uniform(20, 80, 1000), "sex": rng.choice(["f", "m"], 1000)})
    bump = np.exp(-np.square((frame.age - 61) / 4) / 2) * (frame.sex == "f")
    y = 0.1 * frame.age + 3 * bump + 0.01 * rng.normal(size=1000)
    je.save(tmp_path / "rule", je.fit_rule(key, frame, y, units=6)[0])
    model = je.load(tmp_path / "rule")
    lines = str(je.exceptions(model, frame[["sex", "age"]])).splitlines()
    assert lines[2] == "  +0.1 × age" and lines[3].endswith("× sex = m")
    assert lines[5:] == [f"  +3 where age is 61 ± 4 and sex is f ({(bump > 0.5).sum()} rows)"]
    np.testing.assert_allclose(je.explain(model, frame)[1], 3 * bump, atol=0.02)
    labels = np.where(rng.logistic(size=1000) < 6 * bump - 2, "yes", "no")
    model, _ = je.fit_rule(key, frame, labels, units=6)
    assert "log-odds of yes" in str(je.exceptions(model, frame))


def test_rule_and_explain_read_any_model_with_a_linear_part(rng):
    x, coef, intercept = 3 * X + 10, rng.normal(size=(6, 2)), rng.normal(size=2)
    radial = je.basis.radial_at(3 * PLACES + 10, 1.0)
    basis = je.basis.concat(radial, je.basis.constant(), je.basis.linear(x))
    model = je.Model(basis, coef, intercept)
    slope, offset = je.rule(model)
    np.testing.assert_allclose(slope, coef[4:] / x.std(axis=0)[:, None], rtol=1e-5)
    rule_part, exception_part = je.explain(model, x)
    np.testing.assert_allclose(rule_part, x @ np.asarray(slope) + np.asarray(offset), atol=1e-5)
    np.testing.assert_allclose(exception_part, je.features(radial, x) @ coef[:3], atol=1e-5)
    np.testing.assert_allclose(rule_part + exception_part, je.predict(model, x), atol=1e-5)


def test_misuse_is_refused(key):
    with pytest.raises(ValueError, match="mode is 'frozen'"):
        je.fit_rule(key, X, Y, mode="frozen")
    with pytest.raises(ValueError, match="y has 2 in row 2"):
        je.fit_rule(key, X, np.arange(1000) % 3, classes=2)
    with pytest.raises(TypeError, match="no linear part"):
        je.rule(je.Model(je.basis.constant(), np.ones(1), 0.0))
    with pytest.raises(TypeError, match="expected one set of plain Gaussian units"):
        je.exceptions(je.Model(je.basis.linear(X), np.ones(2), np.array(0.0)), X)
    with pytest.raises(TypeError, match="all_units is 'yes'"):
        je.fit_rule(key, X, Y, all_units="yes")


def test_a_column_of_many_levels_is_read_in_those_levels(rng):
    frame = pd.DataFrame({"town": [f"t{at % 50}" for at in range(500)]})
    encoder = je.table.encoder(frame, np.arange(500) % 50 + 0.01 * rng.normal(size=500))
    x, at = je.table.encode(encoder, frame[:50]), encoder.looked_up[0]
    units = je.basis.radial_at(0.7 * x[20:21] + 0.3 * x[21:22], 0.8)
    ignored = np.where(np.arange(x.shape[1]) == at, 0, 30)[None]
    basis = je.basis.concat(je.basis.linear(x), replace(units, log_widths=np.float32(ignored)))
    model = je.Model(basis, np.ones(x.shape[1] + 1), np.array(0.0), encoder=encoder)
    assert "± 0.8 (as for t20, t21)" in str(je.exceptions(model, frame))


def test_a_ramp_towards_an_empty_corner_is_no_exception(key):
    # The flank of a tall bump in the empty corner would fit this best.
    x = np.where(X.sum(axis=1, keepdims=True) > 0, -X, X)
    y = 10 * np.exp(-np.square(x - 0.6).sum(axis=1) / 0.5) + Y - TRUTH
    model, info = je.fit_rule(key, x, y, units=6)
    assert not je.exceptions(model, x).active.any() and info.interaction.tolist() == [0, 1]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_the_order_of_three_classes_changes_nothing(key, seed):
    rng = np.random.default_rng(seed)
    logits = X @ [[2, 0, -1], [0, 1, -1]]
    logits[:, 1] += 5 * np.exp(-np.square((X[:, 0] - 0.5) / 0.1) / 2)
    labels, order = (logits + rng.gumbel(size=(1000, 3))).argmax(axis=1), np.array([2, 0, 1])
    model, moved = (je.fit_rule(key, X, y, units=6, classes=3)[0] for y in (labels, order[labels]))
    assert inputs_of(je.exceptions(model, X)) == [[0]]
    np.testing.assert_allclose(
        je.predict_proba(moved, X)[:, order], je.predict_proba(model, X), atol=5e-3
    )


@pytest.mark.parametrize("classes", [None, 2])
@pytest.mark.parametrize("mode", ["joint", "staged"])
@pytest.mark.slow
def test_strict_promotion_and_the_transfer_guard_change_nothing(key, mode, classes):
    x, y = jax.device_put((X, Y if classes is None else 1 * (Y > 0)))

    def read():
        model, info = je.fit_rule(key, x, y, units=6, classes=classes, mode=mode)
        found = je.exceptions(model, x, info=info)
        return str(found), je.rule(model), je.explain(model, x)

    expected = read()
    with jax.numpy_dtype_promotion("strict"), jax.transfer_guard("disallow"):
        found = read()
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_a_gap_in_a_frame_is_a_term_of_the_rule(key, rng):
    age, gap = rng.uniform(20, 80, 1000), rng.random(1000) < 0.2
    bump = np.exp(-np.square((age - 61) / 4) / 2)
    y = np.where(gap, 7, 3 * bump) + 0.01 * rng.normal(size=1000)
    frame = pd.DataFrame({"age": np.where(gap, np.nan, age)})
    model, _ = je.fit_rule(key, frame, y, units=6)
    lines = str(je.exceptions(model, frame)).splitlines()
    assert lines[3].endswith("× age is missing") and len(lines) == 6
    assert lines[5].startswith("  +3 where age is 61 ± 4 (")
    np.testing.assert_allclose(je.predict(model, frame), y, atol=0.05)


def test_the_bar_reaches_its_end(key, capsys):
    assert je.fit_rule(key, X, Y, units=6, progress=True)[1].ok
    assert "100%" in capsys.readouterr().err


# Tables whose truth is not made of bumps. They have the shape of `X`, and so compile nothing.
TEN = 5 * X + 5
A, B = TEN.T
NOISE = np.random.default_rng(1).normal(size=1000)


def read(x, y, **options):
    model, info = je.fit_rule(jax.random.key(0), x, y, units=6, **options)
    assert info.ok
    return model, jax.device_get(je.exceptions(model, x, info=info))


def bump(values, center, width):
    return np.exp(-np.square((values - center) / width) / 2)


@pytest.mark.parametrize("noise", [0, 0.03, 1])
def test_a_parabola_is_one_curve_with_its_average_slope(noise):
    y = 0.2 * A**2 + noise * NOISE
    model, found = read(TEN, y)
    assert found.curved.tolist() == [True, False] and not found.active.any()
    assert abs(found.slope[0] - np.polyfit(A, 0.2 * A**2, 1)[0]) < 0.002 + 0.03 * noise
    assert abs(found.slope[0] - 2) < 3 * found.slope_error[0] < 0.1
    np.testing.assert_allclose(found.end_slopes[0], [0.2, 3.8], atol=0.05 + 0.6 * noise)
    assert "curved: slope +0." in str(found) and "Structure" not in str(found)
    np.testing.assert_allclose(found.shares.sum(), 1 - noise**2 / y.var(), atol=0.01)
    # The curve belongs to the rule, and has no line of its own.
    of_rule, rest = je.explain(model, TEN)
    assert je.metrics.rmse(of_rule, 0.2 * A**2) < 0.01 + 0.15 * noise and not rest.any()
    curve = np.asarray(of_rule) - TEN @ found.slope - found.offset
    np.testing.assert_allclose(np.polyfit(A, curve, 1), 0, atol=1e-3)


def test_a_threshold_is_one_curve_with_its_place_and_height():
    model, found = read(TEN, 3 * (A > 4.3) + B + 0.3 * NOISE)
    assert found.curved.tolist() == [True, False] and not found.active.any()
    (place,), (height,) = (
        found.step_at[found.step_height != 0],
        found.step_height[found.step_height != 0],
    )
    assert ((place < A) == (A > 4.3)).all() and abs(height - 3) < 0.12
    assert f"a step of {height:+.3g} at 4." in str(found)
    assert je.metrics.rmse(je.predict(model, TEN), 3 * (A > 4.3) + B) < 0.04


def test_a_kink_is_one_curve():
    found = read(TEN, np.abs(A - 4) + 0.05 * NOISE)[1]
    assert not found.active.any() and not found.step_height.any()
    np.testing.assert_allclose(found.end_slopes[0], [-1, 1], atol=0.1)


@pytest.mark.parametrize("noise", [0.03, 0.3])
@pytest.mark.parametrize("rate", [2, 3, 4])
def test_a_fast_sine_is_one_curve(rate, noise):
    found = read(TEN, np.sin(rate * A) + B + noise * NOISE)[1]
    assert found.curved.tolist() == [True, False] and not found.active.any()


def test_a_product_is_said_to_be_left():
    found = read(TEN, 0.2 * A * B + NOISE)[1]
    assert not found.active.any() and "Structure is left along x0 and x1," in str(found)
    assert (np.abs(found.slope - 1) < 3 * found.slope_error).all()


NORMAL = np.random.default_rng(2).normal(size=(1000, 2))


@pytest.mark.parametrize(
    ("truth", "slope"),
    [
        (lambda a, b: np.sin(a + b), [1 / np.e, 1 / np.e]),
        (lambda a, b: a + np.tanh(a * b), [1, 0]),
        (lambda a, b: np.maximum(a, b), [0.5, 0.5]),
    ],
)
def test_a_smooth_interaction_is_left_and_the_slopes_stay_true(truth, slope):
    # Wide bumps in the tails could fit each of these closely, by cancelling false slopes.
    y = truth(*NORMAL.T) + 0.1 * NOISE
    found = read(NORMAL, y)[1]
    assert found.interaction.tolist() == [0, 1] and found.rows[found.active].sum() < 100
    assert (np.abs(found.slope - slope) < 3 * found.slope_error).all()
    assert (found.slope_error < y.std() / 3).all()


def test_the_errors_cover_what_an_extreme_corner_does_to_the_slopes():
    # A few rows of this product are so extreme that they make an exception, which tilts the rule.
    found = read(NORMAL, NORMAL[:, 0] * NORMAL[:, 1] ** 2 + 0.1 * NOISE)[1]
    assert found.interaction.tolist() == [0, 1] and found.rows[found.active].sum() < 100
    assert (np.abs(found.slope - [1, 0]) < 3 * found.slope_error).all()


def test_an_exception_is_found_beside_a_stronger_interaction():
    y = 0.2 * A * B + 8 * bump(A, 5, 0.6) * bump(B, 3, 0.6) + 0.3 * NOISE
    found = read(TEN, y)[1]
    assert found.active.sum() == 1 and found.interaction.tolist() == [0, 1]
    np.testing.assert_allclose(found.center[0], [5, 3], atol=0.3)


FLAG = np.arange(1000) % 2


def test_a_slope_that_differs_by_a_flag_is_left():
    found = read(np.c_[A - 5, FLAG], 0.6 * (A - 5) * FLAG + 0.5 * NOISE)[1]
    assert found.interaction.tolist() == [0, 1] and np.isfinite(found.slope_error).all()
    assert (np.abs(found.slope - [0.3, 0]) < 3 * found.slope_error).all()


def test_a_bump_on_a_seventh_of_the_rows_is_an_exception():
    found = read(TEN, A + 4 * bump(A, 5, 1.8) * bump(B, 5, 1.8) + 0.5 * NOISE)[1]
    assert inputs_of(found) == [[0, 1]] and not found.curved.any() and found.rows[0] > 120


def test_a_curve_of_broad_bends_alone_is_the_one_that_was_searched():
    # In some of these draws, the search ends with the finer bends turned off.
    for seed in range(16):
        y = 0.2 * A**2 + np.random.default_rng(seed).normal(size=1000)
        model, _ = read(TEN, y)
        assert je.metrics.rmse(je.predict(model, TEN), 0.2 * A**2) < 0.2


def test_one_edited_copy_leaves_the_others_copies():
    x, y = np.tile(TEN[:250], (4, 1)), np.tile(A[:250] + NOISE[:250], 4)
    y[-1] += 0.01
    found = read(x, y)[1]
    assert not found.active.any() and not found.curved.any()


def test_bumps_on_one_input_are_exceptions_and_no_curve():
    found = read(TEN, A + 2 * bump(B, 3, 0.4) - 1.5 * bump(B, 7, 0.7) + 0.3 * NOISE)[1]
    assert inputs_of(found) == [[1], [1]] and not found.curved.any()
    np.testing.assert_allclose(np.sort(found.height[:2]), [-1.5, 2], atol=0.15)


BENT = 0.2 * A**2 + 2 * (B > 6) + 3 * bump(A, 5, 1) * bump(B, 3, 0.8) + 0.3 * NOISE


def test_curves_and_an_exception_are_told_apart_whatever_the_key_and_are_saved(tmp_path):
    model, found = read(TEN, BENT)
    assert found.curved.all() and inputs_of(found) == [[0, 1]]
    assert abs(found.height[0] - 3) < 3 * found.height_error[0] < 0.5
    np.testing.assert_array_equal(
        je.fit_rule(jax.random.key(7), TEN, BENT, units=6)[0].coef, model.coef
    )
    je.save(tmp_path / "rule", model)
    np.testing.assert_array_equal(
        je.predict(je.load(tmp_path / "rule"), TEN), je.predict(model, TEN)
    )
    # Beyond the rows, only the average slope goes on.
    far = je.predict(model, [[20.0, 8], [30, 8]])
    np.testing.assert_allclose(np.diff(far), 10 * found.slope[0], rtol=1e-4)


def test_staged_slopes_stay_the_plain_fits_beside_curves():
    model, found = read(TEN, BENT, mode="staged")
    plain = je.fit(je.basis.linear(TEN), TEN, BENT)[0]
    np.testing.assert_array_equal(np.append(*je.rule(model)), np.append(*je.rule(plain)))
    assert found.curved.all() and je.metrics.rmse(je.predict(model, TEN), BENT) < 0.35


def test_without_curves_exceptions_stay_local():
    model, found = read(TEN, 0.2 * A**2 + 0.3 * NOISE, curves=False)
    assert len(model.basis.parts) == 2 and not found.curved.any() and found.rows.max() <= 200
    assert abs(found.slope[0] - 2) < 3 * found.slope_error[0]


def test_exceptions_have_rows_near_their_tops_and_do_not_cancel():
    # Two tall bumps of opposite sign on one place would fit this ring best.
    ring = 9 * bump(A, 5, 0.8) * bump(B, 5, 0.8) - 9 * bump(A, 5, 0.65) * bump(B, 5, 0.65)
    model, found = read(TEN, A + ring + 0.1 * NOISE, curves=False)
    assert found.active.sum() > 1
    values = np.asarray(je.features(model.basis.parts[1], TEN), float)
    heights = np.asarray(model.coef[2:])
    values = values[:, heights != 0]
    effects = values * np.sign(heights[heights != 0])[None] / np.linalg.norm(values, axis=0)
    assert values.max(axis=0).min() > 0.7 and (effects.T @ effects).min() > -0.5


@pytest.mark.parametrize("far", [0, 8])
def test_two_far_outliers_hide_no_exception(far):
    x, y = X.copy(), Y.copy()
    x[:2, 0], y[:2] = x[:2, 0] + far, -30
    found = read(x, y)[1]
    assert found.active.sum() == 3
    assert cdist(PLACES, found.center[:3]).min(axis=1).max() < 0.06


def test_groups_keep_correlated_noise_from_passing_for_exceptions():
    x, invented, misses = np.c_[np.arange(1000), B], 0, []
    for seed in range(10):
        noise = lfilter([1], [1, -0.8], np.random.default_rng(seed).normal(size=1000))
        found = read(x, x @ [0.01, 1] + noise, groups=np.arange(1000) // 50)[1]
        invented += found.active.any() or found.curved.any()
        misses += list(np.abs(found.slope - [0.01, 1]) / found.slope_error)
    assert invented <= 1 and 0.5 < np.sqrt(np.mean(np.square(misses))) < 1.5
    # A true exception still stands out.
    y = x @ [0.01, 1] + noise + 8 * bump(B, 3, 0.4)
    assert inputs_of(read(x, y, groups=np.arange(1000) // 50)[1]) == [[1]]
    with pytest.raises(ValueError, match="groups has shape"):
        read(x, y, groups=[0, 1])


def test_an_exception_on_discrete_inputs_has_the_error_of_a_mean():
    x = np.c_[np.arange(1000) % 4, np.arange(1000) // 4 % 4]
    cell = (x == [1, 2]).all(axis=1)
    found = read(x, x @ [100, 50] + 600 * cell + 200 * NOISE)[1]
    assert found.rows[found.active].tolist() == [cell.sum()]
    assert 0.9 < found.height_error[0] / (200 / cell.sum() ** 0.5) < 2


def test_a_flag_on_one_row_has_the_error_of_one_row():
    found = read(np.c_[A, np.arange(1000) == 5], A + NOISE)[1]
    np.testing.assert_allclose(found.slope_error[1], 1, rtol=0.1)


def test_one_area_in_two_units_has_undetermined_slopes():
    found = read(np.c_[A, 10.7639 * A], A + NOISE)[1]
    assert np.isinf(found.slope_error).all() and str(found).count("undetermined") == 2


def test_a_flagged_fit_says_so_and_a_year_has_no_comma():
    _, found = read(np.c_[A + 2005, B], B + 3 * bump(A, 5, 0.4) + 0.01 * NOISE)
    assert "where x0 is 2010 ± 0.4" in str(found) and "flagged" not in str(found)
    assert "flagged DIVERGED" in str(replace(found, status=np.int32(je.Status.DIVERGED)))


@pytest.mark.slow
def test_a_table_of_prices_is_read_alike_from_both_halves(key, table):
    x, y, _ = table("california_housing")
    rows = np.random.default_rng(0).permutation(len(y))[:2000]
    x, y, scores = x[rows][:, [0, 1, 2, 3, 5, 7]], y[rows], []
    for half in np.arange(2000) % 2 == [[0], [1]]:
        model, info = je.fit_rule(key, x, y, weights=half)
        found = je.exceptions(model, x[half], info=info)
        assert info.ok and found.curved.any() and (found.rows[found.active] <= 200).all()
        scores.append(found.slope / found.slope_error)
    assert not ((np.max(scores, axis=0) > 3) & (np.min(scores, axis=0) < -3)).any()
