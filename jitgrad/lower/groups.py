"""Groups of work, each of which becomes one instruction, and the rules for what may share one.

A kernel walks one space of indices, and may reduce some of its axes. A member either spans that space, or holds one
value for each row, that is, each position on the axes that are kept. So map, reduce and map again along the same
axes is one kernel, which makes a softmax or a batch norm. A matmul starts a kernel that elementwise work may join.
"""

import functools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from jitgrad.graph.node import Node
from jitgrad.graph.sizes import Axes, Shape, Strides
from jitgrad.lower.layout import contiguous, squeezed
from jitgrad.lower.materialise import Read, Work

# Bounds on the size of a kernel keep its compile time short.
LARGEST_TREE = 48
LARGEST_GROUP = 128
_MANY_ELEMENTS = 1024  # with fewer, what one kernel stores for the next stays in the nearest cache

Kind = Literal["map", "reduce", "product", "alone"]
# For each node, the nodes that compute its inputs, or that read its result; and how each read `repeats` its source.
Edges = dict[Node, list[tuple[Node, Axes | None]]]


class Space(NamedTuple):
    """The indices that a kernel walks, without axes of length one."""

    shape: Shape
    reduced: Axes = ()
    kind: Kind = "map"
    parts: int = 1

    @property
    def kept(self) -> Shape:
        return tuple([length for axis, length in enumerate(self.shape) if axis not in self.reduced])


SCALAR = Space(())


@dataclass(eq=False, slots=True)
class Group:
    """The nodes that become one instruction."""

    space: Space
    members: list[Node]
    level: int = 0
    ceiling: float = math.inf  # the lowest level among its consumers


def has_room(work: Work, space: Space, members: int) -> bool:
    """Whether a kernel may hold so many nodes."""
    return members <= LARGEST_GROUP or (members <= work.long_kernel and math.prod(space.shape) >= _MANY_ELEMENTS)


def domain(node: Node) -> Shape:
    """The indices that one node walks, with axes of length one."""
    return node.inputs[-1].shape if node.primitive.reduction or node.primitive.update else node.shape


@functools.lru_cache(maxsize=512)
def _space(shape: Shape, axes: Axes, kind: Kind, parts: int = 1) -> Space:
    reduced = tuple([i for i, axis in enumerate(squeezed(range(len(shape)), shape)) if axis in axes])
    return Space(squeezed(shape, shape), reduced, kind, parts)


def space_of(node: Node) -> Space:
    """The space of a kernel that holds this node alone."""
    primitive = node.primitive
    if primitive.elementwise:
        return _space(node.shape, (), "map")
    if primitive.reduction:
        return _space(domain(node), node.attributes["axes"], "reduce", node.attributes.get("parts", 1))
    if primitive.alone or primitive.several:  # indices may repeat, so one thread walks their axis
        return _space(domain(node), (node.attributes["axis"],) if primitive.indexed else (), "alone")
    return _space(domain(node), (), "product" if primitive.product else "map")


def common_space(a: Space, b: Space) -> Space | None:
    """The space of a kernel that holds both."""
    a, b = (b, a) if a.kind == "map" else (a, b)
    if a.kind == "alone":
        return None
    if b.kind != "map":
        return a if a == b and a.kind == "reduce" else None
    return a if b.shape == a.shape or (a.kind == "reduce" and a.parts == 1 and b.shape == a.kept) else None


def is_addressed(node: Node, position: int) -> bool:
    """Whether the node finds its way through an input's memory itself, and is not handed one value at a time."""
    primitive = node.primitive
    return primitive.opaque or primitive.several or (position == 0 and (primitive.indexed or primitive.update))


@functools.lru_cache(maxsize=512)
def _repeated_axes(shape: Shape, strides: Strides, source: Shape) -> Axes | None:
    axes, made = list(zip(squeezed(shape, shape), squeezed(strides, shape))), squeezed(source, source)
    if [axis for axis in axes if axis[1]] != list(zip(made, contiguous(made).strides)):
        return None
    return tuple([i for i, (_, stride) in enumerate(axes) if not stride])


def repeats(node: Node, position: int, read: Read) -> Axes | None:
    """The axes along which a read repeats its source, if it takes the values in the order they are made."""
    source, (offset, strides) = read
    if offset or source.primitive.update or source.op == "item" or "parts" in source.attributes:
        return None
    if node.primitive.elementwise:
        return _repeated_axes(node.shape, strides, source.shape)
    return None if is_addressed(node, position) else _repeated_axes(domain(node), strides, source.shape)


def edges(work: Work) -> tuple[Edges, Edges]:
    """The producers of each node, and its consumers. Leaves are in neither."""
    producers: Edges = {}
    consumers: Edges = {}
    for node, reads in work.reads.items():
        producers[node], consumers[node] = [], []
        for position, read in enumerate(reads):
            if (readers := consumers.get(read.source)) is not None:
                axes = repeats(node, position, read)
                producers[node].append((read.source, axes))
                if not readers or readers[-1] != (node, axes):
                    readers.append((node, axes))
    return producers, consumers


def in_space(space: Space, node: Node, strides: Strides) -> Strides:
    """Strides over a member's own indices, as strides over its group's."""
    found = squeezed(strides, domain(node))
    if len(found) < len(space.shape):
        for axis in space.reduced:
            found = (*found[:axis], 0, *found[axis:])
    return found
