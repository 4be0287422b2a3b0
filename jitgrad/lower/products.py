"""Gives each matrix product the form that suits its shape.

Lowering's products may have two attributes. With `folds`, the left side keeps several axes for its rows and for its
depth, and the attribute counts them. With `split`, the product is one part of a longer one.
"""

import functools
import math
from functools import partial
from typing import Any

from jitgrad.errors import Line
from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Output
from jitgrad.graph.sizes import Shape, Span
from jitgrad.graph.symbolic import derived, divides
from jitgrad.lower.layout import squeezed, viewed_strides
from jitgrad.lower.streams import summed_product
from jitgrad.lower.tuning import Tuning

_TINY_SIDE = 4
_FEWEST_ROWS_APART, _DEEPEST_APART = 1024, 32
_WORTH_STACKING = (1 << 16, 256), (1 << 10, 4)  # pairs of the least size of a weight, and the most rows that meet it


def product_output(a: Node, b: Node, *, folds: tuple[int, int] = (1, 1), split: bool = False) -> Output:
    batch = len(b.shape) - 2
    return (*a.shape[:batch], math.prod(a.shape[batch : batch + folds[0]]), b.shape[-1]), a.dtype


def product(a: Node, b: Node, line: Line | None, **attributes: Any) -> Node:
    return Node("matmul", (a, b), *product_output(a, b, **attributes), attributes, line)


def _thin_product(tuning: Tuning, node: Node) -> Node | None:
    """A product with a vector reuses nothing, so it is better as a sum that fuses with its neighbours.

    That of many short rows is stored. What follows it, as a likelihood does, then fuses with its own sum over the rows.
    """
    a, b = node.inputs
    if "folds" in node.attributes or 1 not in (*a.shape[-2:], b.shape[-1]):
        return None
    rank = len(a.shape)
    total = summed_product(_with_axis(a, rank), _with_axis(b, rank - 2), rank - 1, tuning.streams)
    total, is_apart = build.reshape(total, node.shape), 1 < a.shape[-1] <= _DEEPEST_APART
    return build.marker("barrier", total, token=0) if is_apart and node.size >= _FEWEST_ROWS_APART else total


def _tiny_products(node: Node) -> Node | None:
    """Stacks of tiny matrices fill no register tile. Written out term by term, several fit one vector."""
    a, b = node.inputs
    rank, depth = len(node.shape), a.shape[-1]
    if "folds" in node.attributes or rank < 3 or any(n > _TINY_SIDE for n in (depth, *node.shape[-2:])):
        return None
    sides = ((_span(a, rank - 1, Span(k, 1)), _span(b, rank - 2, Span(k, 1))) for k in range(depth))
    return functools.reduce(partial(build.elementwise, "add"), (build.elementwise("multiply", *x) for x in sides))


def _with_axis(x: Node, axis: int) -> Node:
    return build.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def _span(x: Node, axis: int, positions: Span) -> Node:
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


def folded_windows(node: Node) -> tuple[Node, Shape, Shape, bool] | None:
    """If a product's left side is sliding windows made into a matrix: the windows, the lengths that make that matrix's
    rows and its columns, and whether the product takes its transpose."""
    a, rank = node.inputs[0], len(node.shape)
    swapped = a.op == "transpose" and a.attributes["axes"] == (*range(rank - 2), rank - 1, rank - 2)
    matrix = a.inputs[0] if swapped else a
    if "folds" in node.attributes or matrix.op != "reshape" or not _slides(matrix):
        return None
    (windows,) = matrix.inputs
    runs = _runs(squeezed(windows.shape, windows.shape), matrix.shape)
    return None if runs is None else (windows, runs[-2], runs[-1], swapped)


def _gathered_product(node: Node) -> Node | None:
    """Reads sliding windows where they lie. As a matrix they would be several times their array's size."""
    if not (folded := folded_windows(node)):
        return None
    (windows, first, second, swapped), rank = folded, len(node.shape)
    left = build.reshape(windows, (*node.shape[:-2], *first, *second))
    if swapped:
        middle = rank - 2 + len(first)
        left = build.transpose(left, (*range(rank - 2), *range(middle, len(left.shape)), *range(rank - 2, middle)))
        first, second = second, first
    return product(left, node.inputs[1], node.line, folds=(len(first), len(second)))


def _stacked_rows(node: Node) -> Node | None:
    """Short matrices that all meet the same one, as sequences meet a layer's weight, become one tall matrix.

    Each would otherwise fetch the whole weight for its few rows, and single rows would fill no tile at all.
    """
    (a, b), (*batch, rows, columns) = node.inputs, node.shape
    if node.attributes or not batch or _slides(a) or not (strides := viewed_strides(b)):
        return None
    own, depth = len(batch), a.shape[-1]  # the leading axes, along which `b` varies
    while own and (not strides[own - 1] or batch[own - 1] == 1):
        own -= 1
    if math.prod(batch[own:]) == 1 or 1 in (depth, columns):
        return None
    if not any(depth * columns >= least and rows <= most for least, most in _WORTH_STACKING):
        return None
    shared = build.slice_of(b, [Span(0, 1 if own <= axis < len(batch) else n) for axis, n in enumerate(b.shape)])
    tall = build.reshape(a, (*batch[:own], math.prod(batch[own:]) * rows, depth))
    return build.reshape(build.matmul(tall, build.reshape(shared, (*batch[:own], depth, columns))), node.shape)


def _even_parts(wanted: int, length: int) -> int:
    """About so many, and if possible with nothing left over."""
    return next((n for n in range(wanted, wanted // 2, -1) if length % n == 0 and (n % 2 == 0 or n > 8)), wanted)


def _split_product(tuning: Tuning, node: Node) -> Node | None:
    """Turns a long inner axis into a batch of shorter ones, and sums over the batch."""
    a, b = node.inputs
    *batch, rows, columns = node.shape
    rank, depth = len(batch), b.shape[-2]
    axis = rank + node.attributes.get("folds", (1,))[0]  # the outermost of the depth, which is the one to cut
    length = a.shape[axis]
    transposed = "folds" in node.attributes or any((viewed_strides(x) or (1,))[-1] != 1 for x in (a, b))
    if "split" in node.attributes:
        return None
    wanted = min(tuning.matmul_parts(math.prod(batch), rows, columns, depth, transposed), length)
    if wanted < 2:
        return None
    parts = (
        wanted
        if wanted in (2, 4) or (wanted % 2 == 0 and divides(wanted, length))
        else derived(_even_parts, wanted, length)
    )
    whole = length - length % parts
    taken = whole * (depth // length)
    attributes = {**node.attributes, "split": True}
    left = build.reshape(_span(a, axis, Span(0, whole)), (*a.shape[:axis], parts, whole // parts, *a.shape[axis + 1 :]))
    left = build.transpose(left, (*range(rank), axis, *range(rank, axis), *range(axis + 1, len(left.shape))))
    right = build.reshape(_span(b, rank, Span(0, taken)), (*batch, parts, taken // parts, columns))
    total = build.reshape(build.reduce("sum", product(left, right, node.line, **attributes), (rank,)), node.shape)
    if whole == length:
        return total
    left, right = _span(a, axis, Span(whole, length - whole)), _span(b, rank, Span(taken, depth - taken))
    return build.elementwise("add", total, product(left, right, node.line, **attributes))


def suited_product(tuning: Tuning, node: Node) -> Node | None:
    reshaped = _tiny_products(node) or _stacked_rows(node)
    return reshaped or _thin_product(tuning, node) or _gathered_product(node) or _split_product(tuning, node)
