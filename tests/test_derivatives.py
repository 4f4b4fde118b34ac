"""The implicit derivative of the closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelm as je
from tests import references
from tests.references import distance

pytestmark = pytest.mark.usefixtures("x64")


def central_difference(function, point, direction, step=1e-6):
    ahead, behind = (
        function(*(p + sign * step * d for p, d in zip(point, direction, strict=True)))
        for sign in (1, -1)
    )
    return (ahead - behind) / (2 * step)


def check_both_modes(function, reference, point, direction, rng):
    wanted = central_difference(reference, point, direction)
    probe = rng.normal(size=wanted.shape)

    @jax.jit
    def modes(*point):
        _, forward = jax.linearize(function, *point)
        return forward(*direction), jax.linear_transpose(forward, *point)(probe)

    tangent, pulled = modes(*point)
    assert distance(tangent, wanted) < 1e-6
    assert_allclose(sum(map(np.vdot, pulled, direction)), np.vdot(probe, wanted), rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "method"), [((40, 8), "qr"), ((40, 8), "sketch"), ((5, 9), "qr")]
)
def test_ridge_in_every_argument(rng, shape, method):
    point = rng.normal(size=shape), rng.normal(size=(shape[0], 2)), 0.4, rng.uniform(1, 2, shape[0])
    check_both_modes(
        lambda a, b, alpha, w: je.ridge(a, b, alpha, weights=w, method=method)[0],
        lambda *arguments: references.ridge(*arguments)[0],
        point,
        [rng.normal(size=np.shape(p)) for p in point],
        rng,
    )


@pytest.mark.parametrize("shape", [(30, 6), (5, 9)])
def test_the_solution_of_least_norm_at_constant_rank(rng, shape):
    point = (
        rng.normal(size=(shape[0], 3)),
        rng.normal(size=(3, shape[1])),
        rng.normal(size=shape[0]),
    )
    check_both_modes(
        lambda left, right, b: je.ridge(left @ right, b, 0.0)[0],
        lambda left, right, b: np.linalg.pinv(left @ right, rcond=1e-10) @ b,
        point,
        [rng.normal(size=p.shape) for p in point],
        rng,
    )


def test_tied_singular_values(rng):
    b = rng.normal(size=6)
    check_both_modes(
        lambda a: je.ridge(a, b, 0.5, method="svd")[0],
        lambda a: references.ridge(a, b, 0.5)[0],
        [np.eye(6, 4)],
        [rng.normal(size=(6, 4))],
        rng,
    )


@pytest.mark.slow
def test_fit_in_the_basis_and_the_data_over_several_chunks(rng):
    rows, x_new = 30_000, rng.normal(size=(5, 3))

    def predictions(w, b, x, y, alpha, weights):
        basis = je.basis.neurons(w, b, activation="tanh")
        return je.predict(je.fit(basis, x, y, alpha=alpha, weights=weights)[0], x_new)

    def reference(w, b, x, y, alpha, weights):
        coef, intercept = references.ridge(np.tanh(x @ w + b), y, alpha, weights, intercept=True)
        return np.tanh(x_new @ w + b) @ coef + intercept

    x = rng.normal(size=(rows, 3))
    layer = rng.normal(size=(3, 16)), rng.normal(size=16)
    point = *layer, x, np.sin(x.sum(axis=1)) + 5, 30.0, rng.uniform(1, 2, rows)
    check_both_modes(
        predictions, reference, point, [rng.normal(size=np.shape(p)) for p in point], rng
    )


def test_second_derivative_in_the_penalty(rng):
    a, b = rng.normal(size=(40, 8)), rng.normal(size=40)
    inverse = np.linalg.inv(a.T @ a + 3 * np.eye(8))
    wanted = 2 * (inverse @ inverse @ inverse @ a.T @ b).sum()
    found = jax.jit(jax.hessian(lambda alpha: je.ridge(a, b, alpha)[0].sum()))(3.0)
    assert_allclose(found, wanted, rtol=1e-9)


@pytest.mark.parametrize("classes", [None, 3])
@pytest.mark.slow
def test_fit_elm_in_its_scale_and_inputs(rng, key, classes):
    x, labels = rng.normal(size=(60, 2)), rng.integers(3, size=60)
    labels[x[:, 0] > 0] = 0
    predict = je.predict if classes is None else je.predict_proba

    @jax.jit
    def outputs(scale, x):
        model, _ = je.fit_elm(key, x, labels, units=6, alpha=0.1, scale=scale, classes=classes)
        return predict(model, jnp.eye(2))

    check_both_modes(outputs, outputs, [1.3, x], [0.7, rng.normal(size=x.shape)], rng)


@pytest.mark.parametrize("shape", [(9, 2), (3, 5)])
def test_a_penalty_for_each_output(rng, shape):
    x, y = rng.normal(size=shape), rng.normal(size=(shape[0], 2))
    basis = je.basis.linear(x, standardize=False)

    def reference(y, alphas):
        pairs = zip(y.T, alphas, strict=True)
        return np.array([references.ridge(x, *pair, intercept=True)[1] for pair in pairs])

    check_both_modes(
        lambda y, alphas: je.fit(basis, x, y, alpha=alphas)[0].intercept,
        reference,
        [y, np.array([1.0, 2])],
        [rng.normal(size=y.shape), np.ones(2)],
        rng,
    )
