"""The caller's conditions on a function, traced as functions of its readout.

The *unknowns* are the readout's `coef` with its `intercept` as one more row, flattened.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jaxelm.basis.base import Basis
from jaxelm.core import checks
from jaxelm.core.data import as_inputs
from jaxelm.core.trees import cast
from jaxelm.model import Model, as_function
from jaxelm.runtime.chunks import chunk_rows, map_chunks
from jaxelm.runtime.padding import pad_rows

Residual = Callable[..., Any]


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Program:
    """A residual, traced anew in each call, so that none goes stale when a global changes.

    A `Closure` would be compiled again for each trace, but equal programs share their compilation.

    Attributes:
        residual: the caller's function.
        order: the order of the highest derivative that it takes.
        text: the jaxpr in print, by which two programs are compared.
        jaxpr: gives the residual's components at one point, and the solution there.
    """

    residual: Residual
    order: int
    text: str
    jaxpr: Any = field(compare=False)


class Condition(NamedTuple):
    """A residual, the arrays that it closes over, and its rows.

    `rows` holds a mask, which is zero for padding, then the points, then the caller's columns.
    """

    program: _Program
    constants: list[Any]
    rows: list[Array]

    def at(self, unknowns: Array, row: list[Array]) -> list[Array]:
        """The `(components,)` residuals at one row, and the solution's value there."""
        return jax.core.eval_jaxpr(self.program.jaxpr, self.constants, unknowns, *row)

    def values(self, many: Array) -> Array:
        """`(points, len(many), ...)`: the solution, for each of `many` values of the unknowns."""
        at_row = jax.vmap(self.at, (0, None))
        return map_points(lambda row: at_row(many, row)[1], self.rows, many[0])


def map_points(apply: Callable[[Any], Any], rows: Any, unknowns: Array) -> Any:
    """`apply` for each row, in chunks whose derivatives in the unknowns fit in the cache."""
    return map_chunks(jax.vmap(apply), rows, chunk_rows(4 * len(unknowns)))


def read_condition(index: int, given: Any) -> tuple[Residual, list[Any]]:
    """Checks `(residual, points, *columns)`, and gives the residual and a list of the arrays."""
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
    residual: Residual, rows: list[Any], basis: Basis, inputs: int, start: Array, outputs: tuple
) -> Condition:
    """Traces a residual for unknowns like `start`, and a solution of shape `outputs`."""
    orders = [0]

    # The identity. Put in front of `u`, it notes how often the residual differentiates `u`.
    @functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
    def watch(order: int, point: Any) -> Any:
        return point

    @watch.defjvp
    def watch_jvp(order: int, points: Any, tangents: Any) -> Any:
        orders.append(order)
        return watch(order + 1, *points), *tangents

    def at(unknowns: Array, mask: Array, point: Array, *values: Array) -> tuple[Array, Array]:
        readout = unknowns.reshape(-1, *outputs)
        model = Model(basis, readout[:-1], readout[-1])
        u = Partial(lambda plain, point: plain(watch(1, point)), as_function(model))
        if (value := residual(u, *cast((point, *values), start.dtype))) is None:
            raise TypeError(f"the residual {residual} gave None; expected what should be zero.")
        value = ravel_pytree(value)[0]
        if jnp.iscomplexobj(value):
            value = jnp.append(value.real, value.imag)
        # The points of a periodic edge, for example, have fewer coordinates than `u` takes.
        return mask * value.astype(start.dtype), mask * (
            u(point) if point.size == inputs else 0 * model.intercept
        )

    rows, mask = pad_rows(rows, np.ones(len(rows[0]), start.dtype))
    traced = jax.make_jaxpr(at)(start, mask[0], *(part[0] for part in rows))
    program = _Program(residual, max(orders), str(traced.jaxpr), traced.jaxpr)
    return Condition(program, traced.consts, [mask, *rows])
