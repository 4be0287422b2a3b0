"""Recognises a product with sliding windows as a convolution, or as its gradient toward the weights.

It goes by the views alone, so it makes no difference whether a layer wrote the product or the user did.
"""

import math
from typing import NamedTuple

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.patterns import constant_value
from jitgrad.graph.sizes import Axes, Size, Span, Strides, c_strides, whole
from jitgrad.lower.layout import squeezed
from jitgrad.lower.products import folded_windows


class _Walk(NamedTuple):
    """An axis of a view, as steps along one axis of the array under it."""

    length: Size
    axis: int
    step: Size


class Windows(NamedTuple):
    """Along one axis. Tap `j` of window `i` is at `start + i * stride + j * dilation`, and zero outside the image."""

    count: Size  # type: ignore[assignment]
    taps: Size
    stride: Size
    dilation: Size
    start: Size


class Convolution(NamedTuple):
    """A convolution along one axis has windows of one tap along the other."""

    image: Node  # (batch, height, width, channels)
    windows: tuple[Windows, Windows]
    order: Axes  # in which the product takes the taps down, the taps across, and the channels
    other: Node  # the weights, as (*taps, channels, outputs); or the result's gradient, as (batch, *windows, outputs)
    is_gradient: bool


def _keeps_axes(x: Node) -> bool:
    if x.op != "reshape":
        return x.op in ("slice", "slide", "transpose")
    return squeezed(x.shape, x.shape) == squeezed(x.inputs[0].shape, x.inputs[0].shape)


def _walks(view: Node) -> tuple[Node, list[Size], list[_Walk]]:
    """The array under a view, where the view starts on each of its axes, and how each axis of the view goes on."""
    if not _keeps_axes(view):
        return view, [0] * len(view.shape), [_Walk(length, axis, 1) for axis, length in enumerate(view.shape)]
    (base, starts, walks), given = _walks(view.inputs[0]), view.attributes
    if view.op == "transpose":
        walks = [walks[axis] for axis in given["axes"]]
    elif view.op == "slice":
        for walk, span in zip(walks, given["window"]):
            starts[walk.axis] += span.start * walk.step
        walks = [_Walk(span.length, x.axis, x.step * span.step) for x, span in zip(walks, given["window"])]
    elif view.op == "slide":
        _, axis, step = walks[at := given["axis"]]
        pairs = ("count", "stride"), ("size", "dilation")
        walks[at : at + 1] = [_Walk(given[length], axis, step * given[by]) for length, by in pairs]
    else:
        long = iter([x for x in walks if x.length > 1])
        walks = [next(long) if length > 1 else _Walk(1, 0, 0) for length in view.shape]
    return base, starts, walks


def in_memory(view: Node) -> tuple[Node, Size, Strides]:
    """The array under a view, and the view's offset and strides if that array is in C order."""
    base, starts, walks = _walks(view)
    strides = c_strides(base.shape)
    return base, sum(a * b for a, b in zip(starts, strides)), tuple([x.step * strides[x.axis] for x in walks])


def _unpadded(x: Node, axes: list[int]) -> tuple[Node, list[Size]]:
    """Without the zeros around it, if those are along these axes; and how many came before it on each axis."""
    if x.op == "place" and constant_value(x.inputs[0]) == 0:
        spans = list(zip(x.attributes["window"], whole(x.shape)))
        if all(span.step == 1 if axis in axes else span == full for axis, (span, full) in enumerate(spans)):
            return x.inputs[1], [span.start for span, _ in spans]
    return x, [0] * len(x.shape)


def _regrouped(x: Node, shape: tuple[Size, ...]) -> Node:
    return build.reshape(x.inputs[0] if x.op == "reshape" else x, shape)


def as_convolution(node: Node) -> Convolution | None:
    """For a matmul with no batch, whose windows slide along one axis or two."""
    if math.prod(node.shape[:-2]) != 1 or not (folded := folded_windows(node)):
        return None
    view, places, _, is_gradient = folded
    base, starts, walks = _walks(view)
    walks = [x for x in walks if x.length > 1]
    positions, depth = walks[: len(places)], walks[len(places) :]
    moving, taps = [x.axis for x in positions], {x.axis: x for x in depth}
    channels, space = [axis for axis in taps if axis not in moving], moving[-2:]
    if not moving or len(channels) != 1 or len({*moving}) < len(moving) or len(taps) < len(depth):
        return None
    if any(axis in taps for axis in moving[:-2]) or any(x.step < 0 for x in walks):
        return None

    base, before = _unpadded(base, space)
    steps = {x.axis: x for x in (*depth, *positions)}
    taken = [Span(n, steps[i].length, steps[i].step) if i in steps else Span(n, 1) for i, n in enumerate(starts)]
    image = build.slice_of(base, [Span(0, base.shape[i]) if i in space else x for i, x in enumerate(taken)])
    image = build.transpose(image, (*(i for i in range(len(starts)) if i not in steps), *moving, *channels))
    batch, absent = math.prod(x.length for x in positions[:-2]), 2 - len(space)
    image = build.reshape(image, (batch, *[1] * absent, *image.shape[-1 - len(space) :]))
    windows = [Windows(1, 1, 1, 1, 0)] * absent
    for count, axis, stride in positions[-2:]:
        size, _, dilation = taps.get(axis, _Walk(1, axis, 1))
        windows.append(Windows(count, size, stride, dilation, starts[axis] - before[axis]))

    roles = [absent + [*space, *channels].index(axis) for axis in taps]
    order, other = (*(i for i in range(3) if i not in roles), *roles), node.inputs[1]
    if is_gradient:
        other = _regrouped(other, (batch, windows[0].count, windows[1].count, node.shape[-1]))
    else:
        lengths = windows[0].taps, windows[1].taps, image.shape[-1]
        other = _regrouped(other, (*(lengths[i] for i in order), node.shape[-1]))
        other = build.transpose(other, (*map(order.index, range(3)), 3))
    return Convolution(image, (windows[0], windows[1]), order, other, is_gradient)
