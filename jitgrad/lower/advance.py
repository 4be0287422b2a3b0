"""Moves work back into the kernel that made all its inputs, where less is then stored between the two.

So an activation stores its derivative, and not the several values that it is computed from.
"""

from collections import defaultdict

from jitgrad.graph.elementwise import ELEMENTWISE
from jitgrad.graph.node import Node
from jitgrad.lower.groups import LARGEST_GROUP, Consumers, Group, common_space, repeats, space_of
from jitgrad.lower.materialise import Work


def _movable(work: Work, group_of: dict[Node, Group]) -> dict[tuple[Group, Group], list[Node]]:
    """The nodes that could move, by the group that would take them and the one that has them."""
    origin: dict[Node, Group] = {}
    movable = defaultdict(list)
    for node, reads in work.reads.items():
        if node.op not in ELEMENTWISE or node in work.results or node in work.writes:
            continue
        own, makers = group_of[node], set[Group | None]()
        for position, read in enumerate(reads):
            if read.source.op != "constant":
                maker = origin.get(read.source) if group_of.get(read.source) is own else group_of.get(read.source)
                makers.add(maker if repeats(node, position, read) == () else None)
        if len(makers) == 1 and (maker := makers.pop()) and common_space(maker.space, space_of(node)):
            origin[node] = maker
            movable[maker, own].append(node)
    return movable


def advance(work: Work, group_of: dict[Node, Group], consumers: Consumers) -> None:
    """Changes the groups and `group_of`."""
    for (maker, own), nodes in _movable(work, group_of).items():
        inputs = {read.source for node in nodes for read in work.reads[node] if group_of.get(read.source) is maker}
        inside = {*maker.members, *nodes}
        leaving = {x for x in (*inputs, *nodes) if x in work.results or any(y not in inside for y, _ in consumers[x])}
        saved, added = (sum(x.dtype.itemsize for x in each) for each in (inputs - leaving, leaving - inputs))
        if added < saved and len(inside) <= LARGEST_GROUP and len(nodes) < len(own.members):
            maker.members, own.members = maker.members + nodes, [x for x in own.members if x not in inside]
            group_of.update(dict.fromkeys(nodes, maker))
