"""The rows of a loop's stacked result as a Python list, and the way back from such a list to a few nodes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.node import Node, new_node, next_number
from jitgrad.graph.sizes import Span
from jitgrad.trace.array import Array, lift
from jitgrad.trace.inputs import flatten
from jitgrad.trace.scope import ENDED


class _Row(Node):
    """A reshaped slice of `source`. Most rows are never looked at alone, so its fields are filled when first read."""

    __slots__ = ("index", "source")

    index: int
    source: Node

    def __getattr__(self, name: str) -> Any:
        if name not in _LAZY_FIELDS:
            raise AttributeError(name)
        x, shape = self.source, self.source.shape[1:]
        window = build.along(x.shape, 0, Span(self.index, 1))
        part = new_node("slice", (x,), (1, *shape), x.dtype, {"window": window}, x.line)
        object.__setattr__(part, "number", self.number - 1)
        row = new_node("reshape", (part,), shape, x.dtype, {"shape": shape}, x.line)
        for field in _LAZY_FIELDS:
            object.__setattr__(self, field, getattr(row, field))
        return getattr(row, name)


_LAZY_FIELDS = ("attributes", "dtype", "inputs", "line", "memo", "op", "primitive", "shape")


def rows(node: Node, weak: bool = False) -> list[Array]:
    """An independent array for each position on the first axis."""
    if _Row not in node.memo:  # eager code that comes this way again must get the same nodes
        found = node.memo[_Row] = [object.__new__(_Row) for _ in range(node.shape[0])]
        assign = object.__setattr__
        for index, row in enumerate(found):
            next_number()  # that of its slice
            assign(row, "number", next_number())
            assign(row, "source", node)
            assign(row, "index", index)
    return [Array(row, weak) for row in node.memo[_Row]]


def source_of_row(node: Node) -> tuple[Node, int | None]:
    """The node that a row is of, and its position there. Any other node stands for itself."""
    return (node.source, node.index) if type(node) is _Row else (node, None)


class Group(NamedTuple):
    """The items of a list that are rows of one node, or else one other item."""

    first: Any
    stacked: Node | None = None  # all of them, in their order, if there are several


def are_records(items: list[Any]) -> bool:
    """Whether the items are sequences of one length that hold rows, as after `results.append((t, x))` in a loop."""
    if len(items) < 2 or not all(type(x) in (list, tuple) and len(x) == len(items[0]) for x in items):
        return False
    return any(type(x) is Array and type(x.node) is _Row for item in items for x in flatten(item)[0])


def _picked(source: Node, indices: list[int]) -> Node:
    step = indices[1] - indices[0]
    if step and indices == list(evenly := range(indices[0], indices[-1] + step, step)):
        return build.slice_of(source, build.along(source.shape, 0, evenly))
    return build.take(source, lift(np.array(indices)), 0)


def grouped(items: Iterable[Any]) -> tuple[list[Group], list[int]]:
    """The groups in the order of their first items, and the number of each item's group."""
    groups: list[Group] = []
    numbers = []
    found: dict[tuple[Node, bool], tuple[int, list[int]]] = {}
    for x in items:
        if type(x) is Array and type(row := x.node) is _Row and x.scope is not ENDED:
            if (key := (row.source, x.weak)) not in found:
                found[key] = len(groups), []
                groups.append(Group(x))
            number, indices = found[key]
            indices.append(row.index)
            numbers.append(number)
        else:
            numbers.append(len(groups))
            groups.append(Group(x))
    for (source, _), (number, indices) in found.items():
        if len(indices) > 1:
            groups[number] = Group(groups[number].first, _picked(source, indices))
    return groups, numbers


def joined(pieces: list[Node], groups: list[Group], numbers: list[int], axis: int) -> Node:
    """Concatenates a list, given the first item of each group in the shape and dtype that it is joined in."""
    if len(groups) == len(numbers):
        return build.concatenate(pieces, axis)
    blocks = []
    for piece, (_, stacked) in zip(pieces, groups):
        if stacked is not None:
            count, shape = stacked.shape[0], piece.shape
            apart = build.move_axis(build.reshape(build.cast(stacked, piece.dtype), (count, *shape)), 0, axis)
            piece = build.reshape(apart, (*shape[:axis], count * shape[axis], *shape[axis + 1 :]))
        blocks.append(piece)
    result = build.concatenate(blocks, axis)
    owners = np.repeat(numbers, np.array([x.shape[axis] for x in pieces])[numbers])
    if (np.diff(owners) >= 0).all():
        return result
    return build.take(result, lift(np.argsort(np.argsort(owners, kind="stable"))), axis)
