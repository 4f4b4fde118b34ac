"""How far a rule and its exceptions can be trusted, and how much they explain."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.linalg.products import inverse_factor, matmul, nonzero, safe_sqrt, sum_of_squares
from jaxelm.models.rules.objective import free_columns, grouped_variance, penalties
from jaxelm.models.rules.problem import Problem
from jaxelm.models.rules.survey import Survey
from jaxelm.runtime.stages import compiled

# Doubt about a bump's shape is counted on this many of its inputs, the narrowest, to bound memory.
MOST_INPUTS = 12
# A coefficient is undetermined if the rows account for less than this share of its variance. It is
# a round figure.
_LEAST_DETERMINED = 0.1


@compiled(cold=True)
def standard_errors(
    problem: Problem, plain: Survey, at: Survey, levels: Array, cleared: Array
) -> tuple[Array, Array]:
    """Those of the slopes, `(outputs, inputs)`, and of the heights, `(outputs, units)`.

    Each is the larger of two estimates. The sandwich of Huber (1967), summed by group, is too small
    where a few rows or groups decide a coefficient, since they then leave no residual. The model's
    own `grouped_variance` has no such gap. The doubt that the penalty hides is added. The slopes of
    a category's `levels` mean something only against each other, so their common shift is no such
    doubt. `plain` is where the search began, and `cleared` says on which inputs it met wide bumps.

    Each output is treated as if it alone had placed the bumps, which errs on the safe side.
    """
    fit, curved, share = at.fit, problem.layout.inputs, problem.independent_share
    units, inputs = fit.centers.shape
    # Two more columns for each input of a bump let it shift and widen. They vanish on the bump's
    # highest row, so the error of a height is that of what rows really get.
    kept = lax.top_k(-fit.log_widths, min(MOST_INPUTS, inputs))[1]
    gaps = problem.inputs[kept] - problem.inputs[kept, at.bumps.argmax(axis=1)[:, None], None]
    gaps *= jnp.take_along_axis(fit.used, kept, axis=1)[..., None]
    # A bump's far tail is cut off. On a yes/no input it alone would make up a column, which would
    # be so tiny that scaling it to length one overflows.
    trimmed = at.bumps * (at.bumps > 1e-6)
    shapes = lax.collapse(trimmed[:, None] * jnp.hstack([gaps, gaps**2]), 0, 2)
    design, after = jnp.vstack([at.design, shapes]), (0, len(shapes))
    free = jnp.pad(free_columns(problem, fit), after, constant_values=True)
    wanted = np.r_[1 : 1 + inputs, len(at.rule) + np.arange(units)]

    def of_output(output: tuple[Array, ...]) -> Array:
        score, curvature, penalty, readout = output
        gram = problem.inner(design * curvature, design)
        whitener = inverse_factor(gram + jnp.diag(jnp.pad(penalty, after)), free)
        covariance = matmul(whitener.T[wanted], whitener)
        influence, posterior = matmul(covariance, design), covariance[:, wanted].diagonal()
        # A curve's average slope also depends on where the rows happened to fall along it.
        curves = (fit.of_curves(readout) * fit.of_curves(at.rule)).sum(axis=1)
        pulls = (influence * score).at[curved].add(curves * problem.inputs[curved] / problem.count)
        sandwich = sum_of_squares(problem.by_group(pulls), axis=0)
        of_rows = problem.total(influence**2 * curvature)
        variance = sandwich.clip(
            share * grouped_variance(problem, score, influence * curvature**0.5)
        )
        doubt = jnp.where(of_rows < _LEAST_DETERMINED * posterior, jnp.inf, posterior - of_rows)
        return safe_sqrt(variance + jnp.where(jnp.pad(levels, (0, units)), 0, share * abs(doubt)))

    by_output = (part[:, None] for part in at.errors[1:])
    found = lax.map(of_output, (*by_output, penalties(problem, fit, at.noise), fit.readout))
    # Other rows may give other curves and bumps if the model only approximates the table, or if the
    # two can stand in for each other. A slope's 95% interval then covers how far they moved it.
    approximate = cleared.any() | fit.active.all() | (fit.active.any() & fit.variances.any())
    shift = approximate * _shift_of_slopes(problem, plain, at)
    return jnp.hypot(found[:, :inputs], shift / 2), found[:, inputs:]


def _shift_of_slopes(problem: Problem, plain: Survey, at: Survey) -> Array:
    """How far the curves and bumps have moved the slopes: their own least-squares slopes.

    `plain` surveys the fit that has neither, so its whiteners solve for the slopes alone.
    """
    line = 1 + len(problem.binary)
    rest = matmul(at.fit.readout[:, line:], at.design[line:])
    moments = problem.inner(plain.errors.curvature * rest, plain.design)[:, None]
    return matmul(matmul(moments, plain.whiteners.mT), plain.whiteners)[:, 0, 1:line]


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
