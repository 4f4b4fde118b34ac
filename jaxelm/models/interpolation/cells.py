"""A partition of unity: cells that fill space, each with a smooth weight and a patch of sites.

A cell is halved until its nearest sites include every site at which its weight is positive. So
cells are small in clusters and large in holes, and a blend of the patches meets every site.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# For each number of inputs: a cell's weight is positive in a box this many times its size, which
# must be below 2. More lowers the error a little and takes more patches. In three inputs, this is
# the least of four values tried that kept the error within a fifth of SciPy's.
_OVERLAP = {1: 1.6, 2: 1.6, 3: 1.18}
# A patch also takes its outer sites: those nearest to a few points scattered over that box, this
# many for each input. Where the sites are even, they are among the nearest anyway.
_OUTER_PER_INPUT = 5
# A cell is in a hole if no site is within this share of its radius. With less, the cells just
# beyond the edge of the sites would count, and raise the error there.
_HOLE = 0.6
# Such a cell scatters the points this many times as far, to see the whole rim. Of factors from 1
# to 16, this left the least ripple in the gradient inside a hole.
_SIGHT_IN_HOLES = 5
# A patch has collapsed if it is this many times as flat as one that encloses it. At the edge of
# evenly spread sites, patches are up to four times as flat.
_COLLAPSE = 6
# The least size of a cell, in roundings of the coordinates. A smaller one could not be found again.
_LEAST_ROUNDINGS = 16


class Cells(NamedTuple):
    """A binary tree of boxes. The first is twice the size of the sites' bounding box.

    Attributes:
        centers: `(cells, inputs)`.
        links: `(cells,)`. For a leaf, `−1 −` the index of its patch. For any other cell, the index
            of its first half, which the second follows. They are floats, as a model's leaves are.
        reaches: `(depths, inputs)`, how far from its centre a cell has weight, from depth 1 on.
        extent: `(inputs,)`, half the size of the sites' bounding box.
    """

    centers: Any
    links: Any
    reaches: Any
    extent: Any


Layout = tuple[Cells, Any, Any]


def partition(z: np.ndarray, stretch: np.ndarray, neighbors: int, eps: float) -> Layout:
    """The cells of distinct sites `z`, with distances measured in `z * stretch`, on the host.

    `eps` is the relative rounding error of the model that will hold the cells.

    Returns:
        The cells; the `(patches, size)` indices of each patch's sites, of which some may repeat;
        and whether each of those is loose, that is, beyond the reach of the patch's weight.
    """
    from scipy.spatial import KDTree  # Importing it would slow `import jaxelm`.

    inputs, span = z.shape[1], np.ptp(z, axis=0)
    # A constant input is never halved.
    stretch, half = stretch * (span > 0), np.where(span > 0, span, 1)
    tree, centers, extent = KDTree(z * stretch), (z.min(axis=0) + span / 2)[None], half / 2
    scatter = np.random.default_rng(0).uniform(-1, 1, (_OUTER_PER_INPUT * inputs, inputs))
    overlap, inherited, least_flatness = _OVERLAP[inputs], 0, np.inf
    depths: list[tuple[np.ndarray, ...]] = []
    while len(centers):
        reach = overlap * half
        radius = np.linalg.norm(reach * stretch)
        # If the sites cannot fill a patch, the last distances are infinite, and their indices are
        # one past the end. The first cell is halved all the same.
        distances, near = tree.query(centers * stretch, neighbors + len(scatter), workers=-1)
        is_leaf = (distances[:, neighbors - 1] >= radius) & bool(depths)
        is_leaf |= (half < _LEAST_ROUNDINGS * eps * extent).any()
        near %= len(z)

        sight = reach * np.where(distances[:, :1, None] > _HOLE * radius, _SIGHT_IN_HOLES, 1)
        outer = tree.query((centers[:, None] + sight * scatter) * stretch, workers=-1)[1]
        # Sites on one survey line say nothing of the slope across it. So a patch that has collapsed
        # onto a line keeps the outer sites of the enclosing cell, which saw other lines.
        flatness = np.linalg.cond(np.diff(tree.data[np.hstack([near, outer])], axis=1))[:, None]
        outer = np.where(flatness > _COLLAPSE * least_flatness, inherited, outer)
        handed_down = outer, np.minimum(flatness, least_flatness)

        # An outer site that is not among the nearest takes the place of one of the last.
        np.copyto(near[:, neighbors:], outer, where=(outer[..., None] != near[:, None]).all(axis=2))
        sites = np.sort(near[is_leaf])
        loose = (np.abs(z[sites] - centers[is_leaf, None]) > reach).any(axis=2)
        step = half / 2 * np.eye(inputs)[np.argmax(half * stretch)]
        half = half - step
        depths.append((centers, is_leaf, overlap * half[None], sites, loose))

        centers = np.hstack([centers - step, centers + step])[~is_leaf].reshape(-1, inputs)
        inherited, least_flatness = (part[~is_leaf].repeat(2, axis=0) for part in handed_down)
    centers, is_leaf, reaches, sites, loose = map(np.concatenate, zip(*depths, strict=True))
    links = np.where(is_leaf, -is_leaf.cumsum(), 2.0 * (~is_leaf).cumsum() - 1)
    return Cells(centers, links, reaches, extent), sites, loose


def weigh_patches(cells: Cells, point: Array) -> tuple[Array, Array]:
    """The indices and relative weights of `2**inputs + 1` patches. No other has weight there."""
    # Beyond the sites' box, the point that is looked up slows smoothly to a stop in the first cell.
    inside = jnp.clip(point, cells.centers[0] - cells.extent, cells.centers[0] + cells.extent)
    point = inside + cells.extent * jnp.tanh((point - inside) / cells.extent)
    # Of one depth, at most two neighbouring cells have weight along each input: a first half and a
    # second. So each gets a slot of its own, whose bits say which half it is along each input.
    slots = jnp.arange(corners := 2 ** len(point))

    def descend(links: Array, depth: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        reach, halved = depth
        # The cell of a slot is a half of one of two parents, which differ along the halved input.
        parents = jnp.stack([links, links[slots ^ (1 << halved)]])
        halves = parents + ((slots >> halved) & 1)[None]
        offsets = (point[None, None] - cells.centers[halves]) / reach[None, None]
        own, other = jnp.maximum(1 - offsets**2, 0).prod(axis=2) ** 2 * (parents > 0)
        links = cells.links[jnp.where(own > 0, *halves)].astype(int) * (own + other > 0)
        return links, (links, (own + other) * (links < 0))

    # At each depth, the input that was halved is the one whose reach shrank most.
    halved = (cells.reaches / jnp.vstack([cells.extent, cells.reaches[:-1]])).argmin(axis=1)
    # The root's halves are cells 1 and 2, and a link of 0 leads nowhere.
    links, bumps = map(jnp.ravel, lax.scan(descend, 1 * (slots == 0), (cells.reaches, halved))[1])
    # Fewer than `k` shares can exceed `1 / k`. Fading out there bounds the work, and is smooth.
    best = largest(bumps, corners + 1)
    return -1 - links[best], jnp.maximum(bumps[best] / bumps.sum() - 1 / (corners + 2), 0) ** 2


def largest(values: Array, count: int) -> Array:
    """The indices of the largest values on the last axis. XLA finds them fast only in float32."""
    return lax.top_k(values.astype(jnp.float32), count)[1]
