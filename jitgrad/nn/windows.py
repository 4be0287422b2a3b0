"""The sliding windows that convolution and pooling share. Arrays here are channels-last: (batch, *space, ...)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgrad.errors import error
from jitgrad.graph import build
from jitgrad.graph.sizes import Span, span_of
from jitgrad.graph.symbolic import index
from jitgrad.trace.array import Array

Sizes = int | Sequence[int]  # one number for all the axes of space, or one for each


class Sliding(NamedTuple):
    """Windows along one axis."""

    length: int  # of the axis
    size: int
    stride: int
    dilation: int
    before: int  # the padding; less than zero skips elements
    windows: int

    @property
    def span(self) -> int:
        """From a window's first element to its last, both included."""
        return (self.size - 1) * self.dilation + 1

    @property
    def after(self) -> int:
        """The padding that the last window reaches."""
        return (self.windows - 1) * self.stride + self.span - self.before - self.length


Geometry = tuple[Sliding, ...]


def each_axis(name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """An option as one integer for each axis of space."""
    try:
        values = tuple(map(index, value if np.iterable(value) else [value]))
    except TypeError:
        raise error(TypeError, f"{name} must be an integer or {rank} of them, not {value!r}") from None
    if len(values) not in (1, rank) or any(x < least for x in values):
        raise error(ValueError, f"{name} must be an integer or {rank} of them, each at least {least}, not {value!r}")
    return values * (rank // len(values))


def fitted(length: int, size: int, stride: int, dilation: int, before: int, after: int) -> Sliding:
    """As many whole windows as the padded axis holds."""
    axis = Sliding(length, size, stride, dilation, before, 0)
    total = before + length + after
    if not 0 < axis.span <= total:
        raise error(ValueError, f"a window that spans {axis.span} does not fit an axis of {length}, padded to {total}")
    return axis._replace(windows=(total - axis.span) // stride + 1)


def channels_last(name: str, x: Array, rank: int) -> Array:
    """From PyTorch's layout, in which the batch axis is optional."""
    if x.ndim not in (rank + 1, rank + 2):
        raise error(ValueError, f"{name} needs a batch axis, a channel axis and {rank} of space, not shape {x.shape}")
    batch: Any = x if x.ndim == rank + 2 else x[None]
    return np.moveaxis(batch, 1, -1)


def channels_first(y: Any, like: Array) -> Any:
    """Only a view: the compiler leaves the result, and what is computed from it, channels-last in memory."""
    y = np.moveaxis(y, -1, 1)
    return Array((y if y.ndim == like.ndim else y[0]).node)


def padded(x: Array, widths: Sequence[tuple[int, int]], fill: Any = 0) -> Array:
    """With `(before, after)` more elements on each axis of space."""
    if not any(map(any, widths)):
        return x
    widths = [(0, 0), *widths, *[(0, 0)] * (x.ndim - len(widths) - 1)]
    shape = tuple(length + sum(pair) for length, pair in zip(x.shape, widths))
    inside = tuple(Span(before, length) for length, (before, _) in zip(x.shape, widths))
    return Array(build.place(build.constant(fill, x.dtype, shape), x.node, inside))


def windows(x: Array, geometry: Geometry, fill: Any = 0) -> Array:
    """A view in which each axis of space becomes two: the window, and the place in it."""
    node = padded(x, [(max(axis.before, 0), max(axis.after, 0)) for axis in geometry], fill).node
    for i, axis in enumerate(geometry):
        at = 1 + 2 * i
        node = build.slice_of(
            node, build.along(node.shape, at, span_of(slice(max(-axis.before, 0), None), node.shape[at]))
        )
        node = build.slide(node, at, axis.windows, axis.size, axis.stride, axis.dilation)
    return Array(node)


def places(geometry: Geometry) -> tuple[int, ...]:
    """The axes of `windows` that run within a window."""
    return tuple(range(2, 2 * len(geometry) + 1, 2))
