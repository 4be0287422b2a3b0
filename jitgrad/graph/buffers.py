"""Buffers: arrays of which each step of a loop reads or writes only a small part.

Nodes never change, so a buffer is a chain of versions, each an update of the one before. Gradients and lowering both
follow that chain, so that a step costs what it touches.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jitgrad.graph import build
from jitgrad.graph.body import Body, bodies_of, carry_count, offset_of
from jitgrad.graph.node import Node
from jitgrad.graph.patterns import Steps, fact
from jitgrad.graph.sizes import Shape, Size, with_length

SMALLEST = 16  # elements: a shorter array is as quick to copy
_LONGEST_SUM = 32  # bounds the walk down a chain of scatters


class Lineage(NamedTuple):
    origin: Node  # the first version
    written: Size  # the elements changed since then, counting one step of each loop


def _is_small_part(part: Size, array: Node) -> bool:
    return array.size >= max(SMALLEST, 4 * part)


def updated_input(node: Node, index: int) -> tuple[int, Size] | None:
    """For an output of a control node: the input of which it is a later version, and the elements changed."""
    bodies = [body for name, body in bodies_of(node).items() if name != "test"]
    found = [lineage(body.results[index]) for body in bodies]
    places = {body.parameters.index(x) if x in body.parameters else -1 for body, (x, _) in zip(bodies, found)}
    place, is_loop = min(places), node.op in ("scan", "while")
    if len(places) > 1 or place < 0 or (is_loop and not place == index < carry_count(node)):
        return None
    return place + offset_of(node), max(x.written for x in found)


def earlier(x: Node) -> tuple[Node, Size] | None:
    """The version before this one, and the elements changed since."""
    if x.primitive.update and x.op != "join":
        return x.inputs[0], x.inputs[-1].size
    if x.op == "reshape" or (x.primitive.marker and x.op != "transient"):
        return x.inputs[0], 0
    if x.op == "item" and (node := x.inputs[0]).op == "bundle":
        return node.inputs[x.attributes["index"]], 0
    if x.op == "item" and node.primitive.control and (update := updated_input(node, x.attributes["index"])):
        return node.inputs[update[0]], update[1]
    return None


@fact
def lineage(x: Node) -> Steps[Lineage]:
    """Follows updates, reshapes and markers back, also through loops and branches."""
    if not (step := earlier(x)):
        return Lineage(x, 0)
    origin, before = yield step[0]
    return Lineage(origin, before + step[1])


def is_buffer(carry: Node, following: Node) -> bool:
    """Whether a step makes the next value of a carry by changing a small part of it."""
    origin, written = lineage(following)
    return origin is carry and following is not carry and _is_small_part(written, carry)


def _picked(body: Body) -> Iterator[Node]:
    for x in body.nodes:
        picks = x.primitive.indexed or x.op in ("slice", "place")
        if x.primitive.control:
            yield from (x.inputs[i] for i in picked_inputs(x))
        elif picks and _is_small_part((x.inputs[-1] if x.primitive.update else x).size, x.inputs[0]):
            yield x.inputs[0]


def picked_inputs(node: Node) -> set[int]:
    """The inputs of a control node of which its bodies read or write small parts."""
    found = set()
    for body in bodies_of(node).values():
        origins = {lineage(x).origin for x in _picked(body)}
        found |= {i for i, x in enumerate(body.parameters, offset_of(node)) if x in origins}
    return found


def _is_scattered(x: Node, shape: Shape) -> bool:
    """Whether it is zeros with a few scatters into them. A mask may vary along fewer axes than its sum, of `shape`."""
    scattered = False
    for _ in range(_LONGEST_SUM):
        if x.op == "reshape" and x.shape == shape:
            shape = x.inputs[0].shape
        elif x.op == "scatter" and x.shape[x.attributes["axis"]] == shape[x.attributes["axis"]]:
            scattered = True
        else:
            break
        x = x.inputs[0]
    return scattered and build.is_constant(x, 0)


def _onto(total: Node, x: Node) -> Node:
    if build.is_constant(x, 0):
        return total
    if x.op == "reshape":
        return build.reshape(_onto(build.reshape(total, x.inputs[0].shape), x.inputs[0]), x.shape)
    (base, *operands), axis = x.inputs, x.attributes["axis"]
    shape = with_length(total.shape, axis, operands[0].shape[axis])
    index, values = (build.broadcast(y, shape) for y in operands)
    return build.scatter(_onto(total, base), index, values, axis)


def summed(a: Node, b: Node) -> Node:
    """`a + b`, or for masks `a | b`. What was scattered into zeros is scattered into the other side instead."""
    shape = a.shape if a.shape == b.shape else build.common_shape(a.shape, b.shape)
    for total, x in ((a, b), (b, a)):
        if _is_scattered(x, shape):
            return _onto(build.broadcast(total, shape), x)
    return build.elementwise("bitwise_or" if a.dtype == build.BOOL else "add", a, b)
