"""One RBF network trained at several learning rates, in one vmap."""

import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxelm as je

out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(parents=True, exist_ok=True)

x, y, x_test, y_test = je.datasets.noisy_curve(jax.random.key(0), 300)
start, _ = je.fit(je.basis.radial(jax.random.key(1), x, 5), x, y, alpha=0.1)
rates = np.logspace(-4, 1, 6)


def run(rate):
    model, info = je.train(start, x, y, optimizer=optax.adam, learning_rate=rate, steps=400)
    return je.metrics.rmse(je.predict(model, x_test), y_test), info


errors, infos = jax.jit(jax.vmap(run))(rates)
for rate, error, status in zip(rates, errors, infos.status, strict=True):
    print(f"learning rate {rate:<6g}: test RMSE {error:.3f}, {je.Status(int(status)).name}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
je.plot.losses(infos.losses, label=[f"{rate:g}" for rate in rates], ax=left)
sound = np.where(infos.ok, errors, np.nan)
je.plot.sweep(rates, sound, name="learning rate", score="test RMSE", ax=right)
figure.savefig(out / "sweep_learning_rate.png", dpi=80)
