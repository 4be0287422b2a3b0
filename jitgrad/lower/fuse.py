"""Groups the work into kernels.

An elementwise node with one consumer waits and moves with it. Any other node joins the groups that feed it if it
can. Each group has a level above those of its sources and below those of its consumers, and a merge must keep that
so; no cycle can then form, and the pass is linear in the graph.
"""

import math
import operator
from collections import Counter

from jitgrad.graph.node import Node
from jitgrad.graph.sizes import Axes
from jitgrad.lower.advance import advance
from jitgrad.lower.groups import (
    LARGEST_GROUP,
    LARGEST_TREE,
    SCALAR,
    Edges,
    Group,
    Space,
    common_space,
    domain,
    edges,
    has_room,
    space_of,
)
from jitgrad.lower.layout import squeezed
from jitgrad.lower.materialise import Read, Work

Links = dict[Group, set[Axes | None]]  # for each group that feeds a tree, the tree's reads that are not one to one

_WAITS_ON_MEMORY = 1 << 16  # elements of a reduction
_level = operator.attrgetter("level")


def _links(tree: list[Node], producers: Edges, group_of: dict[Node, Group]) -> Links:
    links: Links = {}
    for member in tree:
        for source, axes in producers[member]:
            if group := group_of.get(source):
                if group not in links:
                    links[group] = set()
                if axes != ():
                    links[group].add(axes)
    return links


def _choose(work: Work, own: Group, links: Links, refused: set[Group]) -> tuple[Space, list[Group]]:
    """The feeding groups whose spaces suit the tree and each other, latest first."""
    space, size = own.space, len(own.members)
    chosen: list[Group] = []
    for group in sorted(links, key=_level, reverse=True):
        common = None if group in refused else common_space(space, group.space)
        if common is None or not has_room(work, common, size + len(group.members)):
            continue
        if links[group] and (links[group] != {common.reduced} or own.space.shape != common.shape):
            continue
        # Early scalars, such as an optimizer's step size, would hold up their other readers if they moved.
        if chosen and not group.space.shape and group.level < chosen[0].level:
            continue
        space, size = common, size + len(group.members)
        chosen.append(group)
    return space, chosen


def _join(work: Work, own: Group, links: Links) -> list[Group]:
    """Sets the space and level of a tree's group, and returns the feeding groups that merge with it."""
    refused: set[Group] = set()
    while True:
        space, chosen = _choose(work, own, links, refused)
        level = max([group.level + (group not in chosen) for group in links])
        late = [group for group in chosen if group.ceiling <= level]
        if not late:
            own.space, own.level = space, level
            return chosen
        refused.update(late)


def _merge(own: Group, merged: list[Group], group_of: dict[Node, Group]) -> None:
    """The earliest of the groups takes in the rest, so a kernel that grows step by step is never copied."""
    host, *guests = *merged[::-1], own
    host.space, host.level, host.ceiling = own.space, own.level, own.ceiling
    for group in guests or [own]:
        for member in group.members:
            group_of[member] = host
    for guest in guests:
        host.members += guest.members


def _with_scalars_joined(groups: list[Group]) -> list[Group]:
    """Joins scalar kernels of one level, which are independent and cost more to start than to run."""
    joined: list[Group] = []
    hosts: dict[int, Group] = {}
    for group in groups:
        host = hosts.get(group.level)
        if group.space != SCALAR:
            joined.append(group)
        elif host and len(host.members) + len(group.members) <= LARGEST_GROUP:
            host.members += group.members
        else:
            joined.append(group)
            hosts[group.level] = group
    return joined


def _arrays(work: Work, group: Group) -> set[Read]:
    """The arrays that a group walks in memory, element for element."""
    own, found = set(group.members), set()
    for node in group.members:
        for source, layout in work.reads[node]:
            if source not in own and not source.primitive.generated and all(squeezed(layout.strides, domain(node))):
                found.add(Read(source, layout._replace(strides=squeezed(layout.strides, domain(node)))))
    return found


def _fills_half(node: Node) -> bool:
    """Whether it stores every other element of its array, as a part of a complex result does."""
    return node.op == "place" and node.shape[-1:] == (2,) and node.attributes["window"][-1].length == 1


def _with_siblings_joined(work: Work, groups: list[Group]) -> list[Group]:
    """Joins kernels of one level that mostly walk the same arrays, as the two parts of a complex product do."""
    joined: list[Group] = []
    hosts: dict[tuple[int, Space, Read], Group] = {}
    peers = Counter((x.level, x.space) for x in groups)
    for group in groups:
        is_free = peers[group.level, group.space] > 1 and group.space.shape and group.space.kind in ("map", "reduce")
        keys = [(group.level, group.space, x) for x in _arrays(work, group)] if is_free else []
        shared = Counter(hosts[key] for key in keys if key in hosts)
        fitting = [x for x in shared if has_room(work, x.space, len(x.members) + len(group.members))]
        host = max(fitting, key=lambda x: (shared[x], x.members[0].number), default=group)
        fewest = 1 if shared and host.space.kind == "reduce" and math.prod(host.space.shape) >= _WAITS_ON_MEMORY else 2
        if shared[host] >= max(fewest, len(keys) / 2) or (shared[host] and any(map(_fills_half, group.members))):
            host.members += group.members
        else:
            joined.append(host := group)
        hosts.update(dict.fromkeys(keys, host))
    return joined if len(joined) == len(groups) else _with_siblings_joined(work, joined)


def fuse(work: Work) -> list[Group]:
    """The groups, in no order that a backend could run: `schedule` finds one."""
    producers, consumers = edges(work)
    waiting: dict[Node, list[Node]] = {}
    group_of: dict[Node, Group] = {}
    checks, checked = set(work.checks), -1  # the highest level of a check so far
    for node, sources in producers.items():
        if node.op == "item":
            group_of[node] = group_of[node.inputs[0]]
            group_of[node].members.append(node)
            continue
        tree: list[Node] = []
        for source, _ in sources:
            tree += waiting.pop(source, ())
        tree.append(node)
        primitive, readers = node.primitive, consumers[node]
        movable = (primitive.elementwise or (primitive.indexed and not primitive.update)) and node not in work.results
        if movable and len(readers) == 1 and readers[0][1] == () and len(tree) < LARGEST_TREE:
            waiting[node] = tree
            continue
        own, links = Group(space_of(node), tree), _links(tree, producers, group_of)
        merged = _join(work, own, links) if links else []
        if node in checks:
            if node.op != "check":  # a loop that can fail waits for the earlier checks, and so does all that reads it
                own.level = max(own.level, checked + 1)
            checked = max(checked, own.level)
        for group in links:
            if group in merged:
                own.ceiling = min(own.ceiling, group.ceiling)
            else:
                group.ceiling = min(group.ceiling, own.level)
        _merge(own, merged, group_of)
    advance(work, group_of, producers, consumers)
    return _with_siblings_joined(work, _with_scalars_joined(list(dict.fromkeys(map(group_of.__getitem__, work.reads)))))
