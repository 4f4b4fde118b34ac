"""Estimators for scikit-learn, around `fit_elm` and `fit_rbf`. Install `jaxelm[sklearn]`.

After `fit`, `model_` is the jaxelm model and `info_` its report. A flagged fit warns.
As everywhere in scikit-learn, the training inputs set the precision: float32 stays float32, which
is faster, and all else becomes float64, as do targets that float32 would blur. JAX's x64 switch is
left as it was found.
"""

import copy
import functools
import warnings
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    MultiOutputMixin,
    RegressorMixin,
    is_regressor,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxelm.basis.hidden_layer import Activation
from jaxelm.core import checks
from jaxelm.core.data import as_weights
from jaxelm.core.status import Status
from jaxelm.core.typing import Table
from jaxelm.model import predict, predict_label, predict_proba
from jaxelm.models.elm import fit_elm
from jaxelm.models.rbf.fitting import fit_rbf
from jaxelm.table.frames import check_paired, is_frame
from jaxelm.table.learning import from_table
from jaxelm.weighting import weigh_classes

__all__ = ["ELMClassifier", "ELMRegressor", "RBFClassifier", "RBFRegressor"]

# scikit-learn reads the parameters from the `__init__` that this writes, and has its own `repr`.
_parameters = functools.partial(dataclass, repr=False, eq=False)


@_parameters
class _Network(BaseEstimator):
    """Passes its parameters by name to `_recipe`."""

    _: KW_ONLY
    random_state: Any = None

    def fit(self, X: Table, y: Table, sample_weight: Table | None = None) -> Self:
        """Fits the network. If this raises, the estimator stays as it was.

        Args:
            X: an array of shape `(rows, inputs)`, or a data frame.
            y: `(rows,)` labels or values, or `(rows, outputs)` values.
            sample_weight: one weight for each row.

        Returns:
            The estimator, with its `model_` and `info_`.
        """
        draft = copy.copy(self)
        draft._fit(X, y, sample_weight)
        self.__dict__ = draft.__dict__
        if not self.info_.ok:
            status = Status(int(self.info_.status)).name
            message = f"The fit was flagged {status}: see jaxelm.Status."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _fit(self, x: Any, given_y: Any, sample_weight: Any) -> None:
        check_paired(x, y=given_y, sample_weight=sample_weight)
        y = validate_data(self, y=given_y, multi_output=is_regressor(self))
        if is_regressor(self) or np.ma.is_masked(given_y):
            checks.as_array("y", given_y)
        x = validate_data(self, x, skip_check_array=True) if is_frame(x) else self._array(x, True)
        # Ones in place of None, so that a weighted fit compiles nothing new.
        weights = checks.as_array("sample_weight", 1 if sample_weight is None else sample_weight)
        weights = np.full(weights.shape or len(y), weights, float)
        y, weights, classes = self._targets(y, as_weights(weights, len(y)))
        options = self.get_params(deep=False)
        options.pop("class_weight", None)
        key = jax.random.key(check_random_state(options.pop("random_state")).randint(2**31 - 1))
        with jax.enable_x64():
            x, y, classes, encoder, _ = from_table(x, y, weights, classes)
        x = x if _fits_float32(y) else x.astype(np.float64)
        with jax.enable_x64(x.dtype == np.float64):
            y = y if classes else y.astype(x.dtype)
            model, info = type(self)._recipe(key, x, y, weights=weights, classes=classes, **options)
        # Kept in NumPy, since JAX would round float64 when it unpickles.
        self.model_, self.info_ = jax.device_get((replace(model, encoder=encoder), info))

    def _array(self, x: Any, reset: bool) -> np.ndarray:
        array = validate_data(self, x, reset=reset, dtype=(np.float64, np.float32))
        # scikit-learn turns text, dates and masked entries into numbers, which this refuses.
        checks.as_array("X", x)
        return array

    def _apply(self, function: Any, x: Any) -> np.ndarray:
        check_is_fitted(self, "model_")
        x = x if self.model_.encoder and is_frame(x) else self._array(x, False)
        with jax.enable_x64(self.model_.coef.dtype == np.float64):
            return np.array(function(self.model_, x))


class _Regressor(MultiOutputMixin, RegressorMixin, _Network):
    def _targets(self, y: np.ndarray, weights: np.ndarray) -> tuple[Any, Any, None]:
        return y.astype(np.float64), weights, None

    def predict(self, X: Table) -> np.ndarray:
        """Values in the form of the training targets."""
        return self._apply(predict, X)


