"""Ways to make nodes. They trust their callers, who have checked the user's input.

`apply` makes a node of any primitive. The others are shorter, and leave out a node that would change nothing.
Broadcasting is explicit: an elementwise node's inputs all have its shape.

Ranks are compared before shapes, since tuples compare their items first, and that sets conditions on symbols.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.graph.node import Failure, Node
from jitgrad.graph.primitive import PRIMITIVES, Output
from jitgrad.graph.sizes import Axes, Shape, Size, Span, Window, whole, window_of
from jitgrad.graph.symbolic import derived

BOOL = np.dtype(bool)
INDEX = np.dtype(np.int64)

Positions = Iterable[range | Span]  # on each axis


def apply(op: str, /, *inputs: Node, **attributes: Any) -> Node:
    return Node(op, inputs, *PRIMITIVES[op].output(*inputs, **attributes), attributes)


def constant(value: Any, dtype: np.dtype, shape: Shape = ()) -> Node:
    return broadcast(Node("constant", (), (), dtype, {"value": derived(dtype.type, value)}), shape)


def zeros(like: Any) -> Node:
    """With the shape and dtype of a node or an array."""
    return constant(0, like.dtype, like.shape)


def iota(length: Size) -> Node:
    return apply("iota", length=length)


def parameter(like: Node, shape: Shape | None = None) -> Node:
    """A leaf that stands for an input of a body."""
    return Node("parameter", (), like.shape if shape is None else shape, like.dtype)


def marker(op: str, x: Node, *others: Node, **attributes: Any) -> Node:
    return Node(op, (x, *others), x.shape, x.dtype, attributes)


def elementwise(op: str, *inputs: Node) -> Node:
    shape, is_mixed = inputs[0].shape, False
    for x in inputs:
        if len(x.shape) != len(shape) or x.shape != shape:
            shape = common_shape(shape, x.shape) if shape and x.shape else shape or x.shape
            is_mixed = True
    if is_mixed:
        inputs = tuple([broadcast(x, shape) for x in inputs])
    return Node(op, inputs, *PRIMITIVES[op].output(*inputs))


def common_shape(*shapes: Shape) -> Shape:
    """`np.broadcast_shapes`, which takes several times as long."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, length in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = length
            elif length != 1 and length != result[axis]:
                raise ValueError(f"shapes {shapes} do not broadcast")
    return tuple(result)


def real_dtype(dtype: np.dtype) -> np.dtype:
    """That of the parts of a complex dtype. Any other is its own."""
    return np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype


def complex_dtype(dtype: np.dtype) -> np.dtype:
    """The narrowest complex dtype that holds another."""
    return np.promote_types(dtype, np.complex64)


def conjugate(x: Node) -> Node:
    if x.dtype.kind != "c":
        return x
    return x.inputs[0] if x.op == "conjugate" else Node("conjugate", (x,), x.shape, x.dtype)


def cast(x: Node, dtype: np.dtype) -> Node:
    """Code that is written for real numbers casts to them, so this is where it refuses complex ones."""
    if x.dtype == dtype:
        return x
    if (x.dtype.kind == "c") == (dtype.kind == "c"):
        return Node("copy", (x,), x.shape, dtype)
    if dtype.kind == "c":
        part = cast(x, real_dtype(dtype))
        return elementwise("complex", part, zeros(part))
    if dtype != BOOL:
        raise error(TypeError, f"this takes real numbers, not {x.dtype}: pass .real, .imag or abs()")
    return elementwise("bitwise_or", *[cast(elementwise(op, x), BOOL) for op in ("real", "imag")])


def reshape(x: Node, shape: Shape) -> Node:
    is_same = len(x.shape) == len(shape) and x.shape == shape
    return x if is_same else Node("reshape", (x,), shape, x.dtype, {"shape": shape})


def broadcast(x: Node, shape: Shape) -> Node:
    is_same = len(x.shape) == len(shape) and x.shape == shape
    return x if is_same else Node("broadcast", (x,), shape, x.dtype, {"shape": shape})


def transpose(x: Node, axes: Axes) -> Node:
    return x if axes == tuple(range(len(axes))) else apply("transpose", x, axes=axes)


def move_axis(x: Node, source: int, destination: int) -> Node:
    axes = [axis for axis in range(len(x.shape)) if axis != source]
    return transpose(x, (*axes[:destination], source, *axes[destination:]))


