"""Views as strides. Every stored array is C-ordered, and strides count elements."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jitgrad.graph.node import Node, Shape
from jitgrad.graph.sizes import Window


class Layout(NamedTuple):
    """Where the elements of a view lie in its array."""

    offset: int
    strides: tuple[int, ...]


def ceiling(a: int, b: int) -> int:
    """The quotient, rounded up."""
    return -(-a // b)


def positions(shape: Shape, strides: Sequence[int], offset: int = 0) -> np.ndarray:
    """The position of each element. Strides beyond the shape's axes are ignored."""
    steps = (index * stride for index, stride in zip(np.indices(shape, sparse=True), strides))
    return np.asarray(sum(steps, offset))


@functools.lru_cache(maxsize=4096)
def contiguous(shape: Shape) -> Layout:
    """The layout of a whole array."""
    strides, size = [], 1
    for length in reversed(shape):
        strides.append(size)
        size *= length
    return Layout(0, tuple(reversed(strides)))


def squeezed(values: Sequence[int], shape: Shape) -> tuple[int, ...]:
    """The values that belong to axes longer than one."""
    if 1 not in shape:
        return tuple(values)
    return tuple(value for value, length in zip(values, shape, strict=True) if length != 1)


def is_ordered(layout: Layout, shape: Shape) -> bool:
    """Whether the elements follow each other in memory, in C order."""
    return squeezed(layout.strides, shape) == squeezed(contiguous(shape).strides, shape)


def windowed(layout: Layout, window: Window) -> Layout:
    """The layout of a slice."""
    offset = layout.offset + sum(stride * taken.start for stride, taken in zip(layout.strides, window))
    return Layout(offset, tuple(stride * taken.step for stride, taken in zip(layout.strides, window)))


def reshaped(layout: Layout, old: Shape, new: Shape) -> Layout | None:
    """Each new axis must lie within a run of old axes that is evenly spaced in memory."""
    axes = list(zip(squeezed(old, old), squeezed(layout.strides, old)))
    strides, left, stride = [], 1, 1  # what is left of the current run, and its next stride
    for length in reversed(new):
        while left % length:
            outer_length, outer_stride = axes.pop()
            if left == 1:
                stride = outer_stride
            elif outer_stride != stride * left:
                return None
            left *= outer_length
        strides.append(stride)
        left, stride = left // length, stride * length
    return Layout(layout.offset, tuple(reversed(strides)))


def through_view(layout: Layout, view: Node) -> Layout | None:
    """The layout of a view, given that of its input. None means that it takes a copy."""
    source = view.inputs[0].shape
    if view.op == "reshape":
        return reshaped(layout, source, view.shape)
    if view.op == "slice":
        return windowed(layout, view.attributes["window"])
    if view.op == "slide":
        axis, strides = view.attributes["axis"], layout.strides
        steps = (strides[axis] * view.attributes[name] for name in ("stride", "dilation"))
        return Layout(layout.offset, (*strides[:axis], *steps, *strides[axis + 1 :]))
    if view.op == "transpose":
        return Layout(layout.offset, tuple(layout.strides[axis] for axis in view.attributes["axes"]))
    kept = (0 if length == 1 else stride for stride, length in zip(layout.strides, source))
    return Layout(layout.offset, (0,) * (len(view.shape) - len(source)) + tuple(kept))
