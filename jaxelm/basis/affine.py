"""The inputs themselves, and the constant."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.basis.base import Basis, ScaledBasis
from jaxelm.core import checks
from jaxelm.core.data import as_inputs, as_weights
from jaxelm.geometry.scaling import fit_scaler


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Linear(ScaledBasis):
    """One feature per input."""

    def expand(self, z: Array) -> Array:
        return z

    def rule_parts(self) -> list[tuple[Basis, slice]]:
        return [(self, slice(0, self.scaler.shift.shape[-1]))]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Constant(Basis):
    """One feature, always 1."""

    def __call__(self, x: Array) -> Array:
        return jnp.ones((x.shape[0], 1), x.dtype)


def linear(x: Any, *, standardize: bool = True, weights: Any = None) -> Linear:
    """The inputs as features, with no constant column.

    Args:
        x: `(rows, inputs)` or `(rows,)`; the basis records its means and standard deviations.
        standardize: `False` leaves the inputs as they are.
        weights: row weights for those statistics.
    """
    inputs, standardize = as_inputs(x), checks.flag("standardize", standardize)
    return Linear(fit_scaler(inputs, as_weights(weights, len(inputs.value)), standardize))


def constant() -> Constant:
    """A column of ones. With `intercept=False` it gives a constant that is penalised."""
    return Constant()
