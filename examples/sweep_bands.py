"""Banded ridge: a penalty for each group of columns, by the gradient of the leave-one-out error."""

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

# Three groups of columns: strong, weak, and of no use.
rng, band = np.random.default_rng(0), np.repeat([0, 1, 2], [10, 30, 60])
x, x_test = np.split(rng.normal(size=(1150, 100)), [150])
coef = rng.normal(size=100) * np.array([1, 0.15, 0])[band]
y = x @ coef + rng.normal(size=150)
basis, optimizer = je.basis.linear(x), optax.adam(0.3)


def log_loo(logs):
    models, info = je.path(basis, x, y, [1.0], penalty_weights=jnp.exp(logs)[band])
    return jnp.log(info.loo[0]), jax.tree.map(lambda leaf: leaf[0], models)


def step(carry, _):
    logs, state = carry
    gradient, model = jax.grad(log_loo, has_aux=True)(logs)
    updates, state = optimizer.update(gradient, state)
    error = je.metrics.rmse(je.predict(model, x_test), x_test @ coef)
    return (optax.apply_updates(logs, updates), state), (jnp.exp(logs), error)


_, (penalties, errors) = jax.lax.scan(step, (jnp.zeros(3), optimizer.init(jnp.zeros(3))), length=60)
plain = je.metrics.rmse(je.predict(je.fit(basis, x, y)[0], x_test), x_test @ coef)
print(f"Test RMSE {errors[-1]:.2f}, and {plain:.2f} with one penalty. Penalties: {penalties[-1]}")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
left.semilogy(penalties, label=["strong", "weak", "of no use"])
left.set(xlabel="step", ylabel="penalty")
right.plot(errors, label="banded")
right.axhline(plain, color="k", linestyle="--", label="one penalty, by the evidence")
right.set(xlabel="step", ylabel="test RMSE")
left.legend()
right.legend()
figure.savefig(out / "sweep_bands.png", dpi=70)
