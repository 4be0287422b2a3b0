"""What a scan reads at an index that counts its steps becomes a slice, and what it tests of one becomes a constant."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from jitgrad.graph import build
from jitgrad.graph.body import stride_of
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.sizes import Span
from jitgrad.graph.symbolic import integer
from jitgrad.lower.loops.scans import Scan

_ARITHMETIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
}
_ORDERINGS = {"less": operator.lt, "less_equal": operator.le, "greater": operator.gt, "greater_equal": operator.ge}


class _Ends(NamedTuple):
    """An integer that changes by the same amount at each step: its values at the first row and at the last."""

    first: int
    last: int


def _progressions(nodes: list[Node], found: dict[Node, _Ends]) -> dict[Node, _Ends]:
    """Extends the integers that are known. Each is one number at each step, or is a vector along the steps."""
    for x in nodes:
        inputs = [found[y] for y in x.inputs if y in found]
        if x.dtype != build.INDEX or len(inputs) < len(x.inputs):
            continue
        if x.op == "constant":
            found[x] = _Ends(integer(x.attributes["value"]), integer(x.attributes["value"]))
        elif x.op in ("broadcast", "reshape") and x.inputs[0].size == 1:
            found[x] = inputs[0]
        elif x.op in _ARITHMETIC and (x.op != "multiply" or any(a == b for a, b in inputs)):
            ends = _Ends(*(_ARITHMETIC[x.op](*values) for values in zip(*inputs)))
            found |= {x: ends} if max(map(abs, ends)) < 2**63 else {}
    return found


def _counters(scan: Scan) -> dict[Node, _Ends]:
    found: dict[Node, _Ends] = {}
    for x, y in scan.following.items():
        first, (stride, sign) = scan.first[x], stride_of(x, y) or (y, 0)
        if sign and x.dtype == build.INDEX and first.op == stride.op == "constant":
            start = integer(first.attributes["value"])
            ends = start, start + (scan.length - 1) * sign * integer(stride.attributes["value"])
            found |= {x: _Ends(*ends[:: -1 if scan.node.attributes["reverse"] else 1])} if abs(ends[1]) < 2**63 else {}
    for x, outer in scan.sliced.items():
        if x.dtype == build.INDEX and not x.shape:
            nodes = ancestors([outer], lambda y: y.dtype == build.INDEX and y.shape in ((), (scan.length,)))
            along = _progressions(nodes, {y: _Ends(0, y.size - 1) for y in nodes if y.op == "iota"})
            found |= {x: along[outer]} if outer in along else {}
    return _progressions(scan.nodes, found)


def _decided(x: Node, known: dict[Node, _Ends]) -> Node | None:
    if x.op not in _ORDERINGS or not all(y in known for y in x.inputs):
        return None
    first, last = map(_ORDERINGS[x.op], *(known[y] for y in x.inputs))
    return build.constant(first, build.BOOL, x.shape) if first == last else None


def _row(scan: Scan, x: Node, known: dict[Node, _Ends]) -> Node | None:
    if x.op != "gather" or x.attributes["axis"] or x.shape[0] != 1 or x.inputs[1] not in known:
        return None
    array, (first, last) = x.inputs[0], known[x.inputs[1]]
    stride = (last - first) // (scan.length - 1)
    is_whole = (array.inputs[0] if array.op == "reshape" else array) in scan.fixed
    # Other strides would have the rows copied before the loop.
    if not is_whole or stride != 1 or first < 0 or last >= array.shape[0]:
        return None
    rows = build.slice_of(scan.outside(array), build.along(array.shape, 0, Span(first, scan.length)))
    return build.reshape(scan.slice_of(rows), x.shape)


def slice_by_counters(scan: Scan) -> None:
    while True:
        known = _counters(scan)
        changes = {x: y for x in scan.nodes if (y := _decided(x, known) or _row(scan, x, known))}
        if not changes:
            return
        scan.replace(changes)
        scan.simplify()
