"""Bodies: the small graphs inside loops and branches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from jitgrad.graph.node import Node, ancestors


def parameter(like: Node, shape: tuple[int, ...] | None = None) -> Node:
    """A leaf that stands for an input of a body."""
    return Node("parameter", (), like.shape if shape is None else shape, like.dtype)


def substituted(nodes: Iterable[Node], found: dict[Node, Node]) -> dict[Node, Node]:
    """Adds a fresh copy of each node, in order, to a mapping that already replaces what they start from."""
    for x in nodes:
        if x not in found:
            found[x] = Node(x.op, tuple(found[y] for y in x.inputs), x.shape, x.dtype, x.attributes, x.line)
    return found


def enclosed(
    parameters: Sequence[Node], own: Sequence[Node], roots: Iterable[Node], outer: dict[Node, Node]
) -> dict[Node, Node]:
    """Copies of a body's own nodes. Each other node that they or the roots read gets a parameter, kept in `outer`."""
    found, known = {x: x for x in parameters}, {*own, *parameters}
    for x in [*(x for node in own for x in node.inputs), *roots]:
        if x not in known:
            found[x] = outer[x] = outer.get(x) or parameter(x)
    return substituted(own, found)


@dataclass(eq=False)
class Body:
    """It is closed: its only leaves are its parameters, constants and iotas."""

    parameters: Sequence[Node]
    results: Sequence[Node]
    checks: Sequence[Node] = ()

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors([*self.checks, *self.results])

    def applied(self, inputs: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """Fresh copies of the results and the checks, computed from `inputs`."""
        found = substituted(self.nodes, dict(zip(self.parameters, inputs, strict=True)))
        return [found[x] for x in self.results], [found[x] for x in self.checks]
