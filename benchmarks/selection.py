"""The price of choosing a penalty.

`path` stands against scikit-learn's `RidgeCV`, which gets the same features in float64, made
beforehand and not timed. A plain `vmap` of `fit` stands against four single fits.
"""

import jax
import numpy as np
from sklearn.linear_model import RidgeCV

import jaxelm as je
from benchmarks import tables
from benchmarks.timing import Result, take_turns


def path_against_ridgecv(basis, x, y, size):
    alphas = np.logspace(-4, 4, 64)
    matrix = np.asarray(je.features(basis, x), float)
    ours, theirs = take_turns(
        lambda: je.path(basis, x, y, alphas)[1],
        lambda: RidgeCV(alphas, store_cv_results=True).fit(matrix, y).cv_results_.mean(axis=0),
    )
    gap, flagged = np.abs(ours.value.loo / theirs.value - 1).max(), (~ours.value.ok).sum()
    error = f"scores within {gap:.1e}, {flagged} flagged"
    work = "leave-one-out, 64 penalties"
    return Result(work, size, "RidgeCV", ours.seconds, theirs.seconds, ours.first, error)


def vmap_against_four_fits(basis, x, y, size):
    alphas = np.logspace(-3, 3, 16, dtype=np.float32)
    sweep, four = take_turns(
        lambda: jax.vmap(lambda alpha: je.fit(basis, x, y, alpha=alpha))(alphas),
        lambda: [je.fit(basis, x, y, alpha=alpha) for alpha in alphas[::5]],
    )
    work, error = "vmap of fit, 16 penalties", f"{(~sweep.value[1].ok).sum()} flagged"
    return Result(work, size, "four fits", sweep.seconds, four.seconds, sweep.first, error)


def run(rows=20_000, units=512):
    x, y, _ = tables.load("california_housing")
    x, y = x[:rows].astype(np.float32), y[:rows].astype(np.float32)
    basis = je.basis.random(jax.random.key(0), x, units)
    for compare in (path_against_ridgecv, vmap_against_four_fits):
        yield compare(basis, x, y, f"{rows:,} rows, {units} units")
