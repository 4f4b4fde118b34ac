"""A surface and its gradient from 100,000 scattered heights, in map coordinates and float32."""

import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxelm as je

out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(parents=True, exist_ok=True)

rng, corner, side = np.random.default_rng(0), np.array([500_000, 5_200_000]), 10_000
wavelengths, angles = np.geomspace(8000, 400, 60), rng.uniform(0, 2 * np.pi, (2, 60))
waves = 2 * np.pi * np.stack([np.cos(angles[0]), np.sin(angles[0])]) / wavelengths[None]


def terrain(x):
    return 900 + np.sin((x - corner[None]) @ waves + angles[1:]) @ (wavelengths / 150)


# Sites thin out towards the east, and there are none in one round patch.
x = rng.uniform(size=(110_000, 2)) ** np.array([[1.6, 1]])
x = corner[None] + side * x[np.hypot(x[:, 0] - 0.65, x[:, 1] - 0.6) > 0.08][:100_000]
model, info = je.interpolate(x, terrain(x))

grid = corner[None] + np.mgrid[0:side:300j, 0:side:300j].T.reshape(-1, 2)
heights = je.predict(model, grid)
gradients = jax.vmap(jax.grad(je.as_function(model)))(grid)
error = np.median(np.abs(heights - terrain(grid)))
print(f"{je.Status(int(info.status)).name}; the median error is {error:.3f} m")

figure, axes = plt.subplots(1, 3, figsize=(11, 3.3), layout="constrained", sharey=True)
axes[0].plot(*((x - corner[None]).T / 1000), ",", color="black", alpha=0.35)
axes[0].set(title=f"{len(x):,} sites", xlim=(0, 10), ylim=(0, 10), aspect=1, ylabel="km north")
panels = [("height, m", heights, "terrain"), ("slope to the east", gradients[:, 0], "RdBu_r")]
for ax, (title, values, colors) in zip(axes[1:], panels, strict=True):
    image = ax.imshow(values.reshape(300, 300), colors, origin="lower", extent=(0, 10, 0, 10))
    figure.colorbar(image, ax=ax)
    ax.set(title=title)
for ax in axes:
    ax.set(xlabel="km east")
figure.savefig(out / "scattered_terrain.png", dpi=80)
