"""Sizes, shapes and windows. These name a length only as a `Size`, and ask no more of it than arithmetic."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from jitgrad.graph.symbolic import Symbolic, index

Size = int  # or a `Symbolic`, which acts as one
Shape = tuple[Size, ...]
Axes = tuple[int, ...]
Strides = tuple[Size, ...]  # in elements

LARGEST = 2**48  # far beyond any array, and small enough that sums of sizes never wrap


class HoldsSizes:
    """A dataclass whose fields may hold expressions of sizes, and which is copied when others are put in."""


class Span(NamedTuple):
    """Evenly spaced positions on one axis."""

    start: Size
    length: Size
    step: Size = 1

    @property
    def last(self) -> Size:
        return self.start + (self.length - 1) * self.step


Window = tuple[Span, ...]  # the positions taken on each axis


def window_of(positions: Iterable[range | Span]) -> Window:
    """A window in which equal positions are equal spans."""
    spans = [Span(x.start, len(x), x.step) if isinstance(x, range) else x for x in positions]
    return tuple([x if x.length > 1 else Span(x.start if x.length else 0, x.length) for x in spans])


def span_of(part: slice, length: Size) -> Span:
    """What a slice takes of an axis, as in `range(length)[part]`."""
    if Symbolic not in map(type, (length, part.start, part.stop, part.step)):
        taken = range(length)[part]
        return Span(taken.start, len(taken), taken.step)
    step = index(part.step) if type(part.step) is Symbolic and part.step else range(0)[:: part.step].step
    first, last = (0, length) if step > 0 else (-1, length - 1)

    def position(bound: Any, default: Size) -> Size:
        return default if bound is None else min(max(index(bound) + (length if bound < 0 else 0), first), last)

    start, stop = (position(*x) for x in zip((part.start, part.stop), (first, last)[:: 1 if step > 0 else -1]))
    distance = stop - start if step > 0 else start - stop
    return Span(start, (distance + abs(step) - 1) // abs(step) if distance > 0 else 0, step)


def c_strides(shape: Shape) -> Strides:
    """Those of an array in C order."""
    return tuple(itertools.accumulate(shape[:0:-1], operator.mul, initial=1))[::-1] if shape else ()


def with_length(shape: Shape, axis: int, length: Size) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def whole(shape: Shape) -> Window:
    return tuple([Span(0, length) for length in shape])


def slices(window: Window) -> tuple[slice, ...]:
    """The window as a NumPy key."""
    return tuple([slice(x.start, x.last + x.step if x.last + x.step >= 0 else None, x.step) for x in window])
