"""Calls that worked in a release still bind. Add lines to the list; never change one."""

import functools
import inspect
from pathlib import Path

import pytest

import jaxelm as je

# "name: a b= * c=" stands for name(a, b=..., *, c=...).
LINES = Path(__file__).with_name("released_signatures.txt").read_text().splitlines()


def check_binding(function, words):
    """Binds every argument by position where it could be, then by name, then the required alone."""
    signature, names = inspect.signature(function), [word.rstrip("=") for word in words]
    end = next((i for i, name in enumerate(names) if name.startswith("*")), len(names))
    assert list(signature.parameters)[:end] == names[:end]
    rest = ["many"] if end < len(names) and names[end] not in ("*", "**options") else []
    by_name = {name: name for name in names if not name.startswith("*")}
    signature.bind(*names[:end], *rest, **{name: name for name in names[end:] if name in by_name})
    signature.bind(**by_name)
    signature.bind(**{word: word for word in words if word in by_name})


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.split(":")[0])
def test_a_released_signature_still_binds(line):
    name, words = line.split(":")
    check_binding(functools.reduce(getattr, name.split("."), je), words.split())


@pytest.mark.parametrize(
    "changed", [lambda b, a=0, *, c=0: 0, lambda a, b, *, c=0: 0, lambda a, b=0, *, d=0: 0]
)
def test_a_break_is_noticed(changed):
    with pytest.raises((AssertionError, TypeError)):
        check_binding(changed, ["a", "b=", "*", "c="])


def test_statuses_keep_their_numbers():
    names = ["OK", "BAD_INPUT", "NOT_FINITE", "INACCURATE", "DIVERGED", "NOT_CONVERGED"]
    assert [je.Status[name] for name in names] == list(range(6))
