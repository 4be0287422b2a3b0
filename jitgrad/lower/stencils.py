"""Computes an array that is put together from shifted pieces in one kernel, with no copy for a border.

`np.pad`, `np.roll`, a store into `u[1:-1]` and the gradient of `u[2:]` each place a piece that lacks only a thin border
of its array. Here the array is computed element by element instead: it is the piece `where` the position is `inside`
the piece's window. The work that makes the piece moves with it, down to the loads, which become `masked_load`s.

The pass goes backward to find the frames in which each node is wanted, and then forward to make it in each.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from jitgrad.graph import build
from jitgrad.graph.node import Graph, Node, ancestors
from jitgrad.graph.primitives.updates import Concatenate
from jitgrad.graph.sizes import Shape, Size, Span, Window, whole
from jitgrad.graph.symbolic import maximum, minimum
from jitgrad.lower.primitives import is_in_place
from jitgrad.lower.rewrite import count_uses

SMALLEST = 512  # elements: the pieces of a shorter array are as quick to copy
_BORDER_SHARE = 8  # a border takes no more than this part of an axis, at each end
_MOST_PIECES = 32  # in one chain of updates, and frames of one node; this bounds the size of a kernel
_MOST_REPEATS = 2  # of a cheap operation, which would otherwise be stored


class _Frame(NamedTuple):
    """An array of `shape` that has a node's element `i + shift` at each `i` in the box, and anything elsewhere."""

    shape: Shape
    shift: Shape
    box: Window

    def through(self, window: Window) -> "_Frame":
        """The frame of the array that the node is a slice of."""
        return self._replace(shift=tuple([n + span.start for n, span in zip(self.shift, window)]))

    def on(self, window: Window) -> "_Frame | None":
        """The frame of the piece that fills a window of the node, unless none of that shows."""
        shift, box = tuple([n - span.start for n, span in zip(self.shift, window)]), []
        for n, own, span in zip(shift, self.box, window):
            start = maximum(own.start, -n)
            box.append(Span(start, minimum(own.start + own.length, span.length - n) - start))
        return _Frame(self.shape, shift, tuple(box)) if all(span.length > 0 for span in box) else None

    def covers(self, other: "_Frame") -> bool:
        pairs = zip(self.box, other.box)
        return self[:2] == other[:2] and all(a.start <= b.start and b.last <= a.last for a, b in pairs)


def _widest(frames: Collection[_Frame]) -> list[_Frame]:
    if len(frames) > _MOST_PIECES:
        return list(frames)
    kept: list[_Frame] = []
    for x in frames:  # two may be equal at these sizes, though their expressions differ
        if not any(y.covers(x) for y in kept):
            kept = [*(y for y in kept if not x.covers(y)), x]
    return kept


def _plain(x: Node) -> _Frame:
    return _Frame(x.shape, (0,) * len(x.shape), whole(x.shape))


def _is_near_end(position: Size, length: Size) -> bool:
    return _BORDER_SHARE * position <= length or _BORDER_SHARE * (length - position) <= length


def _follows_border(window: Window, shape: Shape) -> bool:
    """Whether it is the interior of an array, or a part of its border."""
    return all(
        x.step == 1 and _is_near_end(x.start, n) and _is_near_end(x.start + x.length, n) for x, n in zip(window, shape)
    )


def _is_interior(window: Window, shape: Shape) -> bool:
    return all(2 * x.length > n for x, n in zip(window, shape)) and _follows_border(window, shape)


def _pieces(x: Node) -> list[tuple[Node, Window]]:
    """What an update or a concatenation places."""
    if x.op == "place":
        return [(x.inputs[1], x.attributes["window"])]
    windows = Concatenate.windows(x) if x.op == "concatenate" else x.attributes["windows"] if x.op == "join" else ()
    return list(zip(x.inputs, windows))


def shifts(x: Node) -> bool:
    """Whether a node takes or places all of a large array but a border."""
    array = x.inputs[0] if x.op == "slice" else x
    windows = [x.attributes["window"]] if x.op == "slice" else [window for _, window in _pieces(x)]
    return any(_is_interior(window, array.shape) for window in windows) and array.size >= SMALLEST


def _epilogues(nodes: list[Node]) -> set[Node]:
    """The nodes that the kernel of a product, a reduction or a gather makes. It can store them in a window, too."""
    found: set[Node] = set()
    for x in nodes:
        primitive = x.primitive
        follows = (primitive.elementwise or (primitive.view and x.op != "slice")) and not found.isdisjoint(x.inputs)
        if (follows or primitive.product or primitive.reduction or primitive.indexed) and x.size > 1:
            found.add(x)
    return found


def _assembled(nodes: list[Node], roots: list[Node], epilogues: set[Node]) -> set[Node]:
    """The joins, and the chains of updates, that fill an interior and otherwise only borders."""
    uses, chains = count_uses(roots, nodes), dict[Node, list[Node]]()
    for x in nodes:
        if (pieces := _pieces(x)) and all(y not in epilogues and _follows_border(at, x.shape) for y, at in pieces):
            goes_on = x.op == "place" and uses[x.inputs[0]] == 1 and len(chains.get(x.inputs[0], ())) < _MOST_PIECES
            chains[x] = [*(chains.pop(x.inputs[0], ()) if goes_on else ()), x]
    kept = [chain for chain in chains.values() if any(map(shifts, chain)) and not is_in_place(chain[0])]
    return {x for chain in kept for x in chain}


