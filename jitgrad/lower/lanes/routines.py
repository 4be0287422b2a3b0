"""The routines, written out element by element. Each element is a node that holds it for a whole batch.

They mean what those of `graph.primitives.routines` do. Each takes and gives NumPy arrays of nodes, for one item.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.build import elementwise
from jitgrad.graph.node import Node


def each(op: str, *operands: Any) -> Any:
    """An elementwise primitive on arrays of nodes, which broadcast."""
    return np.frompyfunc(functools.partial(elementwise, op), len(operands), 1)(*operands)


def _number(value: float, like: Node, dtype: Any = None) -> Node:
    return build.constant(value, np.dtype(dtype or like.dtype), like.shape)


def _numbers(like: Node, count: int) -> np.ndarray:
    return np.array([_number(i, like, build.INDEX) for i in range(count)])


def matches(index: Node, count: int) -> list[Node]:
    """Whether the index, which is clipped, picks each of several places."""
    ops = ["less_equal", *["equal"] * (count - 2), "less_equal"]
    pairs = [(index, _number(i, index)) if i < count - 1 else (_number(i, index), index) for i in range(count)]
    return [elementwise(op, *pair) for op, pair in zip(ops, pairs)] if count > 1 else [_number(1, index, bool)]


def picked(flags: Sequence[Node], choices: Any) -> Any:
    """The choice whose flag is set."""
    return functools.reduce(lambda rest, x: each("where", *x, rest), zip(flags[1:], choices[1:]), choices[0])


def _cumulate(x: np.ndarray, op: str) -> list[Any]:
    cast, dtype = np.frompyfunc(build.cast, 2, 1), x.flat[0].dtype
    wide = cast(x, np.dtype(np.float64)) if dtype.kind == "f" else x
    return [cast(np.array(list(itertools.accumulate(wide, functools.partial(each, op)))), dtype)]


def _in_order(x: np.ndarray, values: np.ndarray) -> list[Any]:
    """Each element's rank is the number of those that come before it."""
    ranks = np.array([_number(0, x[0], build.INDEX)] * len(x))
    for i, j in itertools.combinations(range(len(x)), 2):
        swaps = elementwise("less", x[j], x[i])
        if x[0].dtype.kind == "f":
            only_first = elementwise("bitwise_and", each("not_equal", x[i], x[i]), each("equal", x[j], x[j]))
            swaps = elementwise("bitwise_or", swaps, only_first)
        flags = [build.cast(flag, build.INDEX) for flag in (swaps, elementwise("invert", swaps))]
        ranks[[i, j]] = each("add", ranks[[i, j]], np.array(flags))
    return [np.array([picked(each("equal", ranks, place), values) for place in _numbers(x[0], len(x))])]


def _cholesky(a: np.ndarray) -> list[Any]:
    a, zero, failed = a.copy(), _number(0, a[0, 0]), _number(0, a[0, 0], bool)
    for k in range(len(a)):
        failed = elementwise("bitwise_or", failed, elementwise("less_equal", a[k, k], zero))
        a[k, k] = elementwise("sqrt", a[k, k])
        a[k, k + 1 :], a[k + 1 :, k] = zero, each("divide", a[k + 1 :, k], a[k, k])
        a[k + 1 :, k + 1 :] = each("multiply_subtract", a[k + 1 :, k, None], a[k + 1 :, k], a[k + 1 :, k + 1 :])
    return [a, build.cast(failed, np.dtype(np.int32))]


def _lu(transposed: np.ndarray) -> list[Any]:
    """Each pivot is the first of the largest in its column, as LAPACK's is. The order is one more column.

    An infinity below an infinite pivot gets a multiplier of zero, as in OpenBLAS, and not the NaN of `inf / inf`.
    """
    side, like = len(transposed), transposed[0, 0]
    a, sign = np.column_stack([transposed.T, _numbers(like, side)]), _number(1, like)
    for k in range(side - 1):
        sizes = each("absolute", a[k:, k])
        best, flags = sizes[0], np.array([_number(1, like, bool)])
        for size in sizes[1:]:
            is_larger = elementwise("less", best, size)
            best = elementwise("where", is_larger, size, best)
            flags = np.array([*each("bitwise_and", flags, elementwise("invert", is_larger)), is_larger])
        a[k], a[k + 1 :] = picked(list(flags), a[k:]), each("where", flags[1:, None], a[k], a[k + 1 :])
        sign = elementwise("where", flags[0], sign, elementwise("negative", sign))
        pivot = elementwise("where", elementwise("equal", a[k, k], _number(0, like)), _number(1, like), a[k, k])
        is_infinite = each("equal", each("absolute", a[k + 1 :, k]), _number(np.inf, like))
        a[k + 1 :, k] = each("where", is_infinite, _number(0, like), each("divide", a[k + 1 :, k], pivot))
        rest = np.s_[k + 1 :, k + 1 : side]
        a[rest] = each("subtract", a[rest], each("multiply", a[k + 1 :, k, None], a[k, k + 1 : side]))
    return [a[:, :side].T, a[:, side], sign]


def _triangular_solve(
    a: np.ndarray, b: np.ndarray, lower: bool, transposed: bool, unit: bool, right: bool
) -> list[Any]:
    a, lower = (a.T, not lower) if transposed != right else (a, lower)
    x, order = (b.T if right else b).copy(), range(len(a))[:: 1 if lower else -1]
    for done, i in enumerate(order):
        for k in order[:done]:
            x[i] = each("multiply_subtract", a[i, k], x[k], x[i])
        x[i] = x[i] if unit else each("divide", x[i], a[i, i])
    return [x.T if right else x]


class Routine(NamedTuple):
    rank: int  # of an item of each input
    outputs: Callable[..., list[Any]]


ROUTINES = {
    "cumulate": Routine(2, _cumulate),
    "argsort": Routine(1, lambda x: _in_order(x, _numbers(x[0], len(x)))),
    "sort": Routine(1, lambda x: _in_order(x, x)),
    "cholesky": Routine(2, _cholesky),
    "lu": Routine(2, _lu),
    "triangular_solve": Routine(2, _triangular_solve),
}
