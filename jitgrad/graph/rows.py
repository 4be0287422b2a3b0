"""Arrays that are zero outside a few rows, as the gradient of a lookup is, and work that visits only those rows.

The rows are listed as they were looked up, with repeats. A row's value is held at its last mention, and the other
mentions hold zeros. So sums come out as they do on the whole array, in the same order.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from jitgrad.graph import build, masks
from jitgrad.graph.buffers import lineage
from jitgrad.graph.evaluate import applied, computed
from jitgrad.graph.node import Node
from jitgrad.graph.patterns import Steps, constant_value, fact
from jitgrad.graph.sizes import Shape, Size, Span, with_length
from jitgrad.graph.symbolic import is_ragged

SMALLEST = 4096  # elements: a shorter array is as quick to walk whole
_SMALLEST_LOOKED_UP, _SHORTEST_ROW = 1 << 20, 16  # elements
_SORTING = 32  # elements that could be walked in the time that it takes to sort one index
_MOST_COMPARED = 128  # up to this many indices, comparing all pairs finds the repeats sooner than sorting does
_SCALED = {"multiply": (0, 1), "absorbing_multiply": (0, 1), "divide": (0,)}  # the inputs that the other one scales


def last_mentions(index: Node) -> Node:
    """For each element of a vector, the position of the last that equals it."""
    (count,), zeros = index.shape, build.constant(0, build.INDEX, index.shape)
    if not is_ragged(count) and count <= _MOST_COMPARED:
        equal = build.elementwise("equal", build.reshape(index, (count, 1)), index)
        positions = build.elementwise("where", equal, build.iota(count), zeros)
        return build.reshape(build.reduce("max", positions, (1,)), (count,))
    (order,) = build.items(build.routine("argsort", [index], [(index.shape, build.INDEX)]))
    ordered = build.gather(index, order, 0)
    changes = build.elementwise("not_equal", *(build.slice_of(ordered, [Span(i, count - 1)]) for i in (0, 1)))
    is_last = build.cast(build.concatenate([changes, build.constant(True, build.BOOL, (1,))], 0), build.INDEX)
    column = build.reshape(is_last, (count, 1))
    (ended,) = build.items(build.routine("cumulate", [column], [(column.shape, build.INDEX)], op="add"))
    run = build.elementwise("subtract", build.reshape(ended, (count,)), is_last)
    last = build.scatter(zeros, run, build.elementwise("multiply", order, is_last), 0)
    return build.put(zeros, order, build.gather(last, run, 0), 0)


class Support(NamedTuple):
    """Where an array of this shape, or a reshaped one, may be other than zero."""

    shape: Shape
    axis: int
    updates: tuple[Node, ...]  # the scatters and puts that name the rows

    @property
    def mentions(self) -> Size:
        return sum(x.inputs[1].shape[self.axis] for x in self.updates)


def _joined(parts: list[Support]) -> Support | None:
    if any(x[:2] != parts[0][:2] for x in parts):
        return None
    return parts[0]._replace(updates=tuple(dict.fromkeys(y for x in parts for y in x.updates)))


def _is_uniform(x: Node) -> bool:
    return build.underlying(x).size == 1


def _operands(x: Node) -> list[Node]:
    """The inputs whose zeros make those of the result."""
    if (under := computed(x)) is not x:
        return [under]
    if x.op in ("reshape", "scatter", "put"):
        return [x.inputs[0]] if constant_value(computed(x.inputs[0])) != 0 else []
    return [y for y in x.inputs[x.op == "where" :] if not _is_uniform(y)] if x.primitive.elementwise else []


def _keeps_zeros(x: Node, operands: list[Node]) -> bool:
    """Scaling keeps them even by a number that is not finite, as it does a gradient's outside its mask."""
    if any(x.inputs[i] in operands and x.inputs[1 - i] not in operands for i in _SCALED.get(x.op, ())):
        return True
    values = [y.dtype.type(0) if y in operands else constant_value(y) for y in x.inputs]
    if x.op == "where":
        return values[1] == 0 and values[2] == 0
    with np.errstate(all="ignore"):
        return all(y is not None for y in values) and bool(applied(x, *map(np.asarray, values)) == 0)


@fact
def support(x: Node) -> Steps[Support | None]:
    """None unless the array is made from zeros by updates of whole rows, and by work that keeps zeros."""
    parts, operands = [], _operands(x)
    for y in operands:
        if not (part := (yield y)):
            return None
        parts.append(part)
    if x.op in ("scatter", "put"):
        index, axis = x.inputs[1], x.attributes["axis"]
        lines = (index.inputs[0] if index.op == "broadcast" else index).shape
        if not index.size or any(n != 1 for i, n in enumerate(lines, len(x.shape) - len(lines)) if i != axis):
            return None
        parts.append(Support(x.shape, axis, (x,)))
    return _joined(parts) if parts and (not x.primitive.elementwise or _keeps_zeros(x, operands)) else None


