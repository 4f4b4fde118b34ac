"""The inputs themselves, and the constant."""

import jax.numpy as jnp
from jax import Array

from jaxelm.basis.base import Basis, ScaledBasis
from jaxelm.core import checks
from jaxelm.core.data import as_inputs, as_weights
from jaxelm.core.trees import record
from jaxelm.core.typing import Numbers, Table
from jaxelm.geometry.scaling import fit_scaler
from jaxelm.table.naming import by_name


@record
class Linear(ScaledBasis):
    """One feature per input."""

    def expand(self, z: Array) -> Array:
        return z

    def rule_parts(self) -> list[tuple[Basis, slice]]:
        return [(self, slice(0, self.scaler.shift.shape[-1]))]


@record
class Constant(Basis):
    """One feature, always 1."""

    def __call__(self, x: Array) -> Array:
        return jnp.ones((x.shape[0], 1), x.dtype)


@by_name
def linear(x: Table, *, standardize: bool = True, weights: Numbers | None = None) -> Linear:
    """Makes a basis of the inputs themselves, so that `fit` is linear ridge regression.

    It has no constant column, since `fit` adds an intercept.

    Args:
        x: `(rows, inputs)` or `(rows,)`; the basis records its means and standard deviations.
        standardize: `False` leaves the inputs as they are.
        weights: `(rows,)` weights for those means and deviations.

    Returns:
        A basis with one unit for each input.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> print(np.round(je.features(je.basis.linear(x), x)[-1], 2))
        [1.41]
    """
    inputs, standardize = as_inputs(x), checks.flag("standardize", standardize)
    return Linear(fit_scaler(inputs, as_weights(weights, len(inputs.value)), standardize))


def constant() -> Constant:
    """Makes a basis of one column of ones.

    A fit's own intercept is never penalised. For one that is, join this basis to another with
    `concat`, and fit with `intercept=False`.

    Returns:
        A basis with one unit.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> print(je.features(je.basis.constant(), x).T)
        [[1. 1. 1. 1. 1.]]
    """
    return Constant()
