"""Chooses the order in which each array lies in memory, by moving transposes and reshapes across other work.

Every stored array is C-ordered, and a kernel fuses only what has one shape. So a node whose inputs mostly lie in
another order is computed in that order, and read back through a transpose: what follows a convolution stays
channels-last. Likewise elementwise work takes the shape of the kernel that feeds it, and so can join that kernel.

An elementwise node with one reader decides nothing. It waits, views move past it to its inputs, and it takes whatever
order its reader chooses.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from jitgrad.graph import build
from jitgrad.graph.node import Graph, Node, ancestors, new_node
from jitgrad.graph.sizes import Axes, Shape, Span, Strides
from jitgrad.lower.groups import LARGEST_TREE
from jitgrad.lower.layout import contiguous, is_ordered, squeezed, through_view
from jitgrad.lower.materialise import Read
from jitgrad.lower.rewrite import count_uses

T = TypeVar("T")

_SHORT_WINDOW = 7
_WIDEST_SHUFFLE = 4  # the stride up to which a kernel loads whole vectors
_WORTH_COPYING = 1 << 14  # reads


@dataclass(slots=True)
class _Tree:
    """Elementwise work that waits. Its steps are in postfix order, and None stands for the next leaf."""

    steps: list[Node | None]
    leaves: list[Node]


def _inverse(order: Axes) -> Axes:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _permuted(values: Sequence[T], order: Axes) -> tuple[T, ...]:
    return tuple([values[axis] for axis in order])


# How each attribute changes when the axes of a node and of its inputs are put in another order.
_PERMUTED = {
    "axes": lambda axes, order: tuple(sorted(map(order.index, axes))),
    "window": _permuted,
    "windows": lambda windows, order: tuple(_permuted(window, order) for window in windows),
}


@functools.lru_cache(maxsize=512)
def _memory_order(shape: Shape, strides: Strides) -> Axes | None:
    """The axes, outermost first, of an array that is not broadcast."""
    long = [axis for axis, length in enumerate(shape) if length > 1]
    if not all(strides[axis] for axis in long):
        return None
    # Sliding windows tie with their places, and a short one makes a poor row.
    ranked = dict(zip(long, sorted(long, key=lambda axis: (-abs(strides[axis]), shape[axis] > _SHORT_WINDOW))))
    return tuple(ranked.get(axis, axis) for axis in range(len(shape)))


def _commonest(votes: list[Axes]) -> Axes | None:
    """The order with the most votes, if it beats C order."""
    usual = tuple(range(len(votes[0])))
    if votes.count(usual) == len(votes):
        return None
    best = max(dict.fromkeys([usual, *votes]), key=votes.count)
    return None if best == usual else best


def _feeds(x: Node) -> bool:
    """Whether elementwise work can join the kernel of this node, in its shape."""
    primitive = x.primitive
    return primitive.elementwise or primitive.product or (primitive.indexed and not primitive.update)


class _Reads(dict[Node, Read]):
    """Holds the views. Any other node is read whole."""

    def __missing__(self, x: Node) -> Read:
        return self.setdefault(x, Read(x, contiguous(x.shape)))


class _Arranger:
    def __init__(self) -> None:
        self._reads = _Reads()
        self._indifferent: set[Node] = set()  # computed from no array that has an order of its own
        self._copies: dict[tuple[Read, Shape], Node] = {}

    def view(self, view: Node) -> Node:
        """Notes the strides of a new view. One that takes a copy counts as an array of its own."""
        if view.primitive.view and 0 not in view.shape and view not in self._reads:
            source, layout = self._reads[view.inputs[0]]
            if strided := through_view(layout, view):
                self._reads[view] = Read(source, strided)
        return view

    def transposed(self, x: Node, order: Axes) -> Node:
        if x.op == "transpose":
            x, order = x.inputs[0], _permuted(x.attributes["axes"], order)
        return self.view(build.transpose(x, order))

    def reshaped(self, x: Node, shape: Shape) -> Node:
        is_view = x.op == "reshape" and self._reads[x].source is not x
        return self.view(build.reshape(x.inputs[0] if is_view else x, shape))

    def tree_transposed(self, tree: _Tree, order: Axes) -> _Tree:
        return _Tree(tree.steps, [self.transposed(x, order) for x in tree.leaves])

    def tree_reshaped(self, tree: _Tree, shape: Shape) -> _Tree | None:
        """None if a leaf would need a copy."""
        leaves, reads = [self.reshaped(x, shape) for x in tree.leaves], self._reads
        free = all(reads[new].source is reads[old].source for new, old in zip(leaves, tree.leaves))
        return _Tree(tree.steps, leaves) if free else None

    def _votes(self, leaves: list[Node]) -> list[Axes]:
        """The order in memory of each distinct leaf that has one."""
        votes = {}
        for x in leaves:
            source, layout = read = self._reads[x]
            if source.shape and not source.primitive.generated and source not in self._indifferent:
                votes[read] = _memory_order(x.shape, layout.strides)
        return list(filter(None, votes.values()))

    def _in_feeding_shape(self, tree: _Tree) -> _Tree:
        """The tree in the shape of the kernel that makes the latest of its leaves, if that is free."""
        last, latest = tree.leaves[0], 0
        for leaf in tree.leaves:
            source = self._reads[leaf].source
            if source.inputs and source.number > latest:
                last, latest = leaf, source.number
        source, layout = self._reads[last]
        if source.shape == last.shape or not _feeds(source) or source.size != last.size:
            return tree
        alike = squeezed(source.shape, source.shape) == squeezed(last.shape, last.shape)
        if alike or not is_ordered(layout, last.shape):
            return tree
        return self.tree_reshaped(tree, source.shape) or tree

    def _aligned(self, leaf: Node) -> Node:
        """A transposed array that is read several times over is transposed once, by a copy."""
        source, layout = read = self._reads[leaf]
        if 0 not in layout.strides or not any(layout.strides) or source.primitive.generated:
            return leaf
        strides = [abs(stride) for stride in squeezed(layout.strides, leaf.shape)]
        if not (0 in strides and strides[-1] > (1 if 1 in strides else _WIDEST_SHUFFLE)) or leaf.size < _WORTH_COPYING:
            return leaf
        if (read, leaf.shape) not in self._copies:
            window = [Span(0, length if stride else 1) for length, stride in zip(leaf.shape, layout.strides)]
            once = self.view(build.slice_of(leaf, window))
            copy = Node("copy", (once,), once.shape, once.dtype, line=leaf.line)
            self._copies[read, leaf.shape] = self.view(build.broadcast(copy, leaf.shape))
        return self._copies[read, leaf.shape]

    def _built(self, tree: _Tree) -> Node:
        values: list[Node] = []
        shape = tree.leaves[0].shape
        leaves = iter([*map(self._aligned, tree.leaves)] if len(shape) > 2 else tree.leaves)
        for node in tree.steps:
            if node is None:
                values.append(next(leaves))
            else:
                inputs = tuple(values[-len(node.inputs) :])
                values[-len(inputs) :] = [new_node(node.op, inputs, shape, node.dtype, node.attributes, node.line)]
        return values[0]

    def settled(self, tree: _Tree, free: bool) -> Node:
        """The tree as nodes. Unless it is `free`, it keeps its shape and order."""
        if not tree.leaves[0].shape:
            return self._built(tree)
        votes = self._votes(tree.leaves)
        order = _commonest(votes) if free and votes else None
        turned = self.tree_transposed(tree, order) if order else tree
        node, shape = self._built(self._in_feeding_shape(turned) if free else turned), turned.leaves[0].shape
        if not votes:
            self._indifferent.add(node)
        node = node if node.shape == shape else self.reshaped(node, shape)
        return self.transposed(node, _inverse(order)) if order else node

    def following(self, node: Node, trees: list[_Tree], free: bool) -> Node:
        """A reduction or an update, in the order of its inputs."""
        votes = self._votes([x for tree in trees for x in tree.leaves]) if free else []
        if not (votes and (order := _commonest(votes))):
            return node.with_inputs(tuple(map(self._built, trees)))
        inputs = tuple(self._built(self.tree_transposed(tree, order)) for tree in trees)
        attributes = {k: _PERMUTED[k](x, order) if k in _PERMUTED else x for k, x in node.attributes.items()}
        turned = Node(node.op, inputs, _permuted(node.shape, order), node.dtype, attributes, node.line)
        return self.transposed(turned, _inverse(order))


def arrange(graph: Graph) -> Graph:
    """The roots keep their shape and order."""
    nodes, roots = ancestors(graph.roots), set(graph.roots)
    uses, arranger = count_uses((), nodes), _Arranger()
    waiting: dict[Node, _Tree] = {}
    done: dict[Node, Node] = {}
    for node in nodes:
        primitive, free = node.primitive, node not in roots
        tree: _Tree | None = None
        if not node.inputs:
            done[node] = node
            continue
        if primitive.elementwise:
            tree = _Tree([], [])
            for x in node.inputs:
                if x in done:
                    tree.steps.append(None)
                    tree.leaves.append(done[x])
                else:
                    part = waiting.pop(x)
                    tree.steps += part.steps
                    tree.leaves += part.leaves
            tree.steps.append(node)
        elif node.op == "transpose" and node.inputs[0] in waiting:
            tree = arranger.tree_transposed(waiting[node.inputs[0]], node.attributes["axes"])
        elif node.op == "reshape" and node.inputs[0] in waiting:
            tree = arranger.tree_reshaped(waiting[node.inputs[0]], node.shape)

        if tree and free and uses[node] == 1 and len(tree.steps) < 2 * LARGEST_TREE:
            waiting[node] = tree
        elif tree:
            done[node] = arranger.settled(tree, free)
        elif primitive.reduction or (primitive.update and not primitive.indexed):
            trees = [waiting.get(x) or _Tree([None], [done[x]]) for x in node.inputs]
            done[node] = arranger.following(node, trees, free)
        else:
            free = not (primitive.update or primitive.several or node.op == "reshape")  # these need C order
            inputs = tuple([done.get(x) or arranger.settled(waiting[x], free) for x in node.inputs])
            done[node] = arranger.view(new_node(node.op, inputs, node.shape, node.dtype, node.attributes, node.line))
    return graph.map(done.__getitem__)
