"""Masks: which elements of a value the differentiated result has selected.

A mask is a node of bools with the rank of its value, and with length one on each axis along which it does not vary.
None stands for one that is true throughout. A mask that needs no data is static, and is worked out while tracing.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.buffers import summed
from jitgrad.graph.evaluate import evaluate
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.primitives.leaves import Table
from jitgrad.graph.sizes import Shape, Span, Window, slices
from jitgrad.graph.symbolic import has_symbols

Mask = Node | None

_FEW_WINDOWS = 8


def uniform(value: bool, rank: int) -> Node:
    return build.constant(value, build.BOOL, (1,) * rank)


def compact(condition: Node) -> Node:
    """An array of bools as a mask."""
    rank = len(condition.shape)
    if condition.op == "invert" and (inner := compact(condition.inputs[0])) is not condition.inputs[0]:
        return build.elementwise("invert", inner)
    if condition.op != "broadcast":
        return condition
    inner = compact(condition.inputs[0])
    return build.reshape(inner, (1,) * (rank - len(inner.shape)) + inner.shape)


def is_static(mask: Node) -> bool:
    base = build.viewed(mask)
    return base.op == "constant" or (base.op == "captured" and isinstance(base.attributes["source"], Table))


def static(selected: np.ndarray) -> Mask:
    """The mask with these values."""
    if selected.all():
        return None
    if not selected.any():
        return uniform(False, selected.ndim)
    for axis in range(selected.ndim) if selected.ndim > 1 else ():
        if ((first := selected.take([0], axis)) == selected).all():
            selected = first
    return Node("captured", (), selected.shape, build.BOOL, {"source": Table(selected.copy())})


def is_sparse(mask: Node) -> bool:
    """Whether it is false outside one window. Many such are joined at the cost of their windows."""
    return mask.op == "place" and build.is_constant(mask.inputs[0], False)


def _is_resized(x: Node) -> bool:
    """Whether it differs with the sizes, and so is left to the program."""
    spans = [n for span in x.attributes.get("window", ()) for n in span]
    return has_symbols([*x.shape, *spans, x.attributes.get("value")])


def _cover(windows: Sequence[Window], shape: Shape) -> bool:
    """Whether some windows without gaps leave nothing out. Only the order of their edges matters."""
    edges = []
    for axis, length in enumerate(shape):
        ends = sorted([0, length, *(end for x in windows for end in (x[axis].start, x[axis].last + 1))])
        edges.append([end for end, _ in itertools.groupby(ends)])
    cells = np.zeros([len(x) - 1 for x in edges], bool)
    for window in windows:
        cells[tuple(slice(x.index(span.start), x.index(span.last + 1)) for x, span in zip(edges, window))] = True
    return bool(cells.all())


def folded(mask: Mask, start: int) -> Mask:
    """A mask whose nodes were made from number `start` on, worked out if it is static."""
    if mask is None or is_sparse(mask):
        return mask
    nodes = ancestors([mask], lambda x: x.number >= start)
    given = {x for node in nodes for x in node.inputs}.difference(nodes)
    is_known = all(map(is_static, given)) and not any(map(_is_resized, [*nodes, *given]))
    return static(evaluate(mask)) if nodes and is_known else mask


def both(a: Mask, b: Mask) -> Mask:
    return a or b if a is None or b is None or a is b else build.elementwise("bitwise_and", a, b)


def union(masks: Sequence[Mask]) -> Mask:
    """The mask of a sum of gradients."""
    parts = list(filter(None, masks))
    if len(parts) < len(masks) or (len(parts) == 1 and not is_sparse(parts[0])):
        return masks[0] if len(masks) == 1 else None
    shape = build.common_shape(*[x.shape for x in parts])
    known, dense, sparse = None, [], []
    is_resized = has_symbols(shape) or any(map(_is_resized, parts))
    # A few windows go into a mask that is computed anyway, which in a loop costs less than joining a table to it.
    few = len(parts) <= _FEW_WINDOWS and not all(is_sparse(x) or is_static(x) for x in parts)
    for mask in dict.fromkeys(parts):
        piece, window = mask, None
        if is_sparse(mask):
            spans = zip(mask.attributes["window"], mask.shape, shape)
            piece, window = mask.inputs[1], tuple(span if own == full else Span(0, full) for span, own, full in spans)
        if is_static(piece) and not (few and window) and not is_resized:
            known = np.zeros(shape, bool) if known is None else known
            known[slices(window) if window else ...] |= build.is_constant(piece, True) or evaluate(piece)
        elif window:
            sparse.append((piece, window))
        else:
            dense.append(mask)
    if known is not None and known.all():
        return None
    if is_resized and not few:
        full = [
            window for piece, window in sparse if build.is_constant(piece, True) and all(x.step == 1 for x in window)
        ]
        if any(build.is_constant(x, True) for x in dense) or _cover(full, shape):
            return None
    if known is not None and (known.any() or not dense):
        dense += filter(None, [static(known)])
    total = functools.reduce(summed, dense or [uniform(False, len(shape))])
    for piece, window in sparse:
        total = build.broadcast(total, shape)
        total = build.place(total, build.elementwise("bitwise_or", build.slice_of(total, window), piece), window)
    return total


def in_window(mask: Mask, window: Window, shape: Shape) -> tuple[Node, Window, Shape]:
    """For a window of an array: the mask of that part, and the window and the array's shape as a mask has them."""
    mask = mask or uniform(True, len(shape))
    same = [mask.shape[axis] == 1 and span.length == shape[axis] for axis, span in enumerate(window)]
    spans = tuple(Span(0, 1) if alike else span for alike, span in zip(same, window))
    return mask, spans, tuple(1 if alike else length for alike, length in zip(same, shape))


def sliced(mask: Mask, window: Window) -> Mask:
    return mask and build.slice_of(mask, [Span(0, 1) if n == 1 else span for n, span in zip(mask.shape, window)])


def applied(mask: Mask, x: Node) -> Node:
    """`x` where the mask is true, and zero elsewhere."""
    if mask is None:
        return x
    return build.elementwise("where", build.broadcast(mask, x.shape), x, build.zeros(x))


def selection(x: Node) -> tuple[Node, Mask]:
    """The value and the mask of a gradient that is `masked`, or is `where(mask, value, 0)` either way round."""
    if x.op == "masked":
        return x.inputs[0], compact(x.inputs[1])
    if x.op == "where":
        condition, a, b = x.inputs
        if build.is_constant(b, 0):
            return a, compact(condition)
        if build.is_constant(a, 0):
            return b, build.elementwise("invert", compact(condition))
    return x, None
