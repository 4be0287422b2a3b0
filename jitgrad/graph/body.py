"""Bodies: the small graphs inside loops and branches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from jitgrad.graph.node import Node, ancestors


def parameter(like: Node, shape: tuple[int, ...] | None = None) -> Node:
    return Node("parameter", (), like.shape if shape is None else shape, like.dtype)


def substituted(nodes: Iterable[Node], found: dict[Node, Node]) -> dict[Node, Node]:
    """Adds a fresh copy of each node, in order, to a mapping that already replaces what they start from."""
    for x in nodes:
        if x not in found:
            found[x] = Node(x.op, tuple(found[y] for y in x.inputs), x.shape, x.dtype, x.attributes, x.line)
    return found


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
