"""The readout as Bayesian linear regression, and its predictive standard deviation."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxelm.basis.base import Basis, count_units, evaluate
from jaxelm.core import checks
from jaxelm.core.data import Data, Inputs, as_data, as_inputs, as_weights
from jaxelm.core.status import Status, combine, first_failure
from jaxelm.core.trees import all_finite, cast, float_type, nan_unless, record
from jaxelm.core.typing import Numbers, Table
from jaxelm.linalg.derivative import derived_as, no_derivative, whitened_factor
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import epsilon, matmul
from jaxelm.linalg.solver import solve
from jaxelm.linalg.step2_factor.triangular import nullity
from jaxelm.linalg.step3_solve.solution import Penalty, Solution
from jaxelm.model import Model, encoded, encoded_for_training
from jaxelm.readout.covariance import MOST_DENSE_UNITS, Covariance, Running, absorb, covariance
from jaxelm.readout.fitting import as_model, as_problem, check_fit
from jaxelm.readout.least_squares import FitInfo, check_per_output
from jaxelm.runtime.chunks import chunk_rows
from jaxelm.runtime.padding import COARSE, map_rows
from jaxelm.runtime.stages import compiled, staged, when_traced
from jaxelm.table.naming import by_name


@record
class Posterior:
    """A closed-form model, with what `predict_std` needs of its training rows.

    Attributes:
        model: the posterior mean, which is `fit`'s model at this penalty.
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


@by_name
def fit_posterior(
    basis: Basis | Model,
    x: Table,
    y: Numbers,
    *,
    alpha: Numbers | None = None,
    noise: Numbers | None = None,
    weights: Numbers | None = None,
    intercept: bool = True,
    penalty_weights: Numbers | None = None,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Posterior, FitInfo]:
    """Fits a readout as Bayesian linear regression, with a flat prior on the intercept.

    Each coefficient has the prior variance `noise² / alpha`. For a model that is already fitted,
    pass the model and `alpha=info.alpha`.

    Args:
        basis: the features, from `jaxelm.basis`. Pass a model to keep its encoder: `x` may then be
            a frame, here and in `predict_std`.
        x: the inputs, of shape `(rows, inputs)`, or `(rows,)` for one input.
        y: the targets, of shape `(rows,)` or `(rows, outputs)`.
        alpha: one penalty for all outputs. `None` chooses it by the evidence, for this `noise`.
        noise: the targets' standard deviation about the truth, one number or one per output.
            `None` estimates it from the squared errors per degree of freedom left over; if the
            model interpolates and leaves none, the fit is flagged.
        weights: `(rows,)` precisions, whole or not: a row's noise has the variance
            `noise² / weight`.
        intercept: whether to fit a constant, which is never penalised.
        penalty_weights: `(units,)` factors on the penalty. A zero leaves that unit unpenalised.
        max_bytes: work that needs more memory than this is refused.

    Returns:
        `(posterior, info)`: a `Posterior` and a `FitInfo`. If `noise` is given, `info.evidence`
        is that for this noise.

    Example:
        >>> x = np.linspace(0, 1, 20, dtype=np.float32)
        >>> y = 2 * x + 0.1 * np.cos(40 * x)
        >>> posterior, info = je.fit_posterior(je.basis.linear(x), x, y, noise=0.1)
        >>> print(info.ok, f"{je.predict(posterior.model, [0.5])[0]:.1f}")
        True 1.0
    """
    basis = basis.basis if isinstance(basis, Model) else basis
    data = as_data(x, y, weights)
    basis, penalty = check_fit(basis, data, alpha, penalty_weights, max_bytes, per_output=False)
    penalty = assume_noise(penalty, noise, data.output_shape)
    return _fit_posterior(basis, data, penalty, checks.flag("intercept", intercept))


