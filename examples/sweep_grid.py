"""A key × scale × penalty grid of ELMs by nested vmap, and the same in bounded memory."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxelm as je

out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(parents=True, exist_ok=True)

x, y, x_test, y_test = je.datasets.noisy_curve(jax.random.key(0), 300)
keys = jax.random.split(jax.random.key(1), 8)
scales, alphas = np.geomspace(0.25, 16, 7), np.logspace(-5, 1, 7)


def score(key, scale, alpha):
    model, info = je.fit_elm(key, x, y, units=40, scale=scale, alpha=alpha)
    return jnp.where(info.ok, je.metrics.rmse(je.predict(model, x_test), y_test), jnp.nan)


# The penalties share one pass over the rows, wherever their vmap stands.
over_alphas = jax.vmap(score, in_axes=(None, None, 0))
over_scales = jax.vmap(over_alphas, in_axes=(None, 0, None))
errors = jax.jit(jax.vmap(over_scales, in_axes=(0, None, None)))(keys, scales, alphas)

# vmap holds all 392 fits at once. lax.map takes the keys in turn, and holds 49.
in_turn = jax.lax.map(lambda key: over_scales(key, scales, alphas), keys)
print(f"lax.map and vmap differ by at most {np.nanmax(np.abs(in_turn - errors)):.1e}")

median = np.median(errors, axis=0)
row, column = np.unravel_index(np.nanargmin(median), median.shape)
print(f"Best: scale {scales[row]:g}, alpha {alphas[column]:g}, RMSE {median[row, column]:.3f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
mesh = left.pcolormesh(np.log10(alphas), np.log2(scales), median, norm="log")
left.plot(np.log10(alphas[column]), np.log2(scales[row]), "w*", markersize=12)
left.set(xlabel="log₁₀ alpha", ylabel="log₂ scale", title="The median over 8 keys")
figure.colorbar(mesh, label="test RMSE")
for index in (1, 3, 5):
    label = f"scale {scales[index]:g}"
    je.plot.sweep(
        alphas, errors[:, index].T, name="alpha", score="test RMSE", label=label, ax=right
    )
right.set(yscale="log", title="Medians and quartiles")
figure.savefig(out / "sweep_grid.png", dpi=80)
