"""A linear rule with radial units for its exceptions, trained jointly or in two stages."""

import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt

import jaxelm as je

out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(parents=True, exist_ok=True)
figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained", sharey=True)
data_key, key = jax.random.split(jax.random.key(0))

# The rule is 2x − 0.5. One exception rises above it near 0.25, and one falls below it near 0.7.
x, y, x_test, y_test = je.datasets.noisy_rule(data_key)

# Joint: the rule and the units move together, so the units free the rule from the exceptions.
# Staged: the rule is fitted first and frozen. It is the plain line that anyone can check,
# and the exceptions have tilted it.
rules, errors = {}, {}
for ax, mode in zip(axes, ["joint", "staged"], strict=True):
    model, _ = je.fit_rule(key, x, y, units=2, curves=False, mode=mode)
    slope, offset = rules[mode] = tuple(part.item() for part in je.rule(model))
    errors[mode] = je.metrics.rmse(je.predict(model, x_test), y_test)
    summary = f"{mode}: rule {slope:.2f}x {offset:+.2f}, test RMSE {errors[mode]:.3f}"
    print(summary)
    je.plot.rule(model, x, y, ax=ax).set_title(summary)
figure.savefig(out / "gallery_5_rule.png", dpi=90)
