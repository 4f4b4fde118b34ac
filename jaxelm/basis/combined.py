"""Bases side by side, and one after another."""

import itertools
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxelm.basis.affine import Constant, Linear
from jaxelm.basis.base import Basis, PreciseBasis, check_basis, count_units, evaluate, evaluate_once
from jaxelm.basis.curves import Curves
from jaxelm.core import checks
from jaxelm.core.closures import Closure, capture
from jaxelm.core.data import Inputs
from jaxelm.core.rounding import warn_of_rounding
from jaxelm.core.trees import record
from jaxelm.runtime.stages import lenient


@dataclass(frozen=True)
class Composite(PreciseBasis):
    """A basis made of others. Its parameters are theirs, keyed by name and then by part."""

    parts: tuple[Basis, ...]

    def parameters(self) -> dict[str, Any]:
        merged: dict[str, dict[int, Any]] = {}
        for index, part in enumerate(self.parts):
            for name, value in part.parameters().items():
                merged.setdefault(name, {})[index] = value
        return merged

    def with_parameters(self, parameters: dict[str, Any]) -> Self:
        def own(index: int) -> dict[str, Any]:
            return {name: each[index] for name, each in parameters.items() if index in each}

        return type(self)(tuple(part.with_parameters(own(i)) for i, part in enumerate(self.parts)))


@record
class Concat(Composite):
    """The features of each of `parts`, in order."""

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
            pair
            for pair in self._places(Inputs(row))
            if isinstance(pair[0], Linear | Constant | Curves)
        ]

    def _places(self, x: Inputs) -> list[tuple[Basis, slice]]:
        """Each part with its place among the units."""
        edges = itertools.accumulate((count_units(part, x) for part in self.parts), initial=0)
        return list(
            zip(self.parts, itertools.starmap(slice, itertools.pairwise(edges)), strict=True)
        )


@record
class Chain(Composite):
    """Each of `parts` takes the features of the one before."""

    def _evaluate(self, x: Inputs) -> Array:
        for part in self.parts:
            x = Inputs(evaluate(part, x))
        return x.value


@record
class Captured(PreciseBasis):
    """A basis whose functions close over traced values.

    Attributes:
        inner: the basis as the caller built it.
        closure: computes the features from `inner` and one row, and holds those values as leaves.
    """

    inner: Basis
    closure: Closure

    def _evaluate(self, x: Inputs) -> Array:
        rows = jax.tree.map(lambda part: part[:, None], x.with_remainder())
        return jax.vmap(self.closure, (None, 0))(self.inner, rows)[:, 0]

    def parameters(self) -> dict[str, Any]:
        return self.inner.parameters()

    def with_parameters(self, parameters: dict[str, Any]) -> Self:
        return replace(self, inner=self.inner.with_parameters(parameters))


def concat(*bases: Basis) -> Concat:
    """Puts bases side by side, so that one readout uses the features of all.

    `concat(linear(x), random(key, x, units))` is a random vector functional link (RVFL) network.

    Args:
        *bases: one or more bases that take the same inputs.

    Returns:
        A basis with the units of each, in order. Its `parts` are the bases.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> basis = je.basis.concat(je.basis.constant(), je.basis.linear(x))
        >>> print(np.round(je.features(basis, x)[-1], 2))
        [1.   1.41]
    """
    if not bases:
        raise ValueError("concat got no basis; expected at least one.")
    return Concat(tuple(part for basis in bases for part in parts_of(check_basis(basis))))


def chain(first: Basis, *rest: Basis) -> Chain:
    """Stacks bases as layers, so that each takes the features of the one before.

    Args:
        first: the layer that takes the inputs.
        *rest: the later layers. Build each on the features of the layer before it.

    Returns:
        A basis with the units of the last layer. Its `parts` are the layers.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> first = je.basis.random(jax.random.key(0), x, 3)
        >>> second = je.basis.random(jax.random.key(1), je.features(first, x), 2)
        >>> je.features(je.basis.chain(first, second), x).shape
        (5, 2)
    """
    return Chain(tuple(map(check_basis, (first, *rest))))


def parts_of(basis: Basis) -> tuple[Basis, ...]:
    """The parts of a concatenation, or the basis alone."""
    return basis.parts if isinstance(basis, Concat) else (basis,)


def captured(basis: Basis, x: Inputs) -> Basis:
    """The basis of a fit on `x`, with the traced values that its functions close over as leaves.

    A function of a whole row can be traced only here, where the number of inputs is known.
    """
    if isinstance(check_basis(basis), Concat):
        return Concat(tuple(captured(part, x) for part in parts_of(basis)))
    row: Any = jax.ShapeDtypeStruct((1, x.value.shape[1]), x.value.dtype)
    closure = capture(evaluate_once, basis, Inputs(row, row))
    return basis if closure is None else Captured(basis, closure)


@lenient
def warn_if_detail_is_lost(basis: Basis, x: Inputs) -> None:
    """Warns if an input is too far from zero for float32, and the basis does not centre it.

    On a sample of about 64 rows, it finds the inputs that rounding moves by over a thousandth of
    their range. A part whose features are the same without that remainder has not used it.
    """
    if x.remainder is None or not len(x.value) or not checks.can_evaluate(basis, x):
        return
    stride = max(len(x.value) // 64, 1)
    value, lost = jax.tree.map(lambda part: np.asarray(part[::stride]), x)
    spread = np.ptp(np.float64(value) + lost, axis=0)
    for index in np.flatnonzero((spread > 0) & (np.abs(lost).max(axis=0) > 1e-3 * spread)):
        without: Any = np.where(np.arange(len(spread)) == index, 0, lost)
        for part in parts_of(basis):
            pair = (evaluate_once(part, Inputs(value, each)) for each in (lost, without))
            if not isinstance(part, Constant) and np.array_equal(*pair):
                what = f"x's column {index}, which {type(part).__name__} does not centre,"
                warn_of_rounding(what, np.float32)
                return
