"""The caller's conditions on a function, as residuals of a readout and their derivatives."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxelm.basis.base import Basis
from jaxelm.core import checks
from jaxelm.core.data import as_inputs
from jaxelm.core.trees import cast
from jaxelm.model import Model, as_function
from jaxelm.runtime.chunks import chunk_rows, row_count
from jaxelm.runtime.padding import pad_rows


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Program:
    """A residual, traced anew in each call, so that none goes stale when a global changes."""

    residual: Callable[..., Any]
    text: str
    jaxpr: Any = field(compare=False)


class Condition(NamedTuple):
    """A residual with what it closes over, its rows, and their weights: zero for padding.

    The unknowns are `coef` with `intercept` as one more row, flattened.
    """

    program: _Program
    constants: list[Any]
    rows: list[Array]
    weights: Any

    @property
    def components(self) -> int:
        """How many numbers the residual gives at each point."""
        return self.program.jaxpr.outvars[0].aval.size

    def chunk(self, unknowns: Array, least: int = 64) -> int:
        """How many points to take at once, for at `least` so many residuals."""
        return max(chunk_rows(4 * len(unknowns), least) // self.components, 1)

    def residuals(self, unknowns: Array, rows: list[Array]) -> Array:
        """`(points, components)`."""
        return jax.vmap(self._at, (None, 0))(unknowns, rows)

    def linearise(self, unknowns: Array, rows: list[Array]) -> tuple[Array, Array]:
        """Their `(points, components, unknowns)` Jacobian, and the residuals."""
        both = jax.jacrev(lambda *arguments: 2 * (self._at(*arguments),), has_aux=True)
        return jax.vmap(both, (None, 0))(unknowns, rows)

    def _at(self, unknowns: Array, row: list[Array]) -> Array:
        return jax.core.eval_jaxpr(self.program.jaxpr, self.constants, unknowns, *row)[0]


def read_condition(index: int, given: Any) -> tuple[Callable[..., Any], list[Any]]:
    """Checks `(residual, points, *columns)`."""
    name = f"condition {index}"
    if not isinstance(given, tuple | list) or len(given) < 2 or not callable(given[0]):
        raise TypeError(
            f"{name} is a {type(given).__name__}; expected (residual, points, *columns), with a "
            "function residual(u, point, *values). Put even one condition in a list."
        )
    points = checks.as_array(f"{name}'s points", given[1])
    points = as_inputs(points, f"{name}'s points").value.reshape(points.shape)
    columns = [checks.finite(f"{name}'s column {i}", part) for i, part in enumerate(given[2:])]
    for at, column in enumerate(columns):
        if column.shape[:1] != points.shape[:1]:
            raise ValueError(
                f"{name}'s column {at} has shape {column.shape}; expected one row for each of its "
                f"{len(points)} points. Close over a value that they share."
            )
    return given[0], [points, *columns]


def trace_condition(
    residual: Callable[..., Any], rows: list[Any], basis: Basis, shape: tuple[int, ...], dtype: Any
) -> Condition:
    """For unknowns of `shape`, `(units + 1,)` or `(units + 1, outputs)`."""

    def at(unknowns: Array, *row: Array) -> Array:
        readout = unknowns.reshape(shape)
        u = as_function(Model(basis, readout[:-1], readout[-1]))
        if (value := residual(u, *cast(row, dtype))) is None:
            raise TypeError(f"the residual {residual} gave None; expected what should be zero.")
        return ravel_pytree(value)[0].astype(dtype)

    one = [jax.ShapeDtypeStruct(part.shape[1:], jnp.result_type(part)) for part in rows]
    traced = jax.make_jaxpr(at)(jax.ShapeDtypeStruct((math.prod(shape),), dtype), *one)
    rows, weights = pad_rows(rows, None)
    weights = np.ones(row_count(rows), np.float32) if weights is None else weights
    return Condition(
        _Program(residual, str(traced.jaxpr), traced.jaxpr), traced.consts, rows, weights
    )
