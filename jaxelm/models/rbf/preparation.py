"""What all of `fit_rbf`'s subnetworks share: scaled rows, folds, and where their units start.

The constants here, and in the rest of this folder, were found by trial on the tables of
`benchmarks/accuracy.py`, unless their comment gives another source.
"""

import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxelm.basis.affine import Linear
from jaxelm.core.data import Data, Inputs, Rows
from jaxelm.core.trees import float_type
from jaxelm.geometry.scaling import Scaler, draw_rows, fit_scaler, identity_scaler
from jaxelm.geometry.warping import Warp, choose_curve
from jaxelm.linalg.products import sum_of_squares
from jaxelm.runtime.chunks import take_rows
from jaxelm.training.objective import shared_rows

# A subnetwork holds out one fold of the rows. Without groups, a fold has about 512 rows at most.
FOLDS, _MOST_HELD_OUT = 8, 512
# The widest range of a scaled input: of one that takes only two values, and of any other.
_WIDEST_RANGES = 2, 10
# A unit out here is zero on every row. It pads a subnetwork that has fewer units than the others.
_NOWHERE = 1e6
# The log width of a unit along an input that it ignores.
IGNORED = 20


class Prepared(NamedTuple):
    """The rows, made ready for training.

    Attributes:
        rows: raw inputs, standardised or 0/1 targets, and weights that sum to `size`.
        size: the effective number of rows, which is how many equal rows these are worth.
        warped: the inputs in the radial units' coordinates.
        spread: the sum of their variances, and at least one.
        class_shares: the mean of 0/1 targets, with half a row added so that none is zero.
        folds: the fold of each row, or −1 for a row that is never held out.
        draws: `(subnetworks, units, 1 + inputs)` uniform random numbers, which place the units.
        warp: the map from raw inputs to `warped`.
        rule: the linear part of every subnetwork.
        target_scaler: the map from raw targets to the standardised ones.
    """

    rows: Rows
    size: Array
    warped: Array
    spread: Array
    class_shares: Array
    folds: Array
    draws: Array
    warp: Warp
    rule: Linear
    target_scaler: Scaler

    def held_out(self, subnetwork: Array) -> Array:
        """The rows that a subnetwork does not train on. A pair is scored on the same ones."""
        return self.folds == subnetwork // 2 % FOLDS


def prepare(
    key: Array, data: Data, fold_rows: Array | None, shape: tuple[int, int, int]
) -> Prepared:
    """The rows for subnetworks whose widths have the shape `(subnetworks, units, inputs)`.

    `fold_rows` lists the rows of each fold, padded with −1. `None` draws the folds at random.
    """
    (x, targets, weights), _ = shared_rows(data, dtype := float_type(data.numbers))
    size = 1 / sum_of_squares(weights)
    warp, input_scaler, target_scaler, warped = _fit_scalers(x, targets, weights)
    target_scaler = identity_scaler(data.classes, dtype) if data.classes else target_scaler
    rows = Rows(x, target_scaler(Inputs(targets)), weights * size)
    spread = jnp.maximum((weights[:, None] * warped * warped).sum(), 1)
    class_totals = (rows.weights[:, None] * rows.targets).sum(0) + 0.5 / targets.shape[1]

    # One draw serves all, since each takes a while to compile. Padding changes only its end.
    count = shape[0] * shape[1] * (1 + shape[2])
    draws = jax.random.uniform(key, (count + len(weights),), jnp.float32).astype(dtype)
    folds = jnp.floor(draws[count:] * jnp.maximum(FOLDS, size / _MOST_HELD_OUT)).astype(np.int32)
    # With the heaviest row never held out, every subnetwork has something to train on.
    folds = jnp.where(jnp.arange(len(weights)) == weights.argmax(), -1, folds)
    if fold_rows is not None:
        numbers = jnp.arange(len(fold_rows), dtype=np.int32)[:, None]
        folds = jnp.full_like(folds, -1).at[fold_rows].set(numbers, wrap_negative_indices=False)
    return Prepared(
        rows=rows,
        size=size,
        warped=warped,
        spread=spread,
        class_shares=class_totals / (size + 0.5),
        folds=folds,
        draws=draws[:count].reshape(*shape[:2], -1),
        warp=warp,
        rule=Linear(input_scaler),
        target_scaler=target_scaler,
    )


