"""Estimators for scikit-learn, around `fit_elm` and `fit_rbf`. Install `jaxelm[sklearn]`.

After `fit`, `model_` is the jaxelm model and `info_` its report. A flagged fit warns.
As everywhere in scikit-learn, the training inputs set the precision: float32 stays float32, which
is faster, and all else becomes float64. JAX's x64 switch is left as it was found.
"""

import warnings
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxelm.basis.hidden_layer import Activation
from jaxelm.core.data import as_weights
from jaxelm.core.status import Status
from jaxelm.model import predict, predict_label, predict_proba
from jaxelm.models.elm import fit_elm
from jaxelm.models.rbf import fit_rbf
from jaxelm.weighting import weigh_classes

__all__ = ["ELMClassifier", "ELMRegressor", "RBFClassifier", "RBFRegressor"]

_FLOATS = (np.float64, np.float32)


class _Network(BaseEstimator):
    """Passes its parameters by name to `_recipe`."""

    _recipe: Any

    def _fit(self, x: np.ndarray, y: np.ndarray, **data: Any) -> Self:
        options = self.get_params(deep=False)
        options.pop("class_weight", None)
        key = jax.random.key(check_random_state(options.pop("random_state")).randint(2**31 - 1))
        with jax.enable_x64(x.dtype == np.float64):
            # Kept in NumPy, since JAX would round float64 when it unpickles.
            self.model_, self.info_ = jax.device_get(
                type(self)._recipe(key, x, y, **data, **options)
            )
        if not self.info_.ok:
            status = Status(int(self.info_.status)).name
            message = f"The fit was flagged {status}: see jaxelm.Status."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return self

    def _apply(self, function: Any, x: Any) -> np.ndarray:
        check_is_fitted(self, "model_")
        x = validate_data(self, x, reset=False, dtype=_FLOATS)
        with jax.enable_x64(self.model_.coef.dtype == np.float64):
            return np.array(function(self.model_, x))


class _Regressor(MultiOutputMixin, RegressorMixin, _Network):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fits raw inputs to one or several raw targets."""
        x, y = validate_data(self, X, y, dtype=_FLOATS, multi_output=True, y_numeric=True)
        return self._fit(x, y, weights=_row_weights(sample_weight, len(x)))

    def predict(self, X: Any) -> np.ndarray:
        """Values in the form of the training targets."""
        return self._apply(predict, X)


class _Classifier(ClassifierMixin, _Network):
    class_weight: Any

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fits raw inputs to labels of any kind."""
        x, y = validate_data(self, X, y, dtype=_FLOATS)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        weights = _row_weights(sample_weight, len(x))
        if self.class_weight == "balanced":
            with jax.enable_x64():
                weights = np.asarray(weigh_classes(labels, len(self.classes_), weights=weights))
        else:
            factors = compute_class_weight(self.class_weight, classes=self.classes_, y=y)
            weights = weights * factors[labels]
        return self._fit(x, labels, weights=weights, classes=len(self.classes_))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest of `classes_` for each row."""
        labels = self._apply(predict_label, X)
        if (labels < 0).any():
            raise ValueError(f"The scores of row {labels.argmin()} are NaN. See info_.status.")
        return self.classes_[labels]

    def predict_proba(self, X: Any) -> np.ndarray:
        """`(rows, classes)` probabilities, in the order of `classes_`."""
        return self._apply(predict_proba, X)


def _row_weights(sample_weight: Any, rows: int) -> np.ndarray:
    # Ones in place of None, so that a weighted fit compiles nothing new.
    given = 1.0 if sample_weight is None else sample_weight
    given = np.full(rows, given) if np.isscalar(given) else given
    weights = check_array(given, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    return as_weights(weights, rows)


class ELMRegressor(_Regressor):
    """An extreme learning machine for regression. The parameters are those of `fit_elm`."""

    _recipe = fit_elm

    def __init__(
        self,
        units: int = 512,
        *,
        alpha: Any = None,
        activation: Activation = "tanh",
        scale: float = 1.0,
        random_state: Any = None,
    ) -> None:
        self.units, self.alpha, self.activation, self.scale = units, alpha, activation, scale
        self.random_state = random_state


class ELMClassifier(_Classifier):
    """An extreme learning machine for labels. The parameters are those of `fit_elm`.

    `class_weight` is `None`, `"balanced"` or a dictionary from labels to weights.
    """

    _recipe = fit_elm

    def __init__(
        self,
        units: int = 512,
        *,
        alpha: Any = None,
        activation: Activation = "tanh",
        scale: float = 1.0,
        class_weight: Any = None,
        random_state: Any = None,
    ) -> None:
        self.units, self.alpha, self.activation, self.scale = units, alpha, activation, scale
        self.class_weight, self.random_state = class_weight, random_state


class RBFRegressor(_Regressor):
    """An RBF network for regression. The parameters are those of `fit_rbf`."""

    _recipe = fit_rbf

    def __init__(
        self,
        units: int | None = None,
        *,
        alpha: Any = None,
        steps: int | None = None,
        learning_rate: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.units, self.alpha, self.steps, self.learning_rate = units, alpha, steps, learning_rate
        self.random_state = random_state


class RBFClassifier(_Classifier):
    """An RBF network for labels. The parameters are those of `fit_rbf`.

    `class_weight` is `None`, `"balanced"` or a dictionary from labels to weights.
    """

    _recipe = fit_rbf

    def __init__(
        self,
        units: int | None = None,
        *,
        alpha: Any = None,
        steps: int | None = None,
        learning_rate: float | None = None,
        class_weight: Any = None,
        random_state: Any = None,
    ) -> None:
        self.units, self.alpha, self.steps, self.learning_rate = units, alpha, steps, learning_rate
        self.class_weight, self.random_state = class_weight, random_state
