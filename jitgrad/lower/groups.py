"""Groups of work, each of which becomes one instruction, and the rules for what may share one.

A kernel walks one space of indices, and may reduce some of its axes. A member either spans that space, or holds one
value for each row, that is, each position on the axes that are kept. So map, reduce and map again along the same
axes is one kernel, which makes a softmax or a batch norm. A matmul starts a kernel that elementwise work may join.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jitgrad.graph.elementwise import REDUCTIONS
from jitgrad.graph.node import Node, Shape
from jitgrad.lower.layout import Layout, contiguous, squeezed
from jitgrad.lower.materialise import UPDATES, Read

# Bounds on the size of a kernel keep its compile time short.
LARGEST_TREE = 48
LARGEST_GROUP = 128

_ALONE = frozenset({"scatter", "check", "join", "several", "control"})
_OPAQUE = frozenset({"matmul", "check", "barrier", "item", "join"})  # these read memory, not values

Consumers = dict[Node, set[tuple[Node, Shape | None]]]  # each node's readers, and how each `repeats` it


class Space(NamedTuple):
    """The indices that a kernel walks, without axes of length one."""

    shape: Shape
    reduced: Shape = ()
    kind: str = "map"  # or reduce, matmul, or an op that stands alone
    parts: int = 1

    @property
    def kept(self) -> Shape:
        return tuple(length for axis, length in enumerate(self.shape) if axis not in self.reduced)


@dataclass(eq=False)
class Group:
    """The nodes that become one instruction."""

    space: Space
    members: list[Node]
    level: int = 0
    ceiling: float = math.inf  # the lowest level among its consumers


def domain(node: Node) -> Shape:
    """The indices that one node walks, with axes of length one."""
    return node.inputs[-1].shape if node.op in REDUCTIONS or node.op in UPDATES else node.shape


def space_of(node: Node) -> Space:
    """The space of a kernel that holds this node alone."""
    shape = domain(node)
    if node.op in REDUCTIONS:
        kind, axes = "reduce", node.attributes["axes"]
    else:
        kind = node.op if node.op in _ALONE or node.op == "matmul" else "map"
        kind = "control" if node.primitive.control else "several" if node.primitive.several else kind
        axes = (node.attributes["axis"],) if node.op == "scatter" else ()
    reduced = tuple(i for i, axis in enumerate(squeezed(range(len(shape)), shape)) if axis in axes)
    return Space(squeezed(shape, shape), reduced, kind, node.attributes.get("parts", 1))


def common_space(a: Space, b: Space) -> Space | None:
    """The space of a kernel that holds both."""
    a, b = (b, a) if a.kind == "map" else (a, b)
    if a.kind in _ALONE:
        return None
    if b.kind != "map":
        return a if a == b and a.kind == "reduce" else None
    return a if b.shape == a.shape or (a.kind == "reduce" and a.parts == 1 and b.shape == a.kept) else None


def repeats(node: Node, position: int, read: Read) -> Shape | None:
    """The axes along which a read repeats its source, if it takes the values in the order they are made."""
    source, layout = read
    addressed = (
        node.op in _OPAQUE or node.primitive.several or (position == 0 and (node.op == "gather" or node.op in UPDATES))
    )
    if addressed or layout.offset or source.op in UPDATES or source.op == "item" or "parts" in source.attributes:
        return None
    shape = domain(node)
    axes = list(zip(squeezed(shape, shape), squeezed(layout.strides, shape)))
    made = squeezed(source.shape, source.shape)
    if [axis for axis in axes if axis[1]] != list(zip(made, contiguous(made).strides)):
        return None
    return tuple(i for i, (_, stride) in enumerate(axes) if not stride)


def in_space(group: Group, node: Node, layout: Layout) -> Layout:
    """A layout over a member's own indices, as one over its group's."""
    space, strides = group.space, list(squeezed(layout.strides, domain(node)))
    if len(strides) < len(space.shape):
        for axis in space.reduced:
            strides.insert(axis, 0)
    return Layout(layout.offset, tuple(strides))
