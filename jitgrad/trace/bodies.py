"""Traces functions of nodes into closed bodies, and makes loops and branches of them.

A function may use any node or Variable from outside. What it reads becomes an input of the body, and the Variables
that it assigns are threaded through as further carries or results.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from jitgrad.graph import build
from jitgrad.graph.body import Body, enclosed, parameter, substituted
from jitgrad.graph.elementwise import ELEMENTWISE
from jitgrad.graph.node import Node, ancestors
from jitgrad.trace.array import Array, lift, require
from jitgrad.trace.mutation import sealed
from jitgrad.trace.scope import Reads, Scope, current, now
from jitgrad.trace.variable import Variable

Nodes = Sequence[Node]

_CLOSED = Scope(eager=False)  # of the arrays that have outlived their body, and can no longer be read


def is_literal(node: Node) -> bool:
    return build.viewed(node).op in ("constant", "iota")


@dataclass
class Traced:
    """What a function recorded, before it is closed. Its own nodes have their numbers in `span`."""

    span: range
    results: list[Node]
    checks: Nodes
    writes: dict[Variable, Node]
    reads: Reads
    before: dict[Variable, Node]

    def resolved(self, carried: dict[Variable, Node], roots: Nodes) -> tuple[dict[Node, Node], set[Node]]:
        """Copies of the roots that read Variables and plain arrays as the caller does; and the body's own nodes."""
        found: dict[Node, Node] = {}
        nodes = ancestors(roots, lambda node: node.number in self.span)
        readers = {node: variable for (variable, _), node in self.reads.items()}
        own = set()
        for node in nodes:
            found.update((x, x) for x in node.inputs if x not in found)
            if node.op == "captured" and current().eager:
                found[node] = lift(node.attributes["array"])
            elif node.op in ("parameter", "captured", "variable"):
                found[node] = node
            elif node.op == "item" and node.inputs[0].number not in self.span:
                found[node] = node  # a node with several values cannot be an input
            elif node in readers:
                variable, (source,) = readers[node], node.inputs
                entering = source.op == "variable" or source is self.before.get(variable)
                value = carried.get(variable) if entering else found[source]
                found[node] = lift(variable)
                if value is not None:  # a Variable's gradient sums over all the values that it takes
                    found[node] = build.marker("call", value, found[node], name="identity", options={})
                    found[node].line = node.line
                    own.add(found[node])
            else:
                own.add(substituted([node], found)[node])
        return {x: found.get(x, x) for x in roots}, own


def traced(function: Callable[[], Nodes]) -> Traced:
    """Runs `function` on shapes alone, and keeps its checks and assignments out of the scope."""
    scope, start = current(), now()
    reads: Reads = {}
    inner = {"eager": False, "state": dict(scope.state), "writes": {}, "checks": [], "watchers": [reads]}
    inner |= {"losses": [], "arrays": [], "captured": {} if scope.eager else scope.captured}
    outer = {name: getattr(scope, name) for name in inner}
    vars(scope).update(inner)
    try:
        with sealed():
            results = [Array(x).node for x in function()]
        for capture in scope.captured.values() if outer["eager"] else ():
            capture.detach_if_changed()
        for reference in scope.arrays or ():
            if (array := reference()) is not None:
                array.scope = _CLOSED
        span = range(start, now())
        return Traced(span, results, scope.checks, scope.writes, reads, dict(outer["state"]))
    finally:
        vars(scope).update(outer)


def _varying(parameters: Nodes, checks: Nodes, own: set[Node]) -> set[Node]:
    """The nodes of a loop's body that cannot be computed once, ahead of it."""
    nodes = sorted(own, key=lambda node: node.number)
    inside = {*parameters, *checks}  # a loop that takes no step must neither fail nor hang
    for node in nodes:
        if node.op in build.CONTROL or any(x in inside for x in node.inputs):
            inside.add(node)
    selected: set[Node] = set()  # the mask of a `where` does not reach past the end of a body
    for node in reversed(nodes):
        if node in inside:
            inside.update(x for x in node.inputs if x in own and x.op in build.VIEWS)  # views cost nothing to repeat
        if node in inside and node.op == "where":
            selected.update(node.inputs[1:])
        if node in selected and node.dtype.kind == "f" and (node.op in ELEMENTWISE or node.op in build.VIEWS):
            inside.add(node)
            selected.update(node.inputs)
    return inside & own


def _with_literals(roots: Iterable[Node], inside: set[Node]) -> list[Node]:
    return ancestors(roots, lambda x: x in inside or is_literal(x))


