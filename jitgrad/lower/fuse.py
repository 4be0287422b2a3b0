"""Groups the work into kernels.

A kernel walks one space of indices, and may reduce some of its axes. A member either spans that space, or holds one
value for each row, that is, each position on the axes that are kept. So map, reduce and map again along the same
axes is one kernel, which makes a softmax or a batch norm. A matmul starts a kernel that elementwise work may join.

An elementwise node with one consumer waits and moves with it. Any other node joins the groups that feed it if it
can. Each group has a level above those of its sources and below those of its consumers, and a merge must keep that
so; no cycle can then form, and the pass is linear in the graph.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from jitgrad.graph.build import SEVERAL
from jitgrad.graph.elementwise import ELEMENTWISE, REDUCTIONS
from jitgrad.graph.node import Node, Shape
from jitgrad.lower.layout import contiguous, squeezed
from jitgrad.lower.materialise import UPDATES, Read, Work

# Bounds on the size of a kernel keep its compile time short.
LARGEST_TREE = 48
LARGEST_GROUP = 128

_ALONE = frozenset({"scatter", "check", "join", *SEVERAL})
_OPAQUE = frozenset({"matmul", "check", "barrier", "item", "join", *SEVERAL})  # these read memory, not values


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
    space: Space
    members: list[Node]
    level: int = 0
    ceiling: float = field(default=math.inf)  # the lowest level among its consumers


def domain(node: Node) -> Shape:
    """The indices that one node walks, with axes of length one."""
    return node.inputs[-1].shape if node.op in REDUCTIONS or node.op in UPDATES else node.shape


def _space(node: Node) -> Space:
    shape = domain(node)
    axes = (
        (node.attributes["axis"],) if node.op == "scatter" else node.attributes["axes"] if node.op in REDUCTIONS else ()
    )
    reduced = tuple(i for i, axis in enumerate(squeezed(range(len(shape)), shape)) if axis in axes)
    kind = "reduce" if node.op in REDUCTIONS else node.op if node.op in (*_ALONE, "matmul") else "map"
    return Space(squeezed(shape, shape), reduced, kind, node.attributes.get("parts", 1))


def _common(a: Space, b: Space) -> Space | None:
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
    addressed = node.op in _OPAQUE or (position == 0 and (node.op == "gather" or node.op in UPDATES))
    if addressed or layout.offset or source.op in UPDATES or source.op == "item" or "parts" in source.attributes:
        return None
    shape = domain(node)
    axes = list(zip(squeezed(shape, shape), squeezed(layout.strides, shape)))
    made = squeezed(source.shape, source.shape)
    if [axis for axis in axes if axis[1]] != list(zip(made, contiguous(made).strides)):
        return None
    return tuple(i for i, (_, stride) in enumerate(axes) if not stride)


Links = dict[Group, set[Shape | None]]  # for each group that feeds a tree, how the tree reads it


def _choose(own: Group, links: Links, refused: set[Group]) -> tuple[Space, list[Group]]:
    """The feeding groups whose spaces suit the tree and each other, latest first."""
    space, size = own.space, len(own.members)
    chosen: list[Group] = []
    for group in sorted(links, key=lambda group: -group.level):
        common = None if group in refused else _common(space, group.space)
        if common is None or size + len(group.members) > LARGEST_GROUP:
            continue
        if links[group] - {(), common.reduced} or (links[group] - {()} and own.space.shape != common.shape):
            continue
        # Early scalars, such as an optimizer's step size, would hold up their other readers if they moved.
        if chosen and not group.space.shape and group.level < chosen[0].level:
            continue
        space, size = common, size + len(group.members)
        chosen.append(group)
    return space, chosen


def _join(own: Group, links: Links) -> list[Group]:
    """Sets the space and level of a tree's group, and returns the feeding groups that merge with it."""
    refused: set[Group] = set()
    while True:
        space, chosen = _choose(own, links, refused)
        level = max((group.level + (group not in chosen) for group in links), default=0)
        late = {group for group in chosen if group.ceiling <= level}
        if not late:
            own.space, own.level = space, level
            return chosen
        refused |= late


