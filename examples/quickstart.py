"""Fits the three kinds of model, prints their test errors and writes out/quickstart.png."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt

import jaxelm as je

data_key, key = jax.random.split(jax.random.key(0))
x, y, x_test, y_test = je.datasets.noisy_rule(data_key)

fits = {
    "extreme learning machine": (je.fit_elm(key, x, y, units=128, scale=8), je.plot.fit),
    "RBF network": (je.fit_rbf(key, x, y, units=16), je.plot.fit),
    "rule plus exceptions": (je.fit_rule(key, x, y, units=2), je.plot.rule),
}

figure, axes = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained", sharey=True)
for ax, (name, ((model, info), draw)) in zip(axes, fits.items(), strict=True):
    error = je.metrics.rmse(je.predict(model, x_test), y_test)
    print(f"{name:25} test RMSE {error:.3f}   ok: {info.ok}")
    draw(model, x, y, ax=ax).set_title(name)
    ax.legend(loc="lower center", ncols=4, fontsize="small")
axes[0].set_ylim(bottom=-1.2)  # This leaves room for the legends.

picture = Path("out/quickstart.png")
picture.parent.mkdir(exist_ok=True)
figure.savefig(picture, dpi=80)
print(f"wrote {picture}")
