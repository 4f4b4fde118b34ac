"""How calls are run. For the accelerator's side of it, the CPU poses as one."""

import contextlib
import math
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxelm as je
from jaxelm.linalg import products
from jaxelm.runtime import placement, stages
from jaxelm.runtime.threads import parallel_map

KEY, RNG, ROWS = jax.random.key(0), np.random.default_rng(0), 20_011
X = np.float32(RNG.normal(size=(ROWS, 5)))
Y = np.sin(X[:, 0]) + np.float32(0.1 * RNG.normal(size=ROWS))
BASIS = je.basis.neurons(X[:7].T, Y[:7], activation="tanh")
MODEL = je.Model(BASIS, *jax.device_put((Y[:7], Y[0])))


def test_only_the_runtime_knows_how_a_call_is_run():
    words = r"is_plain|on_host|Tracer|default_backend|local_devices|Thread|compiler_options"
    package = Path(je.__file__).parent
    knowing = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if re.search(words, path.read_text(encoding="utf-8"))
    }
    assert "runtime/stages.py" in knowing
    # A check of the arguments must know whether their values can be seen.
    assert {name for name in knowing if not name.startswith("runtime/")} == {"core/checks.py"}


@pytest.fixture
def traffic(monkeypatch, capfd):
    """A context that counts the numbers sent to a posing accelerator, and the reads from it."""

    @contextlib.contextmanager
    def count():
        seen, array = SimpleNamespace(reads=[]), type(jnp.zeros(()))

        def noting(function):
            def read(value, *args, **kwargs):
                if isinstance(value, array):
                    seen.reads.append(value.size)
                return function(value, *args, **kwargs)

            return read

        with monkeypatch.context() as patch:
            patch.setattr(placement, "_HOST_PLATFORM", None)
            guard = jax.transfer_guard_host_to_device
            patch.setattr(jax, "transfer_guard", lambda _: guard("log_explicit"))
            patch.setattr(array, "_value", property(noting(array._value.fget)))
            for name in "asarray", "array":
                patch.setattr(np, name, noting(getattr(np, name)))
            capfd.readouterr()
            with guard("log_explicit"):
                yield seen
        shapes = re.findall(
            r"host-to-device transfer: aval=\S*?\[([\d,]*)\]", capfd.readouterr().err
        )
        seen.sent = sum(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)

    return count


CALLS = {
    "fit_elm": lambda x, y: je.fit_elm(KEY, x, y, units=7, method="sketch")[0].coef,
    "predict": lambda x, y: je.predict(MODEL, x),
    "train": lambda x, y: je.train(MODEL, x, y, optimizer=SGD, steps=3)[0].coef,
    "stream": lambda x, y: je.stream.fit(BASIS, [(x, y)], alpha=1.0)[0].coef,
}
SGD = optax.sgd(0.1)


@pytest.mark.parametrize("name", CALLS)
def test_rows_go_to_an_accelerator_once_and_stay_there(name, traffic):
    on_device = jax.device_put((X, Y))
    with traffic() as from_host:
        first = CALLS[name](X, Y)
    with traffic() as from_device:
        second = CALLS[name](*on_device)
    assert X.size <= from_host.sent < 1.05 * (X.size + Y.size)
    assert from_device.sent < ROWS / 10
    # The host waits for a few flags and a loss curve, however many rows there are.
    for seen in from_host, from_device:
        assert len(seen.reads) < 25 and max(seen.reads, default=0) < ROWS / 4
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, CALLS[name](X, Y), rtol=1e-3, atol=1e-4)


def test_the_count_sees_a_download(traffic):
    rows = jax.device_put(X)
    with traffic() as seen:
        np.asarray(rows)
    assert X.size in seen.reads


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("enable_x64", True),
        ("default_matmul_precision", "highest"),
        ("disable_jit", True),
        ("debug_nans", True),
    ],
)
def test_threads_keep_the_callers_settings(name, value):
    with getattr(jax, name)(value):
        found = parallel_map(lambda _: jax.config.values[f"jax_{name}"] == value, range(3))
        assert list(found) == [True] * 3


def test_a_compiler_option_that_xla_has_dropped_costs_time_only(monkeypatch):
    monkeypatch.setitem(stages._QUICK, "xla_an_option_of_the_past", True)
    assert stages.compiled(cold=True)(lambda a: a + 1)(np.float32(1)) == 2


def test_a_list_of_masked_rows_is_refused():
    rows = list(np.ma.masked_greater(X[:20], 1))
    with pytest.raises(ValueError, match="x has masked entries"):
        je.predict(MODEL, rows)
    with pytest.raises(ValueError, match="y has masked entries"):
        je.fit(BASIS, X[:3], [1.0, np.ma.masked, 2.0])


def test_the_error_estimate_holds_if_an_accelerator_adds_terms_one_by_one(monkeypatch):
    def one_by_one(a, b, least):
        assert a.shape[1] <= 2048
        start = jnp.zeros((len(a), b.shape[1]), a.dtype)
        return jax.lax.scan(lambda sum, row: (sum + jnp.outer(*row), None), start, (a.T, b))[0]

    monkeypatch.setattr(placement, "_HOST_PLATFORM", None)
    monkeypatch.setattr(products, "thin_matmul", one_by_one)
    # No other test has this shape, so no program that is compiled here is used again.
    a = np.float32(1 + RNG.normal(size=(131_072, 11)) / 8)
    b = a @ np.float32(RNG.normal(size=11))
    coef, info = je.ridge(a, b, 0.0, method="cholesky")
    exact = np.linalg.lstsq(np.float64(a), np.float64(b))[0]
    assert info.ok and np.linalg.norm(a @ (coef - exact)) / np.linalg.norm(b) < info.error
