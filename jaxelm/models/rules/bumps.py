"""The objective of a linear rule plus Gaussian bumps.

Inputs and targets are standardised, and the rows lie along the last axis. The objective is a
deviance, so that a fall in it can be read as a χ² statistic.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxelm.basis.base import STATIC
from jaxelm.linalg.products import matmul, nonzero, thin_matmul
from jaxelm.runtime.stages import compiled

# The log-width on an input that a bump ignores: finite, yet too wide for rounding to notice.
IGNORED = 30.0
# A residual beyond this many standard deviations is an outlier, and counts linearly.
OUTLIER = 4.0
# A bump must cover some rows, and leave most of them to the rule.
LEAST_ROWS, MOST_SHARE = 4.0, 0.5
# Some row must lie about this far up it.
_LEAST_TOP = 0.75
LOG_WIDEST = float(np.log(10))
# Up to this many numbers in the rows, optimising the code takes longer than it saves.
_FEW_NUMBERS = 2**16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """The rows, and what is known before the search.

    Attributes:
        powers: `(1 + 2·inputs, rows)`: ones, the inputs and their squares.
        targets: `(outputs, rows)`.
        weights: `(rows,)`.
        sites: `(rows,)`; rows with the same inputs have the same number, below `rows`.
        count: of the sites that have weight.
        site_weight: their mean weight.
        bounds: `(2, inputs)`, each input's least and greatest value.
        binary: `(inputs,)`, whether it takes no other.
        first: `(outputs, 1 + inputs)`, the plain linear fit.
        staged: whether the rule stays that fit.
        alpha: `(outputs, 1 + inputs + units)`, the penalty on the readout, against squared errors.
        prior: `(1 + inputs + units,)`, another against the deviance.
        all_units: whether the bumps serve only to predict, and need not be exceptions.
        classify: whether the outputs are logits.
    """

    powers: Array
    targets: Array
    weights: Array
    sites: Array
    count: Array
    site_weight: Array
    bounds: Array
    binary: Array
    first: Array
    staged: Array
    alpha: Array
    prior: Array
    all_units: Array
    classify: bool = field(metadata=STATIC)

    @property
    def linear(self) -> Array:
        """Ones and the inputs."""
        return self.powers[: self.first.shape[1]]

    def by_site(self, values: Array) -> Array:
        """Sums over the rows at each site, which need not be independent."""
        return jax.ops.segment_sum(values, self.sites, len(values), mode="promise_in_bounds")


class Params(NamedTuple):
    """`(outputs, 1 + inputs + units)` coefficients, and `(units, inputs)` shapes."""

    readout: Array
    centers: Array
    log_widths: Array

    @property
    def heights(self) -> Array:
        """`(outputs, units)`."""
        return self.readout[:, -len(self.centers) :]


class Fit(NamedTuple):
    """Parameters, and `(units, inputs)` flags of what each bump uses. One that uses none is off."""

    params: Params
    used: Array


class Errors(NamedTuple):
    """Each row's deviance; and for each output, half its slope downhill and half its curvature."""

    deviance: Array
    score: Array
    curvature: Array


class Survey(NamedTuple):
    """A fit, with what it gives on the rows.

    Attributes:
        fit: within its constraints.
        bumps: `(units, rows)` responses.
        outputs: `(outputs, rows)`.
        noise: each output's standard deviation about the fit; 1 for a classifier.
        errors: at that noise.
        whiteners: for each output, the `inverse_factor` of half the Hessian in the readout.
    """

    fit: Fit
    bumps: Array
    outputs: Array
    noise: Array
    errors: Errors
    whiteners: Array


