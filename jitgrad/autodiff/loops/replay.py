"""A body applied again for its gradient, and the values that the forward pass must keep in place of its buffers."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from jitgrad.autodiff.backward import pullback
from jitgrad.graph import build
from jitgrad.graph.body import Body, Nodes, bodies_of, carry_count, copied, offset_of, substituted
from jitgrad.graph.buffers import SMALLEST, lineage
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.primitive import Risk
from jitgrad.trace import bodies
from jitgrad.trace.array import Array, passes_gradient, require

Found = dict[int, Node | None]  # gradients or tangents, by position


def _feeds(body: Body) -> list[set[int]]:
    """For each result, the parameters that its gradient can reach."""
    found = {x: {i} for i, x in enumerate(body.parameters)}
    inner = {x: _output_feeds(x) for x in body.nodes if x.primitive.control}
    for x in body.nodes:
        inputs = x.inputs
        if x.op == "item" and (node := x.inputs[0]) in inner:
            inputs = tuple(node.inputs[offset_of(node) + i] for i in inner[node][x.attributes["index"]])
        if x not in found:
            found[x] = set[int]().union(*(found[y] for y in inputs)) if passes_gradient(x) else set()
    return [found[y] for y in body.results]


def _output_feeds(node: Node) -> list[set[int]]:
    """The same for each output of a control node, over any number of steps."""
    each = [_feeds(body) for name, body in bodies_of(node).items() if name != "test"]
    feeds, carries = [set[int]().union(*sets) for sets in zip(*each)], carry_count(node)
    for j in range(carries):
        feeds[j].add(j)
    for j in range(carries):  # Warshall's closure
        for found in feeds:
            found |= feeds[j] if j in found else set()
    return feeds


def moving_inputs(loop: Node, wanted: Iterable[int], seeded: Iterable[int]) -> list[int]:
    """The inputs and carries that lie on a path from a wanted input to a seeded output."""
    feeds, moved = _output_feeds(loop), set(wanted)
    moved |= {j for j in range(carry_count(loop)) if feeds[j] & moved}
    return sorted(moved.intersection(i for j in seeded for i in feeds[j]))


def is_transient(x: Node) -> bool:
    """Whether it is a buffer of an enclosing loop whose gradient is being made."""
    return x.size >= SMALLEST and lineage(build.viewed(x)).origin.op == "transient"


def _size(nodes: Iterable[Node]) -> int:
    return sum(x.size for x in nodes)


def _cut(known: Nodes, buffers: Collection[Node], read: Iterable[Node]) -> list[Node]:
    """Small nodes among the `known` from which, with no use of the buffers, those that are `read` follow."""
    cuts = {x: {x} for x in buffers}
    for x in known:
        if x not in cuts and (below := set[Node]().union(*(cuts.get(y, ()) for y in x.inputs))):
            cuts[x] = {x} if not x.primitive.several and x.size < _size(below) else below
    chosen = set[Node]().union(*(cuts.get(x, ()) for x in read))
    kept, missing = [], set[Node]()  # what follows from the others need not be kept
    for x in known:
        lacking = x in buffers or not missing.isdisjoint(x.inputs)
        if lacking and x in chosen:
            kept.append(x)
        elif lacking:
            missing.add(x)
    return kept


class Replay:
    """A fresh copy of a body, whose checks have passed already. `risks` has the inputs that get gradients."""

    def __init__(self, body: Body, inputs: Nodes, risks: Mapping[int, Risk], buffers: Collection[int]) -> None:
        self._risks = risks
        self._inputs = [
            build.marker("transient" if i in buffers else "identity", x) if i in risks or i in buffers else x
            for i, x in enumerate(inputs)
        ]
        self._buffers = [self._inputs[i] for i in buffers]
        copies = substituted(body.nodes, dict(zip(body.parameters, self._inputs, strict=True)))
        self._results, self._originals = [copies[y] for y in body.results], {y: x for x, y in copies.items()}

    def gradients(self, seeds: Mapping[int, Node | None], totals: Mapping[int, Node]) -> Found:
        """From the seeds of some results. Some inputs have `totals`, to which their gradients are added."""
        results = [*(self._inputs[i] for i in totals), *(self._results[j] for j in seeds)]
        sources = [self._inputs[i] for i in self._risks]
        found = pullback(results, [*totals.values(), *seeds.values()], sources, list(self._risks.values()))
        return dict(zip(self._risks, found))

    def residuals(self, trace: bodies.Traced) -> dict[Node, Node]:
        """The nodes to keep so that the trace reads no buffer, each with its counterpart in the original body.

        A buffer is not replaced if all of it is needed, or if its stand-ins would be as large.
        """
        buffers, originals = set(self._buffers), self._originals
        if not buffers:
            return {}
        read = [*trace.results, *trace.scope.checks]
        known: dict[Node, None] = {}  # what needs no gradient
        for x in ancestors(read, lambda x: x.number >= trace.scope.start or x in originals):
            follows = x.op not in ("barrier", "check") and x.inputs and all(y in known for y in x.inputs)
            if x in originals or x.primitive.generated or follows:
                known[x] = None
            else:
                read += x.inputs
        while not buffers.isdisjoint(kept := _cut(list(known), buffers, read)):
            buffers.difference_update(kept)
        if _size(kept) >= _size(buffers):
            return {}
        found = copied(kept, dict(originals))
        return {x: found[x] for x in kept}

    def copy(self, trace: bodies.Traced, found: dict[Node, Node]) -> list[Node]:
        """The results of a trace, in the present scope and with some nodes replaced."""
        found = {x: found.get(x.inputs[0], x.inputs[0]) for x in self._buffers} | found
        copied([*trace.results, *trace.scope.checks], found, trace.scope.start)
        for check in trace.scope.checks:
            require(found[check])
        return [found.get(x, x) for x in trace.results]


def placed(parts: Mapping[int, Node | None], count: int) -> Sequence[Array | None]:
    """What a gradient rule returns."""
    return [Array(part) if part else None for part in map(parts.get, range(count))]
