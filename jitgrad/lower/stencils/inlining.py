"""Computes the pieces of a stencil where they are read.

An array that is put together from pieces is computed element by element: it is the piece `where` the position is
`inside` the piece's window. The work that makes the piece moves with it, down to the loads, which become
`masked_load`s. A value that is read at several shifts is computed at each, unless storing it costs less.

The pass goes backward to find the frames in which each node is wanted, and then forward to make it in each.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator

from jitgrad.graph import build
from jitgrad.graph.node import Graph, Node, ancestors
from jitgrad.graph.sizes import Span
from jitgrad.lower.primitives import is_in_place
from jitgrad.lower.rewrite import count_uses
from jitgrad.lower.stencils.frames import (
    SMALLEST,
    Frame,
    follows_border,
    is_interior,
    merged,
    pieces,
    plain,
    shifts,
    shown,
)

_MOST_PIECES = 32  # in one chain of updates, and frames of one node; this bounds the size of a kernel

# Rough costs for each element, in loads. A stored value also parts two kernels, which may each fetch the same arrays.
_CHEAP, _COSTLY, _STORE, _PARTING = 0.4, 8.0, 6.0, 5.0
_THIN, _APART = 0.25, 0.06  # the weight of a piece that shows only in a border, and of a border in a kernel of its own

Parts = dict[Frame, list[tuple[Node, Frame]]]  # what a node is made from, in each of its frames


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
    """The joins, and the chains of updates, that fill only the interior and the borders of a stencil's grid."""
    uses, chains = count_uses(roots, nodes), dict[Node, list[Node]]()
    for x in nodes:
        if (placed := pieces(x)) and all(y not in epilogues and follows_border(at, x.shape) for y, at in placed):
            goes_on = x.op == "place" and uses[x.inputs[0]] == 1 and len(chains.get(x.inputs[0], ())) < _MOST_PIECES
            chains[x] = [*(chains.pop(x.inputs[0], ()) if goes_on else ()), x]
    grids = {y.shape for x in nodes if shifts(x) for y in (x, x.inputs[0])}

    def is_copied(x: Node) -> bool:
        """Whether an update of a border has a whole grid written in any case."""
        base = x.inputs[0]
        is_stored = base.primitive.update or base in epilogues
        return x.op == "place" and x.shape in grids and (base in chains or uses[base] > 1 or not is_stored)

    kept = [x for x in chains.values() if (any(map(shifts, x)) or is_copied(x[0])) and not is_in_place(x[0])]
    return {x for chain in kept for x in chain}


def _is_unit_slice(x: Node) -> bool:
    return x.op == "slice" and all(span.step == 1 for span in x.attributes["window"])


def _anew(x: Node) -> Node:
    """A load that two kernels shared would be stored."""
    return Node(x.op, x.inputs, x.shape, x.dtype, x.attributes, x.line)


def _weight(x: Node, frame: Frame) -> float:
    if any(2 * n <= length for n, length in zip(frame.shape, x.shape)):
        return _APART
    return 1 if is_interior(frame.box, frame.shape) else _THIN


