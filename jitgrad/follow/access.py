"""Reading and writing attributes and items."""

import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jitgrad.follow import attributes, lists, reads, shadows, symbolic, text
from jitgrad.follow.calls import (
    CONTAINERS,
    DIRECT,
    applied,
    callee,
    holds_traced,
    inherited,
    needs_no_hooks,
    special,
    used,
)
from jitgrad.follow.constructs import require_plain
from jitgrad.follow.identity import require_originals
from jitgrad.follow.operators import IN_PLACE
from jitgrad.follow.outside import Carried, is_in_construct, outside, place_key
from jitgrad.follow.twins import is_followed_class
from jitgrad.follow.walk import Depth
from jitgrad.trace import ragged
from jitgrad.trace.array import Array, stands_for
from jitgrad.trace.journal import MISSING, Attribute, Cell, Contents, Global, Item, Place, made, note
from jitgrad.trace.mutation import reshape_in_place
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import active, current
from jitgrad.trace.sized import holds_symbolic

OF_ARRAYS = frozenset({"__class__", "flat", "flags", "view"})  # which a traced array does not answer itself
_OF_MEMORY = frozenset({"flat", "flags", "strides", "base", "view", "fill", "sort", "put", "A", "A1", "T", "__class__"})

_owner = object.__getattribute__
_LOGGED = object()  # the result of an augmented assignment that is left to the log
_NUMBERS = (int, float, np.float64, np.float32, np.int64)


def _descriptor(owner: Any, name: str) -> Any:
    """What a class of the user's has for an attribute that is assigned or deleted."""
    return inherited(type(owner), name) if is_followed_class(type(owner)) else MISSING


def _is_stored_plainly(owner: Any, name: str) -> bool:
    """Whether assigning to an attribute runs no code that needs guards. jitgrad's own only checks the value."""
    kind = type(owner)
    setter, shared = inherited(kind, "__setattr__"), inherited(kind, name)
    is_plain = type(setter) is not types.FunctionType or str(setter.__module__).startswith("jitgrad.")
    return is_plain and (not hasattr(type(shared), "__set__") or type(shared) is types.MemberDescriptorType)


def attribute(owner: Any, name: str) -> Any:
    kind = type(owner)
    if kind is Array:
        if name in OF_ARRAYS:
            return stands_for(owner) if name == "__class__" else getattr(shadows.shadowed(owner), name)
        return ragged.traced(getattr(owner, name))
    if kind is types.ModuleType and not ((scope := active.scope) and scope.trace.outside):
        return getattr(owner, name)
    if kind is np.ndarray or kind is np.matrix:
        reads.array_attribute(owner, name)
        return getattr(owner if name in _OF_MEMORY else shadows.present(owner), name)
    if kind is np.record and name in owner.dtype.names:
        return item(owner, name)
    return attributes.attribute(owner, name)


def item(owner: Any, key: Any) -> Any:
    kind = type(owner)
    if (kind is Array and type(key) in DIRECT) or (kind in (Array, list, tuple) and needs_no_hooks()):
        return owner[key]
    if kind is np.ndarray:
        if holds_traced(key) and owner.dtype.kind in "biufc" and active.scope:
            owner = shadows.promoted(owner)
        elif holds_symbolic(key) and owner.dtype.kind in "biufc" and active.scope:
            return symbolic.called(operator.getitem, (owner, used(key)), {})
        elif owner.dtype.names and isinstance(key, str | int | np.integer | slice):  # a view, which reads nothing
            return owner[key]
        elif (found := outside()) and found.has(owner) and shadows.present(owner) is owner:
            reads.walk(key)
            reads.indexed(found, owner, key, result := applied(operator.getitem, (owner, used(key)), {}, deeply=False))
            return result
    elif kind in (list, tuple, range):
        reads.walk(key)
        if kind is list:
            reads.read_item(owner, key)
        if (found := lists.item(owner, key)) is not NotImplemented:
            return found
        if type(key) is not slice:
            return owner[key]
    elif method := special(owner, "__getitem__"):
        return method(key)
    elif isinstance(owner, dict):
        require_originals(key)
        place = reads.read_item(owner, key := text.made_now(key))
        if hasattr(owner, "__missing__") and key not in owner:
            if method := special(owner, "__missing__"):
                return method(key)
            reads.walk(getattr(owner, "default_factory", None), Depth.NAMED)
            note(Contents(owner), place)
        return owner[key]
    elif not isinstance(owner, Operand):
        reads.walk(owner)
    reads.walk(key)
    return applied(operator.getitem, (owner, used(key)), {}, deeply=False)


def iterated(x: Any) -> Any:
    """What to iterate over in place of a value."""
    if method := special(x, "__iter__"):
        return method()
    if isinstance(x, np.ndarray) and x.ndim and x.dtype.kind in "biufc":  # which may come to hold traced values
        return made(map(functools.partial(item, x), range(len(x))))
    if not isinstance(x, (*CONTAINERS, tuple, Iterator, Operand)):
        reads.walk(x)
    return used(x, deeply=False)


