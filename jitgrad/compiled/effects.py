"""What a function changes outside itself, made again after each call that succeeds.

The traced arrays among the values that it stores or prints become further results of its program.
"""

import collections
import contextlib
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgrad.compiled.arguments import Arguments, Path, part
from jitgrad.compiled.writes import Writes
from jitgrad.errors import TraceError, error
from jitgrad.follow import output
from jitgrad.follow.lists import Maybe
from jitgrad.follow.made import reachable
from jitgrad.follow.outside import Outside
from jitgrad.follow.shadows import present
from jitgrad.follow.text import Deferred, Text
from jitgrad.follow.twins import is_followed_class
from jitgrad.graph.node import Node
from jitgrad.graph.padding import is_ragged_node
from jitgrad.graph.symbolic import Symbolic, pin
from jitgrad.trace.array import Array, lift
from jitgrad.trace.assumptions import value_of
from jitgrad.trace.guards import VALUES
from jitgrad.trace.inputs import flatten
from jitgrad.trace.journal import MISSING, Contents, Place, is_unchanged
from jitgrad.trace.nests import CATEGORIES, SPARSE
from jitgrad.trace.operand import is_weak
from jitgrad.trace.rows import source_of_row
from jitgrad.trace.scope import ENDED

# Makes a value from a program's results. The dict has the objects that this call has made so far, by the ids of theirs.
Maker = Callable[[Sequence[Any], dict[int, Any]], Any]

_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType, np.ufunc)
_SEQUENCES = (list, set, collections.deque)


def require_no_traced(value: Any, outside: Outside, verb: str) -> None:
    """An object that cannot be made again is handed over as it is, so a traced array in it would never get a value."""
    for x in reachable(value, outside):
        if type(x) is Symbolic:
            raise error(TraceError, f"the function {verb} a {type(value).__name__} that holds a size")
        if isinstance(x, Array) and x.scope is not ENDED:
            message = f"the function {verb} a {type(value).__name__} that holds a traced array"
            raise error(
                TraceError, f"{message}: keep arrays in a dict, list, tuple or dataclass\n  made at {x.node.line}"
            )


class _Makers:
    """Turns values into their makers, and collects the nodes that those need."""

    def __init__(self, outside: Outside) -> None:
        self.paths: dict[int, Path] = {}  # of the arguments that are to be given as the caller's own objects
        self.used: dict[int, Path] = {}
        self.nodes: dict[Node, int] = {}
        self.handed: list[Any] = []  # the objects that cannot be made again, and that one call alone may be given
        self._outside, self._known = outside, dict[int, tuple[Any, Maker | None]]()

    def of(self, value: Any) -> Maker:
        if (key := id(value)) in self.paths:
            self.used[key] = self.paths[key]
            return lambda results, made: made[key]
        if type(value) is Text:
            value = value.call
        if type(value) is Symbolic:
            return self._array(Array(lift(value), weak=is_weak(value)))
        value = value if self._outside.has(value) else present(value)
        if isinstance(value, VALUES) or value is MISSING or (self._outside.has(value) and not isinstance(value, Array)):
            return lambda results, made: value
        if id(value) not in self._known:
            self._known[id(value)] = value, None
            self._known[id(value)] = value, self._new(value)
        return self._known[id(value)][1] or self._as_it_is(value)  # it holds itself

    def _as_it_is(self, value: Any) -> Maker:
        require_no_traced(value, self._outside, "stores")
        if not isinstance(value, _CODE) and type(value).__hash__ in (None, object.__hash__):
            self.handed.append(value)
        return lambda results, made: value

    def _array(self, x: Array) -> Maker:
        node, index = source_of_row(x._read())
        if is_ragged_node(node):
            pin(node.size)
        is_taken, number = node in self.nodes, self.nodes.setdefault(node, len(self.nodes))
        if index is not None:
            get: Maker = lambda results, made: results[number][index]  # noqa: E731
            return (lambda results, made: get(results, made).item()) if x.weak else get
        if x.weak:
            return lambda results, made: results[number].item()
        if not x.shape:
            return lambda results, made: results[number]
        if is_taken:  # two arrays may have one node, but must not share memory
            return _once(x, lambda results, made: results[number].copy())
        return lambda results, made: results[number]

    def _new(self, value: Any) -> Maker:
        kind: Any = type(value)
        if isinstance(value, Array) and value.scope is not ENDED:
            return self._array(value)
        if CATEGORIES[kind] is SPARSE:
            leaves, structure = flatten(value)
            stored = self.of(leaves[0])
            return _once(value, lambda results, made: structure.unflatten([stored(results, made)]))
        if kind is Deferred:
            function, args = value.function, self.of(value.args)
            return lambda results, made: function(*args(results, made))
        if kind is np.ndarray and not value.dtype.hasobject:
            kept = value.copy("K")
            return _once(value, lambda results, made: kept.copy("K"))
        if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            parts = list(map(self.of, value))
            return lambda results, made: tuple.__new__(kind, [part(results, made) for part in parts])
        if kind in _SEQUENCES:
            items, options = self.of(tuple(value)), (value.maxlen,) if kind is collections.deque else ()
            return _once(value, lambda results, made: kind(items(results, made), *options))
        if kind in (dict, collections.OrderedDict, collections.defaultdict):
            items = self.of(tuple(value.items()))
            options = (value.default_factory,) if hasattr(value, "default_factory") else ()
            return _once(value, lambda results, made: kind(*options, items(results, made)))
        if kind is types.SimpleNamespace or (is_followed_class(kind) and kind.__new__ is object.__new__):
            return self._record(value)
        return self._as_it_is(value)

    def _record(self, value: Any) -> Maker:
        own, slots = state if type(state := object.__getstate__(value)) is tuple else (state, None)
        kind: Any = type(value)
        fields = self.of(tuple({**(own or {}), **(slots or {})}.items()))

        def make(results: Sequence[Any], made: dict[int, Any]) -> Any:
            record = kind.__new__(kind)
            for name, field in fields(results, made):
                object.__setattr__(record, name, field)
            return record

        return _once(value, make)

    def now(self, maker: Maker) -> Any:
        """What it makes for the call that is being traced."""
        return maker([value_of(x, may_vary=True).copy()[()] for x in self.nodes], {})  # type: ignore[union-attr]

    def step(self, entry: Any) -> Maker:
        """That of an entry of the log, which makes a call."""
        if type(entry) is Maybe:
            is_there, steps = self.of(entry.is_there), list(map(self.step, entry.item))
            return lambda results, made: is_there(results, made) and [step(results, made) for step in steps]
        function, parts = entry[0], list(map(self.of, entry[1:]))
        if all(isinstance(x, VALUES) for x in entry[1:]) and {Text, Symbolic}.isdisjoint(map(type, entry)):
            args = entry[1:]
            return lambda results, made: function(*args)
        if len(parts) == 1:
            (part,) = parts
            return lambda results, made: function(part(results, made))
        return lambda results, made: function(*[part(results, made) for part in parts])