def _is_unit_slice(x: Node) -> bool:
    return x.op == "slice" and all(span.step == 1 for span in x.attributes["window"])


def _shown(x: Node, frame: _Frame) -> Iterator[tuple[Node, _Frame]]:
    """The pieces of a join or an update that show in a frame, each over those before, and in a frame of its own.

    The first needs no window. Of a join the largest is last, so that in the interior no other is looked at.
    """
    pieces = [(y, own) for y, window in _pieces(x) if (own := frame.on(window))]
    if x.op == "place" and (x.attributes["add"] or not pieces or pieces[0][1].box != frame.box):
        yield x.inputs[0], frame
    yield from sorted(pieces, key=lambda piece: _is_interior(piece[1].box, frame.shape))


class _Stencils:
    def __init__(self, nodes: list[Node], roots: list[Node], assembled: set[Node], epilogues: set[Node]) -> None:
        self._assembled, self._epilogues = assembled, epilogues
        self._wanted: dict[Node, dict[_Frame, None]] = defaultdict(dict)
        self._parts: dict[Node, dict[_Frame, list[tuple[Node, _Frame]]]] = {}  # what each is made from, in each frame
        self.made: dict[tuple[Node, _Frame], Node] = {}
        for x in roots:
            self._wanted[x][_plain(x)] = None
        for x in filter(self._wanted.__contains__, reversed(nodes)):
            frames = _widest(self._wanted[x])
            frames = frames if self._moves(x, len(frames)) else [_plain(x)]
            self._parts[x] = {frame: list(self._inputs(x, frame)) for frame in frames}
            for parts in self._parts[x].values():
                for y, frame in parts:
                    self._wanted[y][frame] = None
        for x, by_frame in reversed(self._parts.items()):
            for frame, parts in by_frame.items():
                self.made[x, frame] = self._make(x, frame, parts)

    def _moves(self, x: Node, count: int) -> bool:
        """Whether it is computed in each of the frames that want it. If not, it is stored, and they read it."""
        if x in self._assembled:
            return count <= (_MOST_PIECES if x.op == "join" else 1)
        if x.primitive.elementwise and x not in self._epilogues and x.op != "copy":
            return count <= (_MOST_REPEATS if x.primitive.cheap else 1)
        return _is_unit_slice(x) and count <= _MOST_PIECES

    def _inputs(self, x: Node, frame: _Frame) -> Iterator[tuple[Node, _Frame]]:
        if x in self._assembled:
            yield from _shown(x, frame)
        elif _is_unit_slice(x) and (frame != _plain(x) or (build.viewed(x) in self._assembled and x.size >= SMALLEST)):
            yield x.inputs[0], frame.through(x.attributes["window"])
        else:
            yield from ((y, frame if x.primitive.elementwise else _plain(y)) for y in x.inputs)

    def _read(self, x: Node, frame: _Frame) -> Node:
        if found := next((self.made[x, own] for own in self._parts[x] if own.covers(frame)), None):
            return found
        x = self.made[x, _plain(x)]
        if not (base := build.viewed(x)).shape:
            return build.broadcast(base, frame.shape)
        piece = build.slice_of(x, [Span(span.start + n, span.length) for span, n in zip(frame.box, frame.shift)])
        if all(length in (1, n) for length, n in zip(piece.shape, frame.shape)):
            return build.broadcast(piece, frame.shape)
        return Node("masked_load", (piece,), frame.shape, x.dtype, {"window": frame.box}, x.line)

    def _make(self, x: Node, frame: _Frame, parts: list[tuple[Node, _Frame]]) -> Node:
        inputs = [self._read(*part) for part in parts]
        node = functools.partial(Node, shape=frame.shape, dtype=x.dtype, line=x.line)
        if x not in self._assembled:
            is_passed = x.op == "slice" and (parts[0][1] != _plain(x.inputs[0]) or frame != _plain(x))
            return inputs[0] if is_passed else node(x.op, tuple(inputs), attributes=x.attributes) if inputs else x
        total = inputs[0]
        for piece, (_, own) in zip(inputs[1:], parts[1:]):
            is_zeroed = piece.op == "masked_load" and piece.attributes["window"] == own.box
            value = node("add", (total, piece)) if x.attributes.get("add") else piece
            if own.box == frame.box or (is_zeroed and value is not piece):
                total = value
            else:
                everywhere = build.constant(True, build.BOOL, frame.shape)
                inside = node("inside", (everywhere,), dtype=build.BOOL, attributes={"window": own.box})
                total = node("where", (inside, value, total))
        return total


def with_stencils_fused(graph: Graph) -> Graph:
    """The graph must be arranged. Nothing may be shared afterwards, or an `inside` node would be stored."""
    nodes = ancestors(graph.roots)
    if not any(x.op != "slice" and shifts(x) for x in nodes):
        return graph
    epilogues = _epilogues(nodes)
    made = _Stencils(nodes, graph.roots, _assembled(nodes, graph.roots, epilogues), epilogues).made
    return graph.map(lambda x: made[x, _plain(x)])
