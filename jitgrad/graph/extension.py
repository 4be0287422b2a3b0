"""Loops and branches that do all that another does, and more: they keep values for its gradient, or carry tangents."""

import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from jitgrad.graph import build
from jitgrad.graph.body import Body, Nodes, bodies_of, carry_count, offset_of, sections
from jitgrad.graph.node import Node, ancestors

Leaves = Mapping[Node, Node]  # new parameters, each with its outer node

_NONE: Leaves = MappingProxyType({})


def _extension(body: Body, parameters: Nodes, results: Nodes, checks: Nodes = ()) -> Body:
    roots = merged([*results, *body.checks, *checks])
    return Body(parameters, roots[: len(results)], roots[len(results) :], body)


def extended_loop(
    node: Node,
    first: Leaves = _NONE,
    following: Nodes = (),
    sliced: Leaves = _NONE,
    fixed: Leaves = _NONE,
    stacked: Nodes = (),
    checks: Nodes = (),
    tests: Nodes = (),
) -> tuple[list[Node], list[Node]]:
    """The last values of some further carries, and some further stacks. Their nodes may use those of the body.

    A `while` loop also ends when one of the further `tests` fails.
    """
    body, carries, rest = sections(node)
    leaves = list(zip(body.parameters, node.inputs))
    leaves = [*leaves[:carries], *first.items(), *leaves[carries:rest], *sliced.items(), *leaves[rest:], *fixed.items()]
    parameters, inputs = [x for x, _ in leaves], [x for _, x in leaves]
    step = _extension(
        body, parameters, [*body.results[:carries], *following, *body.results[carries:], *stacked], checks
    )
    count, options = carries + len(first), node.attributes
    if node.op == "scan":
        loop = step.scanned(inputs, count, rest - carries + len(sliced), options["length"], options["reverse"])
    else:
        goes_on = functools.reduce(functools.partial(build.elementwise, "bitwise_and"), tests, *options["test"].results)
        test = Body(parameters, [goes_on], options["test"].checks)
        loop = build.apply("while", *inputs, outputs=build.outputs_like(step.results), test=test, body=step)
    outputs = build.items(loop)
    return outputs[carries:count], outputs[len(outputs) - len(stacked) :]


def extended_branch(node: Node, if_true: Nodes, if_false: Nodes) -> tuple[list[Node], list[Node]]:
    """Further values of each branch, which are zeros if the other is taken."""
    results = [*if_true, *map(build.zeros, if_false)], [*map(build.zeros, if_true), *if_false]
    branches = {
        name: _extension(body, body.parameters, [*body.results, *more])
        for (name, body), more in zip(bodies_of(node).items(), results)
    }
    outputs = build.outputs_like(branches["if_true"].results)
    extended = build.apply("cond", *node.inputs, outputs=outputs, **branches)
    values = build.items(extended)[len(node.attributes["outputs"]) :]
    return values[: len(if_true)], values[len(if_true) :]


def _last_body(node: Node) -> Body:
    return node.attributes["if_false" if node.op == "cond" else "body"]


def _inputs(node: Node) -> set[tuple[Node | None, Node]]:
    return set(zip([None] * offset_of(node) + [*_last_body(node).parameters], node.inputs))


def _replaced(roots: Nodes, nodes: Nodes, old: Node, new: Node) -> list[Node]:
    """The roots with copies of what follows from `old`, which read the outputs of `new` instead."""
    carries, added = carry_count(old), carry_count(new) - carry_count(old)
    outputs, found = build.items(new), {old: new}
    for x in nodes:
        if x.op == "item" and x.inputs[0] is old:
            index = x.attributes["index"]
            found[x] = outputs[index + added * (index >= carries)]
        elif any(y in found for y in x.inputs):
            found[x] = x.with_inputs(tuple([found.get(y, y) for y in x.inputs]))
    return [found.get(x, x) for x in roots]


def merged(roots: Sequence[Node]) -> list[Node]:
    """The roots, without the loops and branches that an extension on the same inputs makes needless."""
    while True:
        nodes = ancestors(roots)
        control = [x for x in nodes if x.primitive.control]
        pairs = ((x, y) for y in control if (base := _last_body(y).extends) for x in control if _last_body(x) is base)
        for old, new in pairs:
            if _inputs(old) <= _inputs(new) and old not in ancestors([new]):
                roots = _replaced(roots, nodes, old, new)
                break
        else:
            return list(roots)
