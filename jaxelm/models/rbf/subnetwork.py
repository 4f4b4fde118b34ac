"""Training one of `fit_rbf`'s subnetworks.

The loss is that of `train` with pooled widths, and for regression with a solved readout. It is
written out here because it need only serve one small batch of radial units: their features are made
once for each step, and neither the distances nor the solve need `train`'s care about rounding.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_factor, cho_solve

from jaxelm.basis.radial_units import Radial
from jaxelm.core.data import Inputs, Rows
from jaxelm.core.status import Status, first_failure
from jaxelm.core.trees import all_finite, select
from jaxelm.geometry.distances import rough_distances
from jaxelm.geometry.kernels import apply_kernel, profile
from jaxelm.linalg.products import (
    epsilon,
    gram_blocks,
    identity,
    join_gram,
    matmul,
    safe_sqrt,
    sum_of_squares,
    thin_matmul,
)
from jaxelm.models.rbf.preparation import IGNORED, Prepared, Units, starting_units
from jaxelm.runtime.chunks import map_chunks
from jaxelm.runtime.stages import compiled
from jaxelm.training.batches import Batches, make_batches
from jaxelm.training.descent import Point, Run
from jaxelm.training.forms import Form, as_form, with_pooling
from jaxelm.training.parameters import Params

# The most rows that one step sees: for regression, and for a classifier.
_BATCH_ROWS, _LOGIT_BATCH_ROWS = 1024, 128
# Under a prior of about unit variance on each coefficient, a regression's penalty is the noise.
_PENALTY_PER_NOISE = 1.2
# Classes that hardly overlap need large logits, so a classifier's penalty is this factor times the
# noise to the power 1.5. The least one keeps the logits finite where the classes can be separated.
_LOGIT_PENALTY, _LEAST_LOGIT_PENALTY = 0.15, 1e-4
# A classifier's logits need large coefficients, so these move this many times faster than the rest.
_LOGIT_PACE = 4.0
# `train`'s `pool_widths`, for each unit of the inputs' total variance.
_POOLING = 0.15
# Lower bounds on the penalty, in multiples of machine epsilon. The first is for a subnetwork's
# readout. The second, times the root of the units, is for each row in a training step: below it,
# the Cholesky factor of the normal equations can be NaN.
_LEAST_PENALTY, _LEAST_STEP_PENALTY = 960, 16
# The Gram matrix is made in blocks of this many units. With 256 units on a CPU, a step then took a
# seventh less time than with one product, and less than with blocks of 128.
_BLOCK = 64
# A run has diverged if its loss ends above both ten times its start and half that of a constant.
# These round figures are generous, since one batch measures both, and it may hold an outlier.
_FAR_ABOVE, _HARMLESS_LOSS = 10, 0.5


class Subnetwork(NamedTuple):
    """A model of the standardised or 0/1 targets.

    Attributes:
        units: its radial units.
        coef: `(inputs + units, outputs)`, for the linear rule and then for the units.
        intercept: `(outputs,)`.
        status: of its training or its solve.
    """

    units: Units
    coef: Any
    intercept: Any
    status: Array


class Task(NamedTuple):
    """A subnetwork's training problem.

    Attributes:
        batches: of the warped inputs that it sees, and the targets. The rows that it holds out have
            weight zero.
        inputs: the indices of those inputs.
        form: its units, as their start and the changes that training moves.
        alpha: the penalty on its readout, for each row.
        pooling: the penalty on the changes to widths that its units do not share.
        steps: how many steps it takes. The batches then start again, for the final loss.
    """

    batches: Batches
    inputs: Array
    form: Form
    alpha: Array
    pooling: Array
    steps: Array


@compiled(cold=True)
def init(
    prepared: Prepared, index: Array, noise: Array, steps: Array
) -> tuple[Task, Params, Array]:
    """A subnetwork's task, its first parameters, and its penalty on all rows.

    Unless a penalty was given, it follows `noise`: the share of the targets' variance that earlier
    subnetworks left unexplained on held-out rows.
    """
    (_, targets, weights), layout, draws = prepared.rows, prepared.layout, prepared.draws[index]
    weights = jnp.where(prepared.held_out(index), 0, weights)
    rows = Rows(Inputs(prepared.warped), targets, weights / weights.sum())
    inputs = _screened(rows, draws.shape[1] - 1, index)
    rows = rows._replace(x=Inputs(prepared.warped[:, inputs]))
    spread = jnp.minimum(prepared.spread, len(inputs))
    units = starting_units(rows, spread, draws, jnp.asarray(layout.present)[index])
    form = as_form(Radial(prepared.warp, *units, layout.kernel))

    params, alpha, eps = form.changes, prepared.alpha, epsilon(noise)
    if layout.classify:
        coef = jnp.zeros((len(draws), targets.shape[1]), noise.dtype)
        params = params | {"coef": coef, "intercept": jnp.log(prepared.class_shares)}
        alpha = _LOGIT_PENALTY * noise**1.5 + _LEAST_LOGIT_PENALTY if alpha is None else alpha
        size, per_row = _LOGIT_BATCH_ROWS, alpha / prepared.size
    else:
        alpha = _PENALTY_PER_NOISE * noise if alpha is None else alpha.mean()
        size, alpha = _BATCH_ROWS, jnp.maximum(alpha, _LEAST_PENALTY * eps)
        least = _LEAST_STEP_PENALTY * len(draws) ** 0.5 * eps
        per_row = jnp.maximum(alpha / jnp.minimum(prepared.size, size), least)
    # One of the uniform draws also seeds the batches, as 32 bits.
    seed = (draws[0, 0] * 2.0**32).astype(np.uint32)
    pooling = _POOLING * spread / prepared.size
    return (
        Task(make_batches(rows, size, seed), inputs, form, per_row, pooling, steps),
        params,
        alpha,
    )


def objective(task: Task, params: Params, step: Array) -> Point:
    """The loss and its gradient on one step's batch. The last point is judged on the first batch.

    A classifier's readout is among its parameters. That of a regression is solved first, and as the
    loss is stationary in it, the gradient need not pass through the solve.
    """
    (z, _), targets, weights = batch = task.batches(step % task.steps)
    classify = "coef" in params

    def features(params: Params) -> Array:
        """`(units, rows)`."""
        units = task.form.with_parameters(params).current()
        if profile(units.kernel).cusp:
            # At a cusp, the rounding of a distance near zero would spoil the gradient.
            return units.expand(z).T
        return apply_kernel(units.kernel, rough_distances(z, units.locations, units.log_widths))

    solved = None if classify else _ridge(features(params), batch, task.alpha)

    def loss(params: Params) -> Array:
        coef, intercept = solved or (_LOGIT_PACE * params["coef"], params["intercept"])
        outputs = thin_matmul(coef.T, features(params)).T + intercept[None]
        errors = -targets * jax.nn.log_softmax(outputs) if classify else (outputs - targets) ** 2
        total = (matmul(weights, errors) + task.alpha * sum_of_squares(coef, axis=0)).sum()
        total = total if classify else total / len(intercept)
        return with_pooling(total, task.form.with_parameters(params), task.pooling)

    return Point(*jax.value_and_grad(loss)(params))


@compiled(cold=True)
def finish(prepared: Prepared, task: Task, run: Run, losses: Array) -> Subnetwork:
    """The trained subnetwork on all inputs. A regression's readout is left to be solved.

    If the run diverged, the subnetwork is flagged, and is the best one that the run met.
    """
    highest = jnp.maximum(_FAR_ABOVE * losses[0], _HARMLESS_LOSS)
    good = all_finite(run.params) & (losses[-1] <= highest)
    params = select(good, run.params, run.best.params)
    units, inputs = task.form.with_parameters(params).current(), prepared.warped.shape[1]
    blank = jnp.zeros((len(units.locations), inputs), losses.dtype)
    centers = blank.at[:, task.inputs].set(units.locations)
    log_widths = (blank + IGNORED).at[:, task.inputs].set(units.log_widths)
    coef = params.get("coef")
    coef = None if coef is None else jnp.pad(_LOGIT_PACE * coef, [(inputs, 0), (0, 0)])
    status = first_failure((good, Status.DIVERGED))
    return Subnetwork((centers, log_widths), coef, params.get("intercept"), status)


def _ridge(features: Array, rows: Rows, alpha: Array) -> tuple[Array, Array]:
    """The best coefficients and intercept for `(units, rows)` features, by the normal equations."""
    _, targets, weights = rows
    means, target_means = (features * weights[None]).sum(axis=1), matmul(weights, targets)
    # Centred features round less, and take the intercept out of the equations.
    centred = (features - means[:, None]) * safe_sqrt(weights)[None]
    gram = join_gram(gram_blocks(*jnp.split(centred, np.arange(_BLOCK, len(centred), _BLOCK))))
    right = thin_matmul((targets - target_means[None]).T * weights[None], features.T).T
    coef = cho_solve(cho_factor(gram + alpha * identity(gram), lower=True), right)
    return coef, target_means - matmul(means, coef)


def _screened(rows: Rows, most: int, subnetwork: Array) -> Array:
    """The indices of the inputs that matter most.

    An input's score is its squared correlation with the targets (Fan and Lv, 2008), plus that of
    its best product with any input, itself included. So interactions and symmetric effects count.
    """
    (z, _), targets, weights = rows
    if z.shape[1] == most:
        return jnp.arange(most)
    centred = weights[:, None] * (targets - matmul(weights, targets)[None])
    # Products cost inputs² for each row and output, so the subnetworks take the outputs in turn.
    partners = z * centred[:, subnetwork % centred.shape[1], None]

    def score(columns: Array) -> Array:
        alone, paired = matmul(columns, centred), matmul(columns, partners)
        return sum_of_squares(alone, axis=1) + jnp.square(paired).max(axis=1)

    return jax.lax.top_k(jax.lax.stop_gradient(map_chunks(score, z.T, most)), most)[1]
