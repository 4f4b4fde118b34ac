"""One ridge solve, from top to bottom. Each step has a folder of its own.

1. Summarise: one pass reduces the rows to a small matrix that serves every penalty.
2. Factor: the summary and one penalty give a triangular factor.
3. Solve: the factor gives the coefficients and an estimate of their rounding error. To choose the
   penalty, steps 2 and 3 are repeated in a search.
4. Correct: where it is needed, further passes over the rows improve the answer.

The steps see constants only. `derivative.py` then attaches the derivatives to their result.

A *route* is a way to take step 1. A quick route is followed by a more careful one, which runs only
if the error estimate asks for it. From the quickest to the most careful:

- `"compressed"`: `"sketch"` on random sums of the rows, corrected by conjugate gradients.
- `"cholesky"`: a plain Gram matrix, which squares the condition number. No other route follows it.
- `"sketch"`: a Gram matrix of columns that are preconditioned from a sample of the rows.
- `"qr"`: a triangular factor of the rows, or in a traced call a few rows as they are. It is always
  stable. In float64, step 4 refines it.
- `"span"`: a triangular factor within the span of the rows, if they are fewer than the units.
"""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxelm.core.trees import cast
from jaxelm.linalg.derivative import differentiable
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.step1_summarise import sketch
from jaxelm.linalg.step1_summarise.summary import Summary, by_qr, by_rows, by_span
from jaxelm.linalg.step1_summarise.system import prepare
from jaxelm.linalg.step2_factor.rank import damped, may_be_singular, reveal, with_null_space
from jaxelm.linalg.step2_factor.triangular import factorise
from jaxelm.linalg.step3_solve.penalty import choose
from jaxelm.linalg.step3_solve.solution import Penalty, Solution, solve_factored
from jaxelm.linalg.step4_correct import iteration
from jaxelm.linalg.step4_correct.refinement import refine
from jaxelm.runtime.padding import COARSE, DOUBLING, FINE, pad_rows
from jaxelm.runtime.stages import compiled, constant, staged, try_first, when, when_traced

# `"svd"` is another name for `"qr"`.
METHODS = ("auto", "sketch", "cholesky", "qr", "svd")

# Up to this many rows × columns², QR takes milliseconds, and it compiles sooner than a sketch.
_SMALL_WORK = 2**28
# A wide problem with no more units than this searches for its penalty in the span of its rows. With
# more, and under twice as many as rows, it tries a sketch first. At 400 rows and 512 units, a Gram
# matrix was measured to save a third of a fit's time.
_FEW_UNITS = 128
# Past this many units, an exact summary's penalty is searched for in Gram form. That compiles one
# more program, which smaller problems would not win back. It is a round figure, not tuned.
_MANY_UNITS = 512

Routes = tuple[str, ...]


def solve(
    problem: Problem,
    penalty: Penalty,
    intercept: bool,
    method: str = "auto",
    summary: Summary | None = None,
) -> Solution:
    """The ridge solution, for one penalty or one for each output.

    `coef`, `intercept`, `residual`, `log_det` and a given `alpha` carry derivatives. All else is
    held constant.

    Args:
        problem: the rows, and how to make their matrix.
        penalty: is chosen by the evidence if its `alpha` is `None`.
        intercept: whether to fit a constant, which is never penalised.
        method: one of `METHODS`. Leverages and variances need `"qr"`, whose factor is as accurate
            in its weak directions as in its strong ones.
        summary: the problem's exact summary, if step 1 has been taken, as by a stream.
    """
    penalty = cast(penalty, problem.targets.dtype)
    routes = () if summary else _choose_routes(problem, method, penalty)
    if not np.ndim(penalty.alpha):
        return _solve(problem, summary, penalty, intercept, routes)
    problem = _padded(problem, routes[0]) if routes else problem
    return _solve_for_each_output(problem, summary, penalty, intercept, routes)


