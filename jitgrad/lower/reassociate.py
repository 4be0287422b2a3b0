"""Moves the brackets in a chain of products, where that takes much less work: `(A @ B) @ x` becomes `A @ (B @ x)`.

If a product is only multiplied again, or summed, each of those readers is applied to its factors in turn, and it is
never made. A sum along an axis is a product with ones. The gradient of `A @ B @ x` holds an outer product, which goes
the same way. Readers reach a product through transposes, scalings and additions.

This is done only in float64. In float32 a new partial product can well overflow or vanish, and terms that cancel have
few digits to spare.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from jitgrad.graph import build
from jitgrad.graph.node import Graph, Node, ancestors, building
from jitgrad.graph.sizes import Size
from jitgrad.lower.layout import viewed_strides
from jitgrad.lower.simplify import FEWEST_PRODUCTS, simplify, unbroadcast
from jitgrad.trace.scope import setting

_LEAST_GAIN = 2
_MOST_READERS, _FARTHEST, _MOST_ROUNDS = 8, 64, 4
LEFT, RIGHT, TOTAL = range(3)


class _Demand(NamedTuple):
    """A reader wants only `X @ value`, `value @ X`, or the sum of all the elements."""

    side: int
    width: Size = 1  # of `X`
    others: int = 0  # the terms that the value is added to, each of which `X` would then have to multiply
    distance: int = 0  # from the reader, in nodes


def _is_product(x: Node) -> bool:
    return x.primitive.product and not x.attributes and x.dtype == "float64"


def _swaps(x: Node) -> bool:
    rank = len(x.shape)
    return x.op == "transpose" and x.attributes["axes"] == (*range(rank - 2), rank - 1, rank - 2)


def _terms(x: Node) -> tuple[Node, ...]:
    """The inputs that a reader can be applied to in the node's place."""
    if x.op in ("transpose", "reshape", "negative", "add", "subtract"):
        return x.inputs
    arrays = tuple([y for y in x.inputs if unbroadcast(y).shape]) if x.op in ("multiply", "divide") else ()
    return arrays if len(arrays) == 1 and (x.op == "multiply" or arrays[0] is x.inputs[0]) else ()


def _passed(x: Node, demand: _Demand) -> _Demand | None:
    """What a demand on a node asks of its terms."""
    demand = demand._replace(others=demand.others + len(_terms(x)) - 1, distance=demand.distance + 1)
    if not x.primitive.view or demand.side == TOTAL:
        return demand
    return demand._replace(side=LEFT + RIGHT - demand.side) if _swaps(x) else None


def _distinct(x: Node) -> Size:
    """The elements of a batch of matrices, with those that repeat counted once."""
    batch = zip(x.shape[:-2], viewed_strides(x) or x.shape)
    return math.prod([*(length for length, stride in batch if stride), *x.shape[-2:]])


def _gains(product: Node, demands: list[_Demand]) -> bool:
    a, b = product.inputs
    saved = product.size * (a.shape[-1] + sum([x.width * (1 - x.others) for x in demands if x.side != TOTAL]))
    added = sum([_distinct(a) + _distinct(b) if x.side == TOTAL else x.width * (a.size + b.size) for x in demands])
    return bool(saved >= FEWEST_PRODUCTS and saved >= _LEAST_GAIN * added)


def _own_demand(x: Node, reached: dict[Node, Node]) -> tuple[int, _Demand] | None:
    """The input that a reader could do without, and what it wants of that."""
    if x.op == "sum" and x.inputs[0] in reached:
        axes, rank = x.attributes["axes"], len(x.shape)
        side = TOTAL if x.size == 1 else LEFT if rank - 2 in axes else RIGHT if rank - 1 in axes else None
        return None if side is None else (0, _Demand(side))
    if not _is_product(x):
        return None
    sides = enumerate([_Demand(RIGHT, x.shape[-1]), _Demand(LEFT, x.shape[-2])])
    return next(((i, d) for i, d in sides if x.inputs[i] in reached and _gains(reached[x.inputs[i]], [d])), None)


