"""A stream beside a fit in memory, and the gradient of many small ridges beside plain Cholesky."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve

import jaxelm as je
from benchmarks.timing import Result, take_turns
from benchmarks.waiting import sample


def two_lines(a, b, alpha):
    factor = cho_factor(a.T @ a + alpha * jnp.eye(a.shape[1]))
    return cho_solve(factor, a.T @ b)


def by_ridge(a, b, alpha, method):
    coef, info = je.ridge(a, b, alpha, method=method)
    return jnp.where(info.ok, coef, jnp.nan)


def gradient(solve):
    def loss(a, b, alpha):
        return jnp.square(jax.vmap(solve, (0, 0, None))(a, b, alpha)).sum()

    return jax.jit(jax.grad(loss))


def ridge_gradients(problems=32, rows=100, columns=64, calls=20):
    """The warm time of a gradient in the matrices, and the wait: the first call less a warm one."""
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(problems, rows, columns)), rng.normal(size=(problems, rows))
    arguments = jax.device_put((np.float32(a), np.float32(b), np.float32(1)))
    # Neither side should pay for loading the compiler and LAPACK.
    two_lines(jnp.eye(2), jnp.ones(2), 1.0).block_until_ready()

    def repeatedly(function):
        return lambda: [function(*arguments).block_until_ready() for _ in range(calls)][-1]

    methods = {"gradient of ridges": "auto", 'the same, method="cholesky"': "cholesky"}
    solvers = [two_lines, *(functools.partial(by_ridge, method=each) for each in methods.values())]
    peer, *sides = take_turns(*(repeatedly(gradient(solve)) for solve in solvers), repeats=5)
    size, name = f"{problems} of {rows} × {columns}", "Cholesky in two lines"
    for work, ours in zip(methods, sides, strict=True):
        distance = np.linalg.norm(ours.value - peer.value) / np.linalg.norm(peer.value)
        assert distance < 1e-3
        times = ours.seconds / calls, peer.seconds / calls, ours.first
        yield Result(work, size, name, *times, f"{distance:.0e} from the peer")
    waits = (side.first - side.seconds for side in (sides[0], peer))
    yield Result("wait for that gradient", size, name, *waits, sides[0].first)


def stream_fit(rows=60_000, units=1024):
    x, y = sample(rows)
    basis = je.basis.random(jax.random.key(0), x, units)
    ours, peer = take_turns(lambda: je.stream.fit(basis, x, y), lambda: je.fit(basis, x, y))
    assert ours.value[1].ok and peer.value[1].ok
    errors = (f"rounding {side.value[1].error:.0e}, estimated" for side in (ours, peer))
    times = ours.seconds, peer.seconds, ours.first
    return Result("stream.fit", f"{rows:,} × {units}", "our fit", *times, *errors)


def run():
    yield from ridge_gradients()
    yield stream_fit()
