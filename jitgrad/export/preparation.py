"""Rewrites a graph, and its bodies, until `translation` has an operator for each node. It needs an open scope."""

from collections.abc import Callable

from jitgrad.export import formulas, layers, routines
from jitgrad.export.sizes import as_traced
from jitgrad.graph import build
from jitgrad.graph.body import Body, bodies_of, copied
from jitgrad.graph.node import Graph, Node, ancestors, building
from jitgrad.graph.patterns import Rules, replaced, table
from jitgrad.graph.symbolic import Symbolic
from jitgrad.lower.complex import in_real_numbers
from jitgrad.lower.loops.pruning import pruned
from jitgrad.lower.rewrite import rewrite
from jitgrad.lower.simplify import simplify
from jitgrad.trace.array import lift
from jitgrad.trace.scope import setting


def _in_bodies(node: Node, step: Callable[[Graph], Graph]) -> Node:
    """A control node, with a step applied to each of its bodies."""
    bodies = bodies_of(node)
    arguments = [Node("argument", (), x.shape, x.dtype) for x in next(iter(bodies.values())).parameters]
    for name, body in bodies.items():
        results, checks = body.applied(arguments)
        graph = step(Graph(arguments, results, {}, checks))
        bodies[name] = Body(arguments, graph.results, graph.checks)
    return Node(node.op, node.inputs, node.shape, node.dtype, {**node.attributes, **bodies}, node.line)


def _sized(node: Node) -> Node | None:
    """A constant that follows from sizes becomes the work that computes it, and a plain size a constant."""
    value = node.attributes["value"]
    if node.op == "size":
        return None if type(value) is Symbolic else build.constant(value, node.dtype)
    return lift(as_traced(value), node.dtype) if type(value) is Symbolic else None


def _replaced(graph: Graph, rules: Rules, in_bodies: Callable[[Graph], Graph]) -> Graph:
    """Unlike `rewrite`, it shows each rule the nodes as they were traced, markers included."""
    found: dict[Node, Node] = {}
    for node in ancestors(graph.roots):
        with setting(building, line=node.line):
            new = _in_bodies(node, in_bodies) if node.primitive.control else replaced(node, rules) or node
        found[node] = copied([new], found)[new]
    return graph.map(found.__getitem__)


_LAYERS = table(*layers.RULES)
_SIZES = table((("constant", "size"), _sized))
_FORMULAS = table((("constant",), _sized), *formulas.RULES, (("item",), routines.written_out))


def _with_layers(graph: Graph) -> Graph:
    return _replaced(graph, _LAYERS, _with_layers)


def _with_formulas(graph: Graph) -> Graph:
    """Bodies come last, as formulas bring loops of their own. The rules on rows would set conditions on every size."""
    graph = simplify(_replaced(graph, _SIZES, lambda body: body), by_rows=False)
    return _replaced(simplify(rewrite(graph, _FORMULAS), by_rows=False), {}, _with_formulas)


def prepared(graph: Graph) -> Graph:
    return pruned(_with_formulas(in_real_numbers(_with_layers(graph))))
