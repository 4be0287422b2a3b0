"""Finds the carries of which a step changes only a small part, so that it need not write the rest."""

from collections.abc import Callable
from typing import NamedTuple

from jitgrad.graph import build
from jitgrad.graph.node import Graph, Node, ancestors
from jitgrad.lower.layout import Layout, contiguous, through_view
from jitgrad.lower.program import Buffer
from jitgrad.lower.rewrite import count_uses

_SMALLEST = 512  # elements: a shorter carry is written whole sooner than a second kernel starts


class Update(NamedTuple):
    """A change to an array. `apply(memory, old, *operands)` writes it into `memory`, which `old` reads."""

    base: Node
    operands: tuple[Node, ...]
    apply: Callable[..., Node]


def _chosen_row(condition: Node) -> tuple[Node, int] | None:
    """The index and the axis of a condition that is true for one position on that axis."""
    comparison = build.viewed(condition)
    if comparison.op != "equal":
        return None
    for positions, index in (comparison.inputs, comparison.inputs[::-1]):
        iota, index = build.viewed(positions), build.viewed(index)
        if iota.op != "iota" or index.size != 1 or comparison.size != iota.size:
            continue
        layout: Layout | None = contiguous(iota.shape)
        for view in (view for x in (positions, condition) for view in ancestors([x], lambda x: x.primitive.view)):
            layout = layout and through_view(layout, view)
        moving = [i for i, length in enumerate(condition.shape) if layout and layout.strides[i] and length > 1]
        if layout and len(moving) == 1 and (layout.offset, layout.strides[moving[0]]) == (0, 1):
            return build.reshape(index, ()), moving[0]
    return None


def _update(node: Node) -> Update | None:
    if node.primitive.update:
        return Update(node.inputs[0], node.inputs[1:], lambda memory, _, *rest: node.with_inputs((memory, *rest)))
    if node.op != "where" or not (chosen := _chosen_row(node.inputs[0])):
        return None
    index, axis = chosen
    shape = (*node.shape[:axis], 1, *node.shape[axis + 1 :])

    def apply(memory: Node, old: Node, index: Node, row: Node) -> Node:
        """Kernels clip an index, so one that is out of range puts back what is there."""
        first, stop = build.constant(0, build.INDEX), build.constant(node.shape[axis], build.INDEX)
        bounds = build.elementwise("greater_equal", index, first), build.elementwise("less", index, stop)
        places, inside = build.broadcast(index, shape), build.elementwise("bitwise_and", *bounds)
        row = build.elementwise("where", inside, row, build.gather(old, places, axis))
        return build.put(memory, places, row, axis)

    return Update(node.inputs[2], (index, build.gather(node.inputs[1], build.broadcast(index, shape), axis)), apply)


def partial_writes(graph: Graph) -> dict[Buffer, list[Update]]:
    """Each write that is a run of small updates of its own variable, whose results nothing else uses."""
    uses, found = count_uses(graph.roots, ancestors(graph.roots)), dict[Buffer, list[Update]]()
    for variable, node in graph.writes.items():
        updates: list[Update] = []
        while uses[node] == 1 and (update := _update(node)):
            updates.append(update)
            node = update.base
        written = sum(x.operands[-1].size for x in updates)
        is_own = node.attributes.get("variable") is variable
        if updates and is_own and node.size >= max(_SMALLEST, 4 * written):
            found[variable] = updates[::-1]
    return found
