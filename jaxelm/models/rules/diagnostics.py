"""How far a rule and its exceptions can be trusted, and how much they explain."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.linalg.products import matmul, nonzero, safe_sqrt, sum_of_squares
from jaxelm.models.rules.curves import Layout, curve_coefficients
from jaxelm.models.rules.objective import (
    Problem,
    design_effect,
    free_columns,
    independent_share,
    inverse_factor,
    penalties,
)
from jaxelm.models.rules.survey import Survey
from jaxelm.runtime.stages import compiled

# Doubt about a bump's shape is counted on this many of its inputs, the narrowest.
MOST_INPUTS = 12
# A coefficient is undetermined if the rows account for less than this share of its variance.
_LEAST_DETERMINED = 0.1


@compiled(cold=True)
def standard_errors(problem: Problem, layout: Layout, at: Survey, levels: Array) -> Array:
    """`(outputs, inputs + units)`, for the slopes and then the heights.

    This is the sandwich of Huber (1967), summed by group. It is completed by the noise that rows
    of high leverage hide, and by the doubt that the penalty hides. The slopes of a category's
    `levels` mean something only against each other, so their common shift is no such doubt.
    Each output is treated as if it alone had placed the bumps, which errs on the safe side.
    """
    (_, centers, log_widths), used = at.fit[:2]
    (units, inputs), share = used.shape, independent_share(problem)
    sharpest, kept = lax.top_k(-log_widths, min(MOST_INPUTS, inputs))
    gaps = problem.inputs[kept] - jnp.take_along_axis(centers, kept, axis=1)[..., None]
    gaps *= jnp.exp(sharpest)[..., None]
    shapes = [(at.bumps[:, None] * gaps**power).reshape(kept.size, -1) for power in (1, 2)]
    design, shaped = jnp.concatenate([at.design, *shapes]), jnp.take_along_axis(used, kept, axis=1)
    moving = (shaped & ~problem.binary[kept]).ravel(), shaped.ravel()
    free = jnp.concatenate([free_columns(problem, at.fit), *moving])
    wanted = np.r_[1 : 1 + inputs, len(at.rule) : len(at.rule) + units]
    curves = at.rule[1 + inputs :].reshape(*at.fit.variances.shape, -1)

    def of_output(output: tuple[Array, ...]) -> Array:
        score, curvature, penalty, coefficients = output
        hessian = problem.weights * curvature
        gram = matmul(design * hessian[None], design.T)
        whitener = inverse_factor(gram + jnp.diag(jnp.pad(penalty, (0, 2 * kept.size))), free)
        white = matmul(whitener, design)
        influence = matmul(whitener.T[wanted], white)
        # A curve's average slope also depends on where the rows happened to fall along it.
        tilts = matmul(coefficients[:, None], curves)[:, 0] * problem.inputs[layout.inputs]
        pulls = (influence * score[None]).at[layout.inputs].add(tilts / problem.count)
        variance = sum_of_squares(problem.by_group(pulls * problem.weights[None]), axis=0)
        leverage = problem.by_group(hessian * sum_of_squares(white, axis=0))[problem.groups]
        hidden = problem.total(influence**2 * (hessian * jnp.minimum(leverage, 1))[None])
        variance += share * hidden * design_effect(problem, score[None], influence)
        posterior, of_rows = jnp.square(whitener[:, wanted]).sum(0), matmul(influence**2, hessian)
        doubt = jnp.where(of_rows < _LEAST_DETERMINED * posterior, jnp.inf, posterior - of_rows)
        return safe_sqrt(variance + jnp.where(jnp.pad(levels, (0, units)), 0, share * abs(doubt)))

    readouts = penalties(problem, at.fit, at.noise), curve_coefficients(problem, at.fit)
    return lax.map(of_output, (*at.errors[1:], *readouts))


def explained_shares(problem: Problem, at: Survey) -> Array:
    """R², divided among the slopes, the curves and the bumps in proportion to their variances."""

    def variation(values: Array) -> Array:
        centred = values - problem.total(values)[..., None] / problem.count
        return problem.total(centred**2).sum(axis=-1)

    fitted = jax.nn.softmax(at.outputs, axis=0) if problem.classify else at.outputs
    explained = 1 - variation(problem.targets - fitted) / nonzero(variation(problem.targets))
    sizes = problem.plain.shape[1], at.fit.variances.size, len(at.bumps)
    readouts = at.fit.params.readout[None] * np.eye(3, dtype=bool).repeat(sizes, axis=1)[:, None]
    parts = variation(matmul(readouts, at.design))
    return explained.clip(0) * parts / nonzero(parts.sum())
