"""The routines that have a form in ONNX. Each keeps the rules of `graph.primitives.routines`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgrad.autodiff.control import scan
from jitgrad.export.operators import operator, operators
from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.sizes import Size
from jitgrad.trace.array import Array


def _positions(count: Size) -> Any:
    return Array(build.iota(count))


def _length(count: Size) -> Any:
    return Array(build.constant(count, build.INDEX))


def _gathered(x: Any, index: Any, axis: int) -> Any:
    """`np.take_along_axis`, for an index that is known to be in range."""
    axis, shape = axis % x.ndim, (1,) * (x.ndim - index.ndim) + index.shape
    index = build.broadcast(index.node, (*x.shape[:axis], shape[axis], *x.shape[axis + 1 :]))
    return Array(build.gather(x.node, index, axis))


def _cumulate(x: Any, op: str) -> list[Any]:
    wide = x.astype(np.float64) if x.dtype.kind == "f" else x
    if op == "add":
        return [operator("CumSum", wide, np.int64(-2)).astype(x.dtype)]
    rows = np.moveaxis(wide, -2, 0)
    products = scan(lambda total, row: (total * row,) * 2, np.ones_like(rows[0]), rows)[1]
    return [np.moveaxis(products, 0, -2).astype(x.dtype)]


def _order(keys: Any) -> Any:
    outputs = [(keys.shape, keys.dtype), (keys.shape, build.INDEX)]
    return operators("TopK", (keys, _length(keys.shape[-1])[None]), outputs, largest=0)[1]


def _argsort(x: Any) -> list[Any]:
    """`TopK` is stable, but gives NaN no place."""
    if x.dtype.kind != "f":
        return [_order(x)]
    order = _order(np.where(x != x, np.inf, x))
    return [_gathered(order, _order(_gathered(x != x, order, -1).astype(np.int32)), -1)]


def _steps(step: Callable[[Any, Any], Any], first: Any, count: Size, reverse: bool = False) -> Any:
    return scan(lambda carry, j: (step(carry, j), None), first, _positions(count), reverse=reverse)[0]


def _cholesky(a: Any) -> list[Any]:
    places = _positions(a.shape[-1])

    def step(rest: Any, j: Any) -> Any:
        column = _gathered(rest, j, -1)
        column = np.where(places[:, None] >= j, column / np.sqrt(_gathered(column, j, -2)), 0)
        return np.where(places == j, column, rest - np.where(places > j, column * column.mT, 0))

    factor = _steps(step, a, a.shape[-1])
    return [factor, (~(np.diagonal(factor, 0, -2, -1) > 0).all(-1)).astype(np.int32)]


def _triangular_solve(a: Any, b: Any, lower: bool, transposed: bool, unit: bool, right: bool) -> list[Any]:
    if right:
        return [_triangular_solve(a, b.mT, lower, not transposed, unit, False)[0].mT]
    a, lower = (a.mT, not lower) if transposed else (a, lower)
    rows = _positions(a.shape[-1])[:, None]

    def step(x: Any, j: Any) -> Any:
        column, row = _gathered(a, j, -1), _gathered(x, j, -2)
        row = row if unit else row / _gathered(column, j, -2)
        return np.where(rows == j, row, np.where(rows > j if lower else rows < j, x - column * row, x))

    return [_steps(step, b, a.shape[-1], reverse=not lower)]


def _lu(transposed: Any) -> list[Any]:
    places = _positions(transposed.shape[-1])
    rows = places[:, None]

    def step(carry: Any, j: Any) -> Any:
        a, order, sign = carry
        pivot = np.where(rows >= j, abs(_gathered(a, j, -1)), -1).argmax(-2, keepdims=True)
        swapped = np.where(rows == j, pivot, np.where(rows == pivot, j, rows))
        a = _gathered(a, swapped, -2)
        column, row = _gathered(a, j, -1), _gathered(a, j, -2)
        diagonal = _gathered(column, j, -2)
        ratios = np.where(abs(column) == np.inf, 0, column / np.where(diagonal == 0, 1, diagonal))
        a = np.where((rows > j) & (places >= j), np.where(places == j, ratios, a - ratios * row), a)
        return a, _gathered(order, swapped[..., 0], -1), np.where(pivot[..., 0, 0] == j, sign, -sign)

    first = transposed.mT, np.broadcast_to(places, transposed.shape[:-1]), np.ones_like(transposed[..., 0, 0])
    factors, order, sign = _steps(step, first, transposed.shape[-1])
    return [factors.mT, order, sign]


def _fourier(*parts: Any, length: Size, inverse: bool, kept: Size, is_real: bool) -> list[Any]:
    """The inverse is the conjugate of the transform of the conjugate. Odd lengths lose digits unless in float64."""
    real, sign = parts[0], -1 if inverse else 1
    pairs: Any = np.stack([real, parts[1] * sign if parts[1:] else np.zeros_like(real)], -1).astype(np.float64)
    *batch, given, columns = real.shape
    pairs = Array(build.reshape(pairs.node, (math.prod(batch), given, columns, 2)))
    y = operator("DFT", pairs, _length(length), np.int64(1), shape=(pairs.shape[0], length, columns, 2))
    y = y[:, :kept].reshape(*batch, kept, columns, 2).astype(real.dtype)
    return [y[..., 0]] if is_real else [y[..., 0], y[..., 1] * sign]


def _correlate(x: Any, weights: Any, rank: int) -> list[Any]:
    first, node = x.ndim - rank, x.node
    for i, (length, size) in enumerate(zip(x.shape[first:], weights.shape[first:])):
        node = build.slide(node, first + 2 * i, length - size + 1, size)
    spread = weights[(..., *(None, slice(None)) * rank)]
    return [(Array(node) * spread).sum(tuple(range(first + 1, first + 2 * rank, 2)), x.dtype)]


def _recurrence(weights: Any, x: Any) -> list[Any]:
    def step(past: Any, value: Any) -> Any:
        y = value - (weights * past).sum(-1)
        return np.concatenate([y[..., None], past[..., :-1]], -1), y

    return [np.moveaxis(scan(step, np.zeros_like(weights), np.moveaxis(x, -1, 0))[1], 0, -1)]


def _sums(values: Any, places: np.ndarray, count: int) -> Any:
    """Adds each row of values to the row that `places` names."""
    totals = build.constant(0, values.dtype, (*values.shape[:-2], count, values.shape[-1]))
    index = build.broadcast(_index(places).node, values.shape)
    return Array(build.scatter(totals, index, values.node, values.ndim - 2))


def _index(places: np.ndarray) -> Any:
    return _length(0) + places.astype(np.int64)[:, None]


def _sparse_product(values: Any, x: Any, terms: Any) -> list[Any]:
    products = _gathered(values[..., None], _index(terms.places), -2) * _gathered(x, _index(terms.columns), -2)
    return [_sums(products, terms.rows, terms.shape[0])]


def _sampled_product(y: Any, x: Any, terms: Any) -> list[Any]:
    products = _gathered(y, _index(terms.rows), -2) * _gathered(x, _index(terms.columns), -2)
    return [_sums(products.sum(-1, keepdims=True), terms.places, terms.count)[..., 0]]


_ROUTINES: dict[str, Callable[..., Sequence[Any]]] = {
    "cumulate": _cumulate,
    "argsort": _argsort,
    "sort": lambda x: [_gathered(x, _argsort(x)[0], -1)],
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
    "lu": _lu,
    "fourier": _fourier,
    "correlate": _correlate,
    "recurrence": _recurrence,
    "sparse_product": _sparse_product,
    "sampled_product": _sampled_product,
}


def written_out(item: Node) -> Node | None:
    """A rule for `item`, which picks a value of a routine."""
    (node,) = item.inputs
    if node.op not in _ROUTINES:
        return None
    if written_out not in node.memo:
        options = {name: x for name, x in node.attributes.items() if name != "outputs"}
        node.memo[written_out] = _ROUTINES[node.op](*map(Array, node.inputs), **options)
    return node.memo[written_out][item.attributes["index"]].node
