"""Rewrites that reshape the work for parallel hardware.

Every choice here depends on shapes alone, so a result never depends on the number of threads.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jitgrad.graph import build
from jitgrad.graph.elementwise import REDUCTIONS
from jitgrad.graph.node import Graph, Node
from jitgrad.lower.rewrite import rewrite, table
from jitgrad.lower.simplify import trivial_reduction


class Tuning(NamedTuple):
    """What a backend asks of the lowering."""

    # Into how many parts to split a reduction, given its number of results, the number of values in each, and
    # whether it runs along the last axis.
    reduction_parts: Callable[[int, int, bool], int] = lambda results, length, along_rows: 1
    # Into how many parts to split a product's inner axis, given its batch, rows, columns and inner length, and
    # whether either side is transposed.
    matmul_parts: Callable[[int, int, int, int, bool], int] = lambda batch, rows, columns, depth, transposed: 1
    # Smaller temporaries keep memory of their own, which lets independent instructions overlap.
    smallest_reused: int = 0
    # Whether the backend counts a scan's steps and moves cursors along its arrays, in place of kernels that index them.
    counts_steps: bool = False


def _thin_product(node: Node) -> Node | None:
    """A product with a vector reuses nothing, so it is better as a sum that fuses with its neighbours."""
    a, b = node.inputs
    if 1 not in (*a.shape[-2:], b.shape[-1]):
        return None
    rank = len(a.shape)
    terms = build.elementwise("multiply", build.reshape(a, (*a.shape, 1)), _with_axis(b, rank - 2))
    return build.reshape(build.reduce("sum", terms, (rank - 1,)), node.shape)


def _with_axis(x: Node, axis: int) -> Node:
    return build.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def _span(x: Node, axis: int, positions: range) -> Node:
    return build.slice_of(x, tuple(positions if i == axis else range(length) for i, length in enumerate(x.shape)))


def _split_product(tuning: Tuning, node: Node) -> Node | None:
    """Turns a long inner axis into a batch of shorter ones, and sums over the batch."""
    a, b = node.inputs
    *batch, rows, depth = a.shape
    columns, rank = b.shape[-1], len(a.shape)
    transposed = "transpose" in (a.op, b.op)
    wanted = min(tuning.matmul_parts(math.prod(batch), rows, columns, depth, transposed), depth)
    if wanted < 2 or node.attributes.get("split"):
        return None
    parts = next((n for n in range(wanted, max(wanted // 2, 1), -1) if depth % n == 0), wanted)
    length = depth // parts
    whole, rest = range(parts * length), range(parts * length, depth)

    def product(left: Node, right: Node) -> Node:
        shape = (*left.shape[:-1], columns)
        return Node("matmul", (left, right), shape, node.dtype, {"split": True}, node.line)

    left = build.reshape(_span(a, rank - 1, whole), (*batch, rows, parts, length))
    left = build.transpose(left, (*range(rank - 2), rank - 1, rank - 2, rank))
    right = build.reshape(_span(b, rank - 2, whole), (*batch, parts, length, columns))
    total = build.reshape(build.reduce("sum", product(left, right), (rank - 2,)), node.shape)
    if not rest:
        return total
    return build.elementwise("add", total, product(_span(a, rank - 1, rest), _span(b, rank - 2, rest)))


def _split_reduction(tuning: Tuning, node: Node) -> Node | None:
    """Reduces in parts, along a new first axis, and then over the parts."""
    (x,) = node.inputs
    if "parts" in node.attributes or "parts" in x.attributes:
        return None
    axes = node.attributes["axes"]
    along_rows = max(i for i, length in enumerate(x.shape) if length > 1) in axes
    parts = min(tuning.reduction_parts(node.size, x.size // node.size, along_rows), max(x.shape[i] for i in axes))
    if parts < 2:
        return None
    partials = Node(node.op, (x,), (parts, *node.shape), node.dtype, {"axes": axes, "parts": parts}, node.line)
    return build.reshape(build.reduce(node.op, partials, (0,)), node.shape)


def expand(graph: Graph, tuning: Tuning) -> Graph:
    rules = table(
        (("matmul",), _thin_product),
        (("matmul",), partial(_split_product, tuning)),
        (REDUCTIONS, trivial_reduction),
        (REDUCTIONS, partial(_split_reduction, tuning)),
    )
    return rewrite(graph, rules)
