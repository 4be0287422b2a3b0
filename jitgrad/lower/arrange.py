"""Chooses the order in which each array lies in memory, by moving transposes and reshapes across other work.

Every stored array is C-ordered, and a kernel fuses only what has one shape. So a node whose inputs mostly lie in
another order is computed in that order, and read back through a transpose: what follows a convolution stays
channels-last. Likewise elementwise work takes the shape of the kernel that feeds it, and so can join that kernel.

An elementwise node with one reader decides nothing. It waits, views move past it to its inputs, and it takes whatever
order its reader chooses.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jitgrad.graph import build
from jitgrad.graph.elementwise import ELEMENTWISE, REDUCTIONS
from jitgrad.graph.node import Graph, Node, Shape, ancestors
from jitgrad.lower.groups import LARGEST_TREE
from jitgrad.lower.layout import contiguous, is_ordered, squeezed, through_view
from jitgrad.lower.materialise import GENERATED, Read

_FEEDING = frozenset({*ELEMENTWISE, "matmul", "gather"})  # kernels that elementwise work can join in their own shape
_FOLLOWING = frozenset({*REDUCTIONS, "place", "join"})  # these work as well with their axes in any order
_ORDERED = frozenset({"scatter", "put"})  # these need C order
_SHORT_WINDOW = 7
_WORTH_COPYING = 1 << 14  # reads


class _Tree(NamedTuple):
    """Elementwise work that waits. Its steps are in postfix order, and None stands for the next leaf."""

    steps: list[Node | None]
    leaves: list[Node]

    def built(self) -> Node:
        values: list[Node] = []
        leaves = iter(self.leaves)
        for node in self.steps:
            if node is None:
                values.append(next(leaves))
            else:
                inputs = tuple(values[-len(node.inputs) :])
                values[-len(inputs) :] = [Node(node.op, inputs, inputs[0].shape, node.dtype, line=node.line)]
        return values[0]


def _inverse(order: Shape) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _permuted(values: Sequence[Any], order: Shape) -> tuple[Any, ...]:
    return tuple(values[axis] for axis in order)


_ATTRIBUTES: dict[str, Callable[[Any, Shape], Any]] = {
    "axes": lambda axes, order: tuple(sorted(map(order.index, axes))),
    "window": _permuted,
    "windows": lambda windows, order: tuple(_permuted(window, order) for window in windows),
}


class _Arranger:
    def __init__(self) -> None:
        self._views: dict[Node, Read] = {}
        self._indifferent: set[Node] = set()  # computed from no array that has an order of its own

    def read(self, x: Node) -> Read:
        return self._views.get(x) or Read(x, contiguous(x.shape))

    def view(self, view: Node) -> Node:
        """Notes the strides of a new view. One that takes a copy counts as an array of its own."""
        if view.primitive.view and view.size and view not in self._views:
            source, layout = self.read(view.inputs[0])
            if strided := through_view(layout, view):
                self._views[view] = Read(source, strided)
        return view

    def transposed(self, x: Node, order: Shape) -> Node:
        if x.op == "transpose":
            x, order = x.inputs[0], _permuted(x.attributes["axes"], order)
        return self.view(build.transpose(x, order))

    def reshaped(self, x: Node, shape: Shape) -> Node:
        return self.view(build.reshape(x.inputs[0] if x.op == "reshape" and x in self._views else x, shape))

    def tree_transposed(self, tree: _Tree, order: Shape) -> _Tree:
        return _Tree(tree.steps, [self.transposed(x, order) for x in tree.leaves])

    def tree_reshaped(self, tree: _Tree, shape: Shape) -> _Tree | None:
        """None if a leaf would need a copy."""
        leaves = [self.reshaped(x, shape) for x in tree.leaves]
        free = all(self.read(new).source is self.read(old).source for new, old in zip(leaves, tree.leaves))
        return _Tree(tree.steps, leaves) if free else None

    def _votes(self, leaves: list[Node]) -> Counter[Shape]:
        """The order of axes in memory, outermost first, of each distinct leaf that is not broadcast."""
        votes: Counter[Shape] = Counter()
        for (source, layout), shape in {self.read(x): x.shape for x in leaves}.items():
            long = [axis for axis, length in enumerate(shape) if length > 1]
            if source.op not in GENERATED and source not in self._indifferent and all(layout.strides[i] for i in long):
                # Sliding windows tie with their places, and a short one makes a poor row.
                keys = {axis: (-abs(layout.strides[axis]), shape[axis] > _SHORT_WINDOW) for axis in long}
                moved = dict(zip(long, sorted(long, key=keys.__getitem__)))
                votes[tuple(moved.get(axis, axis) for axis in range(len(shape)))] += 1
        return votes

    def _order(self, leaves: list[Node]) -> Shape | None:
        """The commonest order, if it beats C order."""
        votes, usual = self._votes(leaves), tuple(range(len(leaves[0].shape)))
        best = max([usual, *votes], key=votes.__getitem__)
        return None if best == usual else best

    def _in_feeding_shape(self, tree: _Tree) -> _Tree:
        """The tree in the shape of the kernel that makes the latest of its leaves, if that is free."""

        def made_at(leaf: Node) -> int:
            source = self.read(leaf).source
            return source.number if source.inputs else 0

        last = max(tree.leaves, key=made_at)
        source, layout = self.read(last)
        if source.op not in _FEEDING or source.size != last.size or not is_ordered(layout, last.shape):
            return tree
        if squeezed(source.shape, source.shape) == squeezed(last.shape, last.shape):
            return tree
        return self.tree_reshaped(tree, source.shape) or tree

    def _aligned(self, leaf: Node) -> Node:
        """A transposed array that is read several times over is transposed once, by a copy."""
        source, layout = self.read(leaf)
        strides = [abs(stride) for stride in squeezed(layout.strides, leaf.shape)]
        repeated_and_transposed = 0 in strides and 1 in strides and strides[-1] > 1
        if not repeated_and_transposed or source.op in GENERATED or leaf.size < _WORTH_COPYING:
            return leaf
        window = tuple(range(length if stride else 1) for length, stride in zip(leaf.shape, layout.strides))
        once = self.view(build.slice_of(leaf, window))
        return self.view(build.broadcast(Node("copy", (once,), once.shape, once.dtype, line=leaf.line), leaf.shape))

    def _built(self, tree: _Tree) -> Node:
        return _Tree(tree.steps, list(map(self._aligned, tree.leaves))).built()

    def settled(self, tree: _Tree, free: bool) -> Node:
        """The tree as nodes. Unless it is `free`, it keeps its shape and order."""
        shape = tree.leaves[0].shape
        if len(tree.steps) == 1 or not shape:
            return tree.built()
        order = self._order(tree.leaves) if free else None
        turned = self.tree_transposed(tree, order) if order else tree
        node = self._built(self._in_feeding_shape(turned) if free else turned)
        if not self._votes(tree.leaves):
            self._indifferent.add(node)
        node = self.reshaped(node, turned.leaves[0].shape)
        return self.transposed(node, _inverse(order)) if order else node

    def following(self, node: Node, trees: list[_Tree], free: bool) -> Node:
        """A reduction or an update, in the order of its inputs."""
        order = self._order([x for tree in trees for x in tree.leaves]) if free else None
        if not order:
            return node.with_inputs(tuple(map(self._built, trees)))
        inputs = tuple(self._built(self.tree_transposed(tree, order)) for tree in trees)
        attributes = {k: _ATTRIBUTES[k](x, order) if k in _ATTRIBUTES else x for k, x in node.attributes.items()}
        turned = Node(node.op, inputs, _permuted(node.shape, order), node.dtype, attributes, node.line)
        return self.transposed(turned, _inverse(order))


def arrange(graph: Graph) -> Graph:
    """The roots keep their shape and order."""
    nodes, roots = ancestors(graph.roots), set(graph.roots)
    uses = Counter(x for node in nodes for x in node.inputs)
    arranger = _Arranger()
    waiting: dict[Node, _Tree] = {}
    done: dict[Node, Node] = {}
    for node in nodes:
        trees = [waiting.pop(x) if x in waiting else _Tree([None], [done[x]]) for x in node.inputs]
        free = node not in roots
        tree: _Tree | None = None
        if node.op in ELEMENTWISE:
            tree = _Tree([*(step for x in trees for step in x.steps), node], [leaf for x in trees for leaf in x.leaves])
        elif node.op == "transpose" and len(trees[0].steps) > 1:
            tree = arranger.tree_transposed(trees[0], node.attributes["axes"])
        elif node.op == "reshape" and len(trees[0].steps) > 1:
            tree = arranger.tree_reshaped(trees[0], node.shape)

        if tree and free and uses[node] == 1 and len(tree.steps) < 2 * LARGEST_TREE:
            waiting[node] = tree
        elif tree:
            done[node] = arranger.settled(tree, free)
        elif node.op in _FOLLOWING:
            done[node] = arranger.following(node, trees, free)
        else:
            free = node.op not in _ORDERED and not node.primitive.several and node.op != "reshape"
            done[node] = arranger.view(node.with_inputs(tuple(arranger.settled(x, free) for x in trees)))
    return graph.map(done.__getitem__)
