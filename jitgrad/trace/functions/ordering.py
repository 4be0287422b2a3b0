"""Sorting, and cumulative sums and products."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.symbolic import pin
from jitgrad.trace.array import Array, as_array, check_range
from jitgrad.trace.functions.arrangement import known
from jitgrad.trace.functions.creation import positions
from jitgrad.trace.functions.indexing import take_along_axis
from jitgrad.trace.functions.reductions import as_terms
from jitgrad.trace.functions.shapes import array, axis_of, moveaxis
from jitgrad.trace.operand import FUNCTIONS, implements, is_weak


def _with_axis(x: Array, axis: int | None) -> tuple[Array, int]:
    """None stands for the one axis of the flattened array."""
    x = x.reshape(x.size) if axis is None or not x.ndim else x
    return x, axis_of(0 if axis is None else axis, x.ndim)


def _cumulated(op: str, x: Node, axis: int) -> Node:
    if not x.size or x.shape[axis] == 1:
        return x
    columns = build.reshape(x, (*x.shape[: axis + 1], math.prod(x.shape[axis + 1 :])))
    wide = columns if x.dtype.kind in "fc" else build.cast(columns, build.INDEX)  # every integer type wraps alike
    (totals,) = build.items(build.routine("cumulate", [wide], [(wide.shape, wide.dtype)], op=op))
    return build.reshape(build.cast(totals, x.dtype), x.shape)


def _cumulate(op: str, a: Any, axis: int | None = None, dtype: Any = None) -> Array:
    terms, along = _with_axis(Array(as_terms(a, dtype)), axis)
    return Array(_cumulated(op, terms.node, along))


def _cumulative(op: str, x: Any, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Array:
    if axis is None and np.ndim(x) > 1:
        raise error(ValueError, f"an array of shape {np.shape(x)} needs an `axis` to cumulate along")
    result = _cumulate(op, x, axis, dtype)
    if not include_initial:
        return result
    along = axis_of(axis or 0, result.ndim)
    shape = (*result.shape[:along], 1, *result.shape[along + 1 :])
    return Array(build.concatenate([build.constant(op == "multiply", result.dtype, shape), result.node], along))


FUNCTIONS[np.cumsum], FUNCTIONS[np.cumprod] = partial(_cumulate, "add"), partial(_cumulate, "multiply")
FUNCTIONS[np.cumulative_sum] = partial(_cumulative, "add")
FUNCTIONS[np.cumulative_prod] = partial(_cumulative, "multiply")


def _order(rows: Node) -> Node:
    if not rows.size or rows.shape[-1] == 1:
        return build.constant(0, build.INDEX, rows.shape)
    if rows.dtype == np.uint64:
        rows = build.elementwise("bitwise_xor", rows, build.constant(1 << 63, rows.dtype))
    integers = np.dtype(np.int32 if np.can_cast(rows.dtype, np.int32) else np.int64)
    keys = rows if rows.dtype.kind in "fc" else build.cast(rows, integers)
    return build.items(build.routine("argsort", [keys], [(rows.shape, build.INDEX)]))[0]


def _sorted(rows: Node) -> Node:
    return build.gather(rows, _order(rows), len(rows.shape) - 1) if rows.size else rows


def _sort(
    on_rows: Callable[[Node], Node],
    a: Any,
    axis: int | None = -1,
    kind: str | None = None,
    order: Any = None,
    *,
    stable: bool | None = None,
) -> Array:
    """Every kind of sort is stable here."""
    if order is not None:
        raise error(TraceError, "sorting by `order` needs a structured array, which is not supported: use np.argsort")
    if kind not in (None, "quicksort", "mergesort", "heapsort", "stable"):
        raise error(ValueError, f"{kind!r} is not a kind of sort")
    x, along = _with_axis(as_array(a), axis)
    return Array(moveaxis(Array(on_rows(moveaxis(x, along, -1).node)), -1, along).node)


FUNCTIONS[np.argsort] = partial(_sort, _order)


@implements(np.sort)
def sort(a: Any, axis: int | None = -1, kind: Any = None, order: Any = None, *, stable: bool | None = None) -> Array:
    if axis is not None:
        axis_of(axis, np.ndim(a))  # NumPy's argsort takes a 0-d array, but its sort does not
    return _sort(_sorted, a, axis, kind, order)


@implements(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Array:
    first, *others = map(as_array, keys)
    order = first.argsort(axis)
    for key in others:  # each sort is stable
        order = take_along_axis(order, take_along_axis(key, order, axis).argsort(axis), axis)
    return order


def _partition(
    sorter: Any, a: Any, kth: Any, axis: int | None = -1, kind: str = "introselect", order: Any = None
) -> Array:
    """A sorted array is partitioned at every place."""
    length = np.size(a, axis)
    check_range(as_array(kth), -length, length, ValueError, f"kth(={{}}) is out of bounds for length {length}")
    return FUNCTIONS[sorter](a, axis, order=order)


FUNCTIONS[np.partition], FUNCTIONS[np.argpartition] = partial(_partition, np.sort), partial(_partition, np.argsort)


def _extreme_at(extreme: np.ufunc, a: Any, indices: Any, b: Any) -> None:
    """The values are written in order, so that the most extreme for each place, or else a NaN, is the last."""
    places = positions(a.size).reshape(a.shape)[indices]
    values = np.broadcast_to(array(b, a.dtype if is_weak(b) and a.dtype.kind == "f" else None), places.shape).ravel()
    order = np.argsort(values if extreme is np.maximum else -values if values.dtype.kind == "f" else ~values)
    offers = a.astype(np.result_type(a, values)).flatten()
    offers[places.ravel()[order]] = values[order]
    a[...] = extreme(a, offers.reshape(a.shape))


FUNCTIONS[np.maximum.at], FUNCTIONS[np.minimum.at] = partial(_extreme_at, np.maximum), partial(_extreme_at, np.minimum)


def _reduce_at(ufunc: np.ufunc, array: Any, indices: Any, axis: int = 0, dtype: Any = None) -> Array:
    """Each result starts as the first element of its segment, and then meets the others."""
    x = moveaxis(as_array(array), axis, 0)
    x, starts = x.astype(ufunc.reduce(np.zeros(1, x.dtype), dtype=dtype).dtype), known(indices, "reduceat")
    if starts.ndim != 1 or ((starts < 0) | (starts >= len(x))).any():
        raise error(IndexError, f"reduceat takes a vector of indices from 0 to {len(x) - 1}, not {starts}")
    counts = np.maximum(np.diff(starts, append=pin(len(x))) - 1, 0)
    segments, result = np.repeat(np.arange(len(starts)), counts), x[starts].copy()
    ufunc.at(result, segments, x[np.arange(len(segments)) + (starts + 1 + counts - counts.cumsum())[segments]])
    return Array(moveaxis(result, 0, axis).node)


FUNCTIONS.update({ufunc.reduceat: partial(_reduce_at, ufunc) for ufunc in (np.add, np.maximum, np.minimum)})


def _running(combine: Callable[[Any, Any], Any], array: Any, axis: int = 0) -> Array:
    """Each round doubles the number of earlier elements that each one has met."""
    x: Any = moveaxis(as_array(array), axis, 0)
    reach = 1
    while reach < x.shape[0]:
        x, reach = np.concatenate([x[:reach], combine(x[:-reach], x[reach:])]), 2 * reach
    return Array(moveaxis(x, 0, axis).node)


for _ufunc in (np.maximum, np.minimum, np.fmax, np.fmin, np.logaddexp):
    FUNCTIONS[_ufunc.accumulate] = partial(_running, _ufunc)