def centers_on_rows(z: Array, totals: Array, draws: Array, present: Array | np.ndarray) -> Array:
    """Centres on random rows: one from each of so many even slices of the rows' total weight."""
    slices = np.random.default_rng(0).permutation(len(present)).astype(z.dtype)
    centers = take_rows(z, draw_rows(totals, (slices + 1 - draws) / len(present)))
    return jnp.where(present[:, None], centers, _NOWHERE)


def starting_log_widths(spread: Array, draws: Array) -> Array:
    """A ladder of widths, from about the distance between two rows down to a seventh of it.

    Each is then varied along each input, by a random factor of up to 3.5 either way.
    """
    units, widest = len(draws), jnp.log(1.15 * jnp.sqrt(spread))
    # With few inputs, the centres lie close enough for narrower units.
    narrowest = jnp.minimum(widest - 2, math.log(4) - math.log(units) / spread)
    ladder = widest + (narrowest - widest) * np.linspace(0, 1, units, dtype=draws.dtype)
    return ladder[:, None] + 2.5 * (draws - 0.5)


def smooth_log_widths(spread: Array, units: int, inputs: int) -> Array:
    """The widths of the smooth subnetwork, whose units are of two kinds in turn.

    Even units are one to three times as wide as the rows' spread, and carry gentle interactions.
    Odd units see a single input, with a width of 0.7 standard deviations, and carry its curve.
    """
    index = np.arange(units)[:, None]
    wide = jnp.log(3 * jnp.sqrt(spread)) - (index / units).astype(spread.dtype)
    single = np.where(index // 2 % inputs == np.arange(inputs)[None], math.log(0.7), IGNORED)
    return jnp.where(index % 2 == 0, wide, single.astype(spread.dtype))


def _fit_scalers(x: Inputs, targets: Array, weights: Array) -> tuple[Warp, Scaler, Scaler, Array]:
    """The warp, the scalers of the rule's inputs and of the targets, and the warped inputs."""
    inputs, outputs, curve = x.value.shape[1], targets.shape[1], choose_curve(x, weights)
    # With the three sets of columns side by side, one scaler is compiled in place of three.
    columns = Inputs(jnp.hstack([jnp.arcsinh(curve(x)), x.value, targets]))
    if x.remainder is not None:
        columns = columns._replace(remainder=jnp.pad(x.remainder, [(0, 0), (inputs, outputs)]))
    joint = fit_scaler(columns, weights)

    # Standardising alone would magnify a rare category or a lone outlier, so ranges are limited.
    z = joint(columns)[:, :-outputs]
    low, high = z.min(axis=0), z.max(axis=0)
    two_values = ((z == low[None]) | (z == high[None])).all(axis=0)
    shrink = jnp.maximum((high - low) / jnp.where(two_values, *_WIDEST_RANGES), 1)
    # The rule shares the units' penalty, so all its inputs together get about a unit's size.
    more = np.repeat([1, max(4, inputs**0.5), 1], [inputs, inputs, outputs]).astype(z.dtype)
    shrink = more * jnp.pad(shrink, (0, outputs), constant_values=1)
    joint = Scaler(joint.shift, joint.scale * shrink, joint.offset / shrink)
    outer, input_scaler, target_scaler = (
        jax.tree.map(operator.itemgetter(part), joint)
        for part in (slice(inputs), slice(inputs, -outputs), slice(-outputs, None))
    )
    warp = Warp(curve.shift, curve.scale, curve.offset, outer)
    return warp, input_scaler, target_scaler, z[:, :inputs] / shrink[None, :inputs]
