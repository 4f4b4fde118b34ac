"""Names for the kinds of argument that many functions take."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from jax.typing import ArrayLike


class Frame(Protocol):
    """A data frame, such as one from pandas, Polars or Arrow."""

    @property
    def columns(self) -> Any: ...


class ConvertsToArray(Protocol):
    """Anything that NumPy can read as an array, such as one column of a data frame."""

    def __array__(self) -> Any: ...


# Arrays nested in tuples, lists, dictionaries and registered classes. No narrower type fits them.
PyTree: TypeAlias = Any
# A number, an array, a list, or a column of a data frame.
Numbers: TypeAlias = ArrayLike | Sequence[Any] | ConvertsToArray
# Rows of data: an array, a list or a data frame.
Table: TypeAlias = Numbers | Frame
