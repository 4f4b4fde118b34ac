"""Compilation in stages.

A *stage* is one compiled function. A plain call runs its stages from Python, so a stage that it
skips is never compiled. Any other call traces the same stages into one program.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax

from jaxelm.runtime.batching import any_in_batch
from jaxelm.runtime.placement import device_of, is_plain, on_host
from jaxelm.runtime.sharding import with_automatic_axes

Tree = TypeVar("Tree")
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

# These options halve the time that XLA takes to compile for the CPU, and slow down long loops.
_QUICK: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
}
if jax.__version_info__ < (0, 11):
    _QUICK["xla_cpu_use_fusion_emitters"] = False
# With more numbers than this in one array, unoptimised loops cost more than optimising them.
_MOST_COLD_ELEMENTS = 2**19


def lenient(function: Callable[..., Any]) -> Callable[..., Any]:
    """Exempts the library's own arithmetic and transfers from the caller's strict modes."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with jax.numpy_dtype_promotion("standard"), jax.transfer_guard("allow"):
            return function(*args, **kwargs)

    return run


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
            leaves = jax.tree.leaves((args, kwargs))
            with device_of(leaves):
                return (quick if cold and _may_be_quick(leaves) else optimised)(*args, **kwargs)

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
    """`fallback()` if it is `needed`. Under `vmap` the whole batch takes it if one needs it."""
    if is_plain(needed):
        return fallback() if needed else otherwise
    return lax.cond(any_in_batch(needed), fallback, lambda: otherwise)


def repeat(
    step: Callable[[Tree], Tree], state: Tree, needed: Callable[[Tree], Array], most: int
) -> Tree:
    """Applies `step` while it is `needed`, but no more than `most` times.

    Under `vmap` the whole batch goes on while any needs to, so `step` must do the others no harm.
    """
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


def constant(tree: Tree) -> Tree:
    """`lax.stop_gradient`, for use between stages, where it costs a plain call nothing."""
    return tree if is_plain() else lax.stop_gradient(tree)


def when_traced(extend: Callable[[], Any], value: Any) -> Any:
    """`value`, or `extend()`, which adds what only a traced program needs.

    That is a derivative, a form that both sides of a branch can share, or a shortcut whose
    shapes depend on the number of rows, which a plain call would have to compile for each.
    """
    return value if is_plain() else extend()


def try_first(
    shortcut: Callable[[], Tree], failed: Callable[[Tree], Any], general: Callable[[], Tree]
) -> Tree:
    """`general()`, unless a `shortcut()` that compiles sooner has not `failed`.

    A traced program would have to compile both, so it holds only the general way.
    """
    if is_plain() and not failed(result := shortcut()):
        return result
    return general()


def _may_be_quick(leaves: list[Any]) -> bool:
    small = all(getattr(leaf, "size", 0) <= _MOST_COLD_ELEMENTS for leaf in leaves)
    # JAX takes compiler options only outside every transform.
    return small and on_host(leaves) and _knows_options(*_QUICK.items())


@functools.cache
def _knows_options(*options: tuple[str, Any]) -> bool:
    """XLA may drop an option in any release. That must cost time only."""
    try:
        jax.jit(lambda: 0, compiler_options=dict(options))()
    except jax.errors.JaxRuntimeError:
        return False
    return True
