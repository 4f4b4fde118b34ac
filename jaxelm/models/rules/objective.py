"""The objective of a rule, its curves, and Gaussian bumps for the exceptions.

Inputs and targets are standardised, and the rows lie along the last axis. The objective is a
deviance, so that a fall in it can be read as a χ² statistic. The readout has a coefficient for the
constant, each input, each column of the curves and each bump, in that order.
"""

from dataclasses import field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from jaxelm.basis.base import STATIC
from jaxelm.core.trees import record
from jaxelm.linalg.products import epsilon, matmul, nonzero, sum_of_squares, thin_matmul

# The log-width on an input that a bump ignores: finite, yet too wide for rounding to notice.
IGNORED = 30.0
# On an input that it uses, a bump is at most ten standard deviations wide.
LOG_WIDEST = float(np.log(10))
# A residual beyond this many standard deviations is an outlier, and counts linearly.
OUTLIER = 4.0
# An exception holds at most this share of the rows, counting those above half its height.
MOST_SHARE = 0.2
# Its flank, above a tenth of its height, covers at most half of the rows.
_MOST_FLANK = 0.5
# It covers four rows, and one of them gets 75% of its height. Near its top it has at least this
# share of the rows that it would have there, were its rows spread evenly.
_LEAST_ROWS, _LEAST_TOP, _LEAST_FILLED = 4.0, 0.75, 0.15
# Two exceptions cancel if the cosine between their effects on the rows is below minus this.
_MOST_OPPOSED = 0.4


@record
class Problem:
    """The rows, and what is known before the search.

    Attributes:
        powers: `(1 + 2·inputs, rows)`: ones, the inputs and their squares.
        targets: `(outputs, rows)`.
        weights: `(rows,)`; they sum to `count`.
        count: how many rows have weight, with copies of a row counted once.
        groups: `(rows,)` numbers below `rows`. Rows with the same number may be dependent.
        bounds: `(2, inputs)`, each input's least and greatest value.
        binary: `(inputs,)`, whether it takes no other.
        plain: `(outputs, 1 + inputs)`, the linear rule that the search starts from.
        staged: whether the rule stays at `plain`.
        alpha: `(outputs,)`, the penalty on the slopes, against squared errors.
        height_alpha: the same for the bumps' heights.
        prior: a penalty on both, against the deviance.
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
    plain: Array
    staged: Array
    alpha: Array
    height_alpha: Array
    prior: Array
    all_units: Array
    classify: bool = field(metadata=STATIC)

    @property
    def inputs(self) -> Array:
        """`(inputs, rows)`."""
        return self.powers[1 : 1 + len(self.binary)]

    def total(self, values: Array) -> Array:
        """The weighted sum over the rows."""
        return matmul(values, self.weights)

    def by_group(self, values: Array) -> Array:
        """The sums of `(…, rows)` values over each group, along the first axis."""
        return jax.ops.segment_sum(values.T, self.groups, len(self.groups))


class Params(NamedTuple):
    """`(outputs, columns)` coefficients, and the bumps' `(units, inputs)` shapes."""

    readout: Array
    centers: Array
    log_widths: Array

    @property
    def heights(self) -> Array:
        """`(outputs, units)`."""
        return self.readout[:, -len(self.centers) :]


class Fit(NamedTuple):
    """Parameters, with the choices that the search has made.

    Attributes:
        params: what `refine` moves.
        used: `(units, inputs)` flags of what each bump uses. One that uses none is off.
        steps: `(curves, STEPS)`, the places of each curve's steps.
        variances: `(curves, sigmoids)`, of the prior on each coefficient. Zero turns it off.
    """

    params: Params
    used: Array
    steps: Array
    variances: Array


class Errors(NamedTuple):
    """Each row's deviance; and for each output, half its slope downhill and half its curvature."""

    deviance: Array
    score: Array
    curvature: Array


def free_columns(problem: Problem, fit: Fit) -> Array:
    """Which columns of the readout may move."""
    rule = jnp.full(problem.plain.shape[1], ~problem.staged)
    return jnp.concatenate([rule, fit.variances.ravel() > 0, fit.used.any(axis=1)])


