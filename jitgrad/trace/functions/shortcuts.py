"""Short ways through the commonest NumPy calls, since eager code pays for tracing every time that it runs.

Each makes the nodes that the general form would, for floating-point operands of one dtype, and declines the rest.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.evaluate import evaluate
from jitgrad.graph.node import Node, Shape
from jitgrad.trace.array import Array, as_array
from jitgrad.trace.formulas import REWRITES, stabilised
from jitgrad.trace.functions import indexing, products, reductions, ufuncs  # noqa: F401
from jitgrad.trace.operand import FUNCTIONS
from jitgrad.trace.scope import active, current

_NUMBERS = (float, int)
_LARGEST_EXACT = 2**24  # numbers up to this convert to either width with no overflow


def _before(original: Callable[..., Any], count: int, shortcut: Callable[..., Array | None]) -> None:
    general = FUNCTIONS[original]

    @functools.wraps(general)
    def call(*args: Any, **options: Any) -> Any:
        if not options and len(args) == count and current().eager and (result := shortcut(*args)) is not None:
            return result
        return general(*args, **options)

    FUNCTIONS[original] = call


def _node(x: Any) -> Node | None:
    """The node of a floating-point traced array of this scope."""
    return x.node if type(x) is Array and x.scope is active.scope and x.node.dtype.kind == "f" else None


@functools.lru_cache(maxsize=1024)
def _literal(number: float, dtype: np.dtype, shape: Shape) -> Node:
    node = Array(build.constant(number, dtype, shape)).node
    evaluate(node)
    return node


def _unary(op: str, a: Any) -> Array | None:
    x = _node(a)
    if x is None:
        return None
    result = Array(Node(op, (x,), x.shape, x.dtype))
    return stabilised(result) if op in REWRITES else result


def _partner(b: Any, x: Node) -> Node | None:
    """The other operand, if it leaves the dtype and shape of `x` as they are."""
    if type(b) in _NUMBERS:  # zero is left out, as the cache could not tell its signs apart
        return _literal(b, x.dtype, x.shape) if b and abs(b) <= _LARGEST_EXACT else None
    if type(b) is np.ndarray and b.dtype == x.dtype and b.shape == x.shape:
        return as_array(b).node
    y = _node(b)
    if y is None or y.dtype != x.dtype:
        return None
    return y if y.shape == x.shape else build.broadcast(y, x.shape) if _ends_with(x.shape, y.shape) else None


def _ends_with(shape: Shape, end: Shape) -> bool:
    return len(end) < len(shape) and shape[len(shape) - len(end) :] == end


def _binary(op: str, a: Any, b: Any) -> Array | None:
    if (x := _node(a)) is not None:
        y = _partner(b, x)
    elif (y := _node(b)) is not None:
        x = _partner(a, y)
    if x is None or y is None:
        return None
    result = Array(Node(op, (x, y), x.shape, x.dtype))
    return stabilised(result) if op in REWRITES else result


def _square(a: Any, exponent: Any) -> Array | None:
    return _binary("multiply", a, a) if type(exponent) in _NUMBERS and exponent == 2 else None


def _matmul(a: Any, b: Any) -> Array | None:
    left, right = (a if type(a) is np.ndarray else _node(a)), (b if type(b) is np.ndarray else _node(b))
    if left is None or right is None or left.dtype != right.dtype:
        return None
    if len(left.shape) != 2 or len(right.shape) not in (1, 2) or left.shape[1] != right.shape[0]:
        return None
    x, y = as_array(a).node, as_array(b).node
    if "copy" in (x.op, y.op):  # the general form warns of a cast
        return None
    if len(y.shape) == 2:
        return Array(build.matmul(x, y))
    return Array(build.reshape(build.matmul(x, build.reshape(y, (*y.shape, 1))), x.shape[:1]))


def _sum(a: Any) -> Array | None:
    x = _node(a)
    return None if x is None else Array(build.reshape(build.reduce("sum", x, tuple(range(len(x.shape)))), ()))


def _mean(a: Any) -> Array | None:
    total = _sum(a)
    return None if total is None else _binary("divide", total, a.size)


def _rows(a: Any, key: Any) -> Array | None:
    """An element of a vector, or a slice of an array that cannot change, and so needs no record of its views."""
    x = _node(a)
    if x is None or not x.shape:
        return None
    if type(key) is int and len(x.shape) == 1 and -x.shape[0] <= key < x.shape[0]:
        place = key % x.shape[0]
        return Array(build.reshape(build.slice_of(x, (range(place, place + 1),)), ()))
    if type(key) is slice and a.shared and key.step is None and {type(key.start), type(key.stop)} <= {int, type(None)}:
        return Array(build.slice_of(x, (range(x.shape[0])[key], *map(range, x.shape[1:]))), shared=True)
    return None


for _op in ("negative", "sqrt", "exp", "log1p", "tanh", "sin", "cos"):
    _before(getattr(np, _op), 1, functools.partial(_unary, _op))
for _op in ("add", "subtract", "multiply", "divide"):
    _before(getattr(np, _op), 2, functools.partial(_binary, _op))
_before(np.power, 2, _square)
_before(np.square, 1, lambda a: _binary("multiply", a, a))
_before(np.matmul, 2, _matmul)
_before(np.sum, 1, _sum)
_before(np.mean, 1, _mean)
_before(operator.getitem, 2, _rows)
