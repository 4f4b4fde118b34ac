"""Models as plain JSON beside named arrays, and back.

Files outlive the code, so every name here is fixed for ever. A class may gain a field only if its
default gives the old behaviour; to rename one, translate it here.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxelm.basis.affine import Constant, Linear
from jaxelm.basis.callables import Functions, Wrapped
from jaxelm.basis.combined import Chain, Concat
from jaxelm.basis.curves import Curves
from jaxelm.basis.hidden_layer import ACTIVATIONS, Neurons
from jaxelm.basis.polynomials import Polynomial
from jaxelm.basis.radial_units import Radial
from jaxelm.basis.voting import Nearest, Tally
from jaxelm.core.data import Inputs, Rows
from jaxelm.geometry.kernels import KERNELS
from jaxelm.geometry.scaling import Scaler
from jaxelm.geometry.warping import Warp
from jaxelm.linalg.step1_summarise.moments import Moments
from jaxelm.model import Model
from jaxelm.models.interpolation.cells import Cells
from jaxelm.models.interpolation.patches import Patches
from jaxelm.readout.covariance import Covariance, Running
from jaxelm.readout.uncertainty import Posterior
from jaxelm.stream.reservoir import Reservoir
from jaxelm.stream.state import State
from jaxelm.table.cells import Column
from jaxelm.table.encoding import Encoder
from jaxelm.table.features import FEATURE_NAMES, Feature
from jaxelm.training.descent import OptState

KINDS: dict[str, type] = {
    "model": Model,
    "scaler": Scaler,
    "warp": Warp,
    "constant": Constant,
    "linear": Linear,
    "polynomial": Polynomial,
    "functions": Functions,
    "neurons": Neurons,
    "radial": Radial,
    "nearest": Nearest,
    "tally": Tally,
    "concat": Concat,
    "stream": State,
    "moments": Moments,
    "reservoir": Reservoir,
    "rows": Rows,
    "inputs": Inputs,
    "encoder": Encoder,
    "column": Column,
    "feature": Feature,
    "posterior": Posterior,
    "covariance": Covariance,
    "running": Running,
    "chain": Chain,
    "wrapped": Wrapped,
    "curves": Curves,
    "opt_state": OptState,
    "patches": Patches,
    "cells": Cells,
}

_CONTAINERS: dict[str, Any] = {
    "list": list,
    "dict": dict,
    "bytes": lambda array: np.asarray(array, np.uint8).tobytes(),
    "key": lambda both: jax.random.wrap_key_data(both[0], impl=both[1]),
}
# The types that safetensors both writes and reads back through NumPy.
_DTYPES = "bool|u?int(8|16|32|64)|b?float(16|32|64)|complex64"
# Fields that older files have, and that nothing reads.
_RETIRED = [(Encoder, "memory")]
_CHOICES = {
    (Neurons, "activation"): ACTIVATIONS,
    (Radial, "kernel"): KERNELS,
    (Feature, "kind"): FEATURE_NAMES,
}


def describe(value: Any, custom: Mapping[str, Any]) -> tuple[Any, dict[str, np.ndarray]]:
    """The description of `value`, and the arrays that it names by their place in it."""
    arrays: dict[str, np.ndarray] = {}

    def visit(value: Any, place: str) -> Any:
        def within(name: Any, part: Any) -> Any:
            return visit(part, f"{place}.{name}" if place else str(name))

        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return {"key": visit((jax.random.key_data(value), jax.random.key_impl(value)), place)}
        if isinstance(value, jax.Array | np.ndarray | np.generic) and not isinstance(value, str):
            # Two places may read alike, and safetensors keeps one name for itself.
            while place in arrays or place == "__metadata__":
                place += "'"
            arrays[place] = _storable(value, place)
            return {"array": place, "numpy": not isinstance(value, jax.Array)}
        if value is None or isinstance(value, int | float | str):
            return value
        if type(value) is tuple:
            return [within(*numbered) for numbered in enumerate(value)]
        if type(value) is list:
            return {"list": visit(tuple(value), place)}
        if type(value) is dict:
            return {"dict": [[within("key", key), within(key, value[key])] for key in value]}
        if type(value) is bytes:
            return {"bytes": visit(np.frombuffer(value, np.uint8), place)}
        fields = field_names(type(value))
        for key, names in ("kind", KINDS), ("optax", _optax_states()), ("custom", custom):
            for name, known in names.items():
                if known is type(value) and fields is not None:
                    return {key: name, "fields": {f: within(f, getattr(value, f)) for f in fields}}
                if known is value:
                    return {key: name}
        thing = value if fields is None else type(value)
        if not callable(thing):
            raise TypeError(
                f"{place} is a {type(value).__name__}; expected arrays, numbers, text, or plain "
                "tuples, lists and dictionaries of them. Convert it first."
            )
        name = getattr(thing, "__name__", "f").replace("<lambda>", "f")
        raise ValueError(
            f"{place or 'this'} is {thing!r}, and a file holds no code. Give it a name: pass "
            f'custom={{"{name}": {name}}} to save, and the same to load.'
        )

    return visit(value, ""), arrays


def rebuild(description: Any, arrays: Mapping[str, Any], custom: Mapping[str, Any]) -> Any:
    """The inverse of `describe`. Only `KINDS`, `custom` and optax's named tuples are called."""

    def visit(node: Any) -> Any:
        if isinstance(node, list):
            return tuple(map(visit, node))
        if not isinstance(node, dict):
            return node
        if "array" in node:
            array = arrays[node["array"]]
            return array[()] if node.get("numpy") else _on_device(array)
        if "kind" in node:
            found = KINDS[_known(node["kind"], KINDS)]
        elif "optax" in node:
            found = _optax_class(node["optax"], tuple(node["fields"]))
        elif "custom" not in node:
            ((form, content),) = node.items()
            return _CONTAINERS[_known(form, _CONTAINERS)](visit(content))
        elif (found := custom.get(node["custom"])) is None:  # type: ignore[assignment]
            raise ValueError(
                f"it needs your own {node['custom']!r}, since a file holds no code. "
                f"Pass custom={{{node['custom']!r}: ...}}, as to save"
            )
        if "fields" not in node:
            return found
        names = node["fields"] if found is dict else field_names(found)
        if names is None:
            raise ValueError(f"custom[{node['custom']!r}] is {found!r}; expected a dataclass")
        kept = [pair for pair in node["fields"].items() if (found, pair[0]) not in _RETIRED]
        fields = {_known(name, names): visit(part) for name, part in kept}
        for (owner, name), options in _CHOICES.items():
            if issubclass(found, owner) and isinstance(fields.get(name), str):
                _known(fields[name], options)
        if found is Covariance and fields["remainder"].root is None:
            # Files of format 2 hold no remainder for the root.
            fields["remainder"] = fields["remainder"]._replace(root=0 * fields["root"])
        return found(**fields)

    return visit(description)


