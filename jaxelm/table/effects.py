"""Target statistics for columns of many levels (Micci-Barreca, 2001), cross-fitted."""

import numpy as np

from jaxelm.table.folds import FOLDS

# Bounds on how many rows the prior is worth, since its estimate is rough. Both are round figures.
_PRIOR_ROWS = (0.5, 100.0)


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


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.where(below > 0, below, np.inf)
