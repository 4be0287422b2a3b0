"""Computes again, in each kernel that reads it, a large array that is quickly made from small ones.

A difference between every point and every mean is far larger than the points and the means. Storing it for the
backward pass costs more than subtracting again.
"""

from collections import Counter

from jitgrad.graph.node import Node
from jitgrad.lower.fuse import Group, repeats
from jitgrad.lower.layout import squeezed
from jitgrad.lower.materialise import Read, Work

MOST_STEPS = 4

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_CHEAP = frozenset({"add", "subtract", "multiply", "negative", "absolute", "where", *_COMPARISONS})


def _cheap_nodes(work: Work) -> dict[Node, int]:
    """The nodes that a few steps make from broadcast arrays alone, and the number of steps."""
    steps: dict[Node, int] = {}
    for node, reads in work.reads.items():
        if node.op in _CHEAP and node not in work.results:
            large = [(i, read) for i, read in enumerate(reads) if 0 not in squeezed(read.layout.strides, node.shape)]
            if all(read.source in steps and repeats(node, i, read) == () for i, read in large):
                count = 1 + sum(steps[source] for source in {read.source for _, read in large})
                if count <= MOST_STEPS:
                    steps[node] = count
    return steps


def recompute(work: Work, groups: list[Group]) -> list[Group]:
    """Changes the work and the groups, and returns those that still have members."""
    cheap = _cheap_nodes(work)
    if not cheap:
        return groups
    group_of = {node: group for group in groups for node in group.members}
    copies: dict[tuple[Group, Node], Node] = {}
    before, work.reads = work.reads, {}

    def local(group: Group, node: Node, position: int, read: Read) -> Read:
        source = read.source
        if source not in cheap or group_of[source] is group or repeats(node, position, read) != ():
            return read
        if (group, source) not in copies:
            copy = copies[group, source] = source.with_inputs(source.inputs)
            work.reads[copy] = [local(group, source, *each) for each in enumerate(before[source])]
            group.members.append(copy)
        return read._replace(source=copies[group, source])

    for node, reads in before.items():
        work.reads[node] = [local(group_of[node], node, *each) for each in enumerate(reads)]

    uses = Counter(read.source for reads in work.reads.values() for read in reads)
    for node in reversed(cheap):
        if not uses[node]:
            uses.subtract(read.source for read in work.reads.pop(node))
            group_of[node].members.remove(node)
    return [group for group in groups if group.members]
