"""A hidden layer whose weights are those of an ELM that reproduces its inputs."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxelm.basis.base import evaluate
from jaxelm.basis.hidden_layer import Activation, Neurons, random
from jaxelm.core import checks
from jaxelm.core.data import Inputs, as_inputs, as_weights
from jaxelm.core.status import Status
from jaxelm.core.trees import cast, float_type, nan_unless
from jaxelm.core.typing import Numbers, Table
from jaxelm.geometry.scaling import row_shares
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.products import matmul, nonzero
from jaxelm.linalg.solver import solve, working_bytes
from jaxelm.linalg.step3_solve.solution import Penalty
from jaxelm.runtime.padding import pad_rows
from jaxelm.runtime.stages import compiled
from jaxelm.table.naming import by_name


@by_name
def autoencoder(
    key: Array,
    x: Table,
    units: int,
    *,
    alpha: ArrayLike = 1.0,
    activation: Activation = "tanh",
    scale: ArrayLike = 1.0,
    weights: Numbers | None = None,
    max_bytes: int = checks.MAX_BYTES,
) -> Neurons:
    """Learns a hidden layer in closed form, as an ELM autoencoder (Kasun and others, 2013).

    Random neurons are fitted to reproduce the standardised inputs, and the transpose of that
    readout becomes their weights. If that fit fails, the weights are NaN, so any fit on the layer
    is flagged.

    Args:
        key: a JAX random key.
        x: `(rows, inputs)` or `(rows,)`.
        units: the number of neurons.
        alpha: the penalty of the fit that reproduces the inputs. It may be traced.
        activation: a name or an elementwise function, as in `random`.
        scale: the root mean square of the neurons' weighted sums of the inputs. It multiplies
            the random biases too, and may be traced.
        weights: `(rows,)` weights for the fit and for standardising.
        max_bytes: a fit that needs more memory than this is refused.

    Returns:
        A basis of `units` neurons, with weights `w` of shape `(inputs, units)` and biases `b`.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> je.basis.autoencoder(jax.random.key(0), x, 3).w.shape
        (1, 3)
    """
    inputs, units = as_inputs(x), checks.size("units", units)
    rows, columns = inputs.value.shape
    weights = as_weights(weights, rows)
    penalty = Penalty(checks.non_negative_number("alpha", alpha))
    scale = checks.non_negative_number("scale", scale)
    needed = working_bytes(rows, units, columns, float_type(inputs).itemsize, penalty)
    checks.memory(f"An autoencoder of {units:,} units", needed, max_bytes, "Use fewer units")
    drawn = random(key, inputs, units, activation=activation, weights=weights, max_bytes=max_bytes)
    return _learn_weights(drawn, *pad_rows(inputs, weights), penalty, scale)


@compiled()
def _learn_weights(
    drawn: Neurons, x: Inputs, weights: Array | None, penalty: Penalty, scale: Array
) -> Neurons:
    """The `drawn` neurons, with the transposed readout that reproduces `x` as their weights."""
    x, scale = cast((x, scale), drawn.w.dtype)
    weights = jnp.ones(len(x.value)) if weights is None else weights
    z = jnp.where(weights[:, None] > 0, drawn.scaler(x), 0)
    problem = Problem(jax.tree_util.Partial(evaluate, drawn), x, z, weights.astype(z.dtype))
    solution = solve(problem, penalty, intercept=True)
    w = solution.coef.T
    covariance = matmul(z.T * row_shares(x, weights)[None], z)
    spread = jnp.sqrt(nonzero((w * matmul(covariance, w)).sum(axis=0).mean()))
    succeeded = solution.status(scale >= 0) == Status.OK.value
    return replace(drawn, w=nan_unless(succeeded, scale * w / spread), b=scale * drawn.b)
