"""What the search needs to know of a fit, and which curves the evidence supports.

A curve has up to three *terms*: its bends together, and each step. The coefficients of a term
have a Gaussian prior, whose variance maximises the marginal likelihood. As in sparse Bayesian
learning (Tipping and Faul, 2003), a term is off unless that likelihood shows it to be needed.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.basis.curves import BENDS, STEPS
from jaxelm.linalg.products import inverse_factor, matmul, nonzero, sum_of_squares
from jaxelm.models.rules.curves import rule_columns
from jaxelm.models.rules.locality import reach
from jaxelm.models.rules.objective import (
    Errors,
    constrain,
    dispersion,
    errors,
    estimate_noise,
    evaluate,
    free_columns,
    penalties,
)
from jaxelm.models.rules.problem import Fit, Problem
from jaxelm.runtime.stages import compiled

# `(sigmoids, terms)`, the term to which each column of a curve belongs.
_TERMS: Any = np.eye(1 + STEPS, dtype=np.float32).repeat([BENDS] + STEPS * [1], axis=0)
# The variances that are tried, in those of the targets. Neighbours differ by a factor of 2.3.
_VARIANCES = np.geomspace(1e-12, 300, 41, dtype=np.float32)
# Tuning ends after so many rounds, each of which may turn one term off. It is a round figure.
_MOST_ROUNDS = 20
# The bends miss a kink or a noise-free curve by a little, and that is no finding. In shares of
# their sum of squares, a step must gain the first, and a bump on that input alone must hold the
# second. Both lie above what planted kinks and sines left.
_LEAST_GAIN, _LEAST_SIZE = 5e-4, 0.06
# At least this share of such a bump's sum of squares must be its own, which the curve could not
# make up for. Planted bumps on curves have more, and those that a fast sine provokes have less.
_LEAST_OWN = 0.05
# Newton's step overshoots where a classifier is sure, so it moves no logit further than this.
_LONGEST_STEP = 3.0


class Survey(NamedTuple):
    """A fit, with what it gives on the rows.

    Attributes:
        fit: within its constraints.
        rule: its `rule_columns`.
        bumps: `(units, rows)` responses.
        outputs: `(outputs, rows)`.
        noise: each output's standard deviation about the fit; 1 for a classifier.
        errors: at that noise.
        cost: what the fit must pay for its curves and bumps, in deviance.
        wald: `(units,)`, the deviance that dropping each bump would cost, by Wald's test.
        reach: `(units,)`, how far each bump extends over the rows: see `locality.reach`.
        tuned: the fit with the variances that the evidence supports, after a Newton step.
        whiteners: for each output, the `inverse_factor` of half the Hessian in `tuned`'s readout.
    """

    fit: Fit
    rule: Array
    bumps: Array
    outputs: Array
    noise: Array
    errors: Errors
    cost: Array
    wald: Array
    reach: Array
    tuned: Fit
    whiteners: Array

    @property
    def design(self) -> Array:
        """Every column that the readout multiplies."""
        return jnp.vstack([self.rule, self.bumps])


def survey(problem: Problem, fit: Fit, tuning: Any) -> Survey:
    """Evaluates a fit, and with `tuning` tunes its curves on a quadratic model of the deviance."""
    # The columns are a stage of their own, since only they repay the compiler's optimisations.
    return _survey(problem, fit, rule_columns(problem, fit.knots), tuning)


@compiled(cold=True)
def _survey(problem: Problem, fit: Fit, rule: Array, tuning: Array) -> Survey:
    fit = constrain(problem, fit)
    bumps, outputs = evaluate(problem, rule, fit)
    noise = estimate_noise(problem, fit, bumps, outputs)
    found, design = errors(problem, outputs, noise), jnp.vstack([rule, bumps])
    grams = lax.map(
        lambda curvature: problem.inner(design * curvature[None], design), found.curvature
    )
    gradients = problem.inner(found.score, design)
    inflation = dispersion(problem, *found[1:], design)

    # The sums of squares that the bends of each curve hold, and each bump.
    alone = grams.diagonal(axis1=1, axis2=2)
    squares, sizes = (alone * fit.readout**2).sum(axis=0), fit.used.sum(axis=1)
    bent, held = fit.of_curves(squares)[:, :BENDS, 0].sum(axis=1), squares[len(rule) :]
    lies_along = fit.used[:, problem.layout.inputs] & (sizes[:, None] == 1)
    # Bumps on the same input count too, or one could lower the bar by taking part of the curve.
    least_gain = _LEAST_GAIN * (bent + matmul(held, lies_along))

    def tune(state: tuple[Any, ...]) -> tuple[Any, ...]:
        rounds, variances, *_ = state
        trial = constrain(problem, fit._replace(variances=variances))
        whiteners, readout, score, curvature = lax.map(
            lambda output: _newton(free_columns(problem, trial), *output),
            (grams, gradients, penalties(problem, trial, noise), fit.readout, trial.readout),
        )
        tried = _VARIANCES[None, None]
        ratios = curvature[..., None] * tried
        gains = (score**2 / inflation[None])[..., None] * tried / (1 + ratios)
        evidence = (gains - problem.independent_share * jnp.log1p(ratios)).sum(axis=0)
        evidence = matmul(_TERMS.T, fit.of_curves(evidence))
        margins = evidence.max(axis=2) - problem.term_prices - least_gain[:, None]
        present = variances[:, BENDS - 1 :]
        # Two terms may stand in for each other, so only the weakest is turned off at once.
        weakest = jnp.where(present > 0, margins, jnp.inf).argmin()
        stays = np.arange(present.size).reshape(present.shape) != weakest
        # Only the first round turns terms on, or a doubtful one could go on and off for ever.
        needed = (margins > 0) & ((present > 0) | (rounds == 0))
        best = jnp.where(needed, jnp.take(_VARIANCES, evidence.argmax(axis=2)), present * stays)
        # The first round only proposes variances; a later one goes on if it has switched a term.
        changed = ((best > 0) != (present > 0)) | ((rounds == 0) & (best != present))
        rounds = jnp.where(changed.any() & tuning, rounds + 1, _MOST_ROUNDS)
        return rounds, matmul(best, _TERMS.T), trial._replace(readout=readout), whiteners

    start = 0, fit.variances, fit, grams
    *_, tuned, whiteners = lax.while_loop(lambda state: state[0] < _MOST_ROUNDS, tune, start)
    if problem.classify:
        step = tuned.readout - fit.readout
        step /= (jnp.abs(matmul(step, design)).max() / _LONGEST_STEP).clip(1)
        tuned = tuned._replace(readout=fit.readout + step)

    # A curve pays for its degrees of freedom, and for the volume of its prior that the rows reject.
    ratios = fit.of_curves(alone.T) * fit.variances[..., None]
    of_terms = matmul((jnp.log1p(ratios) + ratios / (1 + ratios)).sum(axis=2), _TERMS)
    cost = (problem.independent_share * of_terms + problem.term_prices).sum(where=of_terms > 0)
    cost += (problem.bump_price * fit.active + problem.input_price * sizes).sum()
    # No price buys a bump on a single input that its curve dwarfs or cancels.
    wald = (fit.heights**2 / nonzero(sum_of_squares(whiteners[..., len(rule) :], axis=1))).sum(0)
    own_share, beside = wald / nonzero(held), matmul(lies_along, bent)
    slight = (held < _LEAST_SIZE * beside) | ((beside > 0) & (own_share < _LEAST_OWN))
    cost = jnp.where(slight.any() & ~problem.all_units, jnp.inf, cost)
    reaches = reach(problem, fit, bumps, own_share) * ~problem.all_units
    return Survey(fit, rule, bumps, outputs, noise, found, cost, wald, reaches, tuned, whiteners)


def _newton(
    free: Array, gram: Array, gradient: Array, penalty: Array, origin: Array, start: Array
) -> tuple[Array, ...]:
    """Minimises one output's quadratic model, centred at `origin`, over the `free` columns.

    Returns:
        The whitener and the best readout. Then each column's score and curvature if it were left
        out, and all the other free columns made up for it as well as they can.
    """
    whitener = inverse_factor(gram + jnp.diag(penalty + 1e-6), free)
    downhill = gradient + matmul(gram, origin - start) - penalty * start
    readout = start + matmul(matmul(whitener, downhill), whitener)
    precision, alone = 1 / nonzero(sum_of_squares(whitener, axis=0)), jnp.diag(gram)
    score = jnp.where(free, precision * readout, gradient + matmul(gram, origin - readout))
    known = sum_of_squares(matmul(whitener, gram), axis=0)
    curvature = jnp.where(free, precision - penalty, alone - known)
    # Rounding leaves only about four digits of either difference.
    return whitener, readout, score, curvature.clip(1e-4 * alone)
