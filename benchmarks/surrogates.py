"""A posterior on random sines as a surrogate model, beside scikit-learn's Gaussian process.

Each seed gives both sides the same points. The error and the coverage of 95% bands are those of a
fit on 40 Latin hypercube points. The optimisation starts from 10 such points, and adds 30 by
expected improvement among random candidates. Both sides learn a length for each input by the
marginal likelihood, and are told that the noise is negligible.
"""

import argparse
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import norm, qmc
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel

import jaxelm as je

FIRST, EVALUATIONS, CANDIDATES, TRIALS = 10, 40, 1000, 8
UNITS_OF_A_FIT, UNITS_OF_A_SEARCH = 1024, 256  # A search refits 30 times.
FIRST_LENGTH, NOISE = 0.3, 1e-4  # The noise is a share of the targets' deviation.
HARTMANN_A = np.array([[3, 10, 30], [0.1, 10, 35], [3, 10, 30], [0.1, 10, 35]])
HARTMANN_P = 1e-4 * np.array(
    [[3689, 1170, 2673], [4699, 4387, 7470], [1091, 8732, 5547], [381, 5743, 8828]]
)


def branin(x):
    a, b = 15 * x[:, 0] - 5, 15 * x[:, 1]
    valley = b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def hartmann3(x):
    return -np.exp(-(HARTMANN_A * (x[:, None] - HARTMANN_P) ** 2).sum(axis=2)) @ [1, 1.2, 3, 3.2]


# The function on the unit cube, its inputs, and its least value.
PROBLEMS = {"Branin": (branin, 2, 0.397887), "Hartmann-3": (hartmann3, 3, -3.86278)}


def sines(w, b, lengths):
    return je.basis.neurons(w / lengths[:, None], b, activation="sin")


@jax.jit
def improve_lengths(key, w, b, lengths, x, y, seen):
    """The likeliest of these lengths and some random changes to them."""

    def evidence(trial):
        return je.fit(sines(w, b, trial), x, y, weights=seen, alpha=1e-12 * len(b))[1].evidence

    trials = lengths * jnp.exp(0.3 * jax.random.normal(key, (TRIALS, len(lengths))).at[0].set(0))
    return trials[jnp.nanargmax(jax.vmap(evidence)(trials))]


@jax.jit
def mean_and_deviation(w, b, lengths, x, y, seen, queries):
    noise = NOISE * y.std(where=seen > 0)
    posterior, _ = je.fit_posterior(sines(w, b, lengths), x, y, weights=seen, noise=noise)
    return je.predict(posterior.model, queries), je.predict_std(posterior, queries)


def by_jaxelm(seed, inputs, units):
    rng = np.random.default_rng([seed, 1])
    # A sine and a cosine of each of some evenly spread Gaussian frequencies.
    w = np.tile(qmc.MultivariateNormalQMC(np.zeros(inputs), seed=seed).random(units // 2).T, 2)
    b = np.repeat([0, np.pi / 2], units // 2)
    lengths, rounds = np.full(inputs, FIRST_LENGTH), 20

    def surrogate(x, y, queries):
        nonlocal lengths, rounds
        # Rows of weight zero keep the shapes fixed, so nothing compiles again.
        index = np.arange(EVALUATIONS)
        rows = x[index % len(x)], y[index % len(x)], np.float64(index < len(x))
        for _ in range(rounds):
            lengths = improve_lengths(jax.random.key(rng.integers(2**31)), w, b, lengths, *rows)
        rounds = 1
        return mean_and_deviation(w, b, lengths, *rows, queries)

    return surrogate


def by_sklearn(seed, inputs, units):
    prior = ConstantKernel() * RBF(np.full(inputs, FIRST_LENGTH), (1e-2, 1e2))
    process = GaussianProcessRegressor(
        prior, alpha=NOISE**2, normalize_y=True, n_restarts_optimizer=1, random_state=seed
    )
    return lambda x, y, queries: process.fit(x, y).predict(queries, return_std=True)


SIDES = {"jaxelm": by_jaxelm, "scikit-learn": by_sklearn}


def score(side, function, inputs, least, seed):
    """The RMSE over the targets' deviation, the coverage, and the best value less the least."""
    rng = np.random.default_rng(seed)
    x = qmc.LatinHypercube(inputs, seed=seed).random(EVALUATIONS)
    queries = rng.uniform(size=(CANDIDATES, inputs))
    mean, deviation = side(seed, inputs, UNITS_OF_A_FIT)(x, function(x), queries)
    misses = np.abs(mean - function(queries))
    error = np.sqrt(np.mean(misses**2)) / function(queries).std()
    coverage = np.mean(misses <= 1.96 * deviation)

    surrogate = side(seed, inputs, UNITS_OF_A_SEARCH)
    x = qmc.LatinHypercube(inputs, seed=seed).random(FIRST)
    while len(x) < EVALUATIONS:
        candidates = rng.uniform(size=(CANDIDATES, inputs))
        mean, deviation = map(np.asarray, surrogate(x, function(x), candidates))
        z = (function(x).min() - mean) / np.maximum(deviation, 1e-12)
        x = np.vstack([x, candidates[np.argmax(deviation * (z * norm.cdf(z) + norm.pdf(z)))]])
    return error, coverage, function(x).min() - least


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", ConvergenceWarning)
    print("| function | surrogate | mean error | coverage | best above least: median, worst |")
    print("| --- " * 5 + "|")
    for name, problem in PROBLEMS.items():
        for side in options.sides:
            scores = [score(SIDES[side], *problem, seed) for seed in range(options.seeds)]
            errors, coverages, gaps = np.transpose(scores)
            figures = f"{errors.mean():.4f} | {coverages.mean():.0%} | {np.median(gaps):.4f}"
            print(f"| {name} | {side} | {figures}, {gaps.max():.4f} |", flush=True)


if __name__ == "__main__":
    main()
