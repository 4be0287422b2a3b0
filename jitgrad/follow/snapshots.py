"""A Python value as a structure and its leaves, so that two of them can be merged leaf by leaf."""

import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jitgrad.follow import reads
from jitgrad.follow.identity import note_copies
from jitgrad.follow.shadows import base_of, present
from jitgrad.follow.twins import is_followed_class
from jitgrad.graph import build
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.padding import is_ragged_node
from jitgrad.graph.symbolic import Symbolic, hint
from jitgrad.trace.array import Array, lift
from jitgrad.trace.assumptions import Site, give_up
from jitgrad.trace.functions.numbers import LARGEST
from jitgrad.trace.inputs import DTYPES
from jitgrad.trace.journal import Contents, Place
from jitgrad.trace.mutation import fresh, memory_of
from jitgrad.trace.operand import is_weak
from jitgrad.trace.scope import ENDED, Scope, active, current

_IMMUTABLE = (bool, int, float, complex, str, bytes, range, np.generic)
_WRAPPING = "bBhHILQ"  # dtypes that a Python int would too soon overflow
_KINDS = "buifc"  # each can hold the Python numbers of those before it


class Type(NamedTuple):
    """That of a traced array."""

    shape: tuple[int, ...]
    dtype: np.dtype
    weak: bool

    def joined(self, other: "Type | None") -> "Type | None":
        """A type for both. A Python number takes the dtype of what it is merged with, if that can hold it."""
        if other is None or self.shape != other.shape:
            return None
        low, high = sorted((self, other), key=lambda x: (_KINDS.index(x.dtype.kind), not x.weak))
        if low.dtype != high.dtype and not low.weak:
            return None
        if low.weak and (high.dtype.char in _WRAPPING or (low.dtype.kind == "b") != (high.dtype.kind == "b")):
            return None
        return Type(self.shape, high.dtype, self.weak and other.weak)

    def filler(self) -> Node:
        """A value that nothing reads."""
        return build.constant(np.nan if self.dtype.kind == "f" else 0, self.dtype, self.shape)


def note_widened(node: Node, leaves: Iterable["Leaf"], site: Site) -> None:
    """Notes a float that stands for these values, if Python has an int for one of them."""
    kind = node.dtype.kind
    if kind in "fc" and any(x.type and (x.type.dtype.kind != kind or _widening(x.node)) for x in leaves):
        current().trace.widened[node] = site


def _widening(node: Node | None) -> Site:
    widened = current().trace.widened
    nodes = ancestors([node], lambda x: x in widened or x.primitive.elementwise) if widened and node else ()
    return next((widened[x] for x in nodes if x in widened), None)


def require_one_type(x: Any) -> None:
    """Precedes a test that would tell an int from a float."""
    if type(x) is Array and not x.shape and x.scope.open and active.scope and (site := _widening(x.node)):
        give_up(site, "this may be an int or a float, as a loop or branch on traced values goes: make both floats")


class Leaf(NamedTuple):
    value: Any
    node: Node | None = None  # an array's, when the snapshot was taken
    type: Type | None = None  # None for what a graph cannot hold
    owner: Any = None  # the traced or plain memory of an array that can change in place
    is_inner: bool = False  # whether it is an array of the scope, which ends with that
    is_own: bool = False  # whether its memory was made in the scope

    def matches(self, other: "Leaf") -> bool:
        """Whether it is the same value, with no need of a graph."""
        a, b = self.value, other.value
        if self.is_inner or other.is_inner:
            return False
        return a is b or (type(a) is type(b) is not Symbolic and isinstance(a, _IMMUTABLE) and repr(a) == repr(b))

    def joined(self, other: "Leaf") -> Type | None:
        return self.type and self.type.joined(other.type)

    def node_as(self, kind: Type) -> Node:
        return lift(self.value, kind.dtype) if self.node is None else build.cast(self.node, kind.dtype)

    def like(self, node: Node, kind: Type) -> Any:
        return node if type(self.value) is Node else fresh(node, kind.weak)


