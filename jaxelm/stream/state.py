"""What a stream remembers, and the compiled steps that change it.

A row is *absorbed* when it is folded into a triangular factor (`Moments`). That costs units³
however few the rows, so small chunks first wait in a buffer, and are absorbed together when full.
"""

from dataclasses import field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxelm.basis.base import STATIC, Basis, count_units, evaluate
from jaxelm.core.data import Data, Inputs, Rows
from jaxelm.core.status import Outcome, Status, combine, first_failure
from jaxelm.core.trees import all_finite, record, select, zeros_like
from jaxelm.linalg.step1_summarise.moments import (
    Moments,
    as_block,
    moments_of,
    tally_weights,
)
from jaxelm.readout.fitting import as_problem
from jaxelm.runtime.sharding import device_count
from jaxelm.runtime.stages import compiled, when
from jaxelm.stream.reservoir import Reservoir
from jaxelm.table.encoding import Encoder
from jaxelm.table.labels import Labels

# Rounding grows with the number of additions to one factor: 8,192 of them lose two digits. So a
# stream keeps several partial factors. Each takes `_ADDITIONS` additions, and is then added to the
# next and emptied, as a digit carries in counting.
_PARTIAL_FACTORS = 4
_ADDITIONS = 16
# A classifier keeps this many rows to calibrate its probabilities, which takes one number.
_SAMPLE_ROWS = 4096
# The buffer holds at least this many rows, and at least as many as the factor has columns.
WAITING_ROWS = 256


@record
class State(Outcome):
    """What a stream remembers of its rows, in arrays of fixed size.

    `status`, `ok`, `skipped`, `basis`, `classes` and `weight` are public. The rest may change.

    Attributes:
        status: `OK` until a chunk is left out, and then the reason. `ok` says whether it is `OK`.
        skipped: how many chunks were left out.
        basis: the stream's basis.
        classes: the number of classes, or `None` for regression.
        output_shape: the shape of one row's prediction.
        levels: the moments of the absorbed rows, as a stack of partial factors.
        additions: how many additions the first partial factor has had in all.
        reservoir: a classifier's sample of the absorbed rows.
        fade: the factor of forgetting that has not yet been applied to `levels` and `reservoir`.
        waiting: the buffer of rows that are not yet absorbed.
        memory: the factor of forgetting for each waiting row, or zero for an empty place.
        filled: how many rows are waiting.
        encoder: the names of the columns, if the rows or the basis came from a frame.
        labels: the names of the classes or outputs, as in a `Model`.
    """

    skipped: Array
    basis: Basis
    classes: int | None = field(metadata=STATIC)
    output_shape: tuple[int, ...] = field(metadata=STATIC)
    levels: Moments
    additions: Array
    reservoir: Reservoir | None
    fade: Array
    waiting: Rows
    memory: Array
    filled: Array
    encoder: Encoder | None = None
    labels: Labels | None = field(default=None, metadata=STATIC)

    @property
    def weight(self) -> Array:
        """The total weight of the rows that are remembered."""
        # The first entry of a factor's `tally` is the total weight of its rows.
        absorbed = self.fade * self.levels.tally[..., 0].sum(axis=-1)
        return absorbed + (self.waiting.weights * self.memory).sum(axis=-1)


@compiled("inputs", "output_shape", "classes", "dtype")
def empty(
    basis: Basis, inputs: int, output_shape: tuple[int, ...], classes: int | None, dtype: DTypeLike
) -> State:
    """The state that has seen no rows."""
    outputs = max(output_shape, default=1)

    def rows(count: int) -> Rows:
        x = jnp.zeros((count, inputs), dtype)
        return Rows(Inputs(x, x), jnp.zeros((count, outputs), dtype), jnp.zeros(count, dtype))

    width = 1 + count_units(basis, rows(1).x) + outputs
    waiting = rows(max(WAITING_ROWS, width))
    zero = jnp.int32(0)
    return State(
        status=jnp.int32(Status.OK.value),
        skipped=zero,
        basis=basis,
        classes=classes,
        output_shape=output_shape,
        levels=jax.tree.map(
            lambda part: jnp.stack([part] * _PARTIAL_FACTORS), Moments.empty(width, dtype)
        ),
        additions=zero,
        reservoir=classes and Reservoir(rows(_SAMPLE_ROWS), jnp.zeros((), dtype)),  # type: ignore[arg-type]
        fade=jnp.ones((), dtype),
        waiting=waiting,
        memory=waiting.weights,
        filled=zero,
    )


def block_rows(state: State) -> int:
    """How many rows are absorbed at once: enough to outweigh refactoring the triangle."""
    return max(4096, 4 * state.levels.triangle.shape[-1])


