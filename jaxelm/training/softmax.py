"""Multinomial logistic regression on any basis, by Newton's method."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.scipy.sparse.linalg import cg

from jaxelm.basis.base import Basis, check_basis, count_units, evaluate
from jaxelm.core import checks
from jaxelm.core.data import Data, Inputs, Rows, as_data
from jaxelm.core.status import Outcome, Status, first_failure
from jaxelm.core.trees import all_finite, cast, float_type, nan_unless, select
from jaxelm.linalg.products import gram_blocks, join_gram, matmul, nonzero
from jaxelm.model import Model
from jaxelm.runtime.chunks import chunk_rows, map_chunks, sum_chunks
from jaxelm.runtime.stages import compiled, repeat, staged
from jaxelm.training.objective import shared_rows

ALPHA = 0.1
_CG_STEPS = 250
_SHORTEST_STEP = 2.0**-20


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SoftmaxInfo(Outcome):
    """How `fit_softmax` went.

    Attributes:
        status: a `Status`; `ok` says whether it is `OK`.
        loss: the model's `loss` at the given `alpha`.
        steps: how many Newton steps were taken.
    """

    loss: Array
    steps: Array


def fit_softmax(
    basis: Basis,
    x: Any,
    y: Any,
    *,
    classes: int,
    alpha: Any = ALPHA,
    weights: Any = None,
    steps: int = 60,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, SoftmaxInfo]:
    """The readout that minimises `Σ weight·cross-entropy + alpha·‖coef‖²`.

    This is scikit-learn's multinomial `LogisticRegression` with `C = 1 / (2·alpha)`; for two
    classes, where that keeps one column, `C = 1 / alpha`. Derivatives are implicit. With
    `alpha=0`, classes that can be separated have no best readout, and give `NOT_CONVERGED`.

    Args:
        basis: any basis; it stays as it is.
        x: `(rows, inputs)` or `(rows,)`.
        y: `(rows,)` labels from 0 to `classes − 1`.
        classes: the number of classes.
        alpha: the penalty, which spares the intercept. It is traced.
        weights: one per row.
        steps: the most Newton steps to take.
        max_bytes: refuse work that needs more memory than this.

    Returns:
        `(model, info)`, with a `SoftmaxInfo`.
    """
    data = as_data(x, y, weights, checks.size("classes", classes))
    units = count_units(check_basis(basis), data.x)
    needed = 6 * units**2 * float_type(basis, data.x).itemsize
    checks.memory(f"A softmax readout on {units:,} units", needed, max_bytes, "Use train")
    alpha = checks.scalar("alpha", checks.non_negative("alpha", alpha))
    return _fit_softmax(basis, data.padded(), alpha, checks.size("steps", steps))


@staged()
def _fit_softmax(basis: Basis, data: Data, alpha: Array, steps: int) -> tuple[Model, SoftmaxInfo]:
    problem, valid, start = _begin(basis, data, alpha)
    # Only the minimum is differentiated, and not the steps to it.
    held, start = lax.stop_gradient((problem, start))
    end = repeat(partial(_newton_step, held), start, lambda now: now.going, steps)
    return _conclude(problem, valid, end)


@compiled()
def _begin(basis: Basis, data: Data, alpha: Array) -> tuple["_Problem", Array, "_Iterate"]:
    dtype = float_type(basis, data.x)
    basis, alpha = cast((basis, alpha), dtype)
    valid = data.rows(dtype).valid & (alpha >= 0) & (alpha < jnp.inf)
    rows, total_weight = shared_rows(data, dtype)
    problem = _pose(basis, rows, jnp.where(valid, alpha / total_weight, jnp.nan))
    count, logits = len(problem.penalties), jnp.zeros_like(rows.targets)
    readout = jnp.zeros((count, logits.shape[1]), dtype)
    loss, whitener = problem.loss(readout, logits), jnp.eye(count, dtype=dtype)
    flags = jnp.bool_(False), jnp.bool_(True)
    return problem, valid, _Iterate(readout, logits, loss, whitener, jnp.int32(0), *flags)


@compiled()
def _conclude(problem: "_Problem", valid: Array, end: "_Iterate") -> tuple[Model, SoftmaxInfo]:
    dtype, classes = end.readout.dtype, end.readout.shape[1]

    def solve_tangent(hessian: Callable[[Array], Array], change: Array) -> Array:
        tolerance = jnp.finfo(dtype).eps ** 0.6
        solve = partial(_solve, whitener=end.whitener, tolerance=tolerance, steps=4 * _CG_STEPS)
        return lax.custom_linear_solve(hessian, change, solve, symmetric=True)

    readout = lax.custom_root(problem.gradient, end.readout, lambda _, at: at, solve_tangent)
    coef, intercept = readout[:-1], readout[-1] - matmul(problem.means, readout[:-1])
    model = Model(
        problem.basis, *nan_unless(valid, (coef, intercept)), jnp.ones((), dtype), classes
    )
    status = first_failure(
        (valid, Status.BAD_INPUT),
        (all_finite((model, end.loss, problem.means)), Status.NOT_FINITE),
        (end.converged, Status.NOT_CONVERGED),
    )
    return model, SoftmaxInfo(status, problem.loss(readout), end.steps)


class _Problem(NamedTuple):
    """The objective, for a readout on centred features whose last row is the intercept."""

    basis: Basis
    rows: Rows
    means: Array
    penalties: Array

    def design(self, x: Inputs) -> Array:
        centred = evaluate(self.basis, x) - self.means[None]
        return jnp.pad(centred, ((0, 0), (0, 1)), constant_values=1)

    def sum(self, term: Callable[[Array, Array, Array], Any], per_row: Array) -> Any:
        """The sum over chunks of `term(design, per_row, weights)`."""

        def of_chunk(chunk: tuple[Inputs, Array], weights: Array) -> Any:
            return term(self.design(chunk[0]), chunk[1], weights[:, None])

        size = chunk_rows(len(self.means), least=256)
        return sum_chunks(of_chunk, (self.rows.x, per_row), self.rows.weights, size)

    def logits(self, readout: Array) -> Array:
        size = chunk_rows(len(self.means))
        return map_chunks(lambda x: matmul(self.design(x), readout), self.rows.x, size)

    def loss(self, readout: Array, logits: Array | None = None) -> Array:
        logits = self.logits(readout) if logits is None else logits
        errors = -(self.rows.targets * jax.nn.log_softmax(logits)).sum(axis=1)
        return (self.rows.weights * errors).sum() + (self.penalties * readout * readout).sum()

    def gradient(self, readout: Array) -> Array:
        def term(design: Array, targets: Array, weights: Array) -> Array:
            errors = jax.nn.softmax(matmul(design, readout)) - targets
            return matmul((weights * errors).T, design)

        return self.sum(term, self.rows.targets).T + 2 * self.penalties * readout

    def hessian_times(self, probabilities: Array, direction: Array) -> Array:
        def term(design: Array, p: Array, weights: Array) -> Array:
            change = matmul(design, direction)
            change = p * (change - (p * change).sum(axis=1, keepdims=True))
            return matmul((weights * change).T, design)

        return self.sum(term, probabilities).T + 2 * self.penalties * direction

    def rewhiten(self, probabilities: Array, whitener: Array) -> Array:
        """Whitens the Hessian's mean over classes.

        Working through the last whitener resolves directions that one Gram matrix would lose.
        """

        def term(design: Array, p: Array, weights: Array) -> Any:
            curvature = (p * (1 - p)).mean(axis=1, keepdims=True)
            design = jnp.sqrt(weights * curvature) * design
            return gram_blocks(matmul(whitener.T, design.T)), jnp.square(design).sum(axis=0)

        blocks, sizes = self.sum(term, probabilities)
        count, eps = len(whitener), jnp.finfo(whitener.dtype).eps
        # Below this floor a direction is rounding noise, which whitening must not raise.
        diagonal = 2 * self.penalties + (1e3 * eps) ** 2 * sizes[:, None]
        hessian = join_gram(blocks) + matmul(whitener.T, diagonal * whitener)
        lengths = jnp.sqrt(nonzero(jnp.diag(hessian)))
        shift = 16 * eps * count**0.5 * jnp.eye(count, dtype=whitener.dtype)
        factor = jnp.linalg.cholesky(hessian / jnp.outer(lengths, lengths) + shift)
        return solve_triangular(factor, whitener.T / lengths[:, None], lower=True).T


def _pose(basis: Basis, rows: Rows, alpha: Array) -> _Problem:
    units = count_units(basis, rows.x)
    means = sum_chunks(
        lambda x, weights: matmul(weights, evaluate(basis, x)),
        rows.x,
        rows.weights,
        chunk_rows(units),
    )
    penalties = alpha * (jnp.arange(units + 1) < units)[:, None]
    return _Problem(basis, rows, lax.stop_gradient(means), penalties)


class _Iterate(NamedTuple):
    readout: Array
    logits: Array
    loss: Array
    whitener: Array
    steps: Array
    converged: Array
    going: Array


@compiled()
def _newton_step(problem: _Problem, now: _Iterate) -> _Iterate:
    targets = problem.rows.targets
    tolerance = jnp.finfo(targets.dtype).eps ** 0.7
    one_class = targets.any(axis=0).sum() == 1
    probabilities = jax.nn.softmax(now.logits)
    whitener = problem.rewhiten(probabilities, now.whitener)
    gradient = problem.gradient(now.readout)
    move = -_solve(
        lambda v: problem.hessian_times(probabilities, v), gradient, whitener, 0.1, _CG_STEPS
    )
    shift, promised = problem.logits(move), -(gradient * move).sum()
    # Strictly less: where the loss has rounded to zero, the classes are separable.
    converged = jnp.abs(promised) < tolerance * now.loss
    converged |= one_class & (now.loss < tolerance)

    def loss_at(length: Array) -> Array:
        return problem.loss(now.readout + length * move, now.logits + length * shift)

    def too_long(length: Array) -> Array:
        enough = now.loss * (1 + tolerance * converged) - 1e-4 * length * promised
        return ~(loss_at(length) <= enough) & (length > _SHORTEST_STEP)

    length = lax.while_loop(too_long, lambda length: length / 2, jnp.ones((), move.dtype))
    stuck = length <= _SHORTEST_STEP
    readout = jnp.where(stuck, now.readout, now.readout + length * move)
    logits = jnp.where(stuck, now.logits, now.logits + length * shift)
    loss = problem.loss(readout, logits)
    moved = _Iterate(readout, logits, loss, whitener, now.steps + 1, converged, ~converged & ~stuck)
    return select(now.going, moved, now)


def _solve(
    hessian: Callable[[Array], Array], right: Array, whitener: Array, tolerance: Any, steps: int
) -> Array:
    """Conjugate gradients in whitened coordinates, among readouts that sum to zero over classes.

    Adding one number to every logit changes nothing, so the Hessian is singular outside them.
    """

    def unwhiten(v: Array) -> Array:
        return matmul(whitener, v - v.mean(axis=1, keepdims=True))

    def whiten(v: Array) -> Array:
        return matmul(whitener.T, v - v.mean(axis=1, keepdims=True))

    def whitened(v: Array) -> Array:
        return whiten(hessian(unwhiten(v))) + v.mean(axis=1, keepdims=True)

    return unwhiten(cg(whitened, whiten(right), tol=tolerance, maxiter=steps)[0])
