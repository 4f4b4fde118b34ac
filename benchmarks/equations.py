"""`collocate` beside FastLSQ and a physics-informed network, each run in a new process.

Our time includes drawing the basis and compiling. Each side has its best scale, which `--search`
prints; that search is not timed.
"""

import argparse
import itertools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxelm as je
from benchmarks.timing import in_new_process


def laplacian(u, p):
    return jnp.trace(jax.hessian(u)(p))


# These are FastLSQ's own problems. Name: inputs, solution, operator, its class there.
PROBLEMS = {
    "Δu + 100u = f": (
        2,
        lambda p: jnp.sin(10 * p).prod(),
        lambda u, p: laplacian(u, p) + 100 * u(p),
        "Helmholtz2D",
    ),
    "−Δu + u³ = f": (
        2,
        lambda p: jnp.sin(jnp.pi * p).prod(),
        lambda u, p: u(p) ** 3 - laplacian(u, p),
        "NLPoisson2D",
    ),
    "Poisson, 5 dimensions": (
        5,
        lambda p: jnp.sin(jnp.pi / 2 * p).sum(),
        lambda u, p: -laplacian(u, p),
        "PoissonND",
    ),
}
# Our units and scale; FastLSQ's scale with its default 1,500 units, and with as many as ours.
SETTINGS = dict(
    zip(PROBLEMS, [(1000, 4, 10, 10), (300, 1, 4.2, 6), (1000, 0.2, 0.5, 0.5)], strict=True)
)


def sample(name, units):
    """Three inner points and one on the edge for each unit, and fresh ones, with their values."""
    jax.config.update("jax_enable_x64", True)
    (inputs, solution, operator, _), rng = PROBLEMS[name], np.random.default_rng(0)
    inner, edge, fresh = (rng.uniform(size=(n, inputs)) for n in (3 * units, units, 5000))
    edge[np.arange(units), rng.integers(inputs, size=units)] = rng.integers(2, size=units)
    source = jax.vmap(lambda p: operator(solution, p))(inner)
    conditions = [
        (lambda u, p, f: operator(u, p) - f, inner, np.asarray(source)),
        (lambda u, p, value: u(p) - value, edge, np.asarray(jax.vmap(solution)(edge))),
    ]
    return conditions, fresh, np.asarray(jax.vmap(solution)(fresh))


def relative_error(found, wanted):
    return float(np.linalg.norm(np.ravel(found) - wanted) / np.linalg.norm(wanted))


def ours(name, units, scale):
    (conditions, fresh, wanted), key, times = sample(name, units), jax.random.key(0), []
    for _ in range(2):
        start = time.perf_counter()
        basis = je.basis.random(key, conditions[0][1], units, activation="sin", scale=scale)
        model, info = jax.block_until_ready(je.collocate(basis, conditions))
        times.append(time.perf_counter() - start)
    assert info.ok
    return relative_error(je.predict(model, fresh), wanted), *times


def fastlsq(name, units, scale):
    import fastlsq
    import torch
    from fastlsq.problems import linear, nonlinear

    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    (_, fresh, wanted), kind = sample(name, 1), PROBLEMS[name][3]
    options = {"scale": scale, "verbose": False, "return_metrics": False}
    if units:
        options |= {"n_blocks": 1, "hidden_size": units, "n_pde": 3 * units, "n_bc": units}
    start = time.perf_counter()
    if hasattr(linear, kind):
        found = fastlsq.solve_linear(getattr(linear, kind)(), **options)
    else:
        found = fastlsq.solve_nonlinear(getattr(nonlinear, kind)(), **options)
    seconds = time.perf_counter() - start
    return relative_error(found["u_fn"](torch.tensor(fresh)), wanted), seconds


def physics_informed(name, steps=3000):
    """Two tanh layers of 32, trained by Adam on 300 inner and 100 edge points."""
    (conditions, fresh, wanted), rng = sample(name, 100), np.random.default_rng(0)
    sizes = itertools.pairwise([fresh.shape[1], 32, 32, 1])
    params = [(rng.normal(size=shape) / shape[0] ** 0.5, np.zeros(shape[1])) for shape in sizes]
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    def network(params, p):
        p = 4 * p - 2
        for w, b in params[:-1]:
            p = jnp.tanh(p @ w + b)
        return (p @ params[-1][0] + params[-1][1])[0]

    def loss(params):
        def u(p):
            return network(params, p)

        inner, edge = (jax.vmap(jax.tree_util.Partial(f, u))(*rows) for f, *rows in conditions)
        return jnp.mean(inner**2) / np.var(conditions[0][2]) + 10 * jnp.mean(edge**2)

    def step(state, _):
        updates, moments = optimizer.update(jax.grad(loss)(state[0]), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    start = time.perf_counter()
    end = jax.block_until_ready(jax.lax.scan(step, (params, optimizer.init(params)), length=steps))
    seconds = time.perf_counter() - start
    return relative_error(jax.vmap(network, (None, 0))(end[0][0], fresh), wanted), seconds


def search():
    for name, (units, *scales) in SETTINGS.items():
        sides = (ours, units), (fastlsq, None), (fastlsq, units)
        for (side, size), scale in zip(sides, scales, strict=True):
            errors = {s: f"{side(name, size, s)[0]:.0e}" for s in (0.7 * scale, scale, 1.4 * scale)}
            yield f"{name}, {side.__name__}, {size or 'default'} units: {errors}"


def lines():
    yield "| Problem | Units | jaxelm | Warm | FastLSQ | With our units | Network |"
    yield "| --- | --: | --- | --: | --- | --- | --- |"
    ratios = []
    for name, (units, scale, *theirs) in SETTINGS.items():
        found = [in_new_process(ours, name, units, scale)]
        found += [
            in_new_process(fastlsq, name, *p) for p in zip((None, units), theirs, strict=True)
        ]
        found += [in_new_process(physics_informed, name)]
        cells = [f"{error:.0e} in {seconds:.1f} s" for error, seconds, *_ in found]
        yield (
            "| "
            + " | ".join([name, str(units), cells[0], f"{found[0][2]:.1f} s", *cells[1:]])
            + " |"
        )
        ratios.append([found[1][1] / seconds for seconds in found[0][1:]])
    first, warm = map(statistics.geometric_mean, zip(*ratios, strict=True))
    yield f"\nFastLSQ's time over ours: {first:.1f} for a first call, {warm:.1f} for a warm one."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--search", action="store_true", help="try each scale's neighbours")
    for line in search() if parser.parse_args().search else lines():
        print(line, flush=True)
