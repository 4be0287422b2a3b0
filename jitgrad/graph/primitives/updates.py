"""Primitives that pick elements by position, or put them in place."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from jitgrad.graph import build, masks
from jitgrad.graph.masks import Mask
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Batched, Output, Primitive, Risk, primitive, spread
from jitgrad.graph.sizes import Shape, Size, Span, Window, slices, with_length

_MANY_REPEATS = 256  # picks of each element, whose gradients would lose digits if added one by one in float32


def merged(x: Node, axis: int) -> Node:
    """A batch, with its first axis merged into one of the example's."""
    size, *shape = x.shape
    return build.reshape(build.move_axis(x, 0, axis), (*shape[:axis], size * shape[axis], *shape[axis + 1 :]))


def with_batch_merged(x: Node, axis: int, apply: Callable[[Node], Node]) -> Node:
    """Applies to a whole batch an op that treats the places along `axis` separately."""
    size, *shape = x.shape
    y = apply(merged(x, axis))
    return build.move_axis(build.reshape(y, (*y.shape[:axis], size, shape[axis], *y.shape[axis + 1 :])), axis, 0)


def positions(shape: Shape, index: np.ndarray, axis: int) -> tuple[np.ndarray, ...]:
    places: list[np.ndarray] = list(np.indices(index.shape, sparse=True))
    places[axis] = np.minimum(np.maximum(index, 0), shape[axis] - 1)
    return tuple(places)


def shared_line(index: np.ndarray, axis: int) -> np.ndarray | None:
    """The places along an axis, if the index only repeats them over its others. Whole rows are quicker to pick."""
    if not index.size or any(step for i, step in enumerate(index.strides) if i != axis and index.shape[i] > 1):
        return None
    return index[tuple([slice(None) if i == axis else 0 for i in range(index.ndim)])]


def _by_lines(node: Node, mask: Mask) -> tuple[Node, Node, Shape]:
    """For an indexed node: its index and its array's shape as a mask has them, and between those the mask."""
    (x, index), axis = node.inputs[:2], node.attributes["axis"]
    places, mask = masks.compact(index), mask or masks.uniform(True, len(x.shape))
    lines = build.common_shape(*[with_length(y.shape, axis, 1) for y in (places, mask)])
    taken, shape = (with_length(lines, axis, y.shape[axis]) for y in (index, x))
    return build.broadcast(places, taken), mask, shape


@primitive("place")
class Place(Primitive):
    """`base` with `piece` written over, or added to, a window of it."""

    update = moves = True

    def evaluate(self, base: np.ndarray, piece: np.ndarray, window: Window, add: bool) -> np.ndarray:
        result, key = np.array(base, order="C"), slices(window)
        result[key] = base[key] + piece if add else piece
        return result

    def transpose(self, node: Node, dy: Node) -> Sequence[Node]:
        window = node.attributes["window"]
        part = build.slice_of(dy, window)
        return [dy if node.attributes["add"] else build.place(dy, build.zeros(part), window), part]

    def mask(self, node: Node, mask: Mask, risks: Sequence[Risk]) -> Sequence[Mask]:
        """What was overwritten is not selected."""
        part = masks.sliced(mask, node.attributes["window"])
        if node.attributes["add"] or risks[0] < Risk.NONLINEAR:
            return [mask, part]
        kept, window, shape = masks.in_window(mask, node.attributes["window"], node.shape)
        cleared = build.constant(False, build.BOOL, tuple(span.length for span in window))
        return [build.place(build.broadcast(kept, shape), cleared, window), part]


@primitive("concatenate")
class Concatenate(Primitive):
    moves = True

    def output(self, *pieces: Node, axis: int) -> Output:
        shape = pieces[0].shape
        return (*shape[:axis], sum(x.shape[axis] for x in pieces), *shape[axis + 1 :]), pieces[0].dtype

    def evaluate(self, *pieces: np.ndarray, axis: int) -> np.ndarray:
        return np.concatenate(pieces, axis)

    @staticmethod
    def windows(node: Node) -> list[Window]:
        axis = node.attributes["axis"]
        starts = itertools.accumulate((x.shape[axis] for x in node.inputs), initial=0)
        return [build.along(node.shape, axis, Span(start, x.shape[axis])) for start, x in zip(starts, node.inputs)]

    def transpose(self, node: Node, dy: Node) -> Sequence[Node]:
        return [build.slice_of(dy, window) for window in self.windows(node)]

    def mask(self, node: Node, mask: Mask, risks: Sequence[Risk]) -> Sequence[Mask]:
        return [masks.sliced(mask, window) for window in self.windows(node)] if mask else [None] * len(risks)


