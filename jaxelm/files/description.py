"""Models as plain JSON beside named arrays, and back.

Files outlive the code, so every name here is fixed for ever. A class may gain a field only if its
default gives the old behaviour; to rename one, translate it here.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxelm.basis.affine import Constant, Linear
from jaxelm.basis.callables import Functions
from jaxelm.basis.combined import Concat
from jaxelm.basis.hidden_layer import ACTIVATIONS, Neurons
from jaxelm.basis.polynomials import Polynomial
from jaxelm.basis.radial_units import Radial
from jaxelm.basis.voting import Nearest, Tally
from jaxelm.core.data import Inputs, Rows
from jaxelm.geometry.kernels import KERNELS
from jaxelm.geometry.scaling import Scaler
from jaxelm.geometry.warping import Warp
from jaxelm.linalg.moments import Moments
from jaxelm.model import Model
from jaxelm.stream.reservoir import Reservoir
from jaxelm.stream.state import State
from jaxelm.table.columns import FEATURE_NAMES, Column, Feature
from jaxelm.table.encoding import Encoder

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
}

_CONTAINERS: dict[str, Any] = {
    "list": list,
    "dict": dict,
    "bytes": lambda array: np.asarray(array, np.uint8).tobytes(),
}
_CHOICES = {
    (Neurons, "activation"): ACTIVATIONS,
    (Radial, "kernel"): KERNELS,
    (Feature, "kind"): FEATURE_NAMES,
}


def describe(value: Any, custom: Mapping[str, Any]) -> tuple[Any, dict[str, np.ndarray]]:
    """The description of `value`, and the arrays that it names by their place in it."""
    arrays = {}

    def visit(value: Any, place: str) -> Any:
        def within(name: Any, part: Any) -> Any:
            return visit(part, f"{place}.{name}" if place else name)

        if isinstance(value, jax.Array | np.ndarray | np.generic) and not isinstance(value, str):
            arrays[place] = np.asarray(value, order="C")
            return {"array": place}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if type(value) is tuple:
            return [within(*numbered) for numbered in enumerate(value)]
        if type(value) is list:
            return {"list": visit(tuple(value), place)}
        if type(value) is dict:
            return {"dict": visit(tuple(value.items()), place)}
        if type(value) is bytes:
            return {"bytes": visit(np.frombuffer(value, np.uint8), place) if value else []}
        for key, names in ("kind", KINDS), ("custom", custom):
            for name, known in names.items():
                if known is type(value) and (fields := field_names(known)) is not None:
                    return {key: name, "fields": {f: within(f, getattr(value, f)) for f in fields}}
                if known is value:
                    return {key: name}
        thing = value if field_names(type(value)) is None else type(value)
        name = getattr(thing, "__name__", "")
        name = name if name.isidentifier() else "f"
        raise ValueError(
            f"{place or 'this'} is {thing!r}, and a file holds no code. Give it a name: pass "
            f'custom={{"{name}": {name}}} to save, and the same to load.'
        )

    return visit(value, ""), arrays


def rebuild(description: Any, arrays: Mapping[str, Any], custom: Mapping[str, Any]) -> Any:
    """The inverse of `describe`. Only the classes in `KINDS` and `custom` are ever called."""

    def look_up(node: dict[str, Any]) -> Any:
        if "kind" in node:
            return KINDS[_known(node["kind"], KINDS)]
        if node["custom"] not in custom:
            raise ValueError(
                f"it needs your own {node['custom']!r}, since a file holds no code. "
                f"Pass custom={{{node['custom']!r}: ...}}, as to save"
            )
        return custom[node["custom"]]

    def visit(node: Any) -> Any:
        if isinstance(node, list):
            return tuple(map(visit, node))
        if not isinstance(node, dict):
            return node
        if "array" in node:
            return arrays[node["array"]]
        if not node.keys() & {"kind", "custom"}:
            ((form, content),) = node.items()
            return _CONTAINERS[_known(form, _CONTAINERS)](visit(content))
        found = look_up(node)
        if "fields" not in node:
            return found
        names = field_names(found)
        if names is None:
            raise ValueError(f"custom[{node['custom']!r}] is {found!r}; expected a dataclass")
        fields = {_known(name, names): visit(part) for name, part in node["fields"].items()}
        for (owner, name), options in _CHOICES.items():
            if issubclass(found, owner) and isinstance(fields.get(name), str):
                _known(fields[name], options)
        return found(**fields)

    return visit(description)


def field_names(kind: Any) -> tuple[str, ...] | None:
    """The fields of a dataclass or a named tuple; `None` for anything else."""
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind) if field.init)
    return getattr(kind, "_fields", None) if isinstance(kind, type) else None


def _known(name: str, options: Any) -> str:
    if name not in options:
        raise ValueError(f"it names {name!r}, which this release does not know. Upgrade jaxelm")
    return name