def predict_std(
    posterior: Posterior, x: Table, *, with_noise: bool = True, weights: Numbers | None = None
) -> Array:
    """Gives the predictive standard deviation, `noise · √(1 + 1 / rows + hᵀ (HᵀH + alpha)⁻¹ h)`.

    `h` holds a row's centred features and `H` those of the training rows. Without a penalty, a
    row outside the span of the training rows gets infinity.

    It is differentiable in `x` and in all that the posterior was fitted on. The latter derivative
    is NaN for a posterior that has a penalty and that `observe` refuses.

    Args:
        posterior: from `fit_posterior`, `stream.posterior` or `observe`.
        x: the inputs, of shape `(rows, inputs)`, or `(rows,)` for one input.
        with_noise: `False` drops the leading 1, which leaves the uncertainty of the curve itself.
        weights: the precisions of the new rows, `(rows,)`. The leading 1 becomes `1 / weight`.

    Returns:
        The deviations, of shape `(rows,)` or `(rows, outputs)` like the predictions.

    Example:
        >>> x = np.linspace(0, 1, 20, dtype=np.float32)
        >>> y = 2 * x + 0.1 * np.cos(40 * x)
        >>> posterior, info = je.fit_posterior(je.basis.linear(x), x, y, noise=0.1)
        >>> print(f"{je.predict_std(posterior, [0.5], with_noise=False)[0]:.3f}")
        0.022
    """
    model, x, _ = encoded(_check_posterior(posterior).model, x)
    inputs = as_inputs(x, allow_empty=True)
    rows = inputs, as_weights(weights, len(inputs.value), allow_all_zero=True)
    shared = replace(posterior, model=model), checks.flag("with_noise", with_noise)
    return map_rows(_predict_std, shared, rows, chunk_rows(count_units(model.basis, inputs), 512))


def observe(
    posterior: Posterior, x: Table, y: Numbers, *, weights: Numbers | None = None
) -> Posterior:
    """Updates a posterior with a few more rows, at a cost of units² for each.

    The penalty and the noise stay as they were, and so do the shapes, which suits `lax.scan`.
    The posterior must be proper: its penalty, or its rows, must determine every coefficient. Under
    a transform one that is not, or a bad row, gives NaN. It is differentiable like `predict_std`.

    Args:
        posterior: from `fit_posterior`, `stream.posterior` or `observe`.
        x: the inputs, of shape `(rows, inputs)`, or `(rows,)` for one input.
        y: the targets, of shape `(rows,)` or `(rows, outputs)`.
        weights: the rows' precisions, of shape `(rows,)`.

    Returns:
        The `Posterior` of all rows so far. Its `model` is current.

    Example:
        >>> x = np.linspace(0, 1, 20, dtype=np.float32)
        >>> y = 2 * x + 0.1 * np.cos(40 * x)
        >>> posterior, info = je.fit_posterior(je.basis.linear(x), x, y, noise=0.1)
        >>> posterior = je.observe(posterior, x, y)
        >>> print(f"{je.predict_std(posterior, [0.5], with_noise=False)[0]:.3f}")
        0.016
    """
    model, x, y = encoded_for_training(_check_posterior(posterior).model, x, y, weights)
    data, inverse = as_data(x, y, weights, allow_empty=True), posterior.inverse
    if data.output_shape != posterior.noise.shape:
        raise ValueError(
            f"y has shape {data.y.shape}; expected {(len(data.y), *posterior.noise.shape)}."
        )
    if len(inverse.root) < len(posterior.mean) or (
        checks.can_evaluate(inverse) and float(inverse.prior)
    ):
        raise ValueError(
            "the posterior leaves some coefficients undetermined; expected a proper one. Fit it "
            "with a larger alpha, or with stream.posterior if it has fewer rows than units and "
            f"over {MOST_DENSE_UNITS:,} of those."
        )
    if not len(data.y):
        return posterior
    # A loop of fixed length has a reverse derivative, and one that stops early skips the padding.
    count = when_traced(lambda: None, len(data.y))
    data = data.padded(COARSE) if len(data.y) > 1 else data
    (coef, offset), changes = _observe(replace(posterior, model=model), data, count)
    return replace(
        posterior, model=replace(posterior.model, coef=coef, intercept=offset), **changes
    )


