"""Weighted k-means, which places radial units."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.core import checks
from jaxelm.core.data import Inputs, as_inputs, as_weights
from jaxelm.core.trees import all_finite, cast, float_type, nan_unless, select
from jaxelm.core.typing import Numbers, Table
from jaxelm.geometry.scaling import Scaler, draw_rows, row_shares, scaler_and_varying
from jaxelm.linalg.products import matmul, nonzero, sum_of_squares
from jaxelm.runtime.chunks import chunk_rows, map_chunks, take_rows
from jaxelm.runtime.padding import pad_rows, trim_rows
from jaxelm.runtime.stages import compiled, constant, repeat, staged

# The default limit on Lloyd's steps, and the tolerance below, are scikit-learn's.
STEPS = 300
# Lloyd's steps end when the centres' squared movement is this share of an input's variance.
_TOLERANCE = 1e-4


class Clusters(NamedTuple):
    """What k-means found.

    Attributes:
        centers: `(clusters, inputs)`.
        labels: `(rows,)`, the index of each row's nearest centre.
        inertia: the weighted sum of squared distances from rows to their centres.
    """

    centers: Array
    labels: Array
    inertia: Array


def kmeans(
    key: Array,
    x: Table,
    clusters: int,
    *,
    weights: Numbers | None = None,
    starts: Table | None = None,
    steps: int = STEPS,
) -> Clusters:
    """Clusters rows by Lloyd's k-means, from greedy k-means++ starts. `x` is not standardised.

    In each step, an empty cluster moves to the row farthest from any centre. With more clusters
    than distinct rows, some centres repeat. Traced bad input gives NaN centres and labels of −1.

    Args:
        key: a JAX random key.
        x: `(rows, inputs)` or `(rows,)`.
        clusters: the number of centres.
        weights: `(rows,)` weights. A whole weight counts as repeating the row.
        starts: `(clusters, inputs)` centres to start from, in place of random ones.
        steps: the most steps to take.

    Returns:
        `Clusters`, with `(clusters, inputs)` centres, `(rows,)` labels and the inertia.

    Example:
        >>> found = je.basis.kmeans(jax.random.key(0), [0.0, 1.0, 2.0, 10.0, 11.0], 2)
        >>> print(np.sort(np.round(found.centers, 2), axis=None))
        [ 1.  10.5]
    """
    inputs, clusters = as_inputs(x), checks.size("clusters", clusters)
    rows, columns = inputs.value.shape
    if starts is not None:
        starts = as_inputs(starts, "starts")
        if starts.value.shape != (clusters, columns):
            raise ValueError(
                f"starts has shape {starts.value.shape}; expected one row for each cluster, "
                f"({clusters}, {columns})."
            )
    key, steps = checks.random_key(key), checks.size("steps", steps)
    found = _kmeans(key, *pad_rows(inputs, as_weights(weights, rows)), starts, steps, clusters)
    return found._replace(labels=trim_rows(found.labels, rows))


@staged("clusters")
def _kmeans(
    key: Array, x: Inputs, weights: Array | None, starts: Inputs | None, steps: int, clusters: int
) -> Clusters:
    scaler, z, shares, starts = _centred(x, weights, starts)
    centers = find_centers(key, z, shares, clusters, starts, steps)
    return _in_given_units(scaler, z, weights, starts, centers)


@compiled()
def _centred(x: Inputs, weights: Array | None, starts: Inputs | None) -> Any:
    """The scaler, the scaled rows, their shares of the weight, and the scaled starts."""
    x, starts = cast((x, starts), float_type(x))
    scaler, shares = isotropic_scaler(x, weights), row_shares(x, weights)
    return scaler, scaler(x), shares, starts and scaler(starts)


@compiled()
def _in_given_units(
    scaler: Scaler, z: Array, weights: Array | None, starts: Any, centers: Array
) -> Clusters:
    """The clusters that these centres make, in the units of the caller's `x`."""
    labels = nearest(z, centers)
    counts = 1 if weights is None else weights.astype(z.dtype)
    inertia = jnp.where(counts > 0, counts * sum_of_squares(z - centers[labels], axis=1), 0).sum()
    valid = all_finite((scaler, starts))
    centers, inertia = nan_unless(valid, (scaler.invert(centers), inertia * scaler.scale[0] ** 2))
    return Clusters(centers, jnp.where(valid, labels, -1), inertia)


def isotropic_scaler(x: Inputs, weights: Array | None) -> Scaler:
    """Centres the inputs and gives them all one scale, which keeps their geometry."""
    each, varies = scaler_and_varying(x, weights)
    return lax.stop_gradient(rescaled(each, nonzero(jnp.where(varies, each.scale, 0).max())))


def rescaled(scaler: Scaler, scale: Array) -> Scaler:
    """A scaler with the same origin and another scale."""
    scale = jnp.broadcast_to(scale, scaler.scale.shape)
    return Scaler(scaler.shift, scale, scaler.offset * scaler.scale / scale)


