"""Similarity votes and k nearest neighbours: radial networks in which nothing is fitted."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.basis.radial_units import Radial
from jaxelm.basis.voting import Nearest, Tally
from jaxelm.core import checks
from jaxelm.core.data import Data, as_data
from jaxelm.core.status import Outcome, Status, first_failure
from jaxelm.core.trees import all_finite, float_type, nan_unless
from jaxelm.geometry.clustering import rescaled
from jaxelm.geometry.kernels import KERNELS, Kernel, check_kernel
from jaxelm.geometry.scaling import scaler_and_varying
from jaxelm.linalg.products import nonzero
from jaxelm.model import Model
from jaxelm.runtime.stages import compiled

_SIMILARITIES = [name for name, facts in KERNELS.items() if facts.degree < 0]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class VotesInfo(Outcome):
    """Whether the input of `fit_votes` was sound."""


def fit_votes(
    x: Any,
    y: Any,
    *,
    k: int | None = None,
    width: Any = None,
    kernel: Kernel = "gaussian",
    weights: Any = None,
    classes: int | None = None,
    standardize: bool = True,
) -> tuple[Model, VotesInfo]:
    """Each row votes for its own target: `f(x) = Σ p_n(x)·y_n / Σ p_n(x)`.

    `p_n` is the kernel's similarity to row `n`. A classifier's probabilities are the classes'
    shares of the vote, and its scores their logarithms. Where a compact kernel reaches no row,
    the answer is the mean target, or equal shares.

    Args:
        x: `(rows, inputs)` or `(rows,)`.
        y: `(rows,)` or `(rows, outputs)` values, or labels.
        k: only the `k` nearest rows vote, the earlier of two at the same distance. `None` lets all.
        width: of the kernel, in standard deviations of the inputs. It is traced. With `None` the
            `k` nearest vote equally, or, without `k`, the width is `rows ** (−1 / (inputs + 4))`.
        kernel: as in `basis.radial_at`, but one that falls with distance.
        weights: `(rows,)` factors on the votes. Rows of weight zero are not among the nearest.
        classes: the number of classes, or `None` for regression.
        standardize: `False` measures distances, and a given `width`, in the units of `x`.
    """
    data = as_data(x, y, weights, classes)
    if k is not None and (k := checks.size("k", k)) > len(data.y):
        raise ValueError(f"k is {k}; expected at most the number of rows, {len(data.y)}.")
    if not callable(kernel := check_kernel(kernel)):
        checks.choice("kernel", kernel, _SIMILARITIES)
    width = None if width is None else checks.scalar("width", checks.positive("width", width))
    standardize = checks.flag("standardize", standardize)
    return _fit_votes(data, width, k=k, kernel=kernel, standardize=standardize)


@compiled("k", "kernel", "standardize")
def _fit_votes(
    data: Data, width: Array | None, k: int | None, kernel: Kernel, standardize: bool
) -> tuple[Model, VotesInfo]:
    dtype = float_type(data.numbers)
    valid, rows = data.rows(dtype).valid, data.rows(dtype).tidied()
    scaler, varies = scaler_and_varying(rows.x, rows.weights)
    if not standardize:
        unit = nonzero(jnp.where(varies, scaler.scale, 0).max())
        scaler, width = rescaled(scaler, unit), None if width is None else width / unit
    size = rows.observations ** (-1 / (varies.sum(dtype=dtype) + 4)) if width is None else width
    fields = scaler, scaler(rows.x), jnp.full((1, 1), jnp.log(size), dtype), kernel, True
    voters, weights = Radial(*fields), None if data.weights is None else rows.weights
    if k is not None or weights is not None:
        voters = Nearest(*fields, k, width is None and k is not None, weights)

    if data.classes is None:
        mean, scale = (part.reshape(data.output_shape) for part in rows.target_moments())
        model = Model(voters, rows.targets.reshape(data.y.shape) - mean[None], mean, scale)
    else:
        readout = jnp.eye(data.classes, dtype=dtype), jnp.zeros(data.classes, dtype)
        model = Model(Tally(voters, rows.targets), *readout, jnp.ones((), dtype), data.classes)
    valid &= all_finite(voters)
    status = first_failure((valid, Status.BAD_INPUT), (all_finite(model), Status.NOT_FINITE))
    return nan_unless(valid, model), VotesInfo(status)
