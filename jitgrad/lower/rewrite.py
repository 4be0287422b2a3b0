"""Applies a table of rewrite rules to a graph, sharing common subexpressions and dropping dead code as it goes."""

from collections import Counter
from collections.abc import Hashable, Iterable

from jitgrad.graph.evaluate import computed, needed
from jitgrad.graph.node import Graph, Node, building, new_node
from jitgrad.graph.patterns import Rules, replaced
from jitgrad.graph.primitives.leaves import Table
from jitgrad.graph.symbolic import Symbolic


def signature(node: Node) -> Hashable:
    """Equal for nodes that compute the same from the same inputs."""
    if node.inputs or node.op == "iota":
        return node.op, node.inputs, node.dtype, *node.attributes.values()
    if node.op == "constant":
        value = node.attributes["value"]
        return node.dtype, id(value) if type(
            value
        ) is Symbolic else value.tobytes()  # bytes tell -0.0 from 0.0, and match NaN
    source = node.attributes.get("source")
    return (node.dtype, node.shape, source.array.tobytes()) if isinstance(source, Table) else node


def count_uses(roots: Iterable[Node], nodes: Iterable[Node]) -> Counter[Node]:
    """How often each node is a root, or an input of one of the nodes."""
    return Counter([*roots, *[x for node in nodes for x in node.inputs]])


def rewrite(graph: Graph, rules: Rules) -> Graph:
    """Each node takes the first of its op's rules that applies, and what that makes is rewritten in turn."""
    done: dict[Node, Node] = {}
    known: dict[Hashable, Node] = {}

    def visit(original: Node) -> Node:
        """For a node that is not done. It recurses only into the few nodes that a rule has just made."""
        op, node, attributes = original.op, original, original.attributes
        if (original.primitive.marker or op == "item") and (under := computed(original)) is not original:
            return done.setdefault(original, done.get(under) or visit(under))
        inputs = tuple([done.get(x) or visit(x) for x in original.inputs])
        key = (op, inputs, original.dtype, *attributes.values()) if inputs else signature(original)
        if not (found := known.get(key)):
            if inputs:  # even an unchanged node is made anew, so that numbers keep the order of the work
                node = new_node(op, inputs, original.shape, original.dtype, attributes, original.line)
            found = node
            if op in rules:
                building.line = node.line
                if replacement := replaced(node, rules):
                    found = done.get(replacement) or visit(replacement)
            known[key] = done[found] = found
        done[original] = found
        return found

    line = building.line
    try:
        for node in needed(graph.roots, ())[0]:
            if node not in done:
                visit(node)
        return graph.map(lambda x: done.get(x) or visit(x))
    finally:
        building.line = line
