"""What each primitive means, in NumPy. Eager code runs on this, and constants are folded with it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitgrad.graph.build import MARKERS, Window
from jitgrad.graph.elementwise import ELEMENTWISE, REDUCTIONS, neutral
from jitgrad.graph.node import Failure, Node, Shape, ancestors


def reduce(op: str, x: np.ndarray, axes: Shape) -> np.ndarray:
    # NumPy sums pairwise along a contiguous axis only; elsewhere a running float32 sum loses digits.
    dtype = np.float64 if op == "sum" and x.dtype == np.float32 else x.dtype
    combine: Any = ELEMENTWISE[REDUCTIONS[op]].function
    return combine.reduce(x, axes, dtype, keepdims=True, initial=neutral(op, x.dtype))


def _slices(window: Window) -> tuple[slice, ...]:
    return tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0) for r in window)


def _place(base: np.ndarray, piece: np.ndarray, window: Window, add: bool) -> np.ndarray:
    result = base.copy()
    result[_slices(window)] = base[_slices(window)] + piece if add else piece
    return result


def _positions(shape: Shape, index: np.ndarray, axis: int) -> tuple[np.ndarray, ...]:
    positions: list[np.ndarray] = list(np.indices(index.shape, sparse=True))
    positions[axis] = np.clip(index, 0, shape[axis] - 1)
    return tuple(positions)


def _scatter(base: np.ndarray, index: np.ndarray, values: np.ndarray, axis: int) -> np.ndarray:
    result = base.copy()
    np.add.at(result, _positions(base.shape, index, axis), values)
    return result


def _check(failed: np.ndarray, value: np.ndarray, failure: Failure) -> bool:
    if failed:
        raise failure.exception(int(value))
    return False


PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: row.function for name, row in ELEMENTWISE.items()},
    **{name: partial(reduce, name) for name in REDUCTIONS},
    **dict.fromkeys(MARKERS, lambda x, *others, **attributes: x),
    "constant": lambda value: value,
    "iota": lambda length: np.arange(length),
    "broadcast": np.broadcast_to,
    "reshape": np.reshape,
    "transpose": np.transpose,
    "slice": lambda x, window: x[_slices(window)],
    "place": _place,
    "concatenate": lambda *pieces, axis: np.concatenate(pieces, axis),
    "gather": lambda x, index, axis: x[_positions(x.shape, index, axis)],
    "scatter": _scatter,
    "matmul": np.matmul,
    "check": _check,
}


def evaluate(root: Node) -> np.ndarray:
    """The node's value. Only what it needs is computed, and each node only once."""
    with np.errstate(all="ignore"):  # a branch that `where` discards may hold anything
        for node in ancestors([root], lambda node: node.value is None):
            value = PRIMITIVES[node.op](*[x.value for x in node.inputs], **node.attributes)
            node.value = np.asarray(value).astype(node.dtype, copy=False)
    return root.value