def store_attribute(owner: Any, name: str, *value: Any) -> None:
    """With no value, it deletes the attribute."""
    if value and value[0] is _LOGGED:
        return
    is_plain, shared = _is_stored_plainly(owner, name), _descriptor(owner, name)
    if not (is_plain and value) and (method := special(owner, "__setattr__" if value else "__delattr__")):
        method(name, *value)
    elif type(shared) is property and (function := shared.fset if value else shared.fdel):
        callee(reads.reached(type(owner), function))(owner, *value)
    elif type(owner) is np.ndarray and name in ("real", "imag") and value and owner.dtype.kind == "c":
        store_item(getattr(owner, name), ..., *value)
    elif method := special(shared, "__set__" if value else "__delete__"):
        method(owner, *value)
    elif type(owner) is _Globals:
        Global(owner.space, name).write(*value) if value else _delete_global(owner.space, name)
    else:
        if isinstance(owner, np.ndarray | Operand):
            require_plain(f"Setting .{name} of an array")
        if type(owner) is Array and name == "shape" and value:
            return reshape_in_place(owner, *value)
        if not (is_plain and value) and type(owner) is not types.CellType:
            reads.walk([owner, *value]) if value else attribute(owner, name)
        note(Cell(owner) if type(owner) is types.CellType else Attribute(owner, name))
        (setattr if value else delattr)(owner, name, *value)


def store_item(owner: Any, key: Any, *value: Any) -> None:
    """With no value, it deletes the item."""
    function: Any = operator.setitem if value else operator.delitem
    if value and value[0] is _LOGGED:
        return
    if method := special(owner, "__setitem__" if value else "__delitem__"):
        method(key, *value)
    elif type(owner) is list and value and lists.store(owner, key, *value):
        return
    elif isinstance(owner, CONTAINERS):
        require_originals(key)
        place = reads.item(owner, key := text.made_now(key)) if value else None
        note(Contents(used(owner, deeply=False, is_read=False)), place)
        function(owner, key, *(map(iterated, value) if type(key) is slice else value))
    else:
        if isinstance(owner, np.ndarray) and owner.dtype.names and value:
            return _store_records(owner, key, *value)
        if isinstance(owner, np.ndarray):
            owner = shadows.writable(owner, holds_traced((key, *value)) or holds_symbolic((key, *value)))
        elif not isinstance(owner, Operand):
            require_plain(f"A write to a {type(owner).__name__}")
        applied(function, (owner, key, *value), {})


def _store_records(records: np.ndarray, key: Any, value: Any) -> None:
    if isinstance(key, str):
        store_item(np.asarray(records)[key], ..., value)
    elif type(value) is tuple and len(value) == len(records.dtype.names or ()):
        for name, part in zip(records.dtype.names or (), value):
            store_item(np.asarray(records)[name], key, part)
    else:
        applied(operator.setitem, (shadows.writable(records, holds_traced(value)), key, value), {})


class _Globals:
    """A module's variables, as attributes."""

    def __init__(self, space: dict[str, Any]) -> None:
        self.space = space


def _global(space: dict[str, Any], name: str) -> Any:
    if found := outside():
        found.read(Global(space, name))
    if name not in space:
        raise NameError(f"name {name!r} is not defined")
    return space[name]


def _delete_global(space: dict[str, Any], name: str) -> None:
    _global(space, name)
    note(Global(space, name))
    del space[name]


def module() -> _Globals:
    space, found = sys._getframe(1).f_globals, outside()
    return _Globals(found.reach(space) if found else space)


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


def _update(owner: Any, name: Any, is_item: bool, function: Callable[..., Any], other: Any) -> None:
    if is_item:
        owner[name] = function(owner[name], other)
    else:
        setattr(owner, name, function(getattr(owner, name), other))


def _is_counter(place: Place | None) -> bool:
    """Whether a place outside has a number that can be changed after each call, with no trace reading it."""
    found = outside()
    return bool(found and place and type(place.get()) in _NUMBERS and found.is_unread(place) and not is_in_construct())


class _Part:
    """The value that an augmented assignment reads, which for a counter it may never need."""

    def __init__(self, place: Place | None, read: Callable[[], Any]) -> None:
        self.place, self.read = place, read
        self.value = _LOGGED if place and _is_counter(place) else read()

    def _operate(self, name: str, other: Any) -> Any:
        found, place = outside(), self.place
        if found and place and self.value is _LOGGED:
            if not _is_counter(place):  # the right side has read it
                raise Carried(place)
            if other.__class__ in _NUMBERS or (type(other) is Array and not other.shape and not current().parent):
                key = "cell_contents" if type(place) is Cell else place.name
                update = functools.partial(
                    _update, place.owner, key, isinstance(place, Item), getattr(operator, f"__i{name}__")
                )
                found.update(place, update, other)
                return _LOGGED
            self.value = self.read()
        if found and place:
            found.counters.add(place_key(place))
        return IN_PLACE[name](self.value, other)


for _name in IN_PLACE:
    setattr(_Part, f"__i{_name}__", functools.partialmethod(_Part._operate, _name))


def _cell_contents(cell: types.CellType) -> Any:
    found = outside()
    return found.read(Cell(cell)) if found and found.has(cell) else cell.cell_contents


class Updated(Target):
    """As `Target`, for an augmented assignment."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> _Part:
        owner = _owner(self, "owner")
        if type(owner) is _Globals:
            return _Part(Global(owner.space, name), lambda: _global(owner.space, name))
        if type(owner) is types.CellType:
            return _Part(Cell(owner), lambda: _cell_contents(owner))
        is_plain = outside() and _is_stored_plainly(owner, name)
        return _Part(Attribute(owner, name) if is_plain else None, lambda: attribute(owner, name))

    def __getitem__(self, key: Any) -> _Part:
        owner = _owner(self, "owner")
        is_plain = isinstance(owner, list | dict) and not is_followed_class(type(owner))
        return _Part(reads.item(owner, key) if is_plain else None, lambda: item(owner, key))