def matrix_transpose(x: Node) -> Node:
    return move_axis(x, len(x.shape) - 1, len(x.shape) - 2)


def slice_of(x: Node, positions: Positions) -> Node:
    window = window_of(positions)
    return x if window == whole(x.shape) else apply("slice", x, window=window)


def slide(x: Node, axis: int, count: Size, size: Size, stride: int = 1, dilation: int = 1) -> Node:
    """Windows along an axis, which becomes two: place `j` of window `i` is `x[i * stride + j * dilation]`."""
    if count <= 1 or size <= 1 or (stride, dilation) == (size, 1):  # no element is in two windows
        step = dilation if count <= 1 else stride if size <= 1 else 1
        taken = slice_of(x, along(x.shape, axis, Span(0, count * size, step)))
        return reshape(taken, (*x.shape[:axis], count, size, *x.shape[axis + 1 :]))
    return apply("slide", x, axis=axis, count=count, size=size, stride=stride, dilation=dilation)


def along(shape: Shape, axis: int, positions: range | Span) -> Window:
    """The window that takes these positions on one axis, and all of the others."""
    return window_of([positions if i == axis else Span(0, length) for i, length in enumerate(shape)])


def place(base: Node, piece: Node, positions: Positions, add: bool = False) -> Node:
    return apply("place", base, piece, window=window_of(positions), add=add)


def concatenate(pieces: Sequence[Node], axis: int) -> Node:
    return apply("concatenate", *pieces, axis=axis)


def reduce(op: str, x: Node, axes: Axes) -> Node:
    return apply(op, x, axes=axes)


def gather(x: Node, index: Node, axis: int) -> Node:
    return apply("gather", x, index, axis=axis)


def index_along(places: Node, shape: Shape, axis: int) -> Node:
    """Places on one axis of an array of this shape, repeated over its other axes as `gather` and `scatter` need."""
    after = shape[axis + 1 :]
    return broadcast(reshape(places, (places.size, *[1] * len(after))), (*shape[:axis], places.size, *after))


def take(x: Node, places: Node, axis: int) -> Node:
    """`np.take`, with the places clipped."""
    return gather(x, index_along(places, x.shape, axis), axis)


def scatter(base: Node, index: Node, values: Node, axis: int) -> Node:
    return apply("scatter", base, index, values, axis=axis)


def put(base: Node, index: Node, values: Node, axis: int) -> Node:
    return apply("put", base, index, values, axis=axis)


def matmul(a: Node, b: Node) -> Node:
    return apply("matmul", a, b)


def check(failed: Node, value: Node, failure: Failure) -> Node:
    return apply("check", failed, value, failure=failure)


def outputs_like(nodes: Iterable[Node]) -> tuple[Output, ...]:
    return tuple([(x.shape, x.dtype) for x in nodes])


def items(node: Node) -> list[Node]:
    return [apply("item", node, index=i) for i in range(len(node.attributes["outputs"]))]


def bundle(results: Sequence[Node], *others: Node, **attributes: Any) -> Node:
    return apply("bundle", *results, *others, outputs=outputs_like(results), **attributes)


def routine(name: str, inputs: Sequence[Node], outputs: Iterable[Output], **options: Hashable) -> Node:
    return apply(name, *inputs, outputs=tuple(outputs), **options)


def viewed(x: Node) -> Node:
    """The node under any views."""
    while x.primitive.view:
        x = x.inputs[0]
    return x


def underlying(x: Node) -> Node:
    """The node under any views and markers."""
    while x.primitive.view or x.primitive.marker:
        x = x.inputs[0]
    return x


def number_in(x: Node) -> Node | None:
    """The one number that fills a node: a constant, or what eager code was given in place of one."""
    base = viewed(x)
    leaf = base.inputs[0] if base.op == "copy" else base
    return leaf if base.op == "constant" or leaf.op == "number" else None


def is_positive_number(x: Node) -> bool:
    leaf = number_in(x)
    return leaf is not None and (leaf.attributes["positive"] if leaf.op == "number" else leaf.attributes["value"] > 0)


def is_constant(x: Node, value: float) -> bool:
    base = viewed(x)
    return base.op == "constant" and base.attributes["value"] == value
