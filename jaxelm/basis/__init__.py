"""Bases: maps from rows of inputs to rows of features."""

from jaxelm.basis.affine import constant, linear
from jaxelm.basis.base import Basis
from jaxelm.basis.callables import functions
from jaxelm.basis.combined import concat
from jaxelm.basis.hidden_layer import neurons, random

__all__ = [
    "Basis",
    "concat",
    "constant",
    "functions",
    "linear",
    "neurons",
    "random",
]
