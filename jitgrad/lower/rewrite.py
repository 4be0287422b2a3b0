"""Applies a table of rewrite rules to a graph, sharing common subexpressions and dropping dead code as it goes."""

from collections import Counter
from collections.abc import Hashable, Iterable

from jitgrad.graph.evaluate import computed, needed
from jitgrad.graph.node import Graph, Node, building
from jitgrad.graph.patterns import Rules, replaced


def signature(node: Node) -> Hashable:
    """Equal for nodes that compute the same from the same inputs."""
    if node.op == "constant":
        return node.dtype, node.attributes["value"].tobytes()  # bytes tell -0.0 from 0.0, and match NaN
    if node.op in ("argument", "captured", "variable", "empty"):
        return node
    return node.op, node.inputs, node.dtype, *node.attributes.values()


def count_uses(roots: Iterable[Node], nodes: Iterable[Node]) -> Counter[Node]:
    """How often each node is a root, or an input of one of the nodes."""
    return Counter([*roots, *(x for node in nodes for x in node.inputs)])


def rewrite(graph: Graph, rules: Rules) -> Graph:
    """Each node takes the first of its op's rules that applies, and what that makes is rewritten in turn."""
    done: dict[Node, Node] = {}
    known: dict[Hashable, Node] = {}

    def visit(original: Node) -> Node:
        """Recurses only into the few nodes that a rule has just made."""
        if original not in done and (under := computed(original)) is not original:
            done[original] = visit(under)
        elif original not in done:
            # Even an unchanged node is made anew, so that numbers keep the order in which the work was written.
            node = original.with_inputs(tuple(map(visit, original.inputs)))
            key = signature(node)
            if key not in known:
                building.line = node.line
                replacement = replaced(node, rules)
                building.line = None
                known[key] = node if replacement is None else visit(replacement)
            done[original] = done[known[key]] = known[key]
        return done[original]

    try:
        for node in needed(graph.roots, ())[0]:
            visit(node)
        return graph.map(visit)
    finally:
        building.line = None