@_parameters
class _Classifier(ClassifierMixin, _Network):
    _: KW_ONLY
    class_weight: Any = None

    def _targets(self, y: np.ndarray, weights: np.ndarray) -> tuple[Any, Any, int]:
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if self.class_weight == "balanced":
            with jax.enable_x64():
                weights = np.asarray(weigh_classes(labels, len(self.classes_), weights=weights))
        else:
            factors = compute_class_weight(self.class_weight, classes=self.classes_, y=y)
            weights = weights * factors[labels]
        return labels, weights, len(self.classes_)

    def predict(self, X: Table) -> np.ndarray:
        """The likeliest of `classes_` for each row."""
        labels = self._apply(predict_label, X)
        if (labels < 0).any():
            raise ValueError(f"The scores of row {labels.argmin()} are NaN. See info_.status.")
        return self.classes_[labels]

    def predict_proba(self, X: Table) -> np.ndarray:
        """`(rows, classes)` probabilities, in the order of `classes_`."""
        return self._apply(predict_proba, X)


def _fits_float32(y: np.ndarray) -> bool:
    """Whether rounding to float32 keeps the targets to a thousandth of their spread."""
    with np.errstate(over="ignore"):
        return bool((np.abs(y - y.astype(np.float32)) <= 1e-3 * y.std(axis=0)).all())


@_parameters
class _ELM:
    _recipe = fit_elm

    units: int = 512
    _: KW_ONLY
    rounds: int = 0
    alpha: Any = None
    activation: Activation = "tanh"
    scale: float = 1.0


@_parameters
class _RBF:
    _recipe = fit_rbf

    units: int | None = None
    _: KW_ONLY
    alpha: Any = None
    steps: int | None = None
    learning_rate: float | None = None


@_parameters
class ELMRegressor(_Regressor, _ELM):
    """An extreme learning machine for regression.

    Args:
        units: the number of random neurons.
        rounds: how many times to redraw half of them to suit the targets, as in `fit_elm`.
        alpha: the penalty. `None` chooses it from the data.
        activation: the neurons' activation, as in `fit_elm`.
        scale: the size of the random weights.
        random_state: a seed, a NumPy `RandomState` or `None`.

    Example:
        >>> x = np.linspace(-1, 1, 50)[:, None]
        >>> estimator = je.sklearn.ELMRegressor(16, random_state=0).fit(x, x[:, 0] ** 2)
        >>> print(estimator.predict([[0.5]]).round(2))
        [0.25]
    """


@_parameters
class ELMClassifier(_Classifier, _ELM):
    """An extreme learning machine for labels of any kind.

    Args:
        units: the number of random neurons.
        rounds: how many times to redraw half of them to suit the targets, as in `fit_elm`.
        alpha: the penalty. `None` chooses it from the data.
        activation: the neurons' activation, as in `fit_elm`.
        scale: the size of the random weights.
        class_weight: `None`, `"balanced"` or a dictionary from labels to weights.
        random_state: a seed, a NumPy `RandomState` or `None`.

    Example:
        >>> x = np.linspace(-1, 1, 50)[:, None]
        >>> signs = np.where(x[:, 0] > 0, "plus", "minus")
        >>> print(je.sklearn.ELMClassifier(16, random_state=0).fit(x, signs).predict([[0.5]]))
        ['plus']
    """


@_parameters
class RBFRegressor(_Regressor, _RBF):
    """An RBF network for regression. A parameter that is `None` is left to `fit_rbf`.

    Args:
        units: the number of radial units.
        alpha: the penalty.
        steps: how many steps to train for.
        learning_rate: that of Adam.
        random_state: a seed, a NumPy `RandomState` or `None`.

    Example:
        >>> print(je.sklearn.RBFRegressor(32).set_params(steps=100))
        RBFRegressor(steps=100, units=32)
    """


@_parameters
class RBFClassifier(_Classifier, _RBF):
    """An RBF network for labels of any kind. A parameter that is `None` is left to `fit_rbf`.

    Args:
        units: the number of radial units.
        alpha: the penalty.
        steps: how many steps to train for.
        learning_rate: that of Adam.
        class_weight: `None`, `"balanced"` or a dictionary from labels to weights.
        random_state: a seed, a NumPy `RandomState` or `None`.

    Example:
        >>> print(je.sklearn.RBFClassifier(class_weight="balanced"))
        RBFClassifier(class_weight='balanced')
    """
