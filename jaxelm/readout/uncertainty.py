"""The readout as Bayesian linear regression, and its predictive standard deviation."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.basis.base import Basis, count_units, evaluate
from jaxelm.core import checks
from jaxelm.core.chunks import chunk_rows
from jaxelm.core.data import Data, Inputs, as_data, as_inputs, as_weights
from jaxelm.core.padding import map_rows
from jaxelm.core.stages import compiled, is_plain, staged
from jaxelm.core.status import Status, combine, first_failure
from jaxelm.core.transforms import all_finite, cast, float_type, nan_unless
from jaxelm.linalg.derivative import no_derivative
from jaxelm.linalg.products import nonzero, norm
from jaxelm.linalg.rank import with_null_space
from jaxelm.linalg.solution import Inverse, Penalty, Solution
from jaxelm.linalg.solver import solve
from jaxelm.model import Model, encoded, encoded_for_training
from jaxelm.readout.fitting import as_model, as_problem, check_fit
from jaxelm.readout.least_squares import FitInfo, check_penalty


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
    basis: Basis | Model,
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

    For a model that is already fitted, pass `model.basis` and `alpha=info.alpha`. Pass the model
    itself to keep its encoder: `x` may then be a frame, here and in `predict_std`.

    Args:
        alpha: one penalty for all outputs; `None` chooses it as `fit` does.
        noise: the targets' standard deviation about the truth, one number or one per output.
            `None` estimates it from the squared errors per degree of freedom left over; if the
            model interpolates and leaves none, the fit is flagged.
        weights: `(rows,)`. A row's noise has the variance `noise² / weight`.
            The other arguments are as in `fit`.
    """
    encoder = None
    if isinstance(basis, Model):
        _, x, y = encoded_for_training(basis, x, y, weights)
        encoder, basis = basis.encoder, basis.basis
    data = as_data(x, y, weights)
    penalty = check_fit(basis, data, check_penalty(alpha, None, 0, ()).alpha, None, max_bytes)
    noise = None if noise is None else checks.non_negative("noise", noise)
    if noise is not None and noise.shape not in ((), data.output_shape):
        raise ValueError(
            f"noise has shape {noise.shape}; expected one number, or one per output, "
            f"{data.output_shape}."
        )
    posterior, info = _fit_posterior(
        basis, data, penalty, noise, checks.flag("intercept", intercept)
    )
    return replace(posterior, model=replace(posterior.model, encoder=encoder)), info


def predict_std(
    posterior: Posterior, x: Any, *, with_noise: bool = True, weights: Any = None
) -> Array:
    """The predictive standard deviation, `noise · √(1 + 1 / rows + hᵀ (HᵀH + alpha)⁻¹ h)`.

    `h` holds a row's centred features and `H` those of the training rows. Without a penalty, a
    row outside the span of the training rows gets infinity. It is differentiable in `x` alone.

    Args:
        posterior: from `fit_posterior`.
        x: `(rows, inputs)`, or `(rows,)` for one input.
        with_noise: `False` drops the leading 1, which leaves the uncertainty of the curve itself.
        weights: `(rows,)`, of the new rows. The leading 1 becomes `1 / weight`.
    """
    if not isinstance(posterior, Posterior):
        raise TypeError(
            f"posterior is a {type(posterior).__name__}; expected the first result of "
            "fit_posterior(model.basis, x, y, alpha=info.alpha)."
        )
    model, x, _ = encoded(posterior.model, x)
    posterior, basis = replace(posterior, model=model), model.basis
    inputs = as_inputs(x, allow_empty=True)
    weights = as_weights(weights, len(inputs.value), allow_all_zero=True)
    shared, chunk = (
        (posterior, checks.flag("with_noise", with_noise)),
        chunk_rows(count_units(basis, inputs), 512),
    )
    return map_rows(_predict_std, shared, (inputs, weights), chunk)


@staged("intercept")
def _fit_posterior(
    basis: Basis, data: Data, penalty: Penalty, noise: Array | None, intercept: bool
) -> tuple[Posterior, FitInfo]:
    rows = data.rows(float_type(basis, data.numbers))
    problem = as_problem(basis, rows)
    solution = solve(problem, penalty, intercept, "whole")
    model, info = as_model(basis, solution, penalty, rows.valid, rows, data)
    inputs = None if is_plain(problem, penalty) else (problem, penalty)
    return _as_posterior(model, info, solution, noise, inputs, intercept, penalty.alpha is not None)


@compiled("intercept", "may_be_singular", cold=True)
def _as_posterior(
    model: Model,
    info: FitInfo,
    solution: Solution,
    noise: Array | None,
    inputs: Any,
    intercept: bool,
    may_be_singular: bool,
) -> tuple[Posterior, FitInfo]:
    """`inputs` are what a derivative could move, which the spread has none in."""
    valid = info.status != Status.BAD_INPUT.value
    if noise is None:
        noise = _estimate_noise(solution, intercept)
        status = combine(info.status, first_failure((all_finite(noise), Status.INACCURATE)))
    else:
        valid &= all_finite(jnp.sqrt(noise))
        status = combine(first_failure((valid, Status.BAD_INPUT)), info.status)
    noise = noise.astype(solution.length.dtype) * jnp.ones_like(solution.length)
    level, noise = no_derivative((intercept / jnp.sqrt(solution.total), noise), inputs)
    coef, offset, noise = nan_unless(valid, (model.coef, model.intercept, noise))
    model, noise = replace(model, coef=coef, intercept=offset), noise.reshape(offset.shape)
    inverse = with_null_space(solution.inverse) if may_be_singular else solution.inverse
    posterior = Posterior(model, noise, solution.alpha, solution.means[0], level, inverse)
    return posterior, replace(info, status=status)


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


def _predict_std(shared: tuple[Posterior, Array], rows: tuple[Inputs, Array | None]) -> Array:
    (posterior, with_noise), (x, weights) = shared, rows
    posterior = cast(posterior, dtype := float_type(posterior, x))
    values, inverse = evaluate(posterior.model.basis, x).T.astype(dtype), posterior.inverse
    centred = values - posterior.mean[:, None]
    # What the training rows never reached keeps its prior variance, unless it is rounding.
    unseen = norm(inverse.unseen(centred), axis=0)
    rounding = 100 * jnp.finfo(dtype).eps * (norm(values, 0) + norm(posterior.mean))
    prior = jnp.where(posterior.alpha > 0, unseen * lax.rsqrt(nonzero(posterior.alpha)), jnp.inf)
    prior = jnp.where(unseen > rounding, prior, 0)
    curve = norm(jnp.vstack([inverse.half(centred), jnp.full_like(prior, posterior.level)]), axis=0)
    noise = jnp.where(with_noise, 1 if weights is None else lax.rsqrt(weights.astype(dtype)), 0)
    total = jnp.hypot(jnp.hypot(curve, noise.astype(dtype)), prior)
    total = jnp.where(jnp.isfinite(x.value).all(axis=1), total, jnp.nan)
    return jnp.outer(total, posterior.noise).reshape(len(total), *posterior.noise.shape)
