"""Polynomials in one or several inputs."""

import collections
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import field

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.basis.base import STATIC, ScaledBasis
from jaxelm.core import checks
from jaxelm.core.data import Inputs, as_inputs, as_weights
from jaxelm.core.trees import cast, float_type, record
from jaxelm.core.typing import Numbers, Table
from jaxelm.geometry.scaling import Scaler, fit_scaler, row_shares
from jaxelm.linalg.products import nonzero
from jaxelm.runtime.padding import COARSE, pad_rows
from jaxelm.runtime.stages import compiled
from jaxelm.table.naming import by_name


@record
class Polynomial(ScaledBasis):
    """Products of powers, or of Chebyshev polynomials, of total degree 1 to `degree`."""

    degree: int = field(metadata=STATIC)
    chebyshev: bool = field(metadata=STATIC)

    def expand(self, z: Array) -> Array:
        table = self.climb(jnp.ones_like(z), lambda factor: z * factor).transpose(1, 0, 2)
        table = table.reshape(z.shape[0], (self.degree + 1) * z.shape[1])
        return functools.reduce(
            jnp.multiply, (table[:, at] for at in factors(z.shape[1], self.degree))
        )

    def climb(self, one: Array, times_z: Callable[[Array], Array]) -> Array:
        """The polynomials of degree 0 to `degree` in each input alone, on a new first axis.

        The recurrence starts from `one`, and `times_z` multiplies by the input. So it can run on
        values, or on the coefficients of a power series.
        """

        def step(pair: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
            lower, upper = pair
            return (upper, 2 * times_z(upper) - lower if self.chebyshev else times_z(upper)), lower

        return lax.scan(step, (one, times_z(one)), length=self.degree + 1, unroll=8)[1]


@by_name
def polynomial(
    x: Table,
    degree: int,
    *,
    standardize: bool = True,
    weights: Numbers | None = None,
    max_bytes: int = checks.MAX_BYTES,
) -> Polynomial:
    """Makes a basis of every polynomial term of total degree 1 to `degree`, with no constant.

    Each input's range is mapped to [−1, 1], and Chebyshev polynomials take the place of its
    powers. They span the same functions and stay well conditioned. `power_series` reads a fitted
    model in plain powers. The order is scikit-learn's: `a, b, a², ab, b², a³, …`.

    Args:
        x: `(rows, inputs)` or `(rows,)`; the basis records its ranges.
        degree: the highest total degree.
        standardize: `False` gives plain powers of the raw inputs. Beside `constant()` they
            make the Vandermonde matrix.
        weights: `(rows,)`. Rows of weight zero do not count towards the ranges.
        max_bytes: a basis is refused if fitting it would need more memory than this.

    Returns:
        A basis of `comb(inputs + degree, degree) − 1` units.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> basis = je.basis.polynomial(x, 3, standardize=False)
        >>> print(je.features(basis, x)[3])
        [0.5   0.25  0.125]
    """
    inputs, degree = as_inputs(x), checks.size("degree", degree)
    rows, count = inputs.value.shape
    terms = count_terms(count, degree)
    checks.memory(
        f"Fitting the {terms:,} terms of degree {degree} in {count} inputs",
        4 * terms**2 * float_type(inputs).itemsize,
        max_bytes,
        "Lower the degree, use basis.random or basis.radial",
    )
    standardize = checks.flag("standardize", standardize)
    inputs, padded = pad_rows(inputs, as_weights(weights, rows), COARSE)
    scaler = _fit_range(inputs, padded) if standardize else fit_scaler(inputs, padded, False)
    return Polynomial(scaler, degree, standardize)


def count_terms(inputs: int, degree: int) -> int:
    """The number of terms without the constant, capped where no memory could hold them."""
    few = min(inputs, degree, 100)
    return min(math.comb(inputs + degree, few) - 1, 10**18)


def factors(inputs: int, degree: int) -> np.ndarray:
    """Each term's factors as `power * inputs + input`, one term per column, padded with zeros."""
    table = np.zeros((min(inputs, degree), count_terms(inputs, degree)), np.int32)
    terms = itertools.chain.from_iterable(
        itertools.combinations_with_replacement(range(inputs), total + 1) for total in range(degree)
    )
    for column, term in enumerate(terms):
        for row, (index, power) in enumerate(collections.Counter(term).items()):
            table[row, column] = power * inputs + index
    return table


@compiled()
def _fit_range(x: Inputs, weights: Array | None) -> Scaler:
    """The scaler that maps the range of each input to [−1, 1]."""
    x = cast(x, float_type(x))
    scaler = fit_scaler(x, weights)
    z = scaler(x)
    counts = row_shares(x, weights)[:, None] > 0
    low, high = z.min(0, where=counts, initial=jnp.inf), z.max(0, where=counts, initial=-jnp.inf)
    half = nonzero((high - low) / 2)
    return Scaler(scaler.shift, scaler.scale * half, (scaler.offset + (high + low) / 2) / half)