def field_names(kind: Any) -> tuple[str, ...] | None:
    """The fields of a dataclass or a named tuple; `None` for anything else."""
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind) if field.init)
    return getattr(kind, "_fields", None)


def _storable(value: Any, place: str) -> np.ndarray:
    """An array in this machine's byte order, if its type is one that a file gives back."""
    if not re.fullmatch(_DTYPES, value.dtype.name) or np.ma.is_masked(value):
        raise TypeError(
            f"{place} is a {type(value).__name__} of {value.dtype}; expected booleans, integers or "
            "floats of 16 to 64 bits, with no mask. Convert it first."
        )
    return np.asarray(value, value.dtype.name, order="C")


def _on_device(array: np.ndarray) -> jax.Array:
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise ValueError(
            f"it holds {array.dtype} numbers, which would be rounded because x64 is off. "
            'Call jax.config.update("jax_enable_x64", True) first'
        )
    return jax.device_put(array)


def _optax_class(path: str, fields: tuple[str, ...]) -> type:
    """The class of an optimiser's state, wherever optax has moved it.

    If optax has renamed or changed it, a dictionary stands in, so that the rest of the file loads.
    """
    if not path.startswith("optax."):
        raise ValueError(f"optax has no such {path}")
    alike = {
        place: kind
        for place, kind in _optax_states().items()
        if path.endswith(f".{kind.__name__}") and field_names(kind) == fields
    }
    return alike.get(path, next(iter(alike.values()), dict))


def _optax_states() -> dict[str, type]:
    """The named tuples in which optax keeps its optimisers' states. Nothing is imported."""
    return {
        f"{kind.__module__}.{kind.__name__}": kind
        for kind in tuple.__subclasses__()
        if kind.__module__.startswith("optax.")
    }


def _known(name: str, options: Any) -> str:
    if name not in options:
        raise ValueError(f"it names {name!r}, which this release does not know. Upgrade jaxelm")
    return name
