"""The traced arrays that eager code has stored in objects which outlive it. They are replaced by their values."""

import collections
import sys
import types
from collections.abc import Callable
from typing import Any

from jitgrad.follow.twins import is_followed_class
from jitgrad.trace.array import Array
from jitgrad.trace.eager import settled, settled_with_kept
from jitgrad.trace.inputs import flatten
from jitgrad.trace.journal import Attribute, Contents, Item, Place
from jitgrad.trace.mutation import Elements
from jitgrad.trace.nests import CATEGORIES, SPARSE
from jitgrad.trace.operand import implements
from jitgrad.trace.scope import current


def _parts(value: Any, start: int = 0) -> list[Place]:
    if isinstance(value, dict | list):
        return [Item(value, key) for key in (value if isinstance(value, dict) else range(start, len(value)))]
    is_record = type(value) is types.SimpleNamespace or (is_followed_class(type(value)) and not callable(value))
    return [Attribute(value, name) for name in getattr(value, "__dict__", ())] if is_record else []


def _replaced(value: Any, replace: Callable[[Array], Any], seen: set[int], start: int = 0) -> Any:
    """The value with other things for its traced arrays. What can change in place does."""
    if isinstance(value, Array):
        return replace(value) if value.scope is current() else value
    if CATEGORIES[type(value)] is SPARSE and type(value) is not value.__class__:  # a traced sparse matrix
        leaves, structure = flatten(value)
        return value if (values := _replaced(leaves[0], replace, seen)) is leaves[0] else structure.unflatten([values])
    if isinstance(value, tuple):
        items = [_replaced(x, replace, seen) for x in value]
        return value if all(a is b for a, b in zip(items, value)) else tuple.__new__(type(value), items)
    if id(value) not in seen:
        seen.add(id(value))
        if type(value) is collections.deque:
            Contents(value).set(_replaced(tuple(value), replace, seen))
        for place in _parts(value, start):
            _replace_in(place, replace, seen)
    return value


def _replace_in(place: Place, replace: Callable[[Array], Any], seen: set[int], start: int = 0) -> None:
    if isinstance(place, Contents):
        _replaced(place.owner, replace, seen, start)
    elif (new := _replaced(old := place.get(), replace, seen)) is not old:
        place.set(new)


def _outliving(touched: dict[Any, tuple[Place, int]]) -> list[tuple[Place, int]]:
    """Leaves out the objects that only the trace still refers to."""
    counts, probe = collections.Counter(id(place.owner) for place, _ in touched.values()), Place(object())
    alone = sys.getrefcount(probe.owner) - 1
    found = [x for x in touched.values() if not isinstance(x[0], Elements)]
    return [x for x in found if sys.getrefcount(x[0].owner) > alone + counts[id(x[0].owner)]]


@implements(settled_with_kept)
def _settled(result: Any) -> Any:
    places, arrays = _outliving(current().trace.touched), dict[int, Array]()

    def visit(replace: Callable[[Array], Any]) -> None:
        seen: set[int] = set()
        for place, start in places:
            _replace_in(place, replace, seen, start)

    visit(lambda x: arrays.setdefault(id(x), x))
    if not arrays:
        return settled(result)
    result, found = settled((result, tuple(arrays.values())))
    values = dict(zip(arrays, found))
    visit(lambda x: values[id(x)].item() if x.weak else values[id(x)])
    return result
