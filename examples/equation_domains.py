"""Poisson's equation on an L with a Neumann edge, and a wave with time as an input."""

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
key, rng = jax.random.key(0), np.random.default_rng(0)


def along(*corners):
    """Points on the sides that join the corners."""
    sides = np.linspace(corners[:-1], corners[1:], 60)
    return sides.reshape(-1, 2)


def in_the_l(count):
    points = rng.uniform(size=(count, 2))
    return points[(points < 0.5).any(axis=1)]


def heat(p):
    return jnp.exp(p[0]) * jnp.sin(5 * p[1])


def wave(p):
    return jnp.sin(2 * jnp.pi * p[0]) * jnp.cos(2 * jnp.pi * p[1])


poisson_conditions = [
    (lambda u, p: jnp.trace(jax.hessian(u)(p)) + 24 * heat(p), in_the_l(1200)),
    (lambda u, p: u(p) - heat(p), along((1, 0), (1, 0.5), (0.5, 0.5), (0.5, 1), (0, 1), (0, 0))),
    (lambda u, p: jax.grad(u)(p)[1] - 5 * jnp.exp(p[0]), along((0, 0), (1, 0))),
]
# A point is (place, time). The string is held at both ends, and let go from rest.
wave_conditions = [
    (lambda u, p: jnp.diff(jnp.diag(jax.hessian(u)(p))), rng.uniform(size=(900, 2))),
    (lambda u, p: u(p) - wave(p), along((0, 1), (0, 0), (1, 0), (1, 1))),
    (lambda u, p: jax.grad(u)(p)[1], along((0, 0), (1, 0))),
]
problems = {
    "Poisson": (poisson_conditions, heat, in_the_l(8000)),
    "Wave": (wave_conditions, wave, rng.uniform(size=(8000, 2))),
}

figure, axes = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
errors = {}
for ax, (name, (conditions, solution, fresh)) in zip(axes, problems.items(), strict=True):
    basis = je.basis.random(key, conditions[0][1], 300, activation="sin", scale=1.5)
    model, info = je.collocate(basis, conditions)
    assert info.ok
    found, wanted = je.predict(model, fresh), jax.vmap(solution)(fresh)
    errors[name] = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
    ax.set(title=f"{name}: relative error {errors[name]:.0e}", aspect=1)
    figure.colorbar(ax.scatter(*fresh.T, c=found, s=12, cmap="RdBu_r"))
    print(ax.get_title())
figure.savefig(out / "equation_domains.png", dpi=70)
