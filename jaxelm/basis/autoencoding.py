"""A hidden layer whose weights are those of an ELM that reproduces its inputs."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxelm.basis.base import evaluate
from jaxelm.basis.hidden_layer import Activation, Neurons, random
from jaxelm.core import checks
from jaxelm.core.data import Inputs, as_inputs, as_weights
from jaxelm.core.status import Status
from jaxelm.core.trees import cast, float_type, nan_unless
from jaxelm.geometry.scaling import row_shares
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import matmul, nonzero
from jaxelm.linalg.solver import solve, working_bytes
from jaxelm.linalg.step3_solve.solution import Penalty
from jaxelm.runtime.padding import pad_rows
from jaxelm.runtime.stages import compiled


def autoencoder(
    key: Array,
    x: Any,
    units: int,
    *,
    alpha: Any = 1.0,
    activation: Activation = "tanh",
    scale: Any = 1.0,
    weights: Any = None,
    max_bytes: int = checks.MAX_BYTES,
) -> Neurons:
    """An ELM autoencoder's layer (Kasun, Zhou, Huang and Vong, 2013), in closed form.

    Random neurons are fitted to reproduce the standardised inputs, and the transpose of that
    readout becomes their weights. One factor brings the weighted sums to the spread `scale`, and
    the biases stay as drawn. If the fit would be flagged, the weights are NaN.

    Args:
        alpha: the penalty of that fit. It is traced. The other arguments are as in `random`.
    """
    x, units = as_inputs(x), checks.size("units", units)
    (rows, inputs), weights = x.value.shape, as_weights(weights, len(x.value))
    penalty = Penalty(checks.scalar("alpha", checks.non_negative("alpha", alpha)))
    scale = checks.scalar("scale", checks.non_negative("scale", scale))
    needed = working_bytes(rows, units, inputs, float_type(x).itemsize, penalty)
    checks.memory(f"An autoencoder of {units:,} units", needed, max_bytes, "Use fewer units")
    drawn = random(key, x, units, activation=activation, weights=weights, max_bytes=max_bytes)
    return _transposed(drawn, *pad_rows(x, weights), penalty, scale)


@compiled()
def _transposed(
    drawn: Neurons, x: Inputs, weights: Array | None, penalty: Penalty, scale: Array
) -> Neurons:
    x, scale = cast((x, scale), drawn.w.dtype)
    weights = jnp.ones(len(x.value)) if weights is None else weights
    z = jnp.where(weights[:, None] > 0, drawn.scaler(x), 0)
    problem = Problem(jax.tree_util.Partial(evaluate, drawn), x, z, weights.astype(z.dtype))
    solution = solve(problem, penalty, intercept=True)
    w, moments = solution.coef.T, matmul(z.T * row_shares(x, weights)[None], z)
    spread = jnp.sqrt(nonzero((w * matmul(moments, w)).sum(axis=0).mean()))
    sound = solution.status(scale >= 0) == Status.OK.value
    return replace(drawn, w=nan_unless(sound, scale * w / spread), b=scale * drawn.b)
