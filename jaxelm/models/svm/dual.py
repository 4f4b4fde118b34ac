"""The soft-margin dual: maximise `sᵀv − vᵀKv / 2` with `Σ v = 0` and `0 ≤ s·v ≤ c`.

`s` holds each row's label as ±1, and `K` is a kernel matrix with ones on its diagonal. `v` holds
the signed dual coefficients, called *votes* here. The *slopes* are the gradient, `s − K v`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.linalg.products import epsilon, matmul, nonzero
from jaxelm.linalg.saddle import solve_saddle
from jaxelm.runtime.stages import compiled, repeat

# The slopes are updated step by step, so they drift. The solver must therefore converge this many
# times, each from slopes that are computed afresh. It is a round figure, not tuned.
_ROUNDS = 3
# One compiled call takes about this many steps times rows, a fraction of a second's work, so that
# Ctrl-C is soon heard.
_WORK_PER_CALL = 2**26
# A row's span is measured against this many of the support vectors on the margin. On five problems
# of 300 rows, over a grid of gamma and c, 32 gave nearly the test log loss of using them all.
_NEIGHBOURS = 32
# This is added to their kernel matrix, which is singular in float32 if they lie close together.
# Rows whose kernel value is this close to 1 count as copies. It is about 100 float32 roundings.
_JITTER = 1e-5


class Dual(NamedTuple):
    """The problem, and when to stop: at a gap within `tolerance`, or after so many `steps`."""

    kernel: Array
    signs: Array
    c: Array
    tolerance: Array
    steps: Array

    def movable_slopes(self, votes: Array, slopes: Array) -> tuple[Array, Array]:
        """The slopes of the votes that can rise, else −∞, and of those that can fall, else ∞."""
        low, high = self.bounds
        return jnp.where(votes < high, slopes, -jnp.inf), jnp.where(votes > low, slopes, jnp.inf)

    @property
    def bounds(self) -> tuple[Array, Array]:
        """The least and the greatest vote of each row."""
        limits = self.c * self.signs
        return limits.clip(max=0), limits.clip(min=0)


@jax.custom_jvp
def solve_dual(dual: Dual) -> tuple[Array, Array]:
    """The votes, and how many steps they took.

    This is sequential minimal optimisation with the second-order choice of pairs of Fan, Chen
    and Lin (2005): each step moves vote from one row to another.
    """
    # The state between two compiled calls: the votes, the steps taken, and the rounds left.
    start: Any = np.zeros(dual.c.shape, dual.c.dtype), np.int32(0), np.int32(_ROUNDS)
    end = repeat(lambda state: _take_steps(dual, *state), start, lambda state: state[2] > 0, 2**30)
    return end[:2]


@compiled()
def _take_steps(dual: Dual, votes: Array, taken: Array, rounds_left: Array) -> Any:
    """Steps from exact slopes, until they converge or this call's share of the work is done."""
    kernel, signs, _, tolerance, steps = dual
    low, high = dual.bounds
    end = taken + jnp.minimum(steps - taken, _WORK_PER_CALL // len(votes))

    def not_converged(state: Any) -> Array:
        votes, slopes, taken = state
        rising, falling = dual.movable_slopes(votes, slopes)
        return (rising.max() - falling.min() > tolerance) & (taken < end)

    def step(state: Any) -> Any:
        votes, slopes, taken = state
        # Row `i` has the steepest slope among votes that can rise. Row `j` is the partner with
        # which the objective gains most.
        rising, falling = dual.movable_slopes(votes, slopes)
        i = _argmax(rising)
        drops, curvatures = (slopes[i] - falling).clip(0), (2 - 2 * kernel[i]).clip(epsilon(kernel))
        j = _argmax(drops**2 / curvatures)
        room = jnp.minimum(high[i] - votes[i], votes[j] - low[j])
        move = jnp.minimum(drops[j] / curvatures[j], room)
        votes = votes.at[i].add(move).at[j].add(-move)
        return votes, slopes - move * (kernel[i] - kernel[j]), taken + 1

    votes, _, taken = lax.while_loop(
        not_converged, step, (votes, signs - matmul(kernel, votes), taken)
    )
    round_ended = (taken < end) | (taken >= steps)
    return votes, taken, rounds_left - round_ended


@solve_dual.defjvp
def _solve_dual_jvp(primals: tuple[Dual], tangents: tuple[Dual]) -> tuple[Any, Any]:
    """Votes at a bound move with it; the others keep their rows on the margin."""
    (dual,), (moving,) = primals, tangents
    votes, taken = solve_dual(dual)
    free, ones = _is_free(votes, dual.c), jnp.ones_like(votes)
    bound = jnp.where(free, 0, votes / nonzero(dual.c)) * moving.c
    moved = matmul(moving.kernel, votes) + matmul(dual.kernel, bound)
    right = -moved[:, None], -bound.sum().reshape(1, 1)
    change, _ = solve_saddle(dual.kernel, 0 * ones, ones[:, None], free, right)[0]
    return (votes, taken), (bound + change[:, 0], jnp.zeros_like(taken, jax.dtypes.float0))


def margin_offset(dual: Dual, votes: Array) -> tuple[Array, ...]:
    """The intercept, the violation of the optimality conditions, and the rows' decision values."""
    sums = matmul(dual.kernel, votes)
    slopes, free = dual.signs - sums, _is_free(votes, dual.c)
    rising, falling = dual.movable_slopes(votes, slopes)
    # The intercept is the mean slope on the margin. If no row is on it, any value between these
    # two ends will do. With one class, one end is infinite.
    ends = jnp.stack([rising.max(), falling.min()])
    counted = jnp.append(free, jnp.isfinite(ends) & ~free.any())
    offset = jnp.append(slopes, ends).mean(where=counted)
    return offset, (ends[0] - ends[1]).clip(0), sums + offset


def own_influence(dual: Dual, votes: Array) -> Array:
    """About how much each row's decision value would fall if the row were left out of the fit.

    It is the row's vote times its *span*: its squared distance, in feature space, from the span of
    nearby rows on the margin (Vapnik and Chapelle, 2000).
    """
    kernel, signs, c, *_ = dual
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


def _is_free(votes: Array, c: Array) -> Array:
    """Which votes are strictly between their bounds. Their rows lie on the margin."""
    # Rounding can leave a vote just short of its bound, with its row off the margin.
    rounding = 8 * epsilon(votes) * jnp.abs(votes).max()
    return (jnp.abs(votes) > rounding) & (jnp.abs(votes) < c - rounding)


def _argmax(values: Array) -> Array:
    # Two plain reductions vectorise, where argmax does not.
    index = jnp.arange(len(values), dtype=values.dtype)
    return jnp.where(values == values.max(), index, 0).max().astype(jnp.int32)