def stage(body: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function of a `Problem` that runs many times, as a cold stage if that is small."""
    quick, optimised = compiled(cold=True)(body), compiled()(body)

    @functools.wraps(body)
    def run(problem: Problem, *args: Any) -> Any:
        return (quick if problem.powers.size <= _FEW_NUMBERS else optimised)(problem, *args)

    return run


def free_columns(problem: Problem, used: Array) -> Array:
    """Which columns of the readout may move."""
    return jnp.append(jnp.full(problem.first.shape[1], ~problem.staged), used.any(axis=1))


def constrain(problem: Problem, params: Params, used: Array) -> Params:
    """The nearest parameters that are allowed. A centre stays among its input's values."""
    fixed = jnp.pad(problem.first, ((0, 0), (0, len(used))))
    low, high = problem.bounds[:1], problem.bounds[1:]
    ends = jnp.where(2 * params.centers < low + high, low, high)
    centers = jnp.where(problem.binary[None], ends, _clip(params.centers, low, high))
    # The expanded square would lose a narrower bump to rounding.
    narrowest = jnp.log((jnp.abs(centers) + 0.1) / 300)
    return Params(
        jnp.where(free_columns(problem, used)[None], params.readout, fixed),
        jnp.where(used, centers, 0),
        jnp.where(used, _clip(params.log_widths, narrowest, LOG_WIDEST), IGNORED),
    )


def responses(powers: Array, centers: Array, log_widths: Array) -> Array:
    """`(units, rows)`, by one product."""
    precision = jnp.exp(-2 * log_widths)
    weighted = precision * centers
    factors = [-(weighted * centers).sum(axis=1, keepdims=True) / 2, weighted, -precision / 2]
    return jnp.exp(thin_matmul(jnp.concatenate(factors, axis=1), powers))


def evaluate(problem: Problem, params: Params) -> tuple[Array, Array]:
    """The bumps' responses, and the model's outputs."""
    bumps = responses(problem.powers, params.centers, params.log_widths)
    rule = matmul(params.readout[:, : problem.first.shape[1]], problem.linear)
    return bumps, rule + matmul(params.heights, bumps)


def errors(problem: Problem, outputs: Array, noise: Array) -> Errors:
    """Twice the cross-entropy; or the loss of Huber (1964), in units of the noise."""
    if problem.classify:
        logs = jax.nn.log_softmax(outputs, axis=0)
        chances = jnp.exp(logs)
        deviance = -2 * (problem.targets * logs).sum(axis=0)
        return Errors(deviance, problem.targets - chances, chances * (1 - chances))
    residuals = (problem.targets - outputs) / noise[:, None]
    clipped = jnp.clip(residuals, -OUTLIER, OUTLIER)
    deviance = (clipped * (2 * residuals - clipped)).sum(axis=0)
    curvature = jnp.broadcast_to(noise[:, None] ** -2, outputs.shape)
    return Errors(deviance, clipped / noise[:, None], curvature)


def penalties(problem: Problem, noise: Array) -> Array:
    """The factor on the square of each number in the readout."""
    return problem.alpha / jnp.square(noise)[:, None] + problem.prior[None]


def objective(problem: Problem, params: Params, used: Array, noise: Array) -> Array:
    """The deviance, the penalty, and a barrier against bumps that are no exceptions."""
    params = constrain(problem, params, used)
    bumps, outputs = evaluate(problem, params)
    deviance = matmul(errors(problem, outputs, noise).deviance, problem.weights)
    mass, rows, top = (matmul(bumps**p, problem.weights) / problem.site_weight for p in (1, 2, 16))
    too_narrow = 100 * jax.nn.relu(1 - rows / LEAST_ROWS) ** 2
    too_wide = problem.count * jax.nn.relu(mass / (problem.count * MOST_SHARE) - 1) ** 2
    # With no row near its top, a bump's flank is a ramp, and its height and centre mean nothing.
    hollow = (8 + problem.count / 200) * jax.nn.relu(-jnp.log(top / _LEAST_TOP**16 + 1e-15)) ** 2
    barrier = problem.site_weight * (too_narrow + ~problem.all_units * (too_wide + hollow))
    penalty = (penalties(problem, noise) * jnp.square(params.readout)).sum()
    return deviance + penalty + jnp.where(used.any(axis=1), barrier, 0).sum()


def estimate_noise(problem: Problem, params: Params, bumps: Array, outputs: Array) -> Array:
    """The root mean square of the residuals, themselves clipped: Huber's second proposal."""
    if problem.classify:
        return jnp.ones_like(outputs[:, 0])
    shares = problem.weights / (problem.site_weight * problem.count)
    squares = jnp.square(problem.targets - outputs)
    # Without noise, rounding must not pass for an exception.
    floor = matmul(jnp.square(1e-3 * matmul(params.heights, bumps)), shares) + 1e-11

    def clip(_: int, variance: Array) -> Array:
        return matmul(jnp.minimum(squares, OUTLIER**2 * variance[:, None]), shares) + floor

    return jnp.sqrt(lax.fori_loop(0, 20, clip, jnp.full_like(floor, jnp.inf)))


def inverse_factor(gram: Array, free: Array) -> Array:
    """`W` such that `Wᵀ W` inverts the `free` part of a Gram matrix, whatever its rank."""
    scale = free * lax.rsqrt(nonzero(jnp.diag(gram)))
    shift = jnp.where(free, 16 * jnp.finfo(gram.dtype).eps * len(gram) ** 0.5, 1)
    balanced = gram * jnp.outer(scale, scale) + jnp.diag(shift)
    factor = lax.linalg.cholesky(balanced, symmetrize_input=False)
    return solve_triangular(factor, jnp.diag(scale), lower=True)


@stage
def survey(problem: Problem, fit: Fit) -> Survey:
    """What every step of the search needs to know of a fit."""
    params = constrain(problem, *fit)
    bumps, outputs = evaluate(problem, params)
    noise = estimate_noise(problem, params, bumps, outputs)
    found, design = errors(problem, outputs, noise), jnp.concatenate([problem.linear, bumps])

    def whiten(output: tuple[Array, Array]) -> Array:
        gram = matmul(design * (problem.weights * output[0])[None], design.T)
        return inverse_factor(gram + jnp.diag(output[1] + 1e-6), free_columns(problem, fit.used))

    whiteners = lax.map(whiten, (found.curvature, penalties(problem, noise)))
    return Survey(Fit(params, fit.used), bumps, outputs, noise, found, whiteners)


def mean_loss(problem: Problem, params: Params, used: Array, noise: Array) -> Array:
    """The objective as a mean squared error, or a mean cross-entropy."""
    terms = problem.site_weight * problem.count * (2 if problem.classify else len(noise))
    return objective(problem, params, used, noise) * jnp.square(noise).mean() / terms


def _clip(values: Array, low: Any, high: Any) -> Array:
    # At a bound the whole gradient must pass, or nothing could leave it.
    return jnp.where(values < low, low, jnp.where(values > high, high, values))
