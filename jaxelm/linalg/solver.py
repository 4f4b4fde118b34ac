"""One ridge solve, from top to bottom. Each step has a folder of its own.

1. Summarise: one pass reduces the rows to a small matrix that serves every penalty.
2. Factor: the summary and one penalty give a triangular factor.
3. Solve: the factor gives the coefficients and an estimate of their rounding error. To choose the
   penalty, steps 2 and 3 are repeated in a search.
4. Correct: where it is needed, further passes over the rows improve the answer.

The steps see constants only. `derivative.py` then attaches the derivatives to their result.

A *route* is a way to take step 1:

- `"qr"`: Householder QR. It is always stable, and slow on many rows.
- `"span"`: QR within the span of the rows, if they are fewer than the units.
- `"qr_then_gram"`: QR, whose triangle becomes a Gram matrix to speed up the search for a penalty.
- `"cholesky"`: a plain Gram matrix, which squares the condition number.
- `"sketch"`: a Gram matrix of columns that are preconditioned from a sample of the rows.
- `"triangular"`: two preconditioned passes, which leave a triangle as accurate as that of QR.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.core.trees import cast, select, zeros_like
from jaxelm.linalg.derivative import differentiable
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import matmul, nonzero
from jaxelm.linalg.step1_summarise import sketch
from jaxelm.linalg.step1_summarise.moments import Moments
from jaxelm.linalg.step1_summarise.summary import Summary, by_qr, by_span, exact_summary
from jaxelm.linalg.step1_summarise.system import prepare
from jaxelm.linalg.step2_factor.rank import damped, may_be_singular, reveal, with_null_space
from jaxelm.linalg.step2_factor.triangular import factorise
from jaxelm.linalg.step3_solve.penalty import choose
from jaxelm.linalg.step3_solve.solution import Penalty, Solution, solve_factored
from jaxelm.linalg.step4_correct import iteration
from jaxelm.linalg.step4_correct.refinement import refine
from jaxelm.runtime.padding import COARSE, DOUBLING, FINE, pad_rows
from jaxelm.runtime.stages import compiled, constant, repeat, staged, try_first, when, when_traced

METHODS = ("auto", "sketch", "cholesky", "qr", "svd")

# The most further passes over the rows. One or two repair a poor sketch. After a sketch that
# missed the rows of a narrow unit, each pass gains four digits.
_MOST_PASSES = 6
# Up to this many rows × columns², QR takes milliseconds, and it compiles sooner than a sketch.
_SMALL_WORK = 2**28
# With no more units than this, a search is quick enough in the span of the rows. At 400 rows and
# 512 units, a Gram matrix was measured to save a third of a fit's time.
_FEW_UNITS = 128


def solve(problem: Problem, penalty: Penalty, intercept: bool, method: str = "auto") -> Solution:
    """The ridge solution, for one penalty or one for each output.

    `coef`, `intercept`, `residual`, `log_det` and a given `alpha` carry derivatives. All else is
    held constant.

    Args:
        problem: the rows, and how to make their matrix.
        penalty: is chosen by the evidence if its `alpha` is `None`.
        intercept: whether to fit a constant, which is never penalised.
        method: one of `METHODS`; or `"triangular"`, for a factor that is as accurate in its weak
            directions as in its strong ones, which leverages and variances need.
    """
    route = _choose_route(problem, method, penalty)
    penalty = cast(penalty, problem.targets.dtype)
    one_penalty = penalty.alpha is None or penalty.alpha.ndim == 0
    if (method, route, one_penalty) == ("auto", "sketch", True):
        compression = iteration.best_compression(problem)
        if compression > 1:
            return _solve_iteratively(problem, penalty, intercept, compression)
    run = _solve if one_penalty else _solve_for_each_output
    return run(_padded(problem, route), penalty, intercept, route, method == "svd")


def _choose_route(problem: Problem, method: str, penalty: Penalty | None) -> str:
    """How to summarise the rows. Without a `penalty`, the summary stays in the matrix's columns."""
    rows, units = len(problem.weights), problem.units
    if penalty and _is_wide(rows, units, penalty):
        searches = method == "auto" and penalty.alpha is None
        return "qr_then_gram" if searches and 2 * rows > units > _FEW_UNITS else "span"
    # With few rows for each unit, QR takes little longer than a sketch.
    small = rows * problem.width**2 <= _SMALL_WORK or rows <= 4 * units
    if method in ("qr", "svd") or (small and method in ("auto", "triangular")):
        return "qr"
    return "sketch" if method == "auto" else method


