"""What a textbook writes down, and a fit has no need to form."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.basis.affine import Constant
from jaxelm.basis.base import Basis, check_basis, count_units, evaluate
from jaxelm.basis.combined import parts_of
from jaxelm.basis.polynomials import Polynomial, factors
from jaxelm.core import checks
from jaxelm.core.data import Inputs, as_inputs, as_weights, valid_weights
from jaxelm.core.trees import all_finite, float_type, nan_unless
from jaxelm.core.typing import Numbers, Table
from jaxelm.linalg.products import matmul
from jaxelm.model import Model, check_model
from jaxelm.runtime.chunks import chunk_rows, sum_chunks
from jaxelm.runtime.padding import pad_rows
from jaxelm.runtime.stages import compiled
from jaxelm.table.naming import by_name


@by_name
def gram(
    basis: Basis, x: Table, *, weights: Numbers | None = None, max_bytes: int = checks.MAX_BYTES
) -> Array:
    """Computes the Gram matrix `Aᵀ·diag(weights)·A` of `A = features(basis, x)`.

    It is summed chunk by chunk, so `A` is never held whole. Its condition number is the square
    of `A`'s: to solve, use `fit` or `ridge`.

    Args:
        basis: the features, from `jaxelm.basis`.
        x: the inputs, of shape `(rows, inputs)`, or `(rows,)` for one input.
        weights: the rows' weights, of shape `(rows,)`.
        max_bytes: work that needs more memory than this is refused.

    Returns:
        The symmetric matrix, of shape `(units, units)`.

    Example:
        >>> x = np.float32([1, 2, 3])
        >>> print(je.gram(je.basis.linear(x, standardize=False), x))
        [[14.]]
    """
    inputs = as_inputs(x)
    units = count_units(check_basis(basis), inputs)
    needed = 3 * units**2 * float_type(basis, inputs).itemsize
    checks.memory(f"A Gram matrix of {units:,} units", needed, max_bytes, "Use fewer units")
    return _gram(basis, *pad_rows(inputs, as_weights(weights, len(inputs.value))))


def power_series(model: Model) -> tuple[np.ndarray, Array]:
    """Rewrites a polynomial model in plain powers of the raw inputs.

    `predict(model, x)` equals `Σ_t coef[t] · Π_i x[i] ** powers[t, i]`. Far from the origin these
    terms are huge and cancel, so read them, but predict with the model.

    Args:
        model: fitted on `basis.polynomial`, alone or beside `basis.constant()`.

    Returns:
        `powers`, `(terms, inputs)` integers, and `coef`, `(terms,)` or `(terms, outputs)`. The
        constant comes first, so for one input `coef[k]` multiplies `x ** k`.

    Example:
        >>> x = np.linspace(0, 1, 20, dtype=np.float32)
        >>> model, _ = je.fit(je.basis.polynomial(x, 2), x, 1 + 2 * x + 3 * x**2, alpha=0.0)
        >>> print(je.power_series(model)[1].round(2))
        [1. 2. 3.]
    """
    parts = parts_of(check_model(model).basis)
    others = [at for at, part in enumerate(parts) if not isinstance(part, Constant)]
    if len(others) != 1 or not isinstance(parts[others[0]], Polynomial):
        raise TypeError(
            f"model's basis is {' and '.join(type(part).__name__ for part in parts)}; "
            "expected one basis.polynomial, alone or beside basis.constant()."
        )
    return _powers(parts[others[0]]), _power_series(model, others[0])


@compiled()
def _gram(basis: Basis, x: Inputs, weights: Array | None) -> Array:
    dtype = float_type(basis, x)
    weights = jnp.ones(len(x.value), dtype) if weights is None else weights.astype(dtype)

    def term(chunk: Inputs, weights: Array) -> Array:
        values = evaluate(basis, chunk)
        values = jnp.where(weights[:, None] > 0, values, 0)
        return matmul(values.T * weights[None], values)

    total = sum_chunks(term, x, weights, chunk_rows(count_units(basis, x), least=1024))
    return nan_unless(all_finite(x) & valid_weights(weights), (total + total.T) / 2)


def _powers(basis: Any) -> np.ndarray:
    """`(terms, inputs)`: the power of each input in the constant, and in a polynomial's terms."""
    inputs = len(basis.scaler.shift)
    # Row `power * inputs + i` holds that power of input `i` alone, as `factors` numbers them.
    alone = np.kron(np.arange(basis.degree + 1)[:, None], np.eye(inputs))
    return np.pad(alone[factors(inputs, basis.degree)].sum(0, np.int32), ((1, 0), (0, 0)))


@compiled("at")
def _power_series(model: Model, at: int) -> Array:
    """The coefficients of the powers, for a model whose polynomial follows `at` constants."""
    basis: Any = parts_of(model.basis)[at]
    powers, scaler = _powers(basis), basis.scaler
    before, own, after = jnp.split(model.coef, [at, at + len(powers) - 1])
    constant = model.intercept + before.sum(axis=0) + after.sum(axis=0)
    origin = scaler.shift / scaler.scale + scaler.offset

    def times_z(series: Array) -> Array:
        """Each input's power series, times that input as the scaler standardises it."""
        return jnp.roll(series, 1, axis=0) / scaler.scale[None] - origin[None] * series

    # alone[k, j, i] is the coefficient of x_i ** j in the kth polynomial of input i.
    alone = basis.climb(
        jnp.zeros((basis.degree + 1, powers.shape[1]), own.dtype).at[0].set(1), times_z
    )

    def include(change: Array, one_input: Any) -> tuple[Array, None]:
        table, power = one_input
        return change * table[power][:, power], None

    # change[s, t] is the coefficient of the powers of term s in the polynomial of term t.
    start = jnp.ones((len(powers),) * 2, alone.dtype)
    change = lax.scan(include, start, (alone.T, powers.T))[0]
    return matmul(change, jnp.concatenate([constant[None], own]))
