"""Four host devices, and two processes.

JAX fixes its devices when it starts, so the tests that need four run in a pytest of their own.
"""

import math
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxelm as je
from jaxelm.runtime.sharding import device_count
from jaxelm.runtime.stages import compiled
from tests.test_stream import distance, reference

ROOT = Path(__file__).parents[1]
ROWS, UNITS = 4 * 9001, 16
WIDTH = UNITS + 2
ON_FOUR_DEVICES = os.environ.get("JAX_NUM_CPU_DEVICES") == "4"


def run(*arguments, **settings):
    env = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu", **settings}
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(ON_FOUR_DEVICES, reason="already there")
@pytest.mark.slow
def test_on_four_devices():
    tests = f"{__file__}::TestFourDevices"
    assert " passed" in run("-m", "pytest", "-q", tests, JAX_NUM_CPU_DEVICES="4")


@pytest.mark.examples
def test_two_processes():
    script = ROOT / "examples" / "two_processes.py"
    if not runpy.run_path(script)["stays_on_loopback"]():
        pytest.skip("JAX's collectives would listen beyond the loopback address")
    assert float(run(script).split("2 processes differ from one device by")[1].split()[0]) < 1e-4


def largest_message(program):
    """The most numbers in any array that a collective of the compiled program gives."""
    pattern = r"= (.*?) (?:all-[a-z-]+|collective-[a-z-]+|reduce-scatter)\("
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(pattern, program.as_text())))
    return max((math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes), default=0)


def spread(kind, function, *arrays):
    """The function's result on arrays split four ways, and its largest message."""
    mesh = jax.make_mesh((4,), ("devices",), (kind,))
    arrays = jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("devices")))
    program = jax.jit(function).lower(*arrays).compile()
    return program(*arrays), largest_message(program)


both_kinds = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)


