"""Traces functions of nodes into closed bodies, and makes loops and branches of them.

A function may use any node or Variable from outside. What it reads becomes an input of the body, and the Variables
that it assigns are threaded through as further carries or results.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jitgrad.graph import build
from jitgrad.graph.body import Body, Nodes, enclosed, hoisted
from jitgrad.graph.buffers import is_buffer
from jitgrad.graph.node import Node
from jitgrad.trace.array import Array, lift, require
from jitgrad.trace.scope import Scope, nested, replayed
from jitgrad.trace.variable import Variable


class Traced(NamedTuple):
    """What a function recorded, before it is closed."""

    scope: Scope
    results: list[Node]

    @property
    def writes(self) -> dict[Variable, Node]:
        return self.scope.writes


class Outline(NamedTuple):
    """The nodes that tell where some bodies end."""

    start: int
    parameters: Nodes
    parts: list[tuple[Nodes, Nodes]]  # the results and checks of each
    outer: list[Node]  # the reads of Variables outside, which may have been made while a body was traced
    known: list[tuple[Node, Node]]  # what stands for a Variable's value on entry, and what replaces it

    def closed(self) -> tuple[list[Body], list[Node]]:
        """The bodies, and the outer nodes that all of them take after `parameters`."""
        outer = set(self.outer)

        def is_own(x: Node) -> bool:
            made = x.inputs[0] if x.op == "item" else x  # a node with several values cannot be an input
            return made.number >= self.start and bool(x.inputs) and x not in outer

        return enclosed(self.parameters, self.parts, is_own, dict(self.known))


def traced(function: Callable[[], Nodes]) -> Traced:
    """Runs `function` on shapes alone, and keeps its checks and assignments out of the present scope."""
    with nested() as scope:
        return Traced(scope, list(function()))


def outline(parameters: Nodes, carried: dict[Variable, Node], *parts: tuple[Traced, Nodes]) -> Outline:
    """For each trace and its results. `carried` has the parameter of each Variable that changes from step to step."""
    outer, known = [], []
    for scope in (trace.scope for trace, _ in parts):
        for (variable, value), read in scope.watchers[0].items():
            outer.append(read.inputs[1])
            if value is scope.entries.get(variable):
                known.append((value, carried[variable]) if variable in carried else (read, read.inputs[1]))
    pieces: list[tuple[Nodes, Nodes]] = [(results, trace.scope.checks) for trace, results in parts]
    return Outline(min(trace.scope.start for trace, _ in parts), parameters, pieces, outer, known)


def _finished(node: Node) -> list[Node]:
    if any(isinstance(body, Body) and body.checks for body in node.attributes.values()):
        require(node)
    return build.items(node)


def _carried(trace: Traced) -> tuple[dict[Variable, Node], list[Node]]:
    """A parameter for each Variable that a loop assigns, and its value on entry."""
    values = [build.marker("stop_gradient", lift(variable)) for variable in trace.writes]
    return dict(zip(trace.writes, map(build.parameter, values))), values


def assign(variables: Iterable[Variable], values: Nodes) -> None:
    for variable, value in zip(variables, values):
        variable.assign(Array(value))


def _scan(shape: Outline, init: Nodes, xs: Nodes, length: int, reverse: bool) -> list[Node]:
    bodies, others = shape.closed()
    # With no steps, hoisted work would be done for nothing, and could put NaN into a gradient.
    (body,), others = hoisted(bodies, len(shape.parameters), others) if length else (bodies, others)
    used = {*body.nodes, *body.parameters[: len(init)]}
    taken = {x: y for x, y in zip(body.parameters, [*init, *xs, *others]) if x in used}
    slices, body = len(used.intersection(shape.parameters)) - len(init), Body(list(taken), body.results, body.checks)
    return _finished(body.scanned(list(taken.values()), len(init), slices, length, reverse))


def scan(
    step: Callable[[Nodes, Nodes], Nodes], init: Nodes, xs: Nodes, length: int, reverse: bool, kept: int | None = None
) -> list[Node]:
    """`step(carries, slices)` returns the next carries and then values to stack, and so does this.

    The node also stacks the first `kept` incoming carries, by default all, for the gradient, unless they are buffers.
    """
    carries, slices = [build.parameter(x) for x in init], [build.parameter(x, x.shape[1:]) for x in xs]
    return scanned(traced(lambda: step(carries, slices)), carries, slices, init, xs, length, reverse, kept)


def scanned(
    trace: Traced, carries: Nodes, slices: Nodes, init: Nodes, xs: Nodes, length: int, reverse: bool, kept: int | None
) -> list[Node]:
    """`scan`, for a step that has been traced on these parameters."""
    carried, values = _carried(trace)
    following, ys = trace.results[: len(init)], trace.results[len(init) :]
    changes = *zip(carries[:kept], following), *zip(carried.values(), trace.writes.values())
    history = [x for x, y in changes if x is not y and not is_buffer(x, y)]
    state, results = [*carries, *carried.values()], [*following, *trace.writes.values(), *ys, *history]
    shape = outline([*state, *slices], carried, (trace, results))
    outputs = replayed(_scan, shape, [*init, *values], xs, length, reverse)
    assign(carried, outputs[len(init) :])
    return outputs[: len(init)] + outputs[len(state) : len(state) + len(ys)]


def _while(shape: Outline, init: Nodes) -> list[Node]:
    bodies, others = shape.closed()
    (test, body), others = hoisted(bodies, len(init), others)
    return _finished(build.apply("while", *init, *others, outputs=build.outputs_like(init), test=test, body=body))


def while_loop(test: Callable[[Nodes], Node], step: Callable[[Nodes], Nodes], init: Nodes) -> list[Node]:
    carries = [build.parameter(x) for x in init]
    return repeated(traced(lambda: [test(carries)]), traced(lambda: step(carries)), carries, init)


def repeated(tested: Traced, trace: Traced, carries: Nodes, init: Nodes) -> list[Node]:
    """`while_loop`, for a test and a step that have been traced on these parameters."""
    carried, values = _carried(trace)
    parts = (tested, tested.results), (trace, [*trace.results, *trace.writes.values()])
    outputs = replayed(_while, outline([*carries, *carried.values()], carried, *parts), [*init, *values])
    assign(carried, outputs[len(init) :])
    return outputs[: len(init)]


def _cond(shape: Outline, condition: Node) -> list[Node]:
    (if_true, if_false), others = shape.closed()
    outputs = build.outputs_like(if_true.results)
    return _finished(build.apply("cond", condition, *others, outputs=outputs, if_true=if_true, if_false=if_false))


def branched(condition: Node, *branches: Traced) -> list[Node]:
    """The results of the first trace if the condition is true, and otherwise of the second."""
    (if_true, if_false), outer = branches, {}
    for variable in {**if_true.writes, **if_false.writes}:
        outer[variable] = lift(variable)
    parts = [(trace, [*trace.results, *(outer | trace.writes).values()]) for trace in branches]
    shape = outline([], {}, *parts)
    shape.outer.extend(outer.values())
    outputs: Sequence[Node] = replayed(_cond, shape, condition)
    assign(outer, outputs[len(if_true.results) :])
    # An outer value that both branches return needs no copy, and a loop around them can see that it never changes.
    pairs = zip(if_true.results, if_false.results, outputs)
    return [a if a is b and a.number < shape.start else y for a, b, y in pairs]


def cond(condition: Node, if_true: Callable[[], Nodes], if_false: Callable[[], Nodes]) -> list[Node]:
    return branched(condition, traced(if_true), traced(if_false))
