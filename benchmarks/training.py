"""Full-batch Adam steps on a Gaussian network, against the best of several eager PyTorch forms.

Both sides train centres, one log-width per unit, weights and intercept, from the same start.
"""

import functools
import time

import jax
import numpy as np
import optax
import torch

import jaxelm as je
from benchmarks.timing import Result, take_turns

INPUTS = 8
RATE = 1e-2
# Rows, units and steps.
SIZES = ((256, 32, 1000), (1024, 64, 500), (4096, 128, 200), (16384, 32, 200), (16384, 256, 40))


def one_product(x, lifted, centers, log_widths):
    precision = torch.exp(-2 * log_widths)[:, None]
    weighted = precision * centers
    of_units = torch.cat(
        [weighted, -precision / 2, -(weighted * centers).sum(1, keepdim=True) / 2], 1
    )
    return (lifted @ of_units.T).exp_()


def expanded_square(x, lifted, centers, log_widths):
    sizes = lifted[:, INPUTS, None] + (centers * centers).sum(1)
    return (torch.addmm(sizes, x, centers.T, alpha=-2) * (-torch.exp(-2 * log_widths) / 2)).exp_()


def by_cdist(x, lifted, centers, log_widths):
    return (torch.cdist(x, centers).square() * (-torch.exp(-2 * log_widths) / 2)).exp_()


def torch_adam(form, adam_options, model, x, y, steps):
    """Gives the loss before the last step."""
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    lifted = torch.cat([x, (x * x).sum(1, keepdim=True), torch.ones(len(x), 1)], 1)
    start = model.basis.locations, model.basis.log_widths[:, 0], model.coef, model.intercept
    params = [torch.tensor(np.asarray(part), requires_grad=True) for part in start]
    centers, log_widths, coef, intercept = params
    optimizer = torch.optim.Adam(params, RATE, **adam_options)
    for _ in range(steps):
        optimizer.zero_grad()
        outputs = torch.addmv(intercept, form(x, lifted, centers, log_widths), coef)
        loss = torch.nn.functional.mse_loss(outputs, y)
        loss.backward()
        optimizer.step()
    return loss.item()


def fastest_torch(model, x, y, trial_steps):
    def seconds(run):
        run(2)
        start = time.perf_counter()
        run(trial_steps)
        return time.perf_counter() - start

    forms = one_product, expanded_square, by_cdist
    options = {"fused": True}, {"foreach": True}
    runs = [functools.partial(torch_adam, f, o, model, x, y) for f in forms for o in options]
    return min(runs, key=seconds)


def problem(rows, units):
    """Standardised data, so that both sides work in the same coordinates."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, INPUTS))
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + 0.1 * rng.normal(size=rows)
    x, y = (((a - a.mean(0)) / a.std(0)).astype(np.float32) for a in (x, y))
    basis = je.basis.radial(jax.random.key(0), x, units, width=2.0)
    return je.Model(basis, np.zeros(units, np.float32), np.float32(0)), x, y


def jaxelm_adam(model, x, y, steps):
    _, info = je.train(model, x, y, optimizer=optax.adam, learning_rate=RATE, steps=steps)
    return np.asarray(info.losses)[-1]


def run():
    for rows, units, steps in SIZES:
        model, x, y = problem(rows, units)
        best = fastest_torch(model, x, y, steps // 10)
        ours, theirs = take_turns(
            functools.partial(jaxelm_adam, model, x, y, steps), functools.partial(best, steps)
        )
        yield Result(
            "Adam steps",
            f"{rows:,} rows, {units} units, {steps} steps",
            "PyTorch, eager",
            ours.seconds,
            theirs.seconds,
            ours.first,
            f"MSE {ours.value:.3g}",
            f"MSE {theirs.value:.3g}",
        )
