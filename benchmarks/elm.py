"""ELM fits and predictions beside hpelm and NumPy."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import jaxelm as je
from benchmarks.timing import Result, on_best_threads, take_turns

with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
    import hpelm

KEY = jax.random.key(0)
INPUTS = 8
SIZES = [(50_000, 128), (500_000, 128), (100_000, 256), (500_000, 512), (100_000, 1024)]
SIZES += [(50_000, 4096)]


def sample(rows, seed=0, inputs=INPUTS):
    """A smooth function of standard normal inputs, with noise of 0.1."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, inputs))
    y = np.sin(x[:, 0] + x[:, 1]) + np.tanh(x[:, 2] * x[:, 3]) + 0.1 * rng.normal(size=rows)
    return np.float32(x), np.float32(y)


def rmse(predicted, y):
    return f"RMSE {np.sqrt(np.mean((np.ravel(predicted) - y) ** 2)):.3f}"


def fit_hpelm(x, y, units, **options):
    machine = hpelm.ELM(x.shape[1], 1, **options)
    machine.add_neurons(units, "tanh")
    machine.train(x, y[:, None])
    return machine


def layer(basis):
    """The basis as `tanh(x @ w + b)` on raw inputs, in float64."""
    shift, scale, offset, w, b = map(np.float64, jax.tree.leaves(basis))
    return w / scale[:, None], b - (shift / scale + offset) @ w


def fit_numpy(x, y, w, b, alpha, chunk=4096):
    """The normal equations by BLAS `syrk`, in the precision of `x`. Gives a predictor."""
    # A last unit that is always 1 serves as the intercept.
    w, b = np.c_[w, np.zeros(len(w))].astype(x.dtype), np.r_[b, 30].astype(x.dtype)
    syrk, gemm = scipy.linalg.get_blas_funcs(["syrk", "gemm"], [x])
    gram, moment = np.asfortranarray(np.diag(np.r_[np.full(len(b) - 1, alpha), 0]), x.dtype), 0
    for start in range(0, len(x), chunk):
        # All through SciPy's BLAS: NumPy has a copy of its own, whose threads would compete.
        hidden = gemm(1, w.T, x[start : start + chunk].T)
        np.tanh(np.add(hidden, b[:, None], out=hidden), out=hidden)
        gram = syrk(1, hidden, beta=1, c=gram, overwrite_c=True)
        moment = moment + gemm(1, hidden, y[start : start + chunk, None])
    coef = scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram, overwrite_a=True), moment)[:, 0]
    return lambda x_new: np.tanh(x_new @ w + b) @ coef


def default_fit(rows, units):
    (x, y), (x_test, y_test) = sample(rows), sample(5000, seed=1)
    x64, y64 = np.float64(x), np.float64(y)
    by_hpelm = functools.partial(fit_hpelm, x64, y64, units)
    ours, peer = take_turns(
        lambda: je.fit_elm(KEY, x, y, units=units),
        by_hpelm if units > 256 else on_best_threads(by_hpelm),
        repeats=1 if rows * units**2 > 1e11 else 3,
    )
    model, info = ours.value
    predicted = je.predict(model, x_test)
    exact = fit_numpy(x64, y64, *layer(model.basis), float(info.alpha))(x_test)
    distance = np.linalg.norm(predicted - exact) / np.linalg.norm(exact)
    assert info.ok
    assert distance < 1e-3
    errors = f"{rmse(predicted, y_test)}; {distance:.0e} from float64"
    return Result(
        "default ELM fit",
        f"{rows:,} × {units}",
        "hpelm, float64",
        ours.seconds,
        peer.seconds,
        ours.first,
        errors,
        rmse(peer.value.predict(np.float64(x_test)), y_test),
    )


def fastest_fit(rows, units, alpha=10.0):
    (x, y), (x_test, y_test) = sample(rows, inputs=32), sample(5000, seed=1, inputs=32)
    basis = je.basis.random(KEY, x, units)
    w, b = layer(basis)
    ours, by_syrk, by_hpelm = take_turns(
        lambda: je.fit(basis, x, y, alpha=alpha, method="cholesky"),
        on_best_threads(lambda: fit_numpy(x, y, w, b, alpha)),
        lambda: fit_hpelm(x, y, units, precision="single", norm=alpha),
    )
    assert ours.value[1].ok
    name, peer, predict = min(
        ("NumPy and syrk, float32", by_syrk, by_syrk.value),
        ("hpelm, float32", by_hpelm, by_hpelm.value.predict),
        key=lambda entry: entry[1].seconds,
    )
    errors = rmse(je.predict(ours.value[0], x_test), y_test), rmse(predict(x_test), y_test)
    size = f"{rows:,} × {units}"
    return Result("fastest method", size, name, ours.seconds, peer.seconds, ours.first, *errors)


