"""From the exact solve to ridge: why a fit wants more rows than columns, or a penalty."""

import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxelm as je

out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(parents=True, exist_ok=True)
figure, axes = plt.subplots(2, 2, figsize=(10, 7), layout="constrained")
curve = je.datasets.curve

with jax.enable_x64():
    # Two nearly equal equations. Their exact solution is huge, and a tiny penalty tames it.
    a, b, new = np.array([[1, 1], [1, 1.00001]]), np.array([1, 0.99]), np.array([1, 2])
    for alpha in 0.0, 1e-3:
        coef, _ = je.ridge(a, b, alpha)
        print(f"alpha = {alpha}: coef = {coef}, which sends (1, 2) to {coef @ new:.3f}")

    # As many coefficients as rows: the Vandermonde system has one solution, wild between the rows.
    x, y, _, _ = je.datasets.noisy_curve(jax.random.key(2), 10)
    powers = je.basis.concat(je.basis.constant(), je.basis.polynomial(x, 9, standardize=False))
    exact, _ = je.fit(powers, x, y, alpha=0.0, intercept=False)
    je.plot.fit(exact, x, y, curve=curve, ax=axes[0, 0]).set_title("Degree 9 through 10 points")

    # The first cure is a penalty. This is the textbook's: on raw powers, the constant included.
    ridge, _ = je.fit(powers, x, y, alpha=1e-6, intercept=False)
    je.plot.fit(ridge, x, y, curve=curve, ax=axes[0, 1]).set_title("The same, with α = 1e-6")

    # Too little penalty follows the noise, and too much misses the curve.
    alphas, grid = np.logspace(-22, 0, 45), np.linspace(x.min(), x.max(), 200)

    def error(alpha):
        model, _ = je.fit(powers, x, y, alpha=alpha, intercept=False)
        return je.metrics.rmse(je.predict(model, grid), curve(grid))

    errors = np.array([error(alpha) for alpha in alphas])
    je.plot.sweep(alphas, errors, name="penalty α", score="RMSE from the curve", ax=axes[1, 0])
    axes[1, 0].set(title="The same, for every penalty", yscale="log")

    # The second cure is more rows than coefficients: least squares.
    x, y, _, _ = je.datasets.noisy_curve(jax.random.key(2), 100)
    squares, _ = je.fit(je.basis.polynomial(x, 9), x, y, alpha=0.0)
    je.plot.fit(squares, x, y, curve=curve, ax=axes[1, 1]).set_title("Least squares on 100 points")

figure.savefig(out / "gallery_1_ridge.png", dpi=90)
