"""Reads from an array that is being filled piece by piece go to the pieces themselves.

An update is done in place only if nothing else reads the array that it changes. In `y[i] = f(y[i - 1])` something
does at every step, so without this pass n steps, and their gradient, would copy the whole array n times.
"""

from collections import defaultdict

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.node import Graph, Node, ancestors
from jitgrad.graph.sizes import Span, Window, slices, whole, window_of
from jitgrad.lower.simplify import simplify
from jitgrad.lower.stencils.frames import shifts

_MOST_PIECES = 8  # a read that spans more writes than this takes the array as it stands
_SHORTEST_CHAIN = 4  # fewer updates than this do not repay the bookkeeping


def _overlap(first: Span, second: Span) -> tuple[Span, Span]:
    """Where the positions that two spans have in common lie in each. There is at least one."""
    if first == second:
        return Span(0, first.length), Span(0, first.length)
    mine, others = (x.start + x.step * np.arange(x.length) for x in (first, second))
    _, *places = np.intersect1d(mine, others, assume_unique=True, return_indices=True)
    one, other = (Span(int(x[0]), len(x), int(x[1] - x[0]) if len(x) > 1 else 1) for x in places)
    return one, other


class _History:
    """A chain of updates of one array, and which of them last wrote each element."""

    def __init__(self, origin: Node) -> None:
        self.origin = self.latest = origin
        self.pieces: list[tuple[Node, Window]] = []
        self.writers = np.zeros(origin.shape, np.int32)  # counted from one; zero is the origin

    def record(self, update: Node) -> None:
        piece, window = update.inputs[1], update.attributes["window"]
        if update.attributes["add"]:
            piece = build.elementwise("add", self.read(window), piece)
        self.pieces.append((piece, window))
        self.writers[slices(window)] = len(self.pieces)
        self.latest = update

    def read(self, window: Window) -> Node:
        writers = self.writers[slices(window)]
        first = int(writers.flat[0])
        numbers = [first] if (writers == first).all() else np.unique(writers).tolist()
        if len(numbers) > _MOST_PIECES:
            return build.slice_of(self.latest, window)
        result = build.slice_of(self.origin, window)
        for piece, written in (self.pieces[number - 1] for number in numbers if number):
            inside, taken = zip(*map(_overlap, window, written))
            part = build.slice_of(piece, taken)
            result = part if window_of(inside) == whole(result.shape) else build.place(result, part, inside)
        return result


def _chains(nodes: list[Node]) -> list[list[Node]]:
    """Runs of updates, each of the one before. Where a run forks, the later branch starts a new one.

    So does a sweep over a whole grid, beside which a copy costs little.
    """
    ending_at: dict[Node, list[Node]] = {}
    for node in nodes:
        if node.op == "place" and node.shape:
            ending_at[node] = [] if shifts(node) else ending_at.pop(node.inputs[0], [])
            ending_at[node].append(node)
    return list(ending_at.values())


def forward_reads(graph: Graph) -> Graph:
    """The graph must be simplified, so that it has no empty windows, and no markers between updates."""
    nodes = ancestors(graph.roots)
    readers = defaultdict(list)
    for node in nodes:
        if node.op == "slice":
            readers[node.inputs[0]].append(node)
    chains = [x for x in _chains(nodes) if len(x) >= _SHORTEST_CHAIN and any(link in readers for link in x[:-1])]
    if not chains:
        return graph
    chain_of = {link: chain[0] for chain in chains for link in chain[:-1]}  # reads of the last link cost nothing
    histories: dict[Node, _History] = {}
    done: dict[Node, Node] = {}
    for node in nodes:
        if node not in done:
            done[node] = node.with_inputs(tuple(done[x] for x in node.inputs))
        if (start := chain_of.get(node)) is not None:
            if start is node:
                histories[start] = _History(done[node].inputs[0])
            histories[start].record(done[node])
            for reader in readers.get(node, ()):
                done[reader] = histories[start].read(reader.attributes["window"])
    return simplify(graph.map(done.__getitem__))
