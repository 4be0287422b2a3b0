"""What is known of integer nodes: their ranges, which make checks needless, and their differences, which fix shapes."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jitgrad.graph.node import Node
from jitgrad.graph.patterns import Steps, fact, same
from jitgrad.graph.symbolic import integer, is_ragged
from jitgrad.trace.scope import current, replayed


class Interval(NamedTuple):
    """Both ends are included."""

    low: Any
    high: Any

    def within(self, low: Any, high: Any) -> bool:
        return bool(low <= self.low and self.high <= high)

    def holds(self, value: Any) -> bool:
        return bool(self.low <= value <= self.high)

    @property
    def magnitude(self) -> Any:
        return max(-self.low, self.high)


@functools.cache
def limits(dtype: np.dtype) -> Interval:
    return Interval(0, 1) if dtype.kind == "b" else Interval(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def bounded(node: Node, low: int, high: int) -> Node:
    """Declares that `low <= node <= high` always holds. Call it each time the node is made, and before it is used."""
    replayed(_declaration, node, low, high)
    node.memo[Interval], node.memo[bounded] = Interval(low, high), current().start
    return node


def _declaration(node: Node, low: int, high: int) -> None:
    """A step in the history of eager code, which must not replay what followed from another range."""


def at_corners(function: Callable[..., Any], *operands: Interval) -> Interval:
    """The range of a function that is monotonic in each operand."""
    values = list(itertools.starmap(function, itertools.product(*operands)))
    return Interval(min(values), max(values))


def _union(*operands: Interval) -> Interval:
    return Interval(min(x.low for x in operands), max(x.high for x in operands))


def absolute(x: Interval) -> Interval:
    return Interval(0, x.magnitude) if x.holds(0) else at_corners(abs, x)


def _toward_zero(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def _quotient(a: Interval, b: Interval) -> Interval:
    return Interval(-a.magnitude, a.magnitude) if b.holds(0) else at_corners(_toward_zero, a, b)


def _fmod(a: Interval, b: Interval) -> Interval:
    most = max(b.magnitude - 1, 0)
    return Interval(max(min(a.low, 0), -most), min(max(a.high, 0), most))


def _and(*operands: Interval) -> Interval | None:
    masks = [x.high for x in operands if x.low >= 0]
    return Interval(0, min(masks)) if masks else None


def _or(*operands: Interval) -> Interval | None:
    both = _union(*operands)
    return Interval(0, (1 << both.high.bit_length()) - 1) if both.low >= 0 else None


def _shift(function: Callable[[int, int], int], a: Interval, b: Interval) -> Interval | None:
    return at_corners(function, a, b) if b.within(0, 64) else None


def _power(a: Interval, b: Interval) -> Interval | None:
    if b.low < 0 or (b.high > 64 and a.magnitude > 1):
        return None
    most = max(a.magnitude, 1) ** b.high
    return Interval(a.low**b.low if a.low > 0 else 0 if a.low == 0 else -most, most)


# The range of each primitive on integers that never wrap, or None if it is unknown.
RULES: dict[str, Callable[..., Interval | None]] = {
    "add": functools.partial(at_corners, operator.add),
    "subtract": functools.partial(at_corners, operator.sub),
    "multiply": functools.partial(at_corners, operator.mul),
    "negative": functools.partial(at_corners, operator.neg),
    "invert": functools.partial(at_corners, operator.invert),
    "maximum": functools.partial(at_corners, max),
    "minimum": functools.partial(at_corners, min),
    "absolute": absolute,
    "quotient": _quotient,
    "fmod": _fmod,
    "power": _power,
    "bitwise_and": _and,
    "bitwise_or": _or,
    "bitwise_xor": _or,
    "bitwise_left_shift": functools.partial(_shift, operator.lshift),
    "bitwise_right_shift": functools.partial(_shift, operator.rshift),
    "where": lambda condition, a, b: _union(a, b),
    "copy": _union,
    "concatenate": _union,
}


@fact
def _derived(x: Node) -> Steps[Interval]:
    found, operands = None, []
    if x.op == "constant":
        found = Interval(integer(x.attributes["value"]), integer(x.attributes["value"]))
    elif x.op == "iota":
        found = Interval(0, max(current().trace.ragged.bound(x.size) - 1 if is_ragged(x.size) else x.size - 1, 0))
    elif x.dtype.kind != "b":
        picks = x.primitive.view or x.primitive.marker or x.op == "gather"
        inputs = x.inputs[:1] if picks else x.inputs if x.op in RULES else ()
        if inputs and all(y.dtype.kind != "f" for y in inputs):
            for y in inputs:
                operands.append(y.memo.get(Interval) or (yield y))
            found = RULES.get(x.op, _union)(*operands)
    return found if found and found.within(*limits(x.dtype)) else limits(x.dtype)


def interval(x: Node) -> Interval:
    """The range of every element of a node of integers or bools."""
    return x.memo.get(Interval) or _derived(x)


class _Affine(NamedTuple):
    """A constant plus multiples of nodes, no two of which are the same expression."""

    constant: int
    terms: tuple[tuple[Node, int], ...] = ()

    def plus(self, other: "_Affine", factor: int = 1) -> "_Affine":
        terms = dict(self.terms)
        for x, multiple in other.terms:
            x = next((y for y in terms if same(x, y)), x)
            terms[x] = terms.get(x, 0) + factor * multiple
        return _Affine(self.constant + factor * other.constant, tuple(term for term in terms.items() if term[1]))


_ZERO = _Affine(0)
_SIGNS = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,), "copy": (1,)}


def combined(x: Node, zero: Any) -> Steps[Any]:
    """For a fact whose values are affine forms: that of a sum, or of a product with a constant, from its inputs'."""
    if x.op in _SIGNS:
        total = zero
        for y, sign in zip(x.inputs, _SIGNS[x.op]):
            total = total.plus((yield y), sign)
        return total
    if x.op == "multiply":
        a, b = (yield x.inputs[0]), (yield x.inputs[1])
        if not (a.terms and b.terms):
            return zero.plus(a, b.constant) if a.terms else zero.plus(b, a.constant)
    return None


@fact
def _affine(x: Node) -> Steps[_Affine]:
    if x.op == "constant":
        return _Affine(integer(x.attributes["value"]))
    # Signed integers of 32 bits wrap only far from any position in an array.
    exact = (x.dtype.kind == "i" and x.dtype.itemsize >= 4) or interval(x) != limits(x.dtype)
    is_open = exact and bounded not in x.memo and all(y.dtype.kind in "iu" for y in x.inputs)
    if is_open and (form := (yield from combined(x, _ZERO))) is not None:
        return form
    return _Affine(0, ((x, 1),))


def difference(a: Node, b: Node) -> int | None:
    """`a - b` for integer scalars, if it is the same at every run."""
    form = _affine(a).plus(_affine(b), -1)
    return None if form.terms else form.constant


def fills_range(x: Node) -> bool:
    """Whether a scalar is all but sure to reach both ends of its range: it follows from the index of this very loop."""
    terms = _affine(x).terms
    is_counted = interval(x).magnitude < 2**40  # a loop of unknown length declares a range that it never gets through
    return is_counted and len(terms) == 1 and terms[0][0].memo.get(bounded) == current().start
