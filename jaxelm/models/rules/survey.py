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
from jaxelm.linalg.products import matmul, nonzero, sum_of_squares
from jaxelm.models.rules.curves import Layout, rule_columns
from jaxelm.models.rules.objective import (
    Errors,
    Fit,
    Problem,
    constrain,
    design_effect,
    dispersion,
    errors,
    estimate_noise,
    evaluate,
    free_columns,
    independent_share,
    inverse_factor,
    penalties,
)
from jaxelm.runtime.stages import compiled

# The term to which each column of a curve belongs, and one column of each term.
_TERM = np.r_[[0] * BENDS, 1 : 1 + STEPS].astype(np.int32)
_ONE_OF_EACH = slice(BENDS - 1, None)
# The variances that are tried, in those of the targets. Neighbours differ by a factor of 2.3.
_VARIANCES = np.geomspace(1e-12, 300, 41, dtype=np.float32)
_MOST_SWITCHES = 20
# The prior of a term costs at most this deviance for each output. Otherwise a bump could pay its
# way by making a wavy curve a little smoother.
_MOST_COST = 50.0
# The bends miss a kink or a noise-free curve by a little, and that is no finding. In shares of
# their sum of squares, a step must gain the first, and a bump on that input alone must hold the
# second. Both are a few times what planted kinks left.
_LEAST_GAIN, _LEAST_SIZE = 5e-4, 0.03
# A bump on one input that holds a fifth of evenly spread rows is above a tenth of its height on
# nearly this share of them. What is broader belongs to a curve.
_MOST_FLANK = 0.38
# Newton's step overshoots where a classifier is sure, so it moves no logit further than this.
_LONGEST_STEP = 3.0


class Prices(NamedTuple):
    """The deviance that a bump must gain, each input that it uses, and each term of each curve."""

    bump: Array
    input: Array
    terms: Array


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
    tuned: Fit
    whiteners: Array

    @property
    def design(self) -> Array:
        """Every column that the readout multiplies."""
        return jnp.concatenate([self.rule, self.bumps])


def survey(problem: Problem, layout: Layout, prices: Prices, fit: Fit, tuning: bool) -> Survey:
    """Evaluates a fit, and with `tuning` tunes its curves on a quadratic model of the deviance."""
    # The columns are a stage of their own, since only they repay the compiler's optimisations.
    return _survey(problem, layout, prices, fit, rule_columns(problem, layout, fit.steps), tuning)


@compiled(cold=True)
def _survey(
    problem: Problem, layout: Layout, prices: Prices, fit: Fit, rule: Array, tuning: Array
) -> Survey:
    fit = constrain(problem, fit)
    bumps, outputs = evaluate(problem, rule, fit.params)
    noise = estimate_noise(problem, fit.params, bumps, outputs)
    found, design = errors(problem, outputs, noise), jnp.concatenate([rule, bumps])
    weighted, curves = design * problem.weights[None], slice(problem.plain.shape[1], len(rule))
    grams = lax.map(lambda curvature: matmul(weighted * curvature[None], design.T), found.curvature)
    gradients = matmul(found.score, weighted.T)
    inflation = column_dispersion(problem, found, rule[curves])

    def by_term(values: Array) -> Array:
        """Sums over the outputs, and over the columns of each term."""
        values = values.sum(axis=-2).reshape(*values.shape[:-2], -1, len(_TERM))
        return matmul(values, np.eye(1 + STEPS, dtype=values.dtype)[_TERM])

    alone = jnp.diagonal(grams, axis1=1, axis2=2)
    squares = alone * fit.params.readout**2
    bent, sizes = by_term(squares[:, curves])[:, :1], fit.used.sum(axis=1)
    own, held = fit.used[:, layout.inputs] & (sizes[:, None] == 1), squares[:, len(rule) :].sum(0)
    # Bumps on the same input count too, or one could lower the bar by taking part of the curve.
    least_gain = _LEAST_GAIN * (bent + (own.T * held[None]).sum(axis=1, keepdims=True))

    def tune(state: tuple[Any, ...]) -> tuple[Any, ...]:
        trial = constrain(problem, fit._replace(variances=state[1]))
        free, readout = free_columns(problem, trial), trial.params.readout
        whiteners, readout, score, curvature = lax.map(
            lambda output: _newton(free, *output),
            (grams, gradients, penalties(problem, trial, noise), fit.params.readout, readout),
        )
        score, curvature = (part[None, :, curves] for part in (score, curvature))
        tried = _VARIANCES[:, None, None]
        gains = score**2 * tried / (1 + curvature * tried) / inflation[None, None]
        evidence = by_term(gains - independent_share(problem) * jnp.log1p(curvature * tried))
        margins, present = (
            evidence.max(axis=0) - prices.terms - least_gain,
            trial.variances[:, _ONE_OF_EACH],
        )
        # Two terms may stand in for each other, so only the weakest is turned off at once.
        weakest = jnp.where(present > 0, margins, jnp.inf).argmin()
        stays = (present > 0) & (np.arange(present.size) != weakest).reshape(present.shape)
        best = jnp.asarray(_VARIANCES, present.dtype)[evidence.argmax(axis=0)]
        variances = jnp.where(margins > 0, best, present * stays)[:, _TERM]
        tuned = trial._replace(params=trial.params._replace(readout=readout))
        # The first round only proposes variances; a later one goes on if it has switched a term.
        switched = ((variances > 0) != (trial.variances > 0)).any()
        going = switched | ((state[0] == 0) & (variances != trial.variances).any())
        return jnp.where(going & tuning, state[0] + 1, _MOST_SWITCHES), variances, tuned, whiteners

    tuned, whiteners = lax.while_loop(
        lambda state: state[0] < _MOST_SWITCHES, tune, (0, fit.variances, fit, grams)
    )[2:]
    if problem.classify:
        step = tuned.params.readout - fit.params.readout
        step /= jnp.maximum(1, jnp.abs(matmul(step, design)).max() / _LONGEST_STEP)
        tuned = tuned._replace(params=fit.params._replace(readout=fit.params.readout + step))

    # A curve pays for its degrees of freedom, and for the volume of its prior that the rows reject.
    ratios = alone[:, curves] * fit.variances.reshape(1, -1)
    terms = by_term(jnp.log1p(ratios)).clip(max=_MOST_COST * len(ratios)) + by_term(
        ratios / (1 + ratios)
    )
    terms = jnp.where(terms > 0, independent_share(problem) * terms + prices.terms, 0)
    units = prices.bump * (sizes > 0) + prices.input * sizes
    slight = jnp.maximum(_LEAST_SIZE * (own * bent.T).sum(axis=1) - held, 0)
    broad = (problem.total(bumps > 0.1) > _MOST_FLANK * problem.count) & ~problem.all_units
    # A bump on one input must be no slight correction to a curve, and no curve in disguise.
    units += (sizes == 1) * (slight + problem.count * broad * (prices.terms < jnp.inf).any())
    cost = terms.sum() + units.sum()
    return Survey(fit, rule, bumps, outputs, noise, found, cost, tuned, whiteners)


def column_dispersion(problem: Problem, found: Errors, columns: Array) -> Array:
    """The `dispersion` of the score test on each of the `columns`."""
    squares, curvatures = (
        columns**2 * part.sum(0, keepdims=True) for part in (found.score**2, found.curvature)
    )
    return dispersion(problem, squares, curvatures, design_effect(problem, found.score, columns))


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
    return whitener, readout, score, jnp.maximum(curvature, 1e-4 * alone)
