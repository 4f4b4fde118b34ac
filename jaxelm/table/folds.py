"""The folds by which a column's effects are cross-fitted.

A row's fold follows from a hash of what the row holds. So an encoder need only keep each level's
effect without each fold, and can give any training row, in any batch, one that it had no part in.
"""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxelm.core.data import as_groups
from jaxelm.core.hashing import hashed, hashed_uniform

# Each row's effect comes from nine tenths of the rows. It is a round figure, which files rely on.
FOLDS = 10


def hash_rows(values: dict[str, np.ndarray]) -> np.ndarray:
    """A hash of each row's cells, whatever the order of the columns."""
    return _mix(0, map(values.get, sorted(values)))


def fold_of_each_row(folds_by: str, hashes: np.ndarray, y: Any, groups: Any) -> np.ndarray:
    """Folds from 1 up, by the rows' "cells", by their "targets" as well, or by their "groups"."""
    if folds_by == "groups":
        as_groups(groups, len(hashes))
        names, numbers = np.unique(groups, return_inverse=True)
        hashes = np.array([zlib.crc32(str(name).encode()) for name in names], np.uint32)[numbers]
    if folds_by == "targets":
        # Rows that agree in their targets too are told apart by how many came before. Such rows
        # are interchangeable, so the first few in any batch take the folds of the first few in
        # training. Were they kept together, the others' mean would give their target away.
        hashes = _mix(hashes, np.atleast_2d(np.transpose(y)))
        places = hashes.argsort(kind="stable").argsort()
        hashes = _mix(hashes, [places - np.sort(hashes).searchsorted(hashes)])
    return 1 + (FOLDS * hashed_uniform(hashes, float)).astype(int)


def _mix(hashes: Any, columns: Iterable[Any]) -> np.ndarray:
    """The hashes with more numbers mixed in. Rounding those to float32 changes nothing."""
    for column in columns:
        # NaN has many patterns of bits, and zero has two until another zero is added to it.
        numbers = np.nan_to_num(column.astype(np.float32), nan=1e38) + 0
        hashes = hashed(hashes ^ numbers.view(np.uint32))
    return hashes
