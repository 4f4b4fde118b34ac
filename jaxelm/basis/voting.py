"""The bases behind `fit_votes`."""

from dataclasses import dataclass, field

import jax.numpy as jnp
from jax import Array, lax

from jaxelm.basis.base import STATIC, PreciseBasis, evaluate
from jaxelm.basis.radial_units import Radial
from jaxelm.core.closures import register_with_closures
from jaxelm.core.data import Inputs
from jaxelm.core.trees import record
from jaxelm.geometry.distances import squared_distances
from jaxelm.geometry.kernels import apply_kernel
from jaxelm.linalg.products import matmul, nonzero
from jaxelm.runtime.chunks import chunk_rows, map_chunks


@register_with_closures
@dataclass(frozen=True)
class Nearest(Radial):
    """Normalised radial units, one for each training row, of which only the nearest are active.

    Attributes:
        k: how many units are active for a row, or `None` for all.
        equally: whether those have equal shares, rather than shares in proportion to the kernel.
        weights: `(units,)` factors on the shares. A unit of weight zero is never active.
    """

    k: int | None = field(default=1, metadata=STATIC)
    equally: bool = field(default=True, metadata=STATIC)
    weights: Array | None = None

    def expand(self, z: Array) -> Array:
        q = squared_distances(z, self.locations, self.log_widths, exact=True)
        weights = jnp.ones((1, 1), q.dtype) if self.weights is None else self.weights[None]
        kernel = jnp.ones_like if self.equally else self.kernel
        if self.k is None:
            shares = apply_kernel(kernel, q, normalize=True)
        else:
            _, which = lax.top_k(jnp.where(weights > 0, -q, -jnp.inf), self.k)
            shares = apply_kernel(kernel, jnp.take_along_axis(q, which, axis=1), normalize=True)
            shares = jnp.put_along_axis(jnp.zeros_like(q), which, shares, axis=1, inplace=False)
        if self.weights is None:
            return shares
        return shares * weights / nonzero((shares * weights).sum(axis=1, keepdims=True))


@record
class Tally(PreciseBasis):
    """One feature for each class: the logarithm of its share of the vote.

    The softmax of these features is the shares themselves.

    Attributes:
        voters: normalised radial units, one for each training row.
        ballots: `(units, classes)`, the one-hot label of each of those rows.
    """

    voters: Radial
    ballots: Array

    def _evaluate(self, x: Inputs) -> Array:
        def count(chunk: Inputs) -> Array:
            return matmul(evaluate(self.voters, chunk), self.ballots)

        shares = map_chunks(count, x, chunk_rows(len(self.ballots)))
        # The floor keeps scores finite, and its square, in a derivative, above zero.
        return jnp.log(jnp.maximum(shares, float(jnp.finfo(shares.dtype).tiny) ** 0.5))