class TestFourDevices:
    __test__ = ON_FOUR_DEVICES

    @pytest.fixture(autouse=True)
    def rows(self, rng):
        self.x = rng.normal(size=(ROWS, 3)).astype(np.float32)
        self.y = np.sin(self.x[:, 0]) + self.x[:, 1] * self.x[:, 2]
        # One device holds nothing but rows of weight zero.
        self.weights = np.float32(rng.uniform(size=ROWS) * (np.arange(ROWS) >= ROWS // 4))
        self.basis = jax.device_get(je.basis.radial_at(self.x[:UNITS], 2.0))
        self.model = je.Model(self.basis, np.float32(rng.normal(size=UNITS)), np.float32(0))
        self.features = np.asarray(je.features(self.basis, self.x))

    def test_scores_and_intervals_take_rows_on_a_mesh(self, rng):
        def answers(x, y, chances, labels):
            bounds = je.predict_interval(self.model, self.x[:1], held_out=(x, y), adaptive=True)
            scores = je.metrics.log_loss, je.metrics.calibration_error
            return np.append(bounds, [score(chances, labels) for score in scores])

        rows = self.x[:64], self.y[:64], rng.dirichlet([1, 1], 64), rng.integers(2, size=64)
        mesh = jax.make_mesh((4,), ("devices",), (AxisType.Explicit,))
        placed = jax.device_put(rows, jax.NamedSharding(mesh, jax.P("devices")))
        np.testing.assert_allclose(answers(*placed), answers(*rows), rtol=1e-4)

    def test_the_measure_sees_gathered_rows(self):
        assert spread(AxisType.Auto, lambda y: y.sort(), self.y)[1] >= ROWS

    @both_kinds
    def test_predict_sends_nothing(self, kind):
        values, sent = spread(kind, lambda x: je.predict(self.model, x), self.x)
        assert sent == 0 and values.addressable_shards[0].data.shape == (ROWS // 4,)
        np.testing.assert_allclose(values, self.features @ self.model.coef, atol=1e-5)

    @pytest.mark.parametrize(
        ("kind", "method", "most"),
        [(AxisType.Explicit, "sketch", 1024 * WIDTH), (AxisType.Auto, "qr", 4 * WIDTH**2)],
    )
    def test_fit_sends_only_summaries_and_a_sample(self, kind, method, most):
        def fit(x, y, weights):
            return je.fit(self.basis, x, y, weights=weights, alpha=0.1, method=method)

        (model, info), sent = spread(kind, fit, self.x, self.y, self.weights)
        assert info.ok and model.coef.is_fully_replicated and 0 < sent <= most
        expected = reference(self.features, self.y, 0.1, self.weights)
        assert distance(je.predict(jax.device_get(model), self.x), expected) < 1e-4

    @pytest.mark.parametrize(
        ("kind", "batch_size"), [(AxisType.Explicit, None), (AxisType.Auto, 8)]
    )
    def test_train_sends_only_gradients_and_batches(self, kind, batch_size, key):
        def train(x, y, weights=None):
            options = {"steps": 3, "weights": weights, "key": key, "batch_size": batch_size}
            return je.train(self.model, x, y, optimizer=optax.sgd(0.1), **options)[0]

        arrays = (self.x, self.y) if batch_size else (self.x, self.y, self.weights)
        model, sent = spread(kind, train, *arrays)
        assert 0 < sent <= 8 * UNITS
        for pair in zip(jax.tree.leaves(model), jax.tree.leaves(train(*arrays)), strict=True):
            np.testing.assert_allclose(*pair, atol=1e-4)

    @pytest.mark.parametrize(("rows_on", "default"), [(0, 1), (1, 0), (None, 2)])
    def test_results_come_back_on_the_arguments_device_or_the_default(self, rows_on, default):
        devices, x, y = jax.devices(), self.x[:50], self.y[:50]
        if rows_on is not None:
            x, y = jax.device_put((x, y), devices[rows_on])
        with jax.default_device(devices[default]):
            results = je.predict(self.model, x), je.fit(self.basis, x, y, alpha=1.0)[0].coef
        wanted = devices[default if rows_on is None else rows_on]
        assert [result.devices() for result in results] == [{wanted}] * 2

    def test_plain_gradient_inside_a_mesh_of_two_axes(self):
        with jax.set_mesh(jax.make_mesh((2, 2), ("rows", "spare"))):
            x, y = jax.device_put((self.x[:-2], self.y[:-2]), jax.P("rows"))
            gradient = jax.grad(je.loss)(self.model, x, y)
        errors = (np.float64(self.features) @ self.model.coef - self.y)[:-2]
        expected = 2 * errors @ self.features[:-2] / len(errors)
        np.testing.assert_allclose(gradient.coef, expected, rtol=1e-4)

    def test_rows_are_dealt_only_to_the_devices_that_hold_them(self):
        """Needless lanes batch a factorisation on each device, on which JAX 0.10.2 can hang."""
        mesh = jax.make_mesh((2, 2), ("rows", "spare"))
        count = compiled()(lambda rows: 0 * rows.sum() + device_count(rows))
        for spec, expected in [(jax.P(), 1), (jax.P("rows"), 2), (jax.P(("rows", "spare")), 4)]:
            assert count(jax.device_put(self.y, jax.NamedSharding(mesh, spec))) == expected

    @both_kinds
    def test_sweep_is_split_over_its_members(self, kind):
        def fit(alpha):
            return je.fit(self.basis, self.x[:200], self.y[:200], alpha=alpha)[0]

        alphas = np.float32([0.01, 0.1, 1, 10])
        models, sent = spread(kind, jax.vmap(fit), alphas)
        assert sent <= 1 and models.coef.addressable_shards[0].data.shape == (1, UNITS)
        fitted = self.features[:200] @ np.asarray(models.coef).T + np.asarray(models.intercept)
        for alpha, values in zip(alphas, fitted.T, strict=True):
            assert distance(values, reference(self.features[:200], self.y[:200], alpha)) < 1e-4
