"""What traced code changes in place, so that it can be undone.

Each side of a branch, and each attempt at a loop's body, starts from the same state. So does a trace that is made
again. A scope's journal has the value that each place had before the scope first changed it.
"""

from collections.abc import Hashable
from types import CellType, MemberDescriptorType
from typing import Any

from jitgrad.trace.scope import Scope, active

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "<missing>"})()


class Place:
    """Somewhere that holds a value, or `MISSING`."""

    def __init__(self, owner: Any, name: Any = None) -> None:
        self.owner, self.name = owner, name
        self.key: Hashable = id(owner), name

    def get(self) -> Any:
        raise NotImplementedError

    def set(self, value: Any) -> None:
        raise NotImplementedError

    def is_older_than(self, scope: Scope) -> bool:
        """An object whose making was not seen counts as old."""
        return id(self.owner) not in scope.made

    def write(self, value: Any) -> None:
        note(self)
        self.set(value)


class Cell(Place):
    """A variable of a function."""

    owner: CellType

    def get(self) -> Any:
        try:
            return self.owner.cell_contents
        except ValueError:
            return MISSING

    def set(self, value: Any) -> None:
        if value is MISSING:
            del self.owner.cell_contents
        else:
            self.owner.cell_contents = value


class Item(Place):
    """One item of a dict or a list."""

    def get(self) -> Any:
        if isinstance(self.owner, dict):
            return dict.get(self.owner, self.name, MISSING)
        return list.__getitem__(self.owner, self.name) if self.name < list.__len__(self.owner) else MISSING

    def set(self, value: Any) -> None:
        if value is MISSING:
            self.owner.pop(self.name, None)
        else:
            self.owner[self.name] = value


class Global(Item):
    """A variable of a module, whose `__dict__` is the owner."""


class Attribute(Place):
    """What an object itself stores under a name, past any property or `__setattr__`."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name, self.key = owner, name, (id(owner), name)
        found = getattr(type(owner), name, None)
        self.slot = found if type(found) is MemberDescriptorType else None

    def get(self) -> Any:
        if (slot := self.slot) is None:
            return getattr(self.owner, "__dict__", {}).get(self.name, MISSING)
        try:
            return slot.__get__(self.owner)
        except AttributeError:
            return MISSING

    def set(self, value: Any) -> None:
        if isinstance(self.owner, type) or self.slot:
            root: Any = type if isinstance(self.owner, type) else object
            if value is not MISSING:
                root.__setattr__(self.owner, self.name, value)
            elif self.get() is not MISSING:
                root.__delattr__(self.owner, self.name)
        elif value is MISSING:
            getattr(self.owner, "__dict__", {}).pop(self.name, None)
        else:
            self.owner.__dict__[self.name] = value


class Contents(Place):
    """All that a list, dict, set or deque holds. Its value is a copy."""

    def get(self) -> Any:
        return dict(self.owner) if isinstance(self.owner, dict) else list(self.owner)

    def set(self, value: Any) -> None:
        self.owner.clear()
        if isinstance(self.owner, dict):
            for key, item in value.items():
                self.owner[key] = item
        else:
            (self.owner.update if isinstance(self.owner, set) else self.owner.extend)(value)


def is_unchanged(place: Place, old: Any, new: Any) -> bool:
    if not isinstance(place, Contents):
        return old is new
    old, new = ([*x, *x.values()] if isinstance(x, dict) else x for x in (old, new))
    return len(old) == len(new) and all(a is b for a, b in zip(old, new))


def note(place: Place, part: Place | None = None, start: int = 0) -> None:
    """Call it before a place is changed, or only a `part` of it, or a list only from `start` on."""
    scope = active.scope
    if scope and scope.trace.outside:
        scope.trace.outside.changing(part or place)
    elif scope and scope.trace.eager and scope.trace.arrays is None:  # a tape's arrays get their values anyway
        touched = scope.trace.touched
        touched[place.key] = place, min(start, touched.get(place.key, (place, start))[1])
    if scope and scope.trace.links:
        for react in scope.trace.links.get(id(place.owner), ()):
            react()
    while scope and place.is_older_than(scope):
        if scope.journal is not None and place.key not in scope.journal:
            scope.journal[place.key] = place, place.get()
        scope = scope.parent


def changes(scope: Scope) -> dict[Hashable, tuple[Place, Any]]:
    """The places that a scope has changed, each with its present value."""
    found = ((key, place, old, place.get()) for key, (place, old) in scope.journal.items())
    return {key: (place, new) for key, place, old, new in found if not is_unchanged(place, old, new)}


def undo(scope: Scope) -> None:
    for place, old in reversed(scope.journal.values()):
        if not is_unchanged(place, old, place.get()):
            place.set(old)


def made(value: Any) -> Any:
    """Notes an object that is new, so that changes to it need no undoing."""
    if (scope := active.scope) is not None and scope.journal is not None:
        scope.made[id(value)] = value
    return value
