"""The extreme learning machine on the test curve: random neurons, and ridge for the readout."""

import sys
from functools import partial
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxelm as je

out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(parents=True, exist_ok=True)


def powers(columns, key, x):
    raw = je.basis.polynomial(x, columns - 1, standardize=False)
    return je.basis.concat(je.basis.constant(), raw)


def plain_elm(units, key, x):
    w, b = jax.random.uniform(key, (2, units))
    return je.basis.neurons(2 * w - 1, b, activation="relu")


def experiment(make_basis, key, alpha):
    """Draws the data and the basis, fits, and scores on the test set."""
    data_key, basis_key = jax.random.split(key)
    x, y, x_test, y_test = sample = je.datasets.noisy_curve(data_key, 100)
    model, _ = je.fit(make_basis(basis_key, x), x, y, alpha=alpha, intercept=False)
    return je.metrics.rmse(je.predict(model, x_test), y_test), model, sample


bases = {
    "4 powers": (partial(powers, 4), [1e-4]),
    "5 powers": (partial(powers, 5), [0.0, 1e-4]),
    "8 powers": (partial(powers, 8), [0.0, 1e-4]),
    "100 neurons": (partial(plain_elm, 100), [1e-3, 1e-4]),
}
keys, quartiles = jax.random.split(jax.random.key(0), 200), {}
for name, (make_basis, alphas) in bases.items():
    # One vmap repeats the whole experiment for 200 keys.
    repeat = jax.jit(jax.vmap(partial(experiment, make_basis), in_axes=(0, None)))
    for alpha in alphas:
        errors, models, samples = repeat(keys, alpha)
        low, median, high = quartiles[name, alpha] = np.quantile(errors, [0.25, 0.5, 0.75])
        print(f"{name:>11}, alpha = {alpha:<6}: RMSE {median:.2f} ({low:.2f} to {high:.2f})")

# The results are stacked. Pick one member of the last stack to look at.
model, (x, y, x_test, y_test) = jax.tree.map(lambda leaf: leaf[0], (models, samples))
figure, axes = plt.subplots(2, 2, figsize=(10, 7), layout="constrained")
je.plot.data(x, y, curve=je.datasets.curve, ax=axes[0, 0]).set_title("The data")
je.plot.fit(model, x, y, curve=je.datasets.curve, ax=axes[0, 1]).set_title("100 random neurons")
je.plot.predictions(model, x_test, y_test, ax=axes[1, 0]).set_title("Their predictions")
low, median, high = np.transpose(list(quartiles.values()))
names = [f"{name}, α = {alpha:g}" for name, alpha in quartiles]
axes[1, 1].errorbar(median, names, xerr=[median - low, high - median], fmt="o")
axes[1, 1].set(xlabel="test RMSE", xlim=(0, None), title="Medians and quartiles of 200 draws")
figure.savefig(out / "gallery_2_elm.png", dpi=90)
