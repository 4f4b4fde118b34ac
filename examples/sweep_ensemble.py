"""An ensemble of small ELMs: one vmap over keys fits them, and another predicts."""

import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxelm as je

out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(parents=True, exist_ok=True)

x, y, _, _ = je.datasets.noisy_curve(jax.random.key(0), 300)
keys, grid = jax.random.split(jax.random.key(1), 32), np.linspace(0, 1, 200)

models, infos = jax.vmap(lambda key: je.fit_elm(key, x, y, units=10, scale=3.0, alpha=1e-3))(keys)
assert infos.ok.all()
curves = np.asarray(jax.vmap(je.predict, in_axes=(0, None))(models, grid))

truth, counts = np.asarray(je.datasets.curve(grid)), np.arange(1, len(keys) + 1)
alone = np.sqrt(np.mean((curves - truth) ** 2, axis=1))
together = np.sqrt(np.mean((curves.cumsum(axis=0) / counts[:, None] - truth) ** 2, axis=1))
print(f"RMSE of the median member {np.median(alone):.3f}, and of their mean {together[-1]:.3f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
left.plot(grid, curves.T, color="C0", alpha=0.15, linewidth=1)
left.plot(grid, curves.mean(axis=0), color="C1", label="mean of 32", zorder=3)
je.plot.data(x, y, curve=je.datasets.curve, ax=left)
right.axhline(np.median(alone), color="0.5", linestyle="--", label="median member")
je.plot.sweep(counts, together, name="members", score="RMSE", label="ensemble", ax=right)
figure.savefig(out / "sweep_ensemble.png", dpi=80)
