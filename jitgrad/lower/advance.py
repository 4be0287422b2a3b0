"""Moves work back into the kernel that made all its inputs, where less is then stored between the two.

So an activation stores its derivative, and not the several values that it is computed from.
"""

from collections import defaultdict

from jitgrad.graph.node import Node
from jitgrad.lower.groups import LARGEST_GROUP, Edges, Group, common_space, space_of
from jitgrad.lower.materialise import Work


def _movable(work: Work, group_of: dict[Node, Group], producers: Edges) -> dict[tuple[Group, Group], list[Node]]:
    """The nodes that could move, by the group that would take them and the one that has them."""
    origin: dict[Node, Group] = {}
    movable = defaultdict(list)
    for node, sources in producers.items():
        if not (sources and node.primitive.elementwise) or node in work.results or node in work.writes:
            continue
        own, maker = group_of[node], None
        for source, axes in sources:
            group = origin.get(source) if group_of[source] is own else group_of[source]
            if axes != () or not group or (maker and maker is not group):
                break
            maker = group
        else:
            loads_leaf = any(x not in producers and x.op != "constant" for x, _ in work.reads[node])
            if maker and not loads_leaf and common_space(maker.space, space_of(node)):
                origin[node] = maker
                movable[maker, own].append(node)
    return movable


def advance(work: Work, group_of: dict[Node, Group], producers: Edges, consumers: Edges) -> None:
    """Changes the groups and `group_of`."""
    for (maker, own), nodes in _movable(work, group_of, producers).items():
        inputs = {source for node in nodes for source, _ in producers[node] if group_of[source] is maker}
        inside = {*maker.members, *nodes}
        leaving = {x for x in (*inputs, *nodes) if x in work.results or any(y not in inside for y, _ in consumers[x])}
        saved, added = (sum(x.dtype.itemsize for x in each) for each in (inputs - leaving, leaving - inputs))
        if added < saved and len(inside) <= LARGEST_GROUP and len(nodes) < len(own.members):
            maker.members, own.members = maker.members + nodes, [x for x in own.members if x not in inside]
            group_of.update(dict.fromkeys(nodes, maker))
