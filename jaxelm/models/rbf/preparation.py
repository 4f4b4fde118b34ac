"""What all of `fit_rbf`'s subnetworks share: scaled rows, folds, and where their units start.

The constants here, and in the rest of this folder, were found by trial on the tables of
`benchmarks/accuracy.py`, unless their comment gives another source.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxelm.basis.affine import Linear
from jaxelm.basis.combined import Concat, concat
from jaxelm.basis.radial_units import Radial
from jaxelm.core.data import Data, Inputs, Rows
from jaxelm.core.trees import float_type
from jaxelm.geometry.clustering import rescaled
from jaxelm.geometry.kernels import Kernel
from jaxelm.geometry.scaling import Scaler, draw_rows, fit_scaler, running_weights
from jaxelm.geometry.warping import Warp, fit_warp
from jaxelm.linalg.products import sum_of_squares
from jaxelm.runtime.chunks import take_rows
from jaxelm.training.objective import shared_rows

# A subnetwork holds out one fold of the rows. Without groups, a fold has about 512 rows at most.
FOLDS, _MOST_HELD_OUT = 8, 512
# A trained subnetwork's units see no more inputs than this.
_MOST_INPUTS = 128
# The widest range of a scaled input: of one that takes only two values, and of any other.
_WIDEST_RANGES = 2, 10
# A unit out here is zero on every row. It pads a subnetwork that has fewer units than the others.
_NOWHERE = 1e6
# The log width of a unit along an input that it ignores.
IGNORED = 20

# The centres and the log widths of radial units, each `(units, inputs)`, on the warped inputs.
Units = tuple[Array, Array]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """The form of the network.

    Attributes:
        units: the number of trained units in all.
        subnetworks: how many subnetworks share them.
        smooth_units: whether the smooth subnetwork has units too, or only the linear rule.
        kernel: the units' kernel.
        classify: whether the targets are classes.
        grouped: whether the rows of a fold depend on each other.
    """

    units: int
    subnetworks: int
    smooth_units: bool
    kernel: Kernel
    classify: bool
    grouped: bool

    @property
    def present(self) -> np.ndarray:
        """`(subnetworks + 1, units each)`, which units are not padding. The smooth ones come last.

        With one size for all, the subnetworks share their compiled programs.
        """
        each = math.ceil(self.units / self.subnetworks)
        # Units are dealt to the subnetworks in turn, so some may lack their last one.
        trained = self.units > np.arange(each * self.subnetworks).reshape(each, -1).T
        return np.vstack([trained, np.full(each, self.smooth_units)])


class Prepared(NamedTuple):
    """The rows, made ready for training.

    Attributes:
        layout: the form of the network.
        rows: raw inputs, standardised or 0/1 targets, and weights that sum to `size`.
        size: the effective number of rows, which is how many equal rows these are worth.
        penalty_ratio: the whole network's penalty over that of a subnetwork, which sees these
            weights, and whose coefficients are divided among all the subnetworks.
        alpha: a subnetwork's share of the penalty that was given, or `None`.
        warped: the inputs in the radial units' coordinates.
        spread: the sum of their variances, and at least one.
        class_shares: the mean of 0/1 targets, with half a row added so that none is zero.
        folds: the fold of each row, or −1 for a row that is never held out.
        draws: `(subnetworks, units, 1 + inputs)` uniform random numbers, which place the units.
        warp: the map from raw inputs to `warped`.
        rule: the linear part of every subnetwork.
        target_scaler: the map from raw targets to the standardised ones.
    """

    layout: Layout
    rows: Rows
    size: Array
    penalty_ratio: Array
    alpha: Array | None
    warped: Array
    spread: Array
    class_shares: Array
    folds: Array
    draws: Array
    warp: Warp
    rule: Linear
    target_scaler: Scaler

    def held_out(self, subnetwork: Array) -> Array:
        """The rows that a subnetwork does not train on.

        Subnetworks 0 and 1 share a fold, as do 2 and 3, so a held-out row scores a mean of two.
        """
        return self.folds == subnetwork // 2 % FOLDS

    def basis(self, units: Units) -> Concat:
        """The linear rule beside these units, as a basis on the raw inputs."""
        return concat(self.rule, Radial(self.warp, *units, self.layout.kernel))


def prepare(key: Array, data: Data, fold_rows: Any, layout: Layout, alpha: Any) -> Prepared:
    """Scales the rows, deals them into folds, and draws all the random numbers.

    `fold_rows` lists the rows of each fold, padded with −1. `None` draws the folds at random.
    """
    (x, targets, weights), total_weight = shared_rows(data, dtype := float_type(data.numbers))
    size, inputs = 1 / sum_of_squares(weights), x.value.shape[1]
    warp, standard = fit_warp(x, weights), fit_scaler(x, weights)
    warp = replace(warp, outer=_narrowed(warp.outer, warp(x)))
    # The rule shares the units' penalty, so all its inputs together get about a unit's size.
    rule = Linear(_narrowed(standard, standard(x), max(4, inputs**0.5)))
    target_scaler = fit_scaler(Inputs(targets), weights, standardize=not layout.classify)
    rows, warped = Rows(x, target_scaler(Inputs(targets)), weights * size), warp(x)
    class_totals = (rows.weights[:, None] * rows.targets).sum(0) + 0.5 / targets.shape[1]

    # One draw serves all, since each takes a while to compile. Padding changes only its end.
    shape = *layout.present[:-1].shape, 1 + min(inputs, _MOST_INPUTS)
    count = math.prod(shape)
    draws = jax.random.uniform(key, (count + len(weights),), jnp.float32).astype(dtype)
    folds = jnp.floor(draws[count:] * jnp.maximum(FOLDS, size / _MOST_HELD_OUT)).astype(np.int32)
    # With the heaviest row never held out, every subnetwork has something to train on.
    folds = jnp.where(jnp.arange(len(weights)) == weights.argmax(), -1, folds)
    if fold_rows is not None:
        numbers = jnp.arange(len(fold_rows), dtype=np.int32)[:, None]
        folds = jnp.full_like(folds, -1).at[fold_rows].set(numbers, wrap_negative_indices=False)
    penalty_ratio = layout.subnetworks * total_weight / size
    return Prepared(
        layout,
        rows,
        size,
        penalty_ratio,
        None if alpha is None else alpha.astype(dtype) / penalty_ratio,
        warped,
        jnp.maximum((weights[:, None] * warped * warped).sum(), 1),
        class_totals / (size + 0.5),
        folds,
        draws[:count].reshape(shape),
        warp,
        rule,
        target_scaler,
    )


def starting_units(rows: Rows, spread: Array, draws: Array, present: Array) -> Units:
    """Where a trained subnetwork's units start, among the inputs of its own `rows`.

    The widths form a ladder, from about the distance between two rows down to a seventh of it.
    Each is then varied along each input, by a random factor of up to 3.5 either way.
    """
    units, widest = len(draws), jnp.log(1.15 * jnp.sqrt(spread))
    # With few inputs, the centres lie close enough for narrower units.
    narrowest = jnp.minimum(widest - 2, math.log(4) - math.log(units) / spread)
    ladder = widest + (narrowest - widest) * np.linspace(0, 1, units, dtype=draws.dtype)
    centers = _centers_on_rows(rows.x.value, rows.weights, draws[:, 0], present)
    return centers, ladder[:, None] + 2.5 * (draws[:, 1:] - 0.5)


def smooth_units(prepared: Prepared) -> Units:
    """The units of the smooth subnetwork, which are of two kinds in turn.

    Even units are one to three times as wide as the rows' spread, and carry gentle interactions.
    Odd units see a single input, with a width of 0.7 standard deviations, and carry its curve.
    """
    z, present = prepared.warped, prepared.layout.present[-1]
    centers = _centers_on_rows(z, prepared.rows.weights, prepared.draws[0, :, 1], present)
    units, inputs = centers.shape
    index = np.arange(units, dtype=z.dtype)[:, None]
    wide = jnp.log(3 * jnp.sqrt(prepared.spread)) - index / units
    single = np.where(index // 2 % inputs == np.arange(inputs), math.log(0.7), IGNORED)
    return centers, jnp.where(index % 2 == 0, wide, single.astype(z.dtype))


def _centers_on_rows(z: Array, weights: Array, draws: Array, present: Array | np.ndarray) -> Array:
    """Centres on random rows: one from each of so many even slices of the rows' total weight."""
    slices = np.random.default_rng(0).permutation(len(present)).astype(z.dtype)
    picks = draw_rows(running_weights(weights), (slices + 1 - draws) / len(present))
    return jnp.where(present[:, None], take_rows(z, picks), _NOWHERE)


def _narrowed(scaler: Scaler, z: Array, more: float = 1) -> Scaler:
    """The scaler that gave `z`, with a limit on each input's range, and then shrunk `more` times.

    Standardising alone would magnify a rare category or a lone outlier.
    """
    low, high = z.min(axis=0), z.max(axis=0)
    two_values = ((z == low[None]) | (z == high[None])).all(axis=0)
    excess = jnp.maximum((high - low) / jnp.where(two_values, *_WIDEST_RANGES), 1)
    return rescaled(scaler, scaler.scale * excess * more)
