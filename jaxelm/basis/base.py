"""What every basis provides."""

import abc
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.core.data import Inputs
from jaxelm.core.trees import cast, float_type
from jaxelm.core.typing import PyTree
from jaxelm.geometry.scaling import Scaler
from jaxelm.linalg.products import matmul
from jaxelm.table.encoding import Encoder

# Marks a dataclass field as part of the structure of a pytree, so that it is never traced.
STATIC = {"static": True}


class Basis(abc.ABC):
    """A map from rows of inputs to rows of features.

    To write one, subclass this as a frozen dataclass, register it with
    `jax.tree_util.register_dataclass`, and define `__call__`. `train` moves every leaf unless
    `parameters` and `with_parameters` say otherwise.
    """

    @abc.abstractmethod
    def __call__(self, x: Array) -> Array:
        """The `(rows, units)` features of `(rows, inputs)` inputs, each row treated alone."""

    def parameters(self) -> dict[str, PyTree]:
        """The trainable arrays in well-scaled coordinates, under the names that `freeze` takes."""
        leaves = jax.tree.leaves(self)
        return {"leaves": leaves} if leaves else {}

    def with_parameters(self, parameters: dict[str, PyTree]) -> Self:
        """This basis with new values for everything in `parameters()`."""
        return jax.tree.unflatten(jax.tree.structure(self), parameters.get("leaves", []))

    def weighted_sum(self, x: Inputs, coef: Array) -> Array:
        """`features @ coef`, which training differentiates. A basis may know a faster way."""
        return matmul(evaluate(self, x), coef)

    def rule_parts(self) -> list[tuple["Basis", slice]]:
        """The parts that make up a model's rule, each with the slice of the units that it gives."""
        return []

    @property
    def separable(self) -> bool:
        """Whether `take` can drop some units and leave the others as they were."""
        return False

    def take(self, units: Array) -> Self:
        """The `separable` basis with only the units at these indices."""
        raise TypeError(f"the units of a {type(self).__name__} cannot be dropped one by one.")

    def _evaluate(self, x: Inputs) -> Array:
        """The features of rows that may carry more detail than float32 holds."""
        return self(x.value)


class PreciseBasis(Basis):
    """A basis that defines `_evaluate`, and so sees what rounding to float32 dropped from `x`.

    It has nothing to train unless it overrides `parameters` and `with_parameters`.
    """

    def __call__(self, x: Array) -> Array:
        return self._evaluate(Inputs(x))

    def parameters(self) -> dict[str, PyTree]:
        return {}

    def with_parameters(self, parameters: dict[str, PyTree]) -> Self:
        return self


@dataclass(frozen=True)
class ScaledBasis(PreciseBasis):
    """A basis that standardises its inputs first. Training never moves the scaler."""

    scaler: Scaler
    # The names of the columns, if it was built from a frame.
    encoder: Encoder | None = field(default=None, kw_only=True)

    @abc.abstractmethod
    def expand(self, z: Array) -> Array:
        """The features of standardised inputs."""

    def _evaluate(self, x: Inputs) -> Array:
        return self.expand(self.scaler(x))


def evaluate(basis: Basis, x: Inputs) -> Array:
    """The features, in the wider precision of the basis and the inputs."""
    dtype = float_type(basis, x)
    values = cast(basis, dtype)._evaluate(cast(x, dtype))
    if jnp.ndim(values) != 2 or values.shape[0] != x.value.shape[0]:
        raise ValueError(
            f"{type(basis).__name__} gave features of shape {jnp.shape(values)} for inputs of "
            f"shape {x.value.shape}; expected (rows, units)."
        )
    return values.astype(dtype)


def count_units(basis: Basis, x: Inputs) -> int:
    """How many features the basis gives; nothing is computed."""
    row = Inputs(jax.ShapeDtypeStruct((1, x.value.shape[1]), x.value.dtype))  # type: ignore[arg-type]
    return evaluate_once.eval_shape(basis, row).shape[1]


# `jit` remembers what it has traced, so asking again about the same basis costs nothing.
evaluate_once = jax.jit(evaluate)


def check_basis(basis: Any) -> Basis:
    """`basis`, which must be a `Basis` that JAX can flatten."""
    if not isinstance(basis, Basis):
        raise TypeError(
            f"basis is a {type(basis).__name__}; expected one from jaxelm.basis, "
            "such as basis.linear(x), or a subclass of basis.Basis."
        )
    if jax.tree_util.all_leaves([basis]):
        raise TypeError(
            f"{type(basis).__name__} is not a pytree. "
            "Register it with jax.tree_util.register_dataclass."
        )
    return basis
