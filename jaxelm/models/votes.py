"""Similarity votes and k nearest neighbours: radial networks in which nothing is fitted."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxelm.basis.radial_units import Radial
from jaxelm.basis.voting import Nearest, Tally
from jaxelm.core import checks
from jaxelm.core.data import Data, as_data
from jaxelm.core.status import Outcome, Status, first_failure
from jaxelm.core.trees import all_finite, float_type, nan_unless, record
from jaxelm.core.typing import Numbers, Table
from jaxelm.geometry.clustering import rescaled
from jaxelm.geometry.kernels import KERNELS, Kernel, check_kernel
from jaxelm.geometry.scaling import scaler_and_varying
from jaxelm.linalg.products import nonzero
from jaxelm.model import Model
from jaxelm.runtime.stages import compiled
from jaxelm.table.naming import by_name

# The kernels that fall with distance.
_SIMILARITIES = [name for name, profile in KERNELS.items() if profile.degree < 0]


@record
class VotesInfo(Outcome):
    """How `fit_votes` went. Nothing is solved, so `status` speaks only of the input."""


@by_name
def fit_votes(
    x: Table,
    y: Table,
    *,
    k: int | None = None,
    width: ArrayLike | None = None,
    kernel: Kernel = "gaussian",
    weights: Numbers | None = None,
    classes: int | None = None,
    standardize: bool = True,
) -> tuple[Model, VotesInfo]:
    """Makes a model in which training rows vote: kernel regression, or k nearest neighbours.

    It predicts `Σ p_n(x)·y_n / Σ p_n(x)`, where `p_n` is the similarity to row `n`. A classifier's
    probabilities are the classes' shares of the vote, and its scores are their logarithms. The
    `"wendland"` kernel may reach no row: the answer there is the mean target, or equal shares.

    Args:
        x: `(rows, inputs)` or `(rows,)`.
        y: `(rows,)` or `(rows, outputs)` values, or labels.
        k: only the `k` nearest rows vote, the earlier of two at the same distance. `None` lets all.
        width: the kernel's width, in standard deviations of the inputs. It may be traced. With
            `None` the `k` nearest vote equally; without `k` either, the width is Scott's
            `rows ** (−1 / (inputs + 4))`.
        kernel: as in `basis.radial_at`, but one that falls with distance.
        weights: `(rows,)` factors on the votes. Rows of weight zero are not among the nearest.
        classes: the number of classes, or `None` for regression.
        standardize: `False` measures distances, and a given `width`, in the units of `x`.

    Returns:
        `(model, info)`, with a `VotesInfo`. The model holds every training row.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> model, info = je.fit_votes(x, 2 * x, k=2)
        >>> print(np.round(je.predict(model, [0.8]), 2))
        [1.5]
    """
    data = as_data(x, y, weights, classes)
    if k is not None and (k := checks.size("k", k)) > len(data.y):
        raise ValueError(f"k is {k}; expected at most the number of rows, {len(data.y)}.")
    if not callable(kernel := check_kernel(kernel)):
        checks.choice("kernel", kernel, _SIMILARITIES)
    width = None if width is None else checks.positive_number("width", width)
    standardize = checks.flag("standardize", standardize)
    return _fit_votes(data, width, k=k, kernel=kernel, standardize=standardize)


@compiled("k", "kernel", "standardize")
def _fit_votes(
    data: Data, width: Array | None, k: int | None, kernel: Kernel, standardize: bool
) -> tuple[Model, VotesInfo]:
    dtype = float_type(data.numbers)
    rows = data.rows(dtype)
    valid, rows = rows.valid, rows.tidied()
    scaler, varies = scaler_and_varying(rows.x, rows.weights)
    if not standardize:
        # One scale for all inputs keeps their geometry.
        unit = nonzero(jnp.where(varies, scaler.scale, 0).max())
        scaler, width = rescaled(scaler, unit), None if width is None else width / unit
    size = rows.observations ** (-1 / (varies.sum(dtype=dtype) + 4)) if width is None else width
    # Normalised radial units, one on each row.
    fields = scaler, scaler(rows.x), jnp.full((1, 1), jnp.log(size), dtype), kernel, True
    voters = Radial(*fields)
    weights = None if data.weights is None else rows.weights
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