def _choose_routes(problem: Problem, method: str, penalty: Penalty) -> Routes:
    """The routes to try, in order."""
    rows, units = len(problem.weights), problem.units
    if _is_wide(rows, units, penalty):
        searches = method == "auto" and penalty.alpha is None
        return ("sketch", "qr") if searches and 2 * rows > units > _FEW_UNITS else ("span",)
    # With few rows for each unit, QR takes little longer than a sketch.
    if method == "auto" and rows * problem.width**2 > _SMALL_WORK and rows > 4 * units:
        compresses = iteration.best_compression(problem) > 1 and not np.ndim(penalty.alpha)
        return ("compressed", "sketch", "qr") if compresses else ("sketch", "qr")
    return {"sketch": ("sketch", "qr"), "cholesky": ("cholesky",)}.get(method, ("qr",))


def _is_wide(rows: int, units: int, penalty: Penalty) -> bool:
    # The solution stays within the span of the rows only if all units have the same penalty.
    return rows < units and penalty.weights is None


def _padded(problem: Problem, route: str) -> Problem:
    """The problem with rows of weight zero added, so that few sizes are compiled."""
    growth = {"span": FINE, "qr": DOUBLING}.get(route, COARSE)
    most = problem.units if route == "span" else None
    pairs, weights = pad_rows(problem.pairs, problem.weights, growth, most)
    return problem.on(pairs, weights)


@staged("intercept", "routes")
def _solve(
    problem: Problem, summary: Any, penalty: Penalty, intercept: bool, routes: Routes
) -> Solution:
    """Steps 1 to 4 for one penalty, and the derivatives."""
    given = problem, penalty
    problem, summary, penalty = constant((problem, summary, penalty))
    solve_from = functools.partial(
        solve_summary,
        outputs=problem.targets.shape[1],
        penalty=penalty,
        intercept=intercept,
    )

    def by_route(route: str) -> Solution:
        padded = _padded(problem, route)
        if route == "compressed":
            compression = iteration.best_compression(problem)
            mixed = sketch.by_sketch(_padded(iteration.compressed(problem, compression), route))
            rough = solve_from(replace(mixed, compression=float(compression)))
            return iteration.correct(rough, padded, penalty, intercept)
        if route in ("sketch", "cholesky"):
            return solve_from((sketch.by_sketch if route == "sketch" else sketch.by_gram)(padded))
        if route == "span":
            return solve_from(by_span(padded, intercept))
        # With few rows and a given penalty, the QR of step 2 is the only one needed, which saves
        # over a third of the time. A plain call prefers the triangle, whose shape all sizes share.
        short = penalty.alpha is not None and len(problem.weights) <= 2 * problem.width
        summarise = when_traced(lambda: by_rows, by_qr) if short else by_qr
        solution = solve_from(summarise(padded, intercept))
        refines = problem.targets.dtype == jnp.float64
        return refine(solution, padded, penalty) if refines else solution

    def by_routes(route: str, *others: str) -> Solution:
        quick = by_route(route)
        if not others:
            return quick
        if not _is_regular(penalty):
            # A later route may find a null space, and traced branches need one form.
            quick = when_traced(
                lambda: quick._replace(inverse=with_null_space(quick.inverse)), quick
            )
        return when(quick.improvable, lambda: by_routes(*others), quick)

    solution = solve_from(summary) if summary else by_routes(*routes)
    # A traced call cannot know which route gave the answer, so it allows for any that might have.
    from_gram = "sketch" in routes or "cholesky" in routes
    return when_traced(lambda: differentiable(solution, *given, intercept, from_gram), solution)


def _is_regular(penalty: Penalty) -> bool:
    """Whether the rank is sure to be full, as it is with a chosen penalty on every column."""
    return penalty.alpha is None and penalty.weights is None


