"""Rewrites that give the same values with less work, on any backend."""

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.elementwise import ELEMENTWISE, REDUCTIONS, neutral
from jitgrad.graph.evaluate import evaluate
from jitgrad.graph.node import Graph, Node
from jitgrad.graph.patterns import constant_value, rule, table
from jitgrad.graph.primitive import PRIMITIVES
from jitgrad.lower.rewrite import rewrite


def _unbroadcast(x: Node) -> Node:
    """Every view of a scalar is rewritten as one broadcast, so no rule needs to walk down a chain of views."""
    return x.inputs[0] if x.op == "broadcast" else x


def _empty(node: Node) -> Node | None:
    """With this rule, no kernel meets an axis of length zero."""
    if not node.size:
        return None if constant_value(node) == 0 else build.constant(0, node.dtype, node.shape)
    if all(x.size for x in node.inputs):
        return None
    if node.op in ("place", "scatter"):
        return node.inputs[0]
    if node.op == "concatenate":
        return build.concatenate([x for x in node.inputs if x.size], node.attributes["axis"])
    return build.constant(neutral(node.op, node.dtype) if node.op in REDUCTIONS else 0, node.dtype, node.shape)


def _view_of_scalar(node: Node) -> Node | None:
    base = _unbroadcast(node.inputs[0])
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
    if any(x.op != "broadcast" for x in node.inputs):
        return None
    shape = np.broadcast_shapes(*(x.inputs[0].shape for x in node.inputs))
    if shape == node.shape:
        return None
    inputs = tuple(build.broadcast(x.inputs[0], shape) for x in node.inputs)
    return build.broadcast(Node(node.op, inputs, shape, node.dtype, line=node.line), node.shape)


def _fold(node: Node) -> Node | None:
    return build.constant(evaluate(node), node.dtype) if all(x.op == "constant" for x in node.inputs) else None


def _zero_at_kink(x: Node, z: Node, nan: Node, y: Node) -> Node | None:
    """The gradient of `abs` or `hypot`, now that nothing will differentiate it."""
    zero, vanishes = build.zeros(y), x is z or (x.op == "hypot" and z in x.inputs)
    return build.elementwise("where", build.elementwise("equal", x, zero), zero, y) if vanishes else None


def _accumulate(node: Node) -> Node | None:
    """Adds a sparse gradient into a running total, so that n pieces cost n and not n times the whole."""
    for total, sparse in (node.inputs, node.inputs[::-1]):
        if sparse.op in ("place", "scatter") and constant_value(sparse.inputs[0]) == 0:
            if sparse.op == "scatter":
                return sparse.with_inputs((total, *sparse.inputs[1:]))
            return build.place(total, sparse.inputs[1], sparse.attributes["window"], add=True)
    return None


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


_RULES = table(
    ([name for name, x in PRIMITIVES.items() if not x.several], _empty),
    (("parameter",), _escaped),
    ([name for name, x in PRIMITIVES.items() if x.view], _view_of_scalar),
    (("reshape", "broadcast", "transpose"), _repeated_view),
    (ELEMENTWISE, _fold),
    (ELEMENTWISE, _before_broadcast),
    rule("x * 1", lambda x: x),
    rule("x / 1", lambda x: x),
    rule("--x", lambda x: x),
    rule("invert(invert(x))", lambda x: x),
    rule("absolute(-x)", lambda x: build.elementwise("absolute", x)),  # a sigmoid then shares work with its slope
    rule("bitwise_and(a, b)", lambda a, b: a if a is b else None),
    rule("bitwise_or(a, b)", lambda a, b: a if a is b else None),
    rule("where(invert(c), a, b)", lambda c, a, b: build.elementwise("where", c, b, a)),
    rule("where(1, a, b)", lambda a, b: a),
    rule("where(0, a, b)", lambda a, b: b),
    rule("where(c, a, b)", lambda c, a, b: a if a is b else None),
    rule("absorbing_multiply(0, x)", lambda x: build.zeros(x)),
    rule("absorbing_multiply(x, 0)", lambda x: build.zeros(x)),
    rule("where(equal(x, 0), absorbing_multiply(expm1(z), nan), y)", _zero_at_kink),
    (("gather",), _sorted),
    (("add",), _accumulate),
    (REDUCTIONS, trivial_reduction),
    (("concatenate",), lambda node: node.inputs[0] if len(node.inputs) == 1 else None),
)


def simplify(graph: Graph) -> Graph:
    """Also drops the checks that cannot fail, and the writes that change nothing."""
    graph = rewrite(graph, _RULES)
    graph.checks = [x for x in dict.fromkeys(graph.checks) if x.op != "check" or constant_value(x.inputs[0]) != 0]
    graph.writes = {
        variable: node
        for variable, node in graph.writes.items()
        if node.size and node.attributes.get("variable") is not variable
    }
    return graph
