"""The rows or columns of a mask that have a selected element.

To find them in a mask of data takes a pass over it, and ReLU makes such a mask in front of most products. So unless
the answer is worth that, it comes from how the mask was built: rows that an index or a `where` dropped whole stay
dropped, whatever else selected among the elements of the others.
"""

import math
from collections.abc import Iterable

from jitgrad.graph import build, masks
from jitgrad.graph.masks import Mask
from jitgrad.graph.node import Node
from jitgrad.graph.sizes import Span, with_length


def any_along(mask: Mask, axes: Iterable[int], at_any_cost: bool = True) -> Mask:
    """The lines along some axes that have a selected element. Unless `at_any_cost`, there may be others among them."""
    varying = tuple(axis for axis in axes if mask and mask.shape[axis] != 1)
    if mask and varying and (at_any_cost or masks.is_static(mask)):
        return build.reduce("max", mask, varying)
    for axis in varying:
        mask = mask and _lines(mask, axis)
    return mask


def _lines(mask: Node, axis: int) -> Mask:
    """Each node keeps its answer, since the masks of a long chain are built from one another."""

    def known(x: Node, axis: int) -> Mask:
        return x if x.shape[axis] == 1 else x.memo[_lines, axis]

    pending: list[tuple[Node, int, list[tuple[Node, int]] | None]] = [(mask, axis, None)]
    while pending:
        x, along, parts = pending.pop()
        if x.shape[along] == 1 or (_lines, along) in x.memo:
            continue
        if parts is None:  # which may be new nodes, and so are asked for once
            asked = _parts(x, along)
            pending += [(x, along, asked), *((y, i, None) for y, i in asked)]
        else:
            found = _rebuilt(x, along, [known(*part) for part in parts])
            x.memo[_lines, along] = None if found and build.is_constant(found, True) else found
    return known(mask, axis)


def _parts(x: Node, axis: int) -> list[tuple[Node, int]]:
    """The masks whose lines make up those of `x`, each with its axis. There are none if the data has to be read."""
    if masks.is_static(x):
        return []
    if x.op == "broadcast":
        return [(masks.compact(x), axis)]
    if x.op == "transpose":
        return [(x.inputs[0], x.attributes["axes"][axis])]
    if x.op == "reshape":
        shape, before = x.inputs[0].shape, math.prod(x.shape[:axis])
        return [(x.inputs[0], i) for i, n in enumerate(shape) if n == x.shape[axis] and math.prod(shape[:i]) == before]
    moves_lines = x.primitive.indexed and x.attributes["axis"] != axis and masks.compact(x.inputs[1]).shape[axis] == 1
    if moves_lines or x.op in ("bitwise_and", "bitwise_or", "slice", "place"):
        return [(y, axis) for y in x.inputs if y.dtype == build.BOOL]
    return []


def _spread(lines: Mask, x: Node, axis: int) -> Node:
    """With the shape of `x` on the other axes."""
    return build.broadcast(lines or masks.uniform(True, len(x.shape)), with_length(x.shape, axis, 1))


def _rebuilt(x: Node, axis: int, parts: list[Mask]) -> Mask:
    if build.viewed(x).op == "constant":
        return masks.uniform(build.is_constant(x, True), len(x.shape))
    if masks.is_static(x):
        return masks.folded(lines := build.reduce("max", x, (axis,)), lines.number)
    if not any(parts):
        return None
    if x.op == "broadcast":
        return parts[0]
    if x.op == "bitwise_and":
        return masks.both(*parts)
    if x.op == "bitwise_or":
        return masks.union(parts)
    if x.op == "transpose":
        return parts[0] and build.transpose(parts[0], x.attributes["axes"])
    if x.op == "reshape":
        return build.reshape(_spread(parts[0], *_parts(x, axis)[0]), with_length(x.shape, axis, 1))
    base, *values = (_spread(lines, *part) for lines, part in zip(parts, _parts(x, axis)))
    if x.primitive.indexed:
        index = _spread(masks.compact(x.inputs[1]), x.inputs[1], axis)
        return build.apply(x.op, base, index, *values, **x.attributes)
    window = tuple(Span(0, 1) if i == axis else span for i, span in enumerate(x.attributes["window"]))
    if x.op == "slice":
        return build.slice_of(base, window)
    if x.inputs[1].shape[axis] == x.shape[axis] or build.is_constant(base, False):
        return build.place(base, values[0], window)
    return masks.union([parts[0], build.place(build.zeros(base), values[0], window)])
