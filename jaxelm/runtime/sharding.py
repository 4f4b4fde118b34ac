"""Arrays on a mesh of devices. With one device, nothing here takes part."""

import functools
import math
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec, reshard

# Only explicit axes tell how many ways the rows are split. This keeps it once they are automatic.
_known_count = jax.make_user_context(None)


def with_automatic_axes(body: Callable[..., Any]) -> Callable[..., Any]:
    """`body`, with the explicit mesh axes of its arguments left to the compiler.

    The library's code then needs no sharding annotations. An array with one row for each row of a
    split argument comes back split likewise. Records, such as models, come back replicated.
    """

    @functools.wraps(body)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        types = [each for each in _types((args, kwargs)) if each.sharding.mesh.explicit_axes]
        if not types:
            return body(*args, **kwargs)
        explicit = types[0].sharding.mesh
        automatic = explicit.update_axis_types(dict.fromkeys(explicit.explicit_axes, AxisType.Auto))
        splits = {t.shape[:1]: t.sharding.spec[:1] for t in types if any(t.sharding.spec[:1])}

        def enter(leaf: Any) -> Any:
            return reshard(leaf, PartitionSpec()) if isinstance(leaf, jax.Array) else leaf

        def leave(part: Any) -> Any:
            split = () if is_dataclass(part) else splits.get(jax.typeof(part).shape[:1], ())
            return reshard(part, NamedSharding(explicit, PartitionSpec(*split)))

        axes = {*jax.tree.leaves([tuple(split) for split in splits.values()]), *explicit.auto_axes}
        count = math.prod(explicit.shape[axis] for axis in axes)
        with jax.sharding.use_abstract_mesh(automatic), _known_count(count):
            args, kwargs = jax.tree.map(enter, (args, kwargs))
            result = body(*args, **kwargs)
        return jax.tree.map(leave, result, is_leaf=is_dataclass)

    return wrapped


def device_count(rows: Any) -> int:
    """Over how many devices the compiler may have spread these rows."""
    meshes = [each.sharding.mesh for each in _types(rows)]
    counts = [math.prod(mesh.shape[axis] for axis in mesh.auto_axes) for mesh in meshes]
    return _known_count.value or max(counts, default=1)


def _types(tree: Any) -> list[Any]:
    return [jax.typeof(leaf) for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
