"""Turns a graph into work: nodes that compute, each reading others through strides.

Views vanish into the strides. Copies appear where strides cannot do: for a reshape across a gap, before an update
of an array that is still needed, for results and writes to Variables, and for what a check reads. A long
reduction is split here too, since how it is best split depends on the order in memory that `arrange` has chosen.
"""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from jitgrad.graph.node import Graph, Node, ancestors, new_node
from jitgrad.graph.symbolic import maximum, minimum
from jitgrad.lower.layout import Layout, contiguous, is_ordered, squeezed, through_view
from jitgrad.lower.primitives import empty
from jitgrad.lower.rewrite import count_uses
from jitgrad.lower.tuning import Tuning

_STEPS_OF_A_SUM, _FEW_PARTS = 16, 16


class Read(NamedTuple):
    """An input, as a view of a leaf or of a node that computes."""

    source: Node
    layout: Layout


@dataclass
class Work:
    """A graph with no views left in it."""

    arguments: list[Node]
    checks: list[Node]  # in program order
    long_kernel: int  # the most nodes in a kernel over many elements, if that is more than in any other
    reads: dict[Node, list[Read]] = field(default_factory=dict)  # for each computing node, in order, one an input
    results: dict[Node, Node] = field(default_factory=dict)  # the node that fills each result, and the result
    writes: dict[Node, object] = field(default_factory=dict)  # the node that fills each Variable or carry, and that


def _whole(node: Node) -> Read:
    return Read(node, contiguous(node.shape))


def _parts(tuning: Tuning, reduction: Node, steps: int) -> int:
    """A sum is apt to share its kernel with all the `steps` of its input's shape, and many are worth more threads."""
    (x,), axes = reduction.inputs, reduction.attributes["axes"]
    along_rows = max([i for i, length in enumerate(x.shape) if length > 1]) in axes
    length, weight = x.size // reduction.size, min(steps, tuning.long_kernel) // _STEPS_OF_A_SUM
    parts = tuning.reduction_parts(reduction.size, length, along_rows)
    if weight > 2 and along_rows and parts < _FEW_PARTS:
        parts = minimum(tuning.reduction_parts(reduction.size, length * weight, along_rows), _FEW_PARTS)
    return minimum(parts, functools.reduce(maximum, [x.shape[axis] for axis in axes])) if parts > 1 else 1