def _once(value: Any, make: Maker) -> Maker:
    """Two places that got one object get one object again."""
    key = id(value)
    return lambda results, made: made[key] if key in made else made.setdefault(key, make(results, made))


def changed(outside: Outside) -> list[tuple[Place, Any, Any]]:
    """The places to store to, each with its old value and its new."""
    found = [(key, place, old, place.get()) for key, (place, old) in outside.stores.items()]
    return [
        (place, old, new)
        for key, place, old, new in sorted(found, key=lambda x: isinstance(x[1], Contents))
        if not (is_unchanged(place, old, new) and (outside.was_read(key) or new is MISSING))
    ]


class Effects:
    """The log and the stores of a trace that is about to end."""

    def __init__(self, outside: Outside, writes: Writes, arguments: Arguments) -> None:
        makers = _Makers(outside)
        self.writes, self._written = writes, list(map(makers.of, writes.values))
        makers.paths, self._arguments = arguments.paths, makers.used
        entries = [*outside.logs[0], *arguments.changes(), *((place.set, new) for place, _, new in changed(outside))]
        self._steps = list(map(makers.step, entries))
        self.nodes, self.handed = list(makers.nodes), makers.handed
        self.is_spent, self._has_writes = False, bool(writes)

    def __bool__(self) -> bool:
        return bool(self._steps or self.writes)

    def apply(self, results: Sequence[Any], call: Any, leaves: Sequence[Any], arguments: Sequence[Any]) -> None:
        """`call` is `(args, kwargs)`. Its `leaves` and the program's `arguments` are needed only for writes."""
        self.is_spent = True
        made = {key: part(call, path) for key, path in self._arguments.items()} if self._arguments else {}
        if self._has_writes:
            self.writes.store(leaves, arguments, [make(results, made) for make in self._written])
        for step in self._steps:
            step(results, made)


def show_output(outside: Outside) -> None:
    """Prints what a trace has logged before an exception, which may be what explains it."""
    for entry in outside.logs[0]:
        if type(entry) is tuple and output.is_emitted(entry):
            makers = _Makers(outside)
            with contextlib.suppress(Exception):  # a value may be the very thing that fails
                makers.now(makers.step(entry))


def give_values(failure: BaseException, outside: Outside) -> None:
    """Puts values in place of the traced arrays among an exception's arguments and attributes."""
    for name, value in [("args", failure.args), *vars(failure).items()]:
        makers = _Makers(outside)
        with contextlib.suppress(Exception):
            maker = makers.of(value)
            if makers.nodes:
                setattr(failure, name, makers.now(maker))
