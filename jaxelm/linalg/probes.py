"""Fixed random vectors that measure a matrix without forming it."""

import functools
from typing import Any

import numpy as np


@functools.lru_cache(maxsize=32)
def probes(length: int, dtype: Any, count: int = 8) -> Any:
    """Columns `P` for which `‖M P‖` estimates `M`'s Frobenius norm; exactly if `count ≥ length`."""
    if count >= length:
        return np.eye(length, dtype=dtype)
    directions = np.linalg.qr(np.random.default_rng(0).standard_normal((length, count)))[0]
    return (directions * np.sqrt(length / count)).astype(dtype)
