"""Guards: what a trace read from outside its arguments, so that a change is never answered with an old result.

After tracing, a walk from the function finds all that its code can name: globals, closure cells, attributes and the
items of containers. Each becomes a guard. NumPy may also have computed on a plain array unseen, so the contents of
arrays are guarded too: small ones whole, and large ones by a sample.
"""

import collections
import contextlib
import ctypes
import dis
import functools
import inspect
import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from jitgrad.trace.operand import Operand

WHOLE_ARRAY_BYTES = 64 << 10
SAMPLES, SAMPLE_BYTES = 64, 64
WHOLE_CONTAINER_ITEMS = 1024

_STANDARD_FOLDER = os.path.dirname(inspect.__file__)
_LIBRARIES = {"numpy", "scipy", "pandas", "numba", "torch", "jax", "cupy", "optree", "tqdm"}
_VALUES = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, range)
_MISSING = object()
# The methods that syntax calls without naming them. An array has nearly all.
_OPERATORS = {name for name in dir(np.ndarray) if name.startswith("__")} - set(dir(object))
_PROTOCOLS = {"__call__", "__getattr__", "__enter__", "__exit__", "__next__"}


class Guard(NamedTuple):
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
        return type(found) is type(self.expected) and isinstance(found, _VALUES) and repr(found) == repr(self.expected)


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


def _code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_objects(constant)


class _Members:
    """A set, as a mapping from any value to whether it is a member."""

    def __init__(self, members: set[Any]) -> None:
        self._members = members

    def __getitem__(self, value: Any) -> bool:
        return value in self._members


def _thinned(keys: Any) -> Any:
    return keys if len(keys) <= WHOLE_CONTAINER_ITEMS else [*keys[:: len(keys) // SAMPLES], keys[-1]]


class Reach:
    """All that code run from some roots can name."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.guards: list[Guard] = []
        self.generators: list[Any] = []  # of random numbers
        self._names = set(_PROTOCOLS)  # of the attributes that the user's code reads
        self._our_names = {"trainable"}  # and that jitgrad's code may read, of its own classes
        self._seen: dict[int, Any] = {}
        self._read: set[tuple[int, Any]] = set()
        self._objects: list[Any] = []
        self._pending = list(roots)
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            for owner in self._objects:  # newly found code may name more of their attributes
                self._attributes(owner)

    def _guard(self, kind: str, owner: Any, key: Any, value: Any) -> None:
        if (id(owner), key) not in self._read:
            self._read.add((id(owner), key))
            self._pending.append(value)
            if not _is_library_module(value):
                self.guards.append(Guard(kind, owner, key, value))

    def _visit(self, value: Any) -> None:
        if (isinstance(value, (*_VALUES, Operand)) and not hasattr(value, "trainable")) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, np.ndarray):
            if value.size and not value.dtype.hasobject:
                self.guards.append(_contents(value))
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.MethodType):
            self._pending += [value.__func__, value.__self__]
        elif isinstance(value, types.BuiltinMethodType):
            self._pending.append(value.__self__)
        elif isinstance(value, functools.partial):
            self._pending += [value.func, value.args, value.keywords]
        elif _package(type(value).__module__) in ("numpy", "random") and hasattr(value, "shuffle"):
            self.generators.append(value)
        elif not _is_library_module(value):
            self._items(value)
            if type(value).__module__ != "builtins" or isinstance(value, type | types.ModuleType):
                self._objects.append(value)

    def _items(self, value: Any) -> None:
        if isinstance(value, tuple):
            self._pending += _thinned(value)
        elif isinstance(value, list | dict | collections.deque):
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
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                if foreign:
                    self._pending.append(cell.cell_contents)
                else:
                    self._guard("attribute", cell, "cell_contents", cell.cell_contents)
        if ours:
            self._our_names.update(name for code in _code_objects(function.__code__) for name in code.co_names)
        elif not foreign:
            for code in _code_objects(function.__code__):
                self._code(code, function.__globals__)
            self._pending += [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
            self._objects.append(function)

    def _code(self, code: types.CodeType, space: dict[str, Any]) -> None:
        """Globals are told from attributes, since a script often rebinds `loss` while its function reads `x.loss`."""
        self._names.update(text for text in code.co_consts if isinstance(text, str) and text.isidentifier())
        for instruction in dis.get_instructions(code):
            op, name = instruction.opname, instruction.argval
            if op in ("LOAD_GLOBAL", "LOAD_NAME") and name in space:
                self._guard("item", space, name, space[name])
            elif op in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
                self._names.add(name)
            elif op == "IMPORT_NAME":
                modules = name, f"{space.get('__package__')}.{name}".rstrip(".")  # the import may be relative
                self._pending += map(sys.modules.get, modules)

    def _attributes(self, owner: Any) -> None:
        kind = owner if isinstance(owner, type) else type(owner)
        if owner is kind and _is_library(kind):
            return
        own = getattr(owner, "__dict__", {})
        classes = [base for base in kind.__mro__ if not _is_library(base)]
        ours = [_package(base.__module__) == "jitgrad" for base in classes]
        present = {name for space in (own, *map(vars, classes)) for name in space}
        named = present & self._names
        named |= present & self._our_names if any(ours) else set()
        named |= set() if all(ours) else present & _OPERATORS
        named |= set(own) if "__getattr__" in dir(kind) else set()
        named |= present & {"__init__", "__post_init__"} if owner is kind else set()
        for name in named:
            if (id(owner), name) in self._read or name in ("__dict__", "__weakref__", "__doc__"):
                continue
            found = inspect.getattr_static(owner, name, _MISSING)
            if isinstance(found, types.MemberDescriptorType) and owner is not kind:
                found = getattr(owner, name, _MISSING)
            if found is _MISSING or (hasattr(type(found), "__get__") and (owner is kind or name not in own)):
                self._read.add((id(owner), name))
                self._methods(classes, name)
            elif name.startswith("_") and _package(kind.__module__) == "jitgrad":
                self._read.add((id(owner), name))
            else:
                self._guard("attribute", owner, name, found)

    def _methods(self, classes: list[type], name: str) -> None:
        """Every definition counts, since `super()` reaches the hidden ones."""
        for base in classes:
            method = vars(base).get(name)
            if isinstance(method, types.FunctionType) and _package(base.__module__) != "jitgrad":
                self._guard("attribute", base, name, method)
            self._pending += [method, *(getattr(method, part, None) for part in ("__func__", "fget", "func"))]
