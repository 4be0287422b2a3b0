"""Sizes, shapes and windows. These name a length only as a `Size`, and ask no more of it than arithmetic."""

from collections.abc import Iterable
from typing import NamedTuple

Size = int
Shape = tuple[Size, ...]
Axes = tuple[int, ...]
Strides = tuple[Size, ...]  # in elements


class Span(NamedTuple):
    """Evenly spaced positions on one axis."""

    start: Size
    length: Size
    step: int = 1

    @property
    def last(self) -> Size:
        return self.start + (self.length - 1) * self.step


Window = tuple[Span, ...]  # the positions taken on each axis


def window_of(positions: Iterable[range | Span]) -> Window:
    """A window in which equal positions are equal spans."""
    spans = [Span(x.start, len(x), x.step) if isinstance(x, range) else x for x in positions]
    return tuple([x if x.length > 1 else Span(x.start if x.length else 0, x.length) for x in spans])


def whole(shape: Shape) -> Window:
    return tuple([Span(0, length) for length in shape])


def slices(window: Window) -> tuple[slice, ...]:
    """The window as a NumPy key."""
    return tuple([slice(x.start, x.last + x.step if x.last + x.step >= 0 else None, x.step) for x in window])
