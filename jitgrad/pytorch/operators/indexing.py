"""Ops that read or replace some of the elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.pytorch.operators.shapes import along
from jitgrad.pytorch.operators.table import cast, row, rows
from jitgrad.trace import stable
from jitgrad.trace.array import as_array, check_range
from jitgrad.trace.functions import creation
from jitgrad.trace.functions.creation import positions
from jitgrad.trace.integers import limits

_TO_THE_END = 2**63 - 1


def _span(x: Any, axis: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> tuple[Any, ...]:
    return along(x, axis, slice(start, None if type(stop) is int and stop == _TO_THE_END else stop, step))


def _key(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if x is None else x for x in indices)


def _checked(index: Any, length: int) -> Any:
    """These ops take no index from the end."""
    check_range(as_array(index), 0, length, IndexError, "index {} is out of range for {} elements", length)
    return index


def _places(x: Any, axis: int, index: Any) -> tuple[Any, ...]:
    """The key of `gather` and `scatter`, whose index may be shorter than `x` along any axis."""
    key = [positions(n).reshape(n, *[1] * (x.ndim - i - 1)) for i, n in enumerate(index.shape)]
    key[axis] = _checked(index, x.shape[axis])
    return tuple(key)


def _stored(x: Any, key: Any, values: Any, accumulate: bool = False) -> Any:
    x, values = as_array(x).copy(), cast(values, x.dtype)
    if accumulate:
        np.add.at(x, key, values)
    else:
        x[key] = values
    return x


def _overwritten(x: Any, key: Any, values: Any) -> Any:
    """Of the values that go to one place only the last stays, but PyTorch gives each of them that place's gradient."""
    stored = _stored(x, key, values)
    if x.dtype.kind not in "fc":
        return stored
    return stable.surrogate(stored, _stored(_stored(x, key, 0), key, values, accumulate=True))


def _corner(x: Any, shape: Sequence[int]) -> Any:
    return x[tuple(map(slice, shape))] if np.ndim(x) else x


@row("gather")
def _gather(x: Any, axis: int, index: Any, *, sparse_grad: bool = False) -> Any:
    shape = list(index.shape)
    shape[axis] = x.shape[axis]
    return np.take_along_axis(_corner(x, shape), _checked(index, x.shape[axis]), axis)


@row("index_select")
def _index_select(x: Any, axis: int, index: Any) -> Any:
    return np.take(x, _checked(index, x.shape[axis]).ravel(), axis)


@row("index_add")
def _index_add(x: Any, axis: int, index: Any, values: Any, *, alpha: Any = 1) -> Any:
    return _stored(x, along(x, axis, _checked(index, x.shape[axis])), values * alpha, accumulate=True)


def _mean_of_ties(x: Any, key: Any, values: Any, extremes: Any, include_self: bool) -> Any:
    """It has PyTorch's gradient, which counts an element of `x` among the ties even if that is not included."""
    is_own, is_given = x == extremes, values == extremes[key]
    ties = _stored(is_own.astype(x.dtype), key, is_given, accumulate=True)
    total = _stored(np.where(is_own & include_self, x, 0), key, np.where(is_given, values, 0), accumulate=True)
    return total / np.maximum(ties, 1)


@row("scatter_reduce.two")
def _scatter_reduce(x: Any, axis: int, index: Any, values: Any, reduce: str, *, include_self: bool = True) -> Any:
    key, values = _places(x, axis, index), _corner(values, index.shape)
    counts = _stored(np.full_like(x, include_self), key, 1, accumulate=True)
    if reduce in ("sum", "mean"):
        result = _stored(x if include_self else np.zeros_like(x), key, values, accumulate=True)
        if reduce == "mean":
            result = (np.divide if x.dtype.kind == "f" else np.floor_divide)(result, np.maximum(counts, 1))
    elif reduce in ("amax", "amin"):
        lowest, highest = (-np.inf, np.inf) if x.dtype.kind == "f" else limits(x.dtype)
        result = as_array(x).copy() if include_self else np.full_like(x, lowest if reduce == "amax" else highest)
        (np.maximum if reduce == "amax" else np.minimum).at(result, key, values)
        if x.dtype.kind == "f":
            result = stable.surrogate(result, _mean_of_ties(x, key, values, result, include_self))
    else:
        raise error(TraceError, f"from_torch does not support scatter_reduce with {reduce!r}")
    return np.where(counts > 0, result, x)


@row("max_unpool2d max_unpool3d")
def _max_unpool(x: Any, index: Any, size: Sequence[int], *window: Any) -> Any:
    outer = x.shape[: -len(size)]
    zeros, values = creation.full((*outer, math.prod(size)), 0, x.dtype), x.reshape(*outer, -1)
    return _overwritten(zeros, _places(zeros, -1, index.reshape(values.shape)), values).reshape(*outer, *size)


@row("scatter")
def _scatter(x: Any, axis: int, index: Any, values: Any) -> Any:
    return _overwritten(x, _places(x, axis, index), _corner(values, index.shape))


@row("index_put _unsafe_index_put")
def _index_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    return _stored(x, _key(indices), values, True) if accumulate else _overwritten(x, _key(indices), values)


@row("masked_scatter")
def _masked_scatter(x: Any, mask: Any, values: Any) -> Any:
    x, mask = np.broadcast_arrays(x, mask)
    order = np.where(mask, np.cumsum(mask).reshape(mask.shape) - 1, 0)
    return np.where(mask, values.ravel()[order], x) if values.size else x


rows(
    {
        "slice": lambda x, *span: x[_span(x, *span)],
        "select": lambda x, axis, index: x[along(x, axis, index)],
        "slice_scatter": lambda x, values, *span: _stored(x, _span(x, *span), values),
        "select_scatter": lambda x, values, axis, index: _stored(x, along(x, axis, index), values),
        "index _unsafe_index": lambda x, indices: x[_key(indices)],
        "scatter_add": lambda x, axis, index, values: _stored(
            x, _places(x, axis, index), _corner(values, index.shape), accumulate=True
        ),
        "index_fill": lambda x, axis, index, value: _stored(x, along(x, axis, index), value),
        "masked_select": lambda x, mask: np.extract(*np.broadcast_arrays(mask, x)),
        "isin": lambda x, others, *, assume_unique=False, invert=False: np.isin(x, others, invert=invert),
        "nonzero": lambda x: np.argwhere(x),
        "one_hot": lambda labels, classes: _checked(labels, classes)[..., None] == positions(classes),
    }
)