def sample(key: Array, posterior: Posterior, count: int) -> Model:
    """Draws models from a posterior.

    Their predictions scatter about those of `posterior.model` by `predict_std` with
    `with_noise=False`. Each is one whole curve, as Thompson sampling needs.

    Args:
        key: a JAX random key.
        posterior: from `fit_posterior`, `stream.posterior` or `observe`.
        count: how many models to draw.

    Returns:
        A `Model` whose arrays have a leading axis of length `count`.

    Example:
        >>> x = np.linspace(0, 1, 20, dtype=np.float32)
        >>> y = 2 * x + 0.1 * np.cos(40 * x)
        >>> posterior, info = je.fit_posterior(je.basis.linear(x), x, y, noise=0.1)
        >>> models = je.sample(jax.random.key(0), posterior, 8)
        >>> print(jax.vmap(je.predict, (0, None))(models, x).shape)
        (8, 20)
    """
    prior = _check_posterior(posterior).inverse.prior
    checks.require("the prior's deviation", prior, lambda xp, a: a != xp.inf, "a positive alpha")
    return _sample(checks.random_key(key), posterior, checks.size("count", count))


@compiled("count")
def _sample(key: Array, posterior: Posterior, count: int) -> Model:
    model, (root, seen, prior, _) = posterior.model, posterior.inverse

    def draw(normal: Array) -> Model:
        of_mean, along, beyond = jnp.split(normal * posterior.noise[None], [1, 1 + len(root)])
        change = matmul(root.T, along) + prior * (beyond - matmul(seen, matmul(seen.T, beyond)))
        offset = posterior.level * of_mean[0] - matmul(posterior.mean, change)
        return replace(model, coef=model.coef + change, intercept=model.intercept + offset)

    shape = count, 1 + sum(root.shape), *posterior.noise.shape
    return jax.vmap(draw)(jax.random.normal(key, shape, root.dtype))


def assume_noise(penalty: Penalty, noise: Any, shape: tuple[int, ...]) -> Penalty:
    """A posterior's penalty. `noise` is checked for predictions of `shape` in each row."""
    noise = check_per_output("noise", noise, shape, "jax.vmap")
    return penalty._replace(noise=noise, precisions=True)


def _check_posterior(posterior: Any) -> Posterior:
    if not isinstance(posterior, Posterior):
        raise TypeError(
            f"posterior is a {type(posterior).__name__}; expected the first result of "
            "fit_posterior(model, x, y, alpha=info.alpha)."
        )
    return posterior


@staged("intercept")
def _fit_posterior(
    basis: Basis, data: Data, penalty: Penalty, intercept: bool
) -> tuple[Posterior, FitInfo]:
    rows = data.rows(float_type(basis, data.numbers))
    problem = as_problem(basis, rows)
    solution = solve(problem, penalty, intercept, "qr")
    fitted = as_model(basis, solution, penalty, rows.valid, rows, data)
    return as_posterior(*fitted, solution, when_traced(lambda: problem, None), penalty, intercept)


