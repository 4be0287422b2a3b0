"""What a `for` loop goes over, in a form that also gives the item at a traced position."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jitgrad.follow import access, lists, reads
from jitgrad.follow.calls import callee, needs_no_hooks, used
from jitgrad.follow.independent import INDEX_OF_LOOP
from jitgrad.graph import build
from jitgrad.graph.sizes import LARGEST
from jitgrad.graph.symbolic import has_symbols, index
from jitgrad.trace import ragged
from jitgrad.trace.array import Array, lift
from jitgrad.trace.assumptions import Site
from jitgrad.trace.integers import Interval, interval
from jitgrad.trace.journal import made
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import active

_MOST_LISTED = 100_000  # combinations, which are listed so that a loop over them can roll


class Sequence:
    """A `length` of None stands for an iterable that can only be run through."""

    length: Any = None  # an int, or a traced one

    @property
    def origin(self) -> Any:
        """A traced int that the items, or their negatives, count up from."""
        return None

    def __init__(self, source: Any, parts: Iterable["Sequence"] = ()) -> None:
        self.source, self.parts = source, list(parts)

    def plain(self) -> Any:
        """The object that Python would have."""
        return self.source

    def __iter__(self) -> Iterator[Any]:
        return iter(access.iterated(self.plain()))

    def can_roll(self) -> bool:
        return self.length is not None and all(x.can_roll() for x in self.parts)

    def at(self, position: Array, site: Site) -> Any:
        raise NotImplementedError

    def lists(self) -> list[Any]:
        """Those that the loop must not change."""
        return [y for x in self.parts for y in x.lists()]


def _as_int(x: Any) -> Any:
    if not isinstance(x, Operand):
        reads.walk(x)
        return index(x)
    if x.shape or x.dtype.kind == "f":
        raise TypeError(f"{x.dtype} of shape {x.shape} cannot be interpreted as an integer")
    return Array(x.astype(np.int64)._read(), weak=True)


class _Range(Sequence):
    def __init__(self, *bounds: Any) -> None:
        super().__init__(bounds)
        self._start, stop, step = map(_as_int, (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3])
        self._stop = stop
        self._step = operator.index(step)
        range(0, 0, self._step)
        distance = stop - self._start if self._step > 0 else self._start - stop
        self.length = distance if abs(self._step) == 1 else (distance + abs(self._step) - 1) // abs(self._step)

    def plain(self) -> range:
        return range(*self.source)

    def __iter__(self) -> Iterator[Any]:
        if not has_symbols(self.source) or isinstance(self.length, Operand):
            return super().__iter__()
        return (self._start + self._step * i for i in itertools.takewhile(lambda i: i < self.length, itertools.count()))

    def at(self, position: Array, site: Site) -> Any:
        item = self._start + self._step * position
        if isinstance(self.length, Operand):  # the range of the sum alone is too wide, as in `range(i, n)`
            start, stop = (interval(lift(x, build.INDEX)) for x in (self._start, self._stop))
            low, high = (start.low, stop.high - 1) if self._step > 0 else (stop.low + 1, start.high)
            item.node.memo[Interval] = Interval(low, max(low, high))
            if INDEX_OF_LOOP in position.node.memo:
                item.node.memo[INDEX_OF_LOOP] = True
        return item

    @property
    def origin(self) -> Any:
        return self._start * self._step if abs(self._step) == 1 and isinstance(self._start, Operand) else None


class _Rows(Sequence):
    def __init__(self, array: Any) -> None:
        super().__init__(array)
        self.length = ragged.traced(array.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (access.item(self.source, i) for i in _Range(self.length))

    def at(self, position: Array, site: Site) -> Any:
        return access.item(self.source, position)


class _Items(Sequence):
    def __init__(self, items: Any) -> None:
        super().__init__(used(items, deeply=False))
        self.length = len(items)

    @functools.cached_property
    def _columns(self) -> lists.Columns:
        return lists.Columns(self.source)

    def can_roll(self) -> bool:
        return len(self.source) == self.length and bool(self._columns)

    def at(self, position: Array, site: Site) -> Any:
        return self._columns.at(position, site)

    def lists(self) -> list[Any]:
        return [self.source]


class _Enumerated(Sequence):
    def __init__(self, iterable: Any, start: Any = 0) -> None:
        super().__init__(_as_int(start), [sequence(iterable)])
        self.length = self.parts[0].length

    def plain(self) -> Any:
        return made(enumerate(self.parts[0], self.source))

    def at(self, position: Array, site: Site) -> Any:
        return self.source + position, self.parts[0].at(position, site)


class _Zipped(Sequence):
    def __init__(self, *iterables: Any, strict: bool = False) -> None:
        super().__init__(strict, map(sequence, iterables))
        lengths = [x.length for x in self.parts]
        if lengths and all(isinstance(x, int) for x in lengths) and not (strict and min(lengths) < max(lengths)):
            self.length = min(lengths)

    def plain(self) -> Any:
        return made(zip(*self.parts, strict=self.source))

    def at(self, position: Array, site: Site) -> Any:
        return tuple([x.at(position, site) for x in self.parts])


class _Reversed(Sequence):
    def __init__(self, iterable: Any, /) -> None:
        super().__init__(None, [sequence(iterable)])
        self.length = self.parts[0].length if isinstance(self.parts[0], _Range | _Rows | _Items) else None

    def plain(self) -> Any:
        if isinstance(part := self.parts[0], _Rows):
            return made(access.item(part.source, i) for i in reversed(range(part.length)))
        return callee(reversed)(part.plain())

    def at(self, position: Array, site: Site) -> Any:
        return self.parts[0].at(self.length - 1 - position, site)


def _read_whole(items: Sequence) -> Sequence:
    """The items as they are now. Those of a vector are numbers, which a later write to it does not change."""
    if isinstance(items, _Rows):
        return _Rows(callee(np.copy)(items.source)) if items.source.ndim == 1 else items
    return items if isinstance(items, _Range) else _Items(tuple(items))


class _Product(Sequence):
    """Of loops over plain values, which Python reads whole before it starts."""

    def __init__(self, *iterables: Any, repeat: int = 1) -> None:
        super().__init__(None, [_read_whole(sequence(x)) for x in iterables] * repeat)
        self._lengths = [max(operator.index(x.length), 0) for x in self.parts]
        self.length = math.prod(self._lengths) if math.prod(self._lengths) < LARGEST else None

    def plain(self) -> Any:
        return made(itertools.product(*self.parts))

    def at(self, position: Array, site: Site) -> Any:
        strides = (math.prod(self._lengths[i + 1 :]) for i in range(len(self.parts)))
        return tuple([x.at(position // step % n, site) for x, step, n in zip(self.parts, strides, self._lengths)])


def _indices(*shape: Any) -> Sequence:
    return _Product(*map(_Range, shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape))


def _combinations(iterable: Any, r: int) -> Sequence:
    items = tuple(sequence(iterable))
    found = made(itertools.combinations(items, r))
    return _Items(tuple(found)) if math.comb(len(items), r) <= _MOST_LISTED else Sequence(found)


def sequence(x: Any) -> Sequence:
    if isinstance(x, Sequence):
        return x
    if type(x) is range:
        return _Range(x.start, x.stop, x.step)
    if (type(x) is Array or (type(x) is np.ndarray and x.dtype.kind in "biufc")) and x.ndim:
        return _Rows(x)
    return _Items(x) if type(x) in (list, tuple) else Sequence(x)


MAKERS: dict[int, Callable[..., Sequence]] = {
    id(range): _Range,
    id(enumerate): _Enumerated,
    id(zip): _Zipped,
    id(itertools.product): _Product,
    id(itertools.combinations): _combinations,
    id(np.ndindex): _indices,
    id(reversed): _Reversed,
}


def _with_plain(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*(x.plain() if isinstance(x, Sequence) else x for x in args), **kwargs)


def sequence_callee(function: Any) -> Any:
    """As `callee`, for a call in the head of a loop."""
    if id(function) in MAKERS and active.scope and not active.scope.eager:
        return MAKERS[id(function)]
    if function is range and needs_no_hooks():
        return range
    inner = callee(function)
    return (
        inner if inner is function and function in (super, vars, locals, dir) else functools.partial(_with_plain, inner)
    )