def penalties(problem: Problem, fit: Fit, noise: Array) -> Array:
    """The factor on the square of each number in the readout."""

    def of_output(alpha: Array, height_alpha: Array) -> Array:
        slopes = jnp.full(len(problem.binary), alpha + problem.prior)
        heights = jnp.full(len(fit.used), height_alpha + problem.prior)
        return jnp.hstack([0, slopes, 1 / nonzero(fit.variances.ravel()), heights])

    return jax.vmap(of_output)(problem.alpha / noise**2, problem.height_alpha / noise**2)


def constrain(problem: Problem, fit: Fit) -> Fit:
    """The nearest parameters that are allowed. A centre stays among its input's values."""
    readout, centers, log_widths = fit.params
    fixed = jnp.pad(problem.plain, ((0, 0), (0, fit.variances.size + len(centers))))
    low, high = problem.bounds[:1], problem.bounds[1:]
    ends = jnp.where(2 * centers < low + high, low, high)
    centers = jnp.where(problem.binary[None], ends, _clip(centers, low, high))
    # The expanded square would lose a narrower bump to rounding.
    narrowest = jnp.log((jnp.abs(centers) + 0.1) / 300)
    params = Params(
        jnp.where(free_columns(problem, fit)[None], readout, fixed),
        jnp.where(fit.used, centers, 0),
        jnp.where(fit.used, _clip(log_widths, narrowest, LOG_WIDEST), IGNORED),
    )
    return fit._replace(params=params)


def responses(powers: Array, centers: Array, log_widths: Array) -> Array:
    """The bumps' `(units, rows)` values, by one product."""
    precision = jnp.exp(-2 * log_widths)
    weighted = precision * centers
    factors = [-(weighted * centers).sum(axis=1, keepdims=True) / 2, weighted, -precision / 2]
    return jnp.exp(thin_matmul(jnp.concatenate(factors, axis=1), powers))


def evaluate(problem: Problem, rule: Array, params: Params) -> tuple[Array, Array]:
    """The bumps' responses and the model's outputs, given the columns of the `rule`."""
    bumps = responses(problem.powers, *params[1:])
    return bumps, matmul(params.readout[:, : len(rule)], rule) + matmul(params.heights, bumps)


def errors(problem: Problem, outputs: Array, noise: Array) -> Errors:
    """Twice the cross-entropy; or the loss of Huber (1964), in units of the noise."""
    if problem.classify:
        logs = jax.nn.log_softmax(outputs, axis=0)
        chances = jnp.exp(logs)
        deviance = -2 * (problem.targets * logs).sum(axis=0)
        # Each logit is treated alone. The factor allows for the others, exactly so for two classes.
        curvature = chances * (1 - chances) / independent_share(problem)
        return Errors(deviance, problem.targets - chances, curvature)
    residuals = (problem.targets - outputs) / noise[:, None]
    clipped = jnp.clip(residuals, -OUTLIER, OUTLIER)
    deviance = (clipped * (2 * residuals - clipped)).sum(axis=0)
    curvature = jnp.broadcast_to(noise[:, None] ** -2, outputs.shape)
    return Errors(deviance, clipped / noise[:, None], curvature)


def independent_share(problem: Problem) -> float:
    """The share of the outputs that are independent: logits matter only up to their mean."""
    return 1 - problem.classify / max(len(problem.targets), 2)


def objective(problem: Problem, rule: Array, fit: Fit, noise: Array) -> Array:
    """The deviance, the penalty and the `barrier`."""
    fit = constrain(problem, fit)
    bumps, outputs = evaluate(problem, rule, fit.params)
    penalty = (penalties(problem, fit, noise) * fit.params.readout**2).sum()
    deviance = problem.total(errors(problem, outputs, noise).deviance)
    return deviance + penalty + barrier(problem, fit, bumps)


