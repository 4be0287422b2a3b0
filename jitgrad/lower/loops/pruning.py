"""Drops from a `while` loop or a branch the values that nothing uses, and the inputs that only those need."""

from collections.abc import Collection, Iterable

from jitgrad.graph import build
from jitgrad.graph.body import Body
from jitgrad.graph.evaluate import needed
from jitgrad.graph.node import Graph, Node
from jitgrad.lower.loops.scans import placeholder
from jitgrad.lower.simplify import simplify


def _inputs_of(body: Body, results: Iterable[int]) -> set[int]:
    """The positions of the parameters that the checks and these results need."""
    positions = {x: i for i, x in enumerate(body.parameters)}
    return {positions[x] for x in needed([*body.checks, *(body.results[i] for i in results)], positions)[1]}


def _narrowed(body: Body, inputs: list[int], results: Iterable[int]) -> Body:
    parameters = [placeholder(x.shape, x) for x in body.parameters]
    values, checks = body.applied(parameters)
    graph = simplify(Graph(parameters, [values[i] for i in results], {}, checks))
    return Body([parameters[i] for i in inputs], graph.results, graph.checks)


def pruned(node: Node, used: Collection[int]) -> tuple[Node, dict[int, Node]] | None:
    """A new node and what replaces each item that is `used`, if anything can go."""
    if node.op == "cond":
        kept, leading = sorted(used), node.inputs[:1]
        results = dict.fromkeys(("if_true", "if_false"), kept)
        taken = {i for name in results for i in _inputs_of(node.attributes[name], kept)}
    elif node.op == "while":
        body, leading = node.attributes["body"], ()
        taken, kept = {*used, *_inputs_of(node.attributes["test"], [0]), *_inputs_of(body, [])}, []
        while more := [i for i in taken.difference(kept) if i < len(body.results)]:
            taken, kept = taken | _inputs_of(body, more), sorted(kept + more)
        results = {"test": [0], "body": kept}
    else:
        return None
    outputs, others, inputs = node.attributes["outputs"], node.inputs[len(leading) :], sorted(taken)
    if not (leading or inputs) or (len(kept), len(inputs)) == (len(outputs), len(others)):
        return None
    attributes = {"outputs": tuple(outputs[i] for i in kept)}
    bodies = {name: _narrowed(node.attributes[name], inputs, wanted) for name, wanted in results.items()}
    new = Node(node.op, (*leading, *(others[i] for i in inputs)), (), node.dtype, attributes | bodies, node.line)
    return new, dict(zip(kept, build.items(new)))
