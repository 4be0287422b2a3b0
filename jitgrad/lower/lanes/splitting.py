"""Rewrites work on an array as work on each of its parts.

The parts of an array are a NumPy array of nodes, in the shape of its grid. Each has the shape of the lanes, less the
axes of length one. A view along split axes only rearranges them. Work that is not split reads the parts interleaved in
memory, and split work reads what is in memory through slices.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.elementwise import REDUCTIONS
from jitgrad.graph.evaluate import evaluate
from jitgrad.graph.node import Graph, Node, ancestors, building
from jitgrad.graph.patterns import Steps, fact
from jitgrad.graph.primitives.leaves import Table
from jitgrad.graph.sizes import Axes, Shape, Span, Window, slices, window_of, with_length
from jitgrad.graph.symbolic import Symbolic
from jitgrad.lower.lanes.arithmetic import InLanes, each, matches, picked
from jitgrad.lower.lanes.grids import Grid, is_full, is_short, lanes_of, ones, planned, regridded
from jitgrad.lower.layout import squeezed
from jitgrad.lower.primitives import join
from jitgrad.lower.simplify import simplify
from jitgrad.lower.small_routines import SMALL_ROUTINES
from jitgrad.trace.scope import setting

Parts = np.ndarray

_LARGEST_KNOWN = 256  # elements
_DEEPEST_VIEW = 32  # in a chain of views, which are rewritten by recursion
_MOST_STEPS = 3000  # that splitting may add, which bounds the time to compile


@fact
def _is_known(x: Node) -> Steps[bool]:
    """Whether a small array follows from constants alone, as a mask or a basis does."""
    is_small = type(x.size) is int and x.size <= _LARGEST_KNOWN
    if not is_small or x.primitive.opaque or x.primitive.several or x.primitive.external:
        return False
    for source in x.inputs:
        if not (yield source):
            return False
    if x.op == "constant":
        return type(x.attributes["value"]) is not Symbolic
    return bool(x.inputs) or x.op == "iota" or isinstance(x.attributes.get("source"), Table)


def _mapped(function: Callable[..., Node], *parts: Any) -> Parts:
    return np.asarray(np.frompyfunc(function, len(parts), 1)(*parts), object)


def _squeezed(x: Node) -> Node:
    return build.reshape(x, squeezed(x.shape, x.shape))


def _windows(shape: Shape, grid: Grid) -> list[Window]:
    return [window_of(map(Span, place, lanes_of(shape, grid), grid)) for place in np.ndindex(grid)]


def _sliced(x: Node, grid: Grid) -> Parts:
    if all(map(is_full, x.shape, grid)) and _is_known(x):
        return np.array([build.constant(value, x.dtype) for value in evaluate(x).flat]).reshape(grid)
    return np.array([_squeezed(build.slice_of(x, window)) for window in _windows(x.shape, grid)]).reshape(grid)


def _joined(like: Node, parts: Parts) -> Node:
    pieces = [build.reshape(x, lanes_of(like.shape, parts.shape)) for x in parts.flat]
    return join(like, pieces, _windows(like.shape, parts.shape), interleaved=True) if parts.size > 1 else pieces[0]


def _on_lanes(function: Callable[[Node], Node], parts: Parts, lanes: Shape) -> Parts:
    """Applies a function to each part, with all of its axes."""
    return _mapped(lambda x: _squeezed(function(build.reshape(x, lanes))), parts)


def _spread(parts: Parts, lanes: Shape, wanted: Shape) -> Parts:
    """Broadcasts the lanes. A slice that would be read with gaps many times over is first copied."""
    old, new = squeezed(lanes, lanes), squeezed(wanted, wanted)
    if old == new:
        return parts
    if old and squeezed(lanes, wanted)[-1] != 1:
        parts = _mapped(lambda x: Node("copy", (x,), x.shape, x.dtype) if _is_slice(x) else x, parts)
    return _mapped(lambda x: build.broadcast(build.reshape(x, squeezed(lanes, wanted)), new), parts)


def _is_slice(x: Node) -> bool:
    while x.op == "reshape":
        x = x.inputs[0]
    return x.op == "slice"


def _reduced(op: str, parts: Parts, lanes: Shape, axes: Axes) -> Parts:
    """Combines the parts first, so that one reduction serves them all."""
    combine = np.frompyfunc(functools.partial(build.elementwise, REDUCTIONS[op]), 2, 1)
    for axis in reversed(axes):
        parts = combine.reduce(parts, axis, keepdims=True)
    is_long = any(lanes[axis] != 1 for axis in axes)
    return _on_lanes(lambda x: build.reduce(op, x, axes), parts, lanes) if is_long else parts


class _Splitter:
    def __init__(self, grids: dict[Node, Grid], walked: dict[Node, Grid]) -> None:
        self._grids, self._walked = grids, walked
        self._wholes: dict[Node, Node] = {}
        self._parts: dict[tuple[Node, Grid], Parts] = {}
        self._outputs: dict[Node, list[Parts]] = {}
        self._depths: dict[Node, int] = {}  # of each view, since the last in its chain that was made whole
        self._only_split: set[Node] = set()  # the work that has to be interleaved to be had whole

    def visit(self, node: Node) -> None:
        """Views are rewritten when they are needed. Cheap work on whole arrays is kept whole too."""
        if node.primitive.view:
            self._depths[node] = (self._depths.get(node.inputs[0], 0) + 1) % _DEEPEST_VIEW
            if not self._depths[node]:
                self.whole(node)
            return
        building.line, walked = node.line, self._walked.get(node)
        if not walked or (node.primitive.cheap and self._only_split.isdisjoint(map(build.viewed, node.inputs))):
            self._wholes[node] = self._unsplit(node)
        else:
            self._only_split.add(node)
        if walked and node.primitive.routine:
            self._outputs[node] = self._routine(node, walked)
        elif walked:
            self._parts[node, self._grids[node]] = self._work(node, walked)

    def _unsplit(self, node: Node) -> Node:
        return node.with_inputs(tuple(map(self.whole, node.inputs)))

    def whole(self, x: Node) -> Node:
        if x not in self._wholes:
            base, parts = build.viewed(x), None
            if base is x:
                parts = self._parts[x, self._grids[x]]
            elif base in self._only_split and x.op in ("slice", "transpose") and x.size <= base.size:
                parts = self._view(x, self._grids[x])
            self._wholes[x] = self._unsplit(x) if parts is None else _joined(x, parts)
        return self._wholes[x]

    def parts(self, x: Node, grid: Grid) -> Parts:
        """A view or a lookup can be had in any grid."""
        if (x, grid) not in self._parts:
            if x.primitive.view and self._depths.get(x) != 0:
                found = self._view(x, grid)
                self._parts[x, grid] = _sliced(self._unsplit(x), grid) if found is None else found
            elif x in self._walked and self._is_lookup(x):
                self._parts[x, grid] = self._lookup(x, grid)
            else:
                self._parts[x, grid] = _sliced(self.whole(x), grid)
        return self._parts[x, grid]

    def _view(self, view: Node, grid: Grid) -> Parts | None:
        (x,), lanes = view.inputs, lanes_of(view.shape, grid)
        if view.op == "broadcast":
            added = len(view.shape) - len(x.shape)
            given = tuple([1 if length == 1 else count for length, count in zip(x.shape, grid[added:])])
            found = _spread(self.parts(x, given), (*ones(view.shape[:added]), *lanes_of(x.shape, given)), lanes)
            return np.broadcast_to(found, grid)
        if view.op == "transpose":
            axes = view.attributes["axes"]
            given, long = tuple([grid[axes.index(i)] for i in range(len(axes))]), squeezed(axes, lanes)
            order = tuple(map(sorted(long).index, long))
            return _mapped(lambda part: build.transpose(part, order), self.parts(x, given).transpose(axes))
        if view.op == "reshape" and (found_grid := regridded(grid, view.shape, x.shape)) is not None:
            found = self.parts(x, found_grid).reshape(grid)
            return _mapped(lambda part: build.reshape(part, squeezed(lanes, lanes)), found)
        return self._slice(x, view.attributes["window"], grid) if view.op == "slice" else None

    def _slice(self, x: Node, window: Window, grid: Grid) -> Parts | None:
        given, among, along = [], [], []
        for length, span, count, own in zip(x.shape, window, grid, self._grids.get(x, ones(x.shape))):
            longest = own if x in self._grids else 64 * (type(length) is int)  # either way it is only a view
            is_among_parts = is_full(span.length, count) and is_short(length, longest)
            if not is_among_parts and count > 1 and span != Span(0, length):
                return None
            given.append(length if is_among_parts else count)
            among.append(span if is_among_parts else Span(0, count))
            along.append(Span(0, length // given[-1]) if given[-1] > 1 else span)
        parts, lanes = self.parts(x, tuple(given))[slices(tuple(among))], lanes_of(x.shape, tuple(given))
        is_whole = along == [Span(0, length) for length in lanes]
        return parts if is_whole else _on_lanes(lambda part: build.slice_of(part, along), parts, lanes)

    def _work(self, node: Node, grid: Grid) -> Parts:
        primitive, attributes = node.primitive, node.attributes
        if primitive.elementwise:
            inputs = [self.parts(x, grid) for x in node.inputs]
            return _mapped(lambda *each: Node(node.op, each, each[0].shape, node.dtype, attributes), *inputs)
        if primitive.reduction:
            (x,) = node.inputs
            return _reduced(node.op, self.parts(x, grid), lanes_of(x.shape, grid), attributes["axes"])
        if primitive.product:
            return self._product(node, grid)
        if node.op == "item":
            return self._outputs[node.inputs[0]][attributes["index"]]
        if node.op == "place":
            (base, piece), window = node.inputs, attributes["window"]
            taken = tuple([Span(0, k) if x == Span(0, n) else x for x, n, k in zip(window, node.shape, grid)])
            parts, new = self.parts(base, grid).copy(), self.parts(piece, tuple([x.length for x in taken]))
            parts[slices(taken)] = each("add", parts[slices(taken)], new) if attributes["add"] else new
            return parts
        if self._is_lookup(node):
            return self._lookup(node, grid)
        axis = attributes["axis"]
        inputs = [self.parts(x, with_length(grid, axis, x.shape[axis])) for x in node.inputs]
        if node.op == "concatenate":
            return np.concatenate(inputs, axis)
        return np.moveaxis(self._selected(node, *(np.moveaxis(x, axis, -1) for x in inputs)), -1, axis)

    def _selected(self, node: Node, base: Parts, index: Parts, values: Parts | None = None) -> Parts:
        """A gather, a put or a scatter along the last axis of the parts."""
        result = np.empty_like(index) if values is None else base.copy()
        for place in np.ndindex(index.shape):
            flags, row = matches(index.item(place), base.shape[-1]), place[:-1]
            if values is None:
                result[place] = picked(flags, base[row])
            else:
                add = "bitwise_or" if node.dtype == build.BOOL else "add"
                new = values[place] if node.op == "put" else each(add, result[row], values[place])
                result[row] = each("where", np.array(flags), new, result[row])
        return result

    def _is_lookup(self, node: Node) -> bool:
        """Whether it is a gather from memory, and not a choice among parts."""
        if node.op != "gather":
            return False
        x, axis = node.inputs[0], node.attributes["axis"]
        is_among_parts = is_full(node.shape[axis], self._walked[node][axis]) and is_short(x.shape[axis], 64)
        return not (is_among_parts and x.size > x.shape[axis] * math.prod(self._walked[node]))

    def _lookup(self, node: Node, grid: Grid) -> Parts:
        (x, index), axis, lanes = node.inputs, node.attributes["axis"], lanes_of(node.shape, grid)
        kept = [i for i, length in enumerate(lanes) if length != 1 or i == axis]
        shapes = [tuple([each[i] for i in kept]) for each in (with_length(lanes, axis, x.shape[axis]), lanes)]

        def gathered(*inputs: Node) -> Node:
            table, places = map(build.reshape, inputs, shapes)
            return _squeezed(build.gather(table, places, kept.index(axis)))

        return _mapped(gathered, _sliced(self.whole(x), with_length(grid, axis, 1)), self.parts(index, grid))

    def _product(self, node: Node, grid: Grid) -> Parts:
        (a, b), depth = node.inputs, len(grid) - 2
        lanes = lanes_of((*a.shape, b.shape[-1]), grid)
        left = _spread(self.parts(a, grid[:-1])[..., None], (*lanes[:-1], 1), lanes)
        right = _spread(self.parts(b, (*grid[:-3], *grid[-2:])), with_length(lanes, depth - 1, 1), lanes)[
            ..., None, :, :
        ]
        total = each("multiply", left[..., :1, :], right[..., :1, :])
        for k in range(1, grid[depth]):
            total = each("multiply_add", left[..., k : k + 1, :], right[..., k : k + 1, :], total)
        return _reduced("sum", total, lanes, (depth,))[..., 0, :]

    def _routine(self, node: Node, grid: Grid) -> list[Parts]:
        rank, function = SMALL_ROUTINES[node.op]
        batch, options = grid[:-rank], {name: x for name, x in node.attributes.items() if name != "outputs"}
        inputs = [self.parts(x, (*batch, *x.shape[-rank:])).copy() for x in node.inputs]
        found = zip(function(InLanes(inputs[0].flat[0]), *inputs, **options), node.attributes["outputs"])
        return [x.reshape((*batch, *shape[len(batch) :])) for x, (shape, _) in found]


def _split(graph: Graph, nodes: list[Node], most_steps: int) -> Graph:
    grids, walked = planned(nodes, most_steps)
    if not walked:
        return graph
    splitter = _Splitter(grids, walked)
    with setting(building, line=None):
        for node in nodes:
            splitter.visit(node)
        return simplify(graph.map(splitter.whole))


def with_short_axes_split(graph: Graph) -> Graph:
    """The graph must be simplified. Much of a Jacobian folds away with the zeros of its basis, so more is tried."""
    nodes = ancestors(graph.roots)
    found = _split(graph, nodes, 4 * _MOST_STEPS)
    if found is graph or sum(not x.primitive.view for x in ancestors(found.roots)) <= len(nodes) + _MOST_STEPS:
        return found
    return _split(graph, nodes, _MOST_STEPS)
