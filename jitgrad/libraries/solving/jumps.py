"""Finds where an integrand or a right-hand side jumps at a place that moves with what is differentiated.

The derivative of the integral then has a term for the jump, which the integral of the derivative lacks. A function can
jump only where a comparison or a rounding in it changes, so the search is a bisection on those.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jitgrad.autodiff.backward import is_differentiable
from jitgrad.graph import build
from jitgrad.graph.body import Body, Nodes, bodies_of, substituted
from jitgrad.graph.node import Node
from jitgrad.libraries.solving.closures import FLOAT
from jitgrad.trace import bodies
from jitgrad.trace.array import Array, lift

_HALVINGS = 60
_SMALLEST_JUMP = 1e-6  # relative to the values at the ends. A square root changes by 1e-8 between neighbouring floats


def _following(body: Body, places: Iterable[int]) -> set[Node]:
    found = {body.parameters[i] for i in places}
    for x in body.nodes:
        if x.op != "stop_gradient" and not found.isdisjoint(x.inputs):
            found.add(x)
    return found


class Switches:
    """The steps in a body that depend both on an input that varies along the path, and on one that is moved."""

    def __init__(self, body: Body, varying: Iterable[int], moved: Iterable[int]) -> None:
        self.body, sets = body, (_following(body, varying), _following(body, moved))
        nodes = [x for x in body.nodes if all(x in each for each in sets)]
        self._steps = [x for x in nodes if self._is_step(x)]
        self._branches = {
            x: [
                Switches(side, *([i for i, y in enumerate(x.inputs[1:]) if y in each] for each in sets))
                for side in bodies_of(x).values()
            ]
            for x in nodes
            if x.op == "cond"
        }

    @staticmethod
    def _is_step(x: Node) -> bool:
        if not x.primitive.elementwise or x.inputs[0].dtype.kind != "f" or x.op in ("equal", "not_equal"):
            return False
        return x.op in ("fmod", "copysign", "arctan2") or not is_differentiable(x)

    def __bool__(self) -> bool:
        return bool(self._steps) or any(map(any, self._branches.values()))

    def _piece(self, inputs: Nodes) -> Node:
        """A number that tells apart the pieces on which the function is smooth."""
        found = substituted(self.body.nodes, dict(zip(self.body.parameters, inputs)))
        total, count = Array(build.constant(0, FLOAT)), 1
        for x in map(found.__getitem__, self._steps):
            level: Any = Array(x)
            if x.op in ("fmod", "copysign", "arctan2"):
                level = np.rint((Array(x.inputs[0]) - level) / Array(x.inputs[1])) if x.op == "fmod" else np.sign(level)
            total, count = (
                total + (level.ravel() * np.sqrt(np.arange(count, count + x.size) + np.pi)).sum(),
                count + x.size,
            )
        for x, sides in self._branches.items():
            condition, *given = found[x].inputs
            pieces = [lambda side=side, given=given: [side._piece(given)] for side in sides]
            total, count = total + Array(bodies.cond(condition, *pieces)[0]) * np.log(count + np.pi), count + 1
        return total.node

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
            return [lift((abs(value(point(high)) - value(point(low))) > _SMALLEST_JUMP * size).any())]

        first = Array(self._piece([*start, *fixed]))
        differs = first != Array(self._piece([*end, *fixed]))
        return bodies.cond(lift(differs), search, lambda: [build.constant(False, build.BOOL)])[0]
