"""Orders the kernels, and decides which writes to Variables happen in place.

A Variable is overwritten only after its last read and after every check. A kernel that cannot wait that long, or
that itself reads the Variable at other positions, writes to a temporary, which is copied at the very end.
"""

import heapq
import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

from jitgrad.graph.node import Node
from jitgrad.lower.groups import SCALAR, Group, in_space, is_addressed
from jitgrad.lower.layout import contiguous
from jitgrad.lower.materialise import Work

Successors = dict[int, set[int]]  # for each group, by number, those that wait for it


class Schedule(NamedTuple):
    """The groups in the order that they run."""

    groups: list[Group]
    postponed: list[Node]  # writes that go through a temporary


def _overlaps_itself(work: Work, group: Group, write: Node, readers: list[tuple[Node, int]]) -> bool:
    """`readers` are the members of the group that read the Variable, each with the position of that input."""
    place = 0, in_space(group.space, write, contiguous(write.shape).strides)
    for node, position in readers:
        offset, strides = work.reads[node][position].layout
        if is_addressed(node, position) or (offset, in_space(group.space, node, strides)) != place:
            return True
    return False


def _is_heavy(node: Node) -> bool:
    return node.primitive.product or node.primitive.reduction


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
        if group.space == SCALAR or group in hurried:  # such as a step size, which the updates wait for
            return -1
        heavy = list(filter(_is_heavy, group.members))
        return min(map(place.__getitem__, heavy)) if heavy else max(map(place.__getitem__, group.members))

    return sorted(groups, key=urgency)


def _readers(work: Work) -> dict[object, list[tuple[Node, int]]]:
    """The nodes that read each Variable, each with the position of that input."""
    readers = defaultdict(list)
    for node, reads in work.reads.items():
        for position, (source, _) in enumerate(reads):
            if source.op == "variable":
                readers[source.attributes["variable"]].append((node, position))
    return readers


def _dependencies(work: Work, number: dict[Node, int]) -> Successors:
    """The groups that cannot run before each group."""
    consumers: Successors = defaultdict(set)
    for node, reads in work.reads.items():
        own = number[node]
        for source, _ in reads:
            if (earlier := number.get(source, own)) != own:
                consumers[earlier].add(own)
    checks = [number[node] for node in work.checks]
    for earlier, later in itertools.pairwise(checks):  # of two failures, eager code raises the first
        consumers[earlier].add(later)
    return consumers


def _hazards(work: Work, groups: list[Group], number: dict[Node, int]) -> tuple[Successors, dict[Node, None]]:
    """The groups that cannot overwrite a Variable before each group, and the writes that can never be in place."""
    # An interrupt may end a loop, so loops also come before any write.
    first = {i for i, group in enumerate(groups) if group.members[0].primitive.control}
    first.update(number[node] for node in work.checks[-1:])
    writers: Successors = defaultdict(set)
    readers, postponed = _readers(work), dict[Node, None]()
    for write, variable in work.writes.items():
        own = number[write]
        if _overlaps_itself(work, groups[own], write, [x for x in readers[variable] if number[x[0]] == own]):
            postponed[write] = None
            continue
        for i in first.union([number[node] for node, _ in readers[variable]]) - {own}:
            writers[i].add(own)
    return writers, postponed


def _prepares(work: Work, group: Group) -> bool:
    """Whether it only fills an array, or lays Variables out anew. That waits until it is needed, to spare memory."""
    first = group.members[0]
    if group.space == SCALAR or first.primitive.control or first.op in ("host", "check"):
        return False
    if any(x in work.writes or _is_heavy(x) for x in group.members):
        return False
    sources = {source for node in group.members for source, _ in work.reads[node]}.difference(group.members)
    return all(x.op in ("variable", "constant") for x in sources)


def schedule(work: Work, groups: list[Group]) -> Schedule:
    """Takes the most urgent group that is ready. If all are held by their writes, one has its writes postponed."""
    groups = _by_urgency(work, groups)
    number = {node: i for i, group in enumerate(groups) for node in group.members}
    consumers, (writers, postponed) = _dependencies(work, number), _hazards(work, groups, number)
    deferred = {i for i, group in enumerate(groups) if consumers[i] and _prepares(work, group)}
    needed: dict[int, list[int]] = defaultdict(list)
    for i in sorted(deferred):
        for later in consumers.pop(i) | writers.pop(i, set()):
            needed[later].append(i)
    missing = Counter(i for later in consumers.values() for i in later)
    held = Counter(i for later in writers.values() for i in later)
    ready = [i for i in range(len(groups)) if not missing[i] and not held[i] and i not in deferred]
    blocked = {i for i in range(len(groups)) if not missing[i] and held[i]}
    order = []
    while ready or blocked:
        if not ready:
            ready.append(min(blocked))
            blocked.remove(ready[0])
            postponed.update(dict.fromkeys(node for node in groups[ready[0]].members if node in work.writes))
        i = heapq.heappop(ready)
        order += [groups[j] for j in (*filter(deferred.__contains__, needed[i]), i)]
        deferred.difference_update(needed[i])
        for later in writers[i]:
            held[later] -= 1
        for later in consumers[i]:
            missing[later] -= 1
            if not missing[later]:
                blocked.add(later)
        for later in consumers[i] | writers[i]:
            if later in blocked and not held[later]:
                blocked.remove(later)
                heapq.heappush(ready, later)
    return Schedule(order, list(postponed))
