"""A weighted least-squares problem whose matrix is made on demand."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.runtime.chunks import sum_chunks


class Problem(NamedTuple):
    """Minimise `Σ weights · (expand(rows) @ coef + intercept − targets)²`, plus a penalty.

    Attributes:
        expand: maps any chunk of `rows` to its part of the matrix. It is a
            `jax.tree_util.Partial`, so that derivatives reach what it closes over.
        rows: a pytree whose leaves share their first axis.
        targets: `(rows, outputs)`, in the working precision.
        weights: `(rows,)`, in the same precision.
    """

    expand: Callable[[Any], Array]
    rows: Any
    targets: Array
    weights: Array

    @property
    def units(self) -> int:
        """The number of columns of the matrix."""
        row = jax.tree.map(lambda a: jax.ShapeDtypeStruct((1, *a.shape[1:]), a.dtype), self.rows)
        return _expand.eval_shape(self.expand, row).shape[1]

    @property
    def width(self) -> int:
        """The number of columns of `[1, matrix, targets]`."""
        return 1 + self.units + self.targets.shape[1]

    @property
    def pairs(self) -> tuple[Any, Array]:
        """The rows beside their targets, to be cut into chunks."""
        return self.rows, self.targets

    def on(self, pairs: tuple[Any, Array], weights: Array) -> "Problem":
        """The same problem on other rows, such as a chunk of its own."""
        return Problem(self.expand, *pairs, weights)

    def sum(self, term: Callable[[Any, Array], Any], size: int, skip: bool = False) -> Any:
        """The sum of `term(pairs, weights)` over chunks of `size` rows, as in `sum_chunks`."""
        return sum_chunks(term, self.pairs, self.weights, size, skip)

    def columns(
        self, pairs: tuple[Any, Array], factors: Array, shift: Array | None = None
    ) -> Array:
        """A chunk of `[1, [matrix, targets] − shift]`, transposed, each row times its factor."""
        return jnp.concatenate(self.parts(pairs, factors, shift))

    def parts(self, pairs: tuple[Any, Array], factors: Array, shift: Array | None) -> list[Array]:
        """The ones, the matrix and the targets of `columns`, apart: joining them costs a copy."""
        rows, targets = pairs
        parts = [_expand(self.expand, rows).astype(targets.dtype).T, targets.T]
        if shift is not None:
            shifts = jnp.split(shift[:, None], [len(parts[0])])
            parts = [part - own for part, own in zip(parts, shifts, strict=True)]
        # A row of weight zero must add nothing, even where its features overflow.
        parts = [jnp.where(factors[None] == 0, 0, factors[None] * part) for part in parts]
        return [factors[None], *parts]

    def centred(self, pairs: tuple[Any, Array], means: tuple[Array, Array]) -> tuple[Array, Array]:
        """A chunk's matrix and targets less their `means`, transposed and not weighted."""
        matrix = self.expand(pairs[0]).astype(pairs[1].dtype).T
        # Only a row of weight zero can be other than finite here.
        matrix = jnp.where(jnp.isfinite(matrix), matrix - means[0][:, None], 0)
        return matrix, pairs[1].T - means[1][:, None]


class CentredProblem(Problem):
    """A problem whose rows are centred already, so `centred` subtracts nothing.

    Adding a large mean to such rows, only to subtract it again, would round their detail away.
    """

    def centred(self, pairs: tuple[Any, Array], means: tuple[Array, Array]) -> tuple[Array, Array]:
        return self.expand(pairs[0]).T, pairs[1].T


@jax.jit
def _expand(expand: Callable[[Any], Array], rows: Any) -> Array:
    return expand(rows)
