"""The solver's stages in order: summarise the rows, factor, solve, estimate the error."""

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

# One or two repair a sketch. After one that missed a narrow unit, each gains four digits.
_MOST_PASSES = 6
_SMALL_WORK, _FEW_UNITS = 2**28, 128


def solve(problem: Problem, penalty: Penalty, intercept: bool, method: str = "auto") -> Solution:
    """The ridge solution, for one penalty or one for each output.

    `coef`, `intercept`, `residual`, `log_det` and a given `alpha` carry derivatives. All else is
    held constant.
    """
    route = choose_route(problem, method, penalty)
    penalty = cast(penalty, problem.targets.dtype)
    shared = penalty.alpha is None or penalty.alpha.ndim == 0
    if (method, route, shared) == ("auto", "sketch", True):
        compression = iteration.best_compression(problem)
        if compression > 1:
            return _solve_iteratively(problem, penalty, intercept, compression)
    run = _solve if shared else _solve_for_each_output
    return run(_padded(problem, route), penalty, intercept, route, method == "svd")


def choose_route(problem: Problem, method: str, penalty: Penalty | None = None) -> str:
    """How to summarise the rows. Without a `penalty`, the summary stays in the matrix's columns.

    Beside `METHODS`, `"whole"` asks for a summary that is all triangle, and so as good in its weak
    directions as in its strong ones.
    """
    rows, units = len(problem.weights), problem.units
    if penalty and _is_wide(rows, units, penalty):
        # A span's shapes hold the rows, so each size compiles a search of its own.
        searches = method == "auto" and penalty.alpha is None
        return "squared" if searches and 2 * rows > units > _FEW_UNITS else "span"
    # QR then takes milliseconds, or little longer than a sketch, and it compiles much sooner.
    small = rows * problem.width**2 <= _SMALL_WORK or rows <= 4 * units
    if method in ("qr", "svd") or (small and method in ("auto", "whole")):
        return "qr"
    return "sketch" if method == "auto" else method


def summarise(problem: Problem, route: str, intercept: bool) -> Summary:
    """Step 1, which alone reads the rows, and does not depend on the penalty."""
    if route in ("span", "qr", "squared"):
        return (by_span if route == "span" else by_qr)(problem, intercept)
    if route == "cholesky":
        return sketch.by_gram(problem)
    rough = sketch.by_sketch(problem, sample=route == "sketch")
    return (
        rough if route == "sketch" else sketch.by_preconditioner(problem, sketch.completed(rough))
    )


def solve_summary(
    summary: Summary, outputs: int, penalty: Penalty, intercept: bool, rank: str = "check"
) -> Solution:
    """Steps 2 to 4 for one scalar penalty, without derivatives. No shape here holds the rows.

    The `rank` is read from an SVD to `"reveal"` it, to `"check"` it only if the factor looks
    singular, and never if the weakest directions are to be `"damped"`.
    """
    stage = functools.partial(_solve_summary, summary, penalty, outputs, intercept)
    # A chosen penalty makes the system regular, unless it leaves some column out.
    if len(summary.gram) or (penalty.alpha is None and penalty.weights is None):
        return stage(rank="assume")
    if rank != "check" or penalty.alpha is None:
        return stage(rank=rank)

    def looks_singular(solution: Solution) -> bool:
        return may_be_singular(float(solution.estimate.condition), solution.inverse.scale)

    return try_first(lambda: stage(rank="assume"), looks_singular, lambda: stage(rank="check"))


def solve_moments(
    moments: Moments, units: int, penalty: Penalty, intercept: bool, folds: int
) -> Solution:
    """The ridge solution for a scalar penalty, with derivatives. `folds` is as in `Summary`."""
    summary, fixed = constant((exact_summary(*moments, folds), penalty))
    solution = solve_summary(summary, len(moments.shift) - units, fixed, intercept)

    # Centred, the triangle's rows pose the same problem as the data, with no intercept.
    ones, rest = moments.triangle[:, 0], moments.triangle[:, 1:]
    offset = matmul(ones, rest) / nonzero(matmul(ones, ones)) if intercept else -moments.shift
    matrix, targets = jnp.split(rest - jnp.outer(ones, offset), [units], axis=1)
    problem = Problem(jax.tree_util.Partial(jnp.asarray), matrix, targets, jnp.ones_like(ones))
    centred = solution._replace(means=zeros_like(solution.means))
    moving = differentiable(centred, problem, penalty, intercept=False)
    mean, target_mean = jnp.split(moments.shift + offset, [units])
    return moving._replace(intercept=target_mean - matmul(mean, moving.coef), means=solution.means)


def triangular_summary(
    problem: Problem, intercept: bool, penalty: Penalty | None = None
) -> Summary:
    """A summary that is all triangle. Without a `penalty`, it stays in the matrix's own columns."""
    return summarise(problem, choose_route(problem, "whole", penalty), intercept)


