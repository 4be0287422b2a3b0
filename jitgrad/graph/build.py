"""One constructor a primitive. They work out shapes and trust their callers, who have checked the user's input.

Broadcasting is explicit: an elementwise node's inputs all have its shape.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from jitgrad.graph.body import Body
from jitgrad.graph.elementwise import COMPARISONS
from jitgrad.graph.node import Failure, Node, Shape

BOOL = np.dtype(bool)
INDEX = np.dtype(np.int64)

Window = tuple[range, ...]  # the positions taken on each axis

VIEWS = frozenset({"broadcast", "reshape", "transpose", "slice", "slide"})
# Nodes that have their first input's value, and matter only to differentiation.
MARKERS = frozenset({"identity", "stop_gradient", "call"})
CONTROL = frozenset({"scan", "while", "cond"})
# Nodes with several values, which `item` nodes pick. Their attribute `outputs` has each one's shape and dtype.
SEVERAL = CONTROL | {"routine", "bundle"}

Output = tuple[Shape, np.dtype]


def constant(value: Any, dtype: np.dtype, shape: Shape = ()) -> Node:
    return broadcast(Node("constant", (), (), dtype, {"value": dtype.type(value)}), shape)


def zeros(like: Any) -> Node:
    """With the shape and dtype of a node or an array."""
    return constant(0, like.dtype, like.shape)


def iota(length: int) -> Node:
    return Node("iota", (), (length,), INDEX, {"length": length})


def marker(op: str, x: Node, *others: Node, **attributes: Any) -> Node:
    return Node(op, (x, *others), x.shape, x.dtype, attributes)


def elementwise(op: str, *inputs: Node) -> Node:
    shape = inputs[0].shape
    if any(x.shape != shape for x in inputs):
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
        inputs = tuple(broadcast(x, shape) for x in inputs)
    return Node(op, inputs, shape, BOOL if op in COMPARISONS else inputs[-1].dtype)


def cast(x: Node, dtype: np.dtype) -> Node:
    return x if x.dtype == dtype else Node("copy", (x,), x.shape, dtype)


def reshape(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else Node("reshape", (x,), shape, x.dtype, {"shape": shape})


def broadcast(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else Node("broadcast", (x,), shape, x.dtype, {"shape": shape})


def transpose(x: Node, axes: Shape) -> Node:
    if axes == tuple(range(len(axes))):
        return x
    return Node("transpose", (x,), tuple(x.shape[axis] for axis in axes), x.dtype, {"axes": axes})


def slice_of(x: Node, window: Window) -> Node:
    if window == tuple(map(range, x.shape)):
        return x
    return Node("slice", (x,), tuple(map(len, window)), x.dtype, {"window": window})


def slide(x: Node, axis: int, count: int, size: int, stride: int = 1, dilation: int = 1) -> Node:
    """Windows along an axis, which becomes two: place `j` of window `i` is `x[i * stride + j * dilation]`."""
    shape = (*x.shape[:axis], count, size, *x.shape[axis + 1 :])
    if count <= 1 or size <= 1 or (stride, dilation) == (size, 1):  # no element is in two windows
        step = dilation if count <= 1 else stride if size <= 1 else 1
        return reshape(slice_of(x, along(x.shape, axis, range(0, count * size * step, step))), shape)
    attributes = {"axis": axis, "count": count, "size": size, "stride": stride, "dilation": dilation}
    return Node("slide", (x,), shape, x.dtype, attributes)


def along(shape: Shape, axis: int, positions: range) -> Window:
    """The window that takes these positions on one axis, and all of the others."""
    return tuple(positions if i == axis else range(length) for i, length in enumerate(shape))


def place(base: Node, piece: Node, window: Window, add: bool = False) -> Node:
    """`base` with `piece` written over, or added to, a window of it."""
    return Node("place", (base, piece), base.shape, base.dtype, {"window": window, "add": add})


def concatenate(pieces: Sequence[Node], axis: int) -> Node:
    first = pieces[0]
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in pieces), *first.shape[axis + 1 :])
    return Node("concatenate", tuple(pieces), shape, first.dtype, {"axis": axis})


def reduce(op: str, x: Node, axes: Shape) -> Node:
    """The reduced axes stay, with length one."""
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    return Node(op, (x,), shape, x.dtype, {"axes": axes})


def gather(x: Node, index: Node, axis: int) -> Node:
    """`np.take_along_axis`. The other axes of `x` and `index` agree; indices are clipped, so always safe."""
    return Node("gather", (x, index), index.shape, x.dtype, {"axis": axis})


def scatter(base: Node, index: Node, values: Node, axis: int) -> Node:
    """`base` with `values` added at the places that `gather` reads."""
    return Node("scatter", (base, index, values), base.shape, base.dtype, {"axis": axis})


def matmul(a: Node, b: Node) -> Node:
    """The product of floating-point matrices with the same batch axes."""
    return Node("matmul", (a, b), (*a.shape[:-1], b.shape[-1]), a.dtype)


def check(failed: Node, value: Node, failure: Failure) -> Node:
    """Stops the program if the scalar `failed` is true, and reports the integer `value`."""
    return Node("check", (failed, value), (), BOOL, {"failure": failure})


def barrier(x: Node) -> Node:
    """The same value, but what is computed from it is neither shared nor fused with earlier work."""
    return Node("barrier", (x,), x.shape, x.dtype, {"token": object()})


def items(node: Node) -> list[Node]:
    outputs = enumerate(node.attributes["outputs"])
    return [Node("item", (node,), shape, dtype, {"index": i}) for i, (shape, dtype) in outputs]


def _several(op: str, inputs: Sequence[Node], outputs: Iterable[Output], **attributes: Any) -> Node:
    return Node(op, tuple(inputs), (), BOOL, {"outputs": tuple(outputs), **attributes})


def _like(nodes: Iterable[Node]) -> list[Output]:
    return [(x.shape, x.dtype) for x in nodes]


def bundle(results: Sequence[Node], *others: Node, **attributes: Any) -> Node:
    """A marker of several values."""
    return _several("bundle", (*results, *others), _like(results), **attributes)


def routine(name: str, inputs: Sequence[Node], outputs: Iterable[Output], **options: Hashable) -> Node:
    return _several("routine", inputs, outputs, name=name, options=tuple(options.items()))


def scan(body: Body, inputs: Sequence[Node], carries: int, slices: int, length: int, reverse: bool) -> Node:
    """The inputs are the first carries, the arrays that are sliced along their first axis, and then any others.

    The body takes the same, with one slice of each array, and returns the next carries and then values to stack.
    """
    stacked = [((length, *x.shape), x.dtype) for x in body.results[carries:]]
    outputs = _like(inputs[:carries]) + stacked
    return _several("scan", inputs, outputs, body=body, carries=carries, slices=slices, length=length, reverse=reverse)


def while_loop(test: Body, body: Body, inputs: Sequence[Node]) -> Node:
    """Both bodies take all the inputs. The test returns a bool scalar, and the body new values for the first inputs."""
    return _several("while", inputs, _like(body.results), test=test, body=body)


def cond(condition: Node, if_true: Body, if_false: Body, inputs: Sequence[Node]) -> Node:
    """Both bodies take all the inputs, and return the same shapes and dtypes."""
    return _several("cond", (condition, *inputs), _like(if_true.results), if_true=if_true, if_false=if_false)


def viewed(x: Node) -> Node:
    """The node under any views."""
    while x.op in VIEWS:
        x = x.inputs[0]
    return x


def underlying(x: Node) -> Node:
    """The node under any views and markers."""
    while x.op in VIEWS or x.op in MARKERS:
        x = x.inputs[0]
    return x


def is_constant(x: Node, value: float) -> bool:
    base = viewed(x)
    return base.op == "constant" and base.attributes["value"] == value
