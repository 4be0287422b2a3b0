"""Lengths, and their squares.

The root of a sum of squares is a norm, whose gradient at zero is zero. The square of a norm is smooth there, but the
chain rule through the root would give it no curvature, so the two cancel.
"""

import functools
import itertools
import operator
from typing import Any

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.trace import stable
from jitgrad.trace.array import Array
from jitgrad.trace.formulas.matching import MOST_MOVES, Recipe, is_call, is_move, moved, same

_MOST_TERMS = 64
_MOST_FACTORS = 3


def _is_square(x: Node, factors: int = _MOST_FACTORS) -> bool:
    """Perhaps with a weight."""
    if x.op not in ("multiply", "divide") or not factors:
        return False
    if x.op == "multiply" and (same(x.inputs[0], x.inputs[1], set()) or _is_square(x.inputs[1], factors - 1)):
        return True
    return _is_square(x.inputs[0], factors - 1)


def _is_sum_of_squares(x: Node) -> bool:
    """Or else `maximum(y, 0)`, which is how a squared distance is kept from rounding below zero."""
    pending = [x]
    for node in pending:
        if len(pending) > _MOST_TERMS or not node.inputs:
            return False
        op, first, last = node.op, node.inputs[0], node.inputs[-1]
        if is_move(node) or op == "sum" or (op in ("divide", "multiply") and build.viewed(last).op == "constant"):
            pending.append(first)
        elif op == "multiply" and build.viewed(first).op == "constant":
            pending.append(last)
        elif op == "add":
            pending += [term for term in node.inputs if not build.is_constant(term, 0)]  # Python's sum starts at 0
        elif op == "maximum":
            if not (build.is_constant(first, 0) or build.is_constant(last, 0)):
                return False
        elif op == "matmul":
            a, b = (y.inputs[0] if y.op == "reshape" else y for y in node.inputs)
            if node.size > 1 or not same(a, b, set()):
                return False
        elif not _is_square(node):
            return False
    return True


def square_root(around: set[Node], x: Node) -> Recipe | None:
    return (lambda: stable.root(Array(x))) if _is_sum_of_squares(x) else None


def _way_to_length(x: Node, factors: int = _MOST_FACTORS, moves: int = MOST_MOVES) -> list[Node]:
    """If `x` is a length, perhaps moved and scaled: the nodes from that length up to `x`."""
    if x.op in ("absolute", "hypot") or is_call(x, "root"):
        return [x]
    way: list[Node] = []
    if is_move(x) and moves:
        way = _way_to_length(x.inputs[0], factors, moves - 1)
    elif x.op in ("multiply", "divide", "negative") and factors:
        for part in x.inputs[:1] if x.op == "divide" else x.inputs:
            way = way or _way_to_length(part, factors - 1)
    return way and [*way, x]


def _carried(y: Any, way: list[Node], times: int) -> Any:
    """Moves `y` as the length was moved, and scales it so many times over."""
    for earlier, step in itertools.pairwise(way):
        if is_move(step):
            y = moved(step, y)
            continue
        place = step.inputs.index(earlier)
        for _ in range(times):
            y = Array(step.with_inputs((*step.inputs[:place], y.node, *step.inputs[place + 1 :])))
    return y


def _squared(way: list[Node], weight: Node | None) -> Any:
    """Scales come before squares, as they do in what was written: a square alone may overflow or vanish."""

    def weighted(y: Any) -> Any:
        return y if weight is None else Array(weight) * y

    length = way[0]
    if length.op == "root":
        return weighted(_carried(Array(length.inputs[1]), way, times=2))
    sides = [_carried(Array(side), way, times=1) for side in length.inputs]
    return functools.reduce(operator.add, [weighted(side) * side for side in sides])


def product(around: set[Node], a: Node, b: Node) -> Recipe | None:
    """`r * r` and `c * r * r`."""
    if (a is not b and b.op not in ("root", "rewritten", "absolute", "hypot")) or not (way := _way_to_length(b)):
        return None
    around.update(way, [a])
    if same(a, b, around):
        return lambda: _squared(way, None)
    pairs = (a.inputs, a.inputs[::-1]) if a.op == "multiply" else ()
    weight = next((weight for weight, length in pairs if same(length, b, around)), None)
    return (lambda: _squared(way, weight)) if weight else None