def _leaf(value: Any, scope: Scope) -> Leaf:
    kind = type(value)
    if scope.trace.ragged and kind in (Node, Array) and is_ragged_node(node := value if kind is Node else value.node):
        return Leaf(value, is_inner=node.number >= scope.start)
    if kind is Node:  # all of a memory
        return Leaf(value, value, Type(value.shape, value.dtype, False))
    if kind is np.ndarray and value.dtype in DTYPES:
        base, shadow = base_of(value), scope.trace.shadows.get(id(base_of(value)))
        if shadow and not (shadow.whole.scope.open or shadow.whole.scope is scope):
            return Leaf(value)
        owner, is_own = shadow.memory if shadow else base, id(base) in scope.made
        node = lift(present(value))
        return Leaf(value, node, Type(node.shape, node.dtype, False), owner, is_own and shadow is not None, is_own)
    if kind is Array and (value.scope.open or value.scope is scope):
        node = lift(value) if value.scope is ENDED else value.node
        memory = memory_of(value) if value.shape or value.aliases else None
        is_own = memory is not None and memory.born >= scope.start and not value.shared and memory.variable is None
        return Leaf(value, node, Type(node.shape, node.dtype, value.weak), memory, value.scope is scope, is_own)
    if value.__class__ in (bool, int, float, complex) or isinstance(value, np.generic):
        dtype = np.asarray(hint(value)).dtype
        is_held = dtype in DTYPES and (value.__class__ is not int or abs(value) < LARGEST)
        return Leaf(value, None, Type((), dtype, is_weak(value)) if is_held else None)
    return Leaf(value)


def _is_record(value: Any, scope: Scope | None) -> bool:
    """Whether an object that the trace has made is no more than its attributes."""
    kind = type(value)
    if kind is not types.SimpleNamespace and not (is_followed_class(kind) and kind.__new__ is object.__new__):
        return False
    while scope and id(value) not in scope.made:
        scope = scope.parent
    return scope is not None and not any("__slots__" in vars(x) and x.__slots__ for x in kind.__mro__[:-1])  # type: ignore[attr-defined]


class Snapshot:
    """A value as it is at the end of a scope."""

    def __init__(self, value: Any, scope: Scope, place: Place | None = None) -> None:
        self.value, self._scope = value, scope
        self.leaves: list[Leaf] = []
        self.containers: list[Any] = []  # those that can change, in the order that `rebuilt` makes them
        self._is_copy = isinstance(place, Contents)
        self.structure = self._opened(value, ())
        if self._is_copy and isinstance(place and place.owner, set):  # whose members cannot be traced
            self.leaves = [Leaf(x.value) for x in self.leaves]

    def _opened(self, value: Any, above: tuple[int, ...]) -> Any:
        kind = type(value)
        if id(value) in above:
            parts = None
        elif kind in (list, tuple) or (isinstance(value, tuple) and hasattr(kind, "_make")):
            keys, parts = None, value
        elif kind is dict or _is_record(value, self._scope):
            items = value if kind is dict else vars(value)
            keys, parts = tuple(items), items.values()
        else:
            parts = None
        if parts is None or (self._is_copy and above and kind is not tuple and id(value) not in self._scope.made):
            self.leaves.append(_leaf(value, self._scope))
            return None
        reads.items(value)
        children = [self._opened(part, (*above, id(value))) for part in parts]
        if not isinstance(value, tuple) and (above or not self._is_copy):
            self.containers.append(value)
        return kind, keys, children

    def rebuilt(self, leaves: Iterable[Any], site: Site = None) -> tuple[Any, list[Any]]:
        """A value of the same structure, and its containers. With a `site`, they are copies of what that has chosen."""
        parts: list[Any] = []
        value = _rebuilt(self.structure, iter(leaves), parts)
        note_copies(parts if site else (), site)
        containers = [x for x in parts if not isinstance(x, tuple)]
        return value, containers[:-1] if self._is_copy else containers


def _rebuilt(structure: Any, leaves: Iterator[Any], containers: list[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    parts = [_rebuilt(child, leaves, containers) for child in children]
    if issubclass(kind, tuple):
        containers.append(tuple.__new__(kind, parts))
    elif kind in (list, dict):
        containers.append(parts if kind is list else dict(zip(keys, parts)))
    else:
        containers.append(kind.__new__(kind))
        vars(containers[-1]).update(zip(keys, parts))
    return containers[-1]
