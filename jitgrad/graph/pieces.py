"""Follows a part of a small array back to the piece that was put there.

Code that fills small arrays element by element, and reads them so, is then scalar code, and so is its gradient.
"""

from collections.abc import Callable

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.primitives.updates import Concatenate
from jitgrad.graph.sizes import Span, Window, c_strides, window_of
from jitgrad.graph.symbolic import has_symbols

Part = tuple[Node, Window]

_LARGEST = 256  # elements. Each version of an array may be asked about each of them
_MOST_VIEWS = 4  # in a row. A loop that keeps taking `x[1:]` has a chain as long as itself


def _positions(span: Span) -> range:
    return range(span.start, span.last + span.step, span.step)


def _within(window: Window, outer: Window) -> Window | None:
    """Where one window lies in another, if it all does."""
    spans = []
    for inner, around in zip(map(_positions, window), map(_positions, outer)):
        if not all(map(around.__contains__, inner)):
            return None
        spans.append(Span(around.index(inner[0]), len(inner), inner.step // around.step))
    return window_of(spans)


def _in_view(node: Node, window: Window) -> Part | None:
    """Only for one element."""
    (x,), strides = node.inputs, c_strides(node.inputs[0].shape)
    found = node.primitive.restride(strides, x.shape, **node.attributes)
    if any(span.length > 1 for span in window) or found is None or has_symbols([found[0], *found[1]]):
        return None
    position = found[0] + sum(span.start * stride for span, stride in zip(window, found[1]))
    return x, tuple([Span(position // stride % length, 1) for stride, length in zip(strides, x.shape)])


def _in_place(node: Node, window: Window) -> Part | None:
    (base, piece), written = node.inputs, node.attributes["window"]
    if _is_resized(written):
        return None
    if any({*_positions(a)}.isdisjoint(_positions(b)) for a, b in zip(window, written)):
        return base, window
    inside = None if node.attributes["add"] else _within(window, written)
    return None if inside is None else (piece, inside)


def _in_concatenation(node: Node, window: Window) -> Part | None:
    parts = ((x, _within(window, own)) for x, own in zip(node.inputs, Concatenate.windows(node)))
    return next(((x, inside) for x, inside in parts if inside), None)


_ASSEMBLED: dict[str, Callable[[Node, Window], Part | None]] = {"place": _in_place, "concatenate": _in_concatenation}


def _is_resized(window: Window) -> bool:
    return has_symbols([n for span in window for n in span])


def _earlier(node: Node, window: Window) -> Part | None:
    """The same elements in one of the node's inputs."""
    step = _in_view if node.primitive.view else _ASSEMBLED.get(node.op)
    if step is None or has_symbols([n for x in (node, *node.inputs) for n in x.shape]):
        return None
    return step(node, window) if max(node.inputs[0].size, node.size) <= _LARGEST else None


def direct_read(read: Node) -> Node | None:
    """For a slice of an array that was put together: the same elements, from the one piece that has them.

    The result is the piece itself, or a new slice of it. For one element, it may have another rank.
    """
    part: Part = read.inputs[0], read.attributes["window"]
    if _is_resized(part[1]) or not read.size:
        return None
    passed, views = list[Part](), 0
    while views <= _MOST_VIEWS and (following := part[0].memo.get((direct_read, part[1])) or _earlier(*part)):
        views = views + 1 if part[0].primitive.view else 0
        passed += [] if views else [part]
        part = following
    for node, window in passed:
        node.memo[direct_read, window] = part
    return build.slice_of(*part) if passed else None


def from_piece(read: Node) -> Node | None:
    """`direct_read`, as a rewrite rule."""
    found = direct_read(read)
    return found and build.reshape(found, read.shape)