def closed(
    parameters: Nodes, carried: dict[Variable, Node], *parts: tuple[Traced, Nodes], hoist: bool
) -> tuple[list[Body], list[Node]]:
    """A body for each trace and its results, and the outer nodes that all of them take after `parameters`."""
    outer: dict[Node, Node] = {}
    pieces = []
    for trace, results in parts:
        copies, own = trace.resolved(carried, [*results, *trace.checks])
        checks = [copies[x] for x in trace.checks]
        inside = _varying(parameters, checks, own) if hoist else own
        found = enclosed(parameters, _with_literals(copies.values(), inside), copies.values(), outer)
        pieces.append(([found[copies[x]] for x in results], [found[x] for x in checks]))
    return [Body([*parameters, *outer.values()], *piece) for piece in pieces], list(outer)


def _finished(node: Node, bodies: Iterable[Body]) -> list[Node]:
    if any(body.checks for body in bodies):
        require(node)
    return [Array(x).node for x in build.items(node)]


def _carried(trace: Traced) -> tuple[dict[Variable, Node], list[Node]]:
    """A parameter for each Variable that a loop assigns, and its value on entry."""
    values = [build.marker("stop_gradient", lift(variable)) for variable in trace.writes]
    return dict(zip(trace.writes, map(parameter, values))), values


def assign(variables: Iterable[Variable], values: Nodes) -> None:
    for variable, value in zip(variables, values):
        variable.assign(Array(value))


def scan(
    step: Callable[[Nodes, Nodes], Nodes], init: Nodes, xs: Nodes, length: int, reverse: bool, kept: int | None = None
) -> list[Node]:
    """`step(carries, slices)` returns the next carries and then values to stack, and so does this.

    The node also stacks the first `kept` incoming carries, by default all, for the gradient.
    """
    carries, slices = [parameter(x) for x in init], [parameter(x, x.shape[1:]) for x in xs]
    trace = traced(lambda: step(carries, slices))
    carried, values = _carried(trace)
    following, ys = trace.results[: len(init)], trace.results[len(init) :]
    history = [x for x, y in zip(carries[:kept], following) if x is not y] + list(carried.values())
    results = [*following, *trace.writes.values(), *ys, *history]
    state = [*carries, *carried.values()]
    # With no steps, hoisted work would be done for nothing, and could put NaN into a gradient.
    (body,), others = closed([*state, *slices], carried, (trace, results), hoist=length > 0)
    used = {*body.nodes}
    inputs = zip([*init, *values, *xs, *others], body.parameters)
    taken = [(x, p) for i, (x, p) in enumerate(inputs) if i < len(state) or p in used]
    body = Body([p for _, p in taken], body.results, body.checks)
    node = build.scan(body, [x for x, _ in taken], len(state), sum(x in used for x in slices), length, reverse)
    outputs = _finished(node, [body])
    assign(carried, outputs[len(init) :])
    return outputs[: len(init)] + outputs[len(state) : len(state) + len(ys)]


def while_loop(test: Callable[[Nodes], Node], step: Callable[[Nodes], Nodes], init: Nodes) -> list[Node]:
    carries = [parameter(x) for x in init]
    tested, trace = traced(lambda: [test(carries)]), traced(lambda: step(carries))
    carried, values = _carried(trace)
    parts = (tested, tested.results), (trace, [*trace.results, *trace.writes.values()])
    bodies, others = closed([*carries, *carried.values()], carried, *parts, hoist=True)
    outputs = _finished(build.while_loop(bodies[0], bodies[1], [*init, *values, *others]), bodies)
    assign(carried, outputs[len(init) :])
    return outputs[: len(init)]


def branched(condition: Node, if_true: Traced, if_false: Traced) -> list[Node]:
    variables = list({**if_true.writes, **if_false.writes})
    parts = [
        (trace, [*trace.results, *(trace.writes.get(x) or lift(x) for x in variables)]) for trace in (if_true, if_false)
    ]
    bodies, others = closed([], {}, *parts, hoist=False)
    outputs = _finished(build.cond(condition, bodies[0], bodies[1], others), bodies)
    assign(variables, outputs[len(if_true.results) :])
    # An outer value that both branches return needs no copy, and a loop around them can see that it never changes.
    pairs = zip(if_true.results, if_false.results, outputs)
    return [a if a is b and a.number < if_true.span.start else y for a, b, y in pairs]


def cond(condition: Node, if_true: Callable[[], Nodes], if_false: Callable[[], Nodes]) -> list[Node]:
    return branched(condition, traced(if_true), traced(if_false))
