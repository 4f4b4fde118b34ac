"""Target statistics for columns of many levels (Micci-Barreca, 2001), cross-fitted."""

from typing import NamedTuple

import numpy as np

_FOLDS = 10
# Bounds on how many rows the prior is worth.
_PRIOR_ROWS = (0.5, 100.0)


class Statistic(NamedTuple):
    """A number for each level, and for each row one that the row's own fold had no part in."""

    of_levels: np.ndarray
    of_rows: np.ndarray


def deal_folds(keys: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """Random folds that depend on neither the order of the rows nor the units of the `keys`."""
    live = np.flatnonzero(weights)
    order = live[np.lexsort([key[live] for key in (weights, *keys)])]
    folds = np.full(len(weights), _FOLDS)
    # The legacy generator's stream is the same in every NumPy.
    folds[order] = np.random.RandomState(0).permutation(len(live)) % _FOLDS
    return folds


def effect(
    codes: np.ndarray, levels: int, target: np.ndarray, weights: np.ndarray, folds: np.ndarray
) -> Statistic:
    """Each level's mean target less the overall mean, shrunk towards zero by empirical Bayes."""
    centered = target - np.average(target, weights=weights)
    terms = weights, weights**2, weights * centered
    totals, others = zip(*(_sums(codes, levels, term, folds) for term in terms), strict=True)
    prior = _prior_rows(codes, centered, weights, *totals)

    def shrunk(weight: np.ndarray, square: np.ndarray, total: np.ndarray) -> np.ndarray:
        # Unequal weights are worth weight² / square rows.
        return _ratio(total * weight, weight**2 + prior * square)

    return Statistic(shrunk(*totals), shrunk(*others))


def frequency(codes: np.ndarray, levels: int, weights: np.ndarray) -> Statistic:
    """The logarithm of each level's rows. A new level counts as one row."""
    known = codes >= 0
    # Training rows get what new ones will: a model may tell levels apart by this number.
    logs = np.log(np.bincount(codes[known & (weights > 0)], minlength=levels).clip(1))
    return Statistic(logs, np.where(known, logs[codes], 0))


def _sums(
    codes: np.ndarray, levels: int, terms: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The sum for each level, and for each row that of its level in the other folds."""
    known, width = codes >= 0, _FOLDS + 1
    sums = np.bincount((codes * width + folds)[known], terms[known], levels * width)
    sums = sums.reshape(levels, width)
    # Added up, not subtracted from the total, whose rounding would hold a trace of the row.
    others = np.stack([np.delete(sums, fold, axis=1).sum(axis=1) for fold in range(width)], axis=1)
    return sums.sum(axis=1), np.where(known, others[codes, folds], 0)


def _prior_rows(
    codes: np.ndarray,
    centered: np.ndarray,
    weights: np.ndarray,
    weight: np.ndarray,
    square: np.ndarray,
    total: np.ndarray,
) -> float:
    """The variance within levels over that between them, by the method of moments."""
    known, means, share = codes >= 0, _ratio(total, weight), _ratio(square, weight)
    misses = weights[known] * (centered[known] - means[codes[known]]) ** 2
    within = _ratio(misses.sum(), (weight - share).sum())
    between = _ratio((weight * means**2 - within * share).sum(), weight.sum())
    return float(np.clip(within / between, *_PRIOR_ROWS)) if between > 0 else _PRIOR_ROWS[1]


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.where(below > 0, below, np.inf)
