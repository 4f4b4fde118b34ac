"""Radial units answer only near their centres. Four classifiers differ in where they put them."""

import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxelm as je

out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(parents=True, exist_ok=True)
figure, axes = plt.subplots(2, 3, figsize=(12, 7), layout="constrained")
key, rng = jax.random.key(0), np.random.default_rng(0)

# A disc inside a ring, with a blurred edge.
points = rng.uniform(-1, 1, (1150, 2))
labels = (np.hypot(*points.T) + 0.1 * rng.normal(size=1150) < 0.7).astype(int)
x, y, x_test, y_test = points[:150], labels[:150], points[150:], labels[150:]

# Local against distributed: any input wakes one or two radial units, but many neurons.
line = np.linspace(-1, 1, 200)
local = je.basis.radial_at(np.linspace(-0.9, 0.9, 10), 0.1)
distributed = je.basis.random(key, line, 10, activation="sigmoid", scale=3.0)
je.plot.centers(local, line, ax=axes[0, 0]).set_title("Radial units are local")
axes[1, 0].plot(line, je.features(distributed, line), linewidth=1)
axes[1, 0].set(xlabel="x", ylabel="response", title="Neurons are distributed")

few = je.basis.radial(key, x, 9, width=0.6)
models = {
    # A few centres, where the rows are dense, and a readout in closed form.
    "k-means, 9 units": je.fit(few, x, y, alpha=1e-2, classes=2)[0],
    # A centre on every row and no penalty: every training label is met, the noisy ones too.
    "Full network": je.fit(je.basis.radial_at(x, 0.1), x, y, alpha=0.0, classes=2)[0],
    # A centre on every row and nothing fitted: the nearest rows vote.
    "7 nearest votes": je.fit_votes(x, y, k=7, classes=2)[0],
    # Only the rows near the boundary keep their centres.
    "SVM": je.keep_support_vectors(je.fit_svm(x, y, gamma=2.0, c=10.0)[0]),
}
scores = {}
for ax, (name, model) in zip(axes[:, 1:].flat, models.items(), strict=True):
    scores[name] = je.metrics.accuracy(je.predict_label(model, x_test), y_test)
    print(f"{name}: test accuracy {scores[name]:.1%}")
    je.plot.regions(model, x, y, ax=ax).set_title(f"{name}: {scores[name]:.0%} right")
je.plot.centers(few, ax=axes[0, 1])
axes[1, 2].plot(*models["SVM"].basis.centers.T, "ko", fillstyle="none", markeredgewidth=0.6)
figure.savefig(out / "gallery_3_radial.png", dpi=90)
