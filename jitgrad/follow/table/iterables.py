"""The builtins that run through an iterable."""

import collections
import functools
import gc
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

import numpy as np

from jitgrad.errors import user_line
from jitgrad.follow import reads
from jitgrad.follow.access import iterated, store_item
from jitgrad.follow.calls import applied, callee, follows, holds_traced, special, used
from jitgrad.follow.operators import BINARY, truth
from jitgrad.follow.table.numbers import weak
from jitgrad.follow.twins import is_followed_class
from jitgrad.trace import ragged
from jitgrad.trace.array import Array, lift
from jitgrad.trace.assumptions import assume, can_retrace, give_up, is_plain
from jitgrad.trace.functions.numbers import total
from jitgrad.trace.journal import made
from jitgrad.trace.operand import dispatch, is_weak, python_type
from jitgrad.trace.rows import rows
from jitgrad.trace.scope import active, current

_MOST_PAIRED = 8  # more items than this are stacked, and then take one operation
_NUMBERS = (bool, int, float, np.bool_, np.integer, np.floating)


def _is_traced_array(x: Any) -> bool:
    return type(x) is Array and x.ndim > 0 and x.shape[0] > 0


def _items(iterable: Any) -> list[Any]:
    x = used(iterable, deeply=False)
    if type(x) is Array and x.ndim == 1 and not current().trace.eager:
        return rows(lift(x))
    return list(x if type(x) is np.ndarray else iterated(x))


def _are_scalars(items: list[Any]) -> bool:
    return all(not x.shape if type(x) is Array else isinstance(x, _NUMBERS) for x in items)


def _stacked(items: list[Any]) -> Array:
    """Python's numbers widen nothing."""
    kinds = {(kind, None) if (kind := python_type(x)) else (None, x.dtype) for x in items}
    return dispatch(np.array, (items, np.result_type(*(kind() if kind else dtype for kind, dtype in kinds))), {})


def _like(result: Array, items: list[Any]) -> Any:
    return weak(result) if all(map(is_weak, items)) else result


def _place_of_extreme(original: Any, x: Array) -> Any:
    """No comparison with NaN holds, so Python keeps one that comes first, and passes over any other."""
    find = np.argmax if original is max else np.argmin
    if x.dtype.kind != "f":
        return find(x)
    return np.where(np.isnan(x[0]), 0, find(np.where(np.isnan(x), -np.inf if original is max else np.inf, x)))


def _of_two(original: Any, a: Any, b: Any) -> Any:
    if type(a) is not Array and type(b) is not Array:
        return original(a, b)
    if np.result_type(a, b).kind != "f":
        return _like((np.maximum if original is max else np.minimum)(a, b), [a, b])
    return _like(np.where(b > a if original is max else b < a, b, a), [a, b])


@follows(max, min)
def _extreme(original: Any, *args: Any, key: Any = None, **options: Any) -> Any:
    if active.scope is None or not args or (options and len(args) > 1):
        return NotImplemented
    if len(args) == 1 and key is None and _is_traced_array(x := used(args[0], deeply=False)) and x.ndim == 1:
        return x[_place_of_extreme(original, x)]
    items = list(args) if len(args) > 1 else _items(args[0])
    keys = used(items if key is None else list(map(callee(key), items)))
    if not holds_traced(keys) or not _are_scalars(keys):
        return items[original(range(len(keys)), key=_ordering(keys))] if items else original((), **options)
    if key is None and len(items) <= _MOST_PAIRED:
        return functools.reduce(functools.partial(_of_two, original), keys)
    place = _place_of_extreme(original, _stacked(keys))
    return _like(_stacked(items)[place], items) if _are_scalars(items) else items[operator.index(place)]


