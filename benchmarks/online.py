"""Predicting and updating one row at a time, beside NumPy's recursive least squares."""

import jax
import numpy as np

import jaxelm as je
from benchmarks.elm import KEY, layer, sample
from benchmarks.timing import Result, on_best_threads, take_turns


def row_by_row(units, rows=20_000, alpha=1.0):
    x, y = sample(rows)
    basis = je.basis.random(KEY, x, units)
    start, _ = je.fit_posterior(basis, x[:1], y[:1], alpha=alpha, noise=0.1, intercept=False)
    w, b = layer(basis)

    def step(posterior, row):
        return je.observe(posterior, *row), je.predict(posterior.model, row[0])[0]

    def by_numpy():
        covariance, coef, predicted = np.eye(units) / alpha, np.zeros(units), np.empty(rows)
        for index in range(rows):
            hidden = np.tanh(x[index] @ w + b)
            predicted[index], direction = hidden @ coef, covariance @ hidden
            gain = direction / (1 + hidden @ direction)
            coef += gain * (y[index] - predicted[index])
            covariance -= np.outer(gain, direction)
        return predicted[1:]

    scan = jax.jit(lambda *rows: jax.lax.scan(step, start, rows)[1])
    ours, peer = take_turns(lambda: scan(x[1:, None], y[1:, None]), on_best_threads(by_numpy))
    distance = np.linalg.norm(ours.value - peer.value) / np.linalg.norm(peer.value)
    assert distance < 1e-3
    times, error = (ours.seconds, peer.seconds, ours.first), f"{distance:.0e} from the peer"
    return Result("observe", f"{units} units", "NumPy, float64", *times, error)


def run():
    return map(row_by_row, (32, 128, 256))
