"""The pieces of a stencil, and where each lies in the array that a kernel walks."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jitgrad.graph.node import Node
from jitgrad.graph.primitives.updates import Concatenate
from jitgrad.graph.sizes import Shape, Size, Span, Window, whole
from jitgrad.graph.symbolic import maximum, minimum

SMALLEST = 512  # elements: the pieces of a shorter array are as quick to copy
_BORDER_SHARE = 8  # a border takes no more than this part of an axis, at each end


class Frame(NamedTuple):
    """An array of `shape` that has a node's element `i + shift` at each `i` in the box, and anything elsewhere."""

    shape: Shape
    shift: Shape
    box: Window

    def through(self, window: Window) -> "Frame":
        """The frame of the array that the node is a slice of."""
        return self._replace(shift=tuple([n + span.start for n, span in zip(self.shift, window)]))

    def on(self, window: Window) -> "Frame | None":
        """The frame of the piece that fills a window of the node, unless none of that shows."""
        shift, box = tuple([n - span.start for n, span in zip(self.shift, window)]), []
        for n, own, span in zip(shift, self.box, window):
            start = maximum(own.start, -n)
            box.append(Span(start, minimum(own.start + own.length, span.length - n) - start))
        return Frame(self.shape, shift, tuple(box)) if all(span.length > 0 for span in box) else None

    def around(self, part: Window) -> "Frame":
        """With the least box that holds all of this one outside a part of it."""
        (axis, *others) = [i for i, (a, b) in enumerate(zip(self.box, part)) if a != b]
        own, hidden = self.box[axis], part[axis]
        if others or (own.start < hidden.start and hidden.last < own.last):
            return self
        rest = Span(own.start if own.start < hidden.start else hidden.last + 1, own.length - hidden.length)
        return self._replace(box=(*self.box[:axis], rest, *self.box[axis + 1 :]))

    def covers(self, other: "Frame") -> bool:
        pairs = zip(self.box, other.box)
        return self[:2] == other[:2] and all(a.start <= b.start and b.last <= a.last for a, b in pairs)


def merged(frames: Iterable[Frame]) -> list[Frame]:
    """One frame for each shift, whose box holds those of all. Shifts may be equal though their expressions differ."""
    kept: list[Frame] = []
    for x in frames:
        if (i := next((i for i, y in enumerate(kept) if x[:2] == y[:2]), None)) is None:
            kept.append(x)
        elif not kept[i].covers(x):
            ends = [(minimum(a.start, b.start), maximum(a.last, b.last)) for a, b in zip(x.box, kept[i].box)]
            kept[i] = x._replace(box=tuple([Span(first, last - first + 1) for first, last in ends]))
    return kept


def plain(x: Node) -> Frame:
    return Frame(x.shape, (0,) * len(x.shape), whole(x.shape))


def _is_near_end(position: Size, length: Size) -> bool:
    return _BORDER_SHARE * position <= length or _BORDER_SHARE * (length - position) <= length


def follows_border(window: Window, shape: Shape) -> bool:
    """Whether it is the interior of an array, or a part of its border."""
    return all(
        x.step == 1 and _is_near_end(x.start, n) and _is_near_end(x.start + x.length, n) for x, n in zip(window, shape)
    )


def is_interior(window: Window, shape: Shape) -> bool:
    return all(2 * x.length > n for x, n in zip(window, shape)) and follows_border(window, shape)


def pieces(x: Node) -> list[tuple[Node, Window]]:
    """What an update or a concatenation places."""
    if x.op == "place":
        return [(x.inputs[1], x.attributes["window"])]
    windows = Concatenate.windows(x) if x.op == "concatenate" else x.attributes["windows"] if x.op == "join" else ()
    return list(zip(x.inputs, windows))


def shifts(x: Node) -> bool:
    """Whether a node takes or places all of a large array but a border."""
    array = x.inputs[0] if x.op == "slice" else x
    windows = [x.attributes["window"]] if x.op == "slice" else [window for _, window in pieces(x)]
    return any(is_interior(window, array.shape) for window in windows) and array.size >= SMALLEST


def shown(x: Node, frame: Frame) -> Iterator[tuple[Node, Frame]]:
    """The pieces of a join or an update that show in a frame, each over those before, and in a frame of its own.

    The first needs no window. Of a join the largest is last, so that in the interior no other is looked at.
    """
    found = [(y, own) for y, window in pieces(x) if (own := frame.on(window))]
    if x.op == "place" and (x.attributes["add"] or not found or found[0][1].box != frame.box):
        yield x.inputs[0], frame if x.attributes["add"] or not found else frame.around(found[0][1].box)
    yield from sorted(found, key=lambda piece: is_interior(piece[1].box, frame.shape))
