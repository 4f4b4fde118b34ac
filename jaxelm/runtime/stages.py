"""Compilation in stages.

A call is *plain* if no transform surrounds it and its arrays are on the default device. Python
can then look at one stage's result and skip the next, which is so never compiled. Any other call
traces the same stages into one program.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax

from jaxelm.runtime.batching import any_in_batch
from jaxelm.runtime.sharding import is_spread, with_automatic_axes

Tree = TypeVar("Tree")
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_QUICK: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
}
if jax.__version_info__ < (0, 11):
    _QUICK["xla_cpu_use_fusion_emitters"] = False
# With more numbers than this in one array, unoptimised loops cost more than optimising them.
_MOST_COLD_ELEMENTS = 2**19
_constant = jax.jit(lambda: 0)


def is_plain(*trees: Any) -> bool:
    """Whether a call on these arguments is plain."""
    arrays = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array)]
    if any(isinstance(array, jax.core.Tracer) or is_spread(array) for array in arrays):
        return False
    # Inside `jit` the arguments may all be concrete, and yet no result is.
    return jax.sharding.get_abstract_mesh().empty and not isinstance(_constant(), jax.core.Tracer)


def lenient(function: Callable[..., Any]) -> Callable[..., Any]:
    """Exempts the library's own arithmetic and transfers from the caller's strict modes."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with jax.numpy_dtype_promotion("standard"), jax.transfer_guard("allow"):
            return function(*args, **kwargs)

    return run


def _is_quick(arguments: Any) -> bool:
    leaves = jax.tree.leaves(arguments)
    small = all(getattr(leaf, "size", 0) <= _MOST_COLD_ELEMENTS for leaf in leaves)
    # JAX takes compiler options only at the top level.
    return small and jax.default_backend() == "cpu" and is_plain(leaves)


def compiled(*static: str, cold: bool = False) -> Decorator:
    """Makes a stage, which is compiled whole. `static` names its sizes and methods.

    A `cold` stage has many small operations and no pass over the rows. On the CPU, a plain call
    compiles it without the optimisations that take longer than they save.
    """

    def decorate(body: Callable[..., Any]) -> Callable[..., Any]:
        jit = functools.partial(jax.jit, with_automatic_axes(body), static_argnames=static)
        optimised, quick = jit(), jit(compiler_options=_QUICK)

        @functools.wraps(body)
        @lenient
        def stage(*args: Any, **kwargs: Any) -> Any:
            return (quick if cold and _is_quick((args, kwargs)) else optimised)(*args, **kwargs)

        return stage

    return decorate


def staged(*static: str) -> Decorator:
    """Makes a sequence of stages, which a plain call runs from Python and any other compiles.

    Between its stages the body must do no `jax.numpy` work: each such call would compile too.
    """

    def decorate(body: Callable[..., Any]) -> Callable[..., Any]:
        whole = compiled(*static)(body)

        @functools.wraps(body)
        @lenient
        def run(*args: Any, **kwargs: Any) -> Any:
            return (body if is_plain(args, kwargs) else whole)(*args, **kwargs)

        return run

    return decorate


def when(needed: Array, fallback: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`fallback()` if it is `needed`. Under `vmap` all members take it if one needs it."""
    if is_plain(needed):
        return fallback() if needed else otherwise
    return lax.cond(any_in_batch(needed), fallback, lambda: otherwise)


def repeat(
    step: Callable[[Tree], Tree], state: Tree, needed: Callable[[Tree], Array], most: int
) -> Tree:
    """Applies `step` while it is `needed`, at `most` so often. Members of a sweep go together."""
    if is_plain(state):
        for _ in range(most):
            if not needed(state):
                break
            state = step(state)
        return state
    return lax.while_loop(
        lambda both: any_in_batch(needed(both[1])) & (both[0] < most),
        lambda both: (both[0] + 1, step(both[1])),
        (0, state),
    )[1]
