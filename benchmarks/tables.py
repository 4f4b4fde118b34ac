"""The public tables that the benchmarks share. They lie outside the repository."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd

DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "tables"

REGRESSION = (
    "abalone",
    "airfoil",
    "california_housing",
    "concrete",
    "diamonds",
    "energy",
    "kin8nm",
    "power_plant",
    "protein",
    "wine_quality_red",
)
CLASSIFICATION = (
    "banana",
    "letter",
    "magic",
    "phoneme",
    "pima_diabetes",
    "satimage",
    "segment",
    "shuttle",
)


def load(name: str) -> tuple[np.ndarray, np.ndarray, int | None]:
    """Return ``(x, y, classes)`` in raw units, with text inputs one-hot.

    Labels become ``0 … classes − 1``. For a regression table ``classes`` is None.
    """
    if name not in REGRESSION + CLASSIFICATION:
        raise ValueError(f"No table {name!r}: choose from {REGRESSION + CLASSIFICATION}.")
    frame = pd.read_csv(DATA / f"{name}.csv")
    target = frame.pop("target")
    x = pd.get_dummies(frame).to_numpy(np.float64)
    if name in REGRESSION:
        return x, target.to_numpy(np.float64), None
    labels, names = pd.factorize(target, sort=True)
    return x, labels, len(names)


def split(
    x: np.ndarray,
    y: np.ndarray,
    seed: int = 0,
    *,
    max_rows: int | None = None,
    test_share: float = 0.2,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Shuffle, keep at most ``max_rows`` and return ``(x, y, x_test, y_test)``."""
    rows = np.random.default_rng(seed).permutation(len(x))[:max_rows]
    test, train = np.split(rows, [round(test_share * len(rows))])
    return x[train], y[train], x[test], y[test]
