"""The heat equation: its basis's scale by `vmap`, then its diffusivity from noisy readings."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxelm as je

jax.config.update("jax_enable_x64", True)
out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(parents=True, exist_ok=True)

# A point is (place, time). The rod's ends are kept at zero.
rng, diffusivity, t = np.random.default_rng(0), 0.2, np.linspace(0, 1, 40)
inner, fresh, probes = rng.uniform(size=(3, 400, 2))
edge = np.r_[np.c_[t, 0 * t], np.c_[0 * t, t], np.c_[0 * t + 1, t]]


def exact(points):
    return np.sin(np.pi * points[:, 0]) * np.exp(-diffusivity * np.pi**2 * points[:, 1])


def heat(u, p, k):
    return jax.grad(u)(p)[1] - k * jax.hessian(u)(p)[0, 0]


def solve(k, scale):
    basis = je.basis.random(jax.random.key(0), inner, 120, activation="sin", scale=scale)
    conditions = [
        (lambda u, p: heat(u, p, k), inner),
        (lambda u, p: u(p) - jnp.sin(jnp.pi * p[0]), edge),
    ]
    return je.collocate(basis, conditions)[0]


def score(scale):
    model = solve(diffusivity, scale)
    residuals = jax.vmap(lambda p: heat(je.as_function(model), p, diffusivity))(fresh)
    return jnp.sqrt(jnp.mean(residuals**2)), je.metrics.rmse(je.predict(model, fresh), exact(fresh))


scales = np.geomspace(0.25, 4, 9)
residuals, errors = jax.jit(jax.vmap(score))(scales)
best = scales[residuals.argmin()]
readings = exact(probes) + 0.02 * rng.normal(size=len(probes))


@jax.jit
def improve(k):
    """A Gauss–Newton step in the diffusivity, through the solve."""
    found, slope = jax.jvp(lambda k: je.predict(solve(k, best), probes), (k,), (1.0,))
    return k + slope @ (readings - found) / (slope @ slope)


guesses = [np.float64(0.05)]
for _ in range(6):
    guesses.append(improve(guesses[-1]))
print(f"Scale {best:.2f}, RMSE {errors[residuals.argmin()]:.0e}; diffusivity {guesses[-1]:.4f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
left.loglog(scales, np.c_[residuals, errors], "o-", label=["residual, fresh points", "true error"])
left.set_xscale("log", base=2)
left.set_xlabel("scale")
left.legend()
right.plot(guesses, "o-")
right.axhline(diffusivity, color="k", linestyle="--")
right.set(xlabel="step", ylabel="diffusivity")
figure.savefig(out / "equation_inverse.png", dpi=70)
