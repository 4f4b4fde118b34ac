"""k-means against scikit-learn's, both from one greedy k-means++ start and to the same tolerance.

The number of Lloyd steps depends on the start, so each side runs the same number of seeds, and
the error is the mean inertia per row.
"""

import functools

import jax
import numpy as np
from sklearn.cluster import KMeans

import jaxelm as je
from benchmarks.timing import Result, take_turns

SEEDS = 3
# Rows, inputs and clusters.
SIZES = ((2_000, 8, 32), (20_000, 8, 128), (100_000, 3, 100), (20_000, 64, 64))


def blobs(rows, inputs):
    rng = np.random.default_rng(0)
    means = 2 * rng.normal(size=(20, inputs))
    return (means[rng.integers(20, size=rows)] + rng.normal(size=(rows, inputs))).astype(np.float32)


def jaxelm_inertia(x, clusters):
    runs = [je.basis.kmeans(jax.random.key(seed), x, clusters) for seed in range(SEEDS)]
    return np.mean([run.inertia for run in runs]) / len(x)


def sklearn_inertia(x, clusters):
    runs = [KMeans(clusters, n_init=1, random_state=seed).fit(x) for seed in range(SEEDS)]
    return np.mean([run.inertia_ for run in runs]) / len(x)


def run():
    for rows, inputs, clusters in SIZES:
        x = blobs(rows, inputs)
        sides = (functools.partial(side, x, clusters) for side in (jaxelm_inertia, sklearn_inertia))
        ours, theirs = take_turns(*sides)
        yield Result(
            "k-means",
            f"{rows:,} × {inputs}, {clusters} clusters, {SEEDS} seeds",
            "scikit-learn",
            ours.seconds,
            theirs.seconds,
            ours.first,
            f"inertia {ours.value:.4g}",
            f"inertia {theirs.value:.4g}",
        )
