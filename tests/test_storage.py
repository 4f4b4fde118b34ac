"""Files: round trips, the fixtures of each version, and damage."""

import dataclasses
import importlib
import inspect
import json
import os
import pkgutil
import struct
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import safetensors.numpy

import jaxelm as je
from jaxelm.basis.base import PreciseBasis
from jaxelm.basis.combined import Captured, Composite
from jaxelm.files import description, storage
from jaxelm.geometry.scaling import Scaler
from jaxelm.training.forms import Form

FIXTURES = Path(__file__).parent / "fixtures"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
X = np.float32(EXPECTED["x"])
CUSTOM = {"first": lambda row: jnp.cos(row[0]), "layer": lambda p, x: jnp.tanh(x @ p["w"])}
FRAME = pd.DataFrame(
    {
        "size": [0.5, None],
        "shop": ["s3", "new"],
        "side": ["up", None],
        "grade": ["high", "low"],
        "day": ["2024-02-01T12:00+01:00", "2025-01-01T00:00Z"],
    }
)
NAMED = pd.DataFrame({"a": [1, -999], "shop": ["s3", "s14"]})


def train(model, opt_state=None):
    options = {"optimizer": optax.adam, "learning_rate": 0.1, "opt_state": opt_state}
    return je.train(model, X, X[:, 0] ** 2, steps=3, **options)


PREDICTIONS = {
    "v1_bases": lambda model: je.predict(model, X),
    "v1_rbf": lambda model: je.predict(model, X),
    "v1_votes": lambda model: je.predict_proba(model, X),
    "v1_sweep": jax.vmap(lambda model: je.predict_proba(model, X)),
    "v1_stream": lambda state: je.predict_proba(je.stream.solve(state, alpha=0.1)[0], X),
    "v2_table": lambda model: je.predict_proba(model, FRAME),
    "v2_encoder": lambda encoder: je.table.encode(encoder, FRAME),
    "v2_posterior": lambda posterior: je.predict_std(posterior, X),
    "v2_votes": lambda model: je.predict_proba(model, X),
    "v2_run": lambda run: je.predict(train(**run)[0], X),
    "v3_table": lambda model: je.predict_proba(model, NAMED),
    "v3_stream": lambda state: je.predict_proba(je.stream.solve(state, alpha=0.1)[0], NAMED),
    "v3_posterior": lambda saved: je.predict_std(je.observe(saved["posterior"], X, X[:, 0]), X),
    "v3_curves": lambda model: je.predict(model, X / np.float32([0.2, 20])),
    "v3_patches": lambda model: je.predict(model, X / np.float32([2, 200])),
}


def fixture(name):
    return je.load(FIXTURES / f"{name}.safetensors", custom=CUSTOM)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def assert_identical(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for pair in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        left, right = ((leaf.dtype, leaf.shape, leaf.tobytes()) for leaf in map(np.asarray, pair))
        assert left == right


@pytest.mark.parametrize("name", PREDICTIONS)
def test_files_of_every_version_still_predict_and_round_trip(name, path):
    """These files are a promise: add new ones, and never write them again."""
    loaded = fixture(name)
    np.testing.assert_allclose(PREDICTIONS[name](loaded), EXPECTED[name], rtol=1e-5, atol=2e-5)
    je.save(path, loaded, custom=CUSTOM)
    assert_identical(je.load(path, custom=CUSTOM), loaded)


def test_every_built_in_basis_has_a_name_and_a_fixture():
    for module in pkgutil.walk_packages(je.__path__, "jaxelm."):
        importlib.import_module(module.name)
    found = [je.basis.Basis, Scaler]
    for kind in found:
        found += [sub for sub in kind.__subclasses__() if sub.__module__.startswith("jaxelm.")]
    # A form exists only while its basis is trained.
    kept = {kind for kind in found if not inspect.isabstract(kind) and not issubclass(kind, Form)}
    # Two are only parents of others, and `Captured` holds traced code, which no file does.
    assert kept - {Composite, PreciseBasis, Captured} <= {*description.KINDS.values()}
    stored = b"".join(file.read_bytes() for file in FIXTURES.glob("*.safetensors"))
    for name in description.KINDS:
        assert rf"\"kind\": \"{name}\"".encode() in stored


@pytest.mark.slow
def test_new_process_gives_identical_predictions(path, key, tmp_path):
    basis = je.basis.random(key, X, 4)
    model = je.Model(basis, basis.b, basis.b[0])
    je.save(path, model)
    script = f"import jaxelm as je, numpy; numpy.save('y', je.predict(je.load({path.name!r}), x))"
    subprocess.run(
        [sys.executable, "-c", f"import numpy; x = numpy.float32({X.tolist()}); {script}"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(je.__file__).parents[1])},
        check=True,
    )
    assert_identical(np.load(tmp_path / "y.npy"), je.predict(model, X))


