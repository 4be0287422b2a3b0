"""A scan taken apart, so that work can move across the edge of its body, and put together again."""

from collections.abc import Container, Iterable
from typing import cast

from jitgrad.graph import build
from jitgrad.graph.body import Body, copied
from jitgrad.graph.node import Graph, Node, ancestors, building
from jitgrad.graph.primitive import Batched
from jitgrad.graph.sizes import Shape
from jitgrad.lower.simplify import simplify
from jitgrad.trace.scope import setting

MOST_STACKED = 1 << 30  # bytes that each kind of move may add to one loop


def is_batchable(x: Node) -> bool:
    """Whether `Scan.over_steps` can compute a node for all steps at once."""
    primitive = x.primitive
    copies = primitive.moves and not (primitive.update or primitive.indexed or primitive.opaque)
    return primitive.elementwise or primitive.reduction or primitive.product or copies


def nbytes(nodes: Iterable[Node]) -> int:
    """The size of these nodes in all."""
    return sum(x.size * x.dtype.itemsize for x in nodes)


def copied_with(nodes: Iterable[Node], changes: dict[Node, Node]) -> dict[Node, Node]:
    """A copy of each node, in order, or of the new nodes that are to take its place."""
    found: dict[Node, Node] = {}
    for x in nodes:
        if x in changes:
            found[x] = copied([changes[x]], found)[changes[x]]
        elif x not in found:
            found[x] = x.with_inputs(tuple([found[y] for y in x.inputs]))
    return found


def placeholder(shape: Shape, like: Node) -> Node:
    return Node("argument", (), shape, like.dtype)


