"""Minimising Branin's function by Thompson sampling, in a loop that compiles once."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxelm as je

out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(parents=True, exist_ok=True)
jax.config.update("jax_enable_x64", True)


def branin(x):
    a, b = 15 * x[:, 0] - 5, 15 * x[:, 1]
    valley = b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * jnp.cos(a) + 10


# Sines of Gaussian frequencies stand in for a Gaussian process.
rng, first, total = np.random.default_rng(0), 10, 40
w, b = rng.normal(size=(2, 128)), rng.uniform(0, 2 * np.pi, 128)
scales, at_random = np.geomspace(1, 8, 8), rng.uniform(size=(total, 2))


def evaluate_next(x, count):
    # The rows still to come have no weight, so every step has the same shapes.
    y, seen = branin(x), jnp.arange(total) < count

    def fit(scale):
        basis = je.basis.neurons(scale * w, b, activation="sin")
        return je.fit_posterior(basis, x, y, weights=seen, noise=0.01)

    posteriors, info = jax.vmap(fit)(scales)
    best = jnp.where(info.ok, info.evidence, -jnp.inf).argmax()
    posterior = jax.tree.map(lambda leaf: leaf[best], posteriors)

    model_key, candidate_key = jax.random.split(jax.random.key(count))
    candidates = jax.random.uniform(candidate_key, (2000, 2))
    (guess,) = jax.vmap(je.predict, (0, None))(je.sample(model_key, posterior, 1), candidates)
    return x.at[count].set(candidates[guess.argmin()]), None


x, _ = jax.lax.scan(evaluate_next, jnp.asarray(at_random), np.arange(first, total))
gaps = np.minimum.accumulate([branin(x), branin(at_random)], axis=1) - 0.397887
print(f"above the least value: {gaps[0, -1]:.3f} by Thompson sampling, {gaps[1, -1]:.3f} at random")

figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
grid = np.mgrid[0:1:100j, 0:1:100j]
left.contourf(*grid, np.log(branin(grid.reshape(2, -1).T)).reshape(100, 100), 12, cmap="Greys_r")
left.plot(*x[:first].T, "s", label="first points")
left.plot(*x[first:].T, ".", label="chosen")
left.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
right.semilogy(np.arange(1, total + 1), gaps.T, label=["Thompson sampling", "at random"])
right.set(xlabel="evaluations", ylabel="best value above the least")
right.legend()
figure.savefig(out / "bayesian_optimisation.png", dpi=75)