def _is_wide(rows: int, units: int, penalty: Penalty) -> bool:
    # The solution stays within the span of the rows only if all units have the same penalty.
    return rows < units and penalty.weights is None


def _padded(problem: Problem, route: str) -> Problem:
    """The problem with rows of weight zero added, so that few sizes are compiled."""
    growth = {"span": FINE, "qr": DOUBLING, "qr_then_gram": DOUBLING}.get(route, COARSE)
    most = problem.units if route == "span" else None
    (rows, targets), weights = pad_rows(problem.pairs, problem.weights, growth, most)
    return Problem(problem.expand, rows, targets, weights)


@staged("intercept", "route", "svd")
def _solve(problem: Problem, penalty: Penalty, intercept: bool, route: str, svd: bool) -> Solution:
    """Steps 1 to 4, for one penalty."""
    given = problem, penalty
    problem, penalty = constant(given)
    solve_from = functools.partial(
        solve_summary, outputs=problem.targets.shape[1], penalty=penalty, intercept=intercept
    )
    summary = _summarise(problem, route, intercept)

    if route == "qr_then_gram":
        quick = solve_from(sketch.in_gram_form(summary, problem.units))
        solution = when(quick.improvable, lambda: solve_from(summary), quick)
    else:
        solution = solve_from(summary, rank="reveal" if svd else "check")

    if route in ("qr", "qr_then_gram") and problem.targets.dtype == jnp.float64:
        solution = refine(solution, problem, penalty)
    if route == "sketch":
        solution = _improve(problem, summary, _with_room_for_rank(solution, penalty), solve_from)

    from_gram = route not in ("span", "qr", "triangular")
    return when_traced(lambda: differentiable(solution, *given, intercept, from_gram), solution)


def _summarise(problem: Problem, route: str, intercept: bool) -> Summary:
    """Step 1, which does not depend on the penalty."""
    if route in ("span", "qr", "qr_then_gram"):
        return (by_span if route == "span" else by_qr)(problem, intercept)
    if route == "cholesky":
        return sketch.by_gram(problem)
    rough = sketch.by_sketch(problem, sample=route == "sketch")
    if route == "sketch":
        return rough
    return sketch.by_preconditioner(problem, sketch.in_triangular_form(rough))


def solve_summary(
    summary: Summary, outputs: int, penalty: Penalty, intercept: bool, rank: str = "check"
) -> Solution:
    """Steps 2 and 3 for one penalty, without derivatives. No shape here depends on the rows.

    `rank` says how to treat a system that may be singular. `"reveal"` reads its rank from an SVD,
    and `"check"` does so only if the factor looks singular. `"damped"` needs no SVD: it raises the
    penalty just enough to hold down the weakest directions.
    """
    stage = functools.partial(_factor_and_solve, summary, penalty, outputs, intercept)
    # A Gram matrix cannot show the rank. A chosen penalty on every column makes the rank full.
    if len(summary.gram) or (penalty.alpha is None and penalty.weights is None):
        return stage(rank="assume_full")
    if rank != "check" or penalty.alpha is None:
        return stage(rank=rank)

    def looks_singular(solution: Solution) -> bool:
        return may_be_singular(float(solution.estimate.condition), solution.inverse.scale)

    return try_first(lambda: stage(rank="assume_full"), looks_singular, lambda: stage(rank="check"))


@compiled("outputs", "intercept", "rank", cold=True)
def _factor_and_solve(
    summary: Summary, penalty: Penalty, outputs: int, intercept: bool, rank: str
) -> Solution:
    system = prepare(summary, outputs, intercept, repeats=penalty.precisions is None)
    weights = jnp.ones_like(system.size) if penalty.weights is None else penalty.weights
    scale = system.unit_scale
    can_be_singular = (penalty.alpha is not None) | (weights == 0).any()

    def solve_at(alpha: Array) -> Solution:
        roots = jnp.sqrt(alpha) * jnp.sqrt(weights) / scale
        roots = damped(roots) if rank == "damped" else roots
        factor = factorise(system, roots)
        if rank in ("check", "reveal"):
            factor = reveal(factor, roots, scale, can_be_singular, always=rank == "reveal")
        return solve_factored(system, factor, alpha, roots)

    return choose(system, penalty, solve_at) if penalty.alpha is None else solve_at(penalty.alpha)


def _improve(problem: Problem, summary: Summary, first: Solution, solve_from: Any) -> Solution:
    """Step 4 for a sketch: passes preconditioned by the last one, while the error estimate asks."""

    def again(state: tuple[Summary, Solution]) -> tuple[Summary, Solution]:
        better = sketch.by_preconditioner(problem, state[0])
        return better, solve_from(better)

    def improved() -> Solution:
        state = sketch.in_triangular_form(summary), first
        return repeat(again, state, lambda state: state[1].improvable, _MOST_PASSES)[1]

    return when(first.improvable, improved, first)


