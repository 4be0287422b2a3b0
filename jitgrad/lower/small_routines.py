"""The routines of `graph.primitives.routines` on small matrices, element by element, with choices in place of branches.

They work on NumPy arrays of objects, through an `Arithmetic`. In `lanes` an element is a node that holds it for a whole
batch, and in a CPU region it is a scalar in a register. The steps are in the order of the CPU's own kernels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np


class Arithmetic(Protocol):
    """Elementwise work on arrays of elements, each of which has a `dtype`."""

    def __call__(self, op: str, *operands: Any, dtype: str = "") -> np.ndarray:
        """The operands broadcast, and Python numbers take the dtype of the last array."""

    def full(self, shape: tuple[int, ...], number: Any, dtype: Any) -> np.ndarray: ...

    def less_product(self, x: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """`x - a * b`."""


def _numbers(code: Arithmetic, shape: tuple[int, ...]) -> np.ndarray:
    """The place of each element on the last axis."""
    return np.stack([code.full(shape[:-1], i, np.int64) for i in range(shape[-1])], -1)


def _exchange(code: Arithmetic, due: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    a[...], b[...] = code("where", due, b, a), code("where", due, a, b)


def _cumulate(code: Arithmetic, x: np.ndarray, op: str) -> list[np.ndarray]:
    dtype = x.flat[0].dtype
    totals = code("copy", x, dtype="float64" if dtype == "float32" else dtype)
    for i in range(1, x.shape[-2]):
        totals[..., i, :] = code(op, totals[..., i - 1, :], totals[..., i, :])
    return [code("copy", totals, dtype=dtype)]


def _sorted(code: Arithmetic, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The keys and their places. Only neighbours are exchanged, so ties keep their order."""
    order, side = _numbers(code, keys.shape), keys.shape[-1]
    for first in (turn % 2 for turn in range(side) if turn % 2 < side - 1):
        left, right = np.s_[..., first : side - 1 : 2], np.s_[..., first + 1 :: 2]
        due = code("invert", code("less_equal", keys[left], keys[right]))
        due = code("bitwise_and", due, code("equal", keys[right], keys[right]))
        for x in (keys, order):
            _exchange(code, due, x[left], x[right])
    return keys, order


def _cholesky(code: Arithmetic, a: np.ndarray) -> list[np.ndarray]:
    factor, is_definite = code.full(a.shape, 0, a.flat[0].dtype), code.full((*a.shape[:-2], 1), True, bool)
    for j in range(a.shape[-1]):
        rest = a[..., j:, j]
        for k in range(j):
            rest = code.less_product(rest, factor[..., j:, k], factor[..., j, k, None])
        factor[..., j : j + 1, j] = root = code("sqrt", rest[..., :1])
        is_definite = code("bitwise_and", is_definite, code("greater", rest[..., :1], 0))
        if rest.shape[-1] > 1:
            factor[..., j + 1 :, j] = code("divide", rest[..., 1:], root)
    return [factor, code("copy", code("invert", is_definite), dtype="int32")]


def _lu(code: Arithmetic, transposed: np.ndarray) -> list[np.ndarray]:
    a, side = transposed.mT, transposed.shape[-1]
    order, sign = _numbers(code, a.shape[:-1])[..., None], code.full((*a.shape[:-2], 1), 1, a.flat[0].dtype)
    for k in range(side - 1):
        largest, rises = code("absolute", a[..., k, k, None]), {}
        for i in range(k + 1, side):
            rises[i] = code("greater", size := code("absolute", a[..., i, k, None]), largest)
            largest = code("where", rises[i], size, largest)
        is_found = code.full(sign.shape, False, bool)
        for i in reversed(rises):  # the pivot is in the last row at which the largest size rose
            is_pivot = code("bitwise_and", rises[i], code("invert", is_found))
            is_found = code("bitwise_or", is_found, rises[i])
            for x in (a, order):
                _exchange(code, is_pivot, x[..., k, :], x[..., i, :])
        sign, pivot = code("where", is_found, code("negative", sign), sign), a[..., k, k, None]
        divisor = code("where", code("equal", pivot, 0), 1, pivot)
        is_infinite = code("equal", code("absolute", a[..., k + 1 :, k]), np.inf)  # OpenBLAS takes `inf / inf` as zero
        a[..., k + 1 :, k] = column = code("where", is_infinite, 0, code("divide", a[..., k + 1 :, k], divisor))
        rest = a[..., k + 1 :, k + 1 :]
        rest[...] = code.less_product(rest, column[..., None], a[..., k, None, k + 1 :])
    return [a.mT, order, sign]


def _triangular_solve(
    code: Arithmetic, a: np.ndarray, b: np.ndarray, lower: bool, transposed: bool, unit: bool, right: bool
) -> list[np.ndarray]:
    a, x = a.mT if transposed != right else a, b.mT if right else b
    if lower == (transposed != right):
        a, x = a[..., ::-1, ::-1], x[..., ::-1, :]
    for i in range(a.shape[-1]):
        for k in range(i):
            x[..., i, :] = code.less_product(x[..., i, :], a[..., i, k, None], x[..., k, :])
        if not unit:
            x[..., i, :] = code("divide", x[..., i, :], a[..., i, i, None])
    return [b]


class SmallRoutine(NamedTuple):
    """Its function may change the inputs, and gives outputs of the right sizes, though not always shapes."""

    rank: int  # of one item of each input
    function: Callable[..., list[np.ndarray]]


SMALL_ROUTINES = {
    "cumulate": SmallRoutine(2, _cumulate),
    "sort": SmallRoutine(1, lambda code, x: [_sorted(code, x)[0]]),
    "argsort": SmallRoutine(1, lambda code, x: [_sorted(code, x)[1]]),
    "cholesky": SmallRoutine(2, _cholesky),
    "lu": SmallRoutine(2, _lu),
    "triangular_solve": SmallRoutine(2, _triangular_solve),
}
