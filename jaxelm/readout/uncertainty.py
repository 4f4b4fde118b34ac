"""The readout as Bayesian linear regression, and its predictive standard deviation."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.basis.base import Basis, check_basis, count_units, evaluate
from jaxelm.core import checks
from jaxelm.core.chunks import chunk_rows, map_chunks
from jaxelm.core.data import Data, Inputs, as_data, as_inputs
from jaxelm.core.stages import compiled
from jaxelm.core.status import Status, combine, first_failure
from jaxelm.core.transforms import all_finite, cast, float_type, nan_unless
from jaxelm.linalg.derivative import differentiable
from jaxelm.linalg.products import nonzero, norm
from jaxelm.linalg.solution import Inverse, Penalty, Solution, solve_summary
from jaxelm.linalg.spectrum import summary_and_span
from jaxelm.linalg.tangents import no_derivative
from jaxelm.model import Model, check_model
from jaxelm.readout.fitting import as_model, as_problem
from jaxelm.readout.least_squares import FitInfo, check_memory, check_penalty, solve_each


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Posterior:
    """A closed-form model, with what `predict_std` needs of its training rows.

    Attributes:
        model: the posterior mean, which is `fit`'s model.
        noise: the standard deviation of a target of weight one, for each output.
        alpha: the penalty. The prior gives each coefficient the variance `noise² / alpha`.
        mean: the mean of the features; zero without an intercept.
        level: the standard deviation of the fit at that mean, in units of `noise`.
        inverse: the factors of the coefficients' covariance.
    """

    model: Model
    noise: Array
    alpha: Array
    mean: Array
    level: Array
    inverse: Inverse


def fit_posterior(
    basis: Basis,
    x: Any,
    y: Any,
    *,
    alpha: Any = None,
    noise: Any = None,
    weights: Any = None,
    intercept: bool = True,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Posterior, FitInfo]:
    """`fit`, read as Bayesian linear regression with a flat prior on the intercept.

    For a model that is already fitted, pass `model.basis` and `alpha=info.alpha`.

    Args:
        alpha: one penalty for all outputs; `None` chooses it as `fit` does.
        noise: the targets' standard deviation about the truth, one number or one per output.
            `None` estimates it from the squared errors per degree of freedom left over; if the
            model interpolates and leaves none, the fit is flagged.
        weights: `(rows,)`. A row's noise has the variance `noise² / weight`.
            The other arguments are as in `fit`.
    """
    data = as_data(x, y, weights)
    units = count_units(check_basis(basis), data.x)
    penalty = check_penalty(alpha, None, units, ())
    dtype = float_type(basis, data.numbers)
    check_memory(len(data.y), units, data.output_shape, dtype, penalty, max_bytes)
    noise = None if noise is None else checks.non_negative("noise", noise)
    if noise is not None and noise.shape not in ((), data.output_shape):
        raise ValueError(
            f"noise has shape {noise.shape}; expected one number, or one per output, "
            f"{data.output_shape}."
        )
    return _fit_posterior(basis, data, penalty, noise, checks.flag("intercept", intercept))


def predict_std(posterior: Posterior, x: Any, *, with_noise: bool = True) -> Array:
    """The predictive standard deviation, `noise · √(1 + 1 / rows + hᵀ (HᵀH + alpha)⁻¹ h)`.

    `h` holds a row's centred features and `H` those of the training rows. Without a penalty, a
    row outside the span of the training rows gets infinity. It is differentiable in `x` alone.

    Args:
        posterior: from `fit_posterior`.
        x: `(rows, inputs)`, or `(rows,)` for one input.
        with_noise: `False` drops the leading 1, which leaves the uncertainty of the curve itself.
    """
    if not isinstance(posterior, Posterior):
        raise TypeError(
            f"posterior is a {type(posterior).__name__}; expected the first result of "
            "fit_posterior(model.basis, x, y, alpha=info.alpha)."
        )
    check_model(posterior.model)
    inputs = as_inputs(x, allow_empty=True)
    return _predict_std(posterior, inputs, checks.flag("with_noise", with_noise))


@compiled("intercept")
def _fit_posterior(
    basis: Basis, data: Data, penalty: Penalty, noise: Array | None, intercept: bool
) -> tuple[Posterior, FitInfo]:
    dtype = float_type(basis, data.numbers)
    rows, (penalty, noise) = data.rows(dtype), cast((penalty, noise), dtype)
    problem = as_problem(basis, rows)
    summary, units, span = summary_and_span(lax.stop_gradient(problem), intercept)

    def solver(penalty: Penalty) -> Solution:
        solution = solve_summary(summary, units, lax.stop_gradient(penalty), intercept, span=span)
        return differentiable(solution, problem, penalty, intercept)

    valid = rows.valid & (noise is None or all_finite(jnp.sqrt(noise)))
    solution, info = solve_each(solver, penalty, valid)
    if noise is None:
        noise = _estimate_noise(solution, intercept)
        failure = first_failure((all_finite(noise), Status.INACCURATE))
        info = replace(info, status=combine(info.status, failure))
    level = intercept / jnp.sqrt(solution.total)
    level, noise = no_derivative((level, noise), (problem, penalty))
    model = as_model(basis, solution, rows, data.output_shape, None)
    noise = nan_unless(valid, noise * jnp.ones_like(solution.length)).reshape(data.output_shape)
    return Posterior(model, noise, solution.alpha, solution.means[0], level, solution.inverse), info


def _estimate_noise(solution: Solution, intercept: bool) -> Array:
    """The residual per degree of freedom, with the hat matrix's trace taken exactly."""
    inverse = solution.inverse._replace(span=None)
    units, dtype = len(inverse.scale), inverse.scale.dtype
    root = jnp.sqrt(lax.stop_gradient(solution.alpha))
    shrinkage = jnp.square(inverse.half(root * jnp.eye(units, dtype=dtype))).sum()
    rank = units - (0 if inverse.null is None else inverse.null.size)
    spare = solution.observations - intercept - rank + shrinkage
    resolved = spare > 1000 * units * jnp.finfo(dtype).eps
    return jnp.where(resolved, solution.residual / jnp.sqrt(spare), jnp.nan)


@compiled("with_noise")
def _predict_std(posterior: Posterior, x: Inputs, with_noise: bool) -> Array:
    posterior = cast(posterior, float_type(posterior, x))
    basis, inverse = posterior.model.basis, posterior.inverse

    def spread(chunk: Inputs) -> Array:
        values = evaluate(basis, chunk).T.astype(posterior.mean.dtype)
        centred = values - posterior.mean[:, None]
        # What the training rows never reached keeps its prior variance, unless it is rounding.
        unseen = norm(inverse.unseen(centred), axis=0)
        rounding = 100 * jnp.finfo(values.dtype).eps * (norm(values, 0) + norm(posterior.mean))
        prior = jnp.where(
            posterior.alpha > 0, unseen * lax.rsqrt(nonzero(posterior.alpha)), jnp.inf
        )
        prior = jnp.where(unseen > rounding, prior, 0)
        floor = jnp.full_like(prior, jnp.hypot(with_noise, posterior.level))
        total = jnp.hypot(norm(jnp.vstack([inverse.half(centred), floor]), axis=0), prior)
        return jnp.where(jnp.isfinite(chunk.value).all(axis=1), total, jnp.nan)

    ratios = map_chunks(spread, x, chunk_rows(len(posterior.mean), least=512))
    return jnp.outer(ratios, posterior.noise).reshape(len(ratios), *posterior.noise.shape)
