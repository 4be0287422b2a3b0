"""Finds where an integrand or a right-hand side jumps at a place that moves with what is differentiated.

The derivative of the integral then has a term for the jump, which the integral of the derivative lacks. A function can
jump only where a comparison, a rounding, a sign or an order in it changes, so the search is a bisection on those.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jitgrad.autodiff.backward import is_differentiable
from jitgrad.graph import build
from jitgrad.graph.body import Body, Nodes, bodies_of, sections, substituted
from jitgrad.graph.node import Node
from jitgrad.libraries.solving.closures import FLOAT
from jitgrad.trace import bodies
from jitgrad.trace.array import Array, lift

_HALVINGS = 60
_SMALLEST_JUMP = 1e-6  # relative to the values at the ends. A square root changes by 1e-8 between neighbouring floats
_EXTREMES = ("max", "min", "maximum", "minimum")  # `argmax` compares with one
_WITH_CUTS = ("log", "log1p", "sqrt", "power", "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh")


def _following(body: Body, places: Iterable[int]) -> set[Node]:
    found = {body.parameters[i] for i in places}
    for x in body.nodes:
        if x.op != "stop_gradient" and not found.isdisjoint(x.inputs):
            found.add(x)
    return found


def _entering(node: Node, outer: set[Node]) -> set[int]:
    """The parameters of a branch's or a loop's bodies that follow from some outer nodes."""
    places = {i for i, x in enumerate(node.inputs[node.op == "cond" :]) if x in outer}
    while node.op != "cond":
        body, carries, _ = sections(node)
        inner = _following(body, places)
        if not (new := {i for i, x in enumerate(body.results[:carries]) if x in inner} - places):
            break
        places |= new
    return places


def _level(x: Node) -> Callable[..., Any] | None:
    """If a node can jump: a function of it and its inputs, which changes where it does and is constant in between."""
    if x.op == "item" and x.inputs[0].op == "argsort":
        return lambda y, *_: y
    if not x.primitive.elementwise or x.inputs[0].dtype.kind not in "fc":
        return None
    sources = {build.viewed(y).op for y in x.inputs}
    if x.inputs[0].dtype.kind == "c":  # each cut lies on an axis
        return (lambda y, z, *_: np.sign(z.real) + 3 * np.sign(z.imag)) if x.op in _WITH_CUTS else None
    if x.op == "fmod":
        return lambda y, a, b: np.rint((a - y) / b)
    is_sign = x.op == "divide" and "absolute" in sources  # as in `u / abs(u)`
    if is_sign or x.op in ("copysign", "arctan2") or (x.op == "arctan" and "divide" in sources):
        return lambda y, *_: np.sign(y)
    if x.op in ("equal", "not_equal") and sources.isdisjoint(_EXTREMES):  # which holds at single points only
        return None
    return None if is_differentiable(x) else lambda y, *_: y


def _nudged(x: Node, start: Node, end: Node) -> Node:
    """A few floats further along a line, since the jump itself may be a tie, or `0 / 0`."""
    a, b = Array(start), Array(end)
    return lift(Array(x) + np.sign(b - a) * np.maximum(abs(a), abs(b)) * (16 * np.finfo(FLOAT).eps))


class Switches:
    """The steps in a body that depend both on an input that varies along the path, and on one that is moved."""

    def __init__(self, body: Body, varying: Iterable[int], moved: Iterable[int]) -> None:
        self.body, sets = body, (_following(body, varying), _following(body, moved))
        nodes = [x for x in body.nodes if all(x in each for each in sets)]
        self._steps = {x: level for x in nodes if (level := _level(x))}
        self._nested: dict[Node, dict[str, Switches]] = {}
        for x in (x for x in nodes if x.op in ("cond", "scan", "while")):
            places = [_entering(x, each) for each in sets]
            if any((inner := {name: Switches(y, *places) for name, y in bodies_of(x).items()}).values()):
                self._nested[x] = inner

    def __bool__(self) -> bool:
        return bool(self._steps or self._nested)

    def _piece(self, inputs: Nodes) -> Node:
        """A number that tells apart the pieces on which the function is smooth."""
        found = substituted(self.body.nodes, dict(zip(self.body.parameters, inputs)))
        total, count = Array(build.constant(0, FLOAT)), 1
        for x, level in self._steps.items():
            levels = level(Array(found[x]), *map(Array, found[x].inputs)).ravel()
            total, count = total + (levels * np.sqrt(np.arange(count, count + x.size) + np.pi)).sum(), count + x.size
        for x, inner in self._nested.items():
            if x.op == "cond":
                condition, *given = found[x].inputs
                sides = [lambda side=side, given=given: [side._piece(given)] for side in inner.values()]
                piece = bodies.cond(condition, *sides)[0]
            else:
                piece = inner["body"]._piece_of_loop(found[x])
            total, count = total + Array(piece) * np.log(count + np.pi), count + 1
        return total.node

    def _piece_of_loop(self, loop: Node) -> Node:
        """Runs a loop that has this body, with two more carries: the sum of its steps' pieces, and their number."""
        body, count, first_fixed = sections(loop)
        fixed = loop.inputs[first_fixed:]

        def step(carries: Nodes, slices: Nodes = ()) -> Nodes:
            (total, number), inputs = map(Array, carries[:2]), [*carries[2:], *slices, *fixed]
            total = total + (Array(self._piece(inputs)) + 1) * np.sqrt(number + np.e)
            return [total.node, (number + 1).node, *body.applied(inputs)[0][:count]]

        first = [*[build.constant(0, FLOAT)] * 2, *loop.inputs[:count]]
        if loop.op == "while":
            return bodies.while_loop(lambda x: loop.attributes["test"].applied([*x[2:], *fixed])[0][0], step, first)[0]
        length, reverse = loop.attributes["length"], loop.attributes["reverse"]
        return bodies.scan(step, first, loop.inputs[count:first_fixed], length, reverse, 0)[0]

    def jumps(self, start: Nodes, end: Nodes, fixed: Nodes) -> Node:
        """Whether the function jumps on the line between two points, which are values for its first inputs."""

        def point(share: Node) -> list[Node]:
            return [*(lift(Array(a) + Array(share) * (Array(b) - Array(a))) for a, b in zip(start, end)), *fixed]

        def value(inputs: Nodes) -> Array:
            return Array(self.body.applied(inputs)[0][0])

        def halve(ends: Nodes, _: Nodes) -> Sequence[Node]:
            low, high = map(Array, ends)
            middle = (low + high) / 2
            is_before = Array(self._piece(point(middle.node))) == first
            return lift(np.where(is_before, middle, low)), lift(np.where(is_before, high, middle))

        def search() -> Nodes:
            low, high = bodies.scan(halve, [build.constant(x, FLOAT) for x in (0, 1)], [], _HALVINGS, False, 0)
            size = abs(value([*start, *fixed])) + abs(value([*end, *fixed]))
            after = value([*map(_nudged, point(high), start, end), *fixed])
            return [lift((abs(after - value(point(low))) > _SMALLEST_JUMP * size).any())]

        first = Array(self._piece([*start, *fixed]))
        differs = first != Array(self._piece([*end, *fixed]))
        return bodies.cond(lift(differs), search, lambda: [build.constant(False, build.BOOL)])[0]
