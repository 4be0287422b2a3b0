"""Removes the loops that another repeats, and turns a branch with two cheap sides into `where`, which fuses."""

import functools
from collections.abc import Iterable, Mapping

from jitgrad.graph import build
from jitgrad.graph.body import Body, Nodes, bodies_of
from jitgrad.graph.extension import merged
from jitgrad.graph.node import Graph, Node, ancestors, building
from jitgrad.lower.loops.scans import copied_with, placeholder
from jitgrad.lower.simplify import simplify
from jitgrad.trace.scope import setting

_MOST_WORK = 48  # cheap operations, in both sides together, that cost less than a jump that is mispredicted
_COSTLY = 12  # what any other elementwise operation counts for


def opened(body: Body, results: Iterable[int] | None = None) -> Graph:
    """A body, or the part of it that gives some results, as a simplified graph."""
    parameters = [placeholder(x.shape, x) for x in body.parameters]
    values, checks = body.applied(parameters)
    return simplify(Graph(parameters, values if results is None else [values[i] for i in results], {}, checks))


def with_outputs(graph: Graph, nodes: Nodes, changes: Mapping[Node, tuple[Node | None, Nodes]]) -> Graph:
    """The graph with other values for the items of some control nodes, each with the node that gives them, if any."""
    bundles = {x: build.bundle(outputs, *filter(None, [new])) for x, (new, outputs) in changes.items()}
    found = copied_with(nodes, bundles)
    failing = {x for x, (new, _) in changes.items() if new and any(body.checks for body in bodies_of(new).values())}
    checks = [
        found[x].inputs[-1] if x in failing else found[x] for x in graph.checks if x in failing or x not in changes
    ]
    graph = graph.map(found.__getitem__)
    graph.checks = checks
    return simplify(graph)


def _work(x: Node) -> float:
    if x.primitive.view or not x.inputs:
        return 0
    if x.primitive.elementwise or x.op == "gather":
        return x.size * (1 if x.primitive.cheap or x.op == "gather" else _COSTLY)
    return _MOST_WORK + 1


def _selected(node: Node, if_true: Body, if_false: Body) -> list[Node] | None:
    """No elementwise op can fail, and indices are clipped, so the side that is not chosen may run."""
    if sum(map(_work, [*if_true.nodes, *if_false.nodes])) + sum(y.size for y in if_true.results) > _MOST_WORK:
        return None
    condition, *inputs = node.inputs
    with setting(building, line=node.line):
        sides = zip(if_true.applied(inputs)[0], if_false.applied(inputs)[0])
        return [build.elementwise("where", condition, a, b) for a, b in sides]


def flattened(graph: Graph) -> Graph:
    """The graph must be simplified. Its bodies will be too."""

    @functools.cache
    def flat_body(body: Body) -> Body:
        inner = flat(opened(body))
        return Body(inner.arguments, inner.results, inner.checks)

    def changed(node: Node) -> tuple[Node | None, Nodes]:
        bodies = {name: flat_body(body) for name, body in bodies_of(node).items()}
        if node.op == "cond" and (outputs := _selected(node, **bodies)) is not None:
            return None, outputs
        new = Node(node.op, node.inputs, (), node.dtype, {**node.attributes, **bodies}, node.line)
        return new, build.items(new)

    def flat(graph: Graph) -> Graph:
        if not any(x.primitive.control for x in ancestors(graph.roots)):
            return graph
        graph = graph.map(dict(zip(graph.roots, merged(graph.roots))).__getitem__)
        nodes = ancestors(graph.roots)
        return with_outputs(graph, nodes, {x: changed(x) for x in nodes if x.primitive.control})

    return flat(graph)