class _Stencils:
    def __init__(self, nodes: list[Node], roots: list[Node]) -> None:
        self._nodes, self._roots, self._epilogues = nodes, roots, _epilogues(nodes)
        self._assembled = _assembled(nodes, roots, self._epilogues)
        fused = {x for x in nodes if self._is_movable(x) or x.primitive.reduction or x.primitive.elementwise}
        self._in_memory = {*roots, *(y for x in nodes if x not in fused for y in x.inputs)}
        self._reduced = {
            x.inputs[0].shape for x in nodes if x.primitive.reduction and x.inputs[0].primitive.elementwise
        }
        # A choice looks back as far as the next values that are read at several shifts, which a first walk finds.
        self._shared: set[Node] = set()
        self._parts = self._walk(repeats=False)
        if self._shared:
            self._parts = self._walk(repeats=True)
        self.made: dict[tuple[Node, Frame], Node] = {}
        for x, by_frame in reversed(self._parts.items()):
            for frame, parts in by_frame.items():
                self.made[x, frame] = self._make(x, frame, parts)

    def _is_movable(self, x: Node) -> bool:
        is_mapped = x.primitive.elementwise and x not in self._epilogues and x.op != "copy"
        return is_mapped or x in self._assembled or _is_unit_slice(x)

    def _walk(self, repeats: bool) -> dict[Node, Parts]:
        """A node is computed in each of the frames that want it. Or else it is stored, and they read it."""
        wanted: dict[Node, dict[Frame, None]] = defaultdict(dict, {x: {plain(x): None} for x in self._roots})
        found: dict[Node, Parts] = {}
        for x in filter(wanted.__contains__, reversed(self._nodes)):
            frames = merged(wanted[x]) if self._is_movable(x) and len(wanted[x]) <= 4 * _MOST_PIECES else [plain(x)]
            if len(frames) > 1 and x.op != "slice" and not repeats:
                self._shared.add(x)
                frames = [self._home(x, frames)]
            elif len(frames) > _MOST_PIECES or (len(frames) > 1 and not self._repays(x, frames, wanted)):
                frames = [self._home(x, frames)]
            found[x] = {frame: list(self._inputs(x, frame)) for frame in frames}
            for parts in found[x].values():
                for y, frame in parts:
                    wanted[y][frame] = None
        return found

    def _home(self, x: Node, frames: list[Frame]) -> Frame:
        """The frame to store it in. In that of a grid it has the grid's strides, and may share a kernel with others."""
        holding = [frame for frame in frames if tuple([span.length for span in frame.box]) == x.shape]
        if x in self._in_memory or x.shape in self._reduced or not holding or plain(x) in holding or x.op == "slice":
            return plain(x)
        return sorted(holding, key=lambda frame: frame.shift)[len(holding) // 2]

    def _repays(self, x: Node, frames: list[Frame], wanted: dict[Node, dict[Frame, None]]) -> bool:
        """Whether computing it in each frame costs less than computing it once and loading it in each."""
        if x.op == "slice":
            return True
        once = self._cost(x, [plain(x)], wanted, float("inf")) + sum(_weight(x, frame) for frame in frames)
        once += _PARTING * (x.shape not in self._reduced) + _STORE * (x not in self._in_memory)
        return self._cost(x, frames, wanted, once) < once

    def _cost(self, x: Node, frames: list[Frame], wanted: dict[Node, dict[Frame, None]], most: float) -> float:
        """Of the work and the loads that nothing else wants yet. It stops counting at `most`."""
        total, pending, seen = 0.0, [(x, frame, _weight(x, frame)) for frame in frames], set[object]()
        while pending and total < most:
            y, frame, weight = pending.pop()
            if y is not x and (not self._is_movable(y) or y in self._shared):
                total += weight * bool(build.viewed(y).shape)
                continue
            is_cheap = y.primitive.cheap or y in self._assembled
            total += weight * (0 if y.op == "slice" else _CHEAP if is_cheap else _COSTLY)
            parts = list(self._inputs(y, frame))
            hides = y.op == "place" and not y.attributes["add"] and is_interior(parts[-1][1].box, frame.shape)
            for i, (z, own) in enumerate(parts, 1):
                if (z, own[:2]) not in seen and not any(own[:2] == other[:2] for other in wanted.get(z, ())):
                    seen.add((z, own[:2]))
                    is_thin = (hides and i < len(parts)) or not is_interior(own.box, own.shape)
                    pending.append((z, own, min(weight, _THIN) if is_thin else weight))
        return total

    def _passes(self, x: Node, frame: Frame) -> bool:
        """Whether a slice hands its frame on to its array. One that is only a view of memory stays so."""
        if not _is_unit_slice(x):
            return False
        if frame != plain(x) or (build.viewed(x) in self._assembled and x.size >= SMALLEST):
            return True
        (array,) = x.inputs
        if array.size < SMALLEST or not follows_border(x.attributes["window"], array.shape):
            return False
        return x not in self._in_memory or (not shifts(x) and self._is_movable(array))

    def _inputs(self, x: Node, frame: Frame) -> Iterator[tuple[Node, Frame]]:
        if x in self._assembled:
            yield from shown(x, frame)
        elif self._passes(x, frame):
            yield x.inputs[0], frame.through(x.attributes["window"])
        else:
            yield from ((y, frame if x.primitive.elementwise else plain(y)) for y in x.inputs)

    def _read(self, x: Node, frame: Frame) -> Node:
        if found := next((self.made[x, own] for own in self._parts[x] if own.covers(frame)), None):
            return _anew(found) if found.op == "masked_load" else found
        (home,) = self._parts[x]
        x, shift = self.made[x, home], [a - b for a, b in zip(frame.shift, home.shift)]
        if not (base := build.viewed(x)).shape:
            return build.broadcast(base, frame.shape)
        piece = build.slice_of(x, [Span(span.start + n, span.length) for span, n in zip(frame.box, shift)])
        if all(length in (1, n) for length, n in zip(piece.shape, frame.shape)):
            return build.broadcast(piece, frame.shape)
        return Node("masked_load", (piece,), frame.shape, x.dtype, {"window": frame.box}, x.line)

    def _make(self, x: Node, frame: Frame, parts: list[tuple[Node, Frame]]) -> Node:
        inputs = [self._read(*part) for part in parts]
        node = functools.partial(Node, shape=frame.shape, dtype=x.dtype, line=x.line)
        if x not in self._assembled:
            is_passed = x.op == "slice" and (parts[0][1] != plain(x.inputs[0]) or frame != plain(x))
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
    made = _Stencils(nodes, graph.roots).made
    return graph.map(lambda x: made[x, plain(x)])
