"""Ridge regression, extreme learning machines and RBF networks in JAX.

A model is a basis and a linear readout: `features(basis, x) @ coef + intercept`.
"""

from jaxelm import basis, datasets, metrics
from jaxelm.model import Model, features, predict, predict_label, predict_proba
from jaxelm.status import Status
from jaxelm.textbook import gram, power_series

__all__ = [
    "Model",
    "Status",
    "basis",
    "datasets",
    "features",
    "gram",
    "metrics",
    "power_series",
    "predict",
    "predict_label",
    "predict_proba",
]
