"""Guards: what a trace read from outside its arguments, so that a change is never answered with an old result.

After tracing, a walk from the function finds all that its code can name: globals, closure cells, attributes and the
items of containers. Each becomes a guard. NumPy may also have computed on a plain array unseen, so the contents of
arrays are guarded too: small ones whole, and large ones by a sample.
"""

import array
import collections
import contextlib
import ctypes
import functools
import gc
import inspect
import itertools
import operator
import os
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from jitgrad.trace.bytecode import mentions, nested
from jitgrad.trace.holder import Holder
from jitgrad.trace.operand import Operand

WHOLE_ARRAY_BYTES = 64 << 10
SAMPLES, SAMPLE_BYTES = 64, 64
WHOLE_CONTAINER_ITEMS = 1024

_STANDARD_FOLDER = os.path.dirname(inspect.__file__)
_LIBRARIES = {"numpy", "scipy", "pandas", "numba", "torch", "jax", "cupy", "optree", "tqdm", "pytest", "_pytest"}
VALUES = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, range)
_MISSING = object()
# The methods that syntax calls without naming them. An array has nearly all.
_OPERATORS = {name for name in dir(np.ndarray) if name.startswith("__")} - set(dir(object))
_PROTOCOLS = {"__call__", "__getattr__", "__enter__", "__exit__", "__next__"}
_DICT_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
# The way from a table to its arrays. Its public attributes would copy them.
_PANDAS_PARTS = {"NDFrame": ["_mgr"], "BaseBlockManager": ["blocks", "axes"], "Block": ["values"]}
_DEFINITIONS = (type, types.ModuleType, types.FunctionType)
_WRAPPERS = (collections.UserDict, collections.UserList, collections.ChainMap)  # their items are in an attribute


class Guard(NamedTuple):
    """A value that a trace read, and where to look for it again."""

    kind: str  # attribute, item, length or bytes
    owner: Any  # for bytes, a 2-d view of the sampled memory
    key: Any
    expected: Any

    def holds(self) -> bool:
        if self.kind == "bytes":
            return self.owner.tobytes() == self.expected.tobytes()
        if self.kind == "length":
            return len(self.owner) == self.expected
        try:
            found = getattr(self.owner, self.key) if self.kind == "attribute" else self.owner[self.key]
        except (AttributeError, LookupError, ValueError):
            return False
        if found is self.expected:
            return True
        return type(found) is type(self.expected) and isinstance(found, VALUES) and repr(found) == repr(self.expected)


def _contents(array: np.ndarray) -> Guard:
    start, end = byte_bounds(array)
    memory: Any = (ctypes.c_char * (end - start)).from_address(start)
    memory.owner = array
    if end - start <= WHOLE_ARRAY_BYTES:
        sample = np.ndarray((1, end - start), np.uint8, memory)
    else:
        step = (end - start - SAMPLE_BYTES) // (SAMPLES - 1)
        sample = np.ndarray((SAMPLES, SAMPLE_BYTES), np.uint8, memory, strides=(step, 1))
    return Guard("bytes", sample, None, sample.copy())


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _is_library(owner: Any) -> bool:
    """Whether a module, function or class is of code that holds none of the user's settings."""
    if isinstance(owner, type):
        space = getattr(sys.modules.get(owner.__module__), "__dict__", {"__name__": owner.__module__})
    else:
        space = owner.__globals__ if isinstance(owner, types.FunctionType) else vars(owner)
    package, file = _package(space.get("__name__")), space.get("__file__") or ""
    if package in sys.stdlib_module_names and package != "__main__":  # the user's own file may go by such a name
        return not file.endswith(".py") or file.startswith(_STANDARD_FOLDER)
    return package in _LIBRARIES


def _is_library_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and _is_library(value)


class _Members:
    """A set, as a mapping from any value to whether it is a member."""

    def __init__(self, members: set[Any]) -> None:
        self._members = members

    def __getitem__(self, value: Any) -> bool:
        return value in self._members


