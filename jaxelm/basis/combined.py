"""Bases side by side."""

import itertools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.basis.affine import Constant, Linear
from jaxelm.basis.base import Basis, check_basis, count_units, evaluate
from jaxelm.core.data import Inputs


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Concat(Basis):
    """The features of each of `parts`, in order."""

    parts: tuple[Basis, ...]

    def __call__(self, x: Array) -> Array:
        return self._evaluate(Inputs(x))

    def _evaluate(self, x: Inputs) -> Array:
        return jnp.concatenate([evaluate(part, x) for part in self.parts], axis=1)

    def weighted_sum(self, x: Inputs, coef: Array) -> Array:
        first, *rest = (part.weighted_sum(x, coef[units]) for part, units in self._places(x))
        return sum(rest, first)

    def rule_parts(self) -> list[tuple[Basis, slice]]:
        linear = [part for part in self.parts if isinstance(part, Linear)]
        if not linear:
            return []
        row: Any = jax.ShapeDtypeStruct((1, linear[0].scaler.shift.shape[-1]), jnp.float32)
        return [
            pair for pair in self._places(Inputs(row)) if isinstance(pair[0], Linear | Constant)
        ]

    def _places(self, x: Inputs) -> list[tuple[Basis, slice]]:
        """Each part with its place among the units."""
        edges = itertools.accumulate((count_units(part, x) for part in self.parts), initial=0)
        return list(
            zip(self.parts, itertools.starmap(slice, itertools.pairwise(edges)), strict=True)
        )

    def parameters(self) -> dict[str, Any]:
        merged: dict[str, dict[int, Any]] = {}
        for index, part in enumerate(self.parts):
            for name, value in part.parameters().items():
                merged.setdefault(name, {})[index] = value
        return merged

    def with_parameters(self, parameters: dict[str, Any]) -> "Concat":
        def own(index: int) -> dict[str, Any]:
            return {name: each[index] for name, each in parameters.items() if index in each}

        return Concat(tuple(part.with_parameters(own(i)) for i, part in enumerate(self.parts)))


def concat(*bases: Basis) -> Concat:
    """The bases side by side. `concat(linear(x), random(key, x, n))` is an RVFL network."""
    if not bases:
        raise ValueError("concat got no basis; expected at least one.")
    return Concat(tuple(part for basis in bases for part in parts_of(check_basis(basis))))


def parts_of(basis: Basis) -> tuple[Basis, ...]:
    """The parts of a concatenation, or the basis alone."""
    return basis.parts if isinstance(basis, Concat) else (basis,)