def _plan(graph: Graph, nodes: list[Node]) -> tuple[set[Node], dict[Node, tuple[int, _Demand]]]:
    """The nodes that need not be made, and the readers of those."""
    reached: dict[Node, Node] = {}  # a product that each node is linear in
    for x in nodes:
        if _is_product(x):
            reached[x] = x
        elif reached and (below := next((reached[y] for y in _terms(x) if y in reached), None)):
            reached[x] = below
    wanted, dropped, readers = set(graph.roots), set[Node](), dict[Node, tuple[int, _Demand]]()
    demands: dict[Node, list[_Demand]] = defaultdict(list)
    for x in reversed(nodes if reached else ()):
        asked = demands[x] if x in reached and x not in wanted else []
        if len(asked) > _MOST_READERS or any(d.distance > _FARTHEST for d in asked):
            asked = []
        if asked and _is_product(x) and _gains(x, asked):
            dropped.add(x)
            for y, outer in zip(x.inputs, (LEFT, RIGHT)):
                demands[y] += [_Demand(outer if d.side == TOTAL else d.side, d.width, 0, d.distance + 1) for d in asked]
        elif asked and not _is_product(x) and all(passed := [_passed(x, d) for d in asked]):
            for y in _terms(x):
                demands[y] += filter(None, passed)
            wanted.update(set(x.inputs).difference(_terms(x)))
        else:
            wanted.add(x)
            if own := _own_demand(x, reached):
                readers[x] = own
                demands[x.inputs[own[0]]].append(own[1])
            wanted.update([y for i, y in enumerate(x.inputs) if not own or i != own[0]])
    for x in nodes if dropped else ():
        if x not in wanted and not dropped.isdisjoint(_terms(x)):
            dropped.add(x)
    return dropped, {x: own for x, own in readers.items() if x.inputs[own[0]] in dropped}


def _ones(x: Node, side: int) -> Node:
    *batch, rows, columns = x.shape
    return build.constant(1, x.dtype, (*batch, columns, 1) if side == RIGHT else (*batch, 1, rows))


def _total(x: Node) -> Node:
    return build.reshape(build.reduce("sum", x, tuple(range(len(x.shape)))), ())


class _Rewriter:
    def __init__(self, dropped: set[Node]) -> None:
        self.dropped, self.found = dropped, dict[Node, Node]()

    def applied(self, x: Node, side: int, other: Node) -> Node:
        """`other @ x`, `x @ other`, or the total of `x`."""
        if x not in self.dropped:
            x = self.found[x]
            return _total(x) if side == TOTAL else build.matmul(*((other, x) if side == LEFT else (x, other)))
        if _is_product(x):
            if side == TOTAL:
                sums = (self.applied(y, outer, _ones(y, outer)) for y, outer in zip(x.inputs, (LEFT, RIGHT)))
                return _total(build.matmul(*sums))
            first, second = x.inputs if side == LEFT else x.inputs[::-1]
            return self.applied(second, side, self.applied(first, side, other))
        if not x.primitive.view:
            terms = _terms(x)
            inputs = [self.applied(y, side, other) if y in terms else unbroadcast(self.found[y]) for y in x.inputs]
            return build.elementwise(x.op, *inputs)
        if side == TOTAL:
            return self.applied(x.inputs[0], side, other)
        return build.matrix_transpose(self.applied(x.inputs[0], LEFT + RIGHT - side, build.matrix_transpose(other)))

    def read(self, x: Node, position: int, side: int) -> Node:
        """The new form of a reader."""
        source = x.inputs[position]
        if x.op != "sum":
            return self.applied(source, side, self.found[x.inputs[1 - position]])
        if side == TOTAL:
            return build.reshape(self.applied(source, side, source), x.shape)
        return x.with_inputs((self.applied(source, side, _ones(source, side)),))


def _improved(graph: Graph) -> Graph | None:
    nodes = ancestors(graph.roots)
    dropped, readers = _plan(graph, nodes)
    if not dropped:
        return None
    rewriter = _Rewriter(dropped)
    found = rewriter.found
    for x in nodes:
        if x in readers:
            with setting(building, line=x.line):
                found[x] = rewriter.read(x, readers[x][0], readers[x][1].side)
        elif x not in dropped:
            found[x] = x.with_inputs(tuple([found[y] for y in x.inputs]))
    return simplify(graph.map(found.__getitem__))


def reassociate(graph: Graph) -> Graph:
    """The graph must be simplified, and stays so. The thin products that one round makes are readers in the next."""
    for _ in range(_MOST_ROUNDS):
        if not (improved := _improved(graph)):
            break
        graph = improved
    return graph
