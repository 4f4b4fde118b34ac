"""Forecasting a chaotic series: a vmap over scales and penalties, judged in closed loop.

A model that is best one step ahead may run away once it is fed its own forecasts.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxelm as je

out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(parents=True, exist_ok=True)
LAGS, HORIZON = 12, 100


def mackey_glass(count):
    """The delay equation of Mackey and Glass (1977), with a delay of 17, read every 3 units."""
    values = [1.2] * 171
    for _ in range(30 * (count + 200)):
        now, delayed = values[-1], values[-171]
        values.append(now + 0.1 * (0.2 * delayed / (1 + delayed**10) - 0.1 * now))
    return np.float32(values[::30][-count:])


def windows(series, ahead):
    """Each run of `LAGS` values, and the `ahead` values that follow it."""
    runs = np.lib.stride_tricks.sliding_window_view(series, LAGS + ahead)
    return runs[:, :LAGS], runs[:, LAGS:]


def forecast(model, pasts):
    """`HORIZON` steps from each past, each fed with the forecasts before it."""

    def step(pasts, _):
        following = je.predict(model, pasts)
        return jnp.hstack([pasts[:, 1:], following]), following[:, 0]

    return jax.lax.scan(step, pasts, length=HORIZON)[1].T


# The three parts follow each other in time.
training, validation, test = np.split(mackey_glass(1700), [500, 1100])
pasts, futures = windows(validation, HORIZON)


def trial(scale, alpha):
    x, y = windows(training, 1)
    model, info = je.fit_elm(jax.random.key(0), x, y, units=128, scale=scale, alpha=alpha)
    squares = jnp.square(forecast(model, pasts) - futures)
    errors = jnp.sqrt(jnp.array([squares[:, 0].mean(), squares.mean()]))
    return model, jnp.where(info.ok, errors, jnp.nan)


scales, alphas = np.float32(np.geomspace(0.125, 4, 6)), np.float32(np.logspace(-8, -1, 8))
models, errors = jax.jit(jax.vmap(jax.vmap(trial, (None, 0)), (0, None)))(scales, alphas)

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
left.loglog(errors[..., 0].ravel(), errors[..., 1].ravel(), ".", color="gray")
left.set(xlabel="RMSE one step ahead", ylabel=f"RMSE over {HORIZON} steps", title="Validation")
test_pasts, test_futures = windows(test, HORIZON)
right.set(xlabel="steps ahead", ylabel="RMSE", yscale="log", title="Test")

test_errors = {}
for index, name in enumerate(["one step", "closed loop"]):
    best = np.unravel_index(np.nanargmin(errors[..., index]), errors.shape[:2])
    forecasts = forecast(jax.tree.map(lambda leaf, at=best: leaf[at], models), test_pasts)
    squares = np.square(forecasts - test_futures)
    test_errors[name] = np.sqrt(squares.mean())
    choice = f"scale {scales[best[0]]:g}, alpha {alphas[best[1]]:.0e}"
    print(f"Chosen by the {name} error: {choice}, test RMSE {test_errors[name]:.4f}")
    left.plot(*errors[best], "o", label=f"best by the {name} error")
    right.plot(np.arange(1, HORIZON + 1), np.sqrt(squares.mean(axis=0)))
left.legend()
figure.savefig(out / "forecast_chaos.png", dpi=80)
