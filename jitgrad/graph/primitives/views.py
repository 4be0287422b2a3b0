"""Views, which lowering turns into strides."""

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jitgrad.graph import build, masks
from jitgrad.graph.lines import any_along
from jitgrad.graph.masks import Mask
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Batched, Output, Primitive, Risk, primitive
from jitgrad.graph.sizes import Axes, Shape, Size, Span, Strides, Window, slices
from jitgrad.graph.symbolic import divides, has_symbols


class View(Primitive):
    view = moves = cheap = True


def _inverse(axes: Axes) -> Axes:
    return tuple(map(axes.index, range(len(axes))))


def aligned(x: Node, rank: int) -> Node:
    """Axes of length one after the batch axis, so that `x` broadcasts against a batch of that rank."""
    return build.reshape(x, (x.shape[0], *[1] * (rank - len(x.shape)), *x.shape[1:]))


@primitive("broadcast")
class Broadcast(View):
    def output(self, x: Node, shape: Shape) -> Output:
        return shape, x.dtype

    def evaluate(self, x: np.ndarray, shape: Shape) -> np.ndarray:
        """`np.broadcast_to`, whose checks take several times as long as making the view."""
        if not (x.size and x.flags.c_contiguous):
            return np.broadcast_to(x, shape)
        strides = [0] * (len(shape) - x.ndim) + [step * (length > 1) for length, step in zip(x.shape, x.strides)]
        return np.ndarray(shape, x.dtype, x, 0, strides)

    def restride(self, strides: Strides, source: Shape, shape: Shape) -> tuple[Size, Strides]:
        kept = [0 if length == 1 else stride for stride, length in zip(strides, source)]
        return 0, (0,) * (len(shape) - len(source)) + tuple(kept)

    @staticmethod
    def _repeated(node: Node) -> Axes:
        padded = (1,) * (len(node.shape) - len(node.inputs[0].shape)) + node.inputs[0].shape
        return tuple([axis for axis, length in enumerate(node.shape) if padded[axis] != length])

    def transpose(self, node: Node, dy: Node) -> Sequence[Node]:
        """The one place where broadcasting is undone."""
        axes = self._repeated(node)
        if dy.primitive.product and axes == tuple(range(len(node.shape) - 2)):
            # Weights shared by a batch: the sum over the batch joins the product's inner axis.
            a, b = build.matrix_transpose(dy.inputs[0]), dy.inputs[1]
            a, b = (build.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])) for x in (a, b))
            total = build.apply(dy.op, build.matrix_transpose(a), b)
        else:
            total = build.reduce("sum", dy, axes) if axes else dy
        return [build.reshape(total, node.inputs[0].shape)]

    def mask(self, node: Node, mask: Mask, risks: Sequence[Risk]) -> Sequence[Mask]:
        lines = any_along(mask, self._repeated(node))
        return [lines and build.reshape(lines, lines.shape[len(node.shape) - len(node.inputs[0].shape) :])]

    def batch(self, node: Node, size: Size, inputs: Sequence[Batched]) -> Node:
        (x,) = inputs
        return build.broadcast(aligned(x.node, len(node.shape) + 1), (size, *node.shape))


def _restrided(
    strides: Strides, source: Shape, shape: Shape, fits: Callable[[Size, Size], bool]
) -> tuple[Size, Strides] | None:
    """Each new axis must lie within a run of old axes that is evenly spaced in memory."""
    axes = [axis for axis in zip(source, strides) if axis[0] != 1]
    found, left, stride = [], 1, 1  # what is left of the current run, and its next stride
    for length in reversed(shape):
        while not fits(length, left):
            outer_length, outer_stride = axes.pop()
            if left == 1:
                stride = outer_stride
            elif outer_stride != stride * left:
                return None
            left *= outer_length
        found.append(stride)
        left, stride = left // length, stride * length
    return 0, tuple(found[::-1])


@primitive("reshape")
class Reshape(View):
    def output(self, x: Node, shape: Shape) -> Output:
        return shape, x.dtype

    def evaluate(self, x: np.ndarray, shape: Shape) -> np.ndarray:
        return x.reshape(shape)

    def restride(self, strides: Strides, source: Shape, shape: Shape) -> tuple[Size, Strides] | None:
        """What is true of expressions whatever their values sets no condition on those, so it is tried first."""
        if has_symbols((*source, *shape)):
            with contextlib.suppress(IndexError):
                if found := _restrided(strides, source, shape, divides):
                    return found
        return _restrided(strides, source, shape, lambda length, left: left % length == 0)

    def transpose(self, node: Node, dy: Node) -> Sequence[Node]:
        return [build.reshape(dy, node.inputs[0].shape)]

    def mask(self, node: Node, mask: Mask, risks: Sequence[Risk]) -> Sequence[Mask]:
        """Axes fall into runs with the same elements in both shapes. The mask varies along all of a run or none."""
        if mask is None:
            return [None]
        shapes = node.shape, node.inputs[0].shape
        ends = [list(itertools.accumulate(shape, operator.mul)) for shape in shapes]
        cuts = {*ends[0]} & {*ends[1]}
        runs = [[sum(cut < end for cut in cuts) for end in each] for each in ends]
        varying = {run for run, length in zip(runs[0], mask.shape) if length != 1}
        new, old = (tuple(n if run in varying else 1 for n, run in zip(*pair)) for pair in zip(shapes, runs))
        return [build.reshape(build.broadcast(mask, new), old)]


