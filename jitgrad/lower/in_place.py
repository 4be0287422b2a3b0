"""Writes to small parts of large arrays, made in the arrays' own memory so that each costs only its part.

The program is cut into stages as a loop's body is. Such a write may come before a check, so `undo` logs it.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.body import bodies_of, copied
from jitgrad.graph.buffers import earlier, lineage
from jitgrad.graph.node import Graph, Node, ancestors
from jitgrad.graph.primitives.leaves import Table
from jitgrad.graph.primitives.markers import Marker
from jitgrad.graph.sizes import Size
from jitgrad.lower.loops.control import Blocks, Lowering
from jitgrad.lower.loops.updates import stages, state
from jitgrad.lower.program import Buffer, Program, whole
from jitgrad.lower.undo import with_undo_log

SMALLEST = 4096  # elements: a shorter array is as quick to copy
STAGE = 256  # elements that could be copied in the time that one more stage takes
STEP = 8  # and in the time that a step of a loop takes to log a write

# A result that is the new value of its second input, a plain array. If it is made in place, the result is empty.
Marker("stored")


def _cost(x: Node, overhead: int) -> Size:
    """Of making this version in place, in elements copied. A `while` counts as one step."""
    total = 0
    while step := earlier(x):
        if x.op == "item" and (node := x.inputs[0]).primitive.control:
            bodies = [body for name, body in bodies_of(node).items() if name != "test"]
            each = max(_cost(body.results[x.attributes["index"]], STEP) for body in bodies)
            total += overhead + each * node.attributes.get("length", 1)
        elif x.primitive.update:
            total += overhead + 4 * step[1]
        x = step[0]
    return total


def _owner(leaf: Node) -> Any:
    """The key of a leaf among a graph's writes."""
    return leaf.attributes.get("variable", leaf)


def is_partial(value: Node, owner: Any) -> bool:
    """Whether an array's new value is worth making in place. Its owner is a Variable, or the leaf of a plain array."""
    return value.size >= SMALLEST and _owner(lineage(value).origin) is owner and _cost(value, STAGE) <= value.size


def _buffer(leaf: Node) -> Buffer:
    source = leaf.attributes.get("source")
    origin = source.array if source else leaf.attributes.get("variable")
    return Buffer(-1, leaf.op, leaf.shape, leaf.dtype, origin, constant=isinstance(source, Table))


def destinations(graph: Graph) -> dict[int, Node]:
    """The results that may be written over a leaf, by their places. No other leaf may look at that memory."""
    stored = {i: x for i, x in enumerate(graph.results) if x.op == "stored"}
    arrays = {x: x.attributes["source"].array for x in ancestors(graph.roots) if x.op == "captured"} if stored else {}

    def is_alone(leaf: Node, array: np.ndarray) -> bool:
        others = (y for x, y in arrays.items() if x is not leaf)
        return arrays.get(leaf) is array and not any(np.may_share_memory(array, y) for y in others)

    leaves = {i: (x.inputs[1], x.attributes["array"]) for i, x in stored.items()}
    return {i: leaf for i, (leaf, array) in leaves.items() if leaf.op == "argument" or is_alone(leaf, array)}


def staged(graph: Graph, stored: dict[int, Node], lower: Lowering) -> Program | None:
    """The program of a simplified graph, unless nothing in it is to be written in place."""
    stored = {i: leaf for i, leaf in stored.items() if is_partial(graph.results[i], leaf)}
    plain = {leaf: graph.results[i] for i, leaf in stored.items()}
    partial = [*(x for x, value in graph.writes.items() if is_partial(value, x)), *plain]
    if not (partial and lower.tuning.can_undo):
        return None
    values = [build.constant(0, x.dtype, (0,)) if i in stored else x for i, x in enumerate(graph.results)]
    graph = replace(graph, results=values, writes=graph.writes | plain)
    leaves = [x for x in ancestors(graph.roots) if x.op in ("variable", "captured")]
    buffers = {_owner(x): _buffer(x) for x in (*graph.arguments, *leaves, *plain)}
    for variable, value in graph.writes.items():
        buffers.setdefault(variable, Buffer(-1, "variable", value.shape, value.dtype, variable))
    given = {x: Node("argument", (), x.shape, x.dtype) for x in buffers if isinstance(x, Node) and x not in plain}
    nodes = {owner: given.get(owner) or state(buffer) for owner, buffer in buffers.items()}
    found = copied(graph.roots, {x: nodes[_owner(x)] for x in (*graph.arguments, *leaves)})
    results = [Buffer(-1, "result", x.shape, x.dtype) for x in graph.results]
    body = graph.map(found.__getitem__)
    body.writes = {buffers[owner]: value for owner, value in body.writes.items()}
    blocks = Blocks(lower, list(given.values()), [whole(buffers[x]) for x in given])
    early = [buffers[x] for x in partial]
    instructions, undo = with_undo_log(blocks.staged(stages(body, results, early)), early)
    used = [buffer for instruction in instructions for buffer, _, _ in instruction.accesses if buffer]
    return Program(
        list(dict.fromkeys([*(buffers[x] for x in graph.arguments), *results, *used])), instructions, undo=undo
    )