def many_small_fits(rows, units, members=100, alpha=0.1):
    """Each side draws its own weights, with the same penalty and its fastest route."""
    (x, y), (x_test, y_test) = sample(rows), sample(5000, seed=1)
    keys, rng = jax.random.split(KEY, members), np.random.default_rng(0)
    sweep = jax.jit(
        jax.vmap(
            lambda key, x, y: je.fit_elm(key, x, y, units=units, alpha=alpha, method="cholesky"),
            in_axes=(0, None, None),
        )
    )

    one_hpelm = functools.partial(fit_hpelm, x, y, units, precision="single", norm=alpha)

    def one_numpy():
        w, b = rng.normal(size=(INPUTS, units)) / INPUTS**0.5, rng.normal(size=units)
        return fit_numpy(x, y, w, b, alpha)

    ours, by_syrk, by_hpelm = take_turns(
        lambda: sweep(keys, x, y),
        on_best_threads(lambda: [one_numpy() for _ in range(members)]),
        on_best_threads(lambda: [one_hpelm() for _ in range(members)]),
    )
    assert ours.value[1].ok.all()
    mean = jax.vmap(je.predict, in_axes=(0, None))(ours.value[0], x_test).mean(axis=0)
    peers = {
        "NumPy and syrk, float32": (by_syrk, by_syrk.value),
        "hpelm, float32": (by_hpelm, [machine.predict for machine in by_hpelm.value]),
    }
    for name, (peer, predictors) in peers.items():
        errors = rmse(mean, y_test), rmse(np.mean([p(x_test) for p in predictors], 0), y_test)
        work, size = f"{members} small ELMs, {name.split()[0].strip(',')}", f"{rows:,} × {units}"
        yield Result(work, size, name, ours.seconds, peer.seconds, ours.first, *errors)


def wide_fit(rows, units):
    """The default fit beside NumPy, which is told the penalty."""
    (x, y), (x_test, y_test) = sample(rows), sample(5000, seed=1)
    model, info = je.fit_elm(KEY, x, y, units=units)
    # The plain normal equations need a larger penalty than ours.
    alpha, (w, b) = max(float(info.alpha), 1e-7 * rows * units), layer(model.basis)
    ours, peer = take_turns(
        lambda: je.fit_elm(KEY, x, y, units=units),
        lambda: fit_numpy(x, y, w, b, alpha),
        repeats=1,
    )
    errors = rmse(je.predict(model, x_test), y_test), rmse(peer.value(x_test), y_test)
    size, name = f"{rows:,} × {units}", "NumPy and syrk, float32"
    return Result("wide ELM fit", size, name, ours.seconds, peer.seconds, ours.first, *errors)


def grid(rows, units):
    """A sweep of 4 keys, 4 scales and 6 penalties, beside Gram and Cholesky written by hand."""
    (x, y), (x_test, y_test) = sample(rows), sample(5000, seed=1)
    seeds, scales, alphas = np.meshgrid(range(4), [0.5, 1, 1.5, 2], np.geomspace(0.1, 10, 6))
    keys = jax.random.split(KEY, 4)[seeds.ravel()]
    members = keys, np.float32(scales.ravel()), np.float32(alphas.ravel())

    def with_jaxelm(key, scale, alpha, x, y):
        return je.fit_elm(key, x, y, units=units, scale=scale, alpha=alpha)

    def by_hand(key, scale, alpha, x, y):
        w = scale * jax.random.normal(key, (INPUTS + 1, units)) / INPUTS**0.5
        hidden = jnp.tanh((x - x.mean(axis=0)) / x.std(axis=0) @ w[1:] + w[0])
        factor = jax.scipy.linalg.cho_factor(hidden.T @ hidden + alpha * jnp.eye(units))
        return jax.scipy.linalg.cho_solve(factor, hidden.T @ y)

    sweeps = (jax.jit(jax.vmap(f, (0, 0, 0, None, None))) for f in (with_jaxelm, by_hand))
    ours, peer = take_turns(*(functools.partial(sweep, *members, x, y) for sweep in sweeps))
    assert ours.value[1].ok.all()
    error = rmse(jax.vmap(je.predict, (0, None))(ours.value[0], x_test).mean(axis=0), y_test)
    times = ours.seconds, peer.seconds, ours.first
    return Result("vmap of 96 ELMs", f"{rows:,} × {units}", "JAX by hand", *times, error)


def prediction(units, rows=1_000_000, chunk=512):
    x, y = sample(rows)
    model, _ = je.fit_elm(KEY, x[:2000], y[:2000], units=units, alpha=1.0, method="cholesky")
    w, b, coef, intercept = map(np.float32, (*layer(model.basis), model.coef, model.intercept))

    def by_numpy():
        # Chunks that stay in cache, worked in place, are NumPy's fastest form.
        values = np.empty(rows, np.float32)
        for start in range(0, rows, chunk):
            hidden = x[start : start + chunk] @ w
            values[start : start + chunk] = (
                np.tanh(np.add(hidden, b, out=hidden), out=hidden) @ coef
            )
        return values + intercept

    ours, chunked, whole = take_turns(
        lambda: je.predict(model, x),
        on_best_threads(by_numpy),
        lambda: np.tanh(x @ w + b) @ coef + intercept,
    )
    for name, peer in {"NumPy in chunks": chunked, "NumPy in one line": whole}.items():
        errors = rmse(ours.value, y), rmse(peer.value, y)
        size = f"{rows:,} × {units}"
        yield Result(
            f"predict, {name}", size, name, ours.seconds, peer.seconds, ours.first, *errors
        )


def run():
    for size in SIZES:
        yield default_fit(*size)
    for size in [(100_000, 256), (100_000, 1024)]:
        yield fastest_fit(*size)
    for size in [(200, 20), (1000, 64)]:
        yield from many_small_fits(*size)
    for size in [(1000, 64), (4000, 128), (10_000, 256)]:
        yield grid(*size)
    yield wide_fit(50_000, 4096)
    for units in (128, 512):
        yield from prediction(units)
