"""Rewrites that reshape the work for parallel hardware.

Every choice here depends on shapes alone, so a result never depends on the number of threads.
"""

import functools
import itertools
import math
from functools import partial

from jitgrad.graph import build
from jitgrad.graph.elementwise import REDUCTIONS
from jitgrad.graph.node import Graph, Node, Shape, ancestors
from jitgrad.graph.patterns import table
from jitgrad.graph.sizes import Span, Window
from jitgrad.lower.layout import squeezed
from jitgrad.lower.rewrite import rewrite
from jitgrad.lower.simplify import trivial_reduction
from jitgrad.lower.tuning import Tuning

_TINY_SIDE = 4
_MOST_TILES = 64  # bounds the walk down a chain of updates


def _thin_product(node: Node) -> Node | None:
    """A product with a vector reuses nothing, so it is better as a sum that fuses with its neighbours."""
    a, b = node.inputs
    if "folds" in node.attributes or 1 not in (*a.shape[-2:], b.shape[-1]):
        return None
    rank = len(a.shape)
    terms = build.elementwise("multiply", build.reshape(a, (*a.shape, 1)), _with_axis(b, rank - 2))
    return build.reshape(build.reduce("sum", terms, (rank - 1,)), node.shape)


def _tiny_products(node: Node) -> Node | None:
    """Stacks of tiny matrices fill no register tile. Written out term by term, several fit one vector."""
    a, b = node.inputs
    rank, depth = len(node.shape), a.shape[-1]
    if "folds" in node.attributes or rank < 3 or max(depth, *node.shape[-2:]) > _TINY_SIDE:
        return None
    sides = ((_span(a, rank - 1, range(k, k + 1)), _span(b, rank - 2, range(k, k + 1))) for k in range(depth))
    return functools.reduce(partial(build.elementwise, "add"), (build.elementwise("multiply", *x) for x in sides))


def _with_axis(x: Node, axis: int) -> Node:
    return build.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def _span(x: Node, axis: int, positions: range) -> Node:
    return build.slice_of(x, build.along(x.shape, axis, positions))


def _slides(x: Node) -> bool:
    while x.primitive.view and x.op != "slide":
        x = x.inputs[0]
    return x.op == "slide"


def _runs(lengths: Shape, products: Shape) -> list[Shape] | None:
    """The lengths in consecutive runs with those products, if they part so."""
    left, runs = list(lengths), []
    for product in products:
        run: Shape = ()
        while math.prod(run) < product:
            run += (left.pop(0),)
        if math.prod(run) != product:
            return None
        runs.append(run)
    return runs


def _gathered_product(node: Node) -> Node | None:
    """Reads sliding windows where they lie. Made into a matrix first, they would be several times their array's size.

    The left side then keeps its several axes for rows and for depth, and the attribute `folds` counts them.
    """
    a, b = node.inputs
    rank = len(node.shape)
    swapped = a.op == "transpose" and a.attributes["axes"] == (*range(rank - 2), rank - 1, rank - 2)
    matrix = a.inputs[0] if swapped else a
    if "folds" in node.attributes or matrix.op != "reshape" or not _slides(matrix):
        return None
    (windows,) = matrix.inputs
    runs = _runs(squeezed(windows.shape, windows.shape), matrix.shape)
    if runs is None:
        return None
    first, second = runs[-2:]
    left = build.reshape(windows, (*matrix.shape[:-2], *first, *second))
    if swapped:
        middle = rank - 2 + len(first)
        left = build.transpose(left, (*range(rank - 2), *range(middle, len(left.shape)), *range(rank - 2, middle)))
        first, second = second, first
    return Node("matmul", (left, b), node.shape, node.dtype, {"folds": (len(first), len(second))}, node.line)


