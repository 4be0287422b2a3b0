"""Reading and writing attributes and items."""

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.follow import lists, shadows
from jitgrad.follow.calls import CONTAINERS, DIRECT, applied, callee, holds_traced, special, used
from jitgrad.follow.constructs import require_plain
from jitgrad.follow.operators import IN_PLACE
from jitgrad.follow.twins import is_followed_class
from jitgrad.trace.array import Array, stands_for
from jitgrad.trace.journal import Attribute, Cell, Contents, Global, made, note
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import active

_OF_MEMORY = frozenset({"flat", "flags", "strides", "base", "view", "fill", "sort", "put", "A", "A1", "T", "__class__"})

_owner = object.__getattribute__


def _property(owner: Any, name: str) -> Any:
    kind = type(owner)
    if is_followed_class(kind) and kind.__getattribute__ is object.__getattribute__:
        found = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
        return found if type(found) is property else None
    return None


def attribute(owner: Any, name: str) -> Any:
    kind = type(owner)
    if kind is Array and name in ("__class__", "flat", "flags", "view"):
        return stands_for(owner) if name == "__class__" else getattr(shadows.shadowed(owner), name)
    if kind is types.ModuleType or kind is Array:
        return getattr(owner, name)
    if kind is np.ndarray or kind is np.matrix:
        return getattr(owner if name in _OF_MEMORY else shadows.present(owner), name)
    if kind is np.record and name in owner.dtype.names:
        return item(owner, name)
    if (found := _property(owner, name)) and found.fget and not hasattr(kind, "__getattr__"):
        return callee(found.fget)(owner)
    return getattr(owner, name)


def item(owner: Any, key: Any) -> Any:
    kind = type(owner)
    if kind is Array and type(key) in DIRECT:
        return owner[key]
    if kind is np.ndarray:
        if holds_traced(key) and owner.dtype.kind in "biuf" and active.scope:
            owner = shadows.promoted(owner)
        elif owner.dtype.names and isinstance(key, str | int | np.integer | slice):  # a view, which reads nothing
            return owner[key]
    elif kind in (list, tuple, range):
        if (found := lists.item(owner, key)) is not NotImplemented:
            return found
        if type(key) is not slice:
            return owner[key]
    elif method := special(owner, "__getitem__"):
        return method(key)
    elif isinstance(owner, dict):
        if hasattr(owner, "__missing__"):
            note(Contents(owner))
        return owner[key]
    return applied(operator.getitem, (owner, used(key)), {}, deeply=False)


def iterated(x: Any) -> Any:
    """What to iterate over in place of a value."""
    if method := special(x, "__iter__"):
        return method()
    if isinstance(x, np.ndarray) and x.ndim and x.dtype.kind in "biuf":  # which may come to hold traced values
        return made(map(functools.partial(item, x), range(len(x))))
    return used(x, deeply=False)


def store_attribute(owner: Any, name: str, *value: Any) -> None:
    """With no value, it deletes the attribute."""
    if method := special(owner, "__setattr__" if value else "__delattr__"):
        method(name, *value)
    elif (found := _property(owner, name)) and (function := found.fset if value else found.fdel):
        callee(function)(owner, *value)
    elif type(owner) is _Globals:
        Global(owner.space, name).write(*value) if value else _delete_global(owner.space, name)
    else:
        if isinstance(owner, np.ndarray | Operand):
            require_plain(f"Setting .{name} of an array")
        note(Cell(owner) if type(owner) is types.CellType else Attribute(owner, name))
        (setattr if value else delattr)(owner, name, *value)


def store_item(owner: Any, key: Any, *value: Any) -> None:
    """With no value, it deletes the item."""
    function: Any = operator.setitem if value else operator.delitem
    if method := special(owner, "__setitem__" if value else "__delitem__"):
        method(key, *value)
    elif type(owner) is list and value and lists.store(owner, key, *value):
        return
    elif isinstance(owner, CONTAINERS):
        note(Contents(used(owner, deeply=False)))
        function(owner, key, *value)
    else:
        if isinstance(owner, np.ndarray) and owner.dtype.names and value:
            return _store_records(owner, key, *value)
        if isinstance(owner, np.ndarray):
            owner = shadows.writable(owner, holds_traced((key, *value)))
        elif not isinstance(owner, Operand):
            require_plain(f"A write to a {type(owner).__name__}")
        applied(function, (owner, key, *value), {})


def _store_records(records: np.ndarray, key: Any, value: Any) -> None:
    if isinstance(key, str):
        store_item(np.asarray(records)[key], ..., value)
    elif type(value) is tuple and len(value) == len(records.dtype):
        for name, part in zip(records.dtype.names or (), value):
            store_item(np.asarray(records)[name], key, part)
    else:
        applied(operator.setitem, (shadows.writable(records, holds_traced(value)), key, value), {})


class _Globals:
    """A module's variables, as attributes."""

    def __init__(self, space: dict[str, Any]) -> None:
        self.space = space


def _global(space: dict[str, Any], name: str) -> Any:
    if name not in space:
        raise NameError(f"name {name!r} is not defined")
    return space[name]


def _delete_global(space: dict[str, Any], name: str) -> None:
    _global(space, name)
    note(Global(space, name))
    del space[name]


def module() -> _Globals:
    return _Globals(sys._getframe(1).f_globals)


def cell_of(closure: Callable[[], Any], is_read: bool = False) -> types.CellType:
    if is_read:
        closure()  # which raises Python's own error for an unbound variable
    assert closure.__closure__
    return closure.__closure__[0]


class Target:
    """Stands for the object that an assignment or `del` changes a part of."""

    __slots__ = ("owner",)

    def __init__(self, owner: Any) -> None:
        object.__setattr__(self, "owner", owner)

    def __setattr__(self, name: str, *value: Any) -> None:
        store_attribute(_owner(self, "owner"), name, *value)

    def __setitem__(self, key: Any, *value: Any) -> None:
        store_item(_owner(self, "owner"), key, *value)

    __delattr__, __delitem__ = __setattr__, __setitem__


class _Part:
    """The value that an augmented assignment has read."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def _operate(self, function: Callable[..., Any], other: Any) -> Any:
        return function(self.value, other)


for _name, _function in IN_PLACE.items():
    setattr(_Part, f"__i{_name}__", functools.partialmethod(_Part._operate, _function))


class Updated(Target):
    """As `Target`, for an augmented assignment."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> _Part:
        owner = _owner(self, "owner")
        return _Part(_global(owner.space, name) if type(owner) is _Globals else attribute(owner, name))

    def __getitem__(self, key: Any) -> _Part:
        return _Part(item(_owner(self, "owner"), key))
