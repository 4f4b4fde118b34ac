"""The default widths of an interpolant, which are the metric in which it measures distance."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxelm.core.data import Inputs, Rows
from jaxelm.geometry.distances import squared_distances
from jaxelm.geometry.kernels import profile
from jaxelm.geometry.scaling import Scaler, draw_rows, running_weights
from jaxelm.models.interpolation.cells import largest
from jaxelm.models.interpolation.system import Spline, outputs_at, solve_subsets
from jaxelm.runtime.chunks import chunk_rows, map_chunks
from jaxelm.runtime.stages import compiled, staged, when

# So many sites are left out in turn, and each is predicted from so many of its neighbours.
_PROBES, _NEIGHBORS = 256, 40
# Spreads within this ratio give nearly the same metric either way, so nothing is tried.
_SIMILAR_SPREADS = 1.2
# With more inputs than this, so few neighbours leave no room for a polynomial.
_MOST_INPUTS_WITH_TERMS = 6


@staged()
def default_widths(rows: Rows, scaler: Scaler, varies: Array, spline: Spline) -> Array:
    """Each input's spread, or the widest for all inputs if that predicts left-out sites better.

    For a kernel that has a scale, this is multiplied by the typical gap between sites.
    """
    widest, differ = _compare_spreads(scaler.scale, varies)
    spreads = when(differ, partial(_better_spreads, rows, scaler, spline, widest), scaler.scale)
    return _probe(rows, scaler, spline, spreads)[0] if profile(spline.kernel).gaps else spreads


@compiled()
def _compare_spreads(spreads: Array, varies: Array) -> tuple[Array, Array]:
    """The widest spread of an input that varies, and whether another's is much narrower."""
    widest = (spreads * varies).max()
    return widest, (varies & (_SIMILAR_SPREADS * spreads < widest)).any()


@compiled()
def _probe(rows: Rows, scaler: Scaler, spline: Spline, spreads: Array) -> tuple[Array, ...]:
    """The widths for these spreads; some sites to leave out, and the neighbours of each."""
    z, log_widths = scaler(rows.x), jnp.log(spreads / scaler.scale)[None]
    # One random site from each equal part of the rows: even steps could follow a grid's edge.
    fractions = (np.arange(_PROBES) + np.random.default_rng(0).random(_PROBES)) / _PROBES
    probes = draw_rows(running_weights(rows.weights), fractions)

    def nearest(some: Array) -> tuple[Array, Array]:
        q = squared_distances(z[some], z, log_widths, exact=True)
        is_other = (jnp.arange(len(z))[None] != some[:, None]) & (rows.weights[None] > 0)
        q = jnp.where(is_other, q, jnp.inf)
        return q.min(axis=1), largest(-q, min(_NEIGHBORS, len(z)))

    q, neighbors = map_chunks(nearest, probes, chunk_rows(len(z), 1))
    gap, gaps = jnp.sqrt(jnp.nan_to_num(q, posinf=1)).mean(), profile(spline.kernel).gaps
    return spreads * (gap * gaps if gaps else 1), probes, neighbors


@compiled()
def _better_spreads(rows: Rows, scaler: Scaler, spline: Spline, widest: Array) -> Array:
    """`widest` for every input, or each one's own spread: whichever misses the probes by less."""
    choices = widest, scaler.scale
    rows, scaler, spline, widest = lax.stop_gradient((rows, scaler, spline, widest))
    degree = profile(spline.kernel).degree if len(scaler.scale) <= _MOST_INPUTS_WITH_TERMS else 0

    def left_out_error(spreads: Array) -> Array:
        width, probes, sites = _probe(rows, scaler, spline, spreads)
        trial = replace(spline, width=width, degree=max(degree, 0))
        fits = solve_subsets(rows, scaler, trial, sites, sites != probes[:, None])
        found = jax.vmap(outputs_at)(fits.model, Inputs(scaler(rows.x)[probes, None]))[:, 0]
        # Squared errors would leave the choice to the one or two most outlying probes.
        return jnp.abs((found - rows.targets[probes]) / rows.target_moments()[1][None]).sum()

    own, shared = lax.map(left_out_error, jnp.stack([scaler.scale, widest + 0 * scaler.scale]))
    return jnp.where(shared < own, *choices)
