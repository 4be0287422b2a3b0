"""Lengths, and their squares.

The root of a sum of squares is a norm, whose gradient at zero is zero. The square of a norm is smooth there, but the
chain rule through the root would give it no curvature, so the two cancel.
"""

from typing import Any

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.trace import stable
from jitgrad.trace.array import Array
from jitgrad.trace.formulas.matching import MOST_MOVES, Recipe, is_move, moved, same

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


def _has_length(x: Node, around: set[Node], factors: int = _MOST_FACTORS, moves: int = MOST_MOVES) -> bool:
    """Whether `x` is a length, perhaps scaled."""
    if is_move(x):
        found = moves > 0 and _has_length(x.inputs[0], around, factors, moves - 1)
    elif x.op in ("multiply", "divide", "negative"):
        parts = x.inputs[:1] if x.op == "divide" else x.inputs
        found = factors > 0 and any(_has_length(part, around, factors - 1) for part in parts)
    else:
        found = x.op in ("absolute", "hypot") or (x.op == "call" and x.attributes["name"] == "root")
    if found:
        around.add(x)
    return found


def _squared(x: Node, lengths: set[Node]) -> Any:
    if x not in lengths:
        return Array(x) * Array(x)
    if is_move(x):
        return moved(x, _squared(x.inputs[0], lengths))
    if x.op == "call":
        return Array(x.inputs[1])
    a = _squared(x.inputs[0], lengths)
    if x.op == "hypot":
        return a + _squared(x.inputs[1], lengths)
    if len(x.inputs) == 1:
        return a
    scale, other = Array(x.inputs[1]), Array(x.inputs[0])
    if x.op == "divide":  # the square of a scale alone may overflow or vanish
        return a / scale / scale
    return a * scale * scale if x.inputs[0] in lengths else _squared(x.inputs[1], lengths) * other * other


def product(around: set[Node], a: Node, b: Node) -> Recipe | None:
    """`r * r` and `c * r * r`."""
    lengths: set[Node] = set()
    if (a is not b and b.op not in ("call", "absolute", "hypot")) or not _has_length(b, lengths):
        return None
    around.update(lengths, [a])
    if same(a, b, around):
        return lambda: _squared(b, lengths)
    pairs = (a.inputs, a.inputs[::-1]) if a.op == "multiply" else ()
    scale = next((scale for scale, length in pairs if same(length, b, around)), None)
    return (lambda: Array(scale) * _squared(b, lengths)) if scale else None