class Scan:
    """The leaves of the body are carries, slices and fixed values, each with the outer node that it comes from.

    Outer nodes may use placeholders for the scan's own outputs, until it is closed.
    """

    def __init__(self, node: Node) -> None:
        body, carries, slices = (node.attributes[name] for name in ("body", "carries", "slices"))
        self.node, self.length = node, node.attributes["length"]
        self.first = {placeholder(x.shape, x): x for x in node.inputs[:carries]}
        self.sliced: dict[Node, Node] = {}
        self.fixed: dict[Node, Node] = {}
        self._walked: tuple[list[Node], list[Node]] = [], []  # the roots when last asked, and their nodes
        self._outside: dict[Node, Node] = {}
        self._leaves: dict[tuple[Node, bool], Node] = {}
        inputs = [*self.first, *map(self.slice_of, node.inputs[carries : carries + slices])]
        results, self.checks = body.applied([*inputs, *map(self.inside, node.inputs[carries + slices :])])
        self.following = dict(zip(self.first, results))
        # What is wanted of the loop, by the placeholder for it: the last value of a carry, or a value of every step.
        self.finals = {placeholder(x.shape, x): x for x in self.first}
        self.stacks = {placeholder((self.length, *y.shape), y): y for y in results[carries:]}
        self.outputs = dict(enumerate([*self.finals, *self.stacks]))  # the outer node that replaces each item
        self.simplify()
        self.checkpointed = any(x.op == "barrier" for x in self.nodes)

    def _leaf(self, outer: Node, sliced: bool) -> Node:
        if (outer, sliced) not in self._leaves:
            leaf = self._leaves[outer, sliced] = placeholder(outer.shape[1:] if sliced else outer.shape, outer)
            (self.sliced if sliced else self.fixed)[leaf] = outer
            self._outside |= {} if sliced else {leaf: outer}
        return self._leaves[outer, sliced]

    def inside(self, outer: Node) -> Node:
        """The body's node for an outer one. The loop's inputs are dense, so a broadcast moves in with it."""
        if outer.op == "broadcast":
            return build.broadcast(self.inside(outer.inputs[0]), outer.shape)
        return outer if outer.op == "constant" else self._leaf(outer, False)

    def slice_of(self, outer: Node) -> Node:
        """The body's node for one step's row of an outer array."""
        if outer.op != "broadcast":
            return self._leaf(outer, True)
        (x,) = outer.inputs
        if len(x.shape) < len(outer.shape):
            row = self.inside(x)
        else:
            row = self.slice_of(x) if x.shape[0] > 1 else build.reshape(self.inside(x), x.shape[1:])
        return build.broadcast(row, outer.shape[1:])

    @property
    def room(self) -> int:
        """The bytes that a move may add for each step."""
        return 0 if self.checkpointed else MOST_STACKED // self.length

    @property
    def roots(self) -> list[Node]:
        return [*self.checks, *self.following.values(), *self.stacks.values()]

    @property
    def nodes(self) -> list[Node]:
        if (roots := self.roots) != self._walked[0]:
            self._walked = roots, ancestors(roots)
        return self._walked[1]

    def depending_on(self, leaves: Iterable[Node]) -> set[Node]:
        """These nodes and all that follow from them."""
        found = set(leaves)
        for x in self.nodes:
            if not found.isdisjoint(x.inputs):
                found.add(x)
        return found

    def _set_roots(self, checks: list[Node], results: list[Node]) -> None:
        self.checks, self.stacks = checks, dict(zip(self.stacks, results[len(self.following) :]))
        self.following = dict(zip(self.following, results))

    def simplify(self) -> None:
        graph = simplify(Graph([], self.roots[len(self.checks) :], {}, self.checks))
        self._set_roots(graph.checks, graph.results)

    def replace(self, changes: dict[Node, Node]) -> None:
        """Puts new nodes, made of the leaves alone or of nodes that do not change, in place of some of the body's."""
        if not changes:
            return
        found = copied_with(self.nodes, changes)
        self._set_roots([found[x] for x in self.checks], [found[x] for x in self.roots[len(self.checks) :]])

    def prune(self) -> None:
        """Drops the carries and stacks that no output needs."""
        used = set(ancestors(self.outputs.values(), lambda x: x.number > self.node.number))
        self.finals = {key: x for key, x in self.finals.items() if key in used}
        self.stacks = {key: x for key, x in self.stacks.items() if key in used}
        needed, pending = set(), [*self.checks, *self.finals.values(), *self.stacks.values()]
        for x in pending:
            if x not in needed:
                needed.add(x)
                pending += [self.following[x]] if x in self.following else x.inputs
        self.following = {x: y for x, y in self.following.items() if x in needed}

    def resolve(self, changes: dict[Node, Node]) -> None:
        """Puts outer nodes in place of some placeholders."""
        made = set(ancestors(self.outputs.values(), lambda x: x.number > self.node.number))
        found = {y: y for x in made for y in x.inputs if y.number <= self.node.number} | changes
        self.outputs = {i: copied([x], found)[x] if x in made else x for i, x in self.outputs.items()}

    def item(self, x: Node) -> Node:
        """A new item of the original node, with the value of `x` at every step."""
        index = max(self.outputs, default=-1) + 1
        self.outputs[index] = self._stack(x)
        return Node("item", (self.node,), (self.length, *x.shape), x.dtype, {"index": index})

    def _stack(self, x: Node) -> Node:
        key = next((key for key, y in self.stacks.items() if y is x), None) or placeholder((self.length, *x.shape), x)
        self.stacks[key] = x
        return key

    def accumulated(self, x: Node) -> Node:
        """The sum of `x` over the steps, kept in a new carry."""
        total, final = placeholder(x.shape, x), placeholder(x.shape, x)
        self.first[total], self.finals[final] = build.constant(0, x.dtype, x.shape), total
        self.following[total] = build.elementwise("add", total, x)
        return final

    def outside(self, x: Node) -> Node:
        """The outer node for one that follows from fixed values alone."""
        return copied([x], self._outside)[x]

    def over_steps(self, root: Node, varying: Container[Node], moved: Container[Node] = ()) -> Node:
        """An outer node with the value of `root` at every step. What is `moved` is computed out there."""

        def is_free(x: Node) -> bool:
            """A slice of a value that would have to be stacked is smaller than that value."""
            return build.viewed(x) in self.sliced if x.op == "slice" else x.primitive.view and x.op != "slide"

        found: dict[Node, Node] = {}

        def value(x: Node) -> Node:
            if x not in varying:
                return build.broadcast(self.outside(x), (self.length, *x.shape))
            return found.get(x) or self.sliced.get(x) or self._stack(x)

        for x in ancestors([root], lambda x: x in varying and (x in moved or is_free(x))):
            inputs = [Batched(value(y)) if y in varying else Batched(self.outside(y), False) for y in x.inputs]
            with setting(building, line=x.line):
                found[x] = cast(Node, x.primitive.batch(x, self.length, inputs))
        return value(root)

    def closed(self) -> tuple[Node, dict[int, Node]]:
        """The new node, and what replaces each item of the original."""
        self.prune()
        used = set(self.nodes)
        sliced, fixed = ([x for x in leaves if x in used] for leaves in (self.sliced, self.fixed))
        stacked = list(dict.fromkeys(self.stacks.values()))
        leaves, outer = [*self.following, *sliced, *fixed], self.first | self.sliced | self.fixed
        body = Body(leaves, [*self.following.values(), *stacked], self.checks)
        counts = len(self.following), len(sliced), self.length
        with setting(building, line=self.node.line):
            node = body.scanned([outer[x] for x in leaves], *counts, self.node.attributes["reverse"])
        items = build.items(node)
        last, stacks = dict(zip(self.following, items)), dict(zip(stacked, items[len(self.following) :]))
        self.resolve({key: last[x] for key, x in self.finals.items()} | {k: stacks[x] for k, x in self.stacks.items()})
        return node, self.outputs