class _Materialiser:
    def __init__(self, graph: Graph, tuning: Tuning) -> None:
        nodes, self._tuning = ancestors(graph.roots), tuning
        self.work = Work(graph.arguments, graph.checks, tuning.long_kernel)
        self._uses = count_uses(graph.roots, nodes)
        self._steps = Counter([squeezed(x.shape, x.shape) for x in nodes if x.primitive.elementwise])
        self._found: dict[Node, Read] = {}
        for node in nodes:
            self._found[node] = self._read(node)

    def _compute(self, node: Node, reads: list[Read]) -> Read:
        self.work.reads[node] = reads
        return Read(node, contiguous(node.shape))

    def copied(self, x: Node) -> Read:
        return self._compute(new_node("copy", (x,), x.shape, x.dtype, {}, x.line), [self._found[x]])

    def _is_generated(self, x: Node) -> bool:
        return self._found[x].source.primitive.generated

    def _in_memory(self, x: Node) -> Read:
        return self.copied(x) if self._is_generated(x) else self._found[x]

    def _owned(self, x: Node) -> Read:
        """`x` in memory that nothing else needs."""
        y = x.inputs[0] if x.op == "reshape" and self._uses[x] == 1 and x.inputs[0].primitive.update else x
        computed = y.op == "join" or (y in self.work.reads and y.op not in ("item", "barrier"))
        return self._found[x] if x.op == "empty" or (computed and self._uses[y] == 1) else self.copied(x)

    def _compact(self, x: Node) -> Read:
        """`x` in memory, in C order."""
        if not x.size:
            return _whole(empty(x))
        source, layout = self._found[x]
        if self._is_generated(x) or not is_ordered(layout, x.shape):
            return self.copied(x)
        return Read(source, Layout(layout.offset, contiguous(x.shape).strides))

    def _strided(self, x: Node) -> Read:
        """`x` in memory, with any strides. A broadcast is not written out."""
        if x.op != "broadcast" or not self._is_generated(x):
            return self._in_memory(x)
        source, layout = self.copied(x.inputs[0])
        return Read(source, through_view(layout, x) or layout)

    def _view(self, view: Node) -> Read:
        source, layout = self._found[view.inputs[0]]
        if strided := through_view(layout, view):
            return Read(source, strided)
        return Read(self.copied(view.inputs[0]).source, contiguous(view.shape))

    def _joined(self, node: Node) -> Read:
        """Each piece is placed by itself. The join, which is no instruction, only waits for them all."""
        memory, parts = _whole(empty(node)), []
        if node.attributes["interleaved"]:
            update = Node("zip", (memory.source, *node.inputs), node.shape, node.dtype, node.attributes, node.line)
            return self._compute(update, [memory, *map(self._found.__getitem__, node.inputs)])
        for piece, window in zip(node.inputs, node.attributes["windows"]):
            update = Node(
                "place", (memory.source, piece), node.shape, node.dtype, {"window": window, "add": False}, node.line
            )
            parts.append(self._compute(update, [memory, self._found[piece]]))
        return self._compute(node.with_inputs(tuple(part.source for part in parts)), parts)

    def _reduced(self, node: Node) -> Read:
        """In parts along a new first axis, if the backend asks for that, and then over the parts."""
        (x,) = node.inputs
        reads, parts = [self._found[x]], _parts(self._tuning, node, self._steps[squeezed(x.shape, x.shape)])
        if parts < 2:
            return self._compute(node, reads)
        attributes = {**node.attributes, "parts": parts}
        partials = new_node(node.op, node.inputs, (parts, *node.shape), node.dtype, attributes, node.line)
        total = new_node(node.op, (partials,), (1, *node.shape), node.dtype, {"axes": (0,)}, node.line)
        self._compute(total, [self._compute(partials, reads)])
        return Read(total, contiguous(node.shape))

    def _inputs(self, node: Node) -> list[Read]:
        primitive = node.primitive
        if primitive.several:
            return list(map(self._strided if primitive.strided else self._compact, node.inputs))
        if primitive.product or node.op == "check":
            return list(map(self._in_memory if primitive.product else self.copied, node.inputs))
        reads = [self._found[x] for x in node.inputs]
        if primitive.update or primitive.indexed:
            reads[0] = (self._owned if primitive.update else self._in_memory)(node.inputs[0])
        return reads

    def _read(self, node: Node) -> Read:
        primitive = node.primitive
        if not primitive.several and (not node.inputs or 0 in node.shape):
            return _whole(node)
        if primitive.view:
            return self._view(node)
        if primitive.reduction:
            return self._reduced(node)
        if node.op == "barrier" and self._found[node.inputs[0]].source not in self.work.reads:
            return self._found[node.inputs[0]]  # no kernel made it, so there is none to keep apart from
        return self._joined(node) if node.op == "join" else self._compute(node, self._inputs(node))

    def filler(self, result: Node, routines_fill_results: bool) -> Node:
        """The node that writes a result's memory: the one that computes it, if that can."""
        if not result.size:
            return empty(result)
        source, layout = self._found[result]
        pinned = source.op == "item" and not (routines_fill_results and source.inputs[0].primitive.routine)
        free = source in self.work.reads and source not in self.work.results and not pinned
        is_all = source.size == result.size and is_ordered(layout, result.shape)
        return source if free and is_all else self.copied(result).source


def materialise(graph: Graph, tuning: Tuning, outermost: bool) -> Work:
    """The work of a graph that has been simplified and expanded."""
    materialiser = _Materialiser(graph, tuning)
    work = materialiser.work
    for result in graph.results:
        work.results[materialiser.filler(result, outermost and tuning.routines_fill_results)] = result
    work.writes = {materialiser.copied(value).source: variable for variable, value in graph.writes.items()}
    return work
