import _thread
import inspect
import signal
import threading
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.linear_model import PoissonRegressor, QuantileRegressor

import jaxelm as je
from jaxelm import Status
from jaxelm.training.descent import Point, descend
from jaxelm.training.optimizers import check_optimizer

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (60, 2)).astype(np.float32)
Y = (X[:, 0] + 2 * np.exp(-np.square(X - 0.3).sum(axis=1) / 0.2)).astype(np.float32)
LABELS = np.digitize(Y, [0, 1])
CENTERS = np.float32([[0, 0], [-0.5, 0.5], [0.5, -0.5]])
ADAM = {"optimizer": optax.adam, "learning_rate": 0.03, "steps": 200}
ONES = np.ones(60, np.float32)


def start(x=X, y=Y, centers=CENTERS, width=0.5, **options):
    basis = je.basis.concat(
        je.basis.linear(x), je.basis.radial_at(centers, width * np.ones(3, "f"))
    )
    return je.fit(basis, x, y, alpha=0.1, **options)[0]


def approx(value, rel):
    return pytest.approx(float(value), rel=rel)


def assert_same(a, b, **tolerance):
    check = partial(np.testing.assert_allclose, **tolerance or {"rtol": 0})
    jax.tree.map(check, a, b)


def test_training_follows_a_plain_optax_loop():
    model = start()
    model = replace(model, coef=model.coef / 2)
    trained, info = je.train(model, X, Y, alpha=0.1, **ADAM)
    params, rebuild = je.partition(model)
    optimizer = optax.adam(0.03)

    def step(carry, _):
        params, state = carry
        value, gradient = jax.value_and_grad(lambda p: je.loss(rebuild(p), X, Y, alpha=0.1))(params)
        updates, state = optimizer.update(gradient, state)
        return (optax.apply_updates(params, updates), state), value

    losses = jax.lax.scan(step, (params, optimizer.init(params)), length=30)[1]
    np.testing.assert_allclose(info.losses[:30], losses, rtol=1e-3)
    assert info.ok and info.steps == 200 and info.alpha == np.float32(0.1)
    assert info.loss == approx(je.loss(trained, X, Y, alpha=0.1), rel=1e-4)
    assert info.loss < info.losses[0] / 10
    assert trained.coef.dtype == info.losses.dtype == np.float32
    assert_same(trained.basis.parts[1].scaler, model.basis.parts[1].scaler)


def test_new_values_compile_nothing(no_compilation):
    model = start()
    je.train(model, X, Y, alpha=0.1, **ADAM)
    with no_compilation():
        je.train(model, -X, 2 * Y, alpha=0.5, **ADAM | {"learning_rate": 0.01})


@pytest.mark.parametrize(("x_unit", "y_unit", "origin"), [(1e-10, 1e10, 0), (1e10, 1e-10, 100)])
def test_units_and_origin_do_not_matter(x_unit, y_unit, origin):
    expected = je.predict(je.train(start(), X, Y, alpha=0.1, **ADAM)[0], X)
    x, y = (X + origin) * x_unit, (Y + origin) * y_unit
    model = start(x, y, (CENTERS + origin) * x_unit, 0.5 * x_unit)
    trained, info = je.train(model, x, y, alpha=0.1, **ADAM)
    assert info.ok
    np.testing.assert_allclose(je.predict(trained, x) / y_unit - origin, expected, atol=5e-3)


def test_constant_targets_stay_fitted():
    trained, info = je.train(start(y=7 * ONES), X, 7 * ONES, alpha=0.1, **ADAM)
    assert info.ok
    np.testing.assert_allclose(je.predict(trained, X), 7, rtol=1e-6)


