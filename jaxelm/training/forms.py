"""Other coordinates for a part of a basis, which exist only while it is trained."""

from dataclasses import replace
from typing import Any

import jax
from jax import Array

from jaxelm.basis.base import Basis, PreciseBasis
from jaxelm.basis.hidden_layer import Neurons
from jaxelm.basis.radial_units import Radial
from jaxelm.core.data import Inputs
from jaxelm.core.trees import record, zeros_like
from jaxelm.linalg.products import sum_of_squares

# With pooled widths, centres move at this fraction of the learning rate, which keeps them spread
# over the rows. The figure is one of the defaults that were chosen for `fit_rbf`.
_CENTER_PACE = 0.4


@record
class Form(PreciseBasis):
    """Neurons or radial units as their `start`, and the `changes` to it that training moves.

    This lets the weights of neurons move, and radial units pool their widths. The change to a log
    width is then the sum of three terms: one for its input, which all units share; one for its
    unit; and one for that input of that unit. Training penalises the last two.
    """

    start: Neurons | Radial
    changes: dict[str, Any]

    def current(self) -> Any:
        """The start with the changes made."""
        start, changes = self.start, self.changes
        if isinstance(start, Neurons):
            w, b = changes["neurons"]
            return replace(start, w=start.w + w, b=start.b + b)
        centers = start.locations + _CENTER_PACE * changes["centers"]
        log_widths = sum(changes["widths"], start.log_widths)
        return replace(start, locations=centers, log_widths=log_widths)

    def _evaluate(self, x: Inputs) -> Array:
        return self.current()._evaluate(x)

    def weighted_sum(self, x: Inputs, coef: Array) -> Array:
        return self.current().weighted_sum(x, coef)

    def parameters(self) -> dict[str, Any]:
        return self.changes

    def with_parameters(self, parameters: dict[str, Any]) -> "Form":
        return Form(self.start, parameters)


def as_form(part: Neurons | Radial) -> Form:
    """Neurons or radial units with no changes yet."""
    if isinstance(part, Neurons):
        return Form(part, zeros_like({"neurons": (part.w, part.b)}))
    own = part.log_widths
    return Form(part, zeros_like({"centers": part.locations, "widths": (own[:1], own[:, :1], own)}))


def map_parts(change: Any, basis: Basis, kind: Any) -> Basis:
    """The basis with `change(part)` in place of each part of this kind, or of these kinds."""

    def is_kind(part: Any) -> bool:
        return isinstance(part, kind)

    return jax.tree.map(
        lambda part: change(part) if is_kind(part) else part, basis, is_leaf=is_kind
    )


def find_parts(basis: Basis, kind: type) -> list[Any]:
    """The parts of this kind, however deep they lie in the basis."""
    leaves = jax.tree.leaves(basis, lambda part: isinstance(part, kind))
    return [part for part in leaves if isinstance(part, kind)]


def with_pooling(loss: Array, basis: Basis, pooling: Array) -> Array:
    """The loss, raised for the changes to log widths that belong to single units.

    It is raised in proportion to its own size, so that pooling is weak where there is little noise.
    """
    unshared = [form.changes.get("widths", ())[1:] for form in find_parts(basis, Form)]
    return loss + abs(loss) * pooling * sum(map(sum_of_squares, jax.tree.leaves(unshared)))
