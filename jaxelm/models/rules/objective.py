"""The objective of a rule, its curves, and Gaussian bumps for the exceptions.

It is a deviance, so that a fall in it can be read as a χ² statistic.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxelm.linalg.products import matmul, nonzero, sum_of_squares, thin_matmul
from jaxelm.models.rules.problem import FAR, IGNORED, Fit, Problem

# On an input that it uses, a bump is at most ten standard deviations wide.
LOG_WIDEST = float(np.log(10))
# A residual beyond this many standard deviations is an outlier, and counts linearly. Gaussian
# noise reaches it once in 16,000 rows.
OUTLIER = 4.0

# The limits below say what an exception is. They are round figures.
# It holds at most this share of the rows, counting those above half its height.
MOST_SHARE = 0.2
# It covers four rows, and one of them gets 85% of its height.
_LEAST_ROWS, _LEAST_TOP = 4.0, 0.85
# Near its top it has at least this share of the rows that it would have, were they spread evenly,
# less a little for chance. At a share of 0.15, exceptions in house prices were centred at sea.
_LEAST_FILLED, _CHANCE = 0.6, 0.15
# Two exceptions cancel if the cosine between their effects on the rows is below minus this.
_MOST_OPPOSED = 0.4


class Errors(NamedTuple):
    """Each row's deviance; and for each output, half its slope downhill and half its curvature."""

    deviance: Array
    score: Array
    curvature: Array


def free_columns(problem: Problem, fit: Fit) -> Array:
    """Which columns of the readout may move."""
    line = jnp.full(1 + len(problem.binary), ~problem.staged)
    return jnp.hstack([line, fit.variances.ravel() > 0, fit.active])


def penalties(problem: Problem, fit: Fit, noise: Array) -> Array:
    """The factor on the square of each number in the readout."""
    around = 1 + len(problem.binary), len(fit.centers)
    of_curves = jnp.pad(1 / nonzero(fit.variances.ravel()), around)
    return problem.alpha / noise[:, None] ** 2 + (problem.prior + of_curves)[None]


def constrain(problem: Problem, fit: Fit) -> Fit:
    """The nearest fit that is allowed. A centre stays among its input's values."""
    low, high = problem.bounds[:, None]
    ends = jnp.where(2 * fit.centers < low + high, low, high)
    centers = jnp.where(problem.binary[None], ends, _clip(fit.centers, low, high))
    # The expanded square in `responses` would lose a narrower bump to rounding.
    narrowest = jnp.log((jnp.abs(centers) + 0.1) / 300)
    return fit._replace(
        readout=jnp.where(free_columns(problem, fit)[None], fit.readout, problem.start),
        centers=jnp.where(fit.used, centers, FAR * ~fit.active[:, None]),
        log_widths=jnp.where(fit.used, _clip(fit.log_widths, narrowest, LOG_WIDEST), IGNORED),
    )


def responses(problem: Problem, centers: Array, log_widths: Array) -> Array:
    """The bumps' `(units, rows)` values, by one product."""
    precision = jnp.exp(-2 * log_widths)
    weighted = precision * centers
    factors = [-(weighted * centers).sum(axis=1, keepdims=True) / 2, weighted, -precision / 2]
    return jnp.exp(thin_matmul(jnp.hstack(factors), problem.powers))


def evaluate(problem: Problem, rule: Array, fit: Fit) -> tuple[Array, Array]:
    """The bumps' responses and the model's outputs, given the columns of the `rule`."""
    bumps = responses(problem, fit.centers, fit.log_widths)
    of_rule = thin_matmul(fit.readout[:, : len(rule)], rule)
    return bumps, of_rule + thin_matmul(fit.heights, bumps)


def errors(problem: Problem, outputs: Array, noise: Array) -> Errors:
    """Twice the cross-entropy; or the loss of Huber (1964), in units of the noise."""
    if problem.classify:
        logs = jax.nn.log_softmax(outputs, axis=0)
        chances = jnp.exp(logs)
        deviance = -2 * (problem.targets * logs).sum(axis=0)
        # Each logit is treated alone. The factor allows for the others, exactly so for two classes.
        curvature = chances * (1 - chances) / problem.independent_share
        return Errors(deviance, problem.targets - chances, curvature)
    precision = jnp.broadcast_to(1 / noise[:, None], outputs.shape)
    residuals = (problem.targets - outputs) * precision
    clipped = residuals.clip(-OUTLIER, OUTLIER)
    deviance = (clipped * (2 * residuals - clipped)).sum(axis=0)
    return Errors(deviance, clipped * precision, precision**2)


