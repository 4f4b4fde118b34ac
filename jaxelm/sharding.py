"""Rows that are spread over the devices of a mesh. With one device, nothing here takes part."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def with_automatic_axes(body: Callable[..., Any]) -> Callable[..., Any]:
    """`body`, with the explicit mesh axes that split its arguments left to the compiler.

    The library's code then needs no sharding annotations. A result with one row for each row of a
    split argument is split likewise, and all other results are replicated.
    """

    @functools.wraps(body)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        split = [kind for kind in _types((args, kwargs)) if any(kind.sharding.spec)]
        if not split:
            return body(*args, **kwargs)
        explicit = split[0].sharding.mesh
        names = jax.tree.leaves([tuple(kind.sharding.spec) for kind in split])
        automatic = explicit.update_axis_types(dict.fromkeys(names, AxisType.Auto))
        by_rows = {kind.shape[:1]: kind.sharding.spec[:1] for kind in split}

        def enter(leaf: Any) -> Any:
            return jax.sharding.reshard(leaf, PartitionSpec()) if _is_array(leaf) else leaf

        def leave(leaf: Any) -> Any:
            spec = PartitionSpec(*by_rows.get(jax.typeof(leaf).shape[:1], ()))
            return jax.sharding.reshard(leaf, NamedSharding(explicit, spec))

        with jax.sharding.use_abstract_mesh(automatic):
            args, kwargs = jax.tree.map(enter, (args, kwargs))
            result = body(*args, **kwargs)
        return jax.tree.map(leave, result)

    return wrapped


def device_count(rows: Any) -> int:
    """Over how many devices the compiler may have spread these rows."""
    meshes = [kind.sharding.mesh for kind in _types(rows)]
    return max((math.prod(mesh.shape[a] for a in mesh.auto_axes) for mesh in meshes), default=1)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array)


def _types(tree: Any) -> list[Any]:
    return [jax.typeof(leaf) for leaf in jax.tree.leaves(tree) if _is_array(leaf)]
