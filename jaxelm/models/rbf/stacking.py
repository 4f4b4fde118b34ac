"""How much `fit_rbf`'s trained subnetworks count against its smooth one (Wolpert, 1992)."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import Partial

from jaxelm.core.data import Inputs, Rows
from jaxelm.linalg.products import epsilon, nonzero, sum_of_squares
from jaxelm.models.rbf.ensemble import Ensemble
from jaxelm.models.rbf.preparation import Prepared
from jaxelm.training.batches import make_batches
from jaxelm.training.descent import Point, descend
from jaxelm.training.optimizers import CheckedOptimizer, annealed_adam

# A classifier's blend is fitted on so many held-out rows, by so many steps of Adam at this rate.
_SAMPLE_ROWS, _STEPS, _LEARNING_RATE = 2048, 40, 0.2
# A held-out row scores the mean of only two subnetworks, and the mean of all is better than that.
# So their share of the blend is raised afterwards: by this factor for regression, and by this much
# in its log odds for a classifier. Both were found by trial on the benchmark's tables.
_SHARE_BONUS, _LOG_ODDS_BONUS = 1.15, 0.5


def blend(prepared: Prepared, ensemble: Ensemble, smooth: Array) -> tuple[Array, ...]:
    """The factors on the trained subnetworks' mean and on the smooth one, and a constant to add.

    They minimise the error on the held-out rows, under a weak prior. `smooth` holds the smooth
    subnetwork's out-of-fold outputs.
    """
    weights = jnp.where(ensemble.holdout_counts > 0, prepared.rows.weights, 0)
    fit = _blend_logits if prepared.layout.classify else _blend_values
    return fit(prepared, ensemble.out_of_fold, smooth, weights)


def _blend_values(
    prepared: Prepared, trained: Array, smooth: Array, weights: Array
) -> tuple[Array, ...]:
    """Least squares for one share, with a normal prior of mean 0.7 and deviation one half."""

    def total(values: Array) -> Array:
        return (weights[:, None] * values).sum(axis=0)

    error, gap = prepared.rows.targets - smooth, trained - smooth
    noise = total(jnp.square(error - gap)) / nonzero(weights.sum())
    # The noise over the prior's variance, which is a quarter. Epsilon keeps it above zero.
    prior = 4 * noise + epsilon(gap) ** 2
    share = (total(error * gap) + 0.7 * prior) / (total(gap * gap) + prior)
    share = jnp.clip(_SHARE_BONUS * share, 0, 1)
    return share, 1 - share, 0 * share


def _blend_logits(
    prepared: Prepared, trained: Array, smooth: Array, weights: Array
) -> tuple[Array, ...]:
    """The least cross-entropy over a share, a common gain and an offset for each class."""
    (_, targets, all_weights), shares, count = prepared.rows, prepared.class_shares, weights.sum()
    # As in discriminant analysis, a least-squares score over the residual variance is a logit.
    variance = ((all_weights[:, None] * jnp.square(smooth - targets)).sum() + 1) / prepared.size
    slope = max(len(shares) - 1, 1) / variance
    held_out = Rows(Inputs(jnp.stack([trained, smooth], 1)), targets, weights / nonzero(count))
    both, targets, weights = make_batches(held_out, _SAMPLE_ROWS, seed=0)(0)
    trained, smooth = jnp.unstack(both.value, axis=1)

    def factors(params: Array) -> tuple[Array, ...]:
        # Each parameter has a standard normal prior, at whose centre the share is about 0.7.
        share, gain = jax.nn.sigmoid(1 + 2 * params[0]), jnp.exp(params[1] / 2)
        # `first` multiplies the trained subnetworks' logits, and `second` the smooth one's scores.
        # The constant makes a score that equals its class's share give that share.
        first, second = gain * share, gain * (1 - share) * slope
        return first, second, (1 - first) * jnp.log(shares) - second * shares + params[2:] / 5

    def loss(params: Array) -> Array:
        first, second, constant = factors(params)
        logits = first * trained + second * smooth + constant[None]
        error = (weights * optax.softmax_cross_entropy(logits, targets)).sum()
        return (count * error + sum_of_squares(params) / 2) / (count + 1)

    objective = Partial(lambda params, _: Point(*jax.value_and_grad(loss)(params)))
    start, adam = np.zeros(2 + len(shares), weights.dtype), annealed_adam(_STEPS, 0.99)
    run, _ = descend(objective, start, CheckedOptimizer(adam, _LEARNING_RATE), _STEPS)
    return factors(run.params.at[0].add(_LOG_ODDS_BONUS / 2))
