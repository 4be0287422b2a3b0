"""Views as strides. Every stored array is C-ordered, and strides count elements."""

import functools
from collections.abc import Hashable, Sequence
from itertools import compress
from typing import NamedTuple, cast

import numpy as np

from jitgrad.graph.node import Node
from jitgrad.graph.primitive import PRIMITIVES, Primitive
from jitgrad.graph.sizes import Shape, Size, Strides, Window, c_strides


class Layout(NamedTuple):
    """Where the elements of a view lie in its array."""

    offset: Size
    strides: Strides


def ceiling(a: int, b: int) -> int:
    """The quotient, rounded up."""
    return -(-a // b)


def positions(shape: Shape, strides: Sequence[int], offset: int = 0) -> np.ndarray:
    """The position of each element. Strides beyond the shape's axes are ignored."""
    steps = (index * stride for index, stride in zip(np.indices(shape, sparse=True), strides))
    return np.asarray(sum(steps, offset))


@functools.lru_cache(maxsize=512)
def contiguous(shape: Shape) -> Layout:
    """The layout of a whole array."""
    return Layout(0, c_strides(shape))


def squeezed(values: Sequence[int], shape: Shape) -> tuple[int, ...]:
    """The values that belong to axes longer than one."""
    if 1 not in shape:
        return tuple(values)
    return tuple(compress(values, [length != 1 for length in shape]))


def is_ordered(layout: Layout, shape: Shape) -> bool:
    """Whether the elements follow each other in memory, in C order."""
    return squeezed(layout.strides, shape) == squeezed(contiguous(shape).strides, shape)


@functools.lru_cache(maxsize=512)
def _viewed(view: Primitive, layout: Layout, source: Shape, *attributes: tuple[str, Hashable]) -> Layout | None:
    found = view.restride(layout.strides, source, **dict(attributes))
    return found and Layout(layout.offset + found[0], found[1])


def through_view(layout: Layout, view: Node) -> Layout | None:
    """The layout of a view, given that of its input. None means that it takes a copy."""
    return _viewed(view.primitive, layout, view.inputs[0].shape, *view.attributes.items())


def viewed_strides(x: Node) -> Strides | None:
    """Of a node in the array under its views. None means that one of them takes a copy."""
    views = []
    while x.primitive.view:
        views.append(x)
        x = x.inputs[0]
    layout: Layout | None = contiguous(x.shape)
    for view in reversed(views):
        layout = layout and through_view(layout, view)
    return layout and layout.strides


def windowed(shape: Shape, window: Window) -> Layout:
    """The layout of a slice of a whole array."""
    return cast(Layout, _viewed(PRIMITIVES["slice"], contiguous(shape), shape, ("window", window)))


def reshaped(layout: Layout, old: Shape, new: Shape) -> Layout | None:
    return layout if old == new else _viewed(PRIMITIVES["reshape"], layout, old, ("shape", new))
