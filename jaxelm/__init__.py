"""Ridge regression, extreme learning machines and RBF networks in JAX.

A model is a basis and a linear readout: `features(basis, x) @ coef + intercept`.
"""

import importlib
from types import ModuleType

from jaxelm import basis, datasets, metrics, stream, table
from jaxelm.conformal import predict_interval
from jaxelm.core.status import Status
from jaxelm.files.storage import load, load_metadata, save
from jaxelm.geometry.clustering import Clusters
from jaxelm.model import Model, as_function, features, predict, predict_label, predict_proba
from jaxelm.models.collocation.fitting import CollocationInfo, collocate
from jaxelm.models.elm import fit_elm
from jaxelm.models.interpolation.fitting import InterpolationInfo, interpolate
from jaxelm.models.rbf.fitting import fit_rbf
from jaxelm.models.rules.fitting import RuleInfo, fit_rule
from jaxelm.models.rules.reading import Exceptions, exceptions, explain, rule
from jaxelm.models.svm.fitting import SvmInfo, fit_svm, keep_support_vectors
from jaxelm.models.votes import VotesInfo, fit_votes
from jaxelm.readout.fitting import fit
from jaxelm.readout.folds import FoldInfo, cross_validate
from jaxelm.readout.least_squares import FitInfo, ridge
from jaxelm.readout.pruning import PrefixInfo, prune, score_prefixes
from jaxelm.readout.selection import PathInfo, path
from jaxelm.readout.textbook import gram, power_series
from jaxelm.readout.uncertainty import Posterior, fit_posterior, observe, predict_std, sample
from jaxelm.training.objective import loss
from jaxelm.training.parameters import partition
from jaxelm.training.softmax import SoftmaxInfo, fit_softmax
from jaxelm.training.trainer import TrainInfo, train
from jaxelm.weighting import weigh_classes

__version__ = "0.2.0"

__all__ = [
    "Clusters",
    "CollocationInfo",
    "Exceptions",
    "FitInfo",
    "FoldInfo",
    "InterpolationInfo",
    "Model",
    "PathInfo",
    "Posterior",
    "PrefixInfo",
    "RuleInfo",
    "SoftmaxInfo",
    "Status",
    "SvmInfo",
    "TrainInfo",
    "VotesInfo",
    "as_function",
    "basis",
    "collocate",
    "cross_validate",
    "datasets",
    "exceptions",
    "explain",
    "features",
    "fit",
    "fit_elm",
    "fit_posterior",
    "fit_rbf",
    "fit_rule",
    "fit_softmax",
    "fit_svm",
    "fit_votes",
    "gram",
    "interpolate",
    "keep_support_vectors",
    "load",
    "load_metadata",
    "loss",
    "metrics",
    "observe",
    "partition",
    "path",
    "power_series",
    "predict",
    "predict_interval",
    "predict_label",
    "predict_proba",
    "predict_std",
    "prune",
    "ridge",
    "rule",
    "sample",
    "save",
    "score_prefixes",
    "stream",
    "table",
    "train",
    "weigh_classes",
]


def __getattr__(name: str) -> ModuleType:
    # These two import matplotlib and scikit-learn, so they load on first use.
    if name in ("plot", "sklearn"):
        return importlib.import_module(f"jaxelm.{name}")
    raise AttributeError(f"module 'jaxelm' has no attribute {name!r}")
