"""Multinomial logistic regression on any basis, by Newton's method."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.scipy.sparse.linalg import cg
from jax.typing import ArrayLike

from jaxelm.basis.base import Basis, count_units, evaluate
from jaxelm.basis.combined import captured
from jaxelm.core import checks
from jaxelm.core.data import Data, Inputs, Rows, as_data
from jaxelm.core.status import Outcome, Status, first_failure
from jaxelm.core.trees import (
    all_finite,
    all_non_negative,
    cast,
    float_type,
    nan_unless,
    record,
    select,
)
from jaxelm.linalg.products import (
    epsilon,
    gram_blocks,
    inverse_factor,
    join_gram,
    matmul,
)
from jaxelm.model import Model
from jaxelm.runtime.chunks import chunk_rows, map_chunks, sum_chunks
from jaxelm.runtime.stages import compiled, constant, repeat, staged
from jaxelm.table.naming import by_name
from jaxelm.training.line_search import backtrack
from jaxelm.training.objective import shared_rows, sum_over_rows

ALPHA = 0.1
# Conjugate gradients end a Newton step when its residual has fallen to this fraction, since the
# next step corrects it, or else after so many iterations.
_STEP_TOLERANCE, _CG_STEPS = 0.1, 250
# A step must bring this part of the fall that its slope promises: the textbook's Armijo constant.
_LEAST_FALL = 1e-4


@record
class SoftmaxInfo(Outcome):
    """How `fit_softmax` went.

    Attributes:
        status: a `Status`; `ok` says whether it is `OK`.
        loss: the model's `loss` at the given `alpha`.
        steps: how many Newton steps were taken.
    """

    loss: Array
    steps: Array


@by_name
def fit_softmax(
    basis: Basis,
    x: ArrayLike,
    y: ArrayLike,
    *,
    classes: int,
    alpha: ArrayLike = ALPHA,
    weights: ArrayLike | None = None,
    steps: int = 60,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, SoftmaxInfo]:
    """Fits a multinomial logistic regression on the features of a basis, by Newton's method.

    Minimises `Σ weights · cross-entropy + alpha · ‖coef‖²`. This is scikit-learn's
    `LogisticRegression` with `C = 1 / (2·alpha)`; for two classes, where that keeps one column,
    `C = 1 / alpha`. The result can be differentiated in the basis, `x`, `alpha` and `weights`.
    With `alpha=0`, classes that can be separated have no best readout, and give `NOT_CONVERGED`.

    Args:
        basis: any basis; it stays as it is.
        x: the inputs, of shape `(rows, inputs)` or `(rows,)`.
        y: `(rows,)` labels from 0 to `classes − 1`.
        classes: the number of classes.
        alpha: the penalty, which spares the intercept. It may be traced.
        weights: `(rows,)`, zero or more. `None` counts every row once.
        steps: the most Newton steps to take.
        max_bytes: refuse work that needs more memory than this.

    Returns:
        `(model, info)`. `model.coef` is `(units, classes)`, and `info` is a `SoftmaxInfo`.

    Example:
        >>> x, y = np.arange(6.0), np.array([0, 0, 1, 0, 1, 1])
        >>> model, info = je.fit_softmax(je.basis.linear(x), x, y, classes=2)
        >>> print(info.ok, je.predict_label(model, x))
        True [0 0 0 1 1 1]
    """
    data = as_data(x, y, weights, checks.size("classes", classes))
    basis = captured(basis, data.x)
    units = count_units(basis, data.x)
    needed = 6 * units**2 * float_type(basis, data.x).itemsize
    checks.memory(f"A softmax readout on {units:,} units", needed, max_bytes, "Use train")
    alpha = checks.non_negative_number("alpha", alpha)
    return _fit_softmax(basis, data.padded(), alpha, checks.size("steps", steps))


class _Objective(NamedTuple):
    """The penalised mean cross-entropy of a *readout*: `coef`, with the intercept as a last row.

    Attributes:
        basis: gives the features.
        rows: the data, with weights that sum to one.
        means: the features' means. The readout acts on centred features, which round less.
        penalties: `(units + 1, 1)`, the penalty on each row of the readout.
    """

    basis: Basis
    rows: Rows
    means: Array
    penalties: Array

    def design(self, x: Inputs) -> Array:
        """The centred features, beside a column of ones."""
        centred = evaluate(self.basis, x) - self.means[None]
        return jnp.pad(centred, ((0, 0), (0, 1)), constant_values=1)

    def sum(self, term: Callable[[Array, Array, Array], Any], per_row: Array) -> Any:
        """The sum over chunks of `term(design, per_row, weights)`."""
        return sum_chunks(
            lambda chunk, weights: term(self.design(chunk[0]), chunk[1], weights[:, None]),
            (self.rows.x, per_row),
            self.rows.weights,
            chunk_rows(len(self.means), least=256),
        )

    def logits(self, readout: Array) -> Array:
        """`(rows, classes)`."""
        size = chunk_rows(len(self.means))
        return map_chunks(lambda x: matmul(self.design(x), readout), self.rows.x, size)

    def loss(self, readout: Array, logits: Array) -> Array:
        """The objective, given the readout's logits."""
        errors = optax.softmax_cross_entropy(logits, self.rows.targets)
        return (self.rows.weights * errors).sum() + (self.penalties * readout**2).sum()

    def pull_back(self, rule: Callable[..., Array], per_row: Array, readout: Array) -> Array:
        """`designᵀ @ (weights · rule(design @ readout, per_row))`, plus the penalty's gradient."""

        def term(design: Array, own: Array, weights: Array) -> Array:
            return matmul((weights * rule(matmul(design, readout), own)).T, design)

        return self.sum(term, per_row).T + 2 * self.penalties * readout

    def gradient(self, readout: Array) -> Array:
        """The objective's gradient, in one pass."""
        return self.pull_back(lambda z, y: jax.nn.softmax(z) - y, self.rows.targets, readout)

    def whitener(self, probabilities: Array) -> Array:
        """A matrix `W` for which `W H Wᵀ` is near the identity; `H` is the mean Hessian."""

        def term(design: Array, p: Array, weights: Array) -> Any:
            return gram_blocks(
                (design * jnp.sqrt(weights * (p * (1 - p)).mean(1, keepdims=True))).T
            )

        hessian = join_gram(self.sum(term, probabilities))
        return inverse_factor(hessian + 2 * jnp.diag(self.penalties[:, 0]))


