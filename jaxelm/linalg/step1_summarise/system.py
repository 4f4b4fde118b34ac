"""The end of step 1: the small system that a summary leaves, centred and scaled."""

from dataclasses import field, replace

import jax.numpy as jnp
from jax import Array

from jaxelm.core.trees import all_finite, record
from jaxelm.linalg.products import identity, matmul, nonzero, norm, sum_of_squares
from jaxelm.linalg.step1_summarise.summary import Summary


@record
class System(Summary):
    """A summary with its intercept eliminated, and each column divided by its length.

    It has no column of ones, and its `shift` is what centred each column, if anything did.

    Attributes:
        scale: what each column was divided by.
        size: each unit's length as the basis gave it, against which it was rounded.
        observations: the number of observations, which is the total weight if weights are repeats.
        intercept: whether an intercept was eliminated.
        finite: whether the matrix held only finite numbers.
    """

    scale: Array
    size: Array
    observations: Array
    intercept: bool = field(metadata={"static": True})
    finite: Array

    @property
    def total(self) -> Array:
        """The total weight."""
        return self.tally[0]

    @property
    def units(self) -> int:
        return len(self.size)

    @property
    def unit_scale(self) -> Array:
        """The part of `scale` that belongs to the matrix."""
        return self.scale[: self.units]

    @property
    def means(self) -> tuple[Array, Array]:
        """What centred the matrix, in its own columns, and the targets."""
        mean, of_targets = jnp.split(self.shift, [self.units])
        return mean if self.span is None else self.span.shift + self.in_columns(mean), of_targets

    def in_columns(self, values: Array) -> Array:
        """`values` in the matrix's own columns, which a wide problem's coordinates are not."""
        return values if self.span is None else matmul(self.span.directions, values)

    def combination(self, coef: Array) -> Array:
        """`[coef; −I]`, which turns the columns into residuals."""
        return jnp.concatenate([coef, -identity(coef.T)])

    def squared_residual(self, coef: Array) -> Array:
        """The weighted sum of squared errors of each output."""
        mix = self.combination(coef)
        tail = self.spread[:, None] * mix[len(mix) - len(self.spread) :]
        rest = (tail * matmul(self.gram, tail)).sum(axis=0)
        floor = self.roundoff * sum_of_squares(tail, axis=0)
        return sum_of_squares(matmul(self.rows, mix), axis=0) + jnp.maximum(rest, floor)


def prepare(summary: Summary, outputs: int, intercept: bool, repeats: bool = True) -> System:
    """The system for a fit with or without an intercept. Whole weights may count as `repeats`."""
    units, span = len(summary.shift) - outputs, summary.span
    # The first row of the summary belongs to the column of ones, and so holds the means.
    root_weight, first = summary.rows[0, 0], summary.rows[0, 1:]
    offset = -first / nonzero(root_weight) if intercept else summary.shift
    rows, perturbation = (
        m[:, 1:] + m[:, :1] * offset[None] for m in (summary.rows, summary.perturbation)
    )
    rows = rows.at[0].set(0) if intercept else rows
    leading = len(summary.shift) - len(summary.spread)
    spread = jnp.pad(summary.spread, (leading, 0))
    rest = jnp.hypot(norm(summary.rows[1:, 1:], axis=0), spread)
    size = jnp.hypot(rest, first + root_weight * summary.shift)[:units]
    # Measured before centring too, so that the rounding in a constant column stays small.
    scale = jnp.hypot(rest, jnp.maximum(jnp.abs(first), jnp.abs(rows[0])))
    if span is not None:
        scale, size = scale.at[:units].max(span.sizes[0]), span.sizes[1]
    scale, (weight, positive, fractional) = nonzero(scale), summary.tally
    observations = jnp.where(repeats & (fractional == 0), weight, positive)
    centred = replace(
        summary,
        shift=summary.shift - offset,
        rows=rows / scale[None],
        spread=summary.spread / scale[leading:],
        perturbation=perturbation / scale[None],
    )
    return System(
        **vars(centred),
        scale=scale,
        size=size / scale[:units],
        observations=observations,
        intercept=intercept,
        # NaN or infinity anywhere in a column reaches its length.
        finite=all_finite(jnp.concatenate([scale, size, summary.shift, summary.tally])),
    )
