"""Where one more bump would help most: score tests on products of bumps on single inputs."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.models.rules.curves import quantile_cells
from jaxelm.models.rules.objective import MOST_SHARE, Errors, responses
from jaxelm.models.rules.problem import FAR, IGNORED, Fit, Problem

# Each input offers wide, middling and narrow bumps, at these quantiles. The second row runs
# backwards, so that each has near neighbours in the list, which set its width.
_TRIALS = np.r_[0.01:0.99:4j, 0.99:0.01:10j, 0.01:0.99:18j]
# A bump's width is this many times the spacing, so that any true one overlaps some of them well.
_OVERLAP = 1.4
# The search keeps this many candidates, and gives them up to this many inputs at once. More inputs
# may be taken up as a fit settles. Both are round figures.
_BEAM, _DEPTH = 24, 3


class Grid(NamedTuple):
    """Bumps on single inputs: `(trials, inputs)` shapes, and `(trials·inputs, rows)` values."""

    centers: Array
    log_widths: Array
    values: Array


def make_grid(z: Array, shares: Array) -> Grid:
    """Lays the bumps out by quantiles, so that a skewed input is covered evenly."""
    centers, spacing = quantile_cells(z, shares, _TRIALS)
    centers, widths = centers.T, _OVERLAP * spacing.T
    gaps = lax.collapse((z[None] - centers[..., None]) / widths[..., None], 0, 2)
    return Grid(centers, jnp.log(widths), jnp.exp(-(gaps**2) / 2))


def best_bump(problem: Problem, grid: Grid, fit: Fit, left: Errors) -> list[Array]:
    """The centre and log-widths with the best score test, less half the price of each input.

    This is a beam search. As in MARS (Friedman, 1991), a candidate is a parent times a factor on
    one more input. The first parents are the constant and the present bumps, and the later ones are
    the best candidates. The test is rough: it lets nothing else adapt to the candidate.
    """
    squares, inputs = grid.values**2, len(problem.binary)
    # Two pseudo-observations damp a single outlier.
    damping = 2 * problem.mean(left.curvature)[:, None, None] + 1e-3

    def extend(parents: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple]:
        (centers, log_widths), values = parents, responses(problem, *parents)[None]
        scores = problem.inner(left.score[:, None] * values, grid.values)
        gains = scores**2 / (problem.inner(left.curvature[:, None] * values**2, squares) + damping)
        gains = gains.sum(axis=0).reshape(_BEAM, -1, inputs) * (log_widths == IGNORED)[:, None]
        best, places = lax.top_k(gains.ravel(), _BEAM)
        parent, trial, chosen = jnp.unravel_index(places, gains.shape)
        new = chosen[:, None] == np.arange(inputs)[None]
        centers = jnp.where(new, grid.centers[trial], centers[parent])
        log_widths = jnp.where(new, grid.log_widths[trial], log_widths[parent])
        # A bump that must shrink before it is an exception is marked down.
        share = problem.mean(responses(problem, centers, log_widths) > 0.5) * ~problem.all_units
        prices = (log_widths < IGNORED).sum(axis=1) * problem.input_price
        merits = best / (share / MOST_SHARE).clip(1) ** 2 - prices / 2
        return (centers, log_widths), (merits, centers, log_widths)

    # The constant comes first. Unused units, which are zero everywhere, fill the rest of the beam.
    around = (1, _BEAM), (0, 0)
    centers = jnp.pad(fit.centers, around, constant_values=(0, FAR))[:_BEAM]
    log_widths = jnp.pad(fit.log_widths, around, constant_values=IGNORED)[:_BEAM]
    merits, *found = lax.scan(extend, (centers, log_widths), length=min(_DEPTH, inputs))[1]
    return [part.reshape(-1, inputs)[merits.argmax()] for part in found]
