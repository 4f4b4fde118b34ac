"""The routes to a solution, and the choice among them."""

from jax import Array, lax

from jaxelm.core.transforms import any_member
from jaxelm.linalg import whitening
from jaxelm.linalg.derivative import differentiable
from jaxelm.linalg.polish import polish
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.rank import no_null_space
from jaxelm.linalg.solution import Penalty, Solution, solve_summary
from jaxelm.linalg.summary import by_qr, by_span, suits_qr

METHODS = ("auto", "sketch", "cholesky", "qr", "svd")

_MOST_PASSES = 3


def solve(problem: Problem, penalty: Penalty, intercept: bool, method: str = "auto") -> Solution:
    """The ridge solution for a scalar penalty.

    `coef`, `intercept` and a given `alpha` carry derivatives; all else is held constant.
    """
    solution = _route(*lax.stop_gradient((problem, penalty)), intercept, method)
    return differentiable(solution, problem, penalty, intercept)


def working_bytes(rows: int, units: int, outputs: int, itemsize: int, penalty: Penalty) -> int:
    """About how much memory `solve` needs beside the data."""
    side = (rows if _is_wide(rows, units, penalty) else units) + outputs
    return itemsize * (16 * side**2 + 4 * side * units)


def _is_wide(rows: int, units: int, penalty: Penalty) -> bool:
    # Only an even penalty keeps the solution within the span of the rows.
    return rows < units and penalty.weights is None


def _route(problem: Problem, penalty: Penalty, intercept: bool, method: str) -> Solution:
    rows, units, svd = len(problem.weights), problem.units, method == "svd"
    if _is_wide(rows, units, penalty):
        summary, span = by_span(problem, intercept)
        return solve_summary(summary, rows, penalty, intercept, span=span, always_svd=svd)
    if method in ("qr", "svd") or (method == "auto" and suits_qr(problem)):
        summary = by_qr(problem, intercept)
        solution = solve_summary(summary, units, penalty, intercept, always_svd=svd)
        return polish(solution, problem, penalty) if summary.rows.itemsize == 8 else solution
    if method == "cholesky":
        return solve_summary(whitening.by_gram(problem), units, penalty, intercept)
    return _sketched(problem, penalty, intercept)


def _sketched(problem: Problem, penalty: Penalty, intercept: bool) -> Solution:
    """The cheap summary, and better ones for as long as the error estimate asks for them.

    Under `vmap` the members go on together, so a sweep over penalties shares every pass.
    """
    units = problem.units
    summary = whitening.by_sketch(problem, sample=True)
    first = solve_summary(summary, units, penalty, intercept)
    first = first._replace(blurred=first.blurred | ~first.finite)
    if penalty.alpha is not None or penalty.weights is not None:
        null = no_null_space(first.inverse.triangle)
        first = first._replace(inverse=first.inverse._replace(null=null))

    def unfinished(state: tuple[int, Array, Solution]) -> Array:
        return any_member(state[2].blurred) & (state[0] < _MOST_PASSES)

    def improve(state: tuple[int, Array, Solution]) -> tuple[int, Array, Solution]:
        better = whitening.by_frame(problem, summary.shift, state[1])
        return state[0] + 1, better.rows, solve_summary(better, units, penalty, intercept)

    def refined() -> Solution:
        return lax.while_loop(unfinished, improve, (0, whitening.completed(summary), first))[2]

    return lax.cond(any_member(first.blurred), refined, lambda: first)
