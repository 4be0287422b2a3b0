"""Cuts a body into stages, between which its buffers change in place, so that a step need not write the rest of them.

A change is an update, or an inner loop or branch that makes some. It waits for all that reads the version before it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jitgrad.graph import build
from jitgrad.graph.body import copied
from jitgrad.graph.buffers import SMALLEST, earlier, lineage, updated_input
from jitgrad.graph.node import Graph, Node, ancestors
from jitgrad.lower.program import Buffer

_SMALLEST_PLACED = 512  # elements: with fixed windows, a shorter carry is written whole sooner than a kernel starts

Changes = dict[Node, dict[int, tuple[int, Buffer]]]  # for each output that is made in place, the input and the buffer


class Block(NamedTuple):
    """Work that fills buffers. `writes` are those that it may also read."""

    results: dict[Buffer, Node]
    writes: dict[Buffer, Node]
    checks: Sequence[Node]


class Change(NamedTuple):
    """An update or a control node, whose inputs are views of leaves, and where its outputs go."""

    node: Node
    outputs: dict[int, Buffer]


def state(buffer: Buffer) -> Node:
    return Node("variable", (), buffer.shape, buffer.dtype, {"variable": buffer})


def temporary(like: Node) -> Buffer:
    return Buffer(-1, "temporary", like.shape, like.dtype)


def _versions(buffer: Buffer, last: Node) -> list[Node]:
    """The updates and the items that lead to a carry's last value, if they are worth making in place."""
    first, found = lineage(last).origin, []
    if first.attributes.get("variable") is not buffer or 4 * lineage(last).written > last.size:
        return []
    while step := earlier(last):
        found += [last] * (last.op != "reshape")
        last = step[0]
    return found if first.size >= (_SMALLEST_PLACED if all(x.op == "place" for x in found) else SMALLEST) else []


def has_buffers(graph: Graph) -> bool:
    return any(_versions(*write) for write in graph.writes.items())


def _copy(x: Node) -> Node:
    return Node("copy", (x,), x.shape, x.dtype, line=x.line)


def _maker(x: Node) -> Node:
    """The node whose work fills the memory that `x` reads."""
    base = build.viewed(x)
    return base.inputs[0] if base.op == "item" else base


def _is_whole(x: Node) -> bool:
    while x.op == "reshape":
        x = x.inputs[0]
    return not (x.primitive.view or x.primitive.generated)


