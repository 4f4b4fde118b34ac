"""Gradient descent moves centres and widths to where the targets need them."""

import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxelm as je

out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(parents=True, exist_ok=True)
figure, (top, bottom) = plt.subplots(2, 3, figsize=(12, 7), layout="constrained")
key, rng, scores = jax.random.key(0), np.random.default_rng(0), {}

# Regression. Four evenly spread units suit the inputs, and know nothing of the curve.
x, y, x_test, y_test = je.datasets.noisy_curve(key, 300, noise=0.3)
before, _ = je.fit(je.basis.radial_at([0.125, 0.375, 0.625, 0.875], 0.15), x, y, alpha=0.01)
after, info = je.train(before, x, y, optimizer=optax.adam(0.02), steps=400, alpha=0.01)
for ax, name, model in (top[0], "before", before), (top[1], "after", after):
    scores["RMSE", name] = je.metrics.rmse(je.predict(model, x_test), y_test)
    je.plot.centers(model, x, ax=ax)
    je.plot.fit(model, x, y, curve=je.datasets.curve, ax=ax)
    ax.set_title(f"Regression {name}: RMSE {scores['RMSE', name]:.2f}")
je.plot.losses(info.losses, ax=top[2]).set_title("Mean squared error")

# Classification. The same `train` minimises a classifier's cross-entropy under a softmax.
points = rng.uniform(-1, 1, (1400, 2))
in_disc = np.hypot(points[:, 0] + 0.4, points[:, 1] - 0.45) < 0.35
in_band = np.hypot((points[:, 0] - 0.1) / 0.8, (points[:, 1] + 0.45) / 0.22) < 1
labels = in_disc + 2 * in_band
x, y, x_test, y_test = points[:400], labels[:400], points[400:], labels[400:]
corners = [[-0.5, -0.5], [-0.5, 0.5], [0.5, -0.5], [0.5, 0.5]]
basis = je.basis.radial_at(corners, np.full((4, 2), 0.4))  # A width per unit and per input.
before, _ = je.fit(basis, x, y, alpha=0.01, classes=3)
after, info = je.train(before, x, y, optimizer=optax.adam(0.05), steps=400)
for ax, name, model in (bottom[0], "before", before), (bottom[1], "after", after):
    scores["accuracy", name] = je.metrics.accuracy(je.predict_label(model, x_test), y_test)
    je.plot.regions(model, x, y, ax=ax)
    je.plot.centers(model, ax=ax)
    ax.set_title(f"Softmax {name}: {scores['accuracy', name]:.0%} right")
je.plot.losses(info.losses, ax=bottom[2]).set_title("Cross-entropy")

for (score, name), value in scores.items():
    print(f"test {score} {name} training: {value:.3f}")
figure.savefig(out / "gallery_4_training.png", dpi=90)
