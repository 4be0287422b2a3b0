"""Joins the kernels of a stencil that sweep over the same grid, so that each array is fetched once.

`fuse` makes every value as early as it can. Here a kernel moves later, into one that reads its results element for
element, or else the one with most of the same arrays. Threads then meet less often, too.
"""

from collections import defaultdict

from jitgrad.graph.node import Node
from jitgrad.lower.groups import Group, Space, edges
from jitgrad.lower.materialise import Work
from jitgrad.lower.primitives import TESTED

_LARGEST = 384  # nodes that compute; this bounds the time to compile
_MOST_TRIED = 8  # of the later kernels


def _arrays(work: Work, group: Group) -> set[Node]:
    sources = {source for node in group.members for source, _ in work.reads[node]}
    return {x for x in (*sources, *group.members) if x.size > 1 and not x.primitive.generated}


def _size(group: Group) -> int:
    return sum(x.op not in TESTED for x in group.members)


def _only_maps(group: Group) -> bool:
    return group.space.kind == "map" and not any(x.primitive.update for x in group.members)


def with_sweeps_joined(work: Work, groups: list[Group]) -> list[Group]:
    """Changes the groups, and returns those that are left."""
    grids = {x.space for x in groups if any(node.op in TESTED for node in x.members)}
    if not grids:
        return groups
    consumers, group_of = edges(work)[1], {node: group for group in groups for node in group.members}
    hosts: dict[Space, dict[Group, set[Node]]] = defaultdict(dict)  # the latest first, each with its arrays
    for group in sorted(groups, key=lambda x: -x.level):
        if group.space not in grids or not _only_maps(group):
            continue
        readers = {(group_of[y], axes) for x in group.members for y, axes in consumers[x] if group_of[y] is not group}
        arrays, own = _arrays(work, group), hosts[group.space]
        fitting = [
            host
            for host in list(own)[-_MOST_TRIED:]
            if all(axes == () if reader is host else reader.level > host.level for reader, axes in readers)
            and _size(host) + _size(group) <= _LARGEST
        ]
        host = max(fitting, key=lambda x: len(own[x] & arrays), default=None)
        if host:
            own[host] |= arrays
            group_of.update(dict.fromkeys(group.members, host))
            host.members, group.members = group.members + host.members, []
        else:
            own[group] = arrays
    return [x for x in groups if x.members]
