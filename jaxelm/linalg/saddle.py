"""Kernel systems with side conditions: `(K + diag(s))·c + P·d = b` and `Pᵀc = e`."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve, lu_factor, lu_solve

from jaxelm.linalg.products import epsilon, matmul, nonzero

Pair = tuple[Array, Array]


def solve_saddle(
    kernel: Array, smoothing: Array, side: Array, active: Array, right: Pair, definite: bool = True
) -> tuple[Pair, Array, Pair, Array]:
    """Solves the system on the `active` rows alone; `c` is zero on the others.

    Derivatives are those of the equations, and reuse the factors.

    Args:
        kernel: `K`, symmetric, `(rows, rows)`.
        smoothing: `s`, `(rows,)`.
        side: `P`, `(rows, terms)`. If its columns are dependent, `d` has the least norm.
        active: `(rows,)` booleans.
        right: `b`, `(rows, outputs)`, and `e`, `(terms, outputs)`.
        definite: whether `cᵀKc ≥ 0` wherever `Pᵀc = 0`. Then Cholesky does, for half LU's work.

    Returns:
        `(c, d)`; and, by which to judge them, the residual of the first equation, the correction
        that it calls for, and the rank of `P`.
    """
    keep = active[:, None]
    side, split = jnp.where(keep, side, 0), partial(jnp.split, indices_or_sections=[len(keep)])
    # Both parts travel in one array: JAX cannot differentiate a solve in which only one moves.
    stacked = jnp.vstack([jnp.where(keep, right[0], 0), right[1]])

    def times_kernel(c: Array) -> Array:
        c = jnp.where(keep, c, 0)
        return jnp.where(keep, matmul(kernel, c) + smoothing[:, None] * c, 0)

    def apply(unknowns: Array) -> Array:
        c, d = split(unknowns)
        return jnp.vstack([times_kernel(c) + matmul(side, d), matmul(side.T, c)])

    span, inverse = _span_and_inverse(lax.stop_gradient(side))
    matrix = lax.stop_gradient((kernel, smoothing, active, span, times_kernel(span)))
    solve_projected = _factor(*matrix, definite)

    def project(c: Array) -> Array:
        return jnp.where(keep, c - matmul(span, matmul(span.T, c)), 0)

    def solve(_: object, right: Array) -> tuple[Array, tuple[Array, Pair]]:
        b, e = split(right)

        def refine(c: Array, _: None) -> tuple[Array, tuple[Array, Array, Array]]:
            rest = b - times_kernel(c)
            d = matmul(inverse, rest)
            return c + project(solve_projected(project(rest))), (c, d, rest - matmul(side, d))

        # One pass solves, one takes back what the factors' shift changed, and one checks.
        last, (c, d, residual) = lax.scan(refine, matmul(inverse.T, e), length=3)
        change = last - c[-1]
        correction = change, -matmul(inverse, times_kernel(change))
        return jnp.vstack([c[-1], d[-1]]), (residual[-1], correction)

    found, (residual, correction) = lax.custom_linear_solve(
        apply, stacked, solve, symmetric=True, has_aux=True
    )
    c, d = split(found)
    return (c, d), residual, correction, span.any(axis=0).sum()


def _span_and_inverse(side: Array) -> Pair:
    """Orthonormal (or zero) columns with the span of `side`, and its pseudo-inverse."""
    left, values, right = jnp.linalg.svd(jnp.nan_to_num(side), full_matrices=False)
    counts = values > 64 * epsilon(side) * values.max(initial=0)
    span = jnp.where(counts[None], left, 0)
    return span, matmul(right.T / nonzero(values)[None], span.T)


def _factor(
    kernel: Array, smoothing: Array, active: Array, span: Array, spread: Array, definite: bool
) -> Callable[[Array], Array]:
    """A solver for the matrix on the vectors orthogonal to `span`. `spread` is their product."""
    rows, terms = span.shape
    size = nonzero(jnp.abs(kernel).max())
    on_span = matmul(span.T, spread) + (size + smoothing.max()) * jnp.eye(terms, dtype=size.dtype)
    half = spread - matmul(span, on_span) / 2
    left, right = jnp.vstack([half.T, span.T]), jnp.vstack([span.T, half.T])
    # Rounding in the kernel's entries moves its eigenvalues about this far, to either side of
    # zero. A radial kernel's diagonal should be constant, so it shows any larger rounding.
    shift = 2 * rows**0.5 * epsilon(kernel) * size + 4 * jnp.ptp(kernel.diagonal())
    diagonal = jnp.where(active, smoothing + shift, size)
    matrix = jnp.where(active[:, None] & active[None], kernel, 0) - matmul(left.T, right)
    # Transposing a symmetric matrix gives LAPACK's layout for nothing.
    matrix = (matrix + jnp.where(jnp.eye(rows, dtype=bool), diagonal[None], 0)).T
    if definite:
        upper = lax.linalg.cholesky(matrix, symmetrize_input=False).T
        return partial(cho_solve, (upper, False))
    return partial(lu_solve, lu_factor(matrix))
