"""Decides which nodes are split into parts, and along which axes.

A grid has the number of parts along each axis. Of `k` parts, part `j` takes every `k`th position from `j`, and what is
left of the axes are the lanes. Most axes are split fully or not at all; one that a reshape has merged may be between.

The short axes that lie innermost in memory are split, and the work that follows keeps them so. Connected nodes are
split together or not at all: only if they mix elements along a narrow axis, and their code stays small.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from jitgrad.graph.node import Node
from jitgrad.graph.sizes import Shape, Size, Span, with_length
from jitgrad.graph.symbolic import derived, pin
from jitgrad.lower.primitives import is_in_place
from jitgrad.lower.small_routines import SMALL_ROUTINES

Grid = tuple[int, ...]

NARROW = 4  # an axis this short leaves most lanes idle
_WIDTHS = 16, 8, NARROW  # the longest axis to split: the first of these that keeps the code small
_MOST_PARTS = 64  # of one array
_LARGEST_MATRIX = 8  # the side of one that differs from item to item
_MOST_SHARED_TERMS = 64  # for each row, in a product with a matrix that the rows share


def is_short(length: Size, width: int) -> bool:
    return bool(length <= width)


def ones(shape: Shape) -> Grid:
    return (1,) * len(shape)


def lanes_of(shape: Shape, grid: Grid) -> Shape:
    return tuple([length // count for length, count in zip(shape, grid)])


def is_full(length: Size, count: int) -> bool:
    return bool(length == count)


def regridded(grid: Grid, old: Shape, new: Shape) -> Grid | None:
    """The grid of a reshaped array that has the same parts, if there is one."""
    runs: list[tuple[bool, Size]] = []  # of parts and of lanes in turn, outermost first
    for lanes, count in zip(lanes_of(old, grid), grid):
        for is_split, length in ((False, lanes), (True, count)):
            if length != 1:
                runs.append((is_split, length * runs.pop()[1] if runs and runs[-1][0] == is_split else length))

    def take(is_split: bool, wanted: Size) -> Size:
        if wanted == 1 or not runs or runs[-1][0] != is_split:
            return 1
        left = runs[-1][1]
        taken = left if wanted % left == 0 else wanted if left % wanted == 0 else 1
        runs[-1:] = [] if is_full(left // taken, 1) else [(is_split, left // taken)]
        return taken

    found = []
    for length in reversed(new):
        found.append(count := take(True, length))
        if take(False, length // count) != length // count:
            return None
    return tuple(found[::-1])


def _lcm(a: Size, b: Size) -> Size:
    return a if a is b or b == 1 else b if a == 1 else derived(math.lcm, a, b)


def _finest(grids: Iterable[Sequence[int]]) -> Grid:
    return tuple([functools.reduce(_lcm, counts) for counts in zip(*grids)])


def _has_lanes(shape: Shape, grid: Grid) -> bool:
    return not is_short(math.prod(lanes_of(shape, grid)), _WIDTHS[0])


def _is_narrow(x: Node, width: int = NARROW) -> bool:
    long = [length for length in x.shape if not is_full(length, 1)]
    if len(long) < 2 or not is_short(long[-1], width):
        return False
    return long[-1] > 0 and not is_short(math.prod(long[:-1]), _WIDTHS[0])


class Grids:
    """Each node's grid, if no axis longer than `width` is split."""

    def __init__(self, nodes: Iterable[Node], width: int) -> None:
        self._width = width
        self.of: dict[Node, Grid] = {}
        self.walked: dict[Node, Grid] = {}  # for the work that can be split, the grid of all the axes that it walks
        self._turned: set[Node] = set()  # whose last axes are not the innermost in memory
        for node in nodes:
            if self._is_turned(node):
                self._turned.add(node)
            is_whole = node in self._turned or not node.size or is_in_place(node)
            self.of[node] = ones(node.shape) if is_whole else self._grid(node)

    def _is_turned(self, node: Node) -> bool:
        """So it is with an image that lies channels-last, and with sliding windows. Coordinates may come from rows."""
        if node.op == "transpose" and math.prod(self._given(node.inputs[0])) == 1:
            return not (is_full(node.shape[-1], math.prod(self._trailing(node.shape))) and _is_narrow(node))
        follows = node.op != "broadcast" and not node.primitive.opaque
        return node.op == "slide" or (follows and not self._turned.isdisjoint(node.inputs))

    def _trailing(self, shape: Shape) -> Grid:
        """The first axis is apt to be the batch, whatever its length."""
        start = len(shape)
        while start > 1 and is_short(shape[start - 1], self._width):
            start -= 1
        grid = (*ones(shape[:start]), *shape[start:])
        return grid if _has_lanes(shape, grid) else ones(shape)

    def _given(self, x: Node) -> Grid:
        """The grid that a node hands on."""
        return self.of[x] if _has_lanes(x.shape, self.of[x]) else ones(x.shape)

    def _split(self, node: Node, shape: Shape, walked: Grid) -> None:
        if math.prod(walked) > 1 and _has_lanes(shape, walked):
            self.walked[node] = walked

    def _grid(self, node: Node) -> Grid:
        primitive, own = node.primitive, self._trailing(node.shape)
        if primitive.view:
            return self._viewed(node, own)
        if primitive.product:
            return self._product(node) or own
        if node.op in SMALL_ROUTINES:
            self._routine(node)
        elif node.op == "item" and (walked := self.walked.get(node.inputs[0])):
            batch = len(walked) - SMALL_ROUTINES[node.inputs[0].op].rank
            self.walked[node] = own = (*walked[:batch], *node.shape[batch:])
        elif primitive.reduction:
            (x,) = node.inputs
            self._split(node, x.shape, walked := _finest([self._given(x), self._trailing(x.shape)]))
            if node in self.walked:
                return tuple([1 if axis in node.attributes["axes"] else n for axis, n in enumerate(walked)])
        elif primitive.elementwise or (primitive.moves and not primitive.opaque) or primitive.indexed:
            self._split(node, node.shape, self._aligned(node, own) or ())
        return self.walked.get(node, own) if not primitive.several else ()

    def _viewed(self, node: Node, own: Grid) -> Grid:
        (x,) = node.inputs
        grid = self._given(x)
        if node.op == "broadcast":
            return (*ones(node.shape[len(grid) :]), *grid)
        if node.op == "transpose":
            grid = tuple([grid[axis] for axis in node.attributes["axes"]])
        elif node.op == "slice":
            grid = tuple([m if is_full(n, k) else k if m == n else 1 for n, m, k in zip(x.shape, node.shape, grid)])
        elif node.op == "reshape" and math.prod(grid) > 1:
            grid = regridded(grid, x.shape, node.shape) or own
        else:
            return own
        return _finest([grid, own])

    def _aligned(self, node: Node, own: Grid) -> Grid | None:
        """For work whose inputs have its shape but for a few axes. Elements move along those, which must be split."""
        attributes, shape = node.attributes, node.shape
        if "window" in attributes:
            axes = [axis for axis, span in enumerate(attributes["window"]) if span != Span(0, shape[axis])]
        else:
            axes = [attributes["axis"]] if "axis" in attributes else []
        grids = [self._given(x) for x in node.inputs]
        if node.op == "gather" and not is_full(node.inputs[0].shape[axes[0]], max(2, grids[0][axes[0]])):
            return _finest([own, grids[1]])  # whole rows are looked up in memory
        for axis in axes:
            is_inner = math.prod(own[axis + 1 :]) == math.prod(shape[axis + 1 :]) and axis > 0
            is_split = any(is_full(x.shape[axis], max(2, grid[axis])) for x, grid in zip(node.inputs, grids))
            pieces = node.inputs[node.primitive.update :]
            is_stack = is_short(shape[axis], NARROW) and all(is_full(x.shape[axis], 1) for x in pieces)
            if not ((is_inner or is_split or is_stack) and all(is_short(x.shape[axis], self._width) for x in pieces)):
                return None
            if not is_short(shape[axis], self._width if node.primitive.indexed else _MOST_PARTS):
                return None
            own, grids = with_length(own, axis, shape[axis]), [with_length(grid, axis, 1) for grid in grids]
        return _finest([own, *grids])

    def _batch(self, node: Node, rank: int) -> Grid:
        """For the axes before the last few, which are split fully."""
        own = self._trailing(node.inputs[0].shape)[:-rank]
        return _finest([own, *(self._given(x)[:-rank] for x in node.inputs)])

    def _product(self, node: Node) -> Grid | None:
        """It walks the batch, the rows, the depth and the columns."""
        a, b = node.inputs
        sides, width = (*a.shape[-2:], b.shape[-1]), self._width
        given = self._given(a)[-2], _lcm(self._given(a)[-1], self._given(b)[-2]), self._given(b)[-1]
        short = [n for n in sides if is_short(n, width)]
        most = _LARGEST_MATRIX**3 if len(short) == 3 else _MOST_SHARED_TERMS
        if node.attributes or len(short) < 2 or math.prod(short) > most:
            return None
        batch = self._batch(node, 2) if len(short) == 3 else _finest(self._given(x)[:-2] for x in node.inputs)
        walked = (*batch, *(n if is_short(n, width) else count for n, count in zip(sides, given)))
        self._split(node, (*a.shape, b.shape[-1]), walked)
        return (*walked[:-2], walked[-1]) if node in self.walked else None

    def _routine(self, node: Node) -> None:
        rank, shape = SMALL_ROUTINES[node.op].rank, node.inputs[0].shape
        if all(is_short(n, min(self._width, _LARGEST_MATRIX)) for x in node.inputs for n in x.shape[-rank:]):
            self._split(node, shape, (*self._batch(node, rank), *shape[-rank:]))

    def _mixed(self, node: Node) -> Size:
        """The elements that it mixes along a narrow axis, which costs shuffles or idle lanes unless that is split."""
        primitive, x = node.primitive, node.inputs[0]
        if primitive.product:
            sides = (*x.shape[-2:], node.shape[-1])
            long = [n for n in sides if not is_short(n, self._width)]
            is_small = not long or sum(not is_short(n, NARROW) for n in sides) == 1
            return x.size * node.shape[-1] if is_small else 0
        if primitive.reduction:
            is_split = {self.walked[node][axis] > 1 for axis in node.attributes["axes"] if x.shape[axis] != 1}
            return x.size if _is_narrow(x) and len(is_split) == 1 else 0
        if primitive.elementwise:
            is_spread = any(y.op == "broadcast" and y.inputs[0].shape for y in node.inputs)
            is_cut = any(y.op == "slice" and y.shape[-1] != y.inputs[0].shape[-1] for y in node.inputs)
            return node.size if (is_spread or is_cut) and _is_narrow(node) else 0
        if node.op == "slice":
            cut = [m for n, m, count in zip(x.shape, node.shape, self.of[x]) if count > 1 and m != n]
            return node.size if cut and max(cut) <= NARROW else 0
        if primitive.routine:
            return x.size
        if "axis" in node.attributes and not is_full(x.shape[node.attributes["axis"]], 1) and not _is_narrow(x):
            return node.size if _is_narrow(node) else 0
        if primitive.view or node.op == "item" or not is_short(node.shape[-1], _MOST_PARTS):
            return 0
        return sum([y.size for y in node.inputs[primitive.update :] if is_short(y.shape[-1], NARROW)])

    def _steps(self, node: Node) -> int:
        """About the number of nodes that it becomes."""
        if node not in self.walked:
            return 0
        parts, primitive = math.prod(self.walked[node]), node.primitive
        if primitive.routine:
            return parts * (node.inputs[-1].shape[-1] + 1)
        if primitive.update and not primitive.indexed:
            return parts * node.inputs[1].size // node.size
        return 0 if node.op in ("concatenate", "item") else parts

    def connected(self) -> list[list[Node]]:
        """The work that can be split, with its views, in sets that read no parts of each other."""
        leader: dict[Node, Node] = {}

        def find(x: Node) -> Node:
            while leader[x] is not x:
                leader[x] = x = leader[leader[x]]
            return x

        for node in self.of:
            sources = [x for x in node.inputs if x in leader]
            if node in self.walked or (sources and node.primitive.view):
                leader[node] = node
                leader.update(dict.fromkeys(map(find, sources), node))
        found = defaultdict(list)
        for node in leader:
            found[find(node)].append(node)
        return list(found.values())

    def gains(self, nodes: list[Node]) -> bool:
        work = [x for x in nodes if x in self.walked]
        mixed, largest = sum(map(self._mixed, nodes)), max(work, key=lambda x: x.size)
        return mixed != 0 and 2 * mixed >= largest.size and largest.size > _WIDTHS[0] * math.prod(self.of[largest])

    def fits(self, nodes: list[Node], most_steps: int) -> bool:
        return all(math.prod(self.of[x]) <= _MOST_PARTS for x in nodes) and sum(map(self._steps, nodes)) <= most_steps


def _pinned(grids: dict[Node, Grid]) -> dict[Node, Grid]:
    """A short length that varies is split too, so that no result depends on which sizes came earlier."""
    return {node: tuple(map(pin, grid)) for node, grid in grids.items()}


def planned(nodes: list[Node], most_steps: int) -> tuple[dict[Node, Grid], dict[Node, Grid]]:
    """The grid of each node that is split and of each view of one; and for the former, that of the axes it walks."""
    grids: dict[Node, Grid] = {}
    walked: dict[Node, Grid] = {}
    if any(_is_narrow(x, _LARGEST_MATRIX if x.primitive.opaque else NARROW) for x in nodes):
        for width in _WIDTHS:
            found = Grids(nodes, width)
            wanted = [x for x in found.connected() if grids.keys().isdisjoint(x) and found.gains(x)]
            fitting = [x for x in wanted if found.fits(x, most_steps)]
            grids |= {x: found.of[x] for each in fitting for x in each}
            walked |= {x: found.walked[x] for each in fitting for x in each if x in found.walked}
            if len(fitting) == len(wanted):
                break
    return _pinned(grids), _pinned(walked)
