"""Keeping a frame's names through the functions that take a basis and arrays."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax

from jaxelm.table.cells import Column
from jaxelm.table.encoding import Encoder, encode_inputs
from jaxelm.table.features import Feature
from jaxelm.table.frames import as_columns, check_paired, is_frame
from jaxelm.table.labels import Labels, encode_labels, learn_labels, output_names

Function = TypeVar("Function", bound=Callable[..., Any])


def by_name(function: Function) -> Function:
    """Lets a public function of arrays take a frame of numbers as `x`, and named targets as `y`.

    If its first argument is a basis, a model or a stream that has names, the frames are matched
    with those. The function sees only arrays, and nothing that has names, so new names compile
    nothing. Any basis, model or stream in its result gets them.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        first, x, y = next(iter(given)), given.get("x"), given.get("y")
        check_paired(x, **given)
        encoder = None if first == "x" else find_encoder(given[first])
        labels = getattr(given[first], "labels", None) if _has_place(given[first]) else None
        if encoder or labels:
            given[first] = _with_names(given[first], None, None)
        if not encoder and is_frame(x):
            columns = tuple(Column(name, "number") for name in as_columns(x))
            encoder = Encoder(columns, tuple(Feature(each.name, "number") for each in columns))
        if x is not None:
            given["x"] = encode_inputs(encoder, x, y)
        if y is not None and "classes" in signature.parameters:
            given["y"], given["classes"], labels = learn_labels(y, given.get("classes"))
        elif y is not None:
            labels = labels or output_names(y)
            given["y"] = encode_labels(labels, y)
        result = function(**given)
        return _with_names(result, encoder, labels) if encoder or labels else result

    return call  # type: ignore[return-value]


def find_encoder(tree: Any) -> Encoder | None:
    """The encoder of a model, a stream or a basis, or that which the parts of a basis share."""
    parts = jax.tree.leaves(tree, lambda part: _has_place(part) and part.encoder is not None)
    found = [part.encoder for part in parts if _has_place(part)]
    if len({each.columns for each in found}) > 1:
        raise ValueError(
            "the basis has parts that were built from frames with different columns; expected the "
            "same ones, in the same order. Build each from one frame."
        )
    return next(iter(found), None)


def _with_names(tree: Any, encoder: Encoder | None, labels: Labels | None) -> Any:
    """`tree`, with these names in its outermost records that have a place for them."""

    def named(part: Any) -> Any:
        more = {"labels": labels} if hasattr(part, "labels") else {}
        return replace(part, encoder=encoder, **more) if _has_place(part) else part

    return jax.tree.map(named, tree, is_leaf=_has_place)


def _has_place(record: Any) -> bool:
    # A network of the caller's own may have an `encoder` of quite another kind.
    return isinstance(getattr(record, "encoder", False), Encoder | None)
