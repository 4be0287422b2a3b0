"""Drops from loops and branches, at every depth, the values that nothing uses and the inputs that only those need."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from jitgrad.graph import build
from jitgrad.graph.body import Body, Nodes, bodies_of, carry_count, offset_of, sections
from jitgrad.graph.node import Graph, Node, ancestors
from jitgrad.lower.loops.flattening import with_outputs


class _Needs(NamedTuple):
    """Positions among a control node's results and its bodies' parameters."""

    results: list[int]
    parameters: list[int]


class _Pruner:
    def __init__(self) -> None:
        self._read: dict[tuple[Body, frozenset[int]], set[int]] = {}

    def _live(self, roots: Nodes) -> tuple[list[Node], dict[Node, _Needs]]:
        """The nodes that the roots need, and what is needed of each control node."""
        live, used, needs = set(roots), defaultdict[Node, set[int]](set), {}
        for x in reversed(nodes := ancestors(roots)):
            if x in live and x.primitive.control:
                needs[x], first = self._needs(x, used[x]), offset_of(x)
                live.update(x.inputs[:first], [x.inputs[first + i] for i in needs[x].parameters])
            elif x in live:
                live.update(x.inputs)
                if x.op == "item":
                    used[x.inputs[0]].add(x.attributes["index"])
        return [x for x in nodes if x in live], needs

    def _parameters(self, body: Body, results: Iterable[int]) -> set[int]:
        if (key := (body, frozenset(results))) not in self._read:
            live = set(self._live([*body.checks, *(body.results[i] for i in key[1])])[0])
            self._read[key] = {i for i, x in enumerate(body.parameters) if x in live}
        return self._read[key]

    def _needs(self, node: Node, used: set[int]) -> _Needs:
        carries = carry_count(node)
        while True:
            read = {i for i in used if i < carries}
            for name, body in bodies_of(node).items():
                read |= self._parameters(body, [0] if name == "test" else used)
            if used >= (carried := {i for i in read if i < carries}):
                return _Needs(sorted(used), sorted(read))
            used = used | carried

    def _body(self, body: Body, parameters: list[int], results: list[int]) -> Body:
        graph = self.pruned(Graph(list(body.parameters), [body.results[i] for i in results], {}, list(body.checks)))
        return Body([body.parameters[i] for i in parameters], graph.results, graph.checks)

    def _node(self, node: Node, needs: _Needs) -> tuple[Node, Nodes]:
        """A carry that never changes becomes a fixed input."""
        (results, parameters), attributes, first, values = needs, dict(node.attributes), offset_of(node), {}
        if node.op in ("scan", "while"):
            body, carries, rest = sections(node)
            values = {i: node.inputs[i] for i in results if i < carries and body.results[i] is body.parameters[i]}
            results = [i for i in results if i not in values]
            parameters = [*(i for i in parameters if i not in values), *values]
        if node.op == "scan":
            attributes["carries"] = sum(i < carries for i in results)
            attributes["slices"] = sum(carries <= i < rest for i in parameters)
        for name, body in bodies_of(node).items():
            attributes[name] = self._body(body, parameters, [0] if name == "test" else results)
        attributes["outputs"] = tuple(node.attributes["outputs"][i] for i in results)
        inputs = (*node.inputs[:first], *(node.inputs[first + i] for i in parameters))
        new = Node(node.op, inputs, (), node.dtype, attributes, node.line)
        values |= zip(results, build.items(new))
        return new, [values.get(i) or build.constant(False, build.BOOL) for i in range(max(values, default=0) + 1)]

    def pruned(self, graph: Graph) -> Graph:
        nodes, needs = self._live(graph.roots)
        return with_outputs(graph, nodes, {x: self._node(x, each) for x, each in needs.items()}) if needs else graph


def pruned(graph: Graph) -> Graph:
    """The graph and its bodies must be simplified."""
    return _Pruner().pruned(graph)
