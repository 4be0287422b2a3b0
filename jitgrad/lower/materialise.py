"""Turns a graph into work: nodes that compute, each reading others through strides.

Views vanish into the strides. Copies appear where strides cannot do: for a reshape across a gap, before an update
of an array that is still needed, for results and writes to Variables, and for what a check reads.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jitgrad.graph import build
from jitgrad.graph.node import Graph, Node, ancestors
from jitgrad.graph.routines import STRIDED
from jitgrad.lower.layout import Layout, contiguous, is_ordered, squeezed, through_view

GENERATED = frozenset({"constant", "iota"})  # leaves that kernels compute, with no memory behind them
UPDATES = frozenset({"place", "put", "scatter", "join"})  # these change their first input's memory


class Read(NamedTuple):
    source: Node
    layout: Layout


@dataclass
class Work:
    arguments: list[Node]
    checks: list[Node]  # in program order
    reads: dict[Node, list[Read]] = field(default_factory=dict)  # for each computing node, in order, one an input
    results: dict[Node, Node] = field(default_factory=dict)  # the node that fills each result, and the result
    writes: dict[Node, Any] = field(default_factory=dict)  # the node that fills each Variable, and the Variable


def _whole(node: Node) -> Read:
    return Read(node, contiguous(node.shape))


def _is_all(source: Node, layout: Layout, view: Node) -> bool:
    return source.size == view.size and is_ordered(layout, view.shape)


def materialise(graph: Graph, routines_fill_results: bool = False) -> Work:
    work = Work(graph.arguments, graph.checks)
    nodes = ancestors(graph.roots)
    uses = Counter([*graph.roots, *(x for node in nodes for x in node.inputs)])
    found: dict[Node, Read] = {}

    def compute(node: Node, reads: list[Read]) -> Read:
        work.reads[node] = reads
        return _whole(node)

    def copied(x: Node) -> Read:
        return compute(Node("copy", (x,), x.shape, x.dtype, line=x.line), [found[x]])

    def in_memory(x: Node) -> Read:
        return copied(x) if found[x].source.op in GENERATED else found[x]

    def owned(x: Node) -> Read:
        """`x` in memory that nothing else needs."""
        computed = x.inputs and x.op not in build.VIEWS and x.op not in ("item", "barrier")
        return found[x] if x.op == "empty" or (uses[x] == 1 and computed) else copied(x)

    def compact(x: Node) -> Read:
        """`x` in memory, in C order."""
        if not x.size:
            return _whole(Node("empty", (), x.shape, x.dtype))
        (source, layout), ordered = found[x], contiguous(x.shape)
        if source.op in GENERATED or squeezed(layout.strides, x.shape) != squeezed(ordered.strides, x.shape):
            return copied(x)
        return Read(source, Layout(layout.offset, ordered.strides))

    def stored(x: Node) -> Read:
        """`x` in memory, with any strides. A broadcast is not written out."""
        if x.op != "broadcast" or found[x].source.op not in GENERATED:
            return in_memory(x)
        source, layout = copied(x.inputs[0])
        return Read(source, through_view(layout, x) or layout)

    def joined(node: Node) -> Read:
        """Each piece is placed by itself. The join, which is no instruction, only waits for them all."""
        memory, parts = _whole(Node("empty", (), node.shape, node.dtype)), []
        for piece, window in zip(node.inputs, node.attributes["windows"]):
            update = build.place(memory.source, piece, window)
            update.line = node.line
            parts.append(compute(update, [memory, found[piece]]))
        return compute(node.with_inputs(tuple(part.source for part in parts)), parts)

    for node in nodes:
        if node.op in build.SEVERAL:
            any_strides = node.op == "routine" and node.attributes["name"] in STRIDED
            found[node] = compute(node, list(map(stored if any_strides else compact, node.inputs)))
        elif not node.inputs or not node.size:
            found[node] = _whole(node)
        elif node.op in build.VIEWS:
            source, layout = found[node.inputs[0]]
            strided = through_view(layout, node)
            found[node] = Read(source, strided) if strided else Read(copied(node.inputs[0]).source, _whole(node).layout)
        elif node.op == "barrier" and found[node.inputs[0]].source not in work.reads:
            found[node] = found[node.inputs[0]]  # no kernel made it, so there is none to keep apart from
        elif node.op == "join":
            found[node] = joined(node)
        elif node.op in ("matmul", "check"):
            found[node] = compute(node, list(map(in_memory if node.op == "matmul" else copied, node.inputs)))
        else:
            first = owned if node.op in UPDATES else in_memory if node.op == "gather" else found.__getitem__
            found[node] = compute(node, [first(node.inputs[0]), *(found[x] for x in node.inputs[1:])])

    for result in graph.results:
        source, layout = found[result]
        pinned = source.op == "item" and not (routines_fill_results and source.inputs[0].op == "routine")
        if not result.size:
            source = Node("empty", (), result.shape, result.dtype)
        elif source not in work.reads or source in work.results or pinned or not _is_all(source, layout, result):
            source = copied(result).source
        work.results[source] = result
    work.writes = {copied(value).source: variable for variable, value in graph.writes.items()}
    return work
