"""Guards: what a trace read from outside its arguments, so that a change is never answered with an old result.

After tracing, a walk from the function finds all that its code can name: globals, closure cells, attributes and the
items of containers. Each becomes a guard. NumPy may also have computed on a plain array unseen, so the contents of
arrays are guarded too: small ones whole, and large ones by a sample.
"""

import collections
import contextlib
import ctypes
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from jitgrad.trace.array import Operand

WHOLE_ARRAY_BYTES = 64 << 10
SAMPLES, SAMPLE_BYTES = 64, 64
WHOLE_CONTAINER_ITEMS = 1024

_LIBRARIES = sys.stdlib_module_names | {"numpy", "scipy", "pandas", "numba", "torch", "jax", "cupy", "optree", "tqdm"}
_VALUES = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, range)
_MISSING = object()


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


def _is_library(module: str | None) -> bool:
    return _package(module) in _LIBRARIES and module != "__main__"


def _code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_objects(constant)


def _thinned(keys: Any) -> Any:
    return keys if len(keys) <= WHOLE_CONTAINER_ITEMS else [*keys[:: len(keys) // SAMPLES], keys[-1]]


class Reach:
    """All that code run from some roots can name."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.guards: list[Guard] = []
        self.generators: list[Any] = []  # of random numbers
        self._names = {"__call__", "__getitem__", "__iter__", "__len__", "__getattr__"}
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
            if not isinstance(value, types.ModuleType) or not _is_library(value.__name__):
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
        elif not isinstance(value, types.ModuleType) or not _is_library(value.__name__):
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

    def _function(self, function: types.FunctionType) -> None:
        module = function.__globals__.get("__name__")
        ours = _package(module) == "jitgrad" and not str(module).startswith("jitgrad.mnist")
        foreign = ours or _is_library(module)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                if foreign:
                    self._pending.append(cell.cell_contents)
                else:
                    self._guard("attribute", cell, "cell_contents", cell.cell_contents)
        if _is_library(module):
            return
        for code in _code_objects(function.__code__):
            self._names.update(code.co_names)
            if not foreign:
                self._names.update(text for text in code.co_consts if isinstance(text, str) and text.isidentifier())
                for name in function.__globals__.keys() & code.co_names:
                    self._guard("item", function.__globals__, name, function.__globals__[name])
        if not foreign:
            self._pending += [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
            self._objects.append(function)

    def _attributes(self, owner: Any) -> None:
        kind = owner if isinstance(owner, type) else type(owner)
        if owner is kind and _is_library(kind.__module__):
            return
        own = getattr(owner, "__dict__", {})
        classes = [base for base in kind.__mro__ if not _is_library(base.__module__)]
        named = self._names if "__getattr__" not in dir(kind) else self._names | set(own)
        for name in named & {name for space in (own, *map(vars, classes)) for name in space}:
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
