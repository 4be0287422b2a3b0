"""Ragged nodes whose elements stay where they were selected.

The padded form of `x[mask]` or `A[i, j:]` has its elements at the front, which takes a gather, and for a mask a running
count too. Most code only computes on each element, and then reduces the results or stores them at the same places. That
needs nothing moved: it runs on the whole axis, under the mask of the selection.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

from jitgrad.graph import build
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.padding import Lengths, Padding, along, is_ragged_node
from jitgrad.graph.patterns import same
from jitgrad.graph.primitives.markers import Call
from jitgrad.graph.sizes import Shape, Size, Span
from jitgrad.graph.symbolic import is_ragged
from jitgrad.trace import windows
from jitgrad.trace.integers import difference

_MOST_WASTE = 2  # of an axis, over the most that a slice can take of it
_ANY: Any = "any layout"  # of a node that has nothing selected in it, such as a broadcast number
_LAYOUT, _PLACES = "layout", "places"  # in memos. The second marks the positions of a mask's true elements


def _axis(x: Node) -> int | None:
    """The ragged axis, if there is just one."""
    axes = [axis for axis, length in enumerate(x.shape) if is_ragged(length)]
    return axes[0] if len(axes) == 1 else None


def _takes_in_order(node: Node) -> bool:
    """Whether a gather or a put is at the true elements of a mask that spans its axis."""
    (base, index, *_), axis = node.inputs, node.attributes["axis"]
    places = index
    while places.op in ("reshape", "broadcast"):
        places = places.inputs[0]
    return _PLACES in places.memo and _axis(index) == axis and base.shape[axis] == places.memo[_PLACES]


class Layout(Padding):
    """Some places of an axis. Its padded forms have that whole axis, and hold anything at the other places."""

    def __init__(self, lengths: Lengths, length: Size, is_taken: Node, ranks: Node, places: Node) -> None:
        super().__init__(lengths)
        self.length, self.is_taken = length, is_taken
        self.ranks, self.places = ranks, places  # the number of each place among them, and the reverse

    def _bounds(self, shape: Shape) -> Shape:
        return tuple([self.is_taken.size if is_ragged(length) else length for length in shape])

    def valid(self, shape: Shape, axes: Iterable[int]) -> Node | None:
        return next((along(self.is_taken, i, self._bounds(shape)) for i in axes if is_ragged(shape[i])), None)

    def _is_known(self, x: Node) -> bool:
        """A direct read is made anew from the views that it stands for."""
        if self not in x.memo and (view := windows.stepwise(x)) is not x and view.memo.get(_LAYOUT) is self:
            x.memo[self] = self.read(view)
        return self in x.memo

    def read(self, view: Node) -> Node:
        base = view
        while is_ragged_node(base):
            base = windows.stepwise(base).inputs[0]
        return windows.direct(self.padded(view), base.number + 1)

    def _of_iota(self, node: Node) -> Node:
        return self.ranks

    def _of_slice(self, node: Node, x: Node) -> Node:
        spans = zip(node.attributes["window"], x.shape)
        return build.slice_of(x, [Span(0, room) if is_ragged(span.length) else span for span, room in spans])

    def _of_gather(self, node: Node, x: Node, index: Node) -> Node:
        axis = node.attributes["axis"]
        if first := windows.first_position(node):
            return windows.window(x, axis, first, node.shape[axis])
        return x if _takes_in_order(node) else build.gather(x, index, axis)

    def _of_put(self, node: Node, base: Node, index: Node, values: Node) -> Node:
        return self.chosen(node.inputs[2], values, base)

    def chosen(self, x: Node, inside: Node, outside: Node) -> Node:
        """Between two arrays with the shape of the padded form of `x`."""
        valid = self.valid(x.shape, range(len(x.shape)))
        assert valid
        return build.elementwise("where", valid, inside, outside)


class Layouts(Padding):
    """Pads at the end, except for work whose ragged operands all have one layout."""

    def __init__(self, lengths: Lengths) -> None:
        super().__init__(lengths)
        self._layouts: list[tuple[Node | None, Layout]] = []  # each with the start of its slice

    def note_mask(self, mask: Node, ranks: Node, places: Node, selections: Iterable[tuple[Node, Node]]) -> None:
        """`places` has the positions of a vector's true elements. Each selection comes with what it selects from."""
        found = (x for start, x in self._layouts if start is None and x.length is places.size)
        if not (layout := next((x for x in found if same(x.is_taken, mask)), None)):
            layout = Layout(self._lengths, places.size, mask, ranks, self.padded(places))
            self._layouts.append((None, layout))
        places.memo[_PLACES] = mask.size
        for selection, source in selections:
            selection.memo[_LAYOUT], selection.memo[layout] = layout, source

    def _of_span(self, span: Span, room: Size) -> Layout | None:
        if is_ragged(span.step) or span.step != 1 or room > _MOST_WASTE * (bound := self._lengths.bound(span.length)):
            return None
        start = self._number(span.start)
        for other, x in self._layouts:
            is_alike = x.length is span.length and x.is_taken.size == room
            if other and is_alike and difference(start, other) == 0:
                return x
        ranks = self._compute("subtract", build.iota(room), start) if is_ragged(span.start) or span.start else None
        is_taken = self._compute("less", ranks or build.iota(room), span.length)
        if ranks:
            is_taken = build.elementwise("bitwise_and", is_taken, self._compute("greater_equal", ranks, 0))
        places = self._compute("add", build.iota(bound), start)
        self._layouts.append((start, Layout(self._lengths, span.length, is_taken, ranks or build.iota(room), places)))
        return self._layouts[-1][1]

    def _common(self, nodes: Iterable[Node]) -> Layout | None:
        """The one layout of those that are ragged, or `_ANY`, or None."""
        nodes = list(filter(is_ragged_node, nodes))
        for x in ancestors(nodes, lambda x: _LAYOUT not in x.memo and is_ragged_node(x)):
            x.memo[_LAYOUT] = self._derived(x)
        found = {x.memo[_LAYOUT] for x in nodes} - {_ANY}
        return None if len(found) > 1 else found.pop() if found else _ANY

    def _derived(self, x: Node) -> Layout | None:
        axis, primitive, inputs = _axis(x), x.primitive, list(filter(is_ragged_node, x.inputs))
        if axis is None or primitive.several:
            return None
        if (view := windows.stepwise(x)) is not x and isinstance(layout := self._common([view]), Layout):
            return layout
        layout = self._common(inputs)
        if layout is None or any(y.shape[_axis(y) or 0] is not x.shape[axis] for y in inputs):
            return None
        if primitive.reduction or primitive.product:
            return None if layout is _ANY else layout
        if x.op == "slice":
            window = x.attributes["window"]
            if any(is_ragged(n) for i, span in enumerate(window) if i != axis for n in span):
                return None
            if not inputs:
                return self._of_span(window[axis], x.inputs[0].shape[axis])
            keeps = not any(map(is_ragged, (window[axis].start, window[axis].step))) and window[axis].step == 1
            return layout if keeps and _axis(inputs[0]) == axis and window[axis].start == 0 else None
        if x.op == "reshape":
            return layout if inputs and math.prod(x.shape[:axis]) == _leading(inputs[0]) else None
        if x.op == "gather":
            return None if is_ragged(x.inputs[0].shape[x.attributes["axis"]]) else layout
        return layout if primitive.elementwise or isinstance(primitive, Call) or x.op in _IN_PLACE else None

    def _rule(self, node: Node) -> Callable[..., Node] | None:
        """A ragged sum or product has one way of being computed, since two could round differently."""
        primitive = node.primitive
        if primitive.reduction or primitive.product or (node.op in ("put", "scatter") and not is_ragged_node(node)):
            layout = self._common([node] if is_ragged_node(node) else node.inputs)
            if isinstance(layout, Layout) and (node.op != "put" or _takes_in_order(node)):
                return lambda node, *inputs: self._moved(layout, node)
        return super()._rule(node)

    def _moved(self, layout: Layout, node: Node) -> Node:
        axis, result = _axis(node), layout.padded(node)
        return result if axis is None else build.take(result, layout.places, axis)

    def widened(self, view: Node, value: Node) -> tuple[Node, Node]:
        """For a write to a ragged view, a view and a value with the same effect: on the whole axis, if they can be."""
        layout = self._common([view])
        if not isinstance(layout, Layout) or self._common([view, value]) is not layout:
            return view, value
        return layout.padded(view), layout.chosen(view, layout.padded(value), layout.read(view))


def _leading(x: Node) -> Size:
    return math.prod(x.shape[: _axis(x)])


_IN_PLACE = frozenset({"iota", "broadcast", "transpose", "stop_gradient", "surrogate", "rewritten"})