def _with_room_for_rank(solution: Solution, penalty: Penalty) -> Solution:
    """With an empty null space: a later pass may find one, and traced branches need one form."""
    if penalty.alpha is None and penalty.weights is None:
        return solution
    return when_traced(
        lambda: solution._replace(inverse=with_null_space(solution.inverse)), solution
    )


@staged("intercept", "compression")
def _solve_iteratively(
    problem: Problem, penalty: Penalty, intercept: bool, compression: int
) -> Solution:
    """For a very large problem: steps 1 to 3 on a sketch of the rows, then conjugate gradients.

    If those fall short, `_solve` starts afresh on all rows.
    """
    given = problem, penalty
    problem, penalty = constant(given)
    mixed = _padded(iteration.compressed(problem, compression), "sketch")
    summary = replace(sketch.by_sketch(mixed, sample=True), compression=float(compression))
    rough = solve_summary(summary, problem.targets.shape[1], penalty, intercept)
    problem = _padded(problem, "sketch")
    quick = _with_room_for_rank(iteration.correct(rough, problem, penalty, intercept), penalty)

    def afresh() -> Solution:
        direct = _solve(problem, penalty, intercept, "sketch", False)
        return when_traced(lambda: select(quick.improvable, direct, quick), direct)

    solution = when(quick.improvable, afresh, quick)
    return when_traced(lambda: differentiable(solution, *given, intercept, True), solution)


@compiled("intercept", "route", "svd")
def _solve_for_each_output(
    problem: Problem, penalty: Penalty, intercept: bool, route: str, svd: bool
) -> Solution:
    return for_each_output(lambda one: _solve(problem, one, intercept, route, svd), penalty)


def for_each_output(solver: Callable[[Penalty], Solution], penalty: Penalty) -> Solution:
    """`solver(penalty)`, where each output may have a penalty of its own.

    Then every penalty is solved for all outputs, from one summary, and each output keeps its own.
    """
    if penalty.alpha is None or penalty.alpha.ndim == 0:
        return solver(penalty)
    each = jax.vmap(lambda alpha: solver(penalty._replace(alpha=alpha)))(penalty.alpha)
    own = {
        name: jnp.diagonal(getattr(each, name), axis1=0, axis2=-1)
        for name in ("coef", "intercept", "error", "length", "residual")
    }
    shared = {name: getattr(each, name)[0] for name in ("finite", "observations", "total")}
    return each._replace(**own, **shared)


# What follows serves callers that take only some of the steps.


def triangular_summary(
    problem: Problem, intercept: bool, penalty: Penalty | None = None
) -> Summary:
    """Step 1 alone, with no Gram matrix left. Without a `penalty`, it keeps all the columns."""
    return _summarise(problem, _choose_route(problem, "triangular", penalty), intercept)


def solve_moments(
    moments: Moments, units: int, penalty: Penalty, intercept: bool, roundings: int
) -> Solution:
    """Steps 2 and 3 for a stream, with derivatives. `roundings` is as in `Summary`."""
    summary, fixed = constant((exact_summary(*moments, roundings), penalty))
    solution = solve_summary(summary, len(moments.shift) - units, fixed, intercept)

    # Centred, the triangle's rows make the same problem as the data, with no intercept.
    ones, rest = moments.triangle[:, 0], moments.triangle[:, 1:]
    offset = matmul(ones, rest) / nonzero(matmul(ones, ones)) if intercept else -moments.shift
    matrix, targets = jnp.split(rest - jnp.outer(ones, offset), [units], axis=1)
    problem = Problem(jax.tree_util.Partial(jnp.asarray), matrix, targets, jnp.ones_like(ones))
    centred = solution._replace(means=zeros_like(solution.means))
    moving = differentiable(centred, problem, penalty, intercept=False)
    mean, target_mean = jnp.split(moments.shift + offset, [units])
    return moving._replace(intercept=target_mean - matmul(mean, moving.coef), means=solution.means)


def working_bytes(rows: int, units: int, outputs: int, itemsize: int, penalty: Penalty) -> int:
    """About how much memory `solve` needs beside the data.

    It allows for sixteen square matrices, and for four that have a column for every unit.
    """
    side = (rows if _is_wide(rows, units, penalty) else units) + outputs
    return itemsize * (16 * side**2 + 4 * side * units)
