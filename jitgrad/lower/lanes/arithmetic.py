"""Elementwise work on NumPy arrays of nodes, each of which holds one element for a whole batch."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.build import elementwise
from jitgrad.graph.node import Node


def each(op: str, *operands: Any) -> Any:
    """An elementwise primitive on arrays of nodes, which broadcast."""
    return np.frompyfunc(functools.partial(elementwise, op), len(operands), 1)(*operands)


def _number(value: float, like: Node, dtype: Any = None) -> Node:
    return build.constant(value, np.dtype(dtype or like.dtype), like.shape)


def matches(index: Node, count: int) -> list[Node]:
    """Whether the index, which is clipped, picks each of several places."""
    ops = ["less_equal", *["equal"] * (count - 2), "less_equal"]
    pairs = [(index, _number(i, index)) if i < count - 1 else (_number(i, index), index) for i in range(count)]
    return [elementwise(op, *pair) for op, pair in zip(ops, pairs)] if count > 1 else [_number(1, index, bool)]


def picked(flags: Sequence[Node], choices: Any) -> Any:
    """The choice whose flag is set."""
    return functools.reduce(lambda rest, x: each("where", *x, rest), zip(flags[1:], choices[1:]), choices[0])


class InLanes:
    """The `Arithmetic` of nodes that have the shape of `like`."""

    def __init__(self, like: Node) -> None:
        self._like = like

    def __call__(self, op: str, *operands: Any, dtype: str = "") -> np.ndarray:
        last = next(x.flat[0] for x in reversed(operands) if isinstance(x, np.ndarray))
        arrays = [x if isinstance(x, np.ndarray) else self.full((), x, last.dtype) for x in operands]
        found = np.frompyfunc(build.cast, 2, 1)(*arrays, np.dtype(dtype)) if op == "copy" else each(op, *arrays)
        return np.asarray(found, object)

    def full(self, shape: tuple[int, ...], number: Any, dtype: Any) -> np.ndarray:
        return np.full(shape, _number(number, self._like, dtype))

    def less_product(self, x: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self("multiply_subtract", a, b, x)
