"""What a stream remembers, and the compiled steps that change it."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.basis.base import STATIC, Basis, count_units, evaluate
from jaxelm.core.data import Data, Inputs, Rows
from jaxelm.core.status import Outcome, Status, combine, first_failure
from jaxelm.core.trees import all_finite, select
from jaxelm.linalg.step1_summarise.moments import Moments
from jaxelm.runtime.batching import any_in_batch
from jaxelm.runtime.chunks import fold_chunks
from jaxelm.runtime.stages import compiled
from jaxelm.stream.reservoir import Reservoir

# Rounding grows with the number of additions to one factor: 8,192 of them lose two digits.
# So each level takes only so many before it is emptied into the next, like the digits of a count.
_LEVELS = 4
_ADDITIONS = 16
_SAMPLE_ROWS = 4096
WAITING_ROWS = 256

_Digest = tuple[Moments, Reservoir | None]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class State(Outcome):
    """A stream's memory, of fixed size. `weight` and the first four attributes are public.

    Attributes:
        status: `OK` until a chunk is left out, and then the reason. `ok` says whether it is `OK`.
        skipped: how many chunks were left out.
        basis: the stream's basis.
        classes: the number of classes, or `None` for regression.
        output_shape: the shape of one row's prediction.
        levels: the moments of the absorbed rows, in parts, stacked.
        additions: how often those were added to.
        reservoir: a classifier's sample of the absorbed rows.
        fade: the forgetting that `levels` and `reservoir` are still owed.
        waiting: rows not yet absorbed. They share one factorisation, so each costs units².
        memory: how much of each waiting row is remembered.
        filled: how many rows are waiting.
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

    @property
    def weight(self) -> Array:
        """The total weight of the rows that are remembered."""
        absorbed = self.fade * self.levels.tally[..., 0].sum(axis=-1)
        return absorbed + (self.waiting.weights * self.memory).sum(axis=-1)


@compiled("inputs", "output_shape", "classes", "dtype")
def empty(
    basis: Basis, inputs: int, output_shape: tuple[int, ...], classes: int | None, dtype: Any
) -> State:
    """The state that has seen no rows."""
    outputs = max(output_shape, default=1)

    def rows(count: int) -> Rows:
        x = jnp.zeros((count, inputs), dtype)
        return Rows(Inputs(x, x), jnp.zeros((count, outputs), dtype), jnp.zeros(count, dtype))

    width = 1 + count_units(basis, rows(1).x) + outputs
    waiting, zero = rows(max(WAITING_ROWS, width)), jnp.int32(0)
    return State(
        status=jnp.int32(Status.OK.value),
        skipped=zero,
        basis=basis,
        classes=classes,
        output_shape=output_shape,
        levels=jax.tree.map(lambda part: jnp.stack([part] * _LEVELS), Moments.empty(width, dtype)),
        additions=zero,
        reservoir=classes and Reservoir(rows(_SAMPLE_ROWS), jnp.zeros((), dtype)),  # type: ignore[arg-type]
        fade=jnp.ones((), dtype),
        waiting=waiting,
        memory=waiting.weights,
        filled=zero,
    )


def block_rows(state: State) -> int:
    """How many rows one factorisation takes in: enough to outweigh the triangle above them."""
    return max(4096, 4 * state.levels.triangle.shape[-1])


@compiled()
def take(state: State, data: Data, forget: Array) -> State:
    """The state with a chunk added, or flagged if the chunk is bad."""
    dtype = state.fade.dtype
    rows = x, _, weights = data.rows(dtype)
    valid = all_finite(rows) & (weights >= 0).all() & (forget > 0) & (forget <= 1)
    arrivals = jnp.cumsum(weights > 0, dtype=jnp.int32)
    memory, fade = (forget ** age.astype(dtype) for age in (arrivals[-1] - arrivals, arrivals[-1]))

    if len(weights) > len(state.memory):
        digest = _digest(state, rows, memory)
        finite = all_finite(digest)
        state = select(valid & finite, _add(_faded(state, fade), digest), state)
    else:
        finite = all_finite(jnp.where(weights[:, None] > 0, evaluate(state.basis, x), 0))
        count = jnp.where(valid & finite, arrivals[-1], 0)
        state = _faded(_make_room(state, count), jnp.where(valid & finite, fade, 1))
        slots = jnp.where((weights > 0) & (count > 0), state.filled + arrivals - 1, 2**30)
        waiting, memory = jax.tree.map(
            lambda old, new: old.at[slots].set(new, mode="drop"),
            (state.waiting, state.memory),
            (rows, memory),
        )
        state = replace(state, waiting=waiting, memory=memory, filled=state.filled + count)
    return _noted(state, first_failure((valid, Status.BAD_INPUT), (finite, Status.NOT_FINITE)))