def objective(problem: Problem, rule: Array, fit: Fit, noise: Array) -> Array:
    """The deviance, the penalty and the `barrier`, for a fit within its constraints."""
    bumps, outputs = evaluate(problem, rule, fit)
    penalty = (penalties(problem, fit, noise) * fit.readout**2).sum()
    deviance = problem.total(errors(problem, outputs, noise).deviance)
    return deviance + penalty + barrier(problem, fit, bumps)


def barrier(problem: Problem, fit: Fit, bumps: Array) -> Array:
    """Zero for bumps that are exceptions, and a steep cost for any that is not.

    No fit gains more than about `count` in deviance, so 100 times that holds a limit to 1%.
    The other factors are softer, since a true bump on few rows may miss those limits by chance.
    """
    overlaps = problem.inner(bumps, bumps)
    covered = jnp.diag(overlaps)
    too_narrow = 100 * _beyond(1 - covered / _LEAST_ROWS)
    # A high power gives a smooth test of whether a row lies above half the height. The limit on
    # the share has a margin of 2%.
    peaks = bumps**16
    too_large = 100 * _beyond(problem.mean(peaks / (peaks + 0.495**16)) * 1.02 / MOST_SHARE - 1)
    # With no row near its top, a bump's flank is a ramp, and its height and centre mean nothing.
    even = covered * 8 ** (-fit.used.sum(axis=1, dtype=bumps.dtype) / 2)
    top = problem.total(peaks) / jnp.maximum(_LEAST_TOP**16, _LEAST_FILLED * even - _CHANCE)
    # The cost grows with the rows that a bump covers, and with the table's, since a flank can gain
    # on either. The factors are round figures.
    hollow = (8 + problem.count / 200 + covered) * _beyond(-jnp.log(top + 1e-15))
    products = overlaps * matmul(fit.heights.T, fit.heights)
    scale = lax.rsqrt(jnp.diag(products) + 1e-12)
    opposed = _beyond(-products * jnp.outer(scale, scale) - _MOST_OPPOSED).sum(axis=1)
    costs = too_narrow + ~problem.all_units * (problem.count * (too_large + opposed) + hollow)
    return (costs * fit.active).sum()


def estimate_noise(problem: Problem, fit: Fit, bumps: Array, outputs: Array) -> Array:
    """The root mean square of the residuals, themselves clipped: Huber's second proposal."""
    ones = jnp.ones_like(outputs[:, 0])
    if problem.classify:
        return ones
    squares = jnp.square(problem.targets - outputs)
    # Without noise, rounding must not pass for an exception.
    floor = jnp.square(1e-3 * matmul(fit.heights, bumps)) + 1e-11

    def clip(_: int, variance: Array) -> Array:
        return problem.mean(squares.clip(max=OUTLIER**2 * variance[:, None]) + floor)

    return jnp.sqrt(lax.fori_loop(0, 20, clip, jnp.inf * ones))


def grouped_variance(problem: Problem, score: Array, columns: Array) -> Array:
    """The variance of each column's weighted sum with noise of variance 1, dependent as `score` is.

    Dependence within groups raises it by at most its effect on the plain sum of the scores
    (Kish, 1965), and at most as if the noise were the same throughout each group.
    """
    together, squared = problem.by_group(score) ** 2, problem.weights**2
    # Few groups give a rough estimate, so it is raised by three of its standard errors.
    margin = 1 + 3 * jnp.sqrt(2 / (1 + together.any(axis=1).sum(dtype=score.dtype)))
    most = margin * together.sum() / nonzero(matmul(score**2, squared).sum())
    alone = matmul(columns**2, squared)
    return sum_of_squares(problem.by_group(columns), axis=0).clip(max=most * alone).clip(alone)


def dispersion(problem: Problem, score: Array, curvature: Array, columns: Array) -> Array:
    """How many times the variance of each column's score test exceeds what the deviance assumes.

    Weights and groups raise it. So does uneven noise, as the squares of the scores show (Rao and
    Scott, 1981), except in a classifier: a label's variance follows from its chance.
    """
    squares = sum_of_squares(score, axis=0)
    assumed = squares if problem.classify else curvature.sum(axis=0)
    seen, assumed, size = problem.inner(
        jnp.stack([squares, assumed, jnp.ones_like(squares)]), columns**2
    )
    return (
        grouped_variance(problem, score, columns) / nonzero(size) * seen / nonzero(assumed)
    ).clip(1)


def _beyond(excess: Array) -> Array:
    return jax.nn.relu(excess) ** 2


def _clip(values: Array, low: ArrayLike, high: ArrayLike) -> Array:
    # At a bound the whole gradient must pass, or nothing could leave it.
    return jnp.where(values < low, low, jnp.where(values > high, high, values))
