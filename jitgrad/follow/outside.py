"""What one trace for `jit` has read and changed outside itself.

An object is outside if it was reached from the function, from a static argument or from a guarded read. Each read of
one becomes a guard as it happens, unless the trace has written the value itself. Each write becomes a store, to be made
again after every call.
"""

import ctypes
import functools
import types
from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from jitgrad.errors import Line
from jitgrad.follow.shadows import base_of, present
from jitgrad.follow.twins import is_followed_class
from jitgrad.graph.symbolic import Symbolic
from jitgrad.trace.array import Array
from jitgrad.trace.assumptions import Retrace
from jitgrad.trace.guards import VALUES, Guard, coalesced, layout
from jitgrad.trace.journal import MISSING, Attribute, Cell, Contents, Item, Place, is_unchanged, made, note
from jitgrad.trace.nests import CATEGORIES, SPARSE
from jitgrad.trace.scope import Scope, active, current

ATOMS = frozenset(
    {float, int, bool, str, bytes, type(None), np.float64, np.float32, np.int64, np.bool_, Array, Symbolic}
)

_WHOLE = object()  # in a key, all of a container
_FEWEST_GAPS = 4096  # bytes. A view with fewer between its elements is compared with them
_NAMESPACES = (type, types.ModuleType)  # which are outside unless they were seen to be made


def place_key(place: Place) -> Hashable:
    """The same for an attribute and for the item of `__dict__` that holds it."""
    if isinstance(place, Contents):
        return id(place.owner), _WHOLE
    own = getattr(place.owner, "__dict__", None) if isinstance(place, Attribute) else None
    return (id(own), place.name) if type(own) is dict else place.key


def guard_of(place: Place, value: Any) -> Guard:
    if isinstance(place, Contents):
        return Guard("elements", place.owner, None, value)
    if isinstance(place, Cell):
        return Guard("field", place.owner, "cell_contents", value)
    if isinstance(place, Attribute):
        return Guard("field" if place.slot else "attribute", place.owner, place.name, value)
    return Guard("item", place.owner, place.name, value)


def is_in_construct() -> bool:
    """Whether a branch or a loop on traced values is being traced."""
    return bool(current().trace.constructs)


class Carried(Retrace):
    """Abandons a trace that has read a place which it took to be only added to."""

    def __init__(self, place: Place) -> None:
        super().__init__(self)
        self.place = place


