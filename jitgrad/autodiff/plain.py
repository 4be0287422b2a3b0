"""The backward pass on plain arrays, for an eager gradient that nothing will differentiate again.

On small arrays, making a node costs more than computing it, and on large ones a node holds on to memory. So a rule
that is plain NumPy code is given values in place of traced arrays. Masked gradients keep to nodes, and so does a large
op with an operand that needs no gradient, since nodes compute only what is needed.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jitgrad.autodiff.masks import gate_of, picks_from_risky
from jitgrad.autodiff.rules import RULES
from jitgrad.graph.evaluate import PRIMITIVES, slices
from jitgrad.graph.node import Node

_LARGEST = 4096  # elements; beyond it, the gradient of an operand that needs none costs more than nodes do

# These rules make no `where`, whose mask a plain array could not carry.
_OF_SHAPES = {"identity", "add", "subtract", "negative", "reshape"}
_OF_VALUES = {"multiply", "divide", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos"}


def _slice(dy: Any, node: Node, moved: set[Node]) -> tuple[Any]:
    whole = np.zeros(node.inputs[0].shape, node.dtype)
    whole[slices(node.attributes["window"])] = dy
    return (whole,)


def _broadcast(dy: Any, node: Node, moved: set[Node]) -> tuple[Any]:
    shape = node.inputs[0].shape
    padded = (1,) * (len(node.shape) - len(shape)) + shape
    axes = tuple([i for i, length in enumerate(padded) if length == 1])
    return (PRIMITIVES["sum"](dy, axes).astype(node.dtype, copy=False).reshape(shape),)


def _matmul(dy: Any, node: Node, moved: set[Node]) -> tuple[Any, Any]:
    (a, b), product = node.inputs, PRIMITIVES["matmul"]
    return product(dy, b.value.T) if a in moved else None, product(a.value.T, dy) if b in moved else None


# The transposes of the linear primitives, whose rules build nodes directly.
_LINEAR: dict[str, Callable[[Any, Node, set[Node]], tuple[Any, ...]]] = {
    "slice": _slice,
    "broadcast": _broadcast,
    "matmul": _matmul,
    "sum": lambda dy, node, moved: (PRIMITIVES["broadcast"](dy, node.inputs[0].shape),),
}
_OPS = {*_OF_SHAPES, *_OF_VALUES, *_LINEAR}


def suits(node: Node, moved: set[Node]) -> bool:
    op = node.op
    if op == "matmul":
        return len(node.shape) == 2
    if (
        op not in _OPS
        or (op == "slice" and picks_from_risky(node, moved))
        or (op == "multiply" and gate_of(node, moved))
    ):
        return False
    # The rule of a broadcast can fold its sum into a batched product, if that is still a node.
    wasteful = len(node.shape) > 2 if op == "broadcast" else op != "add" and not moved.issuperset(node.inputs)
    return not wasteful or math.prod(node.shape) <= _LARGEST


def needed(steps: Iterable[Node], moved: set[Node]) -> Iterator[Node]:
    """The nodes whose values `parts` reads."""
    for node in steps:
        if node.op in _OF_VALUES:
            yield node
        elif node.op == "matmul":
            yield from (x for x, other in zip(node.inputs, node.inputs[::-1]) if other in moved)


def parts(dy: Any, node: Node, moved: set[Node]) -> tuple[Any, ...]:
    """The gradient of each input."""
    op = node.op
    if op in _OF_VALUES:
        return RULES[op](dy, node.value, *[x.value for x in node.inputs])
    return RULES[op](dy, node, *node.inputs, **node.attributes) if op in _OF_SHAPES else _LINEAR[op](dy, node, moved)
