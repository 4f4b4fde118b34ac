"""Target statistics for columns of many levels (Micci-Barreca, 2001), cross-fitted.

A row's fold follows from what the row holds. So an encoder need only keep each level's statistic
without each fold, and can give any training row, in any batch, one that it had no part in.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxelm.core.data import as_groups

FOLDS = 10
# Bounds on how many rows the prior is worth.
_PRIOR_ROWS = (0.5, 100.0)


def hash_cells(values: dict[str, np.ndarray]) -> np.ndarray:
    """64 bits for each row, whatever the order of the columns."""
    return _mix(np.uint64(0), map(values.get, sorted(values)))


def deal_folds(hashes: np.ndarray, y: np.ndarray | None) -> np.ndarray:
    """Each row's fold, from 1 up. Rows with the same hash share one, unless `y` is given.

    With `y`, rows that agree in their targets too are told apart by how many came before. Such
    rows are interchangeable, so the first few in any batch take the folds of the first few in
    training. Were they kept together, the others' mean would give their target away.
    """
    if y is not None:
        hashes = _mix(hashes, np.atleast_2d(y.T))
        ranks = hashes.argsort(kind="stable").argsort()
        hashes = _mix(hashes, [ranks - np.sort(hashes).searchsorted(hashes)])
    return 1 + (hashes >> 32).astype(int) % FOLDS


def deal_groups(groups: Any, rows: int) -> np.ndarray:
    """Each row's fold, from its group's label alone, so that it is the same in any batch."""
    numbers: Any = as_groups(groups, rows)
    labels = np.asarray(groups)[np.unique(numbers, return_index=True)[1]]
    digests = [hashlib.sha256(str(label).encode()).hexdigest() for label in labels]
    return np.array([1 + int(digest, 16) % FOLDS for digest in digests])[numbers]


def effects(
    codes: np.ndarray, levels: int, target: np.ndarray, weights: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    """Each level's mean target less the overall mean, shrunk towards zero by empirical Bayes.

    Row `k` of the `(1 + FOLDS, levels)` result leaves out fold `k`, so row 0 leaves out nothing.
    """
    weights = weights / weights.max()
    known, centered = codes >= 0, target - np.average(target, weights=weights)
    codes, centered, weights, folds = (each[known] for each in (codes, centered, weights, folds))
    # The other folds are added up: taking one from the total would leave a trace in the rounding.
    weight, square, total = (
        (1 - np.eye(1 + FOLDS))
        @ np.bincount(folds * levels + codes, terms, (1 + FOLDS) * levels).reshape(-1, levels)
        for terms in (weights, weights**2, weights * centered)
    )
    # The prior is worth the variance within levels over that between them, by moments.
    means, share = _ratio(total[0], weight[0]), _ratio(square[0], weight[0])
    within = _ratio(weights @ (centered - means[codes]) ** 2, (weight[0] - share).sum())
    between = _ratio((weight[0] * means**2 - within * share).sum(), weights.sum())
    prior = np.clip(within / between, *_PRIOR_ROWS) if between > 0 else _PRIOR_ROWS[1]
    # Unequal weights are worth weight² / square rows.
    return _ratio(total * weight, weight**2 + prior * square)


def _mix(hashes: Any, columns: Iterable[Any]) -> np.ndarray:
    """The hashes with more numbers mixed in. Rounding those to float32 changes nothing."""
    for column in columns:
        # NaN has many patterns of bits, and zero has two until another zero is added to it.
        hashes = hashes ^ (np.nan_to_num(column.astype(np.float32), nan=1e38) + 0).view(np.uint32)
        for _ in range(2):
            hashes = (hashes ^ hashes >> 32) * 0x9E3779B97F4A7C15
    return hashes


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.where(below > 0, below, np.inf)
