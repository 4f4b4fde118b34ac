"""What the search works on: the standardised rows, and the choices that make up a fit.

The rows lie along the last axis. The *readout* has a coefficient for the constant, each input,
each column of the curves and each bump, in that order.
"""

from dataclasses import field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.basis.base import STATIC
from jaxelm.core.trees import record
from jaxelm.linalg.products import matmul

# The log-width on an input that a bump ignores: finite, yet too wide for rounding to notice.
IGNORED = 30.0
# A unit that is not in use has its centre this far away. It is then zero on every row, though it
# ignores every input, and has no gradient by which an optimiser could revive it.
FAR = 1e15


class Layout(NamedTuple):
    """What is settled about the curves before the search.

    Attributes:
        inputs: `(curves,)`, which inputs may get one.
        order: `(curves, rows)`, the rows sorted along each.
        sharpness: `(curves, sigmoids)`.
        rotation: `(curves, BENDS, BENDS)`. It makes the bends orthogonal on the rows.
    """

    inputs: Array
    order: Array
    sharpness: Array
    rotation: Array


@record
class Problem:
    """The rows, and what is known before the search. A price is a deviance that must be gained.

    Attributes:
        powers: `(1 + 2·inputs, rows)`: ones, the inputs and their squares.
        targets: `(outputs, rows)`.
        weights: `(rows,)`; they sum to `count`.
        count: how many rows have weight, with copies of a row counted once.
        groups: `(rows,)` numbers below `rows`. Rows with the same number may be dependent.
        bounds: `(2, inputs)`, each input's least and greatest value.
        binary: `(inputs,)`, whether it takes no other.
        layout: of the curves.
        start: `(outputs, columns)`, the first readout. Only a staged rule is not zero in it.
        staged: whether the slopes and the constant stay as they are in `start`.
        alpha: `(outputs, columns)`, the penalty on the readout, against squared errors.
        prior: `(columns,)`, another, against the deviance.
        bump_price: for each bump.
        input_price: for each input that a bump uses.
        term_prices: `(curves, 1 + STEPS)`, for the bends of a curve and for each of its steps.
        all_units: whether the bumps serve only to predict, and need not be exceptions.
        classify: whether the outputs are logits.
    """

    powers: Array
    targets: Array
    weights: Array
    count: Array
    groups: Array
    bounds: Array
    binary: Array
    layout: Layout
    start: Array
    staged: Any
    alpha: Array
    prior: Array
    bump_price: Array
    input_price: Array
    term_prices: Array
    all_units: Array
    classify: bool = field(metadata=STATIC)

    @property
    def inputs(self) -> Array:
        """`(inputs, rows)`."""
        return self.powers[1 : 1 + len(self.binary)]

    @property
    def independent_share(self) -> float:
        """The share of the outputs that are independent: logits matter only up to their mean."""
        return 1 - self.classify / max(len(self.targets), 2)

    def total(self, values: Array) -> Array:
        """The weighted sum over the rows."""
        return matmul(values, self.weights)

    def mean(self, values: Array) -> Array:
        """The weighted mean over the rows."""
        return self.total(values) / self.count

    def inner(self, left: Array, right: Array) -> Array:
        """The weighted inner products of `(…, m, rows)` and `(…, n, rows)` values."""
        return matmul(left * jnp.broadcast_to(self.weights, left.shape), right.mT)

    def by_group(self, values: Array) -> Array:
        """The weighted sums of `(n, rows)` values over each group, as `(groups, n)`."""
        return jax.ops.segment_sum(values.T * self.weights[:, None], self.groups, len(self.groups))


class Fit(NamedTuple):
    """The parameters of a rule and its bumps.

    Attributes:
        readout: `(outputs, columns)`.
        centers: `(units, inputs)`.
        log_widths: the same. It is `IGNORED` on each input that a bump does not use.
        knots: `(curves, sigmoids)`, the sigmoids' centres. Only those of the steps move.
        variances: `(curves, sigmoids)`, of the prior on each coefficient. Zero turns it off.
    """

    readout: Array
    centers: Array
    log_widths: Array
    knots: Array
    variances: Array

    @property
    def used(self) -> Array:
        """`(units, inputs)`, which inputs each bump uses."""
        return self.log_widths < IGNORED

    @property
    def active(self) -> Array:
        """`(units,)`, which are in use."""
        return self.used.any(axis=1)

    @property
    def heights(self) -> Array:
        """`(outputs, units)`, the bumps' part of the readout."""
        return self.readout[:, -len(self.centers) :]

    def of_curves(self, columns: Array) -> Array:
        """The curves' part of `(columns, n)` values, as `(curves, sigmoids, n)`."""
        own = columns[1 + self.centers.shape[1] :][: self.variances.size]
        return own.reshape(*self.variances.shape, -1)
