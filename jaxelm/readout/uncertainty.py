"""The readout as Bayesian linear regression, and its predictive standard deviation."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.basis.base import Basis, count_units, evaluate
from jaxelm.core import checks
from jaxelm.core.data import Data, Inputs, as_data, as_inputs, as_weights
from jaxelm.core.status import Status, combine, first_failure
from jaxelm.core.trees import all_finite, cast, float_type, nan_unless
from jaxelm.linalg.derivative import no_derivative
from jaxelm.linalg.solver import solve
from jaxelm.linalg.step3_solve.solution import Penalty, Solution
from jaxelm.model import Model, encoded, encoded_for_training
from jaxelm.readout.covariance import MOST_DENSE_UNITS, Covariance, Running, absorb, covariance
from jaxelm.readout.fitting import as_model, as_problem, check_fit
from jaxelm.readout.least_squares import FitInfo, check_penalty
from jaxelm.runtime.chunks import chunk_rows
from jaxelm.runtime.padding import COARSE, map_rows
from jaxelm.runtime.stages import compiled, is_plain, staged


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
        inverse: the coefficients' covariance, in factors.
    """

    model: Model
    noise: Array
    alpha: Array
    mean: Array
    level: Array
    inverse: Covariance


def fit_posterior(
    basis: Basis | Model,
    x: Any,
    y: Any,
    *,
    alpha: Any = None,
    noise: Any = None,
    weights: Any = None,
    intercept: bool = True,
    penalty_weights: Any = None,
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
    alpha = check_penalty(alpha, None, 0, ()).alpha
    penalty = check_fit(basis, data, alpha, penalty_weights, max_bytes)
    noise, intercept = check_noise(noise, data.output_shape), checks.flag("intercept", intercept)
    posterior, info = _fit_posterior(basis, data, penalty, noise, intercept)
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
    model, x, _ = encoded(_check_posterior(posterior).model, x)
    inputs = as_inputs(x, allow_empty=True)
    rows = inputs, as_weights(weights, len(inputs.value), allow_all_zero=True)
    shared = replace(posterior, model=model), checks.flag("with_noise", with_noise)
    return map_rows(_predict_std, shared, rows, chunk_rows(count_units(model.basis, inputs), 512))


def observe(posterior: Posterior, x: Any, y: Any, *, weights: Any = None) -> Posterior:
    """The posterior after a few more rows, at a cost of units² for each. `.model` is current.

    The penalty and the noise stay as they were, and so do the shapes, which suits `lax.scan`.
    The posterior must be proper: its penalty, or its rows, must determine every coefficient. Under
    a transform one that is not, or a bad row, gives NaN. It is differentiable in the new rows.

    Args:
        posterior: from `fit_posterior` or `stream.posterior`.
        x: `(rows, inputs)`, or `(rows,)` for one input.
        y: their targets.
        weights: `(rows,)`, as in `fit_posterior`.
    """
    model, x, _ = encoded(_check_posterior(posterior).model, x)
    data, inverse = as_data(x, y, weights, allow_empty=True), posterior.inverse
    if data.output_shape != posterior.noise.shape:
        raise ValueError(
            f"y has shape {data.y.shape}; expected {(len(data.y), *posterior.noise.shape)}."
        )
    if len(inverse.root) < len(posterior.mean) or (is_plain(inverse) and float(inverse.prior)):
        raise ValueError(
            "the posterior leaves some coefficients undetermined; expected a proper one. Fit it "
            "with a larger alpha, or with stream.posterior if it has fewer rows than units and "
            f"over {MOST_DENSE_UNITS:,} of those."
        )
    if not len(data.y):
        return posterior
    count = len(data.y) if is_plain(posterior, data) and len(data.y) > 1 else None
    data = data.padded(COARSE) if count else data
    after = _observe(replace(posterior, model=model), data, count)
    return replace(after, model=replace(after.model, encoder=posterior.model.encoder))


def check_noise(noise: Any, shape: tuple[int, ...]) -> Any:
    """Checks a standard deviation for predictions of `shape` in each row, or `None`."""
    noise = None if noise is None else checks.non_negative("noise", noise)
    if noise is not None and noise.shape not in ((), shape):
        raise ValueError(
            f"noise has shape {noise.shape}; expected one number, or one per output, {shape}."
        )
    return noise


def _check_posterior(posterior: Any) -> Posterior:
    if not isinstance(posterior, Posterior):
        raise TypeError(
            f"posterior is a {type(posterior).__name__}; expected the first result of "
            "fit_posterior(model.basis, x, y, alpha=info.alpha)."
        )
    return posterior


@staged("intercept")
def _fit_posterior(
    basis: Basis, data: Data, penalty: Penalty, noise: Array | None, intercept: bool
) -> tuple[Posterior, FitInfo]:
    rows = data.rows(float_type(basis, data.numbers))
    problem = as_problem(basis, rows)
    solution = solve(problem, penalty, intercept, "whole")
    fitted = as_model(basis, solution, penalty, rows.valid, rows, data)
    inputs = None if is_plain(problem, penalty) else (problem, penalty)
    return as_posterior(*fitted, solution, penalty.weights, noise, inputs, intercept)


@compiled("intercept", cold=True)
def as_posterior(
    model: Model,
    info: FitInfo,
    solution: Solution,
    penalty_weights: Array | None,
    noise: Array | None,
    inputs: Any,
    intercept: bool,
) -> tuple[Posterior, FitInfo]:
    """The posterior about a fitted model. `inputs` are what a derivative could move."""
    valid = info.status != Status.BAD_INPUT.value
    if noise is None:
        noise = _estimate_noise(solution, penalty_weights, intercept)
        status = combine(info.status, first_failure((all_finite(noise), Status.INACCURATE)))
    else:
        valid &= all_finite(jnp.sqrt(noise))
        status = combine(first_failure((valid, Status.BAD_INPUT)), info.status)
    noise = noise.astype(solution.length.dtype) * jnp.ones_like(solution.length)
    level, noise = no_derivative((intercept / jnp.sqrt(solution.total), noise), inputs)
    coef, offset, noise = nan_unless(valid, (model.coef, model.intercept, noise))
    model, noise = replace(model, coef=coef, intercept=offset), noise.reshape(offset.shape)
    inverse = covariance(solution, even_penalty=penalty_weights is None)
    posterior = Posterior(model, noise, solution.alpha, solution.means[0], level, inverse)
    return posterior, replace(info, status=status)


def _estimate_noise(solution: Solution, weights: Array | None, intercept: bool) -> Array:
    """The residual per degree of freedom, with the hat matrix's trace taken exactly."""
    inverse = solution.inverse._replace(span=None)
    units, dtype = len(inverse.scale), inverse.scale.dtype
    diagonal = solution.alpha * (jnp.ones(units, dtype) if weights is None else weights)
    roots = jnp.sqrt(lax.stop_gradient(diagonal)).astype(dtype)
    shrinkage = jnp.square(inverse.half(jnp.diag(roots))).sum()
    rank = units - (0 if inverse.null is None else inverse.null.size)
    spare = solution.observations - intercept - rank + shrinkage
    resolved = spare > 1000 * units * jnp.finfo(dtype).eps
    return jnp.where(resolved, solution.residual / jnp.sqrt(spare), jnp.nan)


def _predict_std(shared: tuple[Posterior, Array], rows: tuple[Inputs, Array | None]) -> Array:
    (posterior, with_noise), (x, weights) = shared, rows
    posterior = cast(posterior, dtype := float_type(posterior, x))
    values = evaluate(posterior.model.basis, x).T.astype(dtype)
    curve = jnp.hypot(posterior.inverse.deviation(values, posterior.mean), posterior.level)
    noise = jnp.where(with_noise, 1 if weights is None else lax.rsqrt(weights.astype(dtype)), 0)
    total = jnp.hypot(curve, noise.astype(dtype))
    total = jnp.where(jnp.isfinite(x.value).all(axis=1), total, jnp.nan)
    return jnp.outer(total, posterior.noise).reshape(len(total), *posterior.noise.shape)


@compiled()
def _observe(posterior: Posterior, data: Data, count: Any) -> Posterior:
    model, inverse = posterior.model, posterior.inverse
    rows = data.rows(posterior.mean.dtype)
    sound = all_finite(rows) & (rows.weights >= 0).all() & (inverse.prior == 0)

    def step(at: Any, state: Any) -> Any:
        x, target, weight = jax.tree.map(lambda part: part[at, None], rows)
        values = jnp.where(weight[0] > 0, evaluate(model.basis, x)[0], 0)
        return absorb(state, values, target[0], jnp.where(sound, weight[0], jnp.nan))

    readout = model.coef.reshape(len(model.coef), -1), model.intercept.ravel()
    state = Running(*readout, posterior.mean, posterior.level), inverse
    count = len(data.y) if count is None else count
    now, inverse = step(0, state) if len(data.y) == 1 else lax.fori_loop(0, count, step, state)
    coef, offset = now.coef.reshape(model.coef.shape), now.intercept.reshape(model.intercept.shape)
    model = replace(model, coef=coef, intercept=offset)
    return replace(posterior, model=model, mean=now.mean, level=now.level, inverse=inverse)
