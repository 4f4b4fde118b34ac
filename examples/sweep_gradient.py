"""Tuning by gradient: optax lowers the leave-one-out error in the penalty and the widths."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxelm as je

out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(parents=True, exist_ok=True)

# Only the first two of four inputs matter, and the second less than the first.
rng = np.random.default_rng(0)
x, x_test = rng.uniform(-1, 1, (2, 300, 4))
y, y_test = (np.sin(5 * rows[:, 0]) + rows[:, 1] ** 2 for rows in (x, x_test))
y = y + 0.1 * rng.normal(size=300)
optimizer = optax.adam(0.1)


def log_loo(logs):
    basis = je.basis.radial_at(x[:40], jnp.exp(logs["widths"]))
    models, info = je.path(basis, x, y, jnp.exp(logs["alpha"]))
    return jnp.log(info.loo[0]), (jax.tree.map(lambda leaf: leaf[0], models), info)


def step(carry, _):
    logs, state = carry
    gradient, (model, info) = jax.grad(log_loo, has_aux=True)(logs)
    updates, state = optimizer.update(gradient, state)
    errors = jnp.sqrt(info.loo[0]), je.metrics.rmse(je.predict(model, x_test), y_test)
    return (optax.apply_updates(logs, updates), state), (logs, errors, info.ok)


start = {"widths": jnp.zeros((1, 4)), "alpha": jnp.zeros(1)}
_, (logs, (loo, test), ok) = jax.lax.scan(step, (start, optimizer.init(start)), length=50)
widths, alpha = np.exp(logs["widths"][:, 0]), np.exp(logs["alpha"][:, 0])
print(f"Test RMSE from {test[0]:.3f} to {test[-1]:.3f}; {np.sum(~ok)} steps flagged")
print(f"alpha {alpha[-1]:.2g}, widths", *(f"{width:.2f}" for width in widths[-1]))

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
labels = ["leave-one-out, with noise of 0.1", "test, without noise"]
je.plot.losses(np.stack([loo, test]), label=labels, ax=left).set_ylabel("RMSE")
right.semilogy(widths, label=[f"width of input {index}" for index in range(4)])
right.semilogy(alpha, "k--", label="alpha")
right.set_xlabel("step")
right.legend()
figure.savefig(out / "sweep_gradient.png", dpi=80)