class _Ordered:
    """Compares an object of the user's with its methods followed."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __lt__(self, other: "_Ordered") -> bool:
        return bool(BINARY["lt"](self.value, other.value))

    def __gt__(self, other: "_Ordered") -> bool:
        return bool(BINARY["gt"](self.value, other.value))


def _ordering(keys: list[Any]) -> Callable[[int], Any]:
    return (list(map(_Ordered, keys)) if any(map(is_followed_class, set(map(type, keys)))) else keys).__getitem__


@follows(sorted)
def _sorted(original: Any, iterable: Any, /, *, key: Any = None, reverse: bool = False) -> Any:
    items = _items(iterable)
    keys = used(items if key is None else list(map(callee(key), items)))
    if holds_traced(keys) and _are_scalars(keys + items) and can_retrace() and not is_plain(site := user_line()):
        x = _stacked(keys)
        assume(lift(np.isnan(x).any()), site)  # where Python puts NaN depends on the steps of its sort
        order = len(x) - 1 - np.argsort(x[::-1])[::-1] if reverse else np.argsort(x)
        return made(rows(lift(_stacked(items)[order]), all(map(is_weak, items))))
    return made([items[i] for i in sorted(range(len(items)), key=_ordering(keys), reverse=reverse)])


@follows(list.sort)
def _sort(original: Any, items: list[Any], /, **options: Any) -> None:
    store_item(items, slice(None), _sorted(sorted, items, **options))


@follows(sum)
def _sum(original: Any, iterable: Any, /, start: Any = 0) -> Any:
    if _is_traced_array(x := used(iterable, deeply=False)):
        return BINARY["add"](start, x.sum(0, None if x.dtype.kind == "b" else x.dtype))
    items = _items(x)
    if any(map(is_followed_class, {type(start), *map(type, items)})):
        return functools.reduce(BINARY["add"], items, start)
    return applied(total if holds_traced(items) and not isinstance(start, list | tuple) else sum, (items, start), {})


@follows(math.fsum)
def _float_sum(original: Any, iterable: Any, /) -> Any:
    """The parts of each term that are multiples of one large unit add up exactly, and so nearly do the rests."""
    items = _items(iterable)
    if not holds_traced(items):
        return original(items)
    x = rest = dispatch(np.array, (used(items), np.float64), {})
    parts = []
    for _ in range(2):
        unit = np.exp2(np.ceil(np.log2(abs(rest).max() * len(x) + 1e-290)) - 51)
        whole = np.rint(rest / unit) * unit
        rest = rest - whole
        parts.append(whole.sum())
    exact = parts[0] + parts[1] + rest.sum()
    return weak(np.where(np.isfinite(exact), exact, x.sum()))


@follows(math.prod)
def _product(original: Any, iterable: Any, /, *, start: Any = 1) -> Any:
    items = _items(iterable)
    is_long = len(items) > _MOST_PAIRED and holds_traced(items) and _are_scalars(items)
    if is_long and (x := _stacked(items)).dtype.kind in "fc":
        items = [_like(x.prod(), items)]
    return functools.reduce(BINARY["mul"], items, start)


def _effects() -> tuple[int, ...]:
    scope = current()
    return scope.trace.effects, len(scope.checks), len(scope.journal or ())


def _iterators_under(x: Any) -> list[Any]:
    """An iterator, and those that it may take its items from."""
    found, pending = {}, [x]
    for y in pending:
        if id(y) not in found and isinstance(y, Iterator | CellType | tuple):
            found[id(y)] = y
            pending += gc.get_referents(y)
    return [y for y in found.values() if isinstance(y, Iterator)]


@follows(any, all)
def _quantified(original: Any, iterable: Any, /) -> Any:
    x, scope = used(iterable, deeply=False), active.scope
    if _is_traced_array(x) and x.size == len(x):
        return weak(np.any(x) if original is any else np.all(x))
    is_lazy, site = isinstance(x, Iterator), user_line()
    if scope is None or scope.eager or (is_lazy and is_plain(site)):
        return original(map(truth, iterated(x)))
    flags, sources = list[Any](), _iterators_under(x) if is_lazy else []
    for flag in map(truth, iterated(x)):
        if type(flag) is bool and flag is not (original is any):
            continue
        if is_lazy and not flags and type(flag) is not bool:  # from here on, Python may not take the items
            scope.trace.rolled.append(site)
            before = _effects()
        flags.append(flag)
        if type(flag) is bool:
            break
    if not holds_traced(flags):
        return original(flags)
    if is_lazy and can_retrace() and before != _effects():
        give_up(site, "the items have effects, which Python would stop short of: make a list of them")
    scope.trace.overrun.update({id(source): (source, site) for source in sources})
    return weak(np.any(_stacked(flags)) if original is any else np.all(_stacked(flags)))


@follows(len)
def _length(original: Any, x: Any, /) -> Any:
    if type(x) is list and active.scope and (growth := active.scope.trace.growing.get(id(x))):
        return growth.length()
    if method := special(x, "__len__"):
        return method()
    reads.length(x)
    return ragged.traced(x.shape[0]) if type(x) is Array and x.ndim else len(x)


@follows(list, tuple)
def _collection(original: Any, *iterable: Any) -> Any:
    if len(iterable) != 1 or type(iterable[0]) is tuple:
        return NotImplemented
    return made(original(_items(*iterable)))


# Of the functions that take items as they are needed: which arguments are called, and which are iterables.
_FIRST, _REST, _ALL, _NONE = slice(1), slice(1, None), slice(None), slice(0)
_LAZY: dict[Any, tuple[slice, slice]] = {
    **dict.fromkeys((map, itertools.starmap), (_FIRST, _REST)),
    **dict.fromkeys((filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile), (_FIRST, _REST)),
    **dict.fromkeys((zip, itertools.chain, itertools.zip_longest, itertools.product), (_NONE, _ALL)),
    **dict.fromkeys((enumerate, itertools.islice, itertools.pairwise, itertools.cycle, itertools.tee), (_NONE, _FIRST)),
    **dict.fromkeys((itertools.combinations, itertools.permutations, collections.deque), (_NONE, _FIRST)),
    **dict.fromkeys((itertools.accumulate, itertools.groupby), (slice(1, 2), _FIRST)),
    functools.reduce: (_FIRST, slice(1, 2)),
}


@follows(*_LAZY)
def _lazy(original: Any, *args: Any, **kwargs: Any) -> Any:
    given, (functions, iterables) = list(args), _LAZY[original]
    if original is itertools.accumulate and len(args) == 1:
        given.append(kwargs.pop("func", None) or operator.add)
    given[functions] = [x if x is None else callee(x) for x in given[functions]]
    given[iterables] = map(iterated, given[iterables])
    kwargs |= {"key": callee(kwargs["key"])} if kwargs.get("key") else {}
    result = original(*given, **kwargs)
    return result if original is functools.reduce else made(result)


@follows(iter)
def _iterator(original: Any, x: Any, /, *sentinel: Any) -> Any:
    if isinstance(x, Iterator):
        return NotImplemented
    return made(iter(callee(x), *sentinel) if sentinel else iter(iterated(x)))


@follows(reversed)
def _reversed(original: Any, x: Any, /) -> Any:
    if method := special(x, "__reversed__"):
        return method()
    return made(iter(iterated(x[::-1]))) if type(x) is np.ndarray and x.ndim else NotImplemented
