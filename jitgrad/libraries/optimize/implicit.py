"""The gradient of an `x` that solves `conditions(x, operands) = 0`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgrad.autodiff.backward import pullback
from jitgrad.autodiff.bundles import with_rule
from jitgrad.autodiff.linear import filled
from jitgrad.autodiff.loops.replay import placed
from jitgrad.graph import build
from jitgrad.graph.body import Nodes
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.primitive import Risk
from jitgrad.libraries.solving.closures import jacobians, with_sources
from jitgrad.trace.array import Array, lift

Conditions = Callable[[Nodes], Node]  # of `x` and then the operands


def _is_elementwise(result: Node, x: Node) -> bool:
    moved = {x}
    for node in ancestors([result], lambda node: node.number > x.number):
        if not moved.isdisjoint(node.inputs):
            primitive = node.primitive
            if node.shape != x.shape or not (primitive.elementwise or primitive.pointwise or primitive.marker):
                return False
            moved.add(node)
    return True


def _inverse(residual: Node, x: Node) -> Callable[[Array, bool], Any]:
    """A function that solves with the Jacobian, or with its transpose."""
    if x.size == 1 or _is_elementwise(residual, x):
        (slopes,) = filled(pullback([residual], [build.constant(1, x.dtype, residual.shape)], [x]), [x])
        return lambda b, transposed: b / Array(slopes)
    matrix = Array(jacobians(residual, [x])[0])
    return lambda b, transposed: np.linalg.solve(matrix.T if transposed else matrix, b.ravel()).reshape(x.shape)


def _rule(conditions: Conditions, dys: Any, ys: Any, reach: Array, *operands: Array, wanted: Sequence[Risk]) -> Any:
    """It reads the result `x`, so it is right to any order."""
    places = [i for i, risk in enumerate(wanted) if risk]
    inputs, (x, *sources) = with_sources([ys[0].node, *(y.node for y in operands)], [0, *places])
    residual = build.reshape(conditions(inputs), x.shape)
    solve = _inverse(residual, x)
    doubt = (dys[0] * np.where(abs(solve(Array(residual), False)) <= reach, 0.0, np.nan)).sum()
    parts = filled(pullback([residual], [lift(-solve(dys[0], True))], sources), sources)
    return placed({i: lift(Array(part) + doubt) for i, part in zip(places, parts)}, len(wanted))


def solution(x: Array, converged: Any, slack: Any, conditions: Conditions, operands: Nodes) -> Array:
    """`x` with its gradient. That is NaN if a Newton step would move `x` by more than the share `slack` of its size.

    A solver can stop at a pole or a kink, or give up within rounding of the solution, so its own verdict only decides
    whether a small `x` counts as of size one.
    """
    reach = build.marker("stop_gradient", lift(slack * (abs(x) + converged)))
    return with_rule(functools.partial(_rule, conditions), [x], [reach, *operands])[0]
