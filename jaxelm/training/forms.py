"""Reparametrisations of a basis, which exist only while it is trained."""

import abc
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.basis.base import Basis, PreciseBasis, evaluate
from jaxelm.basis.hidden_layer import Neurons
from jaxelm.basis.radial_units import Radial
from jaxelm.core.data import Inputs
from jaxelm.core.trees import record
from jaxelm.geometry.distances import rough_distances, rough_gaussian_sums
from jaxelm.geometry.kernels import apply_kernel, profile

# With pooled widths, centres move at this fraction of the learning rate, which keeps them spread
# over the rows. The figure is one of the defaults that were chosen for `fit_rbf`.
_CENTER_PACE = 0.4


@dataclass(frozen=True)
class Form(PreciseBasis):
    """A basis as its `start` and the `changes` to it, which are what training moves."""

    start: Any
    changes: dict[str, Any]

    @abc.abstractmethod
    def current(self) -> Basis:
        """The basis with the changes made."""

    def _evaluate(self, x: Inputs) -> Array:
        return evaluate(self.current(), x)

    def parameters(self) -> dict[str, Any]:
        return self.changes

    def with_parameters(self, parameters: dict[str, Any]) -> Any:
        return replace(self, changes=parameters)


@record
class MovingNeurons(Form):
    """A hidden layer whose weights move."""

    def current(self) -> Neurons:
        w, b = self.changes["neurons"]
        return replace(self.start, w=self.start.w + w, b=self.start.b + b)


@record
class PooledWidths(Form):
    """Radial units that learn their widths together.

    The change to a log width is the sum of three terms: one for its input, which all units share;
    one for its unit; and one for that input of that unit. Training penalises the last two.
    """

    def current(self) -> Radial:
        centers = self.start.locations + _CENTER_PACE * self.changes["centers"]
        log_widths = sum(self.changes["widths"], self.start.log_widths)
        return replace(self.start, locations=centers, log_widths=log_widths)

    def _evaluate(self, x: Inputs) -> Array:
        units = self.current()
        if profile(units.kernel).cusp or not units.separable:
            return evaluate(units, x)
        q = rough_distances(units.scaler(x), units.locations, units.log_widths)
        return apply_kernel(units.kernel, q, False)

    def weighted_sum(self, x: Inputs, coef: Array) -> Array:
        units = self.current()
        if units.kernel != "gaussian" or not units.separable:
            return super().weighted_sum(x, coef)
        return rough_gaussian_sums(units.scaler(x), units.locations, units.log_widths, coef)


def reformed(basis: Basis, pool: bool, thaw: bool) -> Basis:
    """The basis, with `PooledWidths` if `pool` is true, and `MovingNeurons` if `thaw` is."""

    def reform(part: Any) -> Any:
        if pool and isinstance(part, Radial):
            zero = jnp.zeros_like(part.log_widths)
            widths = zero[:1], zero[:, :1], zero
            return PooledWidths(part, {"centers": jnp.zeros_like(part.locations), "widths": widths})
        if thaw and isinstance(part, Neurons):
            return MovingNeurons(
                part, {"neurons": (jnp.zeros_like(part.w), jnp.zeros_like(part.b))}
            )
        return part

    return jax.tree.map(reform, basis, is_leaf=lambda part: isinstance(part, Radial | Neurons))


def has_neurons(basis: Basis) -> bool:
    """Whether there is a hidden layer whose weights could move."""
    parts = jax.tree.leaves(basis, lambda part: isinstance(part, Neurons))
    return any(isinstance(part, Neurons) for part in parts)


def settled(basis: Basis) -> Basis:
    """The inverse of `reformed`: an ordinary basis again, with the changes made."""
    return jax.tree.map(lambda p: p.current() if _is_form(p) else p, basis, is_leaf=_is_form)


def unshared_squares(basis: Basis) -> Any:
    """The sum of the squared changes to log widths that belong to single units."""
    pooled = [part for part in jax.tree.leaves(basis, _is_form) if isinstance(part, PooledWidths)]
    return sum((term**2).sum() for part in pooled for term in part.changes["widths"][1:])


def _is_form(part: Any) -> bool:
    return isinstance(part, Form)
