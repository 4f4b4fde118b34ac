"""The two ways to give an optimiser: built, or as a function with a learning rate."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import field
from typing import Any, TypeAlias

import optax

from jaxelm.core import checks
from jaxelm.core.trees import cast, float_type, record
from jaxelm.core.typing import PyTree

Optimizer: TypeAlias = optax.GradientTransformation | Callable[..., optax.GradientTransformation]

_BUILT = optax.GradientTransformation, optax.MultiSteps
# Keeps the derivative of Adam's square root finite, and is far too small to change a step.
_EPS_ROOT = 1e-30


@record
class CheckedOptimizer:
    """An optimiser as it was given, and the learning rate if it takes one, which may be traced."""

    given: Optimizer = field(metadata={"static": True})
    learning_rate: Any

    def build(self, params: PyTree) -> optax.GradientTransformation:
        """The optax optimiser that the two stand for, in the precision of the parameters."""
        if isinstance(self.given, _BUILT):
            return self.given
        root = inspect.signature(self.given).parameters.get("eps_root")
        options = {"eps_root": _EPS_ROOT} if root and root.default == 0 else {}
        rate = [] if self.learning_rate is None else [cast(self.learning_rate, float_type(params))]
        return self.given(*rate, **options)


def check_optimizer(optimizer: Any, learning_rate: Any) -> CheckedOptimizer:
    """Checks an optimiser, or a function that builds one from a learning rate."""
    if isinstance(optimizer, _BUILT):
        if learning_rate is not None:
            raise ValueError(
                "learning_rate came with a built optimiser, which has its own. Pass "
                "optimizer=optax.adam(rate), or optimizer=optax.adam with learning_rate=rate."
            )
    elif not callable(optimizer):
        raise TypeError(
            f"optimizer is {optimizer!r}; expected an optax optimiser such as optax.adam(1e-2), "
            "or optax.adam with learning_rate."
        )
    elif callable(learning_rate):
        raise TypeError(
            "learning_rate is a schedule; expected a number. Pass optimizer=optax.adam(schedule)."
        )
    elif learning_rate is not None:
        learning_rate = checks.non_negative_number("learning_rate", learning_rate)
    else:
        try:
            inspect.signature(optimizer).bind()
        except TypeError:
            raise ValueError(
                "optimizer is a function that builds an optimiser; expected learning_rate with it."
            ) from None
    return CheckedOptimizer(optimizer, learning_rate)


@functools.cache
def annealed_adam(steps: int, b2: float) -> Optimizer:
    """Adam, at a rate that falls to zero over the second half of the steps.

    The same arguments give the same function, so that a second run compiles nothing.
    """
    shape = optax.linear_schedule(1.0, 0.0, steps - steps // 2, steps // 2)
    # One vector compiles sooner than five arrays, and steps faster.
    return lambda rate: optax.flatten(
        optax.adam(lambda step: rate * shape(step), b2=b2, eps=1e-12, eps_root=_EPS_ROOT)
    )


@contextlib.contextmanager
def explain_failures() -> Iterator[None]:
    """Adds a remedy to the error of an optimiser that needs more than the loop gives it."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, AssertionError) as error:
        raise ValueError(
            f"optimizer failed with: {error}\nExpected one that needs only the parameters, their "
            "gradient and the loss. For any other, write a loop around jaxelm.partition."
        ) from error