class Rows:
    """The rows of a support."""

    def __init__(self, found: Support) -> None:
        self.support, (shape, axis, updates) = found, found
        self.shape = with_length(shape, axis, found.mentions)
        lengths = [x.inputs[1].shape[axis] for x in updates]
        lines = [masks.compact(x.inputs[1]) for x in updates]
        parts = [build.broadcast(build.reshape(x, (x.size,)), (length,)) for x, length in zip(lines, lengths)]
        index = build.concatenate(parts, 0) if parts[1:] else parts[0]
        for op, limit in (("maximum", 0), ("minimum", shape[axis] - 1)):  # as the updates do themselves
            index = build.elementwise(op, index, build.constant(limit, build.INDEX))
        self.index, self._last = index, last_mentions(index)
        self._spans = dict(zip(updates, map(Span, itertools.accumulate(lengths, initial=0), lengths)))

    def _spread(self, places: Node) -> Node:
        return build.index_along(places, self.shape, self.support.axis)

    def _covers(self, other: Support | None) -> bool:
        return other is not None and _joined([self.support, other]) == self.support

    def taken(self, x: Node) -> Node:
        """These rows of any array."""
        if _is_uniform(x):
            return build.broadcast(build.reshape(build.underlying(x), ()), self.shape)
        return build.gather(build.reshape(x, self.support.shape), self._spread(self.index), self.support.axis)

    def held(self, root: Node) -> Node:
        """The values of an array with this support, each at the last mention of its row."""
        nodes, pending = {root}, [root]
        for x in pending:
            tests = [y for y in x.inputs[:1] if x.op == "where" and self._covers(support(y))]
            pending += (new := [y for y in dict.fromkeys([*_operands(x), *tests]) if y not in nodes])
            nodes.update(new)
        found: dict[Node, Node] = {}
        for x in sorted(nodes, key=lambda x: x.number):
            if x in self._spans:
                places = self._spread(build.slice_of(self._last, [self._spans[x]]))
                base = found.get(x.inputs[0]) or build.constant(0, x.dtype, self.shape)
                found[x] = build.apply(x.op, base, places, x.inputs[2], axis=self.support.axis)
            elif x.primitive.elementwise:
                inputs = tuple(found.get(y) or self.taken(y) for y in x.inputs)
                found[x] = Node(x.op, inputs, self.shape, x.dtype, x.attributes, x.line)
            else:
                found[x] = found[_operands(x)[0]]
        return found[root]

    def repeated(self, held: Node) -> Node:
        """With each row's value at all of its mentions."""
        return build.gather(held, self._spread(self._last), self.support.axis)

    def updated(self, op: str, x: Node, values: Node) -> Node:
        """An array after a scatter of held values, or a put of repeated ones."""
        base = build.reshape(x, self.support.shape)
        return build.reshape(build.apply(op, base, self._spread(self.index), values, axis=self.support.axis), x.shape)


def few_rows(x: Node) -> Support | None:
    """The support, if it is quicker to visit than the whole array is."""
    found = support(x) if x.size >= SMALLEST else None
    return found if found and found.mentions * (4 * x.size // found.shape[found.axis] + _SORTING) <= x.size else None


def sparse_sum(node: Node) -> Node | None:
    """For `w + g` or `w - g`, where `w` is an array in memory and `g` has few rows: an update of those rows."""
    if node.op not in ("add", "subtract") or node.size < SMALLEST:
        return None
    for total, x in (node.inputs, node.inputs[::-1])[: 1 + (node.op == "add")]:
        if node.dtype.kind == "f" and (found := few_rows(x)) and not support(total):
            total = sparse_sum(computed(total)) or total
            if not (origin := lineage(total).origin).inputs and not origin.primitive.generated:
                values = (rows := Rows(found)).held(x)
                return rows.updated(
                    "scatter", total, build.elementwise("negative", values) if node.op != "add" else values
                )
    return None


def looked_up(node: Node) -> Node | None:
    """For a scatter of few rows into many zeros: a gather from just those rows, and from one of zeros.

    Work that must visit every element, as Adam does, then fuses with it, and the zeros are never stored.
    """
    is_large = node.size >= _SMALLEST_LOOKED_UP and constant_value(node.inputs[0]) == 0
    if not (is_large and (found := few_rows(node)) and math.prod(node.shape[found.axis + 1 :]) >= _SHORTEST_ROW):
        return None
    (_, index, values), (shape, axis, _), count = node.inputs, found, found.mentions
    line = masks.compact(index)
    line = build.broadcast(build.reshape(line, (line.size,)), (count,))
    places = build.put(build.constant(count, build.INDEX, (shape[axis],)), line, build.iota(count), 0)
    last = build.index_along(build.gather(places, line, 0), shape, axis)
    held = build.scatter(build.constant(0, node.dtype, with_length(shape, axis, count + 1)), last, values, axis)
    return build.take(held, places, axis)


def nonzero_part(x: Node) -> Node:
    """An array that has all the elements of this one, and maybe fewer zeros."""
    return Rows(found).held(x) if (found := few_rows(x)) else x


def sparse_reduction(node: Node) -> Node | None:
    """For the sum, the largest or the smallest of all the elements of an array with few rows."""
    (x,) = node.inputs
    if node.size != 1 or (part := nonzero_part(x)) is x:
        return None
    total = build.reshape(build.reduce(node.op, part, tuple(range(len(part.shape)))), node.shape)
    return total if node.op == "sum" else build.elementwise(f"{node.op}imum", total, build.zeros(total))
