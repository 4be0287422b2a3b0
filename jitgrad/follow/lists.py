"""Python lists in rolled loops: those that a traced position indexes, and those that the loop appends to."""

from typing import Any, NoReturn

import numpy as np

from jitgrad.follow.links import freeze
from jitgrad.follow.snapshots import Snapshot, Type
from jitgrad.trace.array import Array, lift
from jitgrad.trace.assumptions import Site, give_up
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import active, current

# Stacking copies the items at every call, which is only worth it for many, or for small ones.
_MANY, _SMALL = 64, 64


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

    def at(self, position: Any, site: Site) -> Any:
        """A copy of an item, which cannot be changed."""
        assert self._types is not None
        leaves = [x.value for x in self._rows[0].leaves]
        for i, kind in self._types.items():
            column = [row.leaves[i] for row in self._rows]
            if all(x.node is None for x in column):
                whole = Array(lift(np.array([x.value for x in column], kind.dtype)))
            else:
                whole = np.stack([Array(x.node_as(kind)) for x in column])  # type: ignore[assignment]
            leaves[i] = Array(lift(whole[position]), kind.weak, shared=True)
            for owner in {id(x.owner): x.owner for x in column if x.owner is not None}.values():
                freeze(owner, site)
        value, containers = self._rows[0].rebuilt(leaves)
        for container in containers + [x for row in self._rows for x in row.containers]:
            freeze(container, site)
        return value


class Earlier:
    """Stands, in a list that a rolled loop appends to, for all the items that earlier steps have left."""

    def __init__(self, site: Site) -> None:
        self.site = site

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        give_up(self.site, "a list that a loop on traced values appends to can only be indexed from its end")

    __getattr__ = __array__ = __bool__ = __eq__ = __float__ = __iter__ = __len__ = __repr__ = __hash__ = _refuse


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