def _thinned(keys: Any) -> Any:
    return keys if len(keys) <= WHOLE_CONTAINER_ITEMS else [*keys[:: len(keys) // SAMPLES], keys[-1]]


def _is_plain_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools")


def _position(iterator: Any, depth: int = 4) -> Iterator[Any]:
    """What changes when an iterator advances: how much is left, or what it holds, such as a generator's locals."""
    yield repr(iterator) if isinstance(iterator, itertools.count) else operator.length_hint(iterator)
    for part in gc.get_referents(iterator):
        yield part
        for inner in _thinned(part) if type(part) is tuple else [part]:  # `zip` and `map` hold a tuple of iterators
            if depth and _is_plain_iterator(inner):
                yield from _position(inner, depth - 1)


def _stored(own: Any, inherited: dict[str, Any], name: str) -> Any:
    """`inspect.getattr_static`, which is slower, given the attributes of the owner and its classes."""
    found = inherited.get(name, _MISSING)
    return own[name] if name in own and not hasattr(type(found), "__set__") else found


def _is_record(owner: Any) -> bool:
    return hasattr(type(owner), "__dataclass_fields__") or type(owner).__name__ in ("SimpleNamespace", "Namespace")


class Reach:
    """All that code run from some roots can name."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.guards: list[Guard] = []
        self.generators: list[Any] = []  # of random numbers
        self.cell_names: dict[int, str] = {}  # by the id of each closure cell
        self._names = set(_PROTOCOLS)  # of the attributes that the user's code reads
        self._our_names = {"trainable"}  # and that jitgrad's code may read, of its own classes
        self._texts: set[str] = set()  # the strings that it can reach, any of which `getattr` may be given
        self._prefixes: set[str] = set()  # the constants of functions that call `getattr`, as in f"layer{i}"
        self._reflecting: set[int] = set()  # the ids of functions that read attributes without naming them
        self._calls_getattr = False
        self._loaded: set[tuple[str, str]] = set()  # these two as in `Mentions`
        self._used: set[tuple[str, str]] = set()
        self._positions: list[tuple[Any, list[Any]]] = []
        self._seen: dict[int, Any] = {}
        self._read: set[tuple[int, Any]] = set()
        self._objects: list[Any] = []
        self._defined: set[tuple[int, str]] = set()  # the methods that have been followed
        self._kinds: dict[type, tuple[list[type], set[str], dict[str, Any]]] = {}
        self._pending = list(roots)
        known, done = None, 0
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            # Newly found code may name more attributes of the objects that were found before.
            earlier, known = known, self._knowledge()
            for owner in self._objects[done if known == earlier else 0 :]:
                self._attributes(owner)
            done = len(self._objects)

    def _knowledge(self) -> tuple[int, ...]:
        """It changes whenever the walk learns something that could name an attribute."""
        texts = self._texts if self._calls_getattr else ()
        return self._calls_getattr, *map(len, (self._names, self._our_names, self._prefixes, self._reflecting, texts))

    def advanced(self) -> bool:
        """Whether an iterator has moved on since the walk."""
        return not all(
            old is new or (isinstance(old, int | str) and type(old) is type(new) and old == new)
            for iterator, position in self._positions
            for old, new in itertools.zip_longest(position, _position(iterator), fillvalue=_MISSING)
        )

    def _is_used(self, guard: Guard) -> bool | None:
        """Whether the code reads a guard's name other than to add to it; None if the code does not read it by name."""
        if isinstance(guard.owner, types.CellType):
            name = "DEREF", self.cell_names[id(guard.owner)]
        else:
            name = "ATTR" if guard.kind == "attribute" else "GLOBAL", guard.key
        return name in self._used if name in self._loaded else None

    def reaches(self, value: Any) -> bool:
        """Whether the walk came to this object."""
        return id(value) in self._seen

    def names(self, attribute: str) -> bool:
        """Whether the user's code mentions an attribute of this name."""
        return attribute in self._names

    def is_attributes(self, items: Any) -> bool:
        """Whether a guarded dict is that of an object, and no container that the code names."""
        return not self.reaches(items)

    def label(self, guard: Guard) -> str:
        """What the code calls a guard's value, or the container or array that the guard is of."""
        if guard.kind in ("attribute", "item") and self._is_used(guard) is not None:
            return self.cell_names.get(id(guard.owner), guard.key)
        whole = guard.owner.base.owner if guard.kind == "bytes" else guard.owner
        holder = next((x for x in self.guards if x.expected is whole and x.owner is not whole), None)
        name = self.cell_names.get(id(holder.owner), holder.key) if holder else type(whole).__name__
        return f"{name}[{guard.key!r}]" if guard.kind == "item" else str(guard.key or name)

    def without_logs(self, guards: list[Guard]) -> list[Guard]:
        """Leaves out the numbers and containers that the code has only added to, which would spoil earlier traces."""
        changed = [x for x in self.guards if x.kind != "bytes" and not x.holds()]
        numbers = {
            (id(x.owner), x.key) for x in changed if type(x.expected) in (int, float) and self._is_used(x) is False
        }
        logs = {id(x.owner) for x in changed if isinstance(x.owner, list | dict | collections.deque)}
        holders = [x for x in self.guards if id(x.expected) in logs]
        logs = {id(x.expected) for x in holders} - {id(x.expected) for x in holders if self._is_used(x) is not False}
        return [x for x in guards if id(x.owner) not in logs and (id(x.owner), x.key) not in numbers]

    def _guard(self, kind: str, owner: Any, key: Any, value: Any) -> None:
        if (id(owner), key) not in self._read:
            self._read.add((id(owner), key))
            self._pending.append(value)
            if not _is_library_module(value):
                self.guards.append(Guard(kind, owner, key, value))

    def _visit(self, value: Any) -> None:
        if isinstance(value, str):
            self._texts.add(value)
        if (isinstance(value, (*VALUES, Operand)) and not hasattr(value, "trainable")) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, np.ndarray):
            if value.dtype == object:
                for place in _thinned(range(value.size)):
                    key = np.unravel_index(place, value.shape)
                    self._guard("item", value, key, value[key])
            elif value.size and not value.dtype.hasobject:
                self.guards.append(_contents(value))
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.MethodType):
            self._pending += [value.__func__, value.__self__]
        elif isinstance(value, types.BuiltinMethodType):
            self._pending.append(value.__self__)
        elif isinstance(value, functools.partial):
            self._pending += [value.func, value.args, value.keywords]
        elif isinstance(value, _DICT_VIEWS):
            self._pending += gc.get_referents(value)
        elif isinstance(value, weakref.ref):
            self._pending.append(value())
        elif _is_plain_iterator(value):
            self._positions.append((value, list(_position(value))))
        elif _package(type(value).__module__) in ("numpy", "random") and hasattr(value, "shuffle"):
            self.generators.append(value)
        elif _package(type(value).__module__) == "pandas":
            for name in (name for base in type(value).__mro__ for name in _PANDAS_PARTS.get(base.__name__, ())):
                if hasattr(value, name):
                    self._guard("attribute", value, name, getattr(value, name))
        elif _package(type(value).__module__) == "torch" and hasattr(value, "__dlpack__"):
            with contextlib.suppress(BufferError, RuntimeError, TypeError):  # it may be on a device, or of bfloat16
                self._pending.append(np.from_dlpack(value.detach()))
        elif not _is_library_module(value):
            self._items(value)
            if type(value).__module__ != "builtins" or isinstance(value, type | types.ModuleType):
                self._objects.append(value)

    def _items(self, value: Any) -> None:
        if isinstance(value, tuple):
            self._pending += _thinned(value)
        elif isinstance(value, list | dict | collections.deque | array.array):
            self.guards.append(Guard("length", value, None, len(value)))
            for key in _thinned(list(value) if isinstance(value, dict) else range(len(value))):
                self._guard("item", value, key, value[key])
        elif isinstance(value, set):
            self.guards.append(Guard("length", value, None, len(value)))
            self.guards += [Guard("item", _Members(value), member, True) for member in _thinned(list(value))]

    def _function(self, function: types.FunctionType) -> None:
        module = function.__globals__.get("__name__")
        ours = _package(module) == "jitgrad" and not str(module).startswith("jitgrad.mnist")
        foreign = ours or _is_library(function)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self.cell_names[id(cell)] = name
            with contextlib.suppress(ValueError):  # an empty cell
                if foreign:
                    self._pending.append(cell.cell_contents)
                else:
                    self._guard("attribute", cell, "cell_contents", cell.cell_contents)
        if ours:
            self._our_names.update(name for code in nested(function.__code__) for name in code.co_names)
        elif not foreign:
            self._code(function)
            self._pending += [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
            self._objects.append(function)

    def _code(self, function: types.FunctionType) -> None:
        found, space = mentions(function.__code__), function.__globals__
        self._names |= found.attributes
        self._loaded |= found.loaded
        self._used |= found.used
        self._prefixes |= found.prefixes
        self._calls_getattr |= found.calls_getattr
        if found.reflects:
            self._reflecting.add(id(function))
        for name in found.globals:
            if name in space:
                self._guard("item", space, name, space[name])
        for name in found.imports:  # which may be relative
            self._pending += map(sys.modules.get, (name, f"{space.get('__package__')}.{name}".rstrip(".")))

    def _named(self, owner: Any, kind: type, own: Any, classes: list[type]) -> set[str]:
        """The attributes that code may read, by name or by reflection. `classes` are those not of a library."""
        ours = [_package(base.__module__) == "jitgrad" for base in classes]
        present = self._kinds[kind][1].union(own)
        named = present & self._names
        if any(ours):
            named |= present & self._our_names
        if not all(ours):
            named |= present & _OPERATORS
        if owner is kind:
            named |= present & {"__init__", "__post_init__"}
        if isinstance(owner, _WRAPPERS) or "__getattr__" in self._kinds[kind][2]:
            named.update(own)
        if isinstance(owner, Holder) or not (any(ours) or isinstance(owner, _DEFINITIONS)):
            named |= self._unnamed(owner, own, classes)
            if type(own) is dict and hasattr(owner, "__dict__") and (id(own), None) not in self._read:
                self._read.add((id(own), None))  # a new attribute may hide a method, or turn a `hasattr`
                if classes or _is_record(owner):
                    self.guards.append(Guard("length", own, None, len(own)))
        return named

    def _attributes(self, owner: Any) -> None:
        kind = owner if isinstance(owner, type) else type(owner)
        if owner is kind and _is_library(kind):
            return
        own = getattr(owner, "__dict__", {})
        if kind not in self._kinds:  # its classes that are not of a library, their names, and all that it inherits
            classes = [base for base in kind.__mro__ if not _is_library(base)]
            inherited = {name: x for base in reversed(kind.__mro__) for name, x in vars(base).items()}
            self._kinds[kind] = classes, {name for base in classes for name in vars(base)}, inherited
        classes, _, inherited = self._kinds[kind]
        unnamed = set(owner._guarded()) if isinstance(owner, Holder) else set()
        for name in self._named(owner, kind, own, classes) | unnamed:
            if (id(owner), name) in self._read or name in ("__dict__", "__weakref__", "__doc__"):
                continue
            found = _stored({} if owner is kind else own, inherited, name)
            if isinstance(found, types.MemberDescriptorType) and owner is not kind:
                found = getattr(owner, name, _MISSING)
            if found is _MISSING or (hasattr(type(found), "__get__") and (owner is kind or name not in own)):
                self._methods(classes, name)
                self._read.add((id(owner), name))
            elif name.startswith("_") and _package(kind.__module__) == "jitgrad" and name not in unnamed:
                self._read.add((id(owner), name))
            else:
                self._guard("attribute", owner, name, found)

    def _unnamed(self, owner: Any, own: Any, classes: list[type]) -> set[str]:
        """The attributes that code may read by reflection. To take all of every object would retrace at each step."""
        methods = (x.fget if isinstance(x, property) else x for base in classes for x in vars(base).values())
        if self._reflecting and (_is_record(owner) or not self._reflecting.isdisjoint(map(id, methods))):
            return {*own, *getattr(type(owner), "__dataclass_fields__", ())}
        prefixes = tuple(self._prefixes)
        return {name for name in own if self._calls_getattr and (name in self._texts or name.startswith(prefixes))}

    def _methods(self, classes: list[type], name: str) -> None:
        """Every definition counts, since `super()` reaches the hidden ones."""
        for base in classes:
            if name not in vars(base) or (id(base), name) in self._defined:
                continue
            self._defined.add((id(base), name))
            method = vars(base)[name]
            method = method.__func__ if isinstance(method, staticmethod) else method
            if isinstance(method, types.FunctionType) and _package(base.__module__) != "jitgrad":
                self._guard("attribute", base, name, method)
            self._pending += [method, *(getattr(method, part, None) for part in ("__func__", "fget", "func"))]