def _split_product(tuning: Tuning, node: Node) -> Node | None:
    """Turns a long inner axis into a batch of shorter ones, and sums over the batch."""
    a, b = node.inputs
    *batch, rows, columns = node.shape
    rank, depth = len(batch), b.shape[-2]
    axis = rank + node.attributes.get("folds", (1,))[0]  # the outermost of the depth, which is the one to cut
    length = a.shape[axis]
    transposed = "transpose" in (a.op, b.op) or "folds" in node.attributes
    wanted = min(tuning.matmul_parts(math.prod(batch), rows, columns, depth, transposed), length)
    if wanted < 2 or node.attributes.get("split"):
        return None
    parts = next((n for n in range(wanted, wanted // 2, -1) if length % n == 0 and (n % 2 == 0 or n > 8)), wanted)
    whole = length - length % parts
    taken = whole * (depth // length)

    def product(left: Node, right: Node) -> Node:
        shape = (*right.shape[:-2], rows, columns)
        return Node("matmul", (left, right), shape, node.dtype, {**node.attributes, "split": True}, node.line)

    left = build.reshape(_span(a, axis, range(whole)), (*a.shape[:axis], parts, whole // parts, *a.shape[axis + 1 :]))
    left = build.transpose(left, (*range(rank), axis, *range(rank, axis), *range(axis + 1, len(left.shape))))
    right = build.reshape(_span(b, rank, range(taken)), (*batch, parts, taken // parts, columns))
    total = build.reshape(build.reduce("sum", product(left, right), (rank,)), node.shape)
    if whole == length:
        return total
    rest = product(_span(a, axis, range(whole, length)), _span(b, rank, range(taken, depth)))
    return build.elementwise("add", total, rest)


def _join(like: Node, pieces: list[Node], windows: list[Window]) -> Node:
    """An array that its pieces fill exactly. They may be written in any order, or by one kernel."""
    return Node("join", tuple(pieces), like.shape, like.dtype, {"windows": tuple(windows)}, like.line)


def _concatenation(node: Node) -> Node:
    axis = node.attributes["axis"]
    edges = itertools.accumulate((x.shape[axis] for x in node.inputs), initial=0)
    windows = [build.along(node.shape, axis, range(*span)) for span in itertools.pairwise(edges)]
    return _join(node, list(node.inputs), windows)


def _apart(first: Span, second: Span) -> bool:
    """Whether two spans certainly share no position: they interleave, or one ends before the other starts."""
    lower, upper = sorted(sorted((x.start, x.last)) for x in (first, second))
    return (first.start - second.start) % math.gcd(first.step, second.step) != 0 or lower[1] < upper[0]


def _tiling(node: Node) -> Node | None:
    """Updates that write each element of a constant array once, as the gradient of a split does."""
    updates: list[Node] = []
    base = node
    while base.op == "place" and len(updates) < _MOST_TILES:
        updates.insert(0, base)
        base = base.inputs[0]
    start, windows = build.viewed(base), [x.attributes["window"] for x in updates]
    if start.op != "constant" or sum(x.inputs[1].size for x in updates) != node.size:
        return None
    if not all(any(map(_apart, *pair)) for pair in itertools.combinations(windows, 2)):
        return None
    pieces = [build.elementwise("add", start, x.inputs[1]) if x.attributes["add"] else x.inputs[1] for x in updates]
    return _join(node, pieces, windows)


def _parts(tuning: Tuning, reduction: Node) -> int:
    (x,), axes = reduction.inputs, reduction.attributes["axes"]
    if "parts" in reduction.attributes or "parts" in x.attributes:
        return 1
    along_rows = max(i for i, length in enumerate(x.shape) if length > 1) in axes
    most = max(x.shape[axis] for axis in axes)
    return min(tuning.reduction_parts(reduction.size, x.size // reduction.size, along_rows), most)


def _split_reduction(tuning: Tuning, node: Node) -> Node | None:
    """Reduces in parts, along a new first axis, and then over the parts."""
    (x,), axes, parts = node.inputs, node.attributes["axes"], _parts(tuning, node)
    if parts < 2:
        return None
    partials = Node(node.op, (x,), (parts, *node.shape), node.dtype, {"axes": axes, "parts": parts}, node.line)
    return build.reshape(build.reduce(node.op, partials, (0,)), node.shape)


def expand(graph: Graph, tuning: Tuning) -> Graph:
    """Gives each product the form that suits its shape, and turns what fills an array piece by piece into a join."""
    rules = table(
        (("matmul",), _tiny_products),
        (("matmul",), _thin_product),
        (("matmul",), _gathered_product),
        (("matmul",), partial(_split_product, tuning)),
        (("concatenate",), _concatenation),
        (("place",), _tiling),
        (REDUCTIONS, trivial_reduction),
    )
    return rewrite(graph, rules)


def split_reductions(graph: Graph, tuning: Tuning) -> Graph:
    """How a reduction is best split depends on the order of its axes in memory, so this comes after `arrange`."""
    if not any(node.op in REDUCTIONS and _parts(tuning, node) > 1 for node in ancestors(graph.roots)):
        return graph
    return rewrite(graph, table((REDUCTIONS, partial(_split_reduction, tuning))))
