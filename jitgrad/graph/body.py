"""Bodies: the small graphs inside loops and branches."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from jitgrad.errors import Line
from jitgrad.graph import build
from jitgrad.graph.evaluate import Plan, Value
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.primitive import Risk
from jitgrad.graph.sizes import HoldsSizes, Size

Nodes = Sequence[Node]
Relabel = Callable[[Line | None], Line | None]

CALL_COST = 1000  # of starting one NumPy call, in arithmetic operations


def substituted(nodes: Iterable[Node], found: dict[Node, Node], relabel: Relabel | None = None) -> dict[Node, Node]:
    """Adds a fresh copy of each node, in order, to a mapping that already replaces what they start from."""
    for x in nodes:
        if x not in found:
            inputs, line = tuple([found[y] for y in x.inputs]), relabel(x.line) if relabel else x.line
            found[x] = Node(x.op, inputs, x.shape, x.dtype, x.attributes, line)
    return found


def copied(roots: Iterable[Node], found: dict[Node, Node], start: int = 0) -> dict[Node, Node]:
    """Extends a mapping to copies of the roots, and of all between them and its keys.

    Other leaves stay, and so do the nodes numbered below `start`.
    """
    for x in ancestors(roots, lambda x: x not in found and x.number >= start):
        found[x] = x.with_inputs(tuple([found.get(y, y) for y in x.inputs]))
    return found


@dataclass(eq=False, frozen=True)
class Body(HoldsSizes):
    """It is closed: its only leaves are its parameters, constants and iotas."""

    parameters: Nodes
    results: Nodes
    checks: Nodes = ()
    extends: "Body | None" = None  # a body whose work is part of this one's; see `graph.extension`

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors([*self.checks, *self.results])

    @cached_property
    def _plan(self) -> Plan:
        plan = Plan([*self.checks, *self.results], set(self.parameters))
        plan.inputs, plan.outputs = list(self.parameters), list(self.results)
        return plan

    def evaluate(self, *inputs: Value) -> list[Value]:
        return self._plan.run(*inputs)

    @cached_property
    def cost(self) -> float:
        return sum(x.primitive.cost(x) + CALL_COST for x in self.nodes)

    @cached_property
    def risk(self) -> Risk:
        floats = [x for x in self.nodes if x.inputs and (x.dtype.kind in "fc" or x.primitive.several)]
        return max([x.primitive.risk(x) for x in floats], default=Risk.LINEAR)

    def applied(self, inputs: Nodes, relabel: Relabel | None = None) -> tuple[list[Node], list[Node]]:
        """Fresh copies of the results and the checks, computed from `inputs`."""
        found = substituted(self.nodes, dict(zip(self.parameters, inputs, strict=True)), relabel)
        return [found[x] for x in self.results], [found[x] for x in self.checks]

    def scanned(self, inputs: Nodes, carries: int, slices: int, length: Size, reverse: bool) -> Node:
        """A `scan` node. Its inputs are the first carries, the arrays that are sliced, and then any others.

        The body takes the same, with one slice of each array, and returns the next carries and then values to stack.
        """
        outputs = (
            *build.outputs_like(inputs[:carries]),
            *(((length, *x.shape), x.dtype) for x in self.results[carries:]),
        )
        sizes = {"carries": carries, "slices": slices, "length": length}
        return build.apply("scan", *inputs, outputs=outputs, body=self, **sizes, reverse=reverse)


def bodies_of(node: Node) -> dict[str, Body]:
    return {name: x for name, x in node.attributes.items() if isinstance(x, Body)}


def carry_count(node: Node) -> int:
    """Of a control node."""
    return len(node.attributes["outputs"]) if node.op == "while" else node.attributes.get("carries", 0)


def offset_of(node: Node) -> int:
    """The number of a control node's inputs that come before those of its bodies."""
    return int(node.op == "cond")


def sections(loop: Node) -> tuple[Body, int, int]:
    """A loop's body, and the positions at which its slices and its fixed inputs start."""
    return loop.attributes["body"], carry_count(loop), carry_count(loop) + loop.attributes.get("slices", 0)


def stride_of(carry: Node, following: Node) -> tuple[Node, int] | None:
    """If a step adds something to an integer carry or takes it away: that, and 1 or -1."""
    if carry.dtype.kind not in "iu" or carry.shape or carry not in following.inputs[: 1 + (following.op == "add")]:
        return None
    sign = {"add": 1, "subtract": -1}.get(following.op)
    return (following.inputs[following.inputs[0] is carry], sign) if sign else None


def enclosed(
    parameters: Nodes, parts: Iterable[tuple[Nodes, Nodes]], is_own: Callable[[Node], bool], known: dict[Node, Node]
) -> tuple[list[Body], list[Node]]:
    """A body for each pair of results and checks, and the outer nodes that all of them take after `parameters`.

    The bodies get copies of their own nodes and of literals. `known` replaces some of their own by others.
    """
    found, outer, pieces = {x: x for x in parameters}, dict[Node, Node](), []

    def is_copied(x: Node) -> bool:
        return x not in found and x not in known and (is_own(x) or build.viewed(x).primitive.generated)

    for results, checks in parts:
        own = ancestors([*results, *checks], is_copied)
        for x in [*(x for node in own for x in node.inputs), *results]:
            if x not in found and not is_copied(x):
                source = known.get(x, x)
                if source not in found:
                    found[source] = outer[source] = build.parameter(source)
                found[x] = found[source]
        substituted(own, found)
        pieces.append(([found[x] for x in results], [found[x] for x in checks]))
    return [Body([*parameters, *outer.values()], *piece) for piece in pieces], list(outer)


def varying(nodes: Iterable[Node], leaves: Iterable[Node]) -> set[Node]:
    """The nodes of a loop's body that cannot be computed once, ahead of it, given the leaves that change.

    Checks and inner loops are among them, since a loop that takes no step must neither fail nor hang.
    """
    found = set(leaves)
    for x in nodes:
        if x.primitive.control or x.op == "check" or not found.isdisjoint(x.inputs):
            found.add(x)
    return found


def staying(nodes: Nodes, leaves: Iterable[Node]) -> set[Node]:
    """The nodes that are `varying`, and what costs nothing to repeat: the views that they read, and the borders of an
    array whose greater part they fill."""
    found, borders = varying(nodes, leaves), set[Node]()
    for x in reversed(nodes):
        if x in found:
            found.update(y for y in x.inputs if y.primitive.view)
        is_over_place = x in found and x.op == "place" == (base := x.inputs[0]).op and base not in found
        if is_over_place and (x in borders or 2 * x.inputs[1].size > x.size) and 8 * base.inputs[1].size <= x.size:
            borders.add(base)
            found.add(base)
    return found


def hoisted(bodies: Sequence[Body], changing: int, others: Nodes) -> tuple[list[Body], list[Node]]:
    """Moves ahead of a loop what follows from `others` alone, which its bodies take after `changing` parameters.

    Returns new bodies, and what they take in place of `others`.
    """
    parameters = bodies[0].parameters
    found = dict(zip(parameters[changing:], others)) | {x: x for x in parameters[:changing]}
    inside: set[Node] = set()
    for body in bodies:
        substituted(body.nodes, found)
        inside.update(found[x] for x in staying(body.nodes, parameters[:changing]))
    parts = [([found[x] for x in body.results], [found[x] for x in body.checks]) for body in bodies]
    return enclosed(parameters[:changing], parts, inside.__contains__, {})