@compiled()
def all_or_nothing(before: State, after: State) -> State:
    """`after`, unless one of the pieces of a chunk was left out since `before`."""
    return select(after.skipped == before.skipped, after, _noted(before, after.status))


@compiled()
def join(a: State, b: State) -> State:
    """The state that has seen both streams. If their bases differ, `b` is left out."""
    pairs = zip(jax.tree.leaves(a.basis), jax.tree.leaves(b.basis), strict=True)
    same = jnp.array([jnp.array_equal(*pair) for pair in pairs], bool).all()
    # The heavier stream keeps its levels apart, so that many merges round no more than updates.
    heavy, light = select(a.weight >= b.weight, (a, b), (b, a))
    both = _add(heavy, gather(light))
    both = replace(both, status=combine(a.status, b.status), skipped=a.skipped + b.skipped)
    return select(same, both, _noted(a, jnp.int32(Status.BAD_INPUT.value)))


def gather(state: State) -> _Digest:
    """The moments and the sample of all rows, the waiting ones included."""
    levels, reservoir = _owed(state)
    moments, recent = _digest(state, state.waiting, state.memory)
    moments = lax.scan(lambda total, level: (total.join(level), None), moments, levels)[0]
    return moments, reservoir and reservoir.join(recent)  # type: ignore[arg-type]


def _noted(state: State, status: Array) -> State:
    skipped = state.skipped + (status != Status.OK.value).astype(jnp.int32)
    return replace(state, status=combine(state.status, status), skipped=skipped)


def _faded(state: State, factor: Array) -> State:
    return replace(state, fade=factor * state.fade, memory=factor * state.memory)


def _owed(state: State) -> _Digest:
    return state.levels.faded(state.fade), state.reservoir and state.reservoir.faded(state.fade)


def _make_room(state: State, count: Array) -> State:
    def flushed(state: State) -> State:
        cleared = jax.tree.map(jnp.zeros_like, (state.memory, state.filled))
        state = _add(state, _digest(state, state.waiting, state.memory))
        return replace(state, memory=cleared[0], filled=cleared[1])

    full = any_in_batch(state.filled + count > len(state.memory))
    return lax.cond(full, flushed, lambda same: same, state)


def _digest(state: State, rows: Rows, memory: Array) -> _Digest:
    def absorb(total: _Digest, chunk: Any, weights: Array) -> _Digest:
        x, targets, memory = chunk
        columns = jnp.concatenate([evaluate(state.basis, x).T, targets.T])
        offered = Reservoir(Rows(x, targets, weights * memory), jnp.zeros_like(state.fade))
        return total[0].absorb(columns, weights, memory), total[1] and total[1].join(offered)

    start = jax.tree.map(jnp.zeros_like, (_level(state.levels, 0), state.reservoir))
    parts = rows.x, rows.targets, memory
    return fold_chunks(absorb, start, parts, rows.weights, block_rows(state), _join_digests)


def _join_digests(a: Any, b: Any) -> _Digest:
    return a[0].join(b[0]), a[1] and a[1].join(b[1])


def _add(state: State, digest: _Digest) -> State:
    levels, reservoir = _owed(state)
    lowest, reservoir = _join_digests((_level(levels, 0), reservoir), digest)
    levels, additions = _with_level(levels, 0, lowest), state.additions + 1

    def carry(index: Array, levels: Moments) -> Moments:
        def carried(levels: Moments) -> Moments:
            low = _level(levels, index - 1)
            levels = _with_level(levels, index, _level(levels, index).join(low))
            return _with_level(levels, index - 1, jax.tree.map(jnp.zeros_like, low))

        due = any_in_batch(additions % _ADDITIONS**index == 0)
        return lax.cond(due, carried, lambda same: same, levels)

    levels = lax.fori_loop(1, len(levels.tally), carry, levels)
    fade = jnp.ones_like(state.fade)
    return replace(state, levels=levels, additions=additions, reservoir=reservoir, fade=fade)


def _level(levels: Moments, index: Any) -> Moments:
    return jax.tree.map(lambda part: part[index], levels)


def _with_level(levels: Moments, index: Any, level: Moments) -> Moments:
    return jax.tree.map(lambda part, new: part.at[index].set(new), levels, level)
