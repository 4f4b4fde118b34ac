"""Every matrix product asks for full precision, so that a GPU's TF32 cannot spoil it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxelm as je

# Enough inputs for distances by a product, and enough rows for chunks. Nothing is computed.
ROWS, INPUTS, UNITS = 9000, 5, 40
KEY, ALPHAS = jax.random.key(0), np.float32([0.1, 1])


def radial(x):
    return je.basis.radial_at(x[:UNITS], 1.0)


def labels(y):
    return (y > 0).astype(int)


def streamed(x, y):
    state = je.stream.update(je.stream.init(radial(x), x, y), x, y)
    return je.stream.solve(je.stream.merge(state, state), alpha=0.1)[0].coef.sum()


def trained(x, y):
    model = je.Model(radial(x), y[:UNITS], y[0])
    return je.train(model, x, y, optimizer=optax.lbfgs(), steps=2)


PROGRAMS = {
    "elm": lambda x, y: je.fit_elm(KEY, x, labels(y), units=UNITS, classes=2, method="sketch"),
    "wide ridge and its gradient": jax.value_and_grad(
        lambda x, y: je.ridge(x[:3], y[:3], 0.0)[0][0]
    ),
    "stream and its gradient": jax.value_and_grad(streamed),
    "k-means": lambda x, y: je.basis.radial(KEY, x, UNITS),
    "train": trained,
    "path": lambda x, y: je.path(radial(x), x, y, ALPHAS),
    "folds": lambda x, y: je.cross_validate(radial(x), x, y, ALPHAS),
    "prune": lambda x, y: je.prune(radial(x), x, y, units=5),
    "rbf": lambda x, y: je.fit_rbf(KEY, x, y),
    "rule": lambda x, y: je.fit_rule(KEY, x, labels(y), classes=2),
    "posterior": lambda x, y: je.predict_std(je.fit_posterior(radial(x), x, y, alpha=1.0)[0], x),
    "softmax": lambda x, y: je.fit_softmax(radial(x), x, labels(y), classes=2),
    "interpolate": lambda x, y: je.interpolate(x[:UNITS], y[:UNITS]),
    "svm": lambda x, y: je.fit_svm(x[:UNITS], labels(y[:UNITS]), gamma=1.0),
    "votes": lambda x, y: je.predict(je.fit_votes(x, labels(y), classes=2, width=1.0)[0], x),
}


def products(function):
    """The matrix products of the lowered program: all of them, and those left to the device."""
    shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((ROWS, INPUTS), (ROWS,)))
    text = jax.jit(function).lower(*shapes).as_text()
    found = re.findall(r"stablehlo\.(?:dot|convolution).*", text)
    return found, [line for line in found if "[HIGHEST, HIGHEST]" not in line]


def test_a_plain_product_is_noticed():
    assert len(products(lambda x, y: jnp.matmul(y, x))[1]) == 1


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_product_asks_for_full_precision(name):
    found, careless = products(PROGRAMS[name])
    assert found and not careless