class _Progress(NamedTuple):
    """The readout so far, the preconditioner of its last step, and whether to take another."""

    readout: Array
    whitener: Array
    steps: Any = 0
    converged: Any = False
    going: Any = True


@staged()
def _fit_softmax(basis: Basis, data: Data, alpha: Array, steps: int) -> tuple[Model, SoftmaxInfo]:
    objective, valid, start = _init(basis, data, alpha)
    # Only the minimum is differentiated, and not the steps to it.
    end = repeat(partial(_newton_step, constant(objective)), start, lambda now: now.going, steps)
    return _finish(objective, valid, end)


@compiled()
def _init(basis: Basis, data: Data, alpha: Array) -> tuple[_Objective, Array, _Progress]:
    """The objective, whether the arguments are valid, and a readout of zeros."""
    dtype, units = float_type(basis, data.x), count_units(basis, data.x)
    basis, alpha = cast((basis, alpha), dtype)
    valid = data.rows(dtype).valid & all_non_negative(alpha)
    rows, total_weight = shared_rows(data, dtype)
    means = sum_over_rows(lambda x, _, weights: matmul(weights, evaluate(basis, x)), rows, units)
    penalties = alpha / total_weight * (jnp.arange(units + 1) < units)[:, None]
    start = _Progress(jnp.zeros((units + 1, data.classes), dtype), jnp.eye(units + 1, dtype=dtype))
    return _Objective(basis, rows, constant(means), penalties), valid, start


@compiled()
def _newton_step(objective: _Objective, now: _Progress) -> _Progress:
    """One step, shortened until it helps. In a sweep, a fit that has stopped stays as it is."""
    logits = objective.logits(now.readout)
    loss, probabilities = objective.loss(now.readout, logits), jax.nn.softmax(logits)
    whitener = objective.whitener(probabilities)
    gradient = objective.gradient(now.readout)
    hessian_times = partial(objective.pull_back, _softmax_change, probabilities)
    move = -_solve(hessian_times, gradient, whitener, _STEP_TOLERANCE, _CG_STEPS)
    shift, promised = objective.logits(move), -(gradient * move).sum()

    # A little above the rounding of the loss itself.
    tolerance = epsilon(loss) ** 0.7
    # Strictly less: where the loss has rounded to zero, the classes are separable.
    converged = abs(promised) < tolerance * loss
    # With one class the loss falls for ever, but the probabilities are right once it is small.
    converged |= (objective.rows.targets.any(axis=0).sum() == 1) & (loss < tolerance)
    length = backtrack(
        lambda length: objective.loss(now.readout + length * move, logits + length * shift),
        loss * (1 + tolerance * converged),
        _LEAST_FALL * promised,
    )
    readout = jnp.where(length > 0, now.readout + length * move, now.readout)
    moved = _Progress(readout, whitener, now.steps + 1, converged, ~converged & (length > 0))
    return select(now.going, moved, now)


@compiled()
def _finish(objective: _Objective, valid: Array, end: _Progress) -> tuple[Model, SoftmaxInfo]:
    """The model, with the derivative that keeps the objective's gradient at zero."""
    # A derivative has no later step to correct it, so its system is solved closely.
    tolerance = epsilon(end.readout) ** 0.6
    solve = partial(_solve, whitener=end.whitener, tolerance=tolerance, steps=4 * _CG_STEPS)
    solve_tangent = partial(lax.custom_linear_solve, solve=solve, symmetric=True)
    readout = lax.custom_root(objective.gradient, end.readout, lambda _, at: at, solve_tangent)

    loss = objective.loss(readout, objective.logits(readout))
    coef = nan_unless(valid, readout[:-1])
    intercept = readout[-1] - matmul(objective.means, coef)
    model = Model(objective.basis, coef, intercept, jnp.ones_like(loss), len(intercept))
    status = first_failure(
        (valid, Status.BAD_INPUT),
        (all_finite((model, loss)), Status.NOT_FINITE),
        (end.converged, Status.NOT_CONVERGED),
    )
    return model, SoftmaxInfo(status, loss, end.steps)


def _softmax_change(change: Array, probabilities: Array) -> Array:
    """What a small `change` of the logits does to their `probabilities`."""
    return probabilities * (change - (probabilities * change).sum(axis=1, keepdims=True))


def _solve(
    hessian: Callable[[Array], Array], right: Array, whitener: Array, tolerance: Any, steps: int
) -> Array:
    """Conjugate gradients in whitened coordinates, among readouts that sum to zero over classes.

    Adding one number to every logit changes nothing, so the Hessian is singular outside them.
    """

    def times(matrix: Array, v: Array) -> Array:
        return matmul(matrix, v - v.mean(axis=1, keepdims=True))

    def whitened(v: Array) -> Array:
        return times(whitener, hessian(times(whitener.T, v))) + v.mean(axis=1, keepdims=True)

    return times(whitener.T, cg(whitened, times(whitener, right), tol=tolerance, maxiter=steps)[0])
