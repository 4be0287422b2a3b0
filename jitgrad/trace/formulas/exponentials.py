"""Logarithms and ratios of sums and products of exponentials: softmax, softplus and mixtures, however spelled.

`exponential_in` tells whether a node is such a sum or product, and `_scaled` rebuilds it as `factor * exp(exponent)`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.patterns import Match, Pattern, Steps, constant_value, fact
from jitgrad.trace import stable
from jitgrad.trace.array import Array
from jitgrad.trace.formulas import scaled
from jitgrad.trace.formulas.moves import is_move, moved, unmoved, written_as
from jitgrad.trace.formulas.scaled import Scaled

# Sums inside products inside sums, and so on, beyond this are the state of a recurrence. Rebuilding a filter or a
# solver would multiply the work of every step, so those are left as written.
_MOST_NESTED = 8

_LOGARITHMS = {"sigmoid": stable.log_sigmoid, "logistic": stable.log_sigmoid, "softmax": stable.log_softmax}
_TANH_SLOPE = Pattern("1 - tanh(z) * tanh(z)")


class Kind(NamedTuple):
    """What is known of a node with an exponential in it."""

    parts: tuple[Node, ...] = ()  # the nodes that it is made of, unless it is an exponential itself
    large: bool = False  # it may overflow
    added: bool = False  # it has a sum in it
    exact: bool = False  # it has a power such as `2.0**k`, which may be exact as written
    nesting: int = 0
    ordinary: bool = False  # it is used as it is, and only passes on its nesting
    match: Match | None = None  # of an exponential that takes several ops to write


def _shift_of(x: Node) -> Node | None:
    """The maximum that was subtracted from `x`, if one was."""
    if x.op != "subtract":
        return None
    shift = x.inputs[1]
    while shift.primitive.view or shift.op == "stop_gradient":
        shift = shift.inputs[0]
    return shift if shift.op == "max" else None


def _is_stable_sum(x: Node) -> bool:
    """Whether each sum is of exponentials from which their own maximum was taken."""
    shift = _shift_of(x.inputs[0].inputs[0]) if x.op == "sum" and x.inputs[0].op == "exp" else None
    return shift is not None and shift.size == x.size


def is_sigmoid(x: Node) -> bool:
    return unmoved(x).op in ("sigmoid", "logistic")


def is_exponential_or_sum(x: Node) -> bool:
    """`exp(z)` or `sum(exp(z))`, whose logarithms are functions of their own."""
    base = unmoved(x)
    return base.op == "exp" or (base.op == "sum" and base.inputs[0].op == "exp" and not _is_stable_sum(base))


@fact
def _inverse(x: Node) -> Steps[Node]:
    if is_move(x):
        return moved(x, (yield x.inputs[0])).node
    if x.op == "sum":
        return stable.logsumexp(Array(x.inputs[0].inputs[0]), axis=x.attributes["axes"]).node
    return x.inputs[-1]


def logit_or_logarithm(x: Any) -> Any:
    """The logit of what passes `is_sigmoid`, or the logarithm of what passes `is_exponential_or_sum`."""
    return Array(_inverse(x.node))


def _base(x: Node) -> float:
    """The base, if the node is a constant to a power."""
    return 2 if x.op == "exp2" else float(constant_value(x.inputs[0]) or 0) if x.op == "power" else 0


def _quotient(x: Node) -> Node | None:
    """What was written, if the node stands for a rewritten quotient that is no sigmoid."""
    written = written_as(x)
    return written if written and written.op in ("divide", "multiply") and not is_sigmoid(x) else None


def _kind_of_exponential(x: Node) -> Kind | None:
    first = x.inputs[0]
    if x.op == "exp":
        return Kind(large=not (_shift_of(first) or (first.op == "negative" and first.inputs[0].op == "absolute")))
    if x.op in ("cosh", "sinh", "expm1"):
        return Kind(large=True, added=True)
    if x.op == "subtract" and constant_value(first) == 1:
        match = _TANH_SLOPE.match(x)
        return Kind(match=match) if match else Kind(x.inputs[1:]) if is_sigmoid(x.inputs[1]) else None
    if x.op in _LOGARITHMS:
        return Kind()
    return Kind(large=True, exact=True) if 1 < _base(x) < math.inf else None


_SUMS = ("add", "subtract", "sum", "matmul")
_COMBINING = {*_SUMS, "negative", "sqrt", "prod", "multiply", "divide", "where", "concatenate"}


@fact
def _kind(x: Node) -> Steps[Kind | None]:
    if x.op == "rewritten" and (written := _quotient(x)):  # it is in range, as a softmax is
        return (kind := (yield written)) and Kind((written,), nesting=kind.nesting)
    if not x.inputs or 0 in x.shape or _is_stable_sum(x):
        return None
    if x.op not in _COMBINING and not is_move(x):
        return _kind_of_exponential(x)
    if x.op == "subtract" and (kind := _kind_of_exponential(x)):
        return kind
    parts = x.inputs[:1] if is_move(x) else x.inputs[1:] if x.op == "where" else x.inputs
    found: dict[Node, Kind] = {}
    for part in parts:
        if kind := (yield part):
            found[part] = kind
    return _combined(x, parts, found) if found else None


def _combined(x: Node, parts: tuple[Node, ...], found: dict[Node, Kind]) -> Kind | None:
    kinds = [kind for kind in found.values() if not kind.ordinary]
    plain, large = [y for y in parts if y not in found or found[y].ordinary], any(kind.large for kind in kinds)
    nesting = max(kind.nesting + (x.op in _SUMS and y.op not in ("add", "subtract")) for y, kind in found.items())
    if x.op in ("where", "concatenate"):
        joins = all(constant_value(y) == 0 for y in plain)
    elif x.op in ("add", "subtract"):
        joins = not plain or (large and build.viewed(plain[0]).size == 1)  # which leaves `p + eps` alone
    else:
        joins = large or not x.primitive.product
    if kinds and joins:
        added = x.op in _SUMS or any(kind.added for kind in kinds)
        return Kind(parts, large, added, any(kind.exact for kind in kinds), nesting)
    recurring = any(kind.nesting for kind in found.values()) and (kinds or x.primitive.product or is_move(x))
    return Kind(nesting=nesting, ordinary=True) if recurring else None


def exponential_in(x: Node) -> Kind | None:
    """None for a node that is to be used as it is."""
    return kind if x.inputs and (kind := _kind(x)) and not kind.ordinary and kind.nesting <= _MOST_NESTED else None


def _exponential(x: Node, kind: Kind) -> Scaled:
    z: Any = Array(kind.match.named["z"] if kind.match else x.inputs[-1])
    if kind.match:
        cosh = scaled.hyperbolic("cosh", z)
        return scaled.reciprocal(scaled.product(cosh, cosh))
    if x.op in ("cosh", "sinh", "expm1"):
        return scaled.hyperbolic(x.op, z)
    if x.op == "subtract":
        return Scaled(None, stable.log_sigmoid(-logit_or_logarithm(z)))
    if x.op in _LOGARITHMS:
        return Scaled(None, _LOGARITHMS[x.op](z, **x.attributes))
    return Scaled(None, z if x.op == "exp" else z * math.log(_base(x)))


def _arrays(nodes: list[Node | None]) -> Scaled:
    return Scaled(*(x and Array(x) for x in nodes))


@fact
def _rebuilt(x: Node) -> Steps[list[Node | None]]:
    """The factor and the exponent of a node with an exponential in it. As nodes, they belong to no scope."""
    kind: Any = exponential_in(x)
    if _quotient(x):
        return (yield kind.parts[0])
    if _kind_of_exponential(x):
        result = _exponential(x, kind)
    else:
        parts = []
        for part in kind.parts:
            parts.append(_arrays((yield part) if exponential_in(part) else [part, None]))
        if is_move(x):
            result = Scaled(*(None if y is None else moved(x, y.node) for y in parts[0]))
        else:
            result = scaled.COMBINED[x.op](x, *parts)
    return [None if y is None else y.node for y in result]


def _scaled(x: Any) -> Scaled:
    return _arrays(_rebuilt(x.node)) if exponential_in(x.node) else Scaled(x, None)


def logarithm(x: Any) -> Any:
    kind: Any = exponential_in(x.node)
    if kind.exact and not kind.added:
        return None
    factor, exponent = _scaled(x)
    return exponent if factor is None else np.log(factor) + exponent


def ratio(a: Any, b: Any) -> Any:
    above: Any = exponential_in(a.node)
    below: Any = exponential_in(b.node)
    at_risk = (below.added and (above or below.large)) or (above and above.large and below.large)
    if not at_risk or below.exact or (above and above.exact):
        return None
    top, (factor, exponent) = _scaled(a), _scaled(b)
    if below.added or (factor is None and top.factor is None):
        return scaled.over(top, exponent) if factor is None else scaled.over(top, exponent) / factor
    half = np.exp(0.5 * scaled.lowered(top, exponent))  # the whole may be out of range until the factors have met it
    return scaled.times(top.factor, half) * (half if factor is None else half / factor)


def is_reciprocal(x: Node) -> bool:
    written = written_as(build.viewed(x))
    return bool(written and written.op == "divide" and constant_value(written.inputs[0]) == 1)


@fact
def _divisor(x: Node) -> Steps[Node]:
    return x.attributes["written"].inputs[1] if x.op == "rewritten" else moved(x, (yield x.inputs[0])).node


def product(a: Any, b: Any) -> Any:
    """A ratio that is written as `a * (1 / c)`."""
    divisor = _divisor(b.node)
    return ratio(a, Array(divisor)) if exponential_in(divisor) else None


def is_large(x: Node) -> bool:
    return bool((kind := exponential_in(x)) and kind.large)
