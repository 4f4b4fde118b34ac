"""How much `fit_rbf`'s trained members count against its smooth one (Wolpert, 1992)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxelm.geometry.scaling import draw_rows, running_weights
from jaxelm.linalg.products import nonzero
from jaxelm.models.rbf.members import Tally
from jaxelm.models.rbf.preparation import Table
from jaxelm.runtime.chunks import take_rows
from jaxelm.training.descent import Point, descend
from jaxelm.training.optimizers import annealed_adam

_JUDGED_ROWS, _STEPS = 2048, 40
# The rows judge pairs of members, and the mean of all is better than a pair. This much is added to
# the members' share: as a factor for values, and to its log odds for labels.
_GAIN, _ODDS = 1.15, 0.5


def stack(table: Table, tally: Tally, smooth: Array, classify: bool) -> tuple[Array, ...]:
    """Factors for the members' mean and for the smooth member, and a constant.

    They minimise the error on the rows that the members held out, under a weak prior. `smooth`
    holds the smooth member's outputs on each row, as if it had not seen that row.
    """
    weights = jnp.where(tally.judges > 0, table.rows.weights, 0)
    return (_for_labels if classify else _for_values)(table, tally.unseen, smooth, weights)


def _for_values(table: Table, members: Array, smooth: Array, weights: Array) -> tuple[Array, ...]:
    def total(values: Array) -> Array:
        return (weights[:, None] * values).sum(axis=0)

    error, gap = table.rows.targets - smooth, members - smooth
    # The prior on the share is 0.7, give or take a half.
    prior = (
        4 * total(jnp.square(error - gap)) / nonzero(weights.sum()) + jnp.finfo(gap.dtype).eps ** 2
    )
    share = (total(error * gap) + 0.7 * prior) / (total(gap * gap) + prior)
    share = jnp.clip(_GAIN * share, 0, 1)
    return share, 1 - share, 0 * share


def _for_labels(table: Table, members: Array, smooth: Array, weights: Array) -> tuple[Array, ...]:
    (_, targets, every), shares, count = table.rows, table.shares, weights.sum()
    # As in discriminant analysis, a least-squares score over the residual variance is a logit.
    variance = ((every[:, None] * jnp.square(smooth - targets)).sum() + 1) / table.size
    slope = max(len(shares) - 1, 1) / variance
    fractions = (np.arange(_JUDGED_ROWS, dtype=every.dtype) + 0.501) / _JUDGED_ROWS
    picks = draw_rows(running_weights(weights + (count == 0)), fractions)
    members, smooth, targets = (a.T for a in take_rows((members, smooth, targets), picks))

    def factors(params: Array) -> tuple[Array, ...]:
        # Each parameter has a standard normal prior.
        share, gain = jax.nn.sigmoid(1 + 2 * params[0]), jnp.exp(params[1] / 2)
        first, second = gain * share, gain * (1 - share) * slope
        return first, second, (1 - first) * jnp.log(shares) - second * shares + params[2:] / 5

    def loss(params: Array) -> Array:
        first, second, constant = factors(params)
        logits = first * members + second * smooth + constant[:, None]
        error = -(targets * jax.nn.log_softmax(logits, axis=0)).sum() / _JUDGED_ROWS
        return (count * error + jnp.square(params).sum() / 2) / (count + 1)

    def objective(params: Array, step: Array) -> Point:
        return Point(*jax.value_and_grad(loss)(params), params)

    start = np.zeros(2 + len(shares), every.dtype)
    best = descend(objective, start, annealed_adam(0.2, _STEPS), _STEPS).answer
    return factors(best.at[0].add(_ODDS / 2))
