"""Bases: maps from rows of inputs to rows of features."""

from jaxelm.basis.adaptation import adapted
from jaxelm.basis.affine import constant, linear
from jaxelm.basis.autoencoding import autoencoder
from jaxelm.basis.base import Basis
from jaxelm.basis.callables import functions, wrap
from jaxelm.basis.combined import chain, concat
from jaxelm.basis.hidden_layer import neurons, random
from jaxelm.basis.polynomials import polynomial
from jaxelm.basis.radial_units import radial, radial_at
from jaxelm.geometry.clustering import kmeans

__all__ = [
    "Basis",
    "adapted",
    "autoencoder",
    "chain",
    "concat",
    "constant",
    "functions",
    "kmeans",
    "linear",
    "neurons",
    "polynomial",
    "radial",
    "radial_at",
    "random",
    "wrap",
]
