"""The solver's accuracy on real tables and on NIST's certified problems."""

import re

import jax
import numpy as np
import pytest
import scipy.linalg

import jaxelm as je
from benchmarks import tables
from tests.references import distance

LINEAR_PROBLEMS = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
LINEAR_PROBLEMS += [f"Wampler{number}" for number in range(1, 6)]


@pytest.mark.parametrize(
    ("name", "units"), [("california_housing", 500), ("protein", 1024), ("power_plant", 768)]
)
@pytest.mark.slow
def test_float32_predictions_match_a_float64_svd(table, rng, name, units):
    x, y, x_test, _ = tables.split(*table(name)[:2])
    x, x_test = (np.float32((part - x.mean(axis=0)) / x.std(axis=0)) for part in (x, x_test))
    w = np.float32(rng.normal(size=(x.shape[1], units)) / np.sqrt(x.shape[1]))
    b, y = np.float32(rng.normal(size=units)), np.float32((y - y.mean()) / y.std())

    hidden, hidden_test = (np.tanh(np.float64(part) @ w + b) for part in (x, x_test))
    means = hidden.mean(axis=0)
    triangle = np.linalg.qr(np.c_[hidden - means, y], mode="r")
    left, values, right = np.linalg.svd(triangle[:units, :units])
    basis = je.basis.neurons(w, b, activation="tanh")
    for alpha in (1e-6, 1e-4, 1e-2, 1.0):
        coef = right.T @ (values / (values**2 + alpha) * (left.T @ triangle[:units, units]))
        model, info = je.fit(basis, x, y, alpha=alpha)
        assert info.ok, alpha
        assert distance(je.predict(model, x_test), (hidden_test - means) @ coef) < 1e-3, alpha


def correct_digits(found, certified):
    return -np.log10(max(np.abs(found / certified - 1).max(), 1e-15))


@pytest.mark.parametrize("name", LINEAR_PROBLEMS)
def test_nist_digits_are_within_one_of_a_plain_qr(data_folder, name):
    path = data_folder / "nist" / f"{name}.dat"
    powers, certified = np.array(re.findall(r"B(\d+) +(\S+) +\d", path.read_text()), float).T
    y, x = np.split(np.loadtxt(path, skiprows=60), [1], axis=1)
    a = x**powers if x.shape[1] == 1 else np.c_[np.ones(len(x)), x]
    q, r = np.linalg.qr(a)
    plain = scipy.linalg.solve_triangular(r, q.T @ y[:, 0])
    with jax.enable_x64():
        coef, info = je.ridge(a, y[:, 0], 0.0)
    assert info.ok
    assert correct_digits(np.asarray(coef), certified) >= correct_digits(plain, certified) - 1
    assert correct_digits(np.asarray(coef), certified) >= (7 if name == "Filip" else 9)