@compiled()
def add_chunk(state: State, data: Data, forget: Array) -> State:
    """The state with a chunk added, or flagged if the chunk is bad."""
    dtype = state.fade.dtype
    rows = x, _, weights = data.rows(dtype)
    valid = all_finite(rows) & (weights >= 0).all() & (forget > 0) & (forget <= 1)
    # A row is forgotten once for each later row that has weight.
    arrivals = jnp.cumsum(weights > 0, dtype=jnp.int32)
    memory = forget ** (arrivals[-1] - arrivals).astype(dtype)
    fade = forget ** arrivals[-1].astype(dtype)

    if len(weights) > len(state.memory):
        # The chunk is larger than the buffer, and is absorbed at once.
        after = _absorb(_faded(state, fade), rows, memory)
        finite = all_finite(after.levels)
        state = select(valid & finite, after, state)
    else:
        finite = all_finite(jnp.where(weights[:, None] > 0, evaluate(state.basis, x), 0))
        count = jnp.where(valid & finite, arrivals[-1], 0)
        state = when(state.filled + count > len(state.memory), partial(_flushed, state), state)
        state = _faded(state, jnp.where(valid & finite, fade, 1))
        # Rows that must not enter the buffer get a place beyond its end, and are dropped.
        slots = jnp.where((weights > 0) & (count > 0), state.filled + arrivals - 1, 2**30)
        waiting, memory = jax.tree.map(
            lambda old, new: old.at[slots].set(new, mode="drop"),
            (state.waiting, state.memory),
            (rows, memory),
        )
        state = replace(state, waiting=waiting, memory=memory, filled=state.filled + count)
    return _with_status(
        state, first_failure((valid, Status.BAD_INPUT), (finite, Status.NOT_FINITE))
    )


@compiled()
def all_or_nothing(before: State, after: State) -> State:
    """`after`, unless one of the pieces of a chunk was left out since `before`."""
    return select(after.skipped == before.skipped, after, _with_status(before, after.status))


@compiled()
def join(a: State, b: State) -> State:
    """The state that has seen both streams. If their bases differ, `b` is left out."""
    pairs = zip(jax.tree.leaves(a.basis), jax.tree.leaves(b.basis), strict=True)
    same = jnp.array([jnp.array_equal(*pair) for pair in pairs], bool).all()
    # The heavier stream keeps its partial factors, so many merges round no more than updates.
    heavy, light = select(a.weight >= b.weight, (a, b), (b, a))
    both = _add(heavy, *gather(light))
    both = replace(both, status=combine(a.status, b.status), skipped=a.skipped + b.skipped)
    return select(same, both, _with_status(a, jnp.int32(Status.BAD_INPUT.value)))


def gather(state: State) -> tuple[Moments, Reservoir | None]:
    """The moments and the sample of all rows, the waiting ones included."""
    # When the count of additions comes to zero, every partial factor is carried into the last.
    state = _flushed(replace(state, additions=jnp.int32(-1)))
    return _level(state.levels, -1), state.reservoir


def _with_status(state: State, status: Array) -> State:
    """The state with a chunk's status recorded, and the chunk counted if it was left out."""
    skipped = state.skipped + (status != Status.OK.value).astype(jnp.int32)
    return replace(state, status=combine(state.status, status), skipped=skipped)


def _faded(state: State, factor: Array) -> State:
    """The state with the weight of every row multiplied by `factor`."""
    return replace(state, fade=factor * state.fade, memory=factor * state.memory)


def _flushed(state: State) -> State:
    """The state with its waiting rows absorbed."""
    added = _absorb(state, state.waiting, state.memory)
    return replace(added, memory=jnp.zeros_like(state.memory), filled=0 * state.filled)


def _absorb(state: State, rows: Rows, memory: Array) -> State:
    """The state with these rows absorbed, their weights multiplied by `memory`."""
    remembered, size = rows._replace(weights=rows.weights * memory), block_rows(state)
    problem = as_problem(state.basis, remembered)
    # One block goes straight into the first partial factor. More make a triangle of their own.
    one_block = len(memory) <= size and device_count(rows) == 1
    moments = as_block(problem) if one_block else moments_of(problem, size, skip=False)
    moments = moments._replace(tally=tally_weights(rows.weights, memory))
    return _add(state, moments, Reservoir(remembered, jnp.zeros_like(state.fade)))


def _add(state: State, moments: Moments, sample: Any) -> State:
    """Adds to the first partial factor, and carries each that is full into the next."""
    partials, additions = state.levels.faded(state.fade), state.additions + 1
    reservoir = state.reservoir and state.reservoir.faded(state.fade).join(sample)
    first = _level(partials, 0).join(moments)

    def carry(lower: Moments, index: Array) -> tuple[Moments, Moments]:
        """The partial factor at `index`, and what stays in the one below."""
        upper = _level(partials, index)

        def carried() -> tuple[Moments, Moments]:
            # An empty factor is simply replaced.
            return when(upper.tally[0] > 0, lambda: upper.join(lower), lower), zeros_like(lower)

        return when(additions % _ADDITIONS**index == 0, carried, (upper, lower))

    last, others = lax.scan(carry, first, jnp.arange(1, _PARTIAL_FACTORS))
    levels = jax.tree.map(lambda stack, part: jnp.concatenate([stack, part[None]]), others, last)
    fade = jnp.ones_like(state.fade)
    return replace(state, levels=levels, additions=additions, reservoir=reservoir, fade=fade)


def _level(partials: Moments, index: ArrayLike) -> Moments:
    return jax.tree.map(lambda part: part[index], partials)