def solve_summary(
    summary: Summary, outputs: int, penalty: Penalty, intercept: bool, rank: str = "check"
) -> Solution:
    """Steps 2 and 3 for one penalty, without derivatives.

    `rank` says how to treat a system that may be singular. `"check"` reads its rank from an SVD, if
    the factor looks singular. `"damped"` needs no SVD: it raises the penalty just enough to hold
    down the weakest directions.
    """
    stage = functools.partial(_factor_and_solve, outputs=outputs, intercept=intercept, rank="full")
    assume_full, units = functools.partial(stage, summary, penalty), len(summary.shift) - outputs
    # A Gram matrix cannot show the rank.
    if len(summary.gram) or (_is_regular(penalty) and units <= _MANY_UNITS):
        return assume_full()
    if _is_regular(penalty):
        # The Gram form only chooses the penalty. The solution is then as accurate as the summary.
        # If that form proves too rough, the search is repeated on the summary itself.
        quick = stage(sketch.in_gram_form(summary, units), penalty)
        exact = stage(summary, penalty._replace(alpha=quick.alpha))
        return when(quick.improvable, assume_full, exact)

    def looks_singular(solution: Solution) -> bool:
        return may_be_singular(float(solution.estimate.condition), solution.inverse.scale)

    general = functools.partial(stage, summary, penalty, rank=rank)
    shortcut = rank == "check" and penalty.alpha is not None
    return try_first(assume_full, looks_singular, general) if shortcut else general()


@compiled("outputs", "intercept", "rank", cold=True)
def _factor_and_solve(
    summary: Summary, penalty: Penalty, outputs: int, intercept: bool, rank: str
) -> Solution:
    """`rank` is as in `solve_summary`, or `"full"` to take that for granted."""
    system = prepare(summary, outputs, intercept, repeats=penalty.precisions is None)
    weights = jnp.ones_like(system.size) if penalty.weights is None else penalty.weights
    scale = system.unit_scale
    can_be_singular = (penalty.alpha is not None) | (weights == 0).any()

    def solve_at(alpha: Array) -> Solution:
        # The square root of each column's penalty, for the system's columns of length one.
        roots = jnp.sqrt(alpha) * jnp.sqrt(weights) / scale
        roots = damped(roots) if rank == "damped" else roots
        factor = factorise(system, roots)
        if rank == "check":
            factor = reveal(factor, roots, scale, can_be_singular)
        return solve_factored(system, factor, alpha, roots)

    return choose(system, penalty, solve_at) if penalty.alpha is None else solve_at(penalty.alpha)


@compiled("intercept", "routes")
def _solve_for_each_output(
    problem: Problem, summary: Any, penalty: Penalty, intercept: bool, routes: Routes
) -> Solution:
    """Every penalty is solved for all outputs, from one summary, and each output keeps its own."""

    def solve_at(alpha: Array) -> Solution:
        return _solve(problem, summary, penalty._replace(alpha=alpha), intercept, routes)

    each = jax.vmap(solve_at)(penalty.alpha)
    own = {
        name: jnp.diagonal(getattr(each, name), axis1=0, axis2=-1)
        for name in ("coef", "intercept", "error", "length", "residual")
    }
    shared = {name: getattr(each, name)[0] for name in ("finite", "observations", "total")}
    return each._replace(**own, **shared)


def triangular_summary(
    problem: Problem, intercept: bool, penalty: Penalty | None = None
) -> Summary:
    """Step 1 alone, with no Gram matrix. Without a `penalty`, it keeps all the columns."""
    wide = penalty and _is_wide(len(problem.weights), problem.units, penalty)
    return (by_span if wide else by_qr)(problem, intercept)


def working_bytes(rows: int, units: int, outputs: int, itemsize: int, penalty: Penalty) -> int:
    """About how much memory `solve` needs beside the data.

    It allows for sixteen square matrices, and for four that have a column for every unit.
    """
    side = (rows if _is_wide(rows, units, penalty) else units) + outputs
    return itemsize * (16 * side**2 + 4 * side * units)
