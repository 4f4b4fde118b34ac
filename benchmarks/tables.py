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
NUMERIC = REGRESSION + CLASSIFICATION
# These have text columns, dates or missing cells.
MIXED_REGRESSION = ("hotel_rates", "sacramento", "saratoga", "slid", "texas_housing", "wage")
MIXED = (*MIXED_REGRESSION, "attrition", "lending_club", "taxi", "titanic")


def read(name: str) -> tuple[pd.DataFrame, np.ndarray, int | None]:
    """Return ``(frame, y, classes)``, with the inputs as ``read_csv`` gives them.

    Labels become ``0 … classes − 1``. For a regression table ``classes`` is None.
    """
    if name not in NUMERIC + MIXED:
        raise ValueError(f"No table {name!r}: choose from {NUMERIC + MIXED}.")
    frame = pd.read_csv((DATA.parent / "mixed" if name in MIXED else DATA) / f"{name}.csv")
    target = frame.pop(frame.columns[-1])
    if name in REGRESSION + MIXED_REGRESSION:
        return frame, target.to_numpy(np.float64), None
    labels, names = pd.factorize(target, sort=True)
    return frame, labels, len(names)


def load(name: str) -> tuple[np.ndarray, np.ndarray, int | None]:
    """`read` for a numeric table, with the inputs as an array and any text one-hot."""
    frame, y, classes = read(name)
    return pd.get_dummies(frame).to_numpy(np.float64), y, classes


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
    return x.take(train, axis=0), y[train], x.take(test, axis=0), y[test]
