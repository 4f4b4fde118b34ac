"""Ridge regression on a given matrix, and what every closed-form fit shares."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.core import checks
from jaxelm.core.data import Data, Inputs, as_targets, as_weights
from jaxelm.core.rounding import warn_if_rounded
from jaxelm.core.status import Outcome
from jaxelm.core.trees import all_non_negative, cast, float_type, nan_unless, record
from jaxelm.core.typing import Numbers
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.solver import METHODS, solve, working_bytes
from jaxelm.linalg.step3_solve.solution import Penalty, Solution
from jaxelm.runtime.stages import compiled, staged

# How many rows × outputs arrays a fit holds at its peak, as measured for 1,000 classes.
_TARGET_COPIES = 7


@record
class FitInfo(Outcome):
    """What a closed-form fit reports.

    Attributes:
        status: a `Status` value; `ok` says whether it is `OK`.
        alpha: the penalty used, given or chosen.
        error: an estimate of how far rounding moved the fitted values, relative to the targets.
            Above 1e-3 in float32, or 1e-6 in float64, the status is `INACCURATE`.
        freedom: the effective number of coefficients, the intercept aside. Past 64 units it is
            a randomised estimate, good to a few units. Derivatives hold it constant.
        evidence: the log marginal likelihood of the centred targets at this penalty, summed over
            the outputs, each at its likeliest noise. Larger is better, and it compares bases on the
            same rows. It is differentiable, and `-inf` without a penalty. Weights that are not
            repeats scale each target by their square root first.
    """

    alpha: Array
    error: Array
    freedom: Array
    evidence: Array


def ridge(
    a: Numbers,
    b: Numbers,
    alpha: Numbers | None,
    *,
    weights: Numbers | None = None,
    penalty_weights: Numbers | None = None,
    method: str = "auto",
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Array, FitInfo]:
    """Solves a ridge regression problem on a matrix of your own.

    Minimises `Σ weights · (a @ coef − b)² + alpha · Σ penalty_weights · coef²`, with no intercept
    and no scaling. The derivative is implicit, forward and reverse, in every array; a chosen
    penalty counts as a constant.

    Args:
        a: the matrix, of shape `(rows, columns)`: tall or wide, of any rank.
        b: the targets, of shape `(rows,)` or `(rows, outputs)`.
        alpha: the penalty, one for all outputs or one for each. Zero gives least squares, and on
            a singular problem its solution of least norm. `None` chooses one penalty for all
            outputs by the evidence.
        weights: `(rows,)`. Whole numbers act as repeated rows.
        penalty_weights: `(columns,)`. A zero leaves that column unpenalised.
        method: `"auto"` takes `"qr"` for small problems and `"sketch"` for large ones.
            `"sketch"` whitens the columns before it forms their Gram matrix, and falls back on
            `"qr"` if its error estimate asks for it. `"cholesky"` solves the plain normal
            equations: it is the fastest, squares the condition number, and is flagged where that
            matters. `"qr"` keeps a triangular factor of the rows, and is always stable. It reads
            the rank from an SVD whenever that is in doubt, so `"svd"` is another name for it.
            A wide problem is solved by QR in the span of its rows.
        max_bytes: work that needs more memory than this is refused.

    Returns:
        `(coef, info)`. `coef` has shape `(columns,)` or `(columns, outputs)`. Check `info.ok`.

    Example:
        >>> coef, info = je.ridge(jnp.eye(2), jnp.array([2.0, 4.0]), 1.0)
        >>> print(coef.round(3))
        [1. 2.]
    """
    a = checks.finite("a", a)
    if a.ndim != 2 or a.size == 0:
        raise ValueError(
            f"a has shape {a.shape}; expected (rows, columns), with at least one each."
        )
    warn_if_rounded("a", a, jnp.result_type(float))
    a, b = checks.to_float(a), as_targets(b, len(a), name="b", beside=a)
    penalty = check_penalty(alpha, penalty_weights, a.shape[1], b.shape[1:])
    check_memory(len(a), a.shape[1], b.shape[1:], float_type(a, b), penalty, max_bytes)
    method = checks.choice("method", method, METHODS)
    return _ridge(Data(Inputs(a), b, as_weights(weights, len(a)), None), penalty, method)


def check_penalty(alpha: Any, weights: Any, units: int, outputs: tuple[int, ...]) -> Penalty:
    """Checks `alpha` and `penalty_weights`, for predictions of shape `outputs` in each row."""
    alpha = check_per_output("alpha", alpha, outputs, "jax.vmap or jaxelm.path")
    if weights is not None:
        weights = checks.non_negative("penalty_weights", weights)
        if weights.shape != (units,):
            raise ValueError(
                f"penalty_weights has shape {weights.shape}; expected one per column, ({units},)."
            )
    return Penalty(alpha, weights)


def check_per_output(name: str, value: Any, outputs: tuple[int, ...], sweep: str) -> Any:
    """`None`, one number of zero or more, or one for each output. `sweep` is advice for more."""
    if value is None:
        return None
    value = checks.non_negative(name, value)
    if value.shape not in ((), outputs):
        each = f", or one per output, {outputs}" if outputs else ""
        raise ValueError(
            f"{name} has shape {value.shape}; expected one number{each}. Use {sweep} to sweep it."
        )
    return value


def check_memory(
    rows: int, units: int, outputs: tuple[int, ...], dtype: Any, penalty: Penalty, max_bytes: int
) -> None:
    """Refuses a solve that would not fit in `max_bytes`."""
    needed = working_bytes(rows, units, sum(outputs), dtype.itemsize, penalty)
    needed *= 1 if penalty.alpha is None else penalty.alpha.size
    targets = _TARGET_COPIES * rows * sum(outputs) * dtype.itemsize
    remedy = "Use fewer units, such as basis.radial(key, x, 1000) in place of a centre on every row"
    if targets > needed:
        remedy = "Use jaxelm.stream.fit, which never holds rows × outputs"
    work = f"A solve with {rows:,} rows and {units:,} columns"
    checks.memory(work, needed + targets, max_bytes, remedy)


def valid_penalty(penalty: Penalty) -> Array:
    """What `check_penalty` ensures for concrete values, for traced ones."""
    return all_non_negative(penalty[:3])


def report(
    solution: Solution, penalty: Penalty, valid: Any, shape: tuple[int, ...]
) -> tuple[tuple[Array, Array, Array], FitInfo]:
    """The coefficients, intercept and targets' deviation for outputs of `shape`, and the info."""
    # The factors are left behind, so that their form compiles no further program.
    return _report(solution._replace(inverse=None), penalty, valid, shape)  # type: ignore[arg-type]


@compiled("shape", cold=True)
def _report(solution: Solution, penalty: Penalty, valid: Array, shape: tuple[int, ...]) -> Any:
    valid &= valid_penalty(penalty)
    evidence = nan_unless(valid, solution.evidence(cast(penalty, solution.coef.dtype)))
    info = FitInfo(
        solution.status(valid),
        solution.alpha,
        solution.error.max(),
        solution.freedom,
        evidence,
    )
    readout = solution.coef.reshape(-1, *shape), solution.intercept.reshape(shape)
    deviation = (solution.length / solution.total**0.5).reshape(shape)
    return (*nan_unless(valid, readout), deviation), info


@staged("method")
def _ridge(data: Data, penalty: Penalty, method: str) -> tuple[Array, FitInfo]:
    rows = data.rows(float_type(data.numbers))
    problem = Problem(jax.tree_util.Partial(jnp.asarray), rows.x.value, *rows[1:])
    solution = solve(problem, penalty, False, method)
    (coef, *_), info = report(solution, penalty, rows.valid, data.output_shape)
    return coef, info
