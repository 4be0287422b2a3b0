"""Guards for code that has no hooks: all that it could read from what it is given.

That is a library's code, jitgrad's own, and functions with no source. A walk goes through containers, arrays and
attributes, and from a function to whatever its code names.
"""

import collections
import contextlib
import dis
import enum
import functools
import gc
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, MappingView
from typing import Any, TypeVar

import numpy as np

from jitgrad.errors import package_of
from jitgrad.follow.outside import ATOMS, Outside
from jitgrad.follow.twins import is_followed_class, is_library, is_users
from jitgrad.graph.node import Node
from jitgrad.trace.guards import VALUES
from jitgrad.trace.holder import Holder
from jitgrad.trace.inputs import flatten
from jitgrad.trace.journal import MISSING, Attribute, Cell, Global, Place
from jitgrad.trace.nests import CATEGORIES, SPARSE, is_record
from jitgrad.trace.scope import Scope, Trace

Answer = TypeVar("Answer")

CONTAINERS = (list, dict, set, collections.deque)


class Depth(enum.IntEnum):
    """What the code may look at. Each includes those before it."""

    NESTS = 0  # containers, and the objects of libraries. It lifts arrays, and follows the user's code
    DATA = 1  # the values in arrays
    NAMED = 2  # the user's functions, and the attributes that their code names
    ALL = 3  # every attribute of the user's objects


_REFLECTION = frozenset({"getattr", "hasattr", "vars", "dir", "__dict__", "asdict", "astuple", "attrgetter", "globals"})
_FOLLOWED = frozenset({"forward", "update", "__init__", "__new__"})  # jitgrad never calls these as they are
# The attributes that matter, of objects whose others are caches or copies.
_PARTS = {
    **{"NDFrame": ["_mgr", "_name"], "BaseBlockManager": ["blocks", "axes"], "Block": ["values"], "Index": ["_name"]},
    **{"MPContext": ["_prec_rounding"], "Logger": [], "Dispatcher": ["py_func"]},
}
_HOLDING = (types.MappingProxyType, types.CellType, MappingView)


def by_class(function: Callable[[Any], Answer]) -> Callable[[Any], Answer]:
    return functools.lru_cache(maxsize=256)(function)


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> tuple[frozenset[str], ...]:
    """The globals that some code names, its attributes, its imports, and the attributes that it assigns.

    The first two are kept apart since a script often rebinds `loss` while its function reads `x.loss`.
    """
    steps = [x for x in dis.get_instructions(code) if x.opcode in dis.hasname]
    inner = [names_in(x) for x in code.co_consts if type(x) is types.CodeType]
    variables = frozenset(
        x.argval for x in steps if x.opname.endswith(("_GLOBAL", "_NAME")) and "IMPORT" not in x.opname
    )
    others = frozenset(x.argval for x in steps if not x.opname.endswith("_GLOBAL"))
    matched = (y for x in code.co_consts if type(x) is tuple for y in x if type(y) is str)
    imported = frozenset(x.argval for x in steps if x.opname.startswith("IMPORT"))
    stored = frozenset(x.argval for x in steps if x.opname == "STORE_ATTR")
    return tuple(own.union(*more) for own, *more in zip((variables, others.union(matched), imported, stored), *inner))


@by_class
def _our_names(kind: type) -> frozenset[str]:
    """Those in the methods that a class inherits from jitgrad."""
    methods = (
        getattr(x, "fget", x) for base in kind.__mro__ if not is_followed_class(base) for x in vars(base).values()
    )
    return frozenset().union(*(names_in(x.__code__)[1] for x in methods if type(x) is types.FunctionType))


@by_class
def is_generator(kind: type) -> bool:
    """Whether a class is of a source of random numbers."""
    modules = ("numpy.random", "_random", "scipy.stats._qmc")
    return any(
        x.__module__.startswith(modules) or (package_of(x), x.__name__) == ("torch", "Generator") for x in kind.__mro__
    )


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _own(value: Any) -> Any:
    """Its `__dict__`, which a `__getattr__` must not be asked for."""
    kind: Any = type(value)
    try:
        return kind.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


@by_class
def _settings(kind: type) -> list[str]:
    """The public data that one of jitgrad's classes has, or inherits from another."""
    bases = (x for x in kind.__mro__ if package_of(x) == "jitgrad")
    return [k for base in bases for k, x in vars(base).items() if k[0] != "_" and not hasattr(type(x), "__get__")]


