"""Telling a local bump from a *wide* one, which is a piece of a smooth interaction.

Holding few rows does not make a bump local. Centred in a thin tail, or kept to a small group by a
yes/no input, it can be a ramp across all the rows that it touches, and cancel the slopes.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxelm.models.rules.objective import MOST_SHARE, responses
from jaxelm.models.rules.problem import IGNORED, Fit, Problem

# A bump is wide if its `reach` is above the first limit. That of 800 planted bumps was at most
# 0.45, and that of the first bump on a smooth interaction is mostly more. Further bumps would tile
# the interaction from just under that limit, so the second holds on the inputs of a wide bump.
_MOST_REACH, _MOST_SUSPECT_REACH = 0.45, 0.3
# The rows above half a bump's height must get this share of its effect, divided by the number of
# its inputs. That is about half of what evenly spread rows get, and planted bumps have more.
_LEAST_CORE = 0.4
# A bump is *distinct* if this share of its sum of squares is its own, which the rule and the other
# bumps cannot make up for. A planted one on a seventh of the rows is. Those that began to tile an
# interaction were not, nor was one that cancelled two curves of house prices.
_LEAST_DISTINCT = 0.45


def reach(problem: Problem, fit: Fit, bumps: Array, own_share: Array) -> Array:
    """Each bump's mean over the rows if it were twice as wide, apart from its yes/no inputs.

    It is 1 for a ramp, or a bump on too many rows. For a bump whose `own_share` makes it distinct,
    it is at most `_MOST_REACH`, unless that bump presses against the limit on its share of rows.
    """
    # A bump on yes/no inputs alone is measured as it is.
    continuous = fit.used & ~problem.binary[None]
    log_widths = jnp.where(continuous, fit.log_widths, IGNORED)
    values = jnp.where(
        continuous.any(axis=1)[:, None], responses(problem, fit.centers, log_widths), bumps
    )
    # Doubling a Gaussian's width takes its fourth root.
    found, share, core, effect = problem.mean(
        jnp.stack([values**0.25, values > 0.5, values * (values > 0.5), values])
    )
    distinct = (own_share > _LEAST_DISTINCT) & (share < 0.95 * MOST_SHARE)
    found = jnp.where(distinct, found.clip(max=_MOST_REACH), found)
    ramp = core * fit.used.sum(axis=1) < _LEAST_CORE * effect
    return jnp.where(ramp | (problem.mean(bumps > 0.5) > MOST_SHARE), 1, found)


def is_wide(fit: Fit, reaches: Array, suspect: Array) -> Array:
    """Which bumps are wide, given the `suspect` inputs, on which wide ones have been found."""
    shares_one = (fit.used & suspect[None]).any(axis=1)
    return reaches > jnp.where(shares_one, _MOST_SUSPECT_REACH, _MOST_REACH)


def main_inputs(problem: Problem, fit: Fit, unit: Array) -> Array:
    """The two inputs that narrow a bump most. If it has only one, that is named twice."""
    center, log_width = fit.centers[unit], fit.log_widths[unit]
    gaps = (problem.inputs - center[:, None]) * jnp.exp(-log_width)[:, None]
    pair = jnp.resize(problem.mean(jnp.exp(-(gaps**2) / 2)).argsort(), (2,))
    return jnp.where(log_width[pair] < IGNORED, pair, pair[0]).sort().astype(np.int32)
