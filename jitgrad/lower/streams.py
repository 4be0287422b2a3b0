"""Reads a large matrix at several places at once, when it multiplies a vector.

Such a product waits on memory, and a core fetches about half as much again from four distant places as from one.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.sizes import Span, Strides
from jitgrad.lower.groups import LARGEST_GROUP, Group
from jitgrad.lower.layout import viewed_strides
from jitgrad.lower.materialise import Work

SMALLEST = 1 << 18  # elements
_SHORTEST_ROW = 64  # a matrix with shorter rows gains more from fusing with its neighbours


def _strides(x: Node) -> Strides | None:
    """Of a view of a leaf."""
    return None if build.viewed(x).inputs else viewed_strides(x)


def summed_product(a: Node, b: Node, axis: int, streams: int) -> Node:
    """`a * b`, summed along an axis. They have the same rank, and broadcast."""
    shape = build.common_shape(a.shape, b.shape)

    def terms(along: int = 0, span: Span = Span(0, shape[0])) -> Node:  # noqa: B008
        sides = (x if x.shape[along] == 1 else build.slice_of(x, build.along(x.shape, along, span)) for x in (a, b))
        return build.elementwise("multiply", *sides)

    total: Callable[[Node], Node] = functools.partial(build.reduce, "sum", axes=(axis,))
    strides = next((_strides(x) for x in (a, b) if x.shape == shape), None) if streams > 1 else None
    if not strides or math.prod(shape) < SMALLEST:
        return total(terms())
    axes = sorted((i for i, length in enumerate(shape) if length > 1), key=lambda i: abs(strides[i]))
    cut = next((i for i in reversed(axes[1:]) if shape[i] >= streams), None) if axes[0] == axis else axis
    if cut is None or shape[cut] < streams or shape[axes[0]] < _SHORTEST_ROW or not strides[axes[0]]:
        return total(terms())
    each, left = shape[cut] // streams, shape[cut] % streams
    bands = [terms(cut, Span(i * each, each)) for i in range(streams)]
    rest = [total(terms(cut, Span(streams * each, left)))] if left else []
    if cut != axis:
        return build.concatenate([*map(total, bands), *rest], cut)
    add = functools.partial(build.elementwise, "add")
    return functools.reduce(add, rest, total(functools.reduce(add, bands)))


def with_bands_joined(work: Work, groups: list[Group]) -> list[Group]:
    """Joins the large sums that fill equal pieces of one array. Groups of one level are independent."""
    group_of, taken = {node: group for group in groups for node in group.members}, set()
    for node, reads in work.reads.items():
        alike = defaultdict(list)
        for group in dict.fromkeys(group_of[source] for source, _ in reads) if node.op == "join" else ():
            if group.space.kind == "reduce" and 8 * math.prod(group.space.shape) >= SMALLEST and group not in taken:
                alike[group.space, group.level].append(group)
        for host, *guests in alike.values():
            if len(guests) < 4 and sum(len(x.members) for x in (host, *guests)) <= LARGEST_GROUP:
                host.members += [member for guest in guests for member in guest.members]
                taken.update(guests)
    return [group for group in groups if group not in taken]
