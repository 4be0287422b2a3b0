"""What a callback reads besides its arrays.

The program runs when the traced code has ended, so a callback takes along what the objects that the trace has made
hold at the call. Its changes to those would reach nobody, so they are errors. What comes from outside the trace is read
and changed when the callback runs.
"""

import dis
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgrad.follow.made import reachable
from jitgrad.follow.outside import outside
from jitgrad.follow.twins import is_followed_class
from jitgrad.graph.symbolic import Symbolic, pin
from jitgrad.trace.array import Array
from jitgrad.trace.journal import Contents, is_unchanged
from jitgrad.trace.operand import is_weak
from jitgrad.trace.scope import current


class Copies:
    """The copies that one call gets, made from its plain arrays."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._arrays = arrays
        self._containers: list[tuple[Contents, Any]] = []

    def array(self, place: int) -> np.ndarray:
        self._arrays[place].flags.writeable = False
        return self._arrays[place]

    def watched(self, container: Any) -> Any:
        self._containers.append((place := Contents(container), place.get()))
        return container

    def have_changed(self) -> bool:
        return not all(is_unchanged(place, old, place.get()) for place, old in self._containers)


Remake = Callable[[Copies], Any]


def _function(x: types.FunctionType, part: Callable[[Any], Remake]) -> Remake:
    """A variable that the function assigns stays its own."""
    found, cells = outside(), dict(zip(x.__code__.co_freevars, x.__closure__ or ()))
    assigned = {y.argval for y in dis.get_instructions(x) if y.opname == "STORE_DEREF"}
    own = {key: y for key, y in cells.items() if key not in assigned and not (found and id(y) in found.objects)}
    values = {key: part(y.cell_contents) for key, y in own.items() if y != types.CellType()}
    defaults = list(map(part, x.__defaults__ or ()))

    def remake(copies: Copies) -> types.FunctionType:
        closure = cells | {key: types.CellType(y(copies)) for key, y in values.items()}
        given = tuple([y(copies) for y in defaults])
        function = types.FunctionType(x.__code__, x.__globals__, x.__name__, given, tuple(closure.values()))
        function.__kwdefaults__ = x.__kwdefaults__
        return function

    return remake


def _instance(kind: type, attributes: dict[str, Any]) -> Any:
    instance: Any = object.__new__(kind)
    object.__setattr__(instance, "__dict__", attributes)
    return instance


def as_now(x: Any, data: list[Any], within: tuple[Any, ...] = ()) -> Remake:
    """A function that makes the value again. The arrays in it join `data`.

    Eager code cannot tell which objects it has made, and soon runs the callback, so there those stay as they are.
    """
    found, kind, part = outside(), type(x), functools.partial(as_now, data=data, within=(*within, x))
    if (found and found.has(x)) or any(x is y for y in within):
        return lambda copies: x
    if isinstance(x, Array) or kind is Symbolic or (found and kind is np.ndarray and x.dtype.kind in "biufc"):
        place, is_number = len(data), is_weak(x)
        data.append(x)
        return lambda copies: copies.array(place).item() if is_number else copies.array(place)
    if kind is types.FunctionType and (x.__closure__ or x.__defaults__):
        return _function(x, part)
    if kind is functools.partial:
        function, args, named = part(x.func), part(x.args), {key: part(y) for key, y in x.keywords.items()}
        return lambda copies: kind(function(copies), *args(copies), **{key: y(copies) for key, y in named.items()})
    if kind is types.MethodType:
        owner = part(x.__self__)
        return lambda copies: kind(x.__func__, owner(copies))
    if found and kind is types.BuiltinMethodType and type(x.__self__) in (list, dict):
        owner = part(x.__self__)
        return lambda copies: getattr(owner(copies), x.__name__)
    if kind is tuple or (found and kind is list):
        items = list(map(part, x))
        return lambda copies: copies.watched(kind([y(copies) for y in items]))
    if found and kind is dict:
        named = {key: part(y) for key, y in x.items()}
        return lambda copies: copies.watched({key: y(copies) for key, y in named.items()})
    if found and is_followed_class(kind) and kind.__new__ is object.__new__ and not hasattr(kind, "__slots__"):
        attributes = part(dict(vars(x)))
        return lambda copies: _instance(kind, attributes(copies))
    for y in reachable(x, found) if found and current().trace.symbols else ():
        if type(y) is Symbolic:  # it would stay at the size that was traced
            pin(y)
    return lambda copies: x
