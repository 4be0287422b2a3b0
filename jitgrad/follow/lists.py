"""Python lists in rolled loops: those that a traced position reads or writes, and those that a loop appends to."""

import itertools
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jitgrad.follow.constructs import GROWING
from jitgrad.follow.identity import note_item
from jitgrad.follow.links import freeze
from jitgrad.follow.snapshots import Leaf, Snapshot, Type, note_widened
from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.trace.array import Array, lift
from jitgrad.trace.assumptions import Site, give_up
from jitgrad.trace.journal import Contents, made
from jitgrad.trace.mutation import memory_of
from jitgrad.trace.operand import Operand
from jitgrad.trace.rows import rows
from jitgrad.trace.scope import Scope, active, current

# Stacking copies the items at every call, which is only worth it for many, or for small ones.
_MANY, _SMALL = 64, 64


def _stacked(column: list[Leaf], kind: Type) -> Node:
    pieces = [
        lift(np.array([x.value for x in run], kind.dtype) if is_plain else [Array(x.node_as(kind)) for x in run])
        for is_plain, run in itertools.groupby(column, lambda x: x.node is None)
    ]
    return build.concatenate(pieces, 0) if pieces[1:] else pieces[0]


class Columns:
    """A list of items that are alike, as one array for each of their leaves."""

    def __init__(self, items: Any) -> None:
        self._rows = [Snapshot(x, current()) for x in items]
        self._types: dict[int, Type] | None = self._common_types() if self._rows else None

    def _common_types(self) -> dict[int, Type] | None:
        first, types = self._rows[0], {}
        if any(row.structure != first.structure for row in self._rows):
            return None
        for i, column in enumerate(zip(*(row.leaves for row in self._rows))):
            kind = column[0].type
            if kind is None and all(x.value is column[0].value for x in column):
                continue
            for other in {x.type for x in column}:
                kind = kind and kind.joined(other)
            if kind is None or (len(column) < _MANY and np.prod(kind.shape) > _SMALL):
                return None
            types[i] = kind
        return types

    def __bool__(self) -> bool:
        return self._types is not None

    @property
    def kind(self) -> Type | None:
        """That of every item, if each is one number or array."""
        return self._types.get(0) if self._types and self._rows[0].structure is None else None

    def at(self, position: Any, site: Site) -> Any:
        """A copy of an item, which cannot be changed."""
        assert self._types is not None
        leaves = [x.value for x in self._rows[0].leaves]
        for i, kind in self._types.items():
            column = [row.leaves[i] for row in self._rows]
            leaves[i] = Array(lift(Array(_stacked(column, kind))[position]), kind.weak, shared=True)
            note_widened(leaves[i].node, column, site)
            for owner in {id(x.owner): x.owner for x in column if x.owner is not None}.values():
                freeze(owner, site)
        value, containers = self._rows[0].rebuilt(leaves, site)
        note_item(value, [row.value for row in self._rows], position)
        for container in containers + [x for row in self._rows for x in row.containers]:
            freeze(container, site)
        return value


class Earlier:
    """Stands, in a list that a rolled loop appends to, for all the items that earlier steps have left."""

    def __init__(self, site: Site) -> None:
        self.site = site

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        give_up(self.site, GROWING)

    __getattr__ = __array__ = __bool__ = __eq__ = __float__ = __iter__ = __len__ = __repr__ = __hash__ = _refuse


class Maybe(NamedTuple):
    """An item that only one side of a branch has appended, in a rolled loop."""

    is_there: Any
    item: Any


class Buffer:
    """A list of numbers, or of arrays that are alike, that a rolled loop writes by a traced position.

    Until the loop ends an array stands for it, and the list itself is not used.
    """

    def __init__(self, items: list[Any], kind: Type, loop: Scope) -> None:
        self.items, self.site, self._kind = items, loop.site, kind
        self._leaves = leaves = [Snapshot(x, loop).leaves[0] for x in items]
        self._whole = Array(_stacked(leaves, kind))
        self._whole.scope, memory_of(self._whole).born = loop.parent or loop, (loop.parent or loop).start
        for leaf in leaves:
            self._keep(leaf)

    def _keep(self, leaf: Leaf) -> None:
        """The list has a copy of an array, where in Python it has the array."""
        if leaf.owner is not None:
            freeze(leaf.owner, self.site)

    def _refuse(self) -> NoReturn:
        give_up(self.site, "a list that a loop on traced values writes to must keep one type of item")

    def length(self) -> int:
        return len(self.items)

    def item(self, key: Any) -> Any:
        if type(key) is slice:
            return made([self.item(i) for i in range(len(self.items))[key]])
        note_widened(node := lift(self._whole[key]), self._leaves, self.site)
        return Array(node, self._kind.weak, shared=True)

    def store(self, key: Any, value: Any) -> None:
        snapshot = Snapshot(value, current())
        if type(key) is slice or snapshot.structure or self._kind.joined(snapshot.leaves[0].type) != self._kind:
            self._refuse()
        self._keep(snapshot.leaves[0])
        self._whole[key] = value

    def finish(self) -> None:
        Contents(self.items).write(rows(lift(self._whole), self._kind.weak))


def store(items: list[Any], key: Any, value: Any) -> bool:
    """`items[key] = value` in a rolled loop. Returns False if a plain store is right."""
    scope = active.scope
    if scope is None or not scope.trace.constructs:
        return False
    if id(items) not in scope.trace.growing and isinstance(key, Operand) and not key.shape:
        place, older = Contents(items), list[Any]()
        for construct in reversed(scope.trace.constructs):
            if not place.is_older_than(construct.scope):
                break
            older += [construct] if hasattr(construct, "buffers") else []
        columns = Columns([*items, value])
        if older and columns.kind and place.key not in older[-1].scope.journal:
            scope.trace.growing[id(items)] = older[-1].buffers[id(items)] = Buffer(items, columns.kind, older[-1].scope)
    if is_buffer := isinstance(found := scope.trace.growing.get(id(items)), Buffer):
        found.store(key, value)
    return is_buffer


def item(items: Any, key: Any) -> Any:
    """`items[key]` in a rolled loop, or NotImplemented if plain indexing is right."""
    scope = active.scope
    if scope is None or not scope.trace.rolled:
        return NotImplemented
    if growth := scope.trace.growing.get(id(items)):
        return growth.item(key)
    if not isinstance(key, Operand) or key.shape or key.dtype.kind not in "iu":
        return NotImplemented
    if type(items) is range:
        return Array(lift(Array(lift(np.array(items)))[key]), weak=True)
    site = scope.site if scope.site is not None else scope.trace.rolled[-1]
    return columns.at(key, site) if (columns := Columns(items)) else NotImplemented