def find_centers(
    key: Array, z: Array, shares: Array, count: int, starts: Array | None = None, steps: int = STEPS
) -> Array:
    """The k-means centres of centred rows. Derivatives hold each row's cluster fixed."""
    z, tolerance, state = _init(key, z, shares, starts, count)
    step = functools.partial(_step, *constant((z, shares)), tolerance)
    state = repeat(step, state, lambda now: now.moving, steps)
    return _means(z, shares, state.labels, state.centers)[0]


class _LloydState(NamedTuple):
    """The state between two steps. `moving` says if the centres moved by over the tolerance."""

    centers: Array
    labels: Array
    moving: Array


@compiled("count")
def _init(
    key: Array, z: Array, shares: Array, starts: Any, count: int
) -> tuple[Array, Array, _LloydState]:
    """The rows, the tolerance on the centres' squared movement, and the first state."""
    # Rows of weight zero become copies of a real row, so no choice among rows can go wrong.
    rows = jnp.where(shares[:, None] > 0, z, take_rows(z, shares.argmax())[None])
    z, shares, starts = lax.stop_gradient((rows, shares, starts))
    starts = _plus_plus_starts(key, z, shares, count) if starts is None else starts
    tolerance = _TOLERANCE * matmul(shares, z * z).mean()
    return rows, tolerance, _LloydState(starts, jnp.zeros(len(z), jnp.int32), tolerance >= 0)


@compiled()
def _step(z: Array, shares: Array, tolerance: Array, last: _LloydState) -> _LloydState:
    """Assigns each row to its nearest centre, and moves each centre to the mean of its rows."""
    labels = nearest(z, last.centers)
    centers, mass = _means(z, shares, labels, last.centers)

    def fill_one() -> Array:
        farthest = sum_of_squares(z - centers[labels], axis=1).argmax()
        return centers.at[mass.argmin()].set(take_rows(z, farthest))

    centers = lax.cond(mass.all(), lambda: centers, fill_one)
    moving = sum_of_squares(centers - last.centers) > tolerance
    return select(last.moving, _LloydState(centers, labels, moving), last)


def _distances(z: Array, row_squares: Array, centers: Array) -> Array:
    """`(centres, rows)` squared distances, by one product, given each row's squared length.

    They are clipped to the positive normal numbers, because `nearest` writes into their last bits.
    That would turn infinity into NaN, and zero into a subnormal number, which XLA flushes.
    """
    limits = jnp.finfo(z.dtype)
    products = matmul(-2 * centers, z.T) + sum_of_squares(centers, axis=1)[:, None]
    return jnp.clip(products + row_squares[None], limits.tiny, limits.max)


def nearest(z: Array, centers: Array) -> Array:
    """The index of each row's nearest centre.

    XLA's `argmin` is several times slower than a plain minimum. So each distance gives its last
    few bits to the index of its centre, and the least of these numbers holds the answer. Only
    distances that nearly tie can change places.
    """
    index_bits = 2 ** (len(centers) - 1).bit_length() - 1

    def search(chunk: tuple[Array, Array]) -> Array:
        bits = _distances(*chunk, centers).view(f"i{z.dtype.itemsize}")
        tagged = bits & ~index_bits | jnp.arange(len(centers), dtype=jnp.int32)[:, None]
        return tagged.view(z.dtype).min(axis=0).view(bits.dtype).astype(jnp.int32) & index_bits

    # Each chunk wakes XLA's threads several times, so chunks of four times the usual size pay.
    return map_chunks(search, (z, sum_of_squares(z, axis=1)), chunk_rows(len(centers) // 4))


@compiled()
def _means(z: Array, shares: Array, labels: Array, otherwise: Array) -> tuple[Array, Array]:
    """Each cluster's mean, or its row of `otherwise` if it is empty, and its share of the rows."""
    # Summing the gaps, which are small, keeps a long sum accurate.
    gaps = jnp.column_stack([z - otherwise[labels], jnp.ones_like(shares)])
    sums = jax.ops.segment_sum(shares[:, None] * gaps, labels, len(otherwise))
    return otherwise + sums[:, :-1] / nonzero(sums[:, -1:]), sums[:, -1]


def _plus_plus_starts(key: Array, z: Array, shares: Array, count: int) -> Array:
    """k-means++ (Arthur and Vassilvitskii, 2007): the best of a few draws by squared distance."""
    # Each centre is the best of `2 + log(count)` candidates, as in scikit-learn.
    draws = jax.random.uniform(key, (count, 2 + int(math.log(count))), jnp.float32)
    row_squares = sum_of_squares(z, axis=1)

    def add_center(squares: Array, uniform: Array) -> tuple[Array, Array]:
        drawn = take_rows(z, draw_rows(jnp.cumsum(shares * squares), 1 - uniform))
        options = jnp.minimum(_distances(z, row_squares, drawn), squares[None])
        best = matmul(options, shares).argmin()
        return options[best], drawn[best]

    # No row is farther than this from another, so the first draw goes by weight alone.
    farthest = jnp.full_like(shares, 4 * row_squares.max())
    return lax.scan(add_center, farthest, draws)[1]
