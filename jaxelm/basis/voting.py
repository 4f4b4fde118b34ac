"""The bases behind `fit_votes`."""

from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxelm.basis.base import STATIC, Basis, evaluate
from jaxelm.basis.radial_units import Radial
from jaxelm.core.chunks import chunk_rows, map_chunks
from jaxelm.core.data import Inputs
from jaxelm.geometry.distances import squared_distances
from jaxelm.geometry.kernels import apply_kernel
from jaxelm.linalg.products import matmul


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Nearest(Radial):
    """Normalised radial units of which only the `k` nearest answer, `equally` or by the kernel."""

    k: int = field(default=1, metadata=STATIC)
    equally: bool = field(default=True, metadata=STATIC)

    def expand(self, z: Array) -> Array:
        q = squared_distances(z, self.locations, self.log_widths, exact=True)
        closeness, which = lax.top_k(-q, self.k)
        kernel = jnp.ones_like if self.equally else self.kernel
        shares = apply_kernel(kernel, -closeness, normalize=True)
        return jnp.put_along_axis(jnp.zeros_like(q), which, shares, axis=1, inplace=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tally(Basis):
    """The logarithm of each class's share of the vote, whose softmax is that share.

    Attributes:
        voters: normalised radial units.
        ballots: `(units, classes)`, one-hot.
    """

    voters: Radial
    ballots: Array

    def __call__(self, x: Array) -> Array:
        return self._evaluate(Inputs(x))

    def _evaluate(self, x: Inputs) -> Array:
        def count(chunk: Inputs) -> Array:
            return matmul(evaluate(self.voters, chunk), self.ballots)

        shares = map_chunks(count, x, chunk_rows(len(self.ballots)))
        # The floor keeps scores finite, and its square, in a derivative, above zero.
        return jnp.log(jnp.maximum(shares, float(jnp.finfo(shares.dtype).tiny) ** 0.5))

    def parameters(self) -> dict[str, Any]:
        return {}

    def with_parameters(self, parameters: dict[str, Any]) -> Self:
        return self
