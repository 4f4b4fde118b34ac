"""The rows, coordinates and starting units that `fit_rbf` deals to its members."""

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
from jaxelm.runtime.chunks import take_rows
from jaxelm.training.objective import shared_rows

_FOLDS, _MOST_HELD_OUT = 8, 512
# How many scales an input may span: if it has two values, and otherwise.
_WIDEST_SPANS = 2, 10
# A unit out here is zero on every row. It pads a member that has fewer units than the others.
_NOWHERE = 1e6
# The log width of a unit along an input that it ignores.
IGNORED = 20


class Table(NamedTuple):
    """Rows made ready for training.

    Attributes:
        rows: raw inputs, standardised or 0/1 targets, and weights that sum to `size`.
        size: how many equal rows the weighted ones are worth.
        warped: the inputs in the units' coordinates.
        spread: the sum of their variances, and at least one.
        shares: the mean of 0/1 targets, with half a row more so that none is zero.
        folds: the fold that holds each row out, or −1.
        fractions: `(members, units, 1 + inputs)` random numbers, which place the units.
        warp: from raw inputs to `warped`.
        rule: the linear part of every member.
        of_y: from raw targets to the standardised ones.
    """

    rows: Rows
    size: Array
    warped: Array
    spread: Array
    shares: Array
    folds: Array
    fractions: Array
    warp: Warp
    rule: Linear
    of_y: Scaler

    def held_out(self, member: Array) -> Array:
        """The rows that a member does not train on. Pairs share them, to be judged as a mean."""
        return self.folds == member // 2 % _FOLDS


def prepare(key: Array, data: Data, shape: tuple[int, int, int]) -> Table:
    """The table for members whose widths have the shape `(members, units, inputs)`."""
    (x, targets, weights), _ = shared_rows(data, dtype := float_type(data.numbers))
    count = 1 / jnp.square(weights).sum()
    warp, of_x, of_y, warped = _scalers(x, targets, weights)
    of_y = identity_scaler(data.classes, dtype) if data.classes else of_y
    rows = Rows(x, of_y(Inputs(targets)), weights * count)
    spread = jnp.maximum((weights[:, None] * warped * warped).sum(), 1)
    shares = ((rows.weights[:, None] * rows.targets).sum(0) + 0.5 / targets.shape[1]) / (
        count + 0.5
    )

    # One draw serves all, since each takes a while to compile. Padding changes only its end.
    size = shape[0] * shape[1] * (1 + shape[2])
    draws = jax.random.uniform(key, (size + len(weights),), jnp.float32).astype(dtype)
    folds = jnp.floor(draws[size:] * jnp.maximum(_FOLDS, count / _MOST_HELD_OUT)).astype(np.int32)
    folds = jnp.where(jnp.arange(len(weights)) == weights.argmax(), -1, folds)
    fractions = draws[:size].reshape(*shape[:2], -1)
    return Table(rows, count, warped, spread, shares, folds, fractions, warp, Linear(of_x), of_y)


def centers_on_rows(
    z: Array, totals: Array, fractions: Array, present: Array | np.ndarray
) -> Array:
    """One centre from each of so many even slices of the rows' weight, in no order."""
    slices = np.random.default_rng(0).permutation(len(present)).astype(z.dtype)
    centers = take_rows(z, draw_rows(totals, (slices + 1 - fractions) / len(present)))
    return jnp.where(present[:, None], centers, _NOWHERE)


def starting_log_widths(spread: Array, fractions: Array) -> Array:
    """A ladder of widths, from about the distance between two rows down, varied by input."""
    units, widest = len(fractions), jnp.log(1.15 * jnp.sqrt(spread))
    # With few inputs, the centres lie close enough for narrower units.
    narrowest = jnp.minimum(widest - 2, math.log(4) - math.log(units) / spread)
    ladder = widest + (narrowest - widest) * np.linspace(0, 1, units, dtype=fractions.dtype)
    return ladder[:, None] + 2.5 * (fractions - 0.5)


def smooth_log_widths(spread: Array, units: int, inputs: int) -> Array:
    """Units that are wider than the rows' spread, in turn with narrower ones on a single input."""
    index = np.arange(units)[:, None]
    wide = jnp.log(3 * jnp.sqrt(spread)) - (index / units).astype(spread.dtype)
    single = np.where(index // 2 % inputs == np.arange(inputs)[None], math.log(0.7), IGNORED)
    return jnp.where(index % 2 == 0, wide, single.astype(spread.dtype))


def _scalers(x: Inputs, targets: Array, weights: Array) -> tuple[Warp, Scaler, Scaler, Array]:
    """The warp, the rule's and the targets' scalers, and the warped inputs."""
    inputs, outputs, curve = x.value.shape[1], targets.shape[1], choose_curve(x, weights)
    # Side by side, one scaler is compiled in place of three.
    columns = Inputs(jnp.hstack([jnp.arcsinh(curve(x)), x.value, targets]))
    if x.remainder is not None:
        columns = columns._replace(remainder=jnp.pad(x.remainder, [(0, 0), (inputs, outputs)]))
    joint = fit_scaler(columns, weights)

    # Standardising alone would magnify a rare level or a lone outlier.
    z = joint(columns)[:, :-outputs]
    low, high = z.min(axis=0), z.max(axis=0)
    two_values = ((z == low[None]) | (z == high[None])).all(axis=0)
    stretch = jnp.maximum((high - low) / jnp.where(two_values, *_WIDEST_SPANS), 1)
    # The rule shares the units' penalty, so all its inputs together get about a unit's size.
    more = np.repeat([1, max(4, inputs**0.5), 1], [inputs, inputs, outputs]).astype(z.dtype)
    stretch = more * jnp.pad(stretch, (0, outputs), constant_values=1)
    joint = Scaler(joint.shift, joint.scale * stretch, joint.offset / stretch)
    outer, of_x, of_y = (
        jax.tree.map(operator.itemgetter(part), joint)
        for part in (slice(inputs), slice(inputs, -outputs), slice(-outputs, None))
    )
    warp = Warp(curve.shift, curve.scale, curve.offset, outer)
    return warp, of_x, of_y, z[:, :inputs] / stretch[None, :inputs]