class _Stages:
    def __init__(self, graph: Graph, buffers: Iterable[Buffer]) -> None:
        self.changes: Changes = defaultdict(dict)
        self.homes: dict[Node, Buffer] = {}  # of each version that a change makes
        for buffer in buffers:
            for x in _versions(buffer, graph.writes[buffer]):
                index = x.attributes["index"] if x.op == "item" else 0
                update = updated_input(x.inputs[0], index) if x.op == "item" else None
                self.changes[_maker(x)][index], self.homes[x] = (update[0] if update else 0, buffer), buffer
        self.replaced = {build.viewed(x.inputs[i]): x for x, each in self.changes.items() for i, _ in each.values()}
        # A root that is an earlier version is copied while that lasts.
        self.graph = graph.map(lambda x: _copy(x) if build.viewed(x) in self.replaced else x)
        self.nodes = ancestors(self.graph.roots)
        self.work = [x for x in self.nodes if x.primitive.several or (x.inputs and x is _maker(x))]
        self.waits = self._waits()

    def _waits(self) -> dict[Node, set[Node]]:
        """What must be done before each piece of work. Checks keep their order, and come before later changes."""
        waits: dict[Node, set[Node]] = {x: set() for x in self.work}
        checks, last = set(self.graph.checks), None
        for x in self.work:
            for y in x.inputs:
                waits[x].add(_maker(y))
                if (change := self.replaced.get(build.viewed(y), x)) is not x:
                    waits[change].add(x)
            if last and (x in checks or x in self.changes or x.primitive.control):
                waits[x].add(last)
            last = x if x in checks else last
        return {x: before.intersection(waits) for x, before in waits.items()}

    def order(self) -> list[list[Node]] | Buffer:
        """Runs of work, each with one change at its end; or a buffer that cannot be changed in place."""
        needed, pending = set(), list(self.changes)
        for x in pending:
            if x not in needed:
                needed.add(x)
                pending += self.waits[x]
        runs, done, pending = [], set[Node](), [x for x in self.work if x in needed]
        while pending:
            run = []
            for x in pending:
                if x not in self.changes and self.waits[x] <= done:
                    run.append(x)
                    done.add(x)
            changes = [x for x in pending if x in self.changes]
            if not (change := next((x for x in changes if self.waits[x] <= done), None)):
                return next(iter(self.changes[changes[0]].values()))[1]
            runs.append([*run, change])
            done.add(change)
            pending = [x for x in pending if x not in done]
        return runs

    def stages(self, runs: list[list[Node]], results: Sequence[Buffer]) -> Iterator[Block | Change]:
        graph, held = self.graph, dict[Node, Node]()  # the leaf for each value that is in memory
        places = {x: i for i, run in enumerate(runs) for x in run[:-1]}
        later = [y for x in self.work for y in x.inputs if places.get(x, -1) != places.get(_maker(y))]
        stored = defaultdict(list)  # the values of each piece of work that another stage reads
        for x in dict.fromkeys(map(build.viewed, [*later, *graph.results, *graph.writes.values()])):
            stored[_maker(x)].append(x)
        wanted = dict(zip(graph.results, results))  # a result that is made early goes straight to its buffer
        early = set[Buffer]()
        for *run, change in runs:
            checks, values = [x for x in graph.checks if x in run], [y for x in run for y in stored[x]]
            operands = self._copied_operands(change)
            filled = {wanted.pop(x, temporary(x)): x for x in [*values, *operands.values()]}
            found = copied([*filled.values(), *checks], dict(held))
            if filled or checks:
                yield Block({buffer: found[x] for buffer, x in filled.items()}, {}, [found[x] for x in checks])
            early.update(filled)
            leaves = [build.reshape(state(buffer), x.shape) for buffer, x in filled.items()]
            held |= zip(values, leaves)
            copies = dict(zip(operands, leaves[len(values) :]))
            inputs = [copies.get(i) or copied([x], dict(held))[x] for i, x in enumerate(change.inputs)]
            outputs = {index: buffer for index, (_, buffer) in self.changes[change].items()}
            for x in stored[change]:
                buffer = outputs.setdefault(x.attributes["index"] if x.op == "item" else 0, temporary(x))
                held[x] = build.reshape(state(buffer), x.shape)
            yield Change(change.with_inputs(tuple(inputs)), outputs)
        checks = [x for x in graph.checks if x not in places and x not in self.changes]
        writes = {buffer: x for buffer, x in graph.writes.items() if self.homes.get(build.viewed(x)) is not buffer}
        found = copied([*graph.results, *writes.values(), *checks], held)
        yield Block(
            {buffer: found[x] for buffer, x in zip(results, graph.results) if buffer not in early},
            {buffer: found[x] for buffer, x in writes.items()},
            [found[x] for x in checks],
        )

    def _copied_operands(self, change: Node) -> dict[int, Node]:
        """Those that look at what it overwrites, and for a control node those that do not lie in memory as they are."""
        bases = {i for i, _ in self.changes[change].values()}
        return {
            i: x
            for i, x in enumerate(change.inputs)
            if i not in bases
            and (self.replaced.get(build.viewed(x)) is change or (change.primitive.control and not _is_whole(x)))
        }


def _with_slices_copied(graph: Graph, buffers: Iterable[Buffer]) -> Graph:
    """A slice of an old version may be used after a change, so it is read by work of its own."""
    old = _Stages(graph, buffers).replaced
    found: dict[Node, Node] = {}
    for x in ancestors(graph.roots):
        found[x] = x.with_inputs(tuple([found[y] for y in x.inputs]))
        if x.op == "slice" and (base := build.viewed(x)) in old and 4 * x.size <= base.size:
            found[x] = _copy(found[x])
    return graph.map(found.__getitem__)


def stages(graph: Graph, results: Sequence[Buffer], allowed: Iterable[Buffer]) -> Iterable[Block | Change]:
    """The graph must be simplified, and its writes be to buffers. Those that are `allowed` may change early."""
    buffers = [buffer for buffer in allowed if _versions(buffer, graph.writes[buffer])]
    graph = _with_slices_copied(graph, buffers) if buffers else graph
    while buffers:
        plan = _Stages(graph, buffers)
        if not isinstance(runs := plan.order(), Buffer):
            return plan.stages(runs, results)
        buffers.remove(runs)
    return [Block(dict(zip(results, graph.results)), graph.writes, graph.checks)]
