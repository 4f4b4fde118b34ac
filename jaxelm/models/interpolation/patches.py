"""Local interpolation: many small systems of one size, and the basis that blends them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxelm.basis.base import ScaledBasis
from jaxelm.core import checks
from jaxelm.core.data import Data, Inputs, Rows
from jaxelm.core.trees import cast, record
from jaxelm.geometry.scaling import Scaler, fit_scaler
from jaxelm.linalg.products import epsilon
from jaxelm.model import Model
from jaxelm.models.interpolation.cells import Cells, Layout, partition, weigh_patches
from jaxelm.models.interpolation.system import Interpolant, Spline, outputs_at, solve_subsets
from jaxelm.runtime.chunks import chunk_rows, map_chunks
from jaxelm.runtime.stages import compiled


@record
class Patches(ScaledBasis):
    """One feature for each output: a smooth blend of the few local interpolants near a point.

    Attributes:
        cells: the tree that finds and weighs them, in standardised coordinates.
        models: the stack of local interpolants, which take those coordinates.
    """

    cells: Cells
    models: Model

    def expand(self, z: Array) -> Array:
        def blend(point: Array) -> Array:
            patches, weights = weigh_patches(self.cells, point)
            near = jax.tree.map(lambda leaf: leaf[patches], self.models)
            values = jax.vmap(outputs_at, (0, None))(near, Inputs(point[None]))
            return jnp.average(values[:, 0], 0, weights)

        return map_chunks(jax.vmap(blend), z, chunk_rows(self.models.coef[0].size << z.shape[1]))


def solve_patches(data: Data, rows: Rows, spline: Spline, neighbors: int) -> Interpolant:
    """Interpolates `rows`, which are those of `data` with the repeats merged, patch by patch."""
    with jax.ensure_compile_time_eval():
        scaler = fit_scaler(data.x, data.weights)
    exact, x = jax.tree.map(lambda part: np.asarray(part, float), (scaler, data.x))
    # These are the rows that merging has left with weight, which the host may not be able to see.
    kept = np.flatnonzero(np.asarray(data.weights))
    distinct = kept[np.unique(np.hstack(jax.tree.leaves(x))[kept], return_index=True, axis=0)[1]]
    eps = float(epsilon(spline.width))

    def lay_out(width: np.ndarray | int) -> Layout:
        cells, sites, loose = partition(exact(x)[distinct], exact.scale / width, neighbors, eps)
        return cells, distinct[sites], loose

    # If the host cannot see the widths, it lays out the patches for both default metrics.
    widths = [exact.scale, 1] if checks.is_traced(spline.width) else [np.asarray(spline.width)]
    return _solve(rows, scaler, spline, jax.tree.map(_stack_padded, *map(lay_out, widths)))


def _stack_padded(*arrays: np.ndarray) -> np.ndarray:
    """Their length is rounded up, by a 16th at most, so that similar sites share a program."""
    length = max(map(len, arrays))
    length += -length % 2 ** max(length.bit_length() - 5, 0)
    return np.stack([array.take(range(length), axis=0, mode="clip") for array in arrays])


@compiled()
def _solve(rows: Rows, scaler: Scaler, spline: Spline, layouts: Layout) -> Interpolant:
    """Of the stacked layouts, this takes the last if the widths are nearly alike."""
    alike = jnp.ptp(jnp.log(spline.width)) < jnp.ptp(jnp.log(spline.width / scaler.scale))
    cells, sites, loose = jax.tree.map(lambda stack: stack[-1 * alike], layouts)
    fits = solve_subsets(rows, scaler, spline, sites, jnp.diff(sites, prepend=-1) != 0, loose)
    identity = jnp.diag(jnp.ones_like(fits.error[0]))
    basis = Patches(scaler, cast(cells, identity.dtype), fits.model)
    return Interpolant(Model(basis, identity, 0 * identity[0]), fits.error.max(0), fits.rank.min())
