"""Histograms. A count has no gradient, but weights have, and so have the edges through a density."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.trace.array import Array, as_array, check
from jitgrad.trace.functions.numerics import picked
from jitgrad.trace.functions.reductions import floating
from jitgrad.trace.operand import implements


def _refuse(failed: Any, message: str) -> None:
    check(as_array(failed).any(), as_array(0), ValueError, message)


@implements(np.histogram_bin_edges)
def bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    if isinstance(bins, str):
        raise error(TraceError, f"with bins={bins!r} a histogram has a shape that depends on data: give their number")
    if (edges := as_array(bins)).ndim:
        _refuse(edges[:-1] > edges[1:], "the edges of bins must rise")
        return edges.copy()
    if (count := operator.index(bins)) < 1:
        raise error(ValueError, f"a histogram cannot have {count} bins")
    x = floating(a)
    low, high = map(floating, range if range is not None else (x.min(), x.max()) if x.size else (0, 1))
    _refuse(
        ~(np.isfinite(low) & np.isfinite(high) & (low <= high)), "the range of a histogram must be finite, and rise"
    )
    margin = (low == high).astype(low.dtype) / 2
    return np.linspace(low - margin, high + margin, count + 1).astype(x.dtype)


def _searched(edges: Any, x: Array) -> Any:
    return np.searchsorted(edges[1:-1], x, "right")


def _scaled(edges: Any, x: Array) -> Any:
    """The bin of each value among equal ones. Rounding may miss by one, which the edges themselves put right."""
    count, low, high = len(edges) - 1, edges[0].astype(np.float64), edges[-1].astype(np.float64)
    _refuse(edges[:-1] >= edges[1:], f"the range of a histogram is too narrow for {count} bins")
    guess = np.clip(((x - low) / (high - low) * count).astype(np.int64), 0, count - 1)
    return np.clip(guess - (x < picked(edges, guess)) + (x >= picked(edges, guess + 1)), 0, count - 1)


def _histogram(
    columns: Sequence[Array], edges: Sequence[Any], density: Any, weights: Any, find: Any = _searched
) -> Any:
    """What lies outside the edges goes to one more bin, which is dropped."""
    flat: Any = 0
    shape, is_inside = [len(each) - 1 for each in edges], True
    for x, each, length in zip(columns, edges, shape):
        flat = flat * length + find(each, x)
        is_inside = is_inside & (x >= each[0]) & (x <= each[-1])
    size, amounts = math.prod(shape), as_array(1 if weights is None else weights)
    if weights is not None and amounts.shape != columns[0].shape:
        raise error(ValueError, f"weights of shape {amounts.shape} do not match values of shape {columns[0].shape}")
    totals = np.zeros_like(amounts, shape=size + 1)
    np.add.at(totals, np.where(is_inside, flat, size), amounts)
    counts = totals[:size].reshape(shape)
    if not density:
        return counts
    return counts / functools.reduce(np.multiply.outer, [np.diff(each).astype(float) for each in edges]) / counts.sum()


@implements(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> tuple[Any, Any]:
    edges = bin_edges(a, bins, range)
    return _histogram([as_array(a)], [edges], density, weights, _searched if np.ndim(bins) else _scaled), edges


@implements(np.histogramdd)
def histogramdd(sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    x = as_array(sample)
    columns = list(x.T if x.ndim == 2 and not isinstance(sample, list | tuple) else np.atleast_2d(x))
    bins = bins if isinstance(bins, list | tuple) or np.ndim(bins) else [bins] * len(columns)
    if len(bins) != len(columns):
        raise error(ValueError, f"there are bins for {len(bins)} coordinates, and the points have {len(columns)}")
    edges = list(map(bin_edges, columns, bins, [None] * len(columns) if range is None else range))
    counts = _histogram(columns, edges, density, weights)
    return counts.astype(np.float64), edges


@implements(np.histogram2d)
def histogram2d(x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    is_shared = (isinstance(bins, list | tuple) or np.ndim(bins)) and len(bins) != 2
    counts, edges = histogramdd(
        [as_array(x), as_array(y)], [bins, bins] if is_shared else bins, range, density, weights
    )
    return counts, *edges
