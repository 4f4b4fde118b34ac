"""How far to go along a direction of descent."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

# A step that must be halved twenty times gains nothing, so the search gives up there.
_SHORTEST = 2.0**-20


def backtrack(value_at: Callable[[Array], Array], value: Array, least_fall: Array) -> Array:
    """The longest of the steps 1, 1/2, 1/4, … that lowers a function enough (Armijo's rule).

    Args:
        value_at: the function, of the length of the step. A step that gives NaN is too long.
        value: the function's value before the step.
        least_fall: how far a step of length 1 must lower it; a shorter one, in proportion.
            It is usually a small part of the fall that the slope promises.

    Returns:
        The length, or zero if no step is good enough. It has no derivative.
    """

    def too_long(length: Array) -> Array:
        return ~(value_at(length) <= value - length * least_fall) & (length > 0)

    return lax.while_loop(too_long, lambda at: at / 2 * (at > _SHORTEST), jnp.ones_like(value))
