"""One network, trained on three other losses: for outliers, for quantiles and for counts."""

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
figure, axes = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
rng = np.random.default_rng(0)
x, grid = rng.uniform(0, 6, 500), np.linspace(0, 6, 200)
basis = je.basis.radial(jax.random.key(0), x, 8)


def trained(start, y, loss):
    """Starts from least squares on `start`, and minimises `loss` on `y`."""
    model, _ = je.fit(basis, x, start, alpha=0.1)
    options = {"optimizer": optax.adam, "learning_rate": 0.01, "steps": 500, "freeze": "basis"}
    return je.train(model, x, y, loss=loss, **options)[0]


def draw(ax, title, y, truth, curves):
    ax.plot(x, y, ".", color="0.75", markersize=4)
    ax.plot(grid, truth, "k--", label="truth")
    for name, curve in curves.items():
        ax.plot(grid, curve, label=name)
    ax.set(title=title, xlabel="x", ylabel="y")
    ax.legend()
    return {name: np.abs(curve - truth).mean() for name, curve in curves.items()}


def huber(outputs, y):
    return optax.huber_loss(outputs, y, delta=0.2)


def pinball(outputs, y):
    return jnp.maximum(0.9 * (y - outputs), 0.1 * (outputs - y))


def poisson(log_rate, counts):
    return jnp.exp(log_rate) - counts * log_rate


# A tenth of the rows are far too high, and pull least squares up.
y = np.sin(x) + 0.15 * rng.normal(size=500) + rng.uniform(3, 7, 500) * (rng.random(500) < 0.1)
curves = {
    "squared error": je.predict(je.fit(basis, x, y, alpha=0.1)[0], grid),
    "Huber": je.predict(trained(y, y, huber), grid),
}
errors = draw(axes[0], "Outliers", y, np.sin(grid), curves)

# The noise grows along x. Nine tenths of a normal lie below 1.28 standard deviations.
y = np.sin(x) + (0.1 + x / 6) * rng.normal(size=500)
curves = {"pinball": je.predict(trained(y, y, pinball), grid)}
errors |= draw(axes[1], "The 90% quantile", y, np.sin(grid) + 1.28 * (0.1 + grid / 6), curves)

# The model gives the logarithm of the rate, so the rate is never negative.
y = rng.poisson(np.exp(2 * np.sin(x)))
curves = {"Poisson": np.exp(je.predict(trained(np.log1p(y), y, poisson), grid))}
errors |= draw(axes[2], "Counts", y, np.exp(2 * np.sin(grid)), curves)

for name, error in errors.items():
    print(f"mean distance from the truth, {name}: {error:.3f}")
figure.savefig(out / "losses.png", dpi=90)
