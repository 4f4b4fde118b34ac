"""Whether a call is plain, and on which device its arrays live.

A call is *plain* if no transform such as `jit`, `vmap` or `grad` surrounds it, and its arrays are
on the default device. Python can then look at the result of one compiled stage before it starts
the next. Any other call is traced into one program, which runs where its arguments are.
"""

from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

Tree = TypeVar("Tree")

_HOST_PLATFORM = "cpu"
with jax.core.eval_context():
    _OUTSIDE_TRANSFORMS = get_opaque_trace_state()


def is_traced(value: Any) -> bool:
    """Whether a transform hides the values of any leaf."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def is_plain(*trees: Any) -> bool:
    """Whether a call on these arguments is plain."""
    # The arguments alone cannot tell, since a function among them may close over a traced value.
    if get_opaque_trace_state() != _OUTSIDE_TRANSFORMS:
        return False
    return jax.sharding.get_abstract_mesh().empty and not _placed_elsewhere(trees)


def on_cpu() -> bool:
    """Whether the work runs on a CPU, whose memory is the host's."""
    return _default_device().platform == _HOST_PLATFORM


def on_host(*trees: Any) -> bool:
    """Whether NumPy can work on these arrays where they are, which compiles and moves nothing."""
    return is_plain(*trees) and on_cpu()


def array_module(*trees: Any) -> ModuleType:
    """NumPy or `jax.numpy`, whichever suits light work on these arrays between two stages."""
    return np if on_host(*trees) else jnp


def readable(array: Any) -> Any:
    """A NumPy view of a concrete array in the host's memory. Any other stays where it is."""
    stays = is_traced(array) or _placed_elsewhere(array) or not on_cpu()
    return array if stays else np.asarray(array)


def uploaded(rows: Tree) -> Tree:
    """Checked rows on the accelerator, if there is one, so that no later pass moves them again."""
    return jax.device_put(rows) if is_plain(rows) and not on_cpu() else rows


def device_of(*trees: Any) -> AbstractContextManager:
    """A context in which `on_cpu` speaks of the device that the arrays were put on."""
    if arrays := _placed_elsewhere(trees):
        return jax.default_device(arrays[0].addressable_shards[0].device)
    return nullcontext()


def _default_device() -> Any:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return device if hasattr(device, "platform") else jax.local_devices(backend=device)[0]


def _placed_elsewhere(tree: Any) -> list[jax.Array]:
    """The concrete arrays that the caller has put on a mesh, or on a device not the default."""
    return [
        leaf
        for leaf in jax.tree.leaves(tree)
        if isinstance(leaf, jax.Array)
        and not isinstance(leaf, jax.core.Tracer)
        and leaf.committed
        and leaf.sharding != jax.sharding.SingleDeviceSharding(_default_device())
    ]