@primitive("transpose")
class Transpose(View):
    def output(self, x: Node, axes: Axes) -> Output:
        return tuple([x.shape[axis] for axis in axes]), x.dtype

    def evaluate(self, x: np.ndarray, axes: Axes) -> np.ndarray:
        return x.transpose(axes)

    def restride(self, strides: Strides, source: Shape, axes: Axes) -> tuple[Size, Strides]:
        return 0, tuple([strides[axis] for axis in axes])

    def transpose(self, node: Node, dy: Node) -> Sequence[Node]:
        axes, rank = node.attributes["axes"], len(node.shape)
        if dy.primitive.product and axes == (*range(rank - 2), rank - 1, rank - 2):
            # For `x @ W.T`: a product in the weights' own layout can have their update fused into it.
            return [build.apply(dy.op, *map(build.matrix_transpose, dy.inputs[::-1]))]
        return [build.transpose(dy, _inverse(axes))]

    def mask(self, node: Node, mask: Mask, risks: Sequence[Risk]) -> Sequence[Mask]:
        return [mask and build.transpose(mask, _inverse(node.attributes["axes"]))]

    def widened(self, attributes: Mapping[str, Any], size: Size) -> dict[str, Any]:
        return {"axes": (0, *(axis + 1 for axis in attributes["axes"]))}


@primitive("slice")
class Slice(View):
    def output(self, x: Node, window: Window) -> Output:
        return tuple([span.length for span in window]), x.dtype

    def evaluate(self, x: np.ndarray, window: Window) -> np.ndarray:
        return x[slices(window)]

    def restride(self, strides: Strides, source: Shape, window: Window) -> tuple[Size, Strides]:
        pairs = list(zip(strides, window))
        return sum([stride * x.start for stride, x in pairs]), tuple([stride * x.step for stride, x in pairs])

    def transpose(self, node: Node, dy: Node) -> Sequence[Node]:
        return [build.place(build.zeros(node.inputs[0]), dy, node.attributes["window"])]

    def mask(self, node: Node, mask: Mask, risks: Sequence[Risk]) -> Sequence[Mask]:
        piece, window, shape = masks.in_window(mask, node.attributes["window"], node.inputs[0].shape)
        piece = build.broadcast(piece, tuple(span.length for span in window))
        return [build.place(build.constant(False, build.BOOL, shape), piece, window)]


@primitive("slide")
class Slide(View):
    """Overlapping windows, as `build.slide` describes them."""

    def output(self, x: Node, axis: int, count: Size, size: Size, stride: int, dilation: int) -> Output:
        return (*x.shape[:axis], count, size, *x.shape[axis + 1 :]), x.dtype

    def evaluate(self, x: np.ndarray, axis: int, count: Size, size: Size, stride: int, dilation: int) -> np.ndarray:
        shape = (*x.shape[:axis], count, size, *x.shape[axis + 1 :])
        _, strides = self.restride(x.strides, x.shape, axis, stride, dilation)
        return np.lib.stride_tricks.as_strided(x, shape, strides, writeable=False)

    def restride(
        self, strides: Strides, source: Shape, axis: int, stride: int, dilation: int, **sizes: Size
    ) -> tuple[Size, Strides]:
        return 0, (*strides[:axis], strides[axis] * stride, strides[axis] * dilation, *strides[axis + 1 :])

    def transpose(self, node: Node, dy: Node) -> Sequence[Node]:
        """Adds up either the windows or the places in them, whichever are fewer."""
        axis, count, size, stride, dilation = node.attributes.values()
        shape = (*dy.shape[:axis], node.inputs[0].shape[axis], *dy.shape[axis + 2 :])
        if count < size:
            dy, count, size, stride, dilation = build.move_axis(dy, axis, axis + 1), size, count, dilation, stride
        total = build.constant(0, dy.dtype, shape)
        for j in range(size):
            piece = build.slice_of(dy, build.along(dy.shape, axis + 1, Span(j, 1)))
            piece = build.reshape(piece, dy.shape[: axis + 1] + dy.shape[axis + 2 :])
            total = build.place(total, piece, build.along(shape, axis, Span(j * dilation, count, stride)), add=True)
        return [total]

    def mask(self, node: Node, mask: Mask, risks: Sequence[Risk]) -> Sequence[Mask]:
        """As a product goes by whole rows, this goes by whole windows, unless the rules behind it are singular."""
        axis = node.attributes["axis"]
        if risks[0] < Risk.SINGULAR:
            mask = any_along(mask, [axis + 1], at_any_cost=False)
            if mask is None or mask.shape[axis] == 1:
                return [mask and build.reshape(mask, mask.shape[:axis] + mask.shape[axis + 1 :])]
        mask = mask or masks.uniform(True, len(node.shape))
        mask = build.broadcast(mask, (*mask.shape[:axis], *node.shape[axis : axis + 2], *mask.shape[axis + 2 :]))
        return [build.cast(self.transpose(node, build.cast(mask, node.dtype))[0], build.BOOL)]
