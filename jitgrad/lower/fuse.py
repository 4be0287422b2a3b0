"""Groups the work into kernels.

An elementwise node with one consumer waits and moves with it. Any other node joins the groups that feed it if it
can. Each group has a level above those of its sources and below those of its consumers, and a merge must keep that
so; no cycle can then form, and the pass is linear in the graph.
"""

from collections import defaultdict

from jitgrad.graph.elementwise import ELEMENTWISE
from jitgrad.graph.node import Node, Shape
from jitgrad.lower.advance import advance
from jitgrad.lower.groups import LARGEST_GROUP, LARGEST_TREE, Consumers, Group, Space, common_space, repeats, space_of
from jitgrad.lower.materialise import Work

Links = dict[Group, set[Shape | None]]  # for each group that feeds a tree, how the tree reads it


def _links(work: Work, tree: list[Node], group_of: dict[Node, Group]) -> Links:
    links: Links = defaultdict(set)
    for member in tree:
        for position, read in enumerate(work.reads[member]):
            if read.source in group_of:
                links[group_of[read.source]].add(repeats(member, position, read))
    return links


def _choose(own: Group, links: Links, refused: set[Group]) -> tuple[Space, list[Group]]:
    """The feeding groups whose spaces suit the tree and each other, latest first."""
    space, size = own.space, len(own.members)
    chosen: list[Group] = []
    for group in sorted(links, key=lambda group: -group.level):
        common = None if group in refused else common_space(space, group.space)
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


def fuse(work: Work) -> list[Group]:
    """The groups, in no order that a backend could run: `schedule` finds one."""
    consumers: Consumers = defaultdict(set)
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
        own, links = Group(space_of(node), tree), _links(work, tree, group_of)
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
    advance(work, group_of, consumers)
    return _with_scalars_joined(list(dict.fromkeys(group_of[node] for node in work.reads)))
