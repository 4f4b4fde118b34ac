import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.preprocessing import PolynomialFeatures

import jaxelm as je


def textbook(x, degree):
    return je.basis.concat(je.basis.constant(), je.basis.polynomial(x, degree, standardize=False))


def test_raw_powers_match_scikit_learn(rng, dtype):
    x = rng.normal(size=(30, 3)).astype(dtype)
    values = je.features(textbook(x, 4), x)
    assert values.dtype == dtype
    expected = PolynomialFeatures(4).fit_transform(x)
    np.testing.assert_allclose(values, expected, rtol=10 * np.finfo(dtype).eps)


def test_the_default_is_chebyshev_on_the_range_of_the_rows_that_count(rng):
    x = np.append(1.7e9 + 100 * rng.uniform(size=29), 0)
    basis = je.basis.polynomial(x, 12, weights=x > 0)
    z = 2 * (x[:-1] - x[:-1].min()) / np.ptp(x[:-1]) - 1
    expected = np.polynomial.chebyshev.chebvander(z, 12)[:, 1:]
    np.testing.assert_allclose(je.features(basis, x)[:-1], expected, atol=1e-4)


@pytest.mark.parametrize("standardize", [True, False])
def test_power_series_reproduces_the_model(rng, x64, standardize):
    x = rng.normal(size=(30, 3)) * [[1, 10, 0.1]] + [[3, -20, 0]]
    basis = je.basis.polynomial(x, 4, standardize=standardize)
    basis = je.basis.concat(je.basis.constant(), basis)
    model = je.Model(basis, rng.normal(size=(35, 2)), rng.normal(size=2))
    powers, coef = je.power_series(model)
    reference = PolynomialFeatures(4).fit(x)
    np.testing.assert_array_equal(powers, reference.powers_)
    np.testing.assert_allclose(reference.transform(x) @ coef, je.predict(model, x), rtol=1e-9)


def test_gram_matrix_over_several_chunks(rng):
    x, weights = rng.normal(size=(40_000, 3)).astype(np.float32), rng.uniform(size=40_000)
    a = PolynomialFeatures(2).fit_transform(x.astype(float))
    x[0], weights[0] = 1e30, 0
    gram = je.gram(textbook(x, 2), x, weights=weights)
    np.testing.assert_allclose(gram / len(x), (a.T * weights) @ a / len(x), atol=1e-5)
    assert np.isnan(
        jax.jit(lambda w: je.gram(textbook(x[:3], 2), x[:3], weights=w))(-np.ones(3))
    ).all()


def test_misuse_is_refused():
    x = np.zeros((5, 784))
    for degree in 2, 10**9:
        with pytest.raises(ValueError, match="Lower the degree"):
            je.basis.polynomial(x, degree)
    with pytest.raises(ValueError, match="degree is 0"):
        je.basis.polynomial(x, 0)
    with pytest.raises(TypeError, match=r"degree is 1\.5"):
        je.basis.polynomial(x, 1.5)
    with pytest.raises(ValueError, match="x has nan in row 1"):
        je.basis.polynomial([0, np.nan], 2)
    with pytest.raises(ValueError, match="fewer units"):
        je.gram(je.basis.constant(), x, max_bytes=1)
    with pytest.raises(TypeError, match=r"expected one basis\.polynomial"):
        je.power_series(je.Model(je.basis.constant(), np.ones(1), 0.0))


def test_the_exact_solve_of_a_vandermonde_system(rng, x64):
    x, y = np.linspace(0, 1, 6), rng.normal(size=6)
    coef, info = je.ridge(je.features(textbook(x, 5), x), y, 0)
    assert info.ok
    np.testing.assert_allclose(coef, np.linalg.solve(np.vander(x, increasing=True), y), rtol=1e-9)


def test_the_two_by_two_case(x64):
    a, y = [[1, 1], [1, 1.00001]], [1, 0.99]
    np.testing.assert_allclose(je.ridge(a, y, 0)[0], [1001, -1000], rtol=1e-8)
    np.testing.assert_allclose(je.ridge(a, y, 1e-3)[0], [0.497398, 0.497351], atol=1e-6)


def test_the_textbook_form_penalises_the_constant(rng):
    x, y = rng.uniform(size=(2, 11))
    model, info = je.fit(textbook(x, 3), x, y, alpha=0.1, intercept=False)
    a = np.vander(x, 4, increasing=True)
    expected = np.linalg.solve(a.T @ a + 0.1 * np.eye(4), a.T @ y)
    assert info.ok
    np.testing.assert_allclose(je.power_series(model)[1], expected, atol=1e-4)


def test_a_cubic_far_from_zero():
    x = np.arange(2000, 2011)
    model, info = je.fit(je.basis.polynomial(x, 3), x, (x - 2005) ** 3, alpha=0)
    assert info.ok
    assert je.predict(model, [2011])[0] == pytest.approx(216, rel=1e-5)
    expected = [-(2005**3), 3 * 2005**2, -3 * 2005, 1]
    np.testing.assert_allclose(je.power_series(model)[1], expected, rtol=1e-5)


def test_filip_reaches_its_certified_coefficients(data_folder, x64):
    lines = (data_folder / "nist" / "Filip.dat").read_text().splitlines()
    y, x = np.loadtxt(lines[60:], unpack=True)
    certified = [float(line.split()[1]) for line in lines[30:41]]
    model, _ = je.fit(je.basis.polynomial(x, 10), x, y, alpha=0)
    np.testing.assert_allclose(je.power_series(model)[1], certified, rtol=1e-11)


def test_regression_on_the_callers_functions(rng):
    x, y = rng.uniform(size=(11, 2)), rng.normal(size=11)
    basis = je.basis.functions(lambda row: 1, lambda row: jnp.sin(3 * row[0]), jnp.prod)
    model, _ = je.fit(basis, x, y, alpha=0, intercept=False)
    a = np.column_stack([np.ones(11), np.sin(3 * x[:, 0]), x.prod(axis=1)])
    np.testing.assert_allclose(model.coef, np.linalg.lstsq(a, y)[0], atol=1e-4)
