"""The small system that a summary leaves, and its factorisation with a penalty."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxelm.linalg.products import matmul, nonzero, norm
from jaxelm.linalg.summary import Span, Summary, triangulate


class System(NamedTuple):
    """A summary with its intercept eliminated, and each column divided by its length.

    Attributes:
        rows, gram, spread, blur, noise, folds: as in `Summary`, over units and then outputs.
        mean: what centred each column; zero without an intercept.
        scale: what each column was divided by.
        size: each unit's length as the basis gave it, against which it was rounded.
        observations: the number of observations.
        spare: the same, less one for an intercept.
    """

    rows: Array
    gram: Array
    spread: Array
    blur: Array
    noise: Array
    folds: Array | int
    mean: Array
    scale: Array
    size: Array
    observations: Array
    spare: Array

    @property
    def units(self) -> int:
        return len(self.size)

    def combination(self, coef: Array) -> Array:
        """`[coef; −I]`, which turns the columns into residuals."""
        return jnp.concatenate([coef, -jnp.eye(coef.shape[1], dtype=coef.dtype)])

    def squared_residual(self, coef: Array) -> Array:
        """The weighted sum of squared errors of each output."""
        mix = self.combination(coef)
        tail = self.spread[:, None] * mix[len(mix) - len(self.spread) :]
        rest = (tail * matmul(self.gram, tail)).sum(axis=0)
        floor = self.noise * jnp.square(tail).sum(axis=0)
        return jnp.square(matmul(self.rows, mix)).sum(axis=0) + jnp.maximum(rest, floor)


def prepare(summary: Summary, units: int, intercept: bool, span: Span | None = None) -> System:
    """The system for a fit with or without an intercept."""
    total, first = summary.rows[0, 0], summary.rows[0, 1:]
    offset = -first / nonzero(total) if intercept else summary.shift
    rows, blur = (m[:, 1:] + m[:, :1] * offset[None] for m in (summary.rows, summary.blur))
    rows = rows.at[0].set(0) if intercept else rows
    spread = jnp.pad(summary.spread, (len(summary.rows) - 1, 0))
    rest = jnp.hypot(norm(summary.rows[1:, 1:], axis=0), spread)
    size = jnp.hypot(rest, first + total * summary.shift)[:units]
    # Measured before centring too, so that the rounding in a constant column stays small.
    scale = jnp.hypot(rest, jnp.maximum(jnp.abs(first), jnp.abs(rows[0])))
    if span is not None:
        scale, size = scale.at[:units].max(span.sizes[0]), span.sizes[1]
    scale = nonzero(scale)
    return System(
        rows=rows / scale[None],
        gram=summary.gram,
        spread=summary.spread / scale[len(summary.rows) - 1 :],
        blur=blur / scale[None],
        noise=summary.noise,
        folds=summary.folds,
        mean=summary.shift - offset,
        scale=scale,
        size=size / scale[:units],
        observations=summary.observations,
        spare=summary.observations - intercept,
    )


class Factor(NamedTuple):
    """The penalised system as `triangle @ coef = targets`.

    `spread` is the length against which each column's Gram entries were rounded, or zero.
    """

    triangle: Array
    targets: Array
    spread: Array

    def solve(self, values: Array) -> Array:
        return solve_triangular(self.triangle, values)

    def solve_transposed(self, values: Array) -> Array:
        return solve_triangular(self.triangle, values, trans="T")


def factorise(system: System, roots: Array) -> Factor:
    """Factors the system with the penalty `‖roots · coef‖²`.

    Orthogonal steps take the columns that the summary has rows for, and Cholesky the others.
    The penalty's rows stand first, which keeps a huge penalty from swamping the data.
    """
    units, width = system.units, len(system.scale)
    leading = min(width - len(system.spread), units)
    penalty = roots[:leading, None] * jnp.eye(leading, width, dtype=roots.dtype)
    if leading == units:
        top = triangulate(penalty, system.rows)[:units]
        return Factor(top[:, :units], top[:, units:], jnp.zeros(width, roots.dtype))

    stacked = jnp.concatenate([penalty, system.rows])
    q, corner = jnp.linalg.qr(stacked[:, :leading], mode="complete")
    coupling, left = jnp.split(matmul(q.T, stacked[:, leading:]), [leading])
    gram = system.spread[:, None] * system.gram * system.spread[None] + matmul(left.T, left)
    others = units - leading
    lower = lax.linalg.cholesky(
        gram[:others, :others] + jnp.diag(roots[leading:] ** 2), symmetrize_input=False
    )
    targets = solve_triangular(lower, gram[:others, others:], lower=True)
    top = jnp.concatenate([corner[:leading], coupling[:, :others]], axis=1)
    return Factor(
        jnp.concatenate([top, jnp.pad(lower.T, ((0, 0), (leading, 0)))]),
        jnp.concatenate([coupling[:, others:], targets]),
        jnp.pad(jnp.sqrt(system.spread**2 + jnp.square(left).sum(axis=0)), (leading, 0)),
    )