@primitive("gather")
class Gather(Primitive):
    """`np.take_along_axis`. The other axes of the array and the index agree; indices are clipped, so always safe."""

    moves = indexed = True

    def output(self, x: Node, index: Node, axis: int) -> Output:
        return index.shape, x.dtype

    def evaluate(self, x: np.ndarray, index: np.ndarray, axis: int) -> np.ndarray:
        line = shared_line(index, axis)
        return x[positions(x.shape, index, axis)] if line is None else x.take(line, axis, mode="clip")

    def transpose(self, node: Node, dy: Node) -> Sequence[Node | None]:
        (x, index), axis = node.inputs, node.attributes["axis"]
        dtype = np.dtype(np.float64) if index.shape[axis] > _MANY_REPEATS * max(x.shape[axis], 1) else x.dtype
        total = build.scatter(build.constant(0, dtype, x.shape), index, build.cast(dy, dtype), axis)
        return [build.cast(total, x.dtype), None]

    def mask(self, node: Node, mask: Mask, risks: Sequence[Risk]) -> Sequence[Mask]:
        if risks[0] < Risk.NONLINEAR:
            return [None, None]
        places, picked, shape = _by_lines(node, mask)
        nothing = build.constant(False, build.BOOL, shape)
        return [build.scatter(nothing, places, build.broadcast(picked, places.shape), node.attributes["axis"]), None]

    def batch(self, node: Node, size: Size, inputs: Sequence[Batched]) -> Node:
        x, index = inputs
        axis = node.attributes["axis"]
        if not x.varies:
            return with_batch_merged(index.node, axis, lambda places: build.gather(x.node, places, axis))
        return build.gather(x.node, spread(index, size), axis + 1)


@primitive("scatter")
class Scatter(Primitive):
    """`base` with `values` added at the places that `gather` reads. To add bools is to join them by `or`."""

    update = indexed = alone = True

    def evaluate(self, base: np.ndarray, index: np.ndarray, values: np.ndarray, axis: int) -> np.ndarray:
        result = base.copy()
        np.add.at(result, positions(base.shape, index, axis), values)
        return result

    def transpose(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [dy, None, build.gather(dy, node.inputs[1], node.attributes["axis"])]

    def risk(self, node: Node) -> Risk:
        return Risk.LINEAR

    def mask(self, node: Node, mask: Mask, risks: Sequence[Risk]) -> Sequence[Mask]:
        return [mask, None, _picked(node, mask)]


@primitive("put")
class Put(Primitive):
    """`base` with `values` written over the places that `gather` reads, which must not repeat."""

    update = indexed = moves = True

    def evaluate(self, base: np.ndarray, index: np.ndarray, values: np.ndarray, axis: int) -> np.ndarray:
        result = base.copy()
        result[positions(base.shape, index, axis)] = values
        return result

    def transpose(self, node: Node, dy: Node) -> Sequence[Node | None]:
        (_, index, values), axis = node.inputs, node.attributes["axis"]
        return [build.put(dy, index, build.zeros(values), axis), None, build.gather(dy, index, axis)]

    def mask(self, node: Node, mask: Mask, risks: Sequence[Risk]) -> Sequence[Mask]:
        """What was overwritten is not selected."""
        if risks[0] < Risk.NONLINEAR:
            return [mask, None, _picked(node, mask)]
        places, kept, shape = _by_lines(node, mask)
        cleared = build.constant(False, build.BOOL, places.shape)
        remaining = build.put(build.broadcast(kept, shape), places, cleared, node.attributes["axis"])
        return [remaining, None, _picked(node, mask)]


def _picked(node: Node, mask: Mask) -> Mask:
    """The mask of the values that an update by index takes."""
    if mask is None or mask.shape[node.attributes["axis"]] == 1:
        return mask
    places, _, shape = _by_lines(node, mask)
    return build.gather(build.broadcast(mask, shape), places, node.attributes["axis"])