class Outside:
    """`carried` has the keys of the places that the function is known to both read and change."""

    def __init__(self, root: Scope, carried: Collection[Hashable] = ()) -> None:
        self.root, self._carried = root, carried
        self.objects: dict[int, Any] = {}
        self.classes: dict[int, type] = {}  # those that the traced code has defined, which are not outside
        self.cell_names: dict[int, str] = {}  # by the id of each closure cell
        self.stores: dict[Hashable, tuple[Place, Any]] = {}  # each with its earlier value
        self.counters: set[Hashable] = set()  # the stores that an augmented assignment has made
        # The calls to repeat, each a function and then its arguments. A side of a branch has a log of its own on top.
        self.logs: list[list[Any]] = [[]]
        self.unrepeatable: list[tuple[str, Line, bool]] = []  # what a program cannot do, and whether that is an error
        self.late: list[Any] = []  # the containers that jitgrad itself changes while it traces
        self.notes: dict[Hashable, Any] = {}  # what other modules keep for the length of the trace
        self._guards: dict[Hashable, Guard] = {}
        self._updated: dict[int, dict[Hashable, Place]] = {}  # by owner, the places that only the log changes
        self._exposed: dict[Hashable, tuple[Place, Any]] = {}  # to code with no hooks
        self._written: set[int] = set()  # the owners of the stores
        self._read_whole: set[int] = set()
        self._inputs: set[Hashable] = set()

    def has(self, value: Any) -> bool:
        if isinstance(value, np.ndarray):
            return id(base_of(value)) in self.objects
        return id(value) in self.objects or (isinstance(value, _NAMESPACES) and id(value) not in self.classes)

    def reach(self, value: Any) -> Any:
        """Notes that a value is outside, as is whatever it holds for good."""
        kind = type(value)
        if issubclass(kind, np.void | np.flatiter):  # which look at an array's memory
            self.reach(value.base)
        if kind in ATOMS or id(value) in self.objects or value is MISSING or issubclass(kind, VALUES):
            return value
        self.objects[id(value)] = value
        if kind is types.FunctionType:
            self.objects.update({id(x): x for x in value.__closure__ or ()})
            self.cell_names.update(zip(map(id, value.__closure__ or ()), value.__code__.co_freevars))
        elif issubclass(kind, np.ndarray):
            self.objects[id(base_of(value))] = base_of(value)
            self.add(Guard("layout", value, None, layout(value)))
        elif kind is types.MethodType:
            self.reach(value.__func__)
        elif issubclass(kind, functools.partial):
            self.reach((value.func, value.args, value.keywords))
        elif issubclass(kind, tuple | frozenset):
            self._reach_all(value)
        if kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
            self.reach(value.__self__)
        elif is_followed_class(kind) or kind.__module__.startswith("jitgrad.nn"):
            self.field(value, "__class__", kind)
        return value

    def _reach_all(self, values: Any) -> None:
        if not ATOMS.issuperset(map(type, values)):
            for value in values:
                self.reach(value)

    def add(self, guard: Guard) -> None:
        self._guards.setdefault((guard.kind, id(guard.owner), guard.key), guard)

    def field(self, owner: Any, name: str, value: Any) -> Any:
        """Guards an attribute that no `__dict__` holds."""
        self.add(Guard("field", owner, name, value))
        return self.reach(value)

    def test(self, owner: Any, name: Hashable, holds: Callable[[], bool]) -> None:
        """Guards by Python code that runs on every call."""
        self.add(Guard("test", owner, name, holds))

    def read(self, place: Place, is_exposed: bool = False) -> Any:
        """The value of a place of an outside object. Code with no hooks may change one that `is_exposed`."""
        value, key = place.get(), place_key(place)
        if id(place.owner) in self.classes:
            return value
        if self._updated and key in self._updated.get(key[0], ()):  # type: ignore[index]
            raise Carried(place)
        if key not in self.stores and (id(place.owner), _WHOLE) not in self.stores:
            if key not in self._guards:
                self._guards[key] = guard_of(place, self.reach(value))
            if is_exposed:
                self._exposed.setdefault(key, (place, value))
        return value

    def forget(self, place: Place) -> None:
        self._guards.pop(place_key(place), None)

    def function(self, function: types.FunctionType) -> None:
        """Precedes a call of a function of the user's."""
        if id(function) in self.objects and ("field", id(function), "__code__") not in self._guards:
            self.field(function, "__code__", function.__code__)
            if function.__defaults__:
                self.field(function, "__defaults__", function.__defaults__)
            if function.__kwdefaults__:
                self.contents(self.field(function, "__kwdefaults__", function.__kwdefaults__))

    def _settle(self, container: Any) -> None:
        for place in self._updated.get(id(container), {}).values():
            raise Carried(place)

    def _original(self, container: Any) -> Any:
        entry = self.root.journal.get(Contents(container).key)
        return container if entry is None else entry[1]

    def length(self, container: Any) -> None:
        if id(container) in self.objects and (id(container), _WHOLE) not in self.stores:
            if (id(container), _WHOLE) in self._updated.get(id(container), ()):
                raise Carried(Contents(container))
            if id(container) in self._written and isinstance(container, dict):  # which depends on the keys
                self.contents(container)
            else:
                self.add(Guard("length", container, None, len(self._original(container))))

    def contents(self, container: Any, is_exposed: bool = False) -> None:
        """Guards all that a list, dict, set or deque holds, if it is outside."""
        whole = id(container), _WHOLE
        if id(container) not in self.objects or whole in self.stores or CATEGORIES[type(container)] is SPARSE:
            return
        self._settle(container)
        if is_exposed and whole not in self._exposed:
            self._exposed[whole] = Contents(container), Contents(container).get()
        if id(container) in self._read_whole:
            return
        self._read_whole.add(id(container))
        original = self._original(container)
        if isinstance(container, dict) or id(container) not in self._written:
            self.add(Guard("elements", container, None, tuple(original)))
            self._reach_all(original)
        else:
            self.add(Guard("length", container, None, len(original)))
        if isinstance(container, dict) or id(container) in self._written:
            for key in list(original) if isinstance(container, dict) else range(len(original)):
                self.read(Item(container, key))

    def names(self, owner: Any) -> None:
        """Guards which attributes an object has, and their order."""
        own = vars(owner)
        if id(owner) in self.objects:
            added = {name for name in own if self.stores.get((id(own), name), (0, 0))[1] is MISSING}
            self.add(Guard("elements", own, owner.__class__.__name__, tuple(x for x in own if x not in added)))

    def elements(self, array: np.ndarray) -> None:
        """Guards the values of a plain array, if its memory is outside."""
        base = base_of(array)
        if id(base) not in self.objects or not array.size or (id(base), _WHOLE) in self._guards:
            return
        if present(array) is not array:  # the program reads it
            return
        start, end = byte_bounds(array)
        if array.dtype.hasobject:  # a copy keeps the objects alive, so that no other takes an address
            copy = self.notes.setdefault((id(base), start, *layout(array)), array.copy())
            if array.dtype.kind == "T":
                return self.test(base, (start, *layout(array)), lambda: array.tolist() == copy.tolist())
            self._reach_all(copy.ravel() if array.dtype.kind == "O" else ())
        if array.dtype.hasobject or end - start > 2 * array.nbytes + _FEWEST_GAPS:
            return self.selection(array, ..., (start, *layout(array)))
        key = (id(base), _WHOLE) if (start, end) == byte_bounds(base) else (id(base), start, end)
        if key not in self._guards:
            self._guards[key] = Guard("bytes", base, start, ctypes.string_at(start, end - start))

    def selection(self, array: np.ndarray, key: Any, name: Hashable = None) -> None:
        """Guards some scattered elements, at the cost of picking them."""
        kept = np.array(array[key])
        expected = kept.tobytes()
        self.test(base_of(array), name or id(kept), lambda: kept is not None and array[key].tobytes() == expected)

    def is_unread(self, place: Place) -> bool:
        """Whether the trace can change a place through the log alone, with no regard to what it holds."""
        key, owner = place_key(place), id(place.owner)
        if not self.has(place.owner) or key in self._carried or key in self.stores or key in self._guards:
            return False
        if isinstance(place, Contents):
            return not (owner in self._written or owner in self._read_whole or ("length", owner, None) in self._guards)
        return key[0] not in self._read_whole and (owner, _WHOLE) not in self.stores  # type: ignore[index]

    def update(self, place: Place, *call: Any) -> None:
        """Logs a call that changes an unread place."""
        key: Any = place_key(place)
        self._updated.setdefault(key[0], {})[key] = place
        self.repeat(*call)

    def repeat(self, function: Callable[..., Any], *args: Any) -> None:
        """Has a function called after every run."""
        self.append((function, *args))

    def append(self, entry: Any) -> None:
        """To a rolled loop the log is one more list that grows."""
        note(Contents(self.logs[-1]))
        self.logs[-1].append(entry)

    def changing(self, place: Place) -> None:
        """Precedes a write. After a branch or a loop, the place may still have the value that it had."""
        key = place_key(place)
        if not self.has(place.owner) or key in self.stores or (id(place.owner), _WHOLE) in self.stores:
            return
        if isinstance(place, Contents):
            self.contents(place.owner)
            self.stores[key] = place, Contents(self._original(place.owner)).get()
            return
        if key in self._updated.get(key[0], ()):  # type: ignore[index]
            raise Carried(place)
        if is_in_construct() or key[0] in self._read_whole:  # type: ignore[index]
            self.read(place)
        self.stores[key] = place, place.get()
        self._written.add(key[0])  # type: ignore[index]

    def carry(self, place: Place, value: Any) -> None:
        """Starts a place with a value that stands for whatever it holds at each call."""
        self.root.journal.setdefault(place.key, (place, place.get()))
        place.set(value)
        self.stores[place_key(place)] = place, place.get()
        self._inputs.add(place_key(place))
        self._written.add(place_key(place)[0])  # type: ignore[index]
        self.reach(place.owner)

    def was_read(self, key: Hashable) -> bool:
        return key in self._guards or key in self._inputs or key[1] is _WHOLE  # type: ignore[index]

    def close(self) -> None:
        """Takes the changes that code with no hooks has made as stores too."""
        for key, (place, old) in self._exposed.items():
            is_seen = key in self.stores or (isinstance(place, Contents) and id(place.owner) in self._written)
            if not is_seen and not is_unchanged(place, old, place.get()):
                self.stores[key] = self.root.journal[place.key] = place, old
        while self.late:
            self.contents(self.late.pop())

    def guards(self) -> list[Guard]:
        found = self._guards.values()
        return [x for x in found if x.kind != "bytes"] + coalesced(x for x in found if x.kind == "bytes")


def outside() -> Outside | None:
    """That of the trace in progress, if it is for `jit`."""
    scope = active.scope
    return scope.trace.outside if scope else None


def defined(kind: type) -> type:
    """Notes a class that the traced code has just defined. Each attempt at a trace has its own."""
    if found := outside():
        found.classes[id(kind)] = made(kind)
    return kind


def is_log(items: list[Any]) -> bool:
    return bool((found := outside()) and items is found.logs[-1])
