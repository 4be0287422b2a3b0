"""The identity of the tuples, containers and objects that a branch or a loop builds anew.

Such a copy stands for one of several objects, and `is` would tell it from all of them. So would `==`, `in` and a dict,
for a class that has no `__eq__`. An item that a rolled loop has taken from a list knows its position there, which gives
a traced answer. For any other copy the site runs as plain Python.
"""

from collections import deque
from collections.abc import Iterable, Iterator, MappingView, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgrad.trace.array import Array, lift
from jitgrad.trace.assumptions import Site, give_up
from jitgrad.trace.journal import made
from jitgrad.trace.scope import active, current

_REASON = "a loop or branch on traced values has chosen this object, so its identity is not known: compare an index"
_HOLDERS: Any = tuple, list, set, frozenset, dict, deque, MappingView


class Copy(NamedTuple):
    value: Any  # kept alive, so that no other object takes its id
    site: Site
    items: Sequence[Any] = ()
    position: Any = None  # among the items, if it is a copy of one


def _goes_by_identity(x: Any) -> bool:
    return type(x).__eq__ is object.__eq__


def note_copies(values: Iterable[Any], site: Site) -> None:
    trace = current().trace
    for x in values:
        trace.copies[id(x)] = Copy(x, site)
        trace.copies_objects |= _goes_by_identity(x)


def note_item(value: Any, items: Sequence[Any], position: Any) -> None:
    """Notes which item a copy is of, unless that may be a copy itself."""
    copies = current().trace.copies
    if id(value) in copies and copies.keys().isdisjoint(map(id, items)):
        copies[id(value)] = copies[id(value)]._replace(items=items, position=position)


def are_same(a: Any, b: Any) -> Any:
    """`a is b`, which may be traced."""
    copies = active.scope.trace.copies if active.scope else {}
    if a is b or type(a) is not type(b) or not (id(a) in copies or id(b) in copies):
        return a is b
    numbers: dict[int, int] = {}

    def number(x: Any) -> Any:
        if (copy := copies.get(id(x))) is None:
            return numbers.setdefault(id(x), len(numbers))
        if copy.position is None:
            give_up(copy.site, _REASON)
        return Array(lift(np.array(list(map(number, copy.items)))))[copy.position]

    return Array(lift(number(a) == number(b)), weak=True)


def require_original(x: Any) -> None:
    if active.scope and (copy := active.scope.trace.copies.get(id(x))):
        give_up(copy.site, _REASON)


def has_copied_objects() -> bool:
    return bool(active.scope and active.scope.trace.copies_objects)


def require_originals(*values: Any) -> None:
    """Precedes code with no hooks that may compare or hash the values, or their items."""
    if not has_copied_objects():
        return
    pending, seen = list(values), set[int]()
    for x in pending:
        if _goes_by_identity(x):
            require_original(x)
        if isinstance(x, _HOLDERS) and id(x) not in seen:
            seen.add(id(x))
            pending += [*x, *x.values()] if isinstance(x, dict) else x


def keyed(container: Any) -> Any:
    """A new set or dict, whose keys have been hashed with no hooks."""
    if has_copied_objects():
        require_originals(*container)
    return made(container)


def originals(items: Iterator[Any]) -> Iterator[Any]:
    """The items, for code with no hooks that compares each as it comes."""
    for x in items:
        require_originals(x)
        yield x
