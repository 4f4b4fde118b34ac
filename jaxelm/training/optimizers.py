"""The two ways to give an optimiser: built, or as a function with a learning rate."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import optax

from jaxelm.core import checks

Optimizer: TypeAlias = optax.GradientTransformation | Callable[..., optax.GradientTransformation]

_BUILT = optax.GradientTransformation, optax.MultiSteps
# Keeps the derivative of Adam's square root finite, and is far too small to change a step.
_EPS_ROOT = 1e-30


def check_optimizer(optimizer: Any, learning_rate: Any) -> Any:
    """Checks an optimiser or a function that builds one, and returns the checked learning rate."""
    if isinstance(optimizer, _BUILT):
        if learning_rate is not None:
            raise ValueError(
                "learning_rate came with a built optimiser, which has its own. Pass "
                "optimizer=optax.adam(rate), or optimizer=optax.adam with learning_rate=rate."
            )
        return None
    if not callable(optimizer):
        raise TypeError(
            f"optimizer is {optimizer!r}; expected an optax optimiser such as optax.adam(1e-2), "
            "or optax.adam with learning_rate."
        )
    if callable(learning_rate):
        raise TypeError(
            "learning_rate is a schedule; expected a number. Pass optimizer=optax.adam(schedule)."
        )
    if learning_rate is not None:
        return checks.non_negative_number("learning_rate", learning_rate)
    try:
        inspect.signature(optimizer).bind()
    except TypeError:
        raise ValueError(
            "optimizer is a function that builds an optimiser; expected learning_rate with it."
        ) from None
    return None


def build_optimizer(optimizer: Optimizer, learning_rate: Any) -> optax.GradientTransformation:
    """The optimiser that a checked pair of arguments stands for."""
    if isinstance(optimizer, _BUILT):
        return optimizer
    root = inspect.signature(optimizer).parameters.get("eps_root")
    options = {"eps_root": _EPS_ROOT} if root and root.default == 0 else {}
    return optimizer(**options) if learning_rate is None else optimizer(learning_rate, **options)


def annealed_adam(learning_rate: Any, steps: int) -> optax.GradientTransformation:
    """Adam at a rate that rises over the first twentieth of the steps, then falls to zero."""
    shape = optax.warmup_cosine_decay_schedule(0.1, 1.0, steps // 20, max(steps, 1))
    return optax.adam(lambda step: learning_rate * shape(step), b2=0.99, eps_root=_EPS_ROOT)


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
