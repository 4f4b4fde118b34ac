"""Models as StableHLO, for any number of rows."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxelm as je
from tests.test_storage import EXPECTED, X, fixture

WITHOUT_JAXELM = """
import sys, jax, numpy as np
exported = jax.export.deserialize(bytearray(open("model.hlo", "rb").read()))
np.save("y", exported.call(np.load("x.npy")))
assert "jaxelm" not in sys.modules
"""


def export(predict, model):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 2"), np.float32)
    return jax.export.export(jax.jit(lambda x: predict(model, x)))(rows)


@pytest.mark.parametrize(
    ("name", "predict"),
    [("v1_bases", je.predict), ("v1_rbf", je.predict), ("v1_votes", je.predict_proba)],
)
def test_every_basis_exports_with_symbolic_rows(name, predict):
    exported = export(predict, fixture(name))
    np.testing.assert_allclose(exported.call(X), EXPECTED[name], rtol=1e-5, atol=2e-5)


def test_wide_radial_units_and_labels_export(rng):
    centers = np.float32(10 * rng.normal(size=(3, 6)))
    coef, zeros = np.eye(3, dtype=np.float32), np.zeros(3, np.float32)
    model = je.Model(je.basis.radial_at(centers, 5.0), coef, zeros, classes=3)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 6"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: je.predict_label(model, x)))(rows)
    for labels in [2], [1, 0, 2, 2, 1]:
        assert exported.call(centers[labels]).tolist() == labels


@pytest.mark.slow
def test_exported_model_predicts_without_jaxelm(tmp_path):
    pytest.importorskip("flatbuffers", reason="JAX serialises with it")
    model = jax.tree.map(lambda leaf: leaf[0], fixture("v1_sweep"))
    (tmp_path / "model.hlo").write_bytes(export(je.predict_proba, model).serialize())
    np.save(tmp_path / "x.npy", X)
    subprocess.run([sys.executable, "-c", WITHOUT_JAXELM], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), EXPECTED["v1_sweep"][0], atol=2e-5)
