"""Guards: what a trace read from outside its arguments, so that a change is never answered with an old result."""

import ctypes
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jitgrad.trace.journal import MISSING, Item

VALUES = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, range)


def is_same(found: Any, expected: Any) -> bool:
    """Whether no code could tell two values apart."""
    if found is expected:
        return True
    return type(found) is type(expected) and isinstance(found, VALUES) and repr(found) == repr(expected)


def _are_same(found: Any, expected: Any) -> bool:
    return len(found) == len(expected) and (
        all(map(operator.is_, found, expected)) or all(map(is_same, found, expected))
    )


def _field(owner: Any, name: str) -> Any:
    try:
        return type(owner) if name == "__class__" else getattr(owner, name)
    except (AttributeError, ValueError):  # an empty slot or cell
        return MISSING


def layout(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.strides, array.dtype


_TESTS: dict[str, Callable[[Any, Any, Any], bool]] = {
    "attribute": lambda owner, name, expected: is_same(owner.__dict__.get(name, MISSING), expected),
    "field": lambda owner, name, expected: is_same(_field(owner, name), expected),  # which is in no `__dict__`
    "item": lambda owner, key, expected: is_same(Item(owner, key).get(), expected),
    "length": lambda owner, _, expected: len(owner) == expected,
    "elements": lambda owner, _, expected: _are_same(owner, expected),  # or a dict's keys, in their order
    "layout": lambda array, _, expected: layout(array) == expected,
    "bytes": lambda array, start, expected: ctypes.string_at(start, len(expected)) == expected,
    "test": lambda owner, name, test: test(),
}


class Guard(NamedTuple):
    """A value that a trace read, or `MISSING`, and where to look for it again."""

    kind: str
    owner: Any
    key: Any
    expected: Any

    def holds(self) -> bool:
        return _TESTS[self.kind](self.owner, self.key, self.expected)


def coalesced(guards: Iterable[Guard]) -> list[Guard]:
    """Joins the guards of bytes that touch in one array. Where two overlap, they were read at different times."""
    runs: list[tuple[Any, int, bytearray]] = []
    for _, owner, start, expected in sorted(guards, key=lambda x: (id(x.owner), x.key)):
        if runs and runs[-1][0] is owner and start <= (end := runs[-1][1] + len(runs[-1][2])):
            _, first, run = runs[-1]
            if run[start - first : start - first + len(expected)] == expected[: end - start]:
                run += expected[end - start :]
                continue
        runs.append((owner, start, bytearray(expected)))
    return [Guard("bytes", owner, start, bytes(run)) for owner, start, run in runs]
