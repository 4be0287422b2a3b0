"""Turns a graph into work: nodes that compute, each reading others through strides.

Views vanish into the strides. Copies appear where strides cannot do: for a reshape across a gap, before an update
of an array that is still needed, for results and writes to Variables, and for what a check reads.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jitgrad.graph.node import Graph, Node, ancestors
from jitgrad.graph.primitive import Primitive
from jitgrad.lower.layout import Layout, contiguous, is_ordered, through_view
from jitgrad.lower.rewrite import count_uses

Primitive("empty")  # memory that holds anything
Primitive("put", update=True)  # the opposite of `gather`, for indices that do not repeat
Primitive("join", update=True)  # an array that its inputs fill exactly, each in one of its `windows`

GENERATED = frozenset({"constant", "iota"})  # leaves that kernels compute, with no memory behind them
UPDATES = frozenset({"place", "put", "scatter", "join"})  # these change their first input's memory


class Read(NamedTuple):
    """An input, as a view of a leaf or of a node that computes."""

    source: Node
    layout: Layout


@dataclass
class Work:
    """A graph with no views left in it."""

    arguments: list[Node]
    checks: list[Node]  # in program order
    reads: dict[Node, list[Read]] = field(default_factory=dict)  # for each computing node, in order, one an input
    results: dict[Node, Node] = field(default_factory=dict)  # the node that fills each result, and the result
    writes: dict[Node, Any] = field(default_factory=dict)  # the node that fills each Variable, and the Variable


def _whole(node: Node) -> Read:
    return Read(node, contiguous(node.shape))


def _empty(like: Node) -> Node:
    return Node("empty", (), like.shape, like.dtype)


class _Materialiser:
    def __init__(self, graph: Graph) -> None:
        nodes = ancestors(graph.roots)
        self.work = Work(graph.arguments, graph.checks)
        self._uses = count_uses(graph.roots, nodes)
        self._found: dict[Node, Read] = {}
        for node in nodes:
            self._found[node] = self._read(node)

    def _compute(self, node: Node, reads: list[Read]) -> Read:
        self.work.reads[node] = reads
        return _whole(node)

    def copied(self, x: Node) -> Read:
        return self._compute(Node("copy", (x,), x.shape, x.dtype, line=x.line), [self._found[x]])

    def _is_generated(self, x: Node) -> bool:
        return self._found[x].source.op in GENERATED

    def _in_memory(self, x: Node) -> Read:
        return self.copied(x) if self._is_generated(x) else self._found[x]

    def _owned(self, x: Node) -> Read:
        """`x` in memory that nothing else needs."""
        computed = x.inputs and not x.primitive.view and x.op not in ("item", "barrier")
        return self._found[x] if x.op == "empty" or (self._uses[x] == 1 and computed) else self.copied(x)

    def _compact(self, x: Node) -> Read:
        """`x` in memory, in C order."""
        if not x.size:
            return _whole(_empty(x))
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
        memory, parts = _whole(_empty(node)), []
        for piece, window in zip(node.inputs, node.attributes["windows"]):
            update = Node(
                "place", (memory.source, piece), node.shape, node.dtype, {"window": window, "add": False}, node.line
            )
            parts.append(self._compute(update, [memory, self._found[piece]]))
        return self._compute(node.with_inputs(tuple(part.source for part in parts)), parts)

    def _input(self, node: Node, position: int) -> Read:
        x = node.inputs[position]
        if node.primitive.several:
            any_strides = node.primitive.strided
            return self._strided(x) if any_strides else self._compact(x)
        if node.op == "check":
            return self.copied(x)
        if node.op == "matmul" or (node.op == "gather" and position == 0):
            return self._in_memory(x)
        return self._owned(x) if node.op in UPDATES and position == 0 else self._found[x]

    def _read(self, node: Node) -> Read:
        if not node.primitive.several and not (node.inputs and node.size):
            return _whole(node)
        if node.primitive.view:
            return self._view(node)
        if node.op == "barrier" and self._found[node.inputs[0]].source not in self.work.reads:
            return self._found[node.inputs[0]]  # no kernel made it, so there is none to keep apart from
        if node.op == "join":
            return self._joined(node)
        return self._compute(node, [self._input(node, position) for position in range(len(node.inputs))])

    def filler(self, result: Node, routines_fill_results: bool) -> Node:
        """The node that writes a result's memory: the one that computes it, if that can."""
        if not result.size:
            return _empty(result)
        source, layout = self._found[result]
        pinned = source.op == "item" and not (routines_fill_results and source.inputs[0].primitive.routine)
        free = source in self.work.reads and source not in self.work.results and not pinned
        is_all = source.size == result.size and is_ordered(layout, result.shape)
        return source if free and is_all else self.copied(result).source


def materialise(graph: Graph, routines_fill_results: bool) -> Work:
    """The work of a graph that has been simplified and expanded."""
    materialiser = _Materialiser(graph)
    work = materialiser.work
    for result in graph.results:
        work.results[materialiser.filler(result, routines_fill_results)] = result
    work.writes = {materialiser.copied(value).source: variable for variable, value in graph.writes.items()}
    return work
