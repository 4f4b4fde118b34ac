"""The rows, folds and starting units that `fit_rbf` deals to its members."""

import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.core.chunks import take_rows
from jaxelm.core.data import Inputs, Rows
from jaxelm.geometry.scaling import Scaler, fit_scaler
from jaxelm.geometry.warping import Warp, choose_curve
from jaxelm.linalg.products import nonzero

_FOLDS, _MOST_HELD_OUT = 8, 384
_SAMPLE_ROWS = 1024


class Prepared(NamedTuple):
    """A table made ready for training.

    Attributes:
        rows: standardised, as `members` takes them.
        order: their indices, shuffled.
        sample: the first indices of `order` that have weight.
        centers: `(members, units, inputs)`, on rows.
        log_widths: the same shape.
        warp: from raw inputs to the units' coordinates.
        of_x: from raw inputs to the linear rule's.
        of_y: from raw targets to the standardised ones.
    """

    rows: Rows
    order: Array
    sample: Array
    centers: Array
    log_widths: Array
    warp: Warp
    of_x: Scaler
    of_y: Scaler


def prepare(key: Array, raw: Rows, weights: Array | None, members: int, units: int) -> Prepared:
    """Standardises and shuffles `shared_rows`, and places `units` units for each member."""
    (count, inputs), dtype = raw.x.value.shape, raw.weights.dtype
    # One draw serves all, since each takes a while to compile.
    draws = jax.random.uniform(key, (count + members * units * inputs,), jnp.float32).astype(dtype)
    order, noise = _shuffle(draws[:count], raw.weights), draws[count:].reshape(members, units, -1)
    live = (raw.weights > 0).sum()
    sample = order[jnp.arange(min(count, _SAMPLE_ROWS)) % live]

    rows, warp, of_x, of_y = _standardize(raw, weights, sample)
    warped = rows.x.value[:, :inputs]
    centers = take_rows(warped, order[jnp.arange(members * units) % live]).reshape(noise.shape)
    log_widths = _starting_log_widths((warped != 0).any(axis=0).sum().astype(dtype), noise)
    return Prepared(rows, order, sample, centers, log_widths, warp, of_x, of_y)


def fold(count: int, index: Array) -> tuple[Array, Array]:
    """The ranks that a member trains on, and those that it holds out. Rank 0 always trains."""
    held = min(count // _FOLDS, _MOST_HELD_OUT)
    stride, first = max(count // max(held, 1), _FOLDS), 1 + index % (_FOLDS - 1)
    kept = jnp.arange(count - held)
    skipped = jnp.clip((kept - first) // (stride - 1) + 1, 0, held)
    return kept + skipped, first + stride * jnp.arange(held)


def subset(rows: Rows, picks: Array) -> Rows:
    """Some of the rows, with weights that sum to one again."""
    rows = take_rows(rows, picks)
    return rows._replace(weights=rows.weights / nonzero(rows.weights.sum()))


def _standardize(
    rows: Rows, weights: Array | None, sample: Array
) -> tuple[Rows, Warp, Scaler, Scaler]:
    x, targets, inputs = rows.x, rows.targets, rows.x.value.shape[1]
    curve = choose_curve(x, take_rows(x, sample))
    # Side by side, one scaler is compiled in place of three.
    table = Inputs(jnp.hstack([jnp.arcsinh(curve(x)), x.value, targets]))
    if x.remainder is not None:
        table = table._replace(remainder=jnp.pad(x.remainder, [(0, 0), (inputs, targets.shape[1])]))
    joint = fit_scaler(table, weights)
    outer, of_x, of_y = (
        jax.tree.map(operator.itemgetter(part), joint)
        for part in (slice(inputs), slice(inputs, 2 * inputs), slice(2 * inputs, None))
    )
    both, targets = jnp.split(joint(table), [2 * inputs], axis=1)
    warp = Warp(curve.shift, curve.scale, curve.offset, outer)
    return Rows(Inputs(both), targets, rows.weights), warp, of_x, of_y


def _shuffle(uniform: Array, weights: Array) -> Array:
    """The rows in the order of draws by weight without replacement, so weightless ones last."""
    waits = -jnp.log1p(-uniform) / nonzero(weights)
    return jnp.argsort(lax.stop_gradient(jnp.where(weights > 0, waits, jnp.inf)))


def _starting_log_widths(inputs: Array, noise: Array) -> Array:
    """A ladder of widths, from about the distance between two rows down, varied by input."""
    units, inputs = noise.shape[1], jnp.maximum(inputs, 1)
    widest = jnp.log(1.15 * jnp.sqrt(inputs))
    # With few inputs, the centres lie close enough for narrower units.
    narrowest = jnp.minimum(widest - 2, math.log(4) - math.log(units) / inputs)
    ladder = widest + (narrowest - widest) * jnp.linspace(0, 1, units, dtype=noise.dtype)
    return ladder[None, :, None] + 1.5 * (noise - 0.5)
