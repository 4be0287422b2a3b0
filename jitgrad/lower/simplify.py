"""Rewrites that give the same values with less work, on any backend."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph import build, masks
from jitgrad.graph.elementwise import neutral
from jitgrad.graph.node import Graph, Node
from jitgrad.graph.patterns import Rules, constant_value, rule, table
from jitgrad.graph.pieces import from_piece
from jitgrad.graph.primitive import PRIMITIVES, named
from jitgrad.graph.rows import sparse_reduction, sparse_sum
from jitgrad.graph.sizes import Span
from jitgrad.graph.symbolic import derived
from jitgrad.lower.layout import viewed_strides
from jitgrad.lower.rewrite import rewrite

FEWEST_PRODUCTS = 1 << 15  # of numbers, in a matmul that is worth replacing by several instructions


def unbroadcast(x: Node) -> Node:
    """Every view of a scalar is rewritten as one broadcast, so no rule needs to walk down a chain of views."""
    return x.inputs[0] if x.op == "broadcast" else x


def _empty(node: Node) -> Node | None:
    """With this rule, no kernel meets an axis of length zero."""
    if 0 in node.shape:
        return None if constant_value(node) == 0 else build.constant(0, node.dtype, node.shape)
    for x in node.inputs:
        if 0 in x.shape:
            return _of_empty_input(node)
    return None


def _of_empty_input(node: Node) -> Node:
    if node.primitive.update:
        return node.inputs[0]
    if node.op == "concatenate":
        return build.concatenate([x for x in node.inputs if x.size], node.attributes["axis"])
    return build.constant(neutral(node.op, node.dtype) if node.primitive.reduction else 0, node.dtype, node.shape)


def _view_of_scalar(node: Node) -> Node | None:
    base = unbroadcast(node.inputs[0])
    if base.shape or (node.op == "broadcast" and node.inputs[0] is base):
        return None
    return build.broadcast(base, node.shape)


def _repeated_view(node: Node) -> Node | None:
    (x,) = node.inputs
    if x.op != node.op:
        return None
    if node.op == "transpose":
        return build.transpose(x.inputs[0], tuple(x.attributes["axes"][i] for i in node.attributes["axes"]))
    return (build.reshape if node.op == "reshape" else build.broadcast)(x.inputs[0], node.shape)


def _before_broadcast(node: Node) -> Node | None:
    """Computes on the small arrays, and broadcasts the result."""
    shape = build.common_shape(*[x.inputs[0].shape for x in node.inputs])
    if shape == node.shape:
        return None
    inputs = tuple(build.broadcast(x.inputs[0], shape) for x in node.inputs)
    return build.broadcast(Node(node.op, inputs, shape, node.dtype, line=node.line), node.shape)


@functools.cache
def _folder(op: str, dtype: np.dtype) -> Callable[..., Any]:
    """One function for each, so that equal expressions of sizes are known to be equal."""
    return np.errstate(all="ignore")(lambda *values: np.asarray(PRIMITIVES[op].evaluate(*values), dtype)[()])


def _fold(node: Node) -> Node | None:
    """For an elementwise op: of constants, it is a constant, and of broadcasts, a broadcast."""
    kind = node.inputs[0].op
    if kind not in ("constant", "broadcast") or any(x.op != kind for x in node.inputs):
        return None
    if kind == "broadcast":
        return _before_broadcast(node)
    return build.constant(derived(_folder(node.op, node.dtype), *map(constant_value, node.inputs)), node.dtype)


def _nested_choice(node: Node) -> Node | None:
    """A gradient meets its mask again at each step that needs its zeros."""
    condition, a, b = node.inputs
    if a.op == "where" and a.inputs[0] is condition:
        return node.with_inputs((condition, a.inputs[1], b))
    return node.with_inputs((condition, a, b.inputs[2])) if b.op == "where" and b.inputs[0] is condition else None


def _absorbed(node: Node) -> Node | None:
    """For `&` and `|` of a value with itself, with the same op of it and another, or with a constant bool."""
    for a, b in (node.inputs, node.inputs[::-1]):
        if a is b or (a.op == node.op and b in a.inputs):
            return a
        if node.dtype == build.BOOL and (value := constant_value(b)) is not None:
            return a if value == (node.op == "bitwise_and") else b
    return None


def _added_into(total: Node, sparse: Node) -> Node | None:
    """If the gradient is under a mask, only its piece meets that."""
    mask = None
    if sparse.op == "reshape":
        found = _added_into(build.reshape(total, sparse.inputs[0].shape), sparse.inputs[0])
        return found and build.reshape(found, total.shape)
    if sparse.op == "where" and constant_value(sparse.inputs[2]) == 0:
        mask, sparse, _ = sparse.inputs
    if sparse.op not in ("place", "scatter") or constant_value(sparse.inputs[0]) != 0:
        return None
    piece = sparse.inputs[-1]
    if sparse.op == "place":
        window = sparse.attributes["window"]
        return build.place(total, masks.applied(mask and build.slice_of(mask, window), piece), window, add=True)
    if piece.size > total.size:  # little to gain, and it may be needed by itself too
        return None
    index, axis = sparse.inputs[1], sparse.attributes["axis"]
    return build.scatter(total, index, masks.applied(mask and build.gather(mask, index, axis), piece), axis)


def _accumulate(node: Node) -> Node | None:
    """Adds a sparse gradient into a running total, so that n pieces cost n and not n times the whole."""
    return _added_into(*node.inputs) or _added_into(*node.inputs[::-1])


def _gather_of_scalar(node: Node) -> Node | None:
    base = unbroadcast(node.inputs[0])
    return None if base.shape else build.broadcast(base, node.shape)


def _first(x: Node, *axes: int) -> Node:
    return build.slice_of(x, [Span(0, 1 if axis in axes else length) for axis, length in enumerate(x.shape)])


def _repeating_product(node: Node) -> Node | None:
    """A product is made only once along an axis on which its sides repeat, as the gradient of a sum does.

    A side that repeats along the depth multiplies the sums of the other.
    """
    (a, b), rows, columns = node.inputs, len(node.shape) - 2, len(node.shape) - 1
    left, right = ({i for i, n in enumerate(viewed_strides(x) or ()) if not n and x.shape[i] != 1} for x in (a, b))
    batch = (left & right) - {rows, columns}
    if node.attributes or not (batch or {rows, columns} & (left | right)) or node.size * a.shape[-1] < FEWEST_PRODUCTS:
        return None
    if batch:
        return build.broadcast(build.matmul(_first(a, *batch), _first(b, *batch)), node.shape)
    if rows in left or columns in right:
        sides = (_first(a, rows), b) if rows in left else (a, _first(b, columns))
        return build.broadcast(build.matmul(*sides), node.shape)
    if 1 in node.shape[-2:]:
        return None
    if columns in left:
        return build.matmul(_first(a, columns), build.matmul(build.constant(1, a.dtype, _first(a, rows).shape), b))
    return build.matmul(build.matmul(a, build.constant(1, b.dtype, _first(b, columns).shape)), _first(b, rows))


def _sum_of_broadcast(node: Node) -> Node | None:
    (x,), axes = node.inputs, node.attributes["axes"]
    if x.op != "broadcast" or x.dtype.kind != "f":
        return None
    small = build.reshape(x.inputs[0], (1,) * (len(x.shape) - len(x.inputs[0].shape)) + x.inputs[0].shape)
    count = math.prod([x.shape[axis] for axis in axes if small.shape[axis] == 1])
    total = build.elementwise("multiply", build.reduce("sum", small, axes), build.constant(count, x.dtype))
    return build.broadcast(total, node.shape)


def _sorted(node: Node) -> Node | None:
    """Values sort several times faster than their places do."""
    x, order = node.inputs
    routine = order.inputs[0] if order.op == "item" else order
    if routine.op != "argsort" or node.attributes["axis"] < len(x.shape) - 1:
        return None
    (keys,) = routine.inputs
    widened = keys.op == "copy" and keys.inputs[0] is x and np.can_cast(x.dtype, keys.dtype) and keys.dtype.kind == "i"
    if keys is not x and not widened:
        return None
    return build.cast(build.items(build.routine("sort", [keys], [(keys.shape, keys.dtype)]))[0], x.dtype)


def _escaped(node: Node) -> None:
    message = "an array was kept after the loop, branch or vmap that made it ended: return it from there"
    raise error(TraceError, message, node.line)


def trivial_reduction(node: Node) -> Node | None:
    """The rule for a reduction whose axes all have length one."""
    return node.inputs[0] if node.inputs[0].shape == node.shape else None


_BY_NAME = (
    (("parameter",), _escaped),
    (("reshape", "broadcast", "transpose"), _repeated_view),
    rule("x * 1", lambda x: x),
    rule("x / 1", lambda x: x),
    rule("--x", lambda x: x),
    rule("invert(invert(x))", lambda x: x),
    rule("absolute(-x)", lambda x: build.elementwise("absolute", x)),  # a sigmoid then shares work with its slope
    (("bitwise_and", "bitwise_or"), _absorbed),
    rule("where(invert(c), a, b)", lambda c, a, b: build.elementwise("where", c, b, a)),
    rule("where(1, a, b)", lambda a, b: a),
    rule("where(0, a, b)", lambda a, b: b),
    rule("where(c, a, b)", lambda c, a, b: a if a is b else None),
    (("where",), _nested_choice),
    rule("absorbing_multiply(0, x)", lambda x: build.zeros(x)),
    rule("absorbing_multiply(x, 0)", lambda x: build.zeros(x)),
    (("slice",), from_piece),
    (("gather",), _gather_of_scalar),
    (("gather",), _sorted),
    (("add",), _accumulate),
    (("matmul",), _repeating_product),
    (("sum",), _sum_of_broadcast),
    (("concatenate",), lambda node: node.inputs[0] if len(node.inputs) == 1 else None),
)


_BY_ROWS = ((("add", "subtract"), sparse_sum), (("sum", "max", "min"), sparse_reduction))


@functools.lru_cache(maxsize=2)
def _rules(primitives: tuple[str, ...], by_rows: bool) -> Rules:
    """They are listed again when a primitive has been added."""
    return table(
        (PRIMITIVES.keys() - named("several"), _empty),
        (named("view"), _view_of_scalar),
        (named("elementwise"), _fold),
        (named("reduction"), trivial_reduction),
        *_BY_NAME,
        *_BY_ROWS * by_rows,
    )


def simplify(graph: Graph, by_rows: bool = True) -> Graph:
    """Also drops the checks that cannot fail, and the writes that change nothing."""
    graph = rewrite(graph, _rules(tuple(PRIMITIVES), by_rows))
    graph.checks = [x for x in dict.fromkeys(graph.checks) if x.op != "check" or constant_value(x.inputs[0]) != 0]
    graph.writes = {
        variable: node
        for variable, node in graph.writes.items()
        if node.size and node.attributes.get("variable") is not variable
    }
    return graph