def test_a_sweep_matches_a_loop_and_flags_members_alone():
    model, rates = start(), np.float32([0, 0.05, 1e3, np.nan])
    run = partial(je.train, model, X, Y, optimizer=optax.sgd, steps=50)
    models, infos = jax.vmap(lambda rate: run(learning_rate=rate))(rates)
    assert infos.status.tolist() == [Status.OK, Status.OK, Status.DIVERGED, Status.BAD_INPUT]
    for member, rate in enumerate(rates[:3]):
        alone = run(learning_rate=rate)[0]
        assert_same(jax.tree.map(lambda a, i=member: a[i], models), alone, rtol=1e-4, atol=1e-6)
    # No rate, and one that diverges, both leave the start as the best model.
    np.testing.assert_allclose(models.coef[::2], [model.coef] * 2, rtol=1e-6)
    assert np.isnan(models.coef[3]).all()


def test_a_run_that_ends_at_a_few_times_its_start_is_flagged_and_gives_its_start():
    # On squared errors, a step of plain gradient descent on the intercept multiplies its error by
    # 1 - 2·rate. An error of one deviation makes the loss about 1, and the last of these about 4.
    model = start()
    model = replace(model, intercept=model.intercept + Y.std())
    run = partial(je.train, model, X, Y, optimizer=optax.sgd, steps=1, freeze=["basis", "coef"])
    assert run(learning_rate=0.9)[1].ok
    trained, info = run(learning_rate=1.5)
    assert info.status == Status.DIVERGED and info.loss == approx(info.losses[0], rel=1e-5)
    assert trained.intercept == approx(model.intercept, rel=1e-5)


def test_a_large_step_leaves_widths_positive():
    trained, _ = je.train(start(width=0.1), X, Y, alpha=0.1, **ADAM | {"learning_rate": 1.0})
    assert (trained.basis.parts[1].widths > 0).all() and np.isfinite(trained.coef).all()


@pytest.mark.parametrize("freeze", ["basis", ("widths", "coef")])
def test_frozen_parts_survive_weight_decay(freeze):
    def parts(model):
        radial = model.basis.parts[1]
        arrays = (
            radial.locations,
            radial.log_widths,
            model.coef[:2],
            model.coef[2:],
            model.intercept,
        )
        return dict(zip(["centers", "widths", "slope", "heights", "offset"], arrays, strict=True))

    model = start()
    decay = optax.MultiSteps(optax.adamw(0.05, weight_decay=0.5), 2)
    trained, _ = je.train(model, X, Y, optimizer=decay, steps=5, freeze=freeze)
    kept = {name for name, old in parts(model).items() if (parts(trained)[name] == old).all()}
    assert kept == ({"centers", "widths"} if freeze == "basis" else {"widths", "slope", "heights"})


