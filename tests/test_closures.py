"""Every argument that takes a function, when that function closes over a traced value."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxelm as je

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X, NEW = RNG.normal(size=(24, 2)), RNG.normal(size=(5, 2))
Y = np.sin(X[:, 0]) + X[:, 1] ** 2
W, VALUES = RNG.normal(size=(2, 3)), np.array([0.7, 1.2])

pytestmark = pytest.mark.usefixtures("x64")


def neurons(a):
    return je.basis.neurons(W, W[0], activation=lambda z: jnp.tanh(a * z))


def bump(a):
    return lambda r: jnp.exp(-a * r * r)


def radial(a):
    return je.basis.radial_at(X[:3], 2.0, kernel=bump(a))


def functions(a):
    return je.basis.functions(lambda row: jnp.sin(a * row[0]), lambda row: row[1] ** 2)


def wrapped(a):
    network = je.basis.wrap(lambda w, x: jnp.tanh(a * x @ w), W)
    return je.basis.concat(je.basis.constant(), network)


def trained(basis, **options):
    model = je.Model(basis, W[1], np.float64(0))
    return je.train(model, X, Y, steps=3, **{"optimizer": SGD} | options)[0]


SGD, FIXED = optax.sgd(0.1), functools.partial(je.basis.radial_at, X[:3], 2.0)
MODELS = {
    "activation": lambda a: je.fit(neurons(a), X, Y, alpha=0.1)[0],
    "kernel": lambda a: je.fit(radial(a), X, Y, alpha=0.1)[0],
    "functions": lambda a: je.fit(functions(a), X, Y, alpha=0.1)[0],
    "wrap": lambda a: je.fit(wrapped(a), X, Y, alpha=0.1)[0],
    "optimizer": lambda a: trained(FIXED(), optimizer=optax.adam(a / 10)),
    "loss": lambda a: trained(FIXED(), loss=lambda out, y: jnp.logaddexp(a * (out - y), y - out)),
}
# The other functions that a closure reaches.
OTHER_MODELS = {
    "by hand": lambda a: je.Model(neurons(a), W[1], np.float64(0)),
    "train": lambda a: trained(je.basis.wrap(lambda w, x: jnp.tanh(a * x @ w), W)),
    "votes": lambda a: je.fit_votes(X, Y, k=3, width=1.0, kernel=bump(a))[0],
    "interpolate": lambda a: je.interpolate(X, Y, kernel=bump(a), width=1.0, smoothing=0.1)[0],
    "path": lambda a: jax.tree.map(lambda leaf: leaf[0], je.path(functions(a), X, Y, [0.1])[0]),
    "posterior": lambda a: je.fit_posterior(functions(a), X, Y, alpha=0.1)[0].model,
    "stream": lambda a: je.stream.fit(functions(a), X, Y, alpha=0.1)[0],
}


def score(name, a):
    return je.predict((MODELS | OTHER_MODELS)[name](a), NEW).sum()


@functools.cache
def by_plain_calls(name):
    """The scores at `VALUES`, and their slopes by central differences, under no transform."""
    ahead, behind = (np.array([score(name, a + h) for a in VALUES]) for h in (1e-5, -1e-5))
    return (ahead + behind) / 2, (ahead - behind) / 2e-5


def each(f):
    return lambda values: jnp.stack([f(a) for a in values[:1]])


# Each maps a function of one number to a function of `VALUES`, and says if it gives slopes.
TRANSFORMS = {
    "vmap": (jax.vmap, False),
    "grad": (lambda f: each(jax.grad(f)), True),
    "jit": (lambda f: each(jax.jit(f)), False),
    "jit of grad": (lambda f: each(jax.jit(jax.grad(f))), True),
    "grad of jit": (lambda f: each(jax.grad(jax.jit(f))), True),
    "jit of vmap": (lambda f: jax.jit(jax.vmap(f)), False),
    "vmap of jit": (lambda f: jax.vmap(jax.jit(f)), False),
    "vmap of grad": (lambda f: jax.vmap(jax.grad(f)), True),
    "grad of vmap": (lambda f: jax.grad(lambda values: jax.vmap(f)(values).sum()), True),
}
QUICK = "vmap", "jit of grad"


def check(name, transform):
    apply, slopes = TRANSFORMS[transform]
    found = apply(functools.partial(score, name))(VALUES)
    wanted = by_plain_calls(name)[slopes][: len(found)]
    assert np.abs(wanted).min() > 1e-3
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "transform",
    [t if t in QUICK else pytest.param(t, marks=pytest.mark.slow) for t in TRANSFORMS],
)
def test_a_closure_gives_what_plain_calls_give(name, transform):
    check(name, transform)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_MODELS)
def test_a_closure_reaches_every_fit(name):
    check(name, "vmap of grad")


@pytest.mark.parametrize("name", ["activation", "kernel", "functions", "wrap"])
def test_the_models_of_a_sweep_outlive_it(name):
    models = jax.vmap(MODELS[name])(VALUES)
    found = jax.vmap(je.predict, (0, None))(models, NEW).sum(axis=1)
    np.testing.assert_allclose(found, by_plain_calls(name)[0], rtol=1e-5)
    second = jax.tree.map(lambda leaf: leaf[1], models)
    np.testing.assert_allclose(je.predict(second, NEW).sum(), found[1], rtol=1e-9)
