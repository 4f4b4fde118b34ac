"""Measuring where the posterior is least sure, in a loop that compiles once."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxelm as je

out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(parents=True, exist_ok=True)

# The candidates crowd near zero, so those drawn at random seldom tell anything new.
rng, grid = np.random.default_rng(0), np.linspace(0, 1, 200)
pool, noise = jnp.asarray(rng.uniform(size=500) ** 4), 0.05 * rng.normal(size=40)
basis = je.basis.radial_at(grid[::8], 0.06)
start, _ = je.fit_posterior(basis, pool[:2], jnp.sin(12 * pool[:2]), alpha=0.01, noise=0.05)


def learn(actively):
    def measure(posterior, draw):
        index = jnp.where(actively, je.predict_std(posterior, pool).argmax(), draw[0])
        x = pool[index, None]
        posterior = je.observe(posterior, x, jnp.sin(12 * x) + draw[1])
        return posterior, je.metrics.rmse(je.predict(posterior.model, grid), np.sin(12 * grid))

    return jax.lax.scan(measure, start, (np.arange(2, 42), noise))[1]


errors = jax.jit(jax.vmap(learn))(np.array([True, False]))
print(f"RMSE after 40 readings: {errors[0, -1]:.3f} actively, {errors[1, -1]:.3f} at random")

figure, ax = plt.subplots(figsize=(6, 3.2), layout="constrained")
ax.semilogy(errors.T, label=["where least sure", "at random"])
ax.set(xlabel="readings", ylabel="RMSE of the curve")
ax.legend()
figure.savefig(out / "active_learning.png", dpi=70)