def test_resuming_continues_the_batches_and_the_moments(key):
    run = partial(je.train, x=X, y=Y, key=key, batch_size=16, **ADAM | {"steps": 20})
    half, info = run(start())
    resumed, later = run(half, opt_state=info.opt_state)
    whole, both = run(start(), steps=40)
    assert_same(resumed, whole, rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(np.append(info.losses, later.losses), both.losses, rtol=1e-3)
    assert both.loss == approx(je.loss(whole, X, Y), rel=1e-4)
    assert (run(start(), key=jax.random.key(1))[1].losses != info.losses).all()
    with pytest.raises(ValueError, match="opt_state does not fit"):
        run(half, opt_state=info.opt_state, freeze="centers")


def test_batches_follow_the_weights_and_skip_rows_of_weight_zero(key):
    model, weights = start(), np.float32(np.arange(60) % 3) ** 3
    run = partial(je.train, model, key=key, batch_size=32, weights=weights, **ADAM)
    still = run(X, Y, learning_rate=0.0)[1]
    assert still.losses.mean() == approx(je.loss(model, X, Y, weights=weights), rel=0.06)
    x, y = X.copy(), Y.copy()
    x[::3], y[::3] = 1e30, -1e30
    assert_same(run(x, y)[0], run(X, Y)[0], rtol=1e-4, atol=1e-5)


def test_early_stopping_returns_the_best_model():
    model = start()
    # These targets lie between the start's and the training set's, so the loss on them turns.
    held_out = X, (Y + np.asarray(je.predict(model, X))) / 2
    trained, info = je.train(model, X, Y, validation=held_out, patience=10, **ADAM)
    best = info.validation_losses.argmin()
    assert info.ok and best > 0 and info.steps == best + 10
    assert je.loss(trained, *held_out) == approx(info.validation_losses[best], rel=1e-4)
    assert info.loss == info.losses[best] and (info.losses[best + 10 :] == info.losses[-1]).all()


def test_a_classifier_is_trained_on_cross_entropy():
    trained, info = je.train(start(y=LABELS, classes=3), X, LABELS, **ADAM)
    given = np.asarray(je.predict_proba(trained, X))[np.arange(60), LABELS]
    assert info.ok and info.loss == approx(-np.log(given).mean(), rel=1e-3)
    assert info.loss < info.losses[0] / 4


def test_variable_projection_ends_on_the_closed_form():
    options = ADAM | {"steps": 60, "alpha": 0.1}
    trained, info = je.train(start(), X, Y, solve_readout=True, **options)
    refitted, _ = je.fit(trained.basis, X, Y, alpha=0.1)
    assert info.ok and info.loss < info.losses[0] / 10
    np.testing.assert_allclose(trained.coef, refitted.coef, atol=1e-4)


def test_variable_projection_on_batches_with_pooled_widths(key):
    x = np.column_stack([X, np.random.default_rng(1).uniform(-1, 1, 60)]).astype(np.float32)
    y = np.sin(4 * x[:, 0])
    model = je.fit(je.basis.radial_at(x[:8], np.ones((8, 3), "f")), x, y, alpha=1e-3)[0]
    options = ADAM | {"alpha": 1e-3, "key": key, "batch_size": 32, "solve_readout": True}
    changes = []
    for pooling in 0.0, 1e4:
        trained, info = je.train(model, x, y, pool_widths=pooling, **options)
        changes.append(np.log(trained.basis.widths))
        assert info.ok and info.loss == approx(je.loss(trained, x, y, alpha=1e-3), rel=1e-2)
    refitted = je.fit(trained.basis, x, y, alpha=1e-3)[0]
    np.testing.assert_allclose(je.predict(trained, x), je.predict(refitted, x), atol=1e-3)
    # The units learn together that only the first input matters.
    assert changes[1].std(axis=0).max() < changes[0].std(axis=0).max() / 5
    assert (changes[1][:, 1:] > changes[1][:, :1] + 1).all()


def pinball(outputs, y):
    return jnp.maximum(0.9 * (y - outputs), 0.1 * (outputs - y))


def poisson(outputs, y):
    return jnp.exp(outputs) - y * outputs


@pytest.mark.parametrize(
    ("loss", "reference"),
    [(pinball, QuantileRegressor(quantile=0.9, alpha=0)), (poisson, PoissonRegressor(alpha=0))],
)
def test_other_losses_reach_scikit_learns_answers(loss, reference):
    y = np.float32(np.random.default_rng(2).poisson(np.exp(2 + X[:, 0])))
    model = je.Model(je.basis.linear(X, standardize=False), np.zeros(2, "f"), np.float32(0))
    schedule = optax.adam(optax.cosine_decay_schedule(0.1, 2000))
    trained, info = je.train(model, X, y, loss=loss, optimizer=schedule, steps=2000)
    assert info.ok and info.loss == approx(np.mean(loss(je.predict(trained, X), y)), rel=1e-4)
    assert info.loss == approx(je.loss(trained, X, y, loss=loss), rel=1e-4)
    np.testing.assert_allclose(trained.coef, reference.fit(X, y).coef_, atol=0.02)


def test_a_loss_may_be_swept_and_differentiated_in_its_own_parameter():
    model = je.Model(je.basis.linear(X), np.zeros(2, "f"), np.float32(0))

    def intercept(level):
        def tilted(outputs, y):
            return (outputs - y - level) ** 2

        return je.train(model, X, Y, loss=tilted, **ADAM)[0].intercept

    levels = np.float32([-0.5, 1])
    found, slopes = jax.jit(jax.vmap(jax.value_and_grad(intercept)))(levels)
    np.testing.assert_allclose(found, Y.mean() + levels, atol=1e-3)
    np.testing.assert_allclose(slopes, 1, atol=1e-2)


def test_a_classifiers_loss_gets_logits_and_labels():
    model, loss = start(y=LABELS, classes=3), optax.softmax_cross_entropy_with_integer_labels
    assert je.loss(model, X, LABELS, loss=loss) == approx(je.loss(model, X, LABELS), rel=1e-5)


def test_neurons_move_only_when_asked():
    layer = je.basis.neurons(np.eye(2, dtype="f"), np.zeros(2, "f"), activation="tanh")
    y = np.tanh(2 * X[:, 0] - X[:, 1] + 0.5)
    model = je.fit(layer, X, y, alpha=0.01)[0]
    fixed, before = je.train(model, X, y, **ADAM)
    moved, after = je.train(model, X, y, move_neurons=True, **ADAM)
    assert_same(fixed.basis, layer)
    assert after.ok and type(moved.basis) is type(layer)
    assert je.loss(moved, X, y) < before.loss / 20


def test_other_row_counts_compile_nothing(no_compilation, capsys):
    model = start()
    je.train(model, X, Y, alpha=0.1, **ADAM), je.loss(model, X, Y)
    with no_compilation():
        trained, info = je.train(model, X[:51], Y[:51], alpha=0.1, progress=True, **ADAM)
        plain = je.loss(trained, X[:51], Y[:51])
    assert "200/200" in capsys.readouterr().err
    assert plain == approx(np.mean((je.predict(trained, X[:51]) - Y[:51]) ** 2), rel=1e-3)
    assert info.loss == approx(plain + 0.1 * np.sum(trained.coef**2) / 51, rel=1e-3)


def test_a_model_keeps_its_columns_and_labels():
    frame = pd.DataFrame(X, columns=["a", "b"])
    names = np.array(["no", "yes"])[1 * (Y > 0)]
    model = je.fit_elm(jax.random.key(0), frame, names, units=4)[0]
    turned = frame[["b", "a"]]
    trained, info = je.train(model, turned, names, validation=(turned, names), **ADAM)
    assert info.ok and np.mean(je.predict_label(trained, frame) == names) > 0.9
    assert je.loss(trained, turned, names) == approx(info.validation_losses.min(), rel=1e-2)
    params, rebuild = je.partition(trained)
    assert (je.predict_label(rebuild(params), turned) == je.predict_label(trained, frame)).all()


def on_a_line(optimizer, solved, steps=300):
    model = je.fit(je.basis.linear(X), X, Y, alpha=0.0)[0]
    best = je.loss(model, X, Y)
    model = model if solved else replace(model, coef=model.coef / 2)
    trained, info = je.train(model, X, Y, optimizer=optimizer, steps=steps)
    return trained, info, best


@pytest.mark.parametrize(
    "optimizer", [optax.contrib.prodigy(), optax.contrib.dadapt_adamw(), optax.sm3(0.01)]
)
def test_optimisers_start_from_a_solved_readout(optimizer):
    _, info, best = on_a_line(optimizer, solved=True)
    assert info.ok and info.loss == approx(best, rel=0.05)


def exported_optimisers():
    """Whatever optax exports that takes a learning rate, and is more than a part of one."""
    found = {**vars(optax), **vars(optax.contrib)}
    composed = {
        "sam": lambda rate: optax.contrib.sam(optax.sgd(rate), optax.sgd(rate)),
        "opaque sam": lambda rate: optax.contrib.sam(
            optax.sgd(rate), optax.sgd(rate), opaque_mode=True
        ),
        "lookahead": lambda rate: optax.lookahead(optax.sgd(rate), 5, 0.5),
        "polyak_sgd": optax.polyak_sgd,
    }
    return list(composed.items()) + sorted(
        (name, make)
        for name, make in found.items()
        if inspect.isfunction(make)
        and next(iter(inspect.signature(make).parameters), None) == "learning_rate"
        and not name.startswith("scale_by")
    )


@pytest.mark.parametrize(
    ("name", "make"), exported_optimisers(), ids=lambda part: str(part)[:30] * isinstance(part, str)
)
def test_every_optimiser_descends_or_says_what_to_do(name, make):
    def objective(params, step):
        def loss(params):
            return sum(jnp.square(leaf - 2).mean() for leaf in params.values())

        return Point(*jax.value_and_grad(loss)(params))

    params = {"coef": np.float32([[1, 0], [0, 1]]), "intercept": np.ones(1, "f")}
    try:
        with jax.numpy_rank_promotion("allow"):
            arguments = jax.tree_util.Partial(objective), params, check_optimizer(make, 0.05), 20
            _, (losses, _) = jax.jit(lambda: descend(*arguments))()
    except ValueError as error:
        assert "jaxelm.partition" in str(error)
    else:
        assert losses[-1] < losses[0]


def test_a_scalar_parameter_keeps_its_shape():
    model = je.fit(Bend(np.float32(1)), X, np.tanh(2 * X[:, 0]), alpha=0.0)[0]
    trained, info = je.train(model, X, np.tanh(2 * X[:, 0]), **ADAM)
    assert info.ok and trained.basis.gain.shape == () and trained.basis.gain > 1.5


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bend(je.basis.Basis):
    gain: jax.Array

    def __call__(self, x):
        return jnp.tanh(self.gain * x)


@pytest.mark.parametrize("recipe", [False, True], ids=["train", "fit_rbf"])
@pytest.mark.slow
@pytest.mark.usefixtures("no_collection")
def test_an_endless_run_can_be_interrupted(recipe, key):
    run = partial(je.fit_rbf, key) if recipe else partial(je.train, start())
    before, threads = run(X, Y, **ADAM)[1].loss, set(threading.enumerate())
    # A process in the background starts out ignoring the signal.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        run(X, Y, **ADAM | {"steps": 10**9})
    signal.signal(signal.SIGINT, handler)
    for thread in set(threading.enumerate()) - threads:
        thread.join(300)
        assert not thread.is_alive()
    assert run(X, Y, **ADAM)[1].loss == before


def test_a_schedule_free_optimiser_answers_with_its_average():
    optimizer = optax.contrib.schedule_free_sgd(0.1, b1=0.5)
    trained = on_a_line(optimizer, solved=False, steps=5)[0]
    model = je.fit(je.basis.linear(X), X, Y, alpha=0.0)[0]
    params, rebuild = je.partition(replace(model, coef=model.coef / 2))
    state = optimizer.init(params)
    for _ in range(5):
        gradient = jax.grad(lambda p: je.loss(rebuild(p), X, Y) / Y.var())(params)
        updates, state = optimizer.update(gradient, state, params)
        params = optax.apply_updates(params, updates)
    expected = rebuild(optax.contrib.schedule_free_eval_params(state, params)).coef
    np.testing.assert_allclose(trained.coef, expected, rtol=1e-4)
    assert not np.allclose(rebuild(params).coef, expected, rtol=1e-3)


@pytest.mark.slow
def test_the_derivative_of_training_matches_finite_differences(x64):
    x, y = X.astype(float), Y.astype(float)

    @jax.jit
    @jax.value_and_grad
    def final_loss(numbers):
        width, rate, alpha = numbers
        model = je.Model(je.basis.radial_at(x[:3], width), np.array([1.0, 0, -1]), 0.0)
        options = {"optimizer": optax.adam, "learning_rate": rate, "alpha": alpha, "steps": 10}
        return je.train(model, x, y, **options)[1].loss

    at = np.array([0.5, 0.03, 0.1])
    expected = [(final_loss(at + h)[0] - final_loss(at - h)[0]) / 2e-6 for h in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(final_loss(at)[1], expected, rtol=1e-5)


ANNEALED = optax.adam(optax.cosine_decay_schedule(0.01, 20_000), b2=0.99)
RECIPES = [
    {"optimizer": ANNEALED, "steps": 20_000},
    {"optimizer": optax.lbfgs(), "steps": 100, "solve_readout": True},
]


@pytest.mark.parametrize("options", RECIPES)
@pytest.mark.parametrize(("area", "width", "center"), [(1, 10, 500), (1.5, 5, 450)])
@pytest.mark.slow
def test_nists_certified_eckerle4_is_reached(data_folder, x64, area, width, center, options):
    y, x = np.loadtxt(data_folder / "nist" / "Eckerle4.dat", skiprows=60).T
    model = je.Model(je.basis.radial_at([center], width), np.array([area / width]), 0.0)
    trained, info = je.train(model, x, y, freeze="intercept", **options)
    assert info.ok and trained.intercept == 0
    assert np.square(je.predict(trained, x) - y).sum() == approx(1.4635887487e-3, rel=1e-8)
    assert trained.basis.centers.item() == approx(451.54121844, rel=1e-7)
    assert trained.basis.widths.item() == approx(4.0888321754, rel=1e-6)


def test_traced_bad_input_is_flagged():
    def status(x, y, weights, alpha):
        return je.train(model, x, y, weights=weights, alpha=alpha, **ADAM)[1].status

    model = start()
    sweep = [np.stack([part] * 6) for part in (X, Y, ONES, np.float32(0))]
    sweep[0][1, 5], sweep[1][2, 5], sweep[2][3, 5], sweep[2][4], sweep[3][5] = (
        np.inf,
        np.nan,
        -1,
        0,
        -1,
    )
    assert jax.vmap(status)(*sweep).tolist() == [Status.OK] + 5 * [Status.BAD_INPUT]
    broken = replace(model, coef=model.coef * np.nan)
    assert not je.train(broken, X, Y, alpha=0.1, **ADAM)[1].ok


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": Y[:, None]}, r"y has shape \(60, 1\); expected \(60,\)"),
        ({"y": np.where(np.arange(60) == 4, np.nan, Y)}, "y has nan in row 4"),
        ({"x": X[:, :1]}, "x has 1 inputs"),
        ({"alpha": None}, "alpha is None"),
        ({"alpha": -1}, "alpha is -1"),
        ({"optimizer": "adam"}, "expected an optax optimiser"),
        ({"optimizer": optax.adam(0.1)}, "which has its own"),
        ({"learning_rate": None}, "expected learning_rate"),
        ({"learning_rate": optax.constant_schedule(0.1)}, "is a schedule"),
        ({"steps": 1.5}, "steps is 1.5"),
        ({"batch_size": 8}, "key is a NoneType"),
        ({"freeze": "centres"}, "freeze is 'centres'"),
        ({"freeze": None}, "freeze is None"),
        ({"freeze": ["basis", "coef", "intercept"]}, "something left to train"),
        ({"solve_readout": True, "max_bytes": 100}, "max_bytes"),
        ({"loss": "huber"}, "expected a function"),
        ({"loss": lambda outputs, y: jnp.mean(outputs - y)}, "a value for each row"),
        ({"loss": pinball, "solve_readout": True}, "another loss"),
        ({"move_neurons": True}, "no free hidden layer"),
        ({"pool_widths": -1}, "pool_widths is -1"),
        ({"optimizer": optax.contrib.sophia, "learning_rate": 0.1}, "jaxelm.partition"),
        (
            {"optimizer": optax.lookahead(optax.sgd(0.1), 2, 0.5), "learning_rate": None},
            "partition",
        ),
        ({"patience": 3}, "without validation"),
        ({"validation": (X, Y[:3])}, "In validation, y has shape"),
        ({"solve_readout": True, "freeze": "coef"}, "solve_readout came with"),
    ],
)
def test_misuse_is_refused(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        je.train(start(), **{"x": X, "y": Y} | ADAM | change)