@compiled("intercept", cold=True)
def as_posterior(
    model: Model, info: FitInfo, solution: Solution, problem: Any, penalty: Penalty, intercept: bool
) -> tuple[Posterior, FitInfo]:
    """The posterior about a fitted model.

    Derivatives come from the `problem`. A plain call may leave it out, and so its number of rows.
    """
    penalty = cast(penalty, solution.length.dtype)
    diagonal, inverse = solution.diagonal(penalty)[:, 0], solution.inverse
    spread = covariance(solution, even_penalty=penalty.weights is None)
    # The hat matrix's trace is the rank less this shrinkage.
    shrinkage = _shrinkage(inverse.root(), diagonal)
    parts = spread.root, solution.means[0], intercept / jnp.sqrt(solution.total), shrinkage
    if problem:
        formula = functools.partial(_from_rows, intercept)
        parts = derived_as(formula, parts, (problem, diagonal), (spread.root, solution.means))
    root, mean = parts[:2]
    # Where a finite prior fills in for what the root leaves out, its turning is not known.
    unknown = (spread.prior > 0) & (spread.prior < jnp.inf)
    mean_deviation, shrinkage = no_derivative(parts[2:], (problem, penalty), unknown)

    noise = solution.noise(penalty)
    if penalty.noise is None:
        rank = len(inverse.scale) - nullity(inverse)
        spare = solution.observations - intercept - rank + shrinkage
        # The degrees of freedom left over come from a subtraction, and must exceed its rounding.
        resolved = spare > 1000 * len(inverse.scale) * epsilon(spare)
        noise = jnp.where(resolved, solution.residual / jnp.sqrt(spare), jnp.nan)
    noise = nan_unless(info.status != Status.BAD_INPUT.value, noise).reshape(model.intercept.shape)
    status = combine(info.status, first_failure((all_finite(noise), Status.INACCURATE)))
    posterior = Posterior(
        model, noise, solution.alpha, mean, mean_deviation, spread._replace(root=root)
    )
    return posterior, replace(info, status=status)


def _shrinkage(root: Array, diagonal: Array) -> Array:
    return (root * diagonal[None] * root).sum()


@functools.partial(jax.checkpoint, static_argnums=0)
def _from_rows(intercept: bool, problem: Problem, diagonal: Array, root: Array, means: Any) -> Any:
    """The covariance's root, the mean, `Posterior.level` and the shrinkage, for derivatives."""
    lower, mean = whitened_factor(problem, diagonal, root, means, intercept)
    root = solve_triangular(lower, root, lower=True)
    return root, mean, intercept / jnp.sqrt(problem.weights.sum()), _shrinkage(root, diagonal)


def _predict_std(shared: tuple[Posterior, Array], rows: tuple[Inputs, Array | None]) -> Array:
    (posterior, with_noise), (x, weights) = shared, rows
    posterior = cast(posterior, dtype := float_type(posterior, x))
    values = evaluate(posterior.model.basis, x).T.astype(dtype)
    curve = jnp.hypot(posterior.inverse.deviation(values, posterior.mean), posterior.level)
    noise = jnp.where(with_noise, 1 if weights is None else lax.rsqrt(weights.astype(dtype)), 0)
    total = jnp.hypot(curve, noise.astype(dtype))
    total = jnp.where(jnp.isfinite(x.value).all(axis=1), total, jnp.nan)
    return jnp.multiply.outer(total, posterior.noise)


@compiled()
def _observe(posterior: Posterior, data: Data, count: Any) -> tuple[Any, dict[str, Any]]:
    """The new coefficients and intercept, and the other attributes that change."""
    model, inverse = posterior.model, posterior.inverse
    rows = data.rows(posterior.mean.dtype)
    sound = all_finite(rows) & (rows.weights >= 0).all() & (inverse.prior == 0)

    def step(at: Any, state: Any) -> Any:
        x, target, weight = jax.tree.map(lambda part: part[at, None], rows)
        values = jnp.where(weight[0] > 0, evaluate(model.basis, x)[0], 0)
        return absorb(state, values, target[0], jnp.where(sound, weight[0], jnp.nan))

    readout = model.coef.reshape(len(model.coef), -1), model.intercept.ravel()
    state = Running(*readout, posterior.mean, posterior.level, inverse.root), inverse.remainder
    now, remainder = lax.fori_loop(0, len(data.y) if count is None else count, step, state)
    readout = now.coef.reshape(model.coef.shape), now.intercept.reshape(model.intercept.shape)
    inverse = inverse._replace(root=now.root, remainder=remainder)
    return readout, {"mean": now.mean, "level": now.level, "inverse": inverse}