@pytest.mark.parametrize("kind", [np.float16, jnp.bfloat16, np.float32])
def test_dtypes_layouts_and_nan_survive(kind, path):
    coef = np.array([[1, np.nan, -0.0], [np.inf, 2, 3]], kind).T
    model = je.Model(je.basis.constant(), coef, np.zeros(2, kind), kind(2))
    je.save(path, model)
    assert_identical(je.load(path), model)


def test_float64_is_never_rounded(path):
    with jax.enable_x64():
        model = je.Model(je.basis.constant(), jnp.array([0.1]), jnp.array(0.3))
    je.save(path, model)
    with pytest.raises(ValueError, match=r"model\.safetensors.*float64.*jax_enable_x64"):
        je.load(path)
    with jax.enable_x64():
        assert_identical(je.load(path), model)


def test_numpy_values_come_back_in_their_own_precision_without_x64(path):
    beside = {
        "model": je.Model(je.basis.constant(), np.array([0.1]), np.float64(0.3)),
        "rows": np.array([0, 2**40]),
        "history": [np.array([0.1, 1e300]), np.float64(0.1), np.zeros((0, 2)), np.array(True)],
        "counts": {np.int64(3): np.uint64(2**63), np.int64(4): np.complex64(1j)},
        "__metadata__": jnp.arange(2),
        "history.0": b"",
    }
    je.save(path, beside | {"swapped": np.array([[1, 2.5]], ">f8").T})
    loaded = je.load(path)
    assert loaded.pop("swapped").tolist() == [[1], [2.5]]
    assert_identical(loaded, beside)
    assert isinstance(loaded["__metadata__"], jax.Array) and type(loaded["rows"]) is np.ndarray
    np.testing.assert_allclose(je.predict(loaded["model"], X), 0.4)


@pytest.mark.parametrize(
    "array",
    [
        np.ones(1, np.complex128),
        np.ones(1, jnp.float8_e4m3fn),
        np.array(["a"]),
        np.array([None]),
        np.array(["2024"], "M8[Y]"),
        np.ma.masked_array([1, 2], [0, 1]),
    ],
    ids=["complex128", "float8", "text", "objects", "dates", "masked"],
)
def test_what_load_could_not_give_back_is_refused_by_save(array, path):
    with pytest.raises(TypeError, match=r"extra is a .* Convert it first"):
        je.save(path, {"extra": array})
    assert not path.exists()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Waves(je.basis.Basis):
    frequencies: jax.Array

    def __call__(self, x):
        return jnp.sin(x @ self.frequencies)


def test_the_callers_own_code_goes_by_name(path):
    layer = je.basis.neurons(X.T, X[:, 0], activation=jax.nn.softplus)
    basis = je.basis.concat(layer, Waves(X.T))
    with pytest.raises(ValueError, match=r'parts\.0\.activation.*custom=\{"softplus": softplus\}'):
        je.save(path, basis)
    custom = {"soft": jax.nn.softplus}
    with pytest.raises(ValueError, match=r'custom=\{"Waves": Waves\}'):
        je.save(path, basis, custom=custom)
    assert not path.exists()
    je.save(path, basis, custom=custom | {"waves": Waves})
    with pytest.raises(ValueError, match=r"Pass custom=\{'waves'"):
        je.load(path, custom=custom)
    assert_identical(je.load(path, custom=custom | {"waves": Waves}), basis)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layers(je.basis.Basis):
    weights: object

    def __call__(self, x):
        return x @ self.weights["a.b"][0]


def test_a_basis_may_hold_lists_and_dictionaries(path):
    weights = {"a.b": [X.T, {2: X, 1: None}], "a": {"b": (X + 1,), "array": []}}
    je.save(path, Layers(weights), custom={"layers": Layers})
    assert_identical(je.load(path, custom={"layers": Layers}), Layers(weights))
    with pytest.raises(TypeError, match=r"weights\.a is a set; expected arrays"):
        je.save(path, Layers({"a": {1}}), custom={"layers": Layers})


def test_metadata_is_read_without_the_model_and_is_under_the_checksum(path):
    metadata = {"by": "Zoë", "rmse": jnp.float32(0.5), "columns": np.arange(2), "note": None}
    je.save(path, Waves(np.ones((1, 1))), custom={"waves": Waves}, metadata=metadata)
    assert je.load_metadata(path) == {"by": "Zoë", "rmse": 0.5, "columns": [0, 1], "note": None}
    assert je.load_metadata(FIXTURES / "v1_rbf.safetensors") is None
    assert je.load_metadata(FIXTURES / "v2_table.safetensors") == {"rows": 240}
    path.write_bytes(path.read_bytes().replace(b"0.5", b"0.4"))
    with pytest.raises(ValueError, match="checksum"):
        je.load_metadata(path)
    with pytest.raises(TypeError, match=r"metadata .* holds a set"):
        je.save(path, je.basis.constant(), metadata={1})


def test_a_saved_run_resumes_as_if_it_had_never_stopped(path):
    model, info = train(je.Model(je.basis.linear(X), jnp.ones(2), jnp.float32(0)))
    je.save(path, {"model": model, "opt_state": info.opt_state})
    assert_identical(train(**je.load(path)), train(model, info.opt_state))


