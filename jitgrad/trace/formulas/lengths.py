"""Lengths, and their squares.

The root of a sum of squares is a norm, which has a kink at zero. Its gradient there is zero, and its higher derivatives
are NaN in the directions that move it off zero. The square of a norm is smooth, so the square and the root cancel.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.elementwise import absorbing_multiply, zeroed
from jitgrad.graph.node import Node
from jitgrad.graph.patterns import Steps, constant_value, fact, same
from jitgrad.trace import stable
from jitgrad.trace.array import Array
from jitgrad.trace.formulas.moves import is_move, moved


def _root_of_square(x: Node) -> Node | None:
    """The `z` of `z * z`, or of `z @ z` for a vector."""
    if x.op == "multiply" or (x.primitive.product and x.size == 1):
        a, b = (y.inputs[0] if x.primitive.product and y.op == "reshape" else y for y in x.inputs)
        return a if same(a, b) else None
    return None


@fact
def is_sum_of_squares(x: Node) -> Steps[bool]:
    """With any weights. `maximum(d, 0)` counts too, since it keeps a squared distance from rounding below zero."""
    if _root_of_square(x) or constant_value(x) == 0:  # Python's sum starts at 0
        return True
    if is_move(x) or x.op in ("sum", "divide"):
        return (yield x.inputs[0])
    if x.op in ("add", "where"):
        return (yield x.inputs[-2]) and (yield x.inputs[-1])
    if x.op == "multiply":
        return (yield x.inputs[0]) or (yield x.inputs[1])
    return x.op == "maximum" and 0 in map(constant_value, x.inputs)


@fact
def is_never_negative(x: Node) -> Steps[bool]:
    """Whether it is made of squares and positive numbers alone."""
    if _root_of_square(x) or constant_value(x) == 0 or build.is_positive_number(x):
        return True
    if is_move(x) or x.op == "sum":
        return (yield x.inputs[0])
    return x.op in ("add", "multiply", "divide") and (yield x.inputs[0]) and (yield x.inputs[1])


@fact
def _points(x: Node) -> Steps[list[Node]]:
    """For each sum of squares among the terms, as `a @ a + b @ b - 2 * a @ b` has two, the sum of their roots."""
    if z := _root_of_square(x):
        return [z if x.op == "multiply" else Array(z).sum().reshape(x.shape).node]
    if is_move(x) or x.op == "sum":
        return [moved(x, y).node for y in (yield x.inputs[0])]
    if x.op in ("add", "subtract"):
        return [*(yield x.inputs[0]), *(yield x.inputs[1])][:3]
    return (yield x.inputs[0]) if x.op in ("divide", "negative") else []


@fact
def _is_from_product(x: Node) -> Steps[bool]:
    for y in () if x.primitive.product else x.inputs:
        if (yield y):
            return True
    return x.primitive.product


def _clipped_probe(d: Node) -> Any:
    """For `maximum(d, 0)`. A squared distance that is multiplied out has no slope at zero, but its points have."""
    points = list(map(Array, _points(d)))
    if len(points) > 2 or (not points and _is_from_product(d)):  # its slope is rounding error, which tells nothing
        return 0
    return square_probe(functools.reduce(operator.sub, points or [Array(d)]), Array(d) == 0)


def _change(x: Any, condition: Any) -> Any:
    """Zero, with the derivatives of `x` where the condition holds."""
    return zeroed(np.where(condition, x, 0))


def square_probe(z: Any, where: Any = None) -> Any:
    """Zero, with no slope even beside NaN. It curves in each direction that moves a zero of `z`, or `z` at `where`."""
    change = np.expm1(_change(z, z == 0 if where is None else where))
    return absorbing_multiply(change, change)


@fact
def _probe(x: Node) -> Steps[Node]:
    """The sum of squares with a probe for each square: its derivatives tell if the sum leaves zero."""
    if z := _root_of_square(x):
        probe = square_probe(Array(z))
        return (probe if x.op == "multiply" else probe.sum().reshape(x.shape)).node
    if not is_sum_of_squares(x) or constant_value(x) == 0:
        return build.zeros(x)
    if is_move(x) or x.op == "sum":
        return moved(x, (yield x.inputs[0])).node
    a, b = (yield x.inputs[-2]), build.zeros(x) if x.op == "divide" else (yield x.inputs[-1])
    probe = np.where(Array(x.inputs[0]), Array(a), Array(b)) if x.op == "where" else Array(a) + Array(b)
    for square, weight in (x.inputs, x.inputs[::-1]) if x.op == "multiply" else ():
        # The slope is infinite, and no kink, where a weight starts from zero or a negative one cancels other terms.
        if not (is_sum_of_squares(weight) or build.is_positive_number(weight)):
            w, s = Array(weight), Array(square)
            probe = probe + _change(w, (w == 0) & (s != 0)) + _change(Array(x), Array(x) < 0)
    for d in x.inputs if x.op == "maximum" else ():
        if not is_sum_of_squares(d):
            probe = probe + _clipped_probe(d)
    return probe.node


def root(square: Any) -> Any:
    """The root of a sum of squares."""
    return stable.root(square, Array(_probe(square.node)))


def parts(x: Node) -> list[Node]:
    """The input that is a length, of a node that moves or scales one."""
    return [y for y in _scaled_inputs(x) if is_length(y)][:1]


def _scaled_inputs(x: Node) -> tuple[Node, ...]:
    return x.inputs if x.op == "multiply" else x.inputs[:1] if x.op in ("divide", "negative") or is_move(x) else ()


@fact
def is_length(x: Node) -> Steps[bool]:
    """Perhaps moved and scaled."""
    for y in _scaled_inputs(x):
        if (yield y):
            return True
    return x.op in ("absolute", "hypot", "root")


@fact
def _sides(x: Node) -> Steps[tuple[list[Node], bool]]:
    """What is under a length, moved and scaled as it is: the sides whose squares add up, or else their sum and True."""
    if not (inner := parts(x)):
        return ([x.inputs[1]], True) if x.op == "root" else (list(x.inputs), False)
    sides, summed = yield inner[0]
    if is_move(x):
        return [moved(x, side).node for side in sides], summed
    place = x.inputs.index(inner[0])
    for _ in range(2 if summed else 1):
        sides = [Array(x.with_inputs((*x.inputs[:place], side, *x.inputs[place + 1 :]))).node for side in sides]
    return sides, summed


def squared(length: Any, weighted: Callable[[Any], Any] = lambda x: x) -> Any:
    """Scales and weights come before squares, as they do in what was written: a square alone may overflow or vanish."""
    sides, summed = _sides(length.node)
    return functools.reduce(operator.add, [weighted(x) if summed else weighted(x) * x for x in map(Array, sides)])
