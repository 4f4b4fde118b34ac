"""How far a rule and its exceptions can be trusted, and how much they explain."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.linalg.products import matmul, nonzero, safe_sqrt, sum_of_squares
from jaxelm.models.rules.objective import (
    dispersion,
    free_columns,
    inverse_factor,
    penalties,
)
from jaxelm.models.rules.problem import Problem
from jaxelm.models.rules.survey import Survey
from jaxelm.runtime.stages import compiled

# Doubt about a bump's shape is counted on this many of its inputs, the narrowest, to bound memory.
MOST_INPUTS = 12
# A coefficient is undetermined if the rows account for less than this share of its variance. It is
# a round figure.
_LEAST_DETERMINED = 0.1


@compiled(cold=True)
def standard_errors(problem: Problem, at: Survey, levels: Array) -> tuple[Array, Array]:
    """Those of the slopes, `(outputs, inputs)`, and of the heights, `(outputs, units)`.

    This is the sandwich of Huber (1967), summed by group. It is completed by the noise that rows
    of high leverage hide, and by the doubt that the penalty hides. The slopes of a category's
    `levels` mean something only against each other, so their common shift is no such doubt.
    Each output is treated as if it alone had placed the bumps, which errs on the safe side.
    """
    fit, curved, share = at.fit, problem.layout.inputs, problem.independent_share
    units, inputs = fit.centers.shape
    # The design gets a column for each centre and each width: the bump's derivative in it.
    kept = np.arange(units)[:, None], lax.top_k(-fit.log_widths, min(MOST_INPUTS, inputs))[1]
    gaps = problem.inputs[kept[1]] - fit.centers[kept][..., None]
    gaps *= (fit.used / jnp.exp(fit.log_widths))[kept][..., None]
    shapes = [lax.collapse(at.bumps[:, None] * gaps**power, 0, 2) for power in (1, 2)]
    design, shaped = jnp.vstack([at.design, *shapes]), fit.used[kept]
    moving = jnp.stack([shaped & ~problem.binary[kept[1]], shaped]).ravel()
    free = jnp.hstack([free_columns(problem, fit), moving])
    wanted = np.r_[1 : 1 + inputs, len(at.rule) + np.arange(units)]

    def of_output(output: tuple[Array, ...]) -> Array:
        score, curvature, penalty, readout = output
        gram = problem.inner(design * curvature[None], design)
        whitener = inverse_factor(gram + jnp.diag(jnp.pad(penalty, (0, len(moving)))), free)
        white = matmul(whitener, design)
        influence = matmul(whitener.T[wanted], white)
        # A curve's average slope also depends on where the rows happened to fall along it.
        tilts = (
            matmul(fit.of_curves(readout).mT, fit.of_curves(at.rule))[:, 0] * problem.inputs[curved]
        )
        pulls = (influence * score[None]).at[curved].add(tilts / problem.count)
        variance = sum_of_squares(problem.by_group(pulls), axis=0)
        leverage = problem.by_group((curvature * sum_of_squares(white, axis=0))[None])
        hessian = problem.weights * curvature
        hidden = problem.total(
            influence**2 * (hessian * leverage[problem.groups, 0].clip(max=1))[None]
        )
        variance += share * hidden * dispersion(problem, score[None], curvature[None], influence)
        posterior, of_rows = sum_of_squares(whitener, axis=0)[wanted], matmul(influence**2, hessian)
        doubt = jnp.where(of_rows < _LEAST_DETERMINED * posterior, jnp.inf, posterior - of_rows)
        return safe_sqrt(variance + jnp.where(jnp.pad(levels, (0, units)), 0, share * abs(doubt)))

    found = lax.map(of_output, (*at.errors[1:], penalties(problem, fit, at.noise), fit.readout))
    return found[:, :inputs], found[:, inputs:]


@compiled(cold=True)
def best_interaction(problem: Problem, at: Survey) -> tuple[Array, Array]:
    """The two inputs whose product best explains the residuals, and its gain less its price.

    They are −1 if noise could do as well.
    """
    z, (_, score, curvature) = problem.inputs, at.errors
    sums = problem.inner(score[:, None] * z[None], z)
    spreads = problem.inner(z**2 * sum_of_squares(score, axis=0)[None], z**2)
    pair = jnp.stack(jnp.divmod((sum_of_squares(sums, axis=0) / nonzero(spreads)).argmax(), len(z)))
    # A score test, in which the present columns adapt to the product.
    product = z[pair].prod(axis=0)[None]
    known = matmul(at.whiteners, problem.inner(curvature * product, at.design)[..., None])
    alone = problem.total(curvature * product**2)
    # The floor keeps rounding from making a near copy of a present column look new.
    novel = (alone - sum_of_squares(known, axis=(1, 2))).clip(0.003 * alone)
    price = (problem.bump_price + problem.input_price) * dispersion(
        problem, score, curvature, product
    )
    gain = (sums[:, *pair] ** 2 / nonzero(novel)).sum() - price[0]
    return jnp.where(gain > 0, pair.sort(), -1), gain


def explained_shares(problem: Problem, at: Survey) -> Array:
    """R², divided among the slopes, the curves and the bumps in proportion to their variances."""

    def variation(values: Array) -> Array:
        centred = values - problem.mean(values)[..., None]
        return problem.total(centred**2).sum(axis=-1)

    fitted = jax.nn.softmax(at.outputs, axis=0) if problem.classify else at.outputs
    explained = 1 - variation(problem.targets - fitted) / nonzero(variation(problem.targets))
    sizes = 1 + len(problem.binary), at.fit.variances.size, len(at.bumps)
    readouts = at.fit.readout[None] * np.eye(3, dtype=bool).repeat(sizes, axis=1)[:, None]
    parts = variation(matmul(readouts, at.design))
    return explained.clip(0) * parts / nonzero(parts.sum())