def _with_scalars_joined(groups: list[Group]) -> list[Group]:
    """Joins scalar kernels of one level, which are independent and cost more to start than to run."""
    joined: list[Group] = []
    hosts: dict[int, Group] = {}
    for group in groups:
        host = hosts.get(group.level)
        if group.space != Space(()):
            joined.append(group)
        elif host and len(host.members) + len(group.members) <= LARGEST_GROUP:
            host.members += group.members
        else:
            joined.append(group)
            hosts[group.level] = group
    return joined


def _advance(work: Work, group_of: dict[Node, Group], consumers: dict[Node, set[tuple[Node, Shape | None]]]) -> None:
    """Moves work back into the kernel that made all its inputs, where less is then stored between the two.

    So an activation stores its derivative, and not the several values that it is computed from.
    """
    origin: dict[Node, Group] = {}
    movable: dict[tuple[Group, Group], list[Node]] = defaultdict(list)
    for node, reads in work.reads.items():
        own, makers = group_of[node], set[Group | None]()
        if node.op not in ELEMENTWISE or node in work.results or node in work.writes:
            continue
        for position, read in enumerate(reads):
            if read.source.op != "constant":
                maker = origin.get(read.source) if group_of.get(read.source) is own else group_of.get(read.source)
                makers.add(maker if repeats(node, position, read) == () else None)
        if len(makers) == 1 and (maker := makers.pop()) and _common(maker.space, _space(node)):
            origin[node] = maker
            movable[maker, own].append(node)

    for (maker, own), nodes in movable.items():
        inputs = {read.source for node in nodes for read in work.reads[node] if group_of.get(read.source) is maker}
        inside = {*maker.members, *nodes}
        leaving = {x for x in (*inputs, *nodes) if x in work.results or any(y not in inside for y, _ in consumers[x])}
        saved, added = (sum(x.dtype.itemsize for x in each) for each in (inputs - leaving, leaving - inputs))
        if added < saved and len(inside) <= LARGEST_GROUP and len(nodes) < len(own.members):
            maker.members, own.members = maker.members + nodes, [x for x in own.members if x not in inside]
            group_of.update(dict.fromkeys(nodes, maker))


def fuse(work: Work) -> list[Group]:
    consumers: dict[Node, set[tuple[Node, Shape | None]]] = defaultdict(set)
    for node, reads in work.reads.items():
        for position, read in enumerate(reads):
            consumers[read.source].add((node, repeats(node, position, read)))

    waiting: dict[Node, list[Node]] = {}
    group_of: dict[Node, Group] = {}
    checks, checked = set(work.checks), -1  # the highest level of a check so far
    for node, reads in work.reads.items():
        if node.op == "item":
            group_of[node] = group_of[node.inputs[0]]
            group_of[node].members.append(node)
            continue
        tree = [member for read in reads for member in waiting.pop(read.source, ())] + [node]
        movable = (node.op in ELEMENTWISE or node.op == "gather") and node not in work.results
        if movable and [way for _, way in consumers[node]] == [()] and len(tree) < LARGEST_TREE:
            waiting[node] = tree
            continue
        links: Links = defaultdict(set)
        for member in tree:
            for position, read in enumerate(work.reads[member]):
                if read.source in group_of:
                    links[group_of[read.source]].add(repeats(member, position, read))
        own = Group(_space(node), tree)
        merged = _join(own, links)
        if node in checks:
            if node.op != "check":  # a loop that can fail waits for the earlier checks, and so does all that reads it
                own.level = max(own.level, checked + 1)
            checked = max(checked, own.level)
        own.members = [member for group in reversed(merged) for member in group.members] + tree
        for group in links:
            if group in merged:
                own.ceiling = min(own.ceiling, group.ceiling)
            else:
                group.ceiling = min(group.ceiling, own.level)
        group_of.update(dict.fromkeys(own.members, own))
    _advance(work, group_of, consumers)
    return _with_scalars_joined(list(dict.fromkeys(group_of[node] for node in work.reads)))
