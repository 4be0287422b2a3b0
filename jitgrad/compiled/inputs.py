"""Outside numbers and arrays that a function both reads and changes, which its program takes as further arguments."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jitgrad.backends.interface import Dynamic
from jitgrad.follow.outside import guard_of
from jitgrad.graph.symbolic import Symbolic
from jitgrad.trace.array import Array
from jitgrad.trace.inputs import DTYPES
from jitgrad.trace.journal import Place
from jitgrad.trace.nests import Structure, flatten_containers

KEYWORD = "<inputs>"  # under which they are added to a call, for its entry

_AS_NUMPY: dict[type, type] = {int: np.int64, bool: np.bool_}  # as arguments, Python's would select a trace


def _is_number(x: Any) -> bool:
    """Whether a program can take a value, or has given it."""
    if type(x) is Symbolic:
        return True
    if type(x) is int:
        return -(2**63) <= x < 2**63
    return type(x) in (float, complex, bool, Array) or (
        (type(x) is np.ndarray or isinstance(x, np.generic)) and x.dtype in DTYPES
    )


def _opened(value: Any) -> tuple[list[Any], Structure | None]:
    try:
        return flatten_containers(value)
    except RecursionError:
        return [], None


def is_state(old: Any, new: Any) -> bool:
    """Whether a place has gone from one nest of numbers to another that is like it."""
    (before, structure), (after, following) = _opened(old), _opened(new)
    if not before or structure != following or not all(map(_is_number, before + after)):
        return False
    return all(getattr(a, "shape", ()) == getattr(b, "shape", ()) for a, b in zip(before, after))


def holds_traced(value: Any) -> bool:
    return any(type(x) in (Array, Symbolic) for x in _opened(value)[0])


def _type(x: Any) -> tuple[Any, ...]:
    return (np.ndarray, x.shape, x.dtype) if type(x) is np.ndarray else (type(x),)


class Input:
    """A place, and the types that it has to hold."""

    def __init__(self, place: Place) -> None:
        self.place = place
        leaves, self.structure = flatten_containers(place.get())
        self.types = list(map(_type, leaves))
        self.key = place.key, self.structure, *self.types
        self.guard = guard_of(place, None)  # which names it
        self._is_leaf, self._convert = self.structure.is_leaf(), _AS_NUMPY.get(self.types[0][0])

    def read(self) -> list[Any] | None:
        """Its leaves as arguments, or None if they no longer fit."""
        value = self.place.get()
        try:
            if self._is_leaf:
                return [self._convert(value) if self._convert else value] if _type(value) == self.types[0] else None
            leaves, structure = _opened(value)
            if structure != self.structure or list(map(_type, leaves)) != self.types:
                return None
            return [_AS_NUMPY[type(x)](x) if type(x) in _AS_NUMPY else x for x in leaves]
        except OverflowError:
            return None

    def fits(self) -> bool:
        return self.read() is not None

    def is_weak(self) -> list[bool]:
        return [x[0] in (bool, int, float, complex) for x in self.types]


def read(inputs: Iterable[Input]) -> list[Any] | None:
    values: list[Any] = []
    for each in inputs:
        if (leaves := each.read()) is None:
            return None
        values += leaves
    return values


def parameter(value: Any) -> Dynamic:
    return Dynamic(type(value), np.shape(value), np.asarray(value).dtype)
