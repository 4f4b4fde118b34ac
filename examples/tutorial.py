"""Draws the pictures of the tutorial: from ridge regression to a sweep, on one small table."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxelm as je

out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(parents=True, exist_ok=True)
data_key, key = jax.random.split(jax.random.key(0))
x, y, _, _ = je.datasets.noisy_rule(data_key, 200, noise=0.2)
grid = np.linspace(0, 1, 200)
errors = {}


def truth(x):
    return np.add(*je.datasets.rule_and_exceptions(x))


def draw(name, model, ax):
    errors[name] = je.metrics.rmse(je.predict(model, grid), truth(grid))
    je.plot.fit(model, x, y, curve=truth, ax=ax).set_title(f"{name}: error {errors[name]:.2f}")


def panels(rows, columns):
    size = 10 if columns > 1 else 7, 3.4 * rows
    return plt.subplots(rows, columns, figsize=size, layout="constrained")[1]


def save(name):
    plt.savefig(out / f"tutorial_{name}.png", dpi=80)


axes = panels(1, 2)
draw("alpha = 1", je.fit(je.basis.linear(x), x, y, alpha=1.0)[0], axes[0])
draw("alpha = 300", je.fit(je.basis.linear(x), x, y, alpha=300.0)[0], axes[1])
save("ridge")

axes = panels(1, 2)
for ax, scale in zip(axes, [0.3, 5.0], strict=True):
    draw(f"scale = {scale:g}", je.fit(je.basis.random(key, x, 100, scale=scale), x, y)[0], ax)
save("elm")

axes = panels(2, 2)
start, _ = je.fit(je.basis.radial(key, x, 10), x, y, alpha=0.1)
trained, _ = je.train(start, x, y, optimizer=optax.adam(0.03), steps=500, alpha=0.1)
for (top, bottom), name, model in zip(axes.T, ["before", "after"], [start, trained], strict=True):
    draw(f"{name} training", model, top)
    je.plot.centers(model, x, ax=bottom)
save("rbf")

model, info = je.fit_rule(key, x, y)
found = je.exceptions(model, x, info=info)
print(found)
errors["rule"] = je.metrics.rmse(je.predict(model, grid), truth(grid))
je.plot.rule(model, x, y, ax=panels(1, 1)).set_title(f"error {errors['rule']:.2f}")
save("rule")


def evidence(scale):
    _, info = je.fit(je.basis.random(key, x, 100, scale=scale), x, y, alpha=0.1)
    return jnp.where(info.ok, info.evidence, jnp.nan)


scales = np.geomspace(1, 100, 9)
scores = jax.vmap(evidence)(scales)
je.plot.sweep(scales, scores, name="scale", score="evidence", ax=panels(1, 1)).set_yscale("linear")
save("sweep")

print(f"best scale {scales[np.nanargmax(scores)]:.1f}")
for name, error in errors.items():
    print(f"{name:16} error {error:.3f}")
