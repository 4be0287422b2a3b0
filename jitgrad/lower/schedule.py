"""Orders the kernels, and decides which writes to Variables happen in place.

A Variable is overwritten only after its last read and after every check. A kernel that cannot wait that long, or
that itself reads the Variable at other positions, writes to a temporary, which is copied at the very end.
"""

import heapq
import itertools
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from jitgrad.graph.elementwise import REDUCTIONS
from jitgrad.graph.node import Node
from jitgrad.lower.groups import Group, Space, in_space
from jitgrad.lower.layout import contiguous
from jitgrad.lower.materialise import Work

Edges = dict[int, set[int]]  # for each group, by number, those that wait for it


class Schedule(NamedTuple):
    """The groups in the order that they run."""

    groups: list[Group]
    postponed: list[Node]  # writes that go through a temporary


def _overlaps_itself(work: Work, group: Group, write: Node) -> bool:
    place = in_space(group, write, contiguous(write.shape))
    return any(
        node.op == "matmul" or (node.op == "gather" and position == 0) or in_space(group, node, read.layout) != place
        for node in group.members
        for position, read in enumerate(work.reads[node])
        if read.source.attributes.get("variable") is work.writes[write]
    )


def _is_heavy(node: Node) -> bool:
    return node.op == "matmul" or node.op in REDUCTIONS


def _hurried(work: Work, groups: list[Group]) -> set[Group]:
    """The urgent calls to the host, and the light work that leads up to them."""
    calls = (x for x in work.reads if x.op == "host")
    pending = [x for x in calls if x.attributes["function"].urgent]
    group_of = {node: group for group in groups for node in group.members} if pending else {}
    found = {group_of[x] for x in pending}
    while pending:
        for source, _ in work.reads[pending.pop()]:
            group = group_of.get(source)
            if group and group not in found and not any(_is_heavy(x) or x.primitive.several for x in group.members):
                found.add(group)
                pending += group.members
    return found


def _by_urgency(work: Work, groups: list[Group]) -> list[Group]:
    """A gradient that is fused with its update runs where the gradient was written, so that its operands can go."""
    place, hurried = {node: i for i, node in enumerate(work.reads)}, _hurried(work, groups)

    def urgency(group: Group) -> int:
        if group.space == Space(()) or group in hurried:  # such as a step size, which the updates wait for
            return -1
        heavy = list(filter(_is_heavy, group.members))
        return min(map(place.__getitem__, heavy)) if heavy else max(map(place.__getitem__, group.members))

    return sorted(groups, key=urgency)


def _edges(work: Work, groups: list[Group], number: dict[Node, int], in_place: list[Node]) -> tuple[Edges, Edges]:
    """The groups that cannot run before each group, and those that cannot overwrite a Variable before it."""
    consumers: Edges = defaultdict(set)
    readers: dict[Any, set[int]] = defaultdict(set)
    for node, reads in work.reads.items():
        for source, _ in reads:
            if source.op == "variable":
                readers[source.attributes["variable"]].add(number[node])
            elif source in number and number[source] != number[node]:
                consumers[number[source]].add(number[node])
    checks = [number[node] for node in work.checks]
    for earlier, later in itertools.pairwise(checks):  # of two failures, eager code raises the first
        consumers[earlier].add(later)

    # An interrupt may end a loop, so loops also come before any write.
    first = {*checks[-1:], *(i for i, group in enumerate(groups) if group.space.kind == "control")}
    writers: Edges = defaultdict(set)
    for write in in_place:
        for i in (readers[work.writes[write]] | first) - {number[write]}:
            writers[i].add(number[write])
    return consumers, writers


def schedule(work: Work, groups: list[Group]) -> Schedule:
    """Takes the most urgent group that is ready. If all are held by their writes, one has its writes postponed."""
    groups = _by_urgency(work, groups)
    number = {node: i for i, group in enumerate(groups) for node in group.members}
    postponed = {write: None for write in work.writes if _overlaps_itself(work, groups[number[write]], write)}
    consumers, writers = _edges(work, groups, number, [write for write in work.writes if write not in postponed])
    missing = Counter(i for later in consumers.values() for i in later)
    held = Counter(i for later in writers.values() for i in later)
    ready = [i for i in range(len(groups)) if not missing[i] and not held[i]]
    blocked = {i for i in range(len(groups)) if not missing[i] and held[i]}
    order = []
    while ready or blocked:
        if not ready:
            ready.append(min(blocked))
            blocked.remove(ready[0])
            postponed.update(dict.fromkeys(node for node in groups[ready[0]].members if node in work.writes))
        i = heapq.heappop(ready)
        order.append(groups[i])
        missing.subtract(consumers[i])
        held.subtract(writers[i])
        blocked.update(later for later in consumers[i] if not missing[later])
        for later in consumers[i] | writers[i]:
            if later in blocked and not held[later]:
                blocked.remove(later)
                heapq.heappush(ready, later)
    return Schedule(order, list(postponed))