def test_only_the_optimisers_state_depends_on_optax(path, monkeypatch):
    run = fixture("v2_run")
    je.save(path, run)
    monkeypatch.setattr(optax.ScaleByAdamState, "__module__", "optax.elsewhere")
    assert_identical(je.load(path), run)

    for name, change in ("__module__", "gone"), ("_fields", ("count", "mu", "nu", "more")):
        with monkeypatch.context() as patch:
            patch.setattr(optax.ScaleByAdamState, name, change)
            loaded = je.load(path)
        assert_identical(loaded["model"], run["model"])
        assert_identical(loaded["opt_state"].optimizer[0], run["opt_state"].optimizer[0]._asdict())
        with pytest.raises(ValueError, match="opt_state does not fit"):
            train(**loaded)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(1, 0, 9)),
        optax.noisy_sgd(0.1, key=0),
        optax.MultiSteps(optax.masked(optax.adafactor(0.1), {"w": True, "b": False}), 2),
    ],
    ids=["lbfgs", "schedule", "noisy", "masked"],
)
def test_optax_states_come_back_as_their_own_classes(optimizer, path):
    state = jax.jit(optimizer.init)({"w": X, "b": X[0]})
    je.save(path, {"state": state})
    loaded = je.load(path)["state"]
    assert jax.tree.structure(loaded) == jax.tree.structure(state)
    assert all((a == b).all() for a, b in zip(*map(jax.tree.leaves, (loaded, state)), strict=True))


def test_a_refusal_by_the_system_names_the_callers_file(path, monkeypatch):
    """Refused by a stand-in, since file modes do not bind an administrator."""
    je.save(path, je.basis.constant())

    def refuse(self, *_):
        raise PermissionError(13, "Permission denied", str(self))

    monkeypatch.setattr(Path, "open", refuse)
    for call in lambda: je.load(path), lambda: je.save(path, je.basis.constant()):
        with pytest.raises(PermissionError, match=r"model\.safetensors'$"):
            call()


def test_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    je.save(path, fixture("v1_votes"))
    path.chmod(0o600)
    before = path.read_bytes()

    def disk_full(_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", disk_full)
        je.save(path, fixture("v1_sweep"))
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
    je.save(path, fixture("v1_sweep"))
    assert path.read_bytes() != before and path.stat().st_mode & 0o777 == 0o600


def test_any_cut_or_changed_byte_is_refused_or_harmless(path, rng):
    whole, model = (FIXTURES / "v1_sweep.safetensors").read_bytes(), fixture("v1_sweep")
    for at in range(len(whole)):
        path.write_bytes(whole[:at])
        with pytest.raises(ValueError, match=r"model\.safetensors: it is cut short"):
            je.load(path)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :])
        try:
            assert_identical(je.load(path), model)
        except ValueError as error:
            assert path.name in str(error)


def with_header(header):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text


def described(text, version="2"):
    header = {"format": "jaxelm", "version": version, "description": text}
    return with_header({"__metadata__": header | {"sha256": storage._checksum(header, {})}})


HUGE = {"dtype": "F32", "shape": [2**38], "data_offsets": [0, 2**40]}
UNREADABLE = {
    "text": (b"x,y\n1,2\n3,4\n", "no jaxelm file"),
    "huge header": (struct.pack("<Q", 2**60) + b"{}", "damaged"),
    "huge array": (with_header({"coef": HUGE}), "damaged"),
    "foreign": (safetensors.numpy.save({"w": X}), "jaxelm did not write it"),
    "newer": (described("{}", version="4"), "version 4.*Upgrade"),
    "unknown kind": (described('{"kind": "builtins.print", "fields": {}}'), "does not know"),
    "unknown field": (described('{"kind": "constant", "fields": {"a": 1}}'), "does not know"),
    "unknown name": (described('{"kind": "radial", "fields": {"kernel": "a"}}'), "does not know"),
    "no optax state": (described('{"optax": "os.system", "fields": {}}'), "optax has no such"),
    "unknown form": (described('{"set": []}'), "does not know"),
    "missing field": (described('{"kind": "linear", "fields": {}}'), "damaged"),
    "missing array": (described('{"array": "coef"}'), "damaged"),
    "no model": (described("[1]"), "no model"),
    "deep": (described("[" * 10**5), "damaged|Expecting"),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_unreadable_file_is_named_with_the_cause(case, path):
    content, cause = UNREADABLE[case]
    path.write_bytes(content)
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*({cause})"):
        je.load(path)


def test_misuse(path):
    model = fixture("v1_votes")
    with pytest.raises(FileNotFoundError):
        je.load(path)
    with pytest.raises(ValueError, match="not a file"):
        je.load(path.parent)
    with pytest.raises(ValueError, match="not a file"):
        je.save(path.parent, model)
    with pytest.raises(FileNotFoundError, match=r"absent'$"):
        je.save(path.parent / "absent" / path.name, model)
    with pytest.raises(TypeError, match="unpack"):
        je.save(path, (model, None))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda model: je.save(path, model))(model)
