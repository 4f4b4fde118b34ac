"""From the caller's rows to the standardised problem, and the prices that the search must meet."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.basis.affine import Linear
from jaxelm.basis.curves import STEPS
from jaxelm.core.data import Data, Inputs
from jaxelm.core.trees import cast, float_type
from jaxelm.geometry.repeats import first_equal
from jaxelm.geometry.scaling import Scaler, fit_scaler
from jaxelm.model import Model
from jaxelm.models.rules.candidates import Grid, make_grid
from jaxelm.models.rules.curves import lay_out
from jaxelm.models.rules.problem import IGNORED, Fit, Problem
from jaxelm.runtime.stages import compiled
from jaxelm.training.objective import shared_rows

# Without a given penalty, a standardised coefficient has a Gaussian prior of this precision. It is
# a round figure, which matters only where the rows leave a coefficient open.
PRIOR = 0.1


class Request(NamedTuple):
    """The checked arguments of `fit_rule`.

    Attributes:
        line: the basis of the slopes.
        data: the padded rows.
        groups: a number for each of them, or `None`.
        levels: `(inputs,)`, which stand for a level of a category.
        alpha: the caller's penalty, or `None`.
        slope_alpha: the penalty that the slopes need: the caller's, the plain fit's, or zero.
        frozen: the plain fit in staged mode, or `None`.
        status: that of the plain fit, if there was one.
    """

    line: Linear
    data: Data
    groups: Any
    levels: Any
    alpha: Any
    slope_alpha: Any
    frozen: Model | None
    status: Any


@compiled("units", cold=True)
def prepare(
    request: Request, units: int, curves: Array, all_units: Array
) -> tuple[Problem, Scaler, Grid, Fit]:
    """The problem, the scaler of its targets, the candidates' grid and the fit to start from."""
    data, frozen, given = request.data, request.frozen, request.alpha is not None
    dtype, classify = float_type(data.numbers), data.classes is not None
    (x, targets, shares), total = shared_rows(data, dtype)
    scaler = fit_scaler(Inputs(targets), shares, not classify)
    z, targets = cast(request.line.scaler, dtype)(x).T, scaler(Inputs(targets)).T
    (inputs, rows), outputs = z.shape, len(targets)
    held = lax.stop_gradient((z, targets, shares))
    copies, (layout, knots) = _number_copies(*held[:2]), lay_out(*held)
    count = (jax.ops.segment_sum(shares, copies, rows) > 0).sum(dtype=dtype)
    bounds = jnp.stack([z.min(axis=1), z.max(axis=1)])
    binary = (z[None] == bounds[..., None]).any(axis=0).all(axis=1)

    def by_column(of_slopes: float, of_heights: float) -> Any:
        sizes = 1, inputs, knots.size, units
        return np.array([0, of_slopes, 0, of_heights], dtype).repeat(sizes)

    prior = PRIOR * by_column(not given, not given)
    start = jnp.zeros((outputs, len(prior)), dtype)
    if frozen:
        constant = scaler(Inputs(frozen.intercept.reshape(1, -1)))
        line = jnp.vstack([constant, frozen.coef.reshape(inputs, -1) / scaler.scale[None]])
        start = start.at[:, : 1 + inputs].set(line.T)
    # A deviance is twice the cross-entropy.
    alpha = jnp.full(outputs, request.slope_alpha * count / total * (1 + classify), dtype)
    # Pure noise meets these prices in a few tables of a hundred, as planted tables showed.
    choice = 2 * float(np.log(inputs))
    term_prices = choice + np.array([[4] + STEPS * [14]], dtype)
    problem = Problem(
        powers=jnp.vstack([jnp.ones_like(shares), z, z * z]),
        targets=targets,
        weights=shares * count,
        count=count,
        groups=copies if request.groups is None else request.groups,
        bounds=bounds,
        binary=binary,
        layout=layout,
        start=start,
        staged=bool(frozen),
        alpha=jnp.outer(alpha, by_column(1, given)),
        prior=prior,
        bump_price=jnp.log(count) + 2 * (outputs - classify) + 2,
        input_price=dtype.type(choice + 8),
        term_prices=jnp.where(curves & ~binary[layout.inputs, None], term_prices, jnp.inf),
        all_units=all_units,
        classify=classify,
    )
    unused = jnp.full((units, inputs), IGNORED, dtype)
    first = Fit(start, unused, unused, knots, 0 * knots)
    return problem, scaler, make_grid(held[0], held[2]), first


def _number_copies(z: Array, targets: Array) -> Array:
    """A number for each row, which its copies share.

    If rows with equal inputs can differ in their targets, equal rows are chance, and not copies.
    A few that differ are taken for stray edits.
    """
    original = first_equal(z.T)
    differ, own = (targets[:, original] != targets).any(axis=0), np.arange(len(original))
    return jnp.where(differ | (differ.sum() > 2 + len(own) // 5000), own, original)
