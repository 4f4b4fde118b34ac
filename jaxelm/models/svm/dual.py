"""The soft-margin dual: maximise `sᵀv − vᵀKv / 2` with `Σ v = 0` and `0 ≤ s·v ≤ c`.

`s` holds each row's label as ±1, and `K` is a kernel matrix with ones on its diagonal. `v` holds
the signed dual coefficients, called *votes* here. The *slopes* are the gradient, `s − K v`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.linalg.products import epsilon, matmul, nonzero
from jaxelm.linalg.saddle import solve_saddle
from jaxelm.runtime.stages import compiled, repeat

# The slopes are updated step by step, so they drift. The solver must therefore converge this many
# times, each from slopes that are computed afresh.
_ROUNDS = 3
# One compiled call takes at most this many steps times rows, so that Ctrl-C is soon heard.
_WORK_PER_CALL = 2**26
# A row's span is measured against this many of the support vectors on the margin. On five problems
# of 300 rows, over a grid of gamma and c, 32 gave nearly the test log loss of using them all.
_NEIGHBOURS = 32
# This is added to their kernel matrix, which is singular in float32 if they lie close together.
# Rows whose kernel value is this close to 1 count as copies of each other.
_JITTER = 1e-5


class _State(NamedTuple):
    """The solver between two compiled calls."""

    votes: Any
    steps_taken: Any
    rounds_left: Any


@jax.custom_jvp
def solve_dual(
    kernel: Array, signs: Array, c: Array, tolerance: Array, steps: Array
) -> tuple[Array, Array]:
    """The votes, and how many steps they took.

    This is sequential minimal optimisation with the second-order choice of pairs of Fan, Chen
    and Lin (2005): each step moves vote from one row to another.
    """
    take_steps = functools.partial(_take_steps, kernel, signs, c, tolerance, steps)
    start = _State(np.zeros(signs.shape, signs.dtype), np.int32(0), np.int32(_ROUNDS))
    return repeat(take_steps, take_steps(start), lambda state: state.rounds_left > 0, 2**31 - 1)[:2]


@compiled()
def _take_steps(
    kernel: Array, signs: Array, c: Array, tolerance: Array, steps: Array, last: _State
) -> _State:
    """Steps from exact slopes, until they converge or this call's share of the work is done."""
    votes, taken, rounds = last
    low, high = _bounds(signs, c)
    end = taken + jnp.minimum(steps - taken, max(_WORK_PER_CALL // len(votes), 1)).astype(
        taken.dtype
    )
    eps = epsilon(kernel)

    def not_converged(state: tuple[Array, ...]) -> Array:
        votes, slopes, taken = state
        most, least = _extremes(votes, slopes, low, high)
        return (most - least > tolerance) & (taken < end) & (rounds > 0)

    def step(state: Any) -> Any:
        votes, slopes, taken = state
        # Row `i` has the steepest slope among votes that can rise. Row `j` is the partner with
        # which the objective gains most.
        i = _argmax(jnp.where(votes < high, slopes, -jnp.inf))
        drops, curvatures = slopes[i] - slopes, jnp.maximum(2 - 2 * kernel[i], eps)
        j = _argmax(jnp.where((votes > low) & (drops > 0), drops**2 / curvatures, -1))
        pair = jnp.stack([i, j])
        before, limits = votes[pair], jnp.stack([high[i], low[j]])
        room = jnp.abs(limits - before)
        move = jnp.minimum(drops[j] / curvatures[j], room.min())
        after = jnp.where(move == room, limits, before + jnp.stack([move, -move]))
        return votes.at[pair].set(after), slopes - move * (kernel[i] - kernel[j]), taken + 1

    votes, _, taken = lax.while_loop(
        not_converged, step, (votes, signs - matmul(kernel, votes), taken)
    )
    round_ended = (taken < end) | (taken >= steps)
    return _State(votes, taken, jnp.maximum(rounds - round_ended, 0))


@solve_dual.defjvp
def _solve_dual_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
    """Votes at a bound move with it; the others keep their rows on the margin."""
    (kernel, signs, c, _, _), (d_kernel, _, d_c, _, _) = primals, tangents
    votes, taken = solve_dual(*primals)
    free = _is_free(votes, c)
    bound = jnp.where(free, 0, votes / nonzero(c)) * d_c
    moved = matmul(d_kernel, votes) + matmul(kernel, bound)
    right = -moved[:, None], -bound.sum().reshape(1, 1)
    ones = jnp.ones_like(signs)
    change, _ = solve_saddle(kernel, 0 * ones, ones[:, None], free, right)[0]
    return (votes, taken), (bound + change[:, 0], jnp.zeros_like(taken, jax.dtypes.float0))


def margin_offset(kernel: Array, signs: Array, c: Array, votes: Array) -> tuple[Array, ...]:
    """The intercept, the violation of the optimality conditions, and the rows' decision values."""
    sums = matmul(kernel, votes)
    slopes, free = signs - sums, _is_free(votes, c)
    most, least = _extremes(votes, slopes, *_bounds(signs, c))
    # With one class, one of the two is infinite.
    most, least = jnp.where(jnp.isinf(most), least, most), jnp.where(jnp.isinf(least), most, least)
    on_margin = jnp.where(free, slopes, 0).sum() / nonzero(free.sum(dtype=slopes.dtype))
    offset = jnp.where(free.any(), on_margin, (most + least) / 2)
    return offset, jnp.maximum(most - least, 0), sums + offset


def own_influence(kernel: Array, signs: Array, c: Array, votes: Array) -> Array:
    """About how much each row's decision value would fall if the row were left out of the fit.

    It is the row's vote times its *span*: its squared distance, in feature space, from the span of
    nearby rows on the margin (Vapnik and Chapelle, 2000).
    """
    # Copies of a row are left out together and count as one neighbour, as a weighted row does.
    copies = ((kernel > 1 - _JITTER) & (signs[:, None] == signs[None])).astype(kernel.dtype)
    votes, c = matmul(copies, votes), matmul(copies, c)
    on_margin = _is_free(votes, c) & ~jnp.tril(copies, -1).any(axis=1)
    others = on_margin[None] & (copies == 0)
    similarity, near = lax.top_k(jnp.where(others, kernel, 0), min(_NEIGHBOURS, len(votes)))
    # Where few rows lie on the margin, the other neighbours have similarity zero, and drop out.
    used = similarity > 0
    among = kernel[near[:, :, None], near[:, None]] * (used[:, :, None] & used[:, None])
    among += _JITTER * jnp.eye(near.shape[1], dtype=kernel.dtype)[None]
    projection = jnp.linalg.solve(among, similarity[:, :, None])[:, :, 0]
    return votes * jnp.clip(1 - (similarity * projection).sum(axis=1), 0, 1)


def _bounds(signs: Array, c: Array) -> tuple[Array, Array]:
    return jnp.minimum(c * signs, 0), jnp.maximum(c * signs, 0)


def _is_free(votes: Array, c: Array) -> Array:
    """Which votes are strictly between their bounds. Their rows lie on the margin."""
    # Rounding can leave a vote just short of its bound, with its row off the margin.
    rounding = 8 * epsilon(votes) * jnp.abs(votes).max()
    return (jnp.abs(votes) > rounding) & (jnp.abs(votes) < c - rounding)


def _extremes(votes: Array, slopes: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The steepest slope of a vote that can rise, and the least of one that can fall."""
    rising = jnp.where(votes < high, slopes, -jnp.inf)
    falling = jnp.where(votes > low, slopes, jnp.inf)
    return rising.max(), falling.min()


def _argmax(values: Array) -> Array:
    # Two plain reductions vectorise, where argmax does not.
    index = jnp.arange(len(values), dtype=values.dtype)
    return jnp.where(values == values.max(), index, 0).max().astype(jnp.int32)
