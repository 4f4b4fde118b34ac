"""Bases side by side."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.basis.base import Basis, check_basis, evaluate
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