def barrier(problem: Problem, fit: Fit, bumps: Array) -> Array:
    """Zero for bumps that are exceptions, and a steep cost for any that is not.

    No fit gains more than about `count` in deviance, so 100 times that holds a limit to 1%.
    The other factors are softer, since a true bump on few rows may miss those limits by chance.
    """
    overlaps = matmul(bumps * problem.weights[None], bumps.T)
    covered = jnp.diag(overlaps)
    too_narrow = 100 * jax.nn.relu(1 - covered / _LEAST_ROWS) ** 2
    # A high power gives a smooth test of whether a row lies above some height. The limit on the
    # share has a margin of 2%.
    fourth = bumps**4
    peaks = fourth**4
    held = problem.total(peaks / (peaks + 0.495**16)) * 1.02 / MOST_SHARE
    flank = problem.total(fourth / (fourth + 0.1**4)) / _MOST_FLANK
    size = jnp.maximum(held, flank) / problem.count
    # With no row near its top, a bump's flank is a ramp, and its height and centre mean nothing.
    even = covered * 8 ** (-fit.used.sum(axis=1, dtype=covered.dtype) / 2)
    top = problem.total(peaks) / jnp.maximum(_LEAST_TOP**16, _LEAST_FILLED * even)
    hollow = (8 + problem.count / 200 + covered) * jax.nn.relu(-jnp.log(top + 1e-15)) ** 2
    products = overlaps * matmul(fit.params.heights.T, fit.params.heights)
    scale = lax.rsqrt(jnp.diag(products) + 1e-12)
    opposed = jax.nn.relu(-products * jnp.outer(scale, scale) - _MOST_OPPOSED) ** 2
    not_local = problem.count * (100 * jax.nn.relu(size - 1) ** 2 + opposed.sum(axis=1))
    costs = too_narrow + ~problem.all_units * (not_local + hollow)
    return jnp.where(fit.used.any(axis=1), costs, 0).sum()


def estimate_noise(problem: Problem, params: Params, bumps: Array, outputs: Array) -> Array:
    """The root mean square of the residuals, themselves clipped: Huber's second proposal."""
    if problem.classify:
        return jnp.ones_like(outputs[:, 0])
    squares = jnp.square(problem.targets - outputs)
    # Without noise, rounding must not pass for an exception.
    floor = jnp.square(1e-3 * matmul(params.heights, bumps)) + 1e-11

    def clip(_: int, variance: Array) -> Array:
        clipped = jnp.minimum(squares, OUTLIER**2 * variance[:, None])
        return problem.total(clipped + floor) / problem.count

    return jnp.sqrt(lax.fori_loop(0, 20, clip, jnp.full_like(floor[:, 0], jnp.inf)))


def design_effect(problem: Problem, score: Array, columns: Array) -> Array:
    """How much dependence within groups can raise the variance of a sum of `columns · score`.

    It is at most the effect on the plain sum of the scores (Kish, 1965), and at most the number
    of rows that each of the `columns` covers in a group.
    """
    score, columns = score * problem.weights[None], columns * problem.weights[None]
    together = jnp.square(problem.by_group(score))
    # Few groups give a rough estimate, so it is raised by three of its standard errors.
    margin = 1 + 3 * jnp.sqrt(2 / (1 + together.any(axis=1).sum(dtype=score.dtype)))
    most = margin * together.sum() / nonzero(sum_of_squares(score))
    covered = jnp.square(problem.by_group(columns)).sum(0) / nonzero(jnp.square(columns).sum(1))
    return jnp.maximum(jnp.minimum(covered, most), 1)


def dispersion(problem: Problem, squares: Array, curvatures: Array, dependence: Array) -> Array:
    """How many times the variance of a sum of scores exceeds what the deviance assumes.

    Uneven noise, correlated outputs and weights raise it, as the `squares` of the scores show
    (Rao and Scott, 1981). A label's variance follows from its chance, which leaves the weights.
    """
    assumed = problem.total(squares if problem.classify else curvatures)
    return jnp.maximum(dependence * matmul(squares, problem.weights**2) / nonzero(assumed), 1)


def inverse_factor(gram: Array, free: Array) -> Array:
    """`W` such that `Wᵀ W` inverts the `free` part of a Gram matrix, whatever its rank."""
    scale = free * lax.rsqrt(nonzero(jnp.diag(gram)))
    shift = jnp.where(free, 16 * epsilon(gram) * len(gram) ** 0.5, 1)
    balanced = gram * jnp.outer(scale, scale) + jnp.diag(shift)
    factor = lax.linalg.cholesky(balanced, symmetrize_input=False)
    return solve_triangular(factor, jnp.diag(scale), lower=True)


def _clip(values: Array, low: ArrayLike, high: ArrayLike) -> Array:
    # At a bound the whole gradient must pass, or nothing could leave it.
    return jnp.where(values < low, low, jnp.where(values > high, high, values))
