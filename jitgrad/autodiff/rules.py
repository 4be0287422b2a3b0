"""The gradient rules of primitives.

A rule is `rule(dy, y, *inputs, **options)` and returns one gradient an input, or None where there is none. Rules are
written in differentiable operations, so higher orders need nothing more. An op without a rule is piecewise constant.

For a node with several values the rule is `rule(dys, ys, *inputs, wanted, **options)`: `dys` has None for a value
that has no gradient, and `wanted` tells which inputs need one.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.build import Window
from jitgrad.graph.elementwise import ELEMENTWISE
from jitgrad.graph.node import Node, Shape
from jitgrad.trace.array import Array

Rule = Callable[..., tuple[Any, ...]]

RULES: dict[str, Rule] = {name: row.derivative for name, row in ELEMENTWISE.items() if row.derivative}
ELEMENTWISE_RULES = set(RULES)  # these pass on the mask of a `where`


def gradient_of(*names: str, elementwise: bool = False) -> Callable[[Rule], Rule]:
    """Registers the rule of primitives or named calls."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        ELEMENTWISE_RULES.update(names if elementwise else ())
        return rule

    return register


RULES["identity"] = lambda dy, y, x: (dy,)
RULES["barrier"] = lambda dy, y, x, token: (dy,)
RULES["reshape"] = lambda dy, y, x, shape: (dy.reshape(x.shape),)
RULES["sum"] = lambda dy, y, x, axes: (np.broadcast_to(dy, x.shape),)


@gradient_of("broadcast")
def _broadcast(dy: Any, y: Any, x: Any, shape: Shape) -> tuple[Any]:
    """The one place where broadcasting is undone."""
    padded = (1,) * (y.ndim - x.ndim) + x.shape
    axes = tuple(i for i in range(y.ndim) if padded[i] != shape[i])
    product = dy.node
    if product.op == "matmul" and axes == tuple(range(y.ndim - 2)):
        # Weights shared by a batch: the sum over the batch joins the product's inner axis.
        a, b = (Array(node) for node in product.inputs)
        inner = math.prod(b.shape[:-1])
        return ((a.mT.reshape(inner, a.shape[-2]).T @ b.reshape(inner, b.shape[-1])).reshape(x.shape),)
    return (dy.sum(axes).reshape(x.shape),)


@gradient_of("transpose")
def _transpose(dy: Any, y: Any, x: Any, axes: Shape) -> tuple[Any]:
    if dy.node.op == "matmul" and axes == (*range(y.ndim - 2), y.ndim - 1, y.ndim - 2):
        # For `x @ W.T`: a product in the weights' own layout can have their update fused into it.
        a, b = (Array(node) for node in dy.node.inputs)
        return (Array(build.matmul(b.mT.node, a.mT.node)),)
    return (Array(build.transpose(dy.node, tuple(map(axes.index, range(y.ndim))))),)


@gradient_of("slice")
def _slice(dy: Any, y: Any, x: Any, window: Window) -> tuple[Any]:
    return (Array(build.place(build.zeros(x), dy.node, window)),)


@gradient_of("slide")
def _slide(dy: Any, y: Any, x: Any, axis: int, count: int, size: int, stride: int, dilation: int) -> tuple[Any]:
    """Adds up either the windows or the places in them, whichever are fewer."""
    if count < size:
        dy, count, size, stride, dilation = dy.swapaxes(axis, axis + 1), size, count, dilation, stride
    total = build.zeros(x)
    for j in range(size):
        window = build.along(x.shape, axis, range(j * dilation, j * dilation + count * stride, stride))
        total = build.place(total, dy[(slice(None),) * (axis + 1) + (j,)].node, window, add=True)
    return (Array(total),)


def _survivors(cleared: Node) -> Node:
    """False in each window that a run of overwrites has cleared of its gradient."""
    mask = build.constant(True, build.BOOL, cleared.shape)
    while cleared.op == "place" and not cleared.attributes["add"] and build.is_constant(cleared.inputs[1], 0):
        mask = build.place(
            mask, build.constant(False, build.BOOL, cleared.inputs[1].shape), cleared.attributes["window"]
        )
        cleared = cleared.inputs[0]
    return mask


@gradient_of("place")
def _place(dy: Any, y: Any, base: Any, piece: Any, window: Window, add: bool) -> tuple[Any, Any]:
    """What was overwritten contributes nothing, so the op that made it gets a mask, as from `where`."""
    part = Array(build.slice_of(dy.node, window))
    if add:
        return dy, part
    cleared = Array(build.place(dy.node, build.constant(0, dy.dtype, piece.shape), window))
    return np.where(Array(_survivors(cleared.node)), cleared, 0) if base.node.op in ELEMENTWISE else cleared, part


@gradient_of("concatenate")
def _concatenate(dy: Any, y: Any, *pieces: Any, axis: int) -> tuple[Any, ...]:
    edges = itertools.accumulate((x.shape[axis] for x in pieces), initial=0)
    windows = (build.along(y.shape, axis, range(*span)) for span in itertools.pairwise(edges))
    return tuple(Array(build.slice_of(dy.node, window)) for window in windows)


@gradient_of("gather")
def _gather(dy: Any, y: Any, x: Any, index: Any, axis: int) -> tuple[Any, None]:
    return Array(build.scatter(build.zeros(x), index.node, dy.node, axis)), None


@gradient_of("scatter")
def _scatter(dy: Any, y: Any, base: Any, index: Any, values: Any, axis: int) -> tuple[Any, None, Any]:
    return dy, None, Array(build.gather(dy.node, index.node, axis))


@gradient_of("matmul")
def _matmul(dy: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    return Array(build.matmul(dy.node, b.mT.node)), Array(build.matmul(a.mT.node, dy.node))


@gradient_of("max", "min")
def _extreme(dy: Any, y: Any, x: Any, axes: Shape) -> tuple[Any]:
    """Ties share equally."""
    chosen = (x == y) | (x != x)
    return (np.where(chosen, dy / chosen.sum(axes, x.dtype, keepdims=True), 0),)


@gradient_of("prod")
def _prod(dy: Any, y: Any, x: Any, axes: Shape) -> tuple[Any]:
    """Multiplies pairs up a tree and the other halves back down, so that nothing is divided by a zero."""
    if not x.size:
        return (x,)
    front = range(len(axes))
    moved = np.moveaxis(x, axes, front)
    level = moved.reshape(-1, *moved.shape[len(axes) :])
    levels = []
    while len(level) > 1:
        even = np.concatenate([level, np.ones_like(level[:1])]) if len(level) % 2 else level
        levels.append((len(level), even[: len(even) // 2], even[len(even) // 2 :]))
        level = levels[-1][1] * levels[-1][2]
    others = np.moveaxis(dy, axes, front).reshape(level.shape)
    for length, low, high in reversed(levels):
        others = np.concatenate([others * high, others * low])[:length]
    return (np.moveaxis(others.reshape(moved.shape), front, axes),)
