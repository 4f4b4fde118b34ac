"""Kernel systems with side conditions: `(K + diag(s))·c + P·d = b` and `Pᵀc = e`."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve, lu_factor, lu_solve

from jaxelm.linalg.products import matmul, nonzero
from jaxelm.transforms import any_member

Pair = tuple[Array, Array]


def solve_saddle(
    kernel: Array, smoothing: Array, side: Array, active: Array, right: Pair
) -> tuple[Pair, Array, Pair]:
    """Solves the system on the `active` rows alone; `c` is zero on the others.

    Derivatives are those of the equations, and reuse the factors.

    Args:
        kernel: `K`, symmetric, `(rows, rows)`.
        smoothing: `s`, `(rows,)`.
        side: `P`, `(rows, terms)`. If its columns are dependent, `d` has the least norm.
        active: `(rows,)` booleans.
        right: `b`, `(rows, outputs)`, and `e`, `(terms, outputs)`.

    Returns:
        `(c, d)`; and, by which to judge them, the residual of the first equation and the
        correction that it calls for.
    """
    keep = active[:, None]
    side, right = jnp.where(keep, side, 0), (jnp.where(keep, right[0], 0), right[1])

    def times_kernel(c: Array) -> Array:
        c = jnp.where(keep, c, 0)
        return jnp.where(keep, matmul(kernel, c) + smoothing[:, None] * c, 0)

    def apply(unknowns: Pair) -> Pair:
        c, d = unknowns
        return times_kernel(c) + matmul(side, d), matmul(side.T, c)

    span, inverse = _span_and_inverse(lax.stop_gradient(side))
    spread = lax.stop_gradient(times_kernel(span))
    solve_projected = _factor(*lax.stop_gradient((kernel, smoothing)), active, span, spread)

    def project(c: Array) -> Array:
        return jnp.where(keep, c - matmul(span, matmul(span.T, c)), 0)

    def correct(residual: Array) -> tuple[Array, Array]:
        change = project(solve_projected(project(residual)))
        return change, residual - times_kernel(change)

    def solve(_: object, right: Pair) -> Pair:
        b, e = right
        start = matmul(inverse.T, e)
        first, rest = correct(b - times_kernel(start))
        second, rest = correct(rest)  # Takes back what the factors' shift changed.
        return start + first + second, matmul(inverse, rest)

    solution = lax.custom_linear_solve(apply, right, solve, symmetric=True)
    residual = right[0] - apply(solution)[0]
    change, rest = correct(residual)
    return solution, *lax.stop_gradient((residual, (change, matmul(inverse, rest))))


def _span_and_inverse(side: Array) -> Pair:
    """Orthonormal (or zero) columns with the span of `side`, and its pseudo-inverse."""
    left, values, right = jnp.linalg.svd(jnp.nan_to_num(side), full_matrices=False)
    counts = values > 64 * jnp.finfo(side.dtype).eps * values.max(initial=0)
    span = jnp.where(counts[None], left, 0)
    return span, matmul(right.T / nonzero(values)[None], span.T)


def _factor(
    kernel: Array, smoothing: Array, active: Array, span: Array, spread: Array
) -> Callable[[Array], Array]:
    """A solver for the kernel matrix on the vectors orthogonal to `span`.

    There the usual kernels are positive definite, so Cholesky does for half the work of LU.
    `spread` is the matrix times `span`.
    """
    rows, terms = span.shape
    size = nonzero(jnp.abs(kernel).max())
    # Rounding the kernel's entries moves its eigenvalues this far, to either side of zero.
    shift = 2 * rows**0.5 * jnp.finfo(kernel.dtype).eps * size
    on_span = matmul(span.T, spread) + (size + smoothing.max()) * jnp.eye(terms, dtype=size.dtype)
    half = spread - matmul(span, on_span) / 2
    diagonal = jnp.where(active, smoothing + shift, size)

    def projected() -> Array:
        update = matmul(jnp.hstack([half, span]), jnp.hstack([span, half]).T)
        kept = jnp.where(active[:, None] & active[None], kernel, 0)
        return kept - update + jnp.where(jnp.eye(rows, dtype=bool), diagonal[None], 0)

    # The transpose of a symmetric matrix costs nothing, and has LAPACK's layout.
    lower = lax.linalg.cholesky(projected().T, symmetrize_input=False)
    indefinite = any_member(jnp.isnan(lower[-1, -1]))
    factors, pivots = lax.cond(
        indefinite, lambda: lu_factor(projected()), lambda: (lower, jnp.zeros(rows, jnp.int32))
    )
    return lambda b: lax.cond(
        indefinite, lambda: lu_solve((factors, pivots), b), lambda: cho_solve((factors, True), b)
    )