def for_each_output(solver: Callable[[Penalty], Solution], penalty: Penalty) -> Solution:
    """`solver(penalty)`; or if each output has its own, a sweep, which shares the pass."""
    if penalty.alpha is None or penalty.alpha.ndim == 0:
        return solver(penalty)
    each = jax.vmap(lambda alpha: solver(penalty._replace(alpha=alpha)))(penalty.alpha)
    own = {
        name: jnp.diagonal(getattr(each, name), axis1=0, axis2=-1)
        for name in ("coef", "intercept", "error", "length", "residual")
    }
    shared = {name: getattr(each, name)[0] for name in ("finite", "observations", "total")}
    return each._replace(**own, **shared)


def working_bytes(rows: int, units: int, outputs: int, itemsize: int, penalty: Penalty) -> int:
    """About how much memory `solve` needs beside the data."""
    side = (rows if _is_wide(rows, units, penalty) else units) + outputs
    return itemsize * (16 * side**2 + 4 * side * units)


def _is_wide(rows: int, units: int, penalty: Penalty) -> bool:
    # Only an even penalty keeps the solution within the span of the rows.
    return rows < units and penalty.weights is None


def _padded(problem: Problem, route: str) -> Problem:
    growth = {"span": FINE, "qr": DOUBLING, "squared": DOUBLING}.get(route, COARSE)
    most = problem.units if route == "span" else None
    pairs, weights = pad_rows(problem.pairs, problem.weights, growth, most)
    return Problem(problem.expand, *pairs, weights)


@staged("intercept", "compression")
def _solve_iteratively(
    problem: Problem, penalty: Penalty, intercept: bool, compression: int
) -> Solution:
    given = problem, penalty
    problem, penalty = constant(given)
    mixed = _padded(iteration.compressed(problem, compression), "sketch")
    summary = replace(sketch.by_sketch(mixed, sample=True), compression=float(compression))
    rough = solve_summary(summary, problem.targets.shape[1], penalty, intercept)
    problem = _padded(problem, "sketch")
    quick = _with_room_for_rank(iteration.correct(rough, problem, penalty, intercept), penalty)

    def by_whole_passes() -> Solution:
        whole = _solve(problem, penalty, intercept, "sketch", False)
        return when_traced(lambda: select(quick.improvable, whole, quick), whole)

    solution = when(quick.improvable, by_whole_passes, quick)
    return when_traced(lambda: differentiable(solution, *given, intercept, True), solution)


@staged("intercept", "route", "svd")
def _solve(problem: Problem, penalty: Penalty, intercept: bool, route: str, svd: bool) -> Solution:
    given = problem, penalty
    problem, penalty = constant(given)
    solve_from = functools.partial(
        solve_summary, outputs=problem.targets.shape[1], penalty=penalty, intercept=intercept
    )
    summary = summarise(problem, route, intercept)
    if route == "squared":
        quick = solve_from(sketch.squared(summary, problem.units))
        solution = when(quick.improvable, lambda: solve_from(summary), quick)
    else:
        solution = solve_from(summary, rank="reveal" if svd else "check")
    if route in ("qr", "squared") and problem.targets.itemsize == 8:
        solution = refine(solution, problem, penalty)
    if route == "sketch":
        solution = _improve(problem, summary, _with_room_for_rank(solution, penalty), solve_from)
    squared = route not in ("span", "qr", "whole")
    return when_traced(lambda: differentiable(solution, *given, intercept, squared), solution)


@compiled("intercept", "route", "svd")
def _solve_for_each_output(
    problem: Problem, penalty: Penalty, intercept: bool, route: str, svd: bool
) -> Solution:
    return for_each_output(lambda one: _solve(problem, one, intercept, route, svd), penalty)


def _improve(problem: Problem, summary: Summary, first: Solution, solve_from: Any) -> Solution:
    """More passes, each preconditioned by the last, for as long as the error estimate asks."""

    def again(state: tuple[Summary, Solution]) -> tuple[Summary, Solution]:
        better = sketch.by_preconditioner(problem, state[0])
        return better, solve_from(better)

    def improved() -> Solution:
        state = sketch.completed(summary), first
        return repeat(again, state, lambda state: state[1].improvable, _MOST_PASSES)[1]

    return when(first.improvable, improved, first)


def _with_room_for_rank(solution: Solution, penalty: Penalty) -> Solution:
    """Both sides of a traced branch need one form."""
    if penalty.alpha is None and penalty.weights is None:
        return solution
    return when_traced(
        lambda: solution._replace(inverse=with_null_space(solution.inverse)), solution
    )


@compiled("outputs", "intercept", "rank", cold=True)
def _solve_summary(
    summary: Summary, penalty: Penalty, outputs: int, intercept: bool, rank: str
) -> Solution:
    system = prepare(summary, outputs, intercept, repeats=penalty.precisions is None)
    weights = jnp.ones_like(system.size) if penalty.weights is None else penalty.weights
    scale, allowed = (
        system.scale[: system.units],
        (penalty.alpha is not None) | (weights == 0).any(),
    )

    def attempt(alpha: Array) -> Solution:
        roots = jnp.sqrt(alpha) * jnp.sqrt(weights) / scale
        roots = damped(roots) if rank == "damped" else roots
        factor = factorise(system, roots)
        if rank in ("check", "reveal"):
            factor = reveal(factor, roots, scale, allowed, always=rank == "reveal")
        return solve_factored(system, factor, alpha, roots)

    return choose(system, penalty, attempt) if penalty.alpha is None else attempt(penalty.alpha)