def _slots(kind: type) -> list[str]:
    classes = [x for x in kind.__mro__ if "__slots__" in vars(x)]
    return [name for x in classes for name, y in vars(x).items() if type(y) is types.MemberDescriptorType]


class Walk:
    """One walk. What it finds outside is guarded, and is passed over by the trace's later walks."""

    def __init__(self, outside: Outside, roots: Iterable[Any], depth: Depth) -> None:
        self.callables: list[Any] = []  # those of libraries that the user's code can reach
        self.generators: list[Any] = []
        self.iterators: list[Any] = []  # the outside ones
        self.names: set[str] = set()  # of the attributes in the user's code
        self.has_code = False  # whether it has come to any of that
        self._outside, self._seen = outside, dict[int, tuple[int, Any]]()
        self._done: dict[int, int] = outside.notes.setdefault(Walk, {})
        self._stored: set[str] = set()  # the attributes that it assigns
        self._objects: list[Any] = []  # those whose attributes count if they are named
        self._pending = [(x, depth, True) for x in roots]
        known, done = 0, 0
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            earlier, known = known, len(self.names) + len(self._stored)
            start, done = done if known == earlier else 0, len(self._objects)  # new code may name more
            for owner in self._objects[start:done]:
                self._named(owner)

    def _add(self, values: Iterable[Any], depth: Depth, is_exposed: bool = True) -> None:
        """A library keeps its own objects consistent, so a change that it makes to one is not to be undone."""
        self._pending += [(x, depth, is_exposed) for x in values if type(x) not in ATOMS]

    def _read(self, place: Place, depth: Depth, is_exposed: bool = True) -> None:
        is_outside = self._outside.has(place.owner)
        self._add([self._outside.read(place, is_exposed) if is_outside else place.get()], depth, is_exposed)

    def _visit(self, value: Any, depth: Depth, is_exposed: bool) -> None:
        kind, outside = type(value), self._outside
        if (
            kind in ATOMS
            or value is MISSING
            or issubclass(kind, (*VALUES, Scope, Trace, Node))  # the last three lead only to the trace itself
            or self._seen.get(id(value), (-1,))[0] >= depth
        ):
            return
        self._seen[id(value)] = depth, value
        if issubclass(kind, np.ndarray):
            if depth >= Depth.DATA or kind is not np.ndarray:
                outside.elements(value)
            self._add(value.ravel() if value.dtype.kind == "O" else (), depth, is_exposed)
        elif issubclass(kind, CONTAINERS) and CATEGORIES[kind] is not SPARSE:  # DOK is a dict only in name
            outside.contents(value, is_exposed and depth >= Depth.NAMED)
            self._add(value.values() if isinstance(value, dict) else (), depth, is_exposed)
            self._add(value, depth, is_exposed)
            if kind is collections.defaultdict:
                self._add([outside.reach(value.default_factory)], depth)
        elif issubclass(kind, tuple | frozenset):
            self._add(value, depth, is_exposed)
        if kind is types.FunctionType:
            self._function(value, depth)
        elif kind is types.MethodType:
            self._add([value.__func__, value.__self__], min(depth, Depth.NAMED), is_exposed)
        elif kind is slice:
            self._add([value.start, value.stop, value.step], depth)
        elif issubclass(kind, functools.partial):
            self._add([value.func, value.args, value.keywords], depth)
        elif issubclass(kind, type | types.ModuleType):
            self._namespace(value, depth)
        elif is_generator(kind):
            self.generators.append(value)
        elif issubclass(kind, Holder) or any(package_of(x) == "jitgrad" for x in kind.__mro__):
            self._ours(value, depth)
        elif is_followed_class(kind) or is_record(value):
            self._users(value, depth)
        elif kind not in (np.ndarray, tuple, frozenset, *CONTAINERS):
            self._foreign(value, depth)

    def _function(self, function: types.FunctionType, depth: Depth) -> None:
        outside, cells = self._outside, function.__closure__ or ()
        if not is_users(function):
            self.callables.append(function)
            home = str(function.__globals__.get("__name__"))
            is_ours = package_of(function) == "jitgrad" or home.startswith("jitgrad")
            values = [Cell(x).get() for x in cells]
            self._add(
                map(outside.reach, values) if outside.has(function) else values,
                Depth.NESTS if is_ours else depth,
                False,
            )
        elif depth >= Depth.NAMED:
            outside.function(function)
            self.code(function.__code__, function.__globals__)
            for cell in cells:
                self._read(Cell(cell), Depth.NAMED)
            self._add([function.__defaults__, function.__kwdefaults__], Depth.NAMED)
            self._objects.append(function)

    def code(self, code: types.CodeType, space: dict[str, Any]) -> None:
        (variables, others, imported, stored), reach = names_in(code), self._outside.reach
        self.names |= others | (variables & _REFLECTION)
        self._stored |= stored
        self.has_code = True
        builtins = reach(getattr(space.get("__builtins__"), "__dict__", space.get("__builtins__") or {}))
        for name in sorted({*variables, *space} if "globals" in variables else variables):
            self._read(Global(reach(space), name), Depth.NAMED)
            if name not in space:
                self._read(Global(builtins, name), Depth.NAMED)
        for name in imported:  # perhaps relatively
            self._add(map(sys.modules.get, (name, f"{space.get('__package__')}.{name}")), Depth.NAMED)

    def _namespace(self, value: Any, depth: Depth) -> None:
        if isinstance(value, type) and not is_followed_class(value):
            self.callables.append(value)
            for name in _settings(value):
                self._read(Attribute(value, name), Depth.NESTS)
        elif depth >= Depth.NAMED:
            self._objects.append(value)

    def _users(self, value: Any, depth: Depth) -> None:
        kind = type(value)
        if hasattr(kind, "__array__") or (hasattr(kind, "__getitem__") and hasattr(kind, "__len__")):
            # NumPy may convert it.
            depth = Depth.ALL if depth < Depth.NAMED and not isinstance(value, CONTAINERS) else depth
        is_opened = depth < Depth.NAMED and is_record(value) and not flatten(value)[1].is_leaf()
        if depth is Depth.ALL or is_opened:
            self._attributes(value, depth)
        if depth >= Depth.NAMED:
            self._objects.append(value)
            if any(
                x is not object and not is_followed_class(x) and "__getitem__" in vars(x) for x in type(value).__mro__
            ):
                self._attributes(value, depth)  # a library's code reads them, as in a UserDict

    def _attributes(self, value: Any, depth: Depth, is_exposed: bool = True, are_fixed: bool = False) -> None:
        """All that an object holds. Unless they `are_fixed`, a new one is a change."""
        own = _own(value)
        if type(own) is dict and type(value).__dictoffset__ and not are_fixed:
            self._outside.names(value)
        for name in [*own, *_slots(type(value))]:
            if name not in ("_cache", "__dict__", "__weakref__") or is_exposed:
                self._read(Attribute(value, name), depth, is_exposed)

    def _named(self, owner: Any) -> None:
        """The attributes that the user's code names, and the special methods that syntax calls."""
        own, is_class = _own(owner), isinstance(owner, type)
        kind = owner if is_class else type(owner)
        if isinstance(owner, types.ModuleType | types.FunctionType):
            is_foreign = isinstance(owner, types.ModuleType) and is_library(own)
            for name in sorted(self.names.intersection(own)):
                if is_foreign and type(own[name]) is types.FunctionType:  # which holds nothing of the user's
                    self.callables.append(self._outside.read(Attribute(owner, name)))
                else:
                    self._read(Attribute(owner, name), Depth.NAMED, not is_foreign)
            return
        classes = [x for x in kind.__mro__ if is_followed_class(x)]
        defined = {name for base in classes for name in vars(base)}
        is_open = not self.names.isdisjoint(_REFLECTION) or "__getattr__" in defined
        names = {x for x in defined if x in self.names or (_is_special(x) and (is_class or x not in _FOLLOWED))}
        names -= {"__dict__", "__weakref__", "__doc__", "__module__", "__annotations__", "__dataclass_fields__"}
        for base in classes:
            for name in sorted(
                {x for x in vars(base) if is_open and not _is_special(x)} | names.intersection(vars(base))
            ):
                self._read(Attribute(base, name), Depth.NAMED)
        if is_class:
            return
        if kind.__dictoffset__:
            self._outside.names(owner)
            for name in sorted(self._stored):
                self._read(Attribute(owner, name), Depth.NAMED)
        if is_open and not isinstance(owner, Holder):
            self._attributes(owner, Depth.NAMED)
        for name in sorted(self.names.intersection((*own, *(defined if kind.__dictoffset__ else _slots(kind))))):
            self._read(Attribute(owner, name), Depth.NAMED)

    def _ours(self, value: Any, depth: Depth) -> None:
        """A Module, an optimizer or the like, whose private attributes do not change what is traced."""
        kind, own = type(value), _own(value)
        if depth >= Depth.NAMED and is_followed_class(kind) and self.has_code:
            self._objects.append(value)
        if self._outside.has(value):
            if id(value) in self._done and not self.has_code:
                return
            self._done[id(value)] = depth
        names = {x for x in own if not x.startswith("_")}
        if is_followed_class(kind):
            names &= _our_names(kind)
            for base in filter(is_followed_class, kind.__mro__):
                for name in sorted(_our_names(kind).union(["__call__"]).intersection(vars(base)) - {"__dict__"}):
                    self._read(Attribute(base, name), Depth.NESTS if name in _FOLLOWED else Depth.NAMED)
            self._objects.append(value)
        if isinstance(value, Holder):
            names.update(value._guarded())
            self._outside.names(value)
        for name in [*filter(names.__contains__, list(own)), *(x for x in _settings(kind) if own and x not in own)]:
            if name == "revision" and not isinstance(value, Holder):
                self._outside.late.append(self._outside.read(Attribute(value, name)))
            elif name == "_forward_hooks" and self._outside.has(value):  # which are followed when they are called
                self._outside.read(Attribute(value, name))
            else:
                is_followed = "_recipe" in own or name in _FOLLOWED
                self._read(Attribute(value, name), Depth.NESTS if is_followed else Depth.NAMED)

    def _foreign(self, value: Any, depth: Depth) -> None:
        """An object of a library's, all of whose data may matter."""
        kind, outside = type(value), self._outside
        is_outside, depth = outside.has(value), max(depth, Depth.NAMED)
        parts = [_PARTS[x.__name__] for x in kind.__mro__ if x.__name__ in _PARTS]
        if callable(value) or kind.__name__ == "Logger":
            self.callables.append(value)
        if issubclass(kind, Iterator):
            self.iterators += [value] if is_outside else []
        elif parts:
            found = {name: getattr(value, name) for name in parts[0] if hasattr(value, name)}
            self._add([outside.field(value, k, x) if is_outside else x for k, x in found.items()], depth, False)
        elif package_of(kind) == "torch" and hasattr(value, "__dlpack__"):
            self._tensor(value, is_outside)
        elif "__wrapped__" in _own(value):
            self._add([outside.reach(value.__wrapped__) if is_outside else value.__wrapped__], depth)
        elif (kind.__dictoffset__ or kind.__name__ == "_local" or _slots(kind)) and not issubclass(
            kind, staticmethod | classmethod | np.ufunc
        ):
            self._attributes(value, depth, is_exposed=False, are_fixed=True)
        elif is_outside and _has_buffer(value):
            expected = bytes(value)
            outside.test(value, None, lambda: bytes(value) == expected)
        elif issubclass(kind, weakref.ref):
            self._add([outside.reach(value()) if is_outside else value()], depth)
        elif kind is types.BuiltinMethodType:
            self._add([] if isinstance(value.__self__, types.ModuleType) else [value.__self__], depth)
        elif not issubclass(kind, np.ufunc | types.CodeType | types.FrameType):
            held = [x for x in gc.get_referents(value) if not isinstance(x, type)]
            self._add(map(outside.reach, held) if is_outside else held, depth, issubclass(kind, _HOLDING))

    def _tensor(self, tensor: Any, is_outside: bool) -> None:
        def state() -> tuple[Any, ...]:
            return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.is_cpu or tensor._version

        if is_outside:
            expected = state()
            self._outside.test(tensor, None, lambda: state() == expected)
        with contextlib.suppress(BufferError, RuntimeError, TypeError):  # it may be on a device, or of bfloat16
            array = np.from_dlpack(tensor.detach())
            self._add([self._outside.reach(array)] if is_outside else [], Depth.DATA)


def _has_buffer(value: Any) -> bool:
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return True
