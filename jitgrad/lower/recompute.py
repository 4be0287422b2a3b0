"""Computes a cheap value again in each kernel that reads it, where that moves fewer bytes than storing it.

A difference between every point and every mean is far larger than the points and the means. And a batch norm's
centred, scaled and rectified values all follow from its input, which its gradient reads anyway.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from jitgrad.graph.node import Node
from jitgrad.graph.sizes import Shape
from jitgrad.lower.groups import Group, domain, has_room, repeats
from jitgrad.lower.layout import Layout, contiguous, is_ordered, reshaped, squeezed, viewed_strides
from jitgrad.lower.materialise import Read, Work
from jitgrad.lower.primitives import TESTED

_MOST_STEPS = 8
_STORE_COST = 2  # in loads, since a line is read before it is written
_SHORTEST_ROW, _FEWEST_REPEATS = 8, 4


class _Recipe(NamedTuple):
    steps: list[Node]
    loads: set[Node]  # the arrays of its own size that it starts from


def _repeats_rows(node: Node) -> bool:
    """Whether it gathers whole rows of a much smaller array, as the edges of a graph do from its nodes."""
    if node.op != "gather" or node.attributes["axis"] == len(node.shape) - 1 or node.shape[-1] < _SHORTEST_ROW:
        return False
    table, index = node.inputs
    return (viewed_strides(index) or (1,))[-1] == 0 and _FEWEST_REPEATS * table.size <= node.size


def _is_cheap(node: Node) -> bool:
    """A copy is there to be stored."""
    return (node.primitive.cheap and node.op != "copy") or node.op in TESTED or _repeats_rows(node)


def _spans(node: Node, read: Read) -> bool:
    return not read.source.primitive.generated and 0 not in squeezed(read.layout.strides, node.shape)


def _picks_rows(reader: Node, position: int, read: Read) -> bool:
    """Whether it is the index of whole rows, which a kernel works out once for each."""
    return reader.primitive.indexed and position == 1 and read.layout.strides[-1:] == (0,)


def _followed(layout: Layout, shape: Shape, view: Layout, viewed: Shape) -> Layout | None:
    """Where a step of one `shape` reads its input, when it is computed for each element of a view of its value."""
    if is_ordered(view, viewed) and math.prod(viewed) == math.prod(shape):
        return reshaped(layout, shape, viewed)
    if is_ordered(layout, shape):
        return Layout(layout.offset + view.offset, view.strides)
    return None if any(squeezed(layout.strides, shape)) else Layout(layout.offset, (0,) * len(viewed))


class _Recomputer:
    def __init__(self, work: Work, groups: list[Group]) -> None:
        self.work = work
        self.group_of = {node: group for group in groups for node in group.members}
        self.readers: dict[Node, dict[Node, None]] = defaultdict(dict)
        self.copies: dict[Hashable, Node] = {}
        self.originals: dict[Node, Node] = {}
        self.preceding: dict[Node, list[Node]] = defaultdict(list)  # the copies that were made for each reader
        for node in work.reads:
            self._note(node)

    def _note(self, node: Node) -> None:
        for source, _ in self.work.reads[node]:
            if source.inputs:
                self.readers[source][node] = None

    def _loads(self, group: Group) -> set[Node]:
        return {source for node in group.members for source, _ in self.work.reads[node]}

    def _outside(self, node: Node) -> list[Node]:
        return [reader for reader in self.readers[node] if self.group_of[reader] is not self.group_of[node]]

    def is_index_of_rows(self, value: Node) -> bool:
        reads = ((x, i, read) for x in self.readers.get(value, ()) for i, read in enumerate(self.work.reads[x]))
        return any(read.source is value and _picks_rows(x, i, read) for x, i, read in reads)

    def _recipe(self, value: Node) -> _Recipe | None:
        """How the value follows from arrays that are in memory in any case."""
        recipe, pending = _Recipe([], set()), [value]
        while pending:
            node = pending.pop()
            if not _is_cheap(node) or len(recipe.steps) == _MOST_STEPS:
                return None
            recipe.steps.append(node)
            for source in (read.source for read in self.work.reads[node] if _spans(node, read)):
                if source.op == "variable":  # a late read would hold up its update
                    return None
                if node.op == "gather":
                    continue
                if self.group_of.get(source) is not self.group_of[value] or self._outside(source):
                    recipe.loads.add(source)
                elif source not in recipe.steps and source not in pending:
                    pending.append(source)
        return recipe

    def _fits(self, recipe: _Recipe, value: Node, reader: Node) -> bool:
        """Whether the reader takes the value in order or as an index of rows, and the recipe's strides can follow."""
        shape = domain(reader)
        like = Node(value.op, (), shape, value.dtype)
        reads = {i: read for i, read in enumerate(self.work.reads[reader]) if read.source is value}
        is_in_order = like.size == value.size and all(
            repeats(reader, i, read._replace(source=like)) == () and is_ordered(read.layout, shape)
            for i, read in reads.items()
        )
        view = self._view(value, reader)
        return (
            has_room(self.work, self.group_of[reader].space, len(self.group_of[reader].members) + len(recipe.steps))
            and (is_in_order or all(_picks_rows(reader, *x) for x in reads.items()))
            and all(is_in_order and x.shape == shape for x in recipe.steps if x.op in ("gather", *TESTED))
            and all(_followed(y.layout, x.shape, view, shape) for x in recipe.steps for y in self.work.reads[x])
        )

    def _view(self, value: Node, reader: Node) -> Layout:
        return next(read.layout for read in self.work.reads[reader] if read.source is value)

    def _copy(self, recipe: _Recipe, node: Node, reader: Node, view: Layout) -> Node:
        group, shape = self.group_of[reader], domain(reader)
        key = group, self.originals.get(node, node), squeezed(shape, shape), view.offset, squeezed(view.strides, shape)
        if key not in self.copies:
            reads = [
                Read(self._copy(recipe, source, reader, view), contiguous(shape))
                if source in recipe.steps
                else Read(source, _followed(layout, node.shape, view, shape) or layout)
                for source, layout in self.work.reads[node]
            ]
            copy = self.copies[key] = Node(node.op, node.inputs, shape, node.dtype, node.attributes, node.line)
            self.work.reads[copy], self.group_of[copy], self.originals[copy] = reads, group, key[1]
            group.members.append(copy)
            self.preceding[reader].append(copy)
            self._note(copy)
        return self.copies[key]

    def consider(self, value: Node) -> None:
        if not (readers := self._outside(value)) or value.size == 1 or value in self.work.results:
            return
        recipe = self._recipe(value)
        if recipe is None or not all(self._fits(recipe, value, reader) for reader in readers):
            return
        groups = {self.group_of[reader] for reader in readers}
        added = sum(x.dtype.itemsize for group in groups for x in recipe.loads - self._loads(group))
        if added >= (len(groups) + _STORE_COST) * value.dtype.itemsize:
            return
        for reader in readers:
            copy = self._copy(recipe, value, reader, self._view(value, reader))
            self.work.reads[reader] = [
                Read(copy, contiguous(copy.shape)) if x.source is value else x for x in self.work.reads[reader]
            ]
            del self.readers[value][reader]
            self.readers[copy][reader] = None

    def with_copies(self, node: Node) -> list[Node]:
        """The copies that were made for a node, each after its own, and then the node."""
        return [*(y for x in self.preceding.get(node, ()) for y in self.with_copies(x)), node]

    def drop_unread(self, nodes: list[Node]) -> None:
        for node in reversed(nodes):
            if not self.readers.get(node) and _is_cheap(node) and node not in self.work.results:
                for source, _ in self.work.reads.pop(node):
                    self.readers[source].pop(node, None)
                self.group_of[node].members.remove(node)


def recompute(work: Work, groups: list[Group]) -> list[Group]:
    """Changes the work and the groups, and returns those that still have members."""
    nodes, recomputer = list(work.reads), _Recomputer(work, groups)
    # An index comes last, when each gather that is to be repeated has been copied with it.
    for node in sorted(nodes, key=recomputer.is_index_of_rows):
        if node.shape and _is_cheap(node):
            recomputer.consider(node)
    if not recomputer.copies:
        return groups
    nodes = [x for node in nodes for x in recomputer.with_copies(node)]
    work.reads = {node: work.reads[node] for node in nodes}
    recomputer.drop_unread(nodes)
    return [group for group in groups if group.members]
